"""Video files as columns of RGB frames, and frames as a video file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from diskreplay.datasets.columns import Column, reading, stored_column
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

# FFmpeg also opens playlists, which name other files and hosts.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
_NEAR_SECONDS = 1  # Up to here, decoding on is taken to be quicker than seeking.


@dataclass(frozen=True)
class Clip:
    """Some frames of a video file."""

    path: Path
    name: str
    shape: tuple[int, int, int]
    ticks: Array
    """When each frame is shown, in the file's unit of time."""
    tick_seconds: float
    is_key: Array

    @classmethod
    def whole(cls, path: Path, name: str) -> "Clip":
        """All of a file's frames, found without decoding them."""
        with _reading(name), _open(path) as file:
            stream = file.streams.video[0]
            shown = (p for p in file.demux(stream) if p.size and not p.is_discard)
            frames = np.fromiter(((p.pts, p.is_keyframe) for p in shown), np.dtype((np.int64, 2)))
            ticks, is_key = frames[frames[:, 0].argsort()].T
            shape = (stream.height, stream.width, 3)
            return cls(path, name, shape, ticks, float(stream.time_base), is_key)

    def __len__(self) -> int:
        return len(self.ticks)

    def __getitem__(self, frames: slice | Array) -> "Clip":
        return replace(self, ticks=self.ticks[frames], is_key=self.is_key[frames])

    def pieces(self, least: int, most: int) -> Iterator["Clip"]:
        """Cut at key frames where it can be, since decoding starts from one."""
        start = 0
        while start < len(self):
            keys = np.flatnonzero(self.is_key[start + least : start + most])
            stop = start + (least + int(keys[0]) if len(keys) else most)
            yield self[start:stop]
            start = stop


class Decoder:
    """Keeps its last file open, and seeks only if a clip does not go on from the one before."""

    def __init__(self, threads: int = 0) -> None:
        self._threads = threads
        self._path: Path | None = None
        self._file: Any = None
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._frame: Any = None
        self._tick = 0

    def close(self) -> None:
        if self._file:
            self._file.close()

    def frames(self, clip: Clip) -> Iterator[av.VideoFrame]:
        """The clip's frames, in the file's own colours."""
        with _reading(clip.name):
            for row, tick in enumerate(clip.ticks.tolist()):
                is_far = not row and tick > self._tick + _NEAR_SECONDS / clip.tick_seconds
                if clip.path != self._path or tick < self._tick or is_far:
                    self._seek(clip.path, tick)
                if self._frame is None or tick != self._tick:
                    self._frame, self._tick = self._decode(clip, tick), tick
                yield self._frame

    def column(self, key: str, clip: Clip) -> Column:
        """The clip as RGB frames."""

        def read(start: int, stop: int) -> Array:
            pixels, converter = np.empty((stop - start, *clip.shape), np.uint8), VideoReformatter()
            for row, frame in enumerate(self.frames(clip[start:stop])):
                pixels[row] = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            return pixels

        column = stored_column(key, (len(clip), *clip.shape), np.dtype(np.uint8), read)
        return replace(column, compress="video")

    def _seek(self, path: Path, tick: int) -> None:
        if path != self._path:
            self.close()
            self._path, self._file = path, _open(path)
            stream = self._file.streams.video[0]
            stream.thread_type, stream.thread_count = "AUTO", self._threads
        self._file.seek(tick, stream=self._file.streams.video[0])
        self._frames, self._frame = self._file.decode(video=0), None

    def _decode(self, clip: Clip, tick: int) -> av.VideoFrame:
        frame = next((f for f in self._frames if f.pts is not None and f.pts >= tick), None)
        if frame is None or frame.pts != tick or frame.is_corrupt:
            problem = "is damaged"
        elif (frame.height, frame.width) != clip.shape[:2]:
            problem = "changes its size"
        else:
            return frame
        raise DatasetError(f"{clip.name} {problem} at {tick * clip.tick_seconds:.2f} s")


def _open(path: Path) -> Any:
    return av.open(str(path), container_options=_CONTAINERS, metadata_errors="ignore")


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
        options = {"crf": "18", "g": "2", "preset": "veryfast"}
        self._stream = self._file.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), options
        )
        self._stream.height, self._stream.width = height, width
        self._stream.thread_type = "AUTO"
        # Halving the colours' resolution needs even sides.
        self._stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        facts = {"height": height, "width": width, "channels": 3, "fps": fps, "codec": "h264"}
        facts |= {"pix_fmt": self._stream.pix_fmt, "is_depth_map": False}
        self.info = {f"video.{name}": value for name, value in facts.items()} | {"has_audio": False}
        """The file, as LeRobot describes one."""

    def write(self, frames: Array) -> None:
        """Add RGB frames."""
        for pixels in np.ascontiguousarray(frames):
            self._file.mux(self._stream.encode(av.VideoFrame.from_numpy_buffer(pixels, "rgb24")))

    def close(self) -> None:
        """Finish the file."""
        with self._file:
            self._file.mux(self._stream.encode())
