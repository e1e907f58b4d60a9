"""Small source files, and ways to look at what was imported from them."""

import io
import warnings

import h5py
import numpy as np
from PIL import Image

from diskreplay import import_dataset
from diskreplay.sampling.episodes import COLUMNS


def save(path, arrays):
    """Write flat names to an npz or HDF5 file, by the path's suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            for name, array in arrays.items():
                file[name] = array
    return path


def flags(length, *rows):
    return np.isin(np.arange(length), rows)


def d4rl(**changes):
    """Six steps: three that terminate, two cut by the time limit, and an unfinished one."""
    arrays = {
        "observations": np.arange(12, dtype=np.float32).reshape(6, 2),
        "actions": np.arange(6) + 10,
        "rewards": np.arange(6) / 2,
        "terminals": flags(6, 2),
        "timeouts": flags(6, 4),
    }
    return {name: array for name, array in (arrays | changes).items() if array is not None}


def frames(count):
    """Smooth RGB frames, each redder than the one before."""
    pixels = np.empty((count, 32, 48, 3), np.uint8)
    pixels[..., 0] = 14 * np.arange(count)[:, None, None] + 20
    pixels[..., 1] = 2 * np.arange(48) + 60
    pixels[..., 2] = 240 - np.arange(32)[:, None] - pixels[..., 0] // 2
    return pixels


def encoded(frame, format="JPEG"):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, format, quality=95)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def stored_bytes(store):
    return b"".join(file.read_bytes() for file in store.iterdir())


class Imported:
    """The rows, episode lengths and warnings of an import."""

    def __init__(self, source, folder, **options):
        self.path = folder / f"imported-{len(list(folder.iterdir()))}"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            buffer = import_dataset(source, self.path, output="numpy", **options)
        with buffer:
            self.rows = buffer[:]
            self.lengths = episode_lengths(buffer)
            self.source = buffer.attrs["source"]
            self.labels = buffer.episode_table()
            del self.labels["origin"]  # Every import has new ones.
            self.facts = {k: v.tolist() for k, v in self.labels.items() if k not in COLUMNS}
            self.told = dict(self.facts)  # The labels but for the episodes' numbers.
            self.numbers = self.told.pop("source_episode", None)
            self.attrs = dict(buffer.attrs)
            self.schema = dict(buffer.schema)
        self.warnings = "\n".join(str(warning.message) for warning in caught)

    def __getitem__(self, name):
        return self.rows[name]

    def where(self, flag):
        return np.flatnonzero(self.rows[flag]).tolist()


def episode_lengths(buffer):
    key = next(iter(buffer.schema))
    episodes = buffer.episodes(keys=[key])
    return episodes[:].mask.sum(axis=1).tolist() if len(episodes) else []
