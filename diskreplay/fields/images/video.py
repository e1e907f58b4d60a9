"""H.264 packets, through PyAV, with no container. Pixels are `[height, width, 1 or 3]`."""

import threading
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange

from diskreplay._native.pixels import to_rgb, to_yuv
from diskreplay.common.types import Array

_QUALITY = 75
_KEPT_DECODERS = 8
_FORMATS = ("yuvj420p", "yuv420p")
_START, _SEI = b"\0\0\1", b"\6"


def _even(shape: tuple[int, ...]) -> tuple[int, int]:
    """Colour is kept for each two by two pixels, so an odd side gains a row or a column."""
    return shape[0] + shape[0] % 2, shape[1] + shape[1] % 2


class Encoder:
    """Gives each frame's packet at once, so that a row is whole when `add` returns."""

    def __init__(self, shape: tuple[int, ...], quality: int | None) -> None:
        self._context = context = av.CodecContext.create("libx264", "w")
        context.height, context.width = self._size = _even(shape)
        context.pix_fmt, context.color_range = "yuv420p", ColorRange.JPEG
        context.thread_count, context.time_base = 1, Fraction(1, 30)
        # A fixed quantiser: no frame's quality then depends on what this encoder saw before.
        quantiser = round(np.interp(quality or _QUALITY, (1, _QUALITY, 100), (51, 25, 4)))
        context.options = {
            "preset": "veryfast",
            "tune": "zerolatency,fastdecode,psnr",
            "forced-idr": "1",
            "x264-params": f"qp={quantiser}:keyint=infinite:scenecut=0:ref=1",
        }
        self._count = 0

    def encode(self, pixels: Array, key: bool) -> bytes:
        height, width = self._size
        if (height, width) != pixels.shape[:2]:
            edges = (0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0)
            pixels = np.pad(pixels, edges, "edge")
        planes = np.full((height * 3 // 2, width), 128, np.uint8)
        if pixels.shape[2] == 1:
            planes[:height] = pixels[..., 0]
        else:
            to_yuv(np.ascontiguousarray(pixels), planes)
        return self.encode_frame(av.VideoFrame.from_numpy_buffer(planes, "yuv420p"), key)

    def encode_frame(self, frame: av.VideoFrame, key: bool) -> bytes:
        """Takes over a frame of even sides, in full-range BT.601 yuv420p."""
        frame.time_base = self._context.time_base
        frame.pts, self._count = self._count, self._count + 1
        frame.pict_type = PictureType.I if key else PictureType.P
        (packet,) = self._context.encode(frame)
        return bytes(packet) if frame.pts else _without_settings(bytes(packet))


def _without_settings(packet: bytes) -> bytes:
    """An encoder's first packet lists its settings, in more bytes than a small frame takes."""
    return _START.join(unit for unit in packet.split(_START) if not unit.startswith(_SEI))


class _Decoder:
    """Goes on from the last frame if it can, so that a group is decoded once."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._context = av.CodecContext.create("h264", "r")
        self._context.thread_count = 1
        self._context.options = {
            "max_pixels": str((size[0] + 64) * (size[1] + 64)),  # With room for its alignment.
            # Otherwise FFmpeg patches a bad frame with whatever it decoded last.
            "err_detect": "explode",
        }
        self._size = size
        self._fed: tuple[bytes, ...] = ()
        self._frame: Any = None

    def decode(self, packets: tuple[bytes, ...], pixels: Array) -> None:
        known = len(self._fed) if packets[: len(self._fed)] == self._fed else 0
        for index, data in enumerate(packets[known:], known):
            packet = av.Packet(len(data))  # This has the padding that FFmpeg reads into.
            packet.update(data)
            (self._frame,) = self._context.decode(packet)
            if self._frame.is_corrupt or self._frame.key_frame != (index == 0):
                raise ValueError("a packet is incomplete or out of place")
        self._fed, frame = packets, self._frame
        if (frame.height, frame.width) != self._size or frame.format.name not in _FORMATS:
            raise ValueError("it is not a frame of the field's size and format")
        y, u, v = (np.ndarray((p.height, p.line_size), np.uint8, p) for p in frame.planes)
        height, width, channels = pixels.shape
        if channels == 1:
            pixels[..., 0] = y[:height, :width]
        else:
            interleaved = pixels.flags.c_contiguous
            to_rgb(y, u, v, pixels.ravel("K"), height, width, interleaved)


class _Decoders(threading.local):
    def __init__(self) -> None:
        self.by_size: dict[tuple[int, int], _Decoder] = {}


_decoders = _Decoders()


def decode(packets: tuple[bytes, ...], pixels: Array) -> None:
    """Fill `pixels` with the last frame of these packets, of which the first is a key frame."""
    size, kept = _even(pixels.shape), _decoders.by_size
    # Taken while in use: one that fails or is interrupted is not used again.
    decoder = kept.pop(size, None) or _Decoder(size)
    try:
        decoder.decode(packets, pixels)
    except av.FFmpegError as error:
        raise ValueError(str(error)) from None
    kept[size] = decoder
    if len(kept) > _KEPT_DECODERS:
        del kept[next(iter(kept))]
