"""Video files as columns of RGB frames, and frames as a video file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from diskreplay.datasets.columns import Series, reading, stored_column
from diskreplay.datasets.transcoding import THREADS, Transcoder
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

# FFmpeg also opens playlists, which name other files and hosts.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}


class Video:
    """An open video file. Reading is fastest from front to back."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._tick = math.inf
        self._converter = VideoReformatter()
        with self._reading():
            self._file = av.open(str(path), container_options=_CONTAINERS, metadata_errors="ignore")
            self._stream = self._file.streams.video[0]
            # Encoding needs the other cores, and with more threads than cores each one waits.
            self._stream.thread_type, self._stream.thread_count = "AUTO", max(THREADS // 2, 1)
            shown = (p.pts for p in self._file.demux(self._stream) if p.size and not p.is_discard)
            self._ticks = np.sort(np.fromiter(shown, np.int64))
            self.shape = (self._stream.height, self._stream.width, 3)
            self.times: Array = self._ticks * float(self._stream.time_base or 0)
            """When each frame is shown, in seconds."""

    def close(self) -> None:
        """Close the file; its columns stop working."""
        self._file.close()

    def column(self, key: str, numbers: Array, transcoder: Transcoder) -> Series:
        """The frames with these numbers."""

        def read(start: int, stop: int) -> Array:
            pixels = np.empty((stop - start, *self.shape), np.uint8)
            with self._reading():
                for row, number in enumerate(numbers[start:stop].tolist()):
                    frame = self._converter.reformat(
                        self._decode(number), format="rgb24", threads=1
                    )
                    pixels[row] = frame.to_ndarray()
            return pixels

        column = stored_column(key, (len(numbers), *self.shape), np.dtype(np.uint8), read)
        if self.shape[0] % 2 or self.shape[1] % 2 or not np.diff(numbers).all():
            return replace(column, compress="video")
        frames = enumerate(transcoder.transcode(key, self.shape, map(self._decode, numbers)))

        def packed(start: int, stop: int) -> Array:
            rows = np.empty(stop - start, object)
            with self._reading():
                for row, (number, frame) in enumerate(islice(frames, len(rows))):
                    assert number == start + row, "an import reads rows once, in order"
                    rows[row] = frame
            return rows

        return replace(column, compress="video", packed=packed)

    def _decode(self, number: int) -> av.VideoFrame:
        tick = int(self._ticks[number])
        if self._tick >= tick:
            self._file.seek(tick, stream=self._stream)
            self._frames = self._file.decode(self._stream)
        self._tick = tick
        frame = next((f for f in self._frames if f.pts is not None and f.pts >= tick), None)
        if frame is None or frame.pts != tick or frame.is_corrupt:
            raise DatasetError(f"frame {number} of {self.name} is damaged; fetch the file again")
        if (frame.height, frame.width) != self.shape[:2]:
            raise DatasetError(f"{self.name} changes its size at frame {number}")
        return frame

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with reading(self.name, (IndexError, TypeError, ValueError)):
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
