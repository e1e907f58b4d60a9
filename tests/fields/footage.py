"""Small films for the tests of images, and a measure of what a codec kept."""

import io
from functools import cache

import numpy as np
from PIL import Image

from diskreplay import Field, ReplayBuffer

SHAPE = (32, 48, 3)
SCHEMES = ("jpeg", "video")


@cache
def _scene(film, height, width):
    coarse = np.random.default_rng(film).integers(0, 256, (3, 40, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width * 13, height), Image.BICUBIC))


def frame(step, film=0, shape=SHAPE):
    """A view that pans, so that each frame is like the last and yet far from it."""
    first = len(shape) == 3 and shape[2] not in (1, 3)
    height, width = shape[1:] if first else shape[:2]
    scene = _scene(film, height, max(width, 48))
    image = scene.take(np.arange(width) + 5 * step, axis=1, mode="wrap")
    channels = 1 if len(shape) == 2 else shape[0 if first else 2]
    image = image[..., :channels]
    return (image.transpose(2, 0, 1) if first else image).reshape(shape).copy()


def frames(steps, films=0, shape=SHAPE):
    steps, films = np.broadcast_arrays(steps, films)
    listed = [frame(*pair, shape) for pair in zip(steps.flat, films.flat, strict=True)]
    return np.reshape(listed, (*steps.shape, *shape))


def assert_near(got, wanted, shape=SHAPE, within=7):
    """Each frame on its own: a neighbour in its place is off by far more."""
    assert got.shape == wanted.shape and got.dtype == np.uint8
    errors = np.abs(got.astype(int) - wanted).reshape(-1, np.prod(shape)).mean(axis=1)
    assert errors.max() < within, errors


def row(step, film=0, done=False):
    flags = {"step": step, "film": film, "reward": 1.0, "done": done}
    return {"obs": frame(step, film), "next_obs": frame(step + 1, film), **flags}


def rows(steps, film=0, done=False):
    return [row(step, film, done and step == steps[-1]) for step in steps]


def store(path, scheme, capacity=None, quality=None):
    fields = {"obs": Field(compress=scheme, quality=quality)}
    return ReplayBuffer(path, capacity, fields=fields, output="numpy", seed=0)


def assert_right(batch):
    assert_near(batch["obs"], frames(batch["step"], batch["film"]))
    assert_near(batch["next_obs"], frames(batch["step"] + 1, batch["film"]))


def as_jpeg(image, **options):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "jpeg", **options)
    return file.getvalue()


def heap_bytes(buffer):
    """What the rows take in the heaps, leaving out the room for more."""
    table, first, end = buffer.store.latest()
    extents = table.clip(first, end)
    return sum(table.chunks[e.chunk].heap_end(e.slot, e.slot + e.rows) for e in extents)
