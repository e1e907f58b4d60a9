"""Video files as columns of frames or as a "video" field's packets, and frames as a video file."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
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
_NEAR_SECONDS = 1  # Up to here, decoding on is taken to be quicker than seeking.
_LOST = 1 << 62  # After a damaged frame: any other frame is then before it, and is sought.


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


class Decoder:
    """Keeps its last file open, and seeks only if a clip does not go on from the one before."""

    def __init__(self, threads: int = 0) -> None:
        self._threads = threads
        self._path: Path | None = None
        self._file: Any = None
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._frame: Any = None
        self._tick = 0
        self._converter = VideoReformatter()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def frames(self, clip: Clip, levels: Array | None = None) -> Iterator[Array]:
        """The clip as RGB frames, or as the values in `levels` that its 12-bit greys stand for."""
        with _reading(clip.name):
            for row, tick in enumerate(clip.ticks.tolist()):
                is_far = not row and tick > self._tick + _NEAR_SECONDS / clip.tick_seconds
                if clip.path != self._path or tick < self._tick or is_far:
                    self._seek(clip.path, tick)
                if self._frame is None or tick != self._tick:
                    self._tick = _LOST
                    self._frame, self._tick = self._decode(clip, tick), tick
                if levels is not None:
                    yield levels[self._frame.to_ndarray(format="gray12le")][..., None]
                    continue
                # Unless it is told both, PyAV 15 takes every frame for BT.601 of the narrow range.
                span, colours = self._frame.color_range, Colorspace.ITU601
                yield self._converter.reformat(
                    self._frame, format="rgb24", src_color_range=span, dst_colorspace=colours
                ).to_ndarray()

    def column(self, key: str, clip: Clip, levels: Array | None) -> Column:
        def read(start: int, stop: int) -> Array:
            return np.stack(list(self.frames(clip[start:stop], levels)))

        shape = (len(clip.ticks), *clip.shape)
        if levels is not None:
            return Column.stored(key, (*shape[:3], 1), levels.dtype, read, compress=True)
        column = Column.stored(key, shape, np.dtype(np.uint8), read, compress="video")
        return replace(column, transcode=lambda start, stop: _transcoded(key, clip[start:stop]))

    def _seek(self, path: Path, tick: int) -> None:
        if path != self._path:
            self.close()
            self._path, self._file, self._converter = path, _open(path), VideoReformatter()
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
        raise IncompleteError(f"{clip.name} {problem} at {tick * clip.tick_seconds:.2f} s")


def _transcoded(key: str, clip: Clip) -> Array:
    """The frames as a "video" field stores them. Each call has its own codecs, for its thread."""
    codec, encoder = Lossy(key, Field("uint8", clip.shape, "video")), Encoder(clip.shape, None)
    stored = np.empty(len(clip.ticks), object)
    with closing(Decoder(threads=1)) as decoder:
        for row, pixels in enumerate(decoder.frames(clip)):
            before = stored[row - 1].packets if row % codec.group else ()
            packets = (*before, encoder.encode(pixels, key=not before))
            stored[row] = Frame(codec, xxh3_64_intdigest(b"".join(packets)), packets)
    return stored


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
