"""Video files as columns of frames or as a "video" field's packets, and frames as a video file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import Colorspace, VideoReformatter
from xxhash import xxh3_64_intdigest

from diskreplay.common.types import Array
from diskreplay.datasets.checks import IncompleteError, check_file, reading
from diskreplay.datasets.columns import Column
from diskreplay.fields.field import Field
from diskreplay.fields.images.video import Encoder
from diskreplay.fields.lossy import Frame, Lossy

# FFmpeg also opens playlists, which name other files and hosts.
_OPTIONS: dict[str, Any] = {"container_options": {"format_whitelist": "mov,matroska,avi"}}
if int(av.__version__.split(".")[0]) < 19:  # Later ones take tags that are not UTF-8 unasked.
    _OPTIONS["metadata_errors"] = "ignore"


@dataclass(frozen=True)
class Clip:
    """Some frames of a video file."""

    path: Path
    name: str
    shape: tuple[int, int, int]
    ticks: Array
    """When each frame is shown, in the file's unit of time."""
    tick_seconds: float
    has_sound: bool

    @classmethod
    def whole(cls, path: Path, name: str) -> "Clip":
        """All of a file's frames, found without decoding them."""
        check_file(path, name)
        with _reading(name), _open(path) as file:
            stream = file.streams.video[0]
            shown = (p for p in file.demux(stream) if p.size and not p.is_discard)
            ticks = np.sort(np.fromiter((packet.pts for packet in shown), np.int64))
            shape = (stream.height, stream.width, 3)
            return cls(path, name, shape, ticks, float(stream.time_base), bool(file.streams.audio))

    def __getitem__(self, frames: slice | Array) -> "Clip":
        return replace(self, ticks=self.ticks[frames])

    def column(self, key: str, levels: Array | None) -> Column:
        """The frames in RGB, or as the values in `levels` that their 12-bit greys stand for."""
        # Decoding starts from a key frame, so a read that follows the one before goes on from it.
        paused: dict[int, Iterator[Array]] = {}

        def read(start: int, stop: int) -> Array:
            frames = paused.pop(start, None) or self[start:].pixels(levels)
            paused.clear()
            values = np.stack(list(islice(frames, stop - start)))
            paused[stop] = frames
            return values

        shape = (len(self.ticks), *self.shape)
        if levels is not None:
            return Column.stored(key, (*shape[:3], 1), levels.dtype, read, compress=True)
        column = Column.stored(key, shape, np.dtype(np.uint8), read, compress="video")
        return replace(column, transcode=lambda start, stop: self[start:stop].transcoded(key))

    def transcoded(self, key: str) -> Array:
        """The frames as a "video" field stores them. Each call has codecs for its own thread."""
        codec, encoder = Lossy(key, Field("uint8", self.shape, "video")), Encoder(self.shape, None)
        stored = np.empty(len(self.ticks), object)
        for row, pixels in enumerate(self.pixels(None, threads=1)):
            before = stored[row - 1].packets if row % codec.group else ()
            packets = (*before, encoder.encode(pixels, key=not before))
            stored[row] = Frame(codec, xxh3_64_intdigest(b"".join(packets)), packets)
        return stored

    def pixels(self, levels: Array | None, threads: int = 0) -> Iterator[Array]:
        """Each frame, from a decoder of its own."""
        converter, shown = VideoReformatter(), math.inf
        with _reading(self.name), _open(self.path) as file:
            stream = file.streams.video[0]
            stream.thread_type, stream.thread_count = "AUTO", threads
            for tick in self.ticks.tolist():
                if tick < shown:
                    file.seek(tick, stream=stream)
                    decoded = file.decode(stream)
                if tick != shown:
                    frame, shown = self._frame_at(tick, decoded), tick
                if levels is not None:
                    yield levels[frame.to_ndarray(format="gray12le")][..., None]
                    continue
                # Unless it is told both, PyAV 15 takes every frame for BT.601 of the narrow range.
                span, colours = frame.color_range, Colorspace.ITU601
                yield converter.reformat(
                    frame, format="rgb24", src_color_range=span, dst_colorspace=colours
                ).to_ndarray()

    def _frame_at(self, tick: int, decoded: Iterator[av.VideoFrame]) -> Any:
        frame = next((f for f in decoded if f.pts is not None and f.pts >= tick), None)
        if frame is None or frame.pts != tick or frame.is_corrupt:
            problem = "is damaged"
        elif (frame.height, frame.width) != self.shape[:2]:
            problem = "changes its size"
        else:
            return frame
        raise IncompleteError(f"{self.name} {problem} at {tick * self.tick_seconds:.2f} s")


def _open(path: Path) -> Any:
    return av.open(str(path), **_OPTIONS)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    with reading(name, (IndexError, TypeError, ValueError)):
        try:
            yield
        except av.FFmpegError as error:  # Its `errno` would pass for one of the system's.
            raise ValueError(error.strerror) from error


class VideoWriter:
    """A new H.264 file, with a key frame every other frame so that any frame is quick to read."""

    def __init__(self, path: Path, shape: tuple[int, ...], fps: float) -> None:
        height, width, _ = shape
        self._file = av.open(str(path), "w")
        settings = {"crf": 18, "g": 2, "preset": "veryfast"}
        options = {name: str(value) for name, value in settings.items()} | {"bf": "0"}
        self._stream = self._file.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), options
        )
        self._stream.height, self._stream.width = height, width
        self._stream.thread_type = "AUTO"
        # Halving the colours' resolution needs even sides.
        self._stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        facts = {"height": height, "width": width, "channels": 3, "fps": fps, "codec": "h264"}
        facts |= {"pix_fmt": self._stream.pix_fmt, **settings}
        self.info = {f"video.{name}": value for name, value in facts.items()} | {
            "has_audio": False,
            "is_depth_map": False,
        }
        """The file, as LeRobot describes one."""

    def write(self, frames: Array) -> None:
        """Add RGB frames. The first is a key frame, so LeRobot can cut there without loss."""
        for row, pixels in enumerate(np.ascontiguousarray(frames)):
            frame = av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
            frame.pict_type = PictureType.NONE if row else PictureType.I
            self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Finish the file."""
        with self._file:
            self._file.mux(self._stream.encode())
