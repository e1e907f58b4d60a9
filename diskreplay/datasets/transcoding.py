"""Encoding a video's frames as a "video" field stores them, on every core and never as RGB."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from xxhash import xxh3_64_intdigest

from diskreplay.fields.field import Field
from diskreplay.fields.images.video import Encoder
from diskreplay.fields.lossy import Frame, Lossy
from diskreplay.storage.layout import Array
from diskreplay.storage.native import kernel

THREADS = min(os.cpu_count() or 1, 16)
_TASK_BYTES = 4 << 20
_BT601 = (2, 5, 6)  # FFmpeg's numbers for it, and for "unspecified".
_LEVELS = ((16, 0, 219), (128, 128, 224), (128, 128, 224))


class _Tools(threading.local):
    def __init__(self) -> None:
        self.by_shape: dict[tuple[int, ...], tuple[VideoReformatter, Encoder]] = {}


class Transcoder:
    """Each group of frames starts with a key frame, so any thread can take it."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS)
        self._tools = _Tools()

    def close(self) -> None:
        """Stop the threads."""
        self._pool.shutdown(cancel_futures=True)

    def transcode(
        self, name: str, shape: tuple[int, ...], frames: Iterator[VideoFrame]
    ) -> Iterator[Frame]:
        """These frames, whose sides are even. It works a few groups ahead of what is taken."""
        codec = Lossy(name, Field("uint8", shape, "video"))
        waiting: deque[Future[list[Frame]]] = deque()
        count = codec.group * max(_TASK_BYTES // (codec.group * codec.size), 1)
        while groups := list(islice(frames, count)):
            waiting.append(self._pool.submit(self._encode, codec, groups))
            if len(waiting) > 2 * THREADS:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()

    def _encode(self, codec: Lossy, groups: list[VideoFrame]) -> list[Frame]:
        if codec.shape not in self._tools.by_shape:
            self._tools.by_shape[codec.shape] = VideoReformatter(), Encoder(codec.shape, None)
        converter, encoder = self._tools.by_shape[codec.shape]
        packets: tuple[bytes, ...] = ()
        stored = []
        for frame in groups:
            packets = packets if len(packets) < codec.group else ()
            packets += (encoder.encode_frame(_converted(frame, converter), key=not packets),)
            stored.append(Frame(codec, xxh3_64_intdigest(b"".join(packets)), packets))
        return stored


def _converted(frame: VideoFrame, converter: VideoReformatter) -> VideoFrame:
    """As the encoder takes it. Most videos only need a wider range, which FFmpeg is slow at."""
    is_usual = frame.format.name == "yuv420p" and frame.colorspace in _BT601
    if not is_usual or frame.color_range == ColorRange.JPEG:
        return converter.reformat(
            frame,
            format="yuv420p",
            dst_colorspace=Colorspace.ITU601,
            dst_color_range=ColorRange.JPEG,
            threads=1,
        )
    wide = VideoFrame(frame.width, frame.height, "yuv420p")
    for old, new, levels in zip(frame.planes, wide.planes, _LEVELS, strict=True):
        _widen(_as_array(old), _as_array(new), old.width, *levels)
    return wide


def _as_array(plane: Any) -> Array:
    return np.ndarray((plane.height, plane.line_size), np.uint8, plane)


@kernel
def _widen(source: Array, target: Array, width: int, old: int, new: int, span: int) -> None:
    """Stretch `span` levels to 255, so that the level `old` becomes `new`."""
    gain = np.int32(round(255 * 65536 / span))
    offset = np.int32(new * 65536 + 32768 - old * gain)
    for row in range(len(source)):
        before, after = source[row], target[row]
        for x in range(width):
            level = np.int32(np.int32(before[x]) * gain + offset) >> 16
            after[x] = min(max(np.int32(level), np.int32(0)), np.int32(255))
