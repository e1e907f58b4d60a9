"""Video files as columns of frames or as a "video" field's packets, and frames as a video file."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av import VideoFrame
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from xxhash import xxh3_64_intdigest

from diskreplay._native.pixels import widen
from diskreplay.common.types import Array
from diskreplay.datasets.checks import check_file
from diskreplay.datasets.columns import Column, IncompleteError, reading, stored_column
from diskreplay.fields.field import Field
from diskreplay.fields.images.video import Encoder
from diskreplay.fields.lossy import Frame, Lossy

# FFmpeg also opens playlists, which name other files and hosts.
_OPTIONS: dict[str, Any] = {"container_options": {"format_whitelist": "mov,matroska,avi"}}
if int(av.__version__.split(".")[0]) < 19:  # Later ones take tags that are not UTF-8 unasked.
    _OPTIONS["metadata_errors"] = "ignore"
_NEAR_SECONDS = 1  # Up to here, decoding on is taken to be quicker than seeking.
_LOST = 1 << 62  # After a damaged frame: any other frame is then before it, and is sought.
_THREADS = min(os.cpu_count() or 1, 16)
_LEAST_FRAMES, _MOST_FRAMES = 128, 512  # In a task, whose packets wait in memory.
_MOST_PIXEL_BYTES = 256 << 20
_BT601 = (2, 5, 6)  # FFmpeg's numbers for it, and for "unspecified".
_LEVELS = ((16, 0, 219), (128, 128, 224), (128, 128, 224))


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
    has_sound: bool

    @classmethod
    def whole(cls, path: Path, name: str) -> "Clip":
        """All of a file's frames, found without decoding them."""
        check_file(path, name)
        with _reading(name), _open(path) as file:
            stream = file.streams.video[0]
            shown = (p for p in file.demux(stream) if p.size and not p.is_discard)
            frames = np.fromiter(((p.pts, p.is_keyframe) for p in shown), np.dtype((np.int64, 2)))
            ticks, is_key = frames[frames[:, 0].argsort()].T
            shape = (stream.height, stream.width, 3)
            has_sound = bool(file.streams.audio)
            return cls(path, name, shape, ticks, float(stream.time_base), is_key, has_sound)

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
        self._converter = VideoReformatter()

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
                    self._tick = _LOST
                    self._frame, self._tick = self._decode(clip, tick), tick
                yield self._frame

    def rgb(self, frame: av.VideoFrame) -> Array:
        """The pixels of a frame that `frames` gave."""
        # Unless it is told both, PyAV 15 takes every frame for BT.601 of the narrow range.
        return self._converter.reformat(
            frame,
            format="rgb24",
            src_color_range=frame.color_range,
            dst_colorspace=Colorspace.ITU601,
        ).to_ndarray()

    def column(self, key: str, clip: Clip, levels: Array | None = None) -> Column:
        """The clip as RGB frames, or as the values in `levels` that its 12-bit greys stand for."""
        shape = clip.shape if levels is None else (*clip.shape[:2], 1)
        dtype = np.dtype(np.uint8) if levels is None else levels.dtype

        def read(start: int, stop: int) -> Array:
            pixels = np.empty((stop - start, *shape), dtype)
            for row, frame in enumerate(self.frames(clip[start:stop])):
                if levels is None:
                    pixels[row] = self.rgb(frame)
                else:
                    pixels[row, ..., 0] = levels[
                        np.asarray(frame.to_ndarray(format="gray12le"), np.intp)
                    ]
            return pixels

        column = stored_column(key, (len(clip), *shape), dtype, read)
        return replace(column, compress="video" if levels is None else True)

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


class Transcoder:
    """A thread for each core decodes and encodes a clip of its own, or a piece of a long one."""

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
