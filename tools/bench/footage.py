"""Camera frames for the benchmarks, and LeRobot's way to store and read them."""

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

FPS, _BLACK = 20, 48
DEFAULT = Path(__file__).resolve().parents[3] / "shared" / "data" / "lerobot"
Read = Callable[[np.ndarray], np.ndarray]
"""Given rows, the frame before each and its own, as `[rows, 2, height, width, 3]`."""


def load(count: int, height: int, width: int) -> np.ndarray:
    """From the video or the folder of videos that `BENCH_VIDEO` names.

    Small footage is tiled, from different moments: stretching it would leave little to encode.
    """
    source = Path(os.environ.get("BENCH_VIDEO", DEFAULT))
    paths = sorted(source.rglob("*.mp4")) if source.is_dir() else [source] * source.exists()
    if not paths:
        raise SystemExit(f"there is no video at {source}; name one with BENCH_VIDEO=PATH")
    film = _cropped(np.array(list(itertools.islice(_decoded(paths, height, width), count))))
    high, wide = film.shape[1:3]
    corners = list(itertools.product(range(0, height, high), range(0, width, wide)))
    frames = np.empty((count, height, width, 3), np.uint8)
    for index, (top, left) in enumerate(corners):
        tiles = frames[:, top : top + high, left : left + wide]
        for moment, tile in enumerate(tiles, index * len(film) // len(corners)):
            tile[...] = film[moment % len(film), : tile.shape[0], : tile.shape[1]]
    return frames


def _decoded(paths: list[Path], height: int, width: int) -> Iterator[np.ndarray]:
    """Large frames shrink until they just cover this size, with a margin to crop."""
    converter = VideoReformatter()
    for path in paths:
        with av.open(path) as file:
            for frame in file.decode(video=0):
                scale = min(max((height + 6) / frame.height, (width + 6) / frame.width), 1)
                size = round(frame.width * scale), round(frame.height * scale)
                yield converter.reformat(frame, *size, "rgb24").to_ndarray()


def _cropped(film: np.ndarray) -> np.ndarray:
    """Without black bars, which cost nothing to store, and off the grid of the source's codec.

    On that grid, H.264 would find its own blocks and colour samples again, and gain about 0.8 dB.
    """
    lit = film[::10].max(axis=(0, 3)) > _BLACK
    spans = []
    for found in (np.flatnonzero(lit.any(axis=1)), np.flatnonzero(lit.any(axis=0))):
        spans.append(slice((found[0] + 2) | 1, (found[-1] - 1) | 1))
    return film[:, spans[0], spans[1]]


def write_av1(path: Path, frames: np.ndarray) -> None:
    """LeRobot's default: SVT-AV1, a key frame every 2, CRF 30, preset 12."""
    os.environ["SVT_LOG"] = "1"
    with av.open(path, "w") as file:
        stream = file.add_stream("libsvtav1", FPS, options={"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "yuv420p"
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())


def pyav(path: Path) -> Read:
    file, converter = av.open(path), VideoReformatter()
    stream = file.streams.video[0]
    stream.thread_count, tick = 1, int(1 / (FPS * stream.time_base))

    def read(rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), 2, stream.height, stream.width, 3), np.uint8)
        for pair, row in zip(batch, rows.tolist(), strict=True):
            file.seek((row - 1) * tick, stream=stream)
            wanted = (frame for frame in file.decode(stream) if frame.pts >= (row - 1) * tick)
            for target, frame in zip(pair, wanted, strict=False):
                target[...] = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        return batch

    return read
