"""Encoding a video's frames as a "video" field stores them, on every core."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange
from xxhash import xxh3_64_intdigest

from diskreplay._native.pixels import widen
from diskreplay.common.types import Array
from diskreplay.datasets.files.video import Clip, Decoder
from diskreplay.fields.field import Field
from diskreplay.fields.images.video import Encoder
from diskreplay.fields.lossy import Frame, Lossy

_THREADS = min(os.cpu_count() or 1, 16)
_LEAST_FRAMES, _MOST_FRAMES = 128, 512  # In a task, whose packets wait in memory.
_MOST_PIXEL_BYTES = 256 << 20
_BT601 = (2, 5, 6)  # FFmpeg's numbers for it, and for "unspecified".
_LEVELS = ((16, 0, 219), (128, 128, 224), (128, 128, 224))


class Transcoder:
    """Each thread decodes and encodes a clip of its own, or a piece of a long one."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS)
        self._tools: dict[tuple[int, str], tuple[Decoder, Encoder]] = {}
        """By thread and camera."""

    def close(self) -> None:
        """Stop the threads."""
        self._pool.shutdown(cancel_futures=True)
        for decoder, _ in self._tools.values():
            decoder.close()

    def transcode(self, camera: str, clips: Iterable[Clip]) -> Iterator[Frame]:
        """The frames of clips of one size. It works ahead of what is taken."""
        waiting: deque[Future[list[Frame]]] = deque()
        for clip in clips:
            codec = Lossy(camera, Field("uint8", clip.shape, "video"))
            most = min(max(_MOST_PIXEL_BYTES // codec.size, codec.group), _MOST_FRAMES)
            for piece in clip.pieces(min(_LEAST_FRAMES, most // 2), most):
                waiting.append(self._pool.submit(self._encode, codec, piece))
                if len(waiting) > _THREADS + 1:
                    yield from waiting.popleft().result()
        while waiting:
            yield from waiting.popleft().result()

    def _encode(self, codec: Lossy, clip: Clip) -> list[Frame]:
        if (owner := (threading.get_ident(), codec.name)) not in self._tools:
            self._tools[owner] = Decoder(threads=1), Encoder(clip.shape, None)
        decoder, encoder = self._tools[owner]
        height, width, _ = clip.shape
        wide = VideoFrame(width, height, "yuv420p")
        planes = [_as_array(plane) for plane in wide.planes]
        packets: tuple[bytes, ...] = ()
        stored = []
        for frame in decoder.frames(clip):
            packets = packets if len(packets) < codec.group else ()
            if _only_lacks_range(frame):  # As most videos do. FFmpeg is slow at widening it.
                for old, new, levels in zip(frame.planes, planes, _LEVELS, strict=True):
                    widen(_as_array(old), new, old.width, *levels)
                packets += (encoder.encode_frame(wide, key=not packets),)
            else:
                packets += (encoder.encode(decoder.rgb(frame), key=not packets),)
            stored.append(Frame(codec, xxh3_64_intdigest(b"".join(packets)), packets))
        return stored


def _only_lacks_range(frame: VideoFrame) -> bool:
    """Whether a frame is as the encoder takes them, but for its narrow range."""
    is_even = frame.height % 2 == frame.width % 2 == 0
    is_usual = frame.format.name == "yuv420p" and frame.colorspace in _BT601
    return is_even and is_usual and frame.color_range != ColorRange.JPEG


def _as_array(plane: Any) -> Array:
    return np.ndarray((plane.height, plane.line_size), np.uint8, plane)
