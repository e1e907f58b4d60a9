"""Encoding a video's frames as a "video" field stores them, on every core and never as RGB."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from av import VideoFrame
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from xxhash import xxh3_64_intdigest

from diskreplay.fields.field import Field
from diskreplay.fields.images.video import Encoder
from diskreplay.fields.lossy import Frame, Lossy

_MAX_THREADS = 16


class _Tools(threading.local):
    def __init__(self) -> None:
        self.by_shape: dict[tuple[int, ...], tuple[VideoReformatter, Encoder]] = {}


class Transcoder:
    """Each group of frames starts with a key frame, so any thread can take it."""

    def __init__(self) -> None:
        self._threads = min(os.cpu_count() or 1, _MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._threads)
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
        while group := list(islice(frames, codec.group)):
            waiting.append(self._pool.submit(self._encode, codec, group))
            if len(waiting) > 2 * self._threads:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()

    def _encode(self, codec: Lossy, group: list[VideoFrame]) -> list[Frame]:
        if codec.shape not in self._tools.by_shape:
            self._tools.by_shape[codec.shape] = VideoReformatter(), Encoder(codec.shape, None)
        converter, encoder = self._tools.by_shape[codec.shape]
        packets: tuple[bytes, ...] = ()
        stored = []
        for frame in group:
            frame = converter.reformat(
                frame,
                format="yuv420p",
                dst_colorspace=Colorspace.ITU601,
                dst_color_range=ColorRange.JPEG,
                threads=1,
            )
            packets += (encoder.encode_frame(frame, key=not packets),)
            stored.append(Frame(codec, xxh3_64_intdigest(b"".join(packets)), packets))
        return stored
