"""What the lossy codecs take and refuse, and the lossless predictor."""

import io
import sys

import numpy as np
import pytest
import torch
import zstandard
from PIL import Image

from diskreplay import CorruptStoreError, Field, ReplayBuffer, SchemaError, inspection, mix
from diskreplay.fields.codec import Form
from diskreplay.fields.lossy import Frame
from tests.fields.footage import (
    SCHEMES,
    SHAPE,
    as_jpeg,
    assert_near,
    frame,
    frames,
    heap_bytes,
    rows,
    store,
)
from tests.helpers import chunk_of

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)
SHAPES = [(32, 48), (33, 47, 1), (1, 33, 47), (33, 47, 3), (3, 33, 47), (3, 32, 48), (1, 1)]


@each_scheme
@pytest.mark.parametrize("shape", SHAPES)
def test_every_layout_comes_back_in_its_own_shape(tmp_path, scheme, shape):
    film = frames(range(9), 0, shape)
    with store(tmp_path / "s", scheme) as buffer:
        buffer.add(obs=film[0])
        buffer.add(obs=torch.from_numpy(film[1]))
        buffer.extend(obs=np.asfortranarray(film[2:6]))
        buffer.extend(obs=list(film[6:]))
        assert buffer.schema["obs"] == Field("uint8", shape, scheme)
        assert_near(buffer[:]["obs"], film, shape)
        assert np.array_equal(buffer[6]["obs"], buffer[:]["obs"][6])


@each_scheme
def test_flat_colours_keep_their_level(tmp_path, scheme):
    colours = np.array([[0, 0, 0], [255, 255, 255], [255, 0, 0], [20, 200, 90]], np.uint8)
    film = np.broadcast_to(colours[:, None, None], (4, *SHAPE))
    with store(tmp_path / "s", scheme) as buffer:
        buffer.extend(obs=film)
        assert_near(buffer[:]["obs"], film, within=2)


@each_scheme
def test_more_quality_costs_bytes_and_keeps_detail(tmp_path, scheme):
    film, sizes, errors = frames(range(12)), [], []
    for quality in (1, 40, None, 100):
        with store(tmp_path / str(quality), scheme, quality=quality) as buffer:
            buffer.extend(obs=film)
            sizes.append(heap_bytes(buffer))
            errors.append(np.abs(buffer[:]["obs"].astype(int) - film).mean())
    assert sizes == sorted(set(sizes)) and errors == sorted(errors, reverse=True)


@each_scheme
@pytest.mark.parametrize(
    "value",
    [
        np.zeros((8, 8, 3), np.float32),
        np.zeros((8, 8), np.uint16),
        np.zeros((8, 8, 4), np.uint8),
        np.zeros((2, 8, 8, 3), np.uint8),
        np.zeros((0, 8, 3), np.uint8),
        np.zeros((2, 8193), np.uint8),
        np.zeros(64, np.uint8),
        "a text",
        b"not a picture",
        {"image": frame(0), "state": np.zeros(3)},
    ],
)
def test_only_images_are_taken(tmp_path, scheme, value):
    with store(tmp_path / "s", scheme) as buffer:
        with pytest.raises(SchemaError, match="obs"):
            buffer.add(obs=value)
        buffer.add(obs=frame(0))
        with pytest.raises(SchemaError, match="obs"):
            buffer.add(obs=value)
        with pytest.raises(SchemaError):
            buffer.extend(obs=[frame(1), value])
        with pytest.raises(SchemaError, match="uint8"):
            buffer.add(obs=np.zeros(SHAPE, np.float32))
        buffer.add(obs=frame(2))
        assert_near(buffer[:]["obs"], frames([0, 2]))


@pytest.mark.parametrize(
    "options",
    [
        {"compress": "png"},
        {"compress": True, "quality": 50},
        {"quality": 50},
        *({"compress": "video", "quality": quality} for quality in (0, 101, 0.5, True, "9")),
    ],
)
def test_senseless_options_are_refused(options):
    with pytest.raises(SchemaError, match=r"compress|quality"):
        Field(**options)


def test_declarations_must_agree(tmp_path):
    for index, field in enumerate(
        [Field("json", None, "jpeg"), Field(None, (None, 48, 3), "jpeg")]
    ):
        buffer = ReplayBuffer(tmp_path / str(index), fields={"obs": field})
        with buffer, pytest.raises(SchemaError, match="takes uint8 images"):
            buffer.add(obs=frame(0))
    fields = {"obs": Field(compress=True), "next_obs": Field(compress="video")}
    buffer = ReplayBuffer(tmp_path / "twins", fields=fields)
    with buffer, pytest.raises(SchemaError, match="compressed alike"):
        buffer.extend(rows(range(2)))
    with store(tmp_path / "s", "video", quality=60) as buffer:
        buffer.extend(rows(range(2)))
    store(tmp_path / "s", "video").close()
    for scheme, quality in (("jpeg", None), (True, None), ("video", 61)):
        with pytest.raises(SchemaError, match="cannot change"):
            store(tmp_path / "s", scheme, quality=quality)


def test_jpeg_bytes_are_kept_as_they_are(tmp_path):
    files = [as_jpeg(frame(step), quality=70, progressive=step % 2) for step in range(9)]
    padded = np.zeros((2, 4000), np.uint8)
    for target, file in zip(padded, files[7:], strict=True):
        target[: len(file)] = list(file)
    with store(tmp_path / "s", "jpeg", quality=5) as buffer:
        buffer.extend(obs=np.array(files[:2], object))
        buffer.add(obs=files[2])
        buffer.add(obs=np.frombuffer(files[3], np.uint8))
        buffer.extend(obs=[bytearray(files[4])])
        buffer.extend(obs=np.array(files[5:7]))
        buffer.extend(obs=padded)
        wanted = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])
        assert_near(buffer[:]["obs"], wanted, within=0.5)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "s").glob("chunk*"))
    assert all(stored.count(file) == 1 for file in files)


def test_unusable_jpeg_bytes_are_refused_when_given(tmp_path):
    good = as_jpeg(frame(0))
    cmyk = io.BytesIO()
    Image.fromarray(frame(0)).convert("CMYK").save(cmyk, "jpeg")
    with store(tmp_path / "s", "jpeg") as buffer:
        buffer.add(obs=good)
        for bad in (b"", good[:20], good[:-60], as_jpeg(frame(0)[:16]), cmyk.getvalue()):
            with pytest.raises(SchemaError, match="JPEG"):
                buffer.add(obs=bad)
        with pytest.raises(SchemaError, match="use add"):
            buffer.extend(obs=good)
        buffer.add(obs=good[:-2] + bytes(40) + good[-2:])  # As webcams pad them.
        assert np.array_equal(*buffer[:]["obs"])
    with store(tmp_path / "v", "video") as buffer, pytest.raises(SchemaError, match="only 'jpeg'"):
        buffer.add(obs=good)


@each_scheme
def test_any_flipped_bit_in_a_packet_is_reported(tmp_path, scheme):
    with store(tmp_path / "s", scheme) as buffer:
        buffer.extend(rows(range(3)))
        whole, size = buffer[:]["next_obs"], heap_bytes(buffer)
        chunk, _ = chunk_of(buffer, 0)
        data = np.memmap(chunk.path, offset=chunk.heap_offset)
        for at in np.random.default_rng(0).integers(size, size=40):
            data[at] ^= 4
            with pytest.raises(CorruptStoreError, match=chunk.path.name):
                buffer[:]
            data[at] ^= 4
        assert np.array_equal(buffer[:]["next_obs"], whole)
        np.memmap(chunk.path, offset=chunk.rows_offset)[36:40] = 0  # The first packet's length.
        with pytest.raises(CorruptStoreError):
            buffer[0]


@each_scheme
def test_nonsense_under_right_checksums_is_reported(tmp_path, scheme):
    """As a faulty writer would leave it."""

    def newest_frame(buffer):
        ids = np.array([len(buffer) - 1])
        return buffer.store.read(buffer.store.latest(), ids, ["obs"], Form.STORED)["obs"][0]

    with store(tmp_path / "big", scheme) as big, store(tmp_path / "s", scheme) as buffer:
        big.add(obs=np.zeros((600, 800, 3), np.uint8))
        larger = newest_frame(big).packets
        buffer.extend(obs=frames(range(2)))
        good, whole = newest_frame(buffer), buffer[:]["obs"]
        noise, (*earlier, last) = np.random.default_rng(0).bytes(300), good.packets
        cut = [(*earlier, last[: len(last) * tenths // 10]) for tenths in range(1, 10)]
        no_key_frame = [(last,)] if earlier else []
        for packets in (larger, (noise,), (good.packets[0][:12],), *cut, *no_key_frame):
            id = buffer.add(obs=Frame(good.codec, 0, packets))
            with pytest.raises(CorruptStoreError, match="cannot be read"):
                buffer.read([id])
            assert np.array_equal(buffer[:2]["obs"], whole)


@pytest.mark.parametrize(("scheme", "module"), [("jpeg", "simplejpeg"), ("video", "av")])
def test_a_missing_library_is_named(tmp_path, monkeypatch, scheme, module):
    with store(tmp_path / "s", scheme) as buffer:
        buffer.extend(rows(range(3)))
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"diskreplay.fields.images.{scheme}")
    assert inspection.info(tmp_path / "s")["fields"]["obs"]["compress"] == scheme
    with store(tmp_path / "s", scheme) as buffer:
        assert buffer.steps(keys="step")[:]["step"].tolist() == [0, 1, 2]
        for call in (lambda: buffer.sample(1), lambda: buffer.extend(rows(range(3, 5)))):
            with pytest.raises(ModuleNotFoundError, match=rf"{module}.*diskreplay\[cameras\]"):
                call()
        assert len(buffer) == 3


def photographs(shape):
    film = frames(range(4), 0, shape)
    return np.minimum(film, 250) + np.random.default_rng(0).integers(0, 3, film.shape, np.uint8)


@pytest.mark.parametrize("shape", [(65, 67, 3), (3, 65, 67), (95, 97), (95, 97, 1), (1, 95, 97)])
def test_photographs_are_predicted_and_lose_nothing(tmp_path, shape):
    film = photographs(shape)
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with store(tmp_path / "s", True) as buffer:
        buffer.extend(obs=film)
        plain = sum(len(zstandard.compress(image.tobytes(), 1)) for image in film)
        assert heap_bytes(buffer) < 0.8 * plain
        buffer.extend(obs=[noise, 0 * noise])
    with store(tmp_path / "s", True) as buffer:
        assert np.array_equal(buffer[:]["obs"], [*film, noise, 0 * noise])
        stacks = buffer.steps(stack=2, pad="zeros")[:2]["obs"]
        assert np.array_equal(stacks, [[0 * noise, film[0]], film[:2]])


def test_other_arrays_are_stored_without_the_predictor(tmp_path):
    fields = dict.fromkeys(("obs", "depth"), Field(compress=True))
    depth = photographs((200, 200)).astype(np.uint16) * 9
    with ReplayBuffer(tmp_path / "s", fields=fields, output="numpy") as buffer:
        buffer.extend(obs=photographs((84, 84)), depth=depth)
        assert np.array_equal(buffer[:]["depth"], depth)
    assert b"predictor" not in (tmp_path / "s" / "state").read_bytes()


def test_a_very_large_batch_of_other_arrays(tmp_path):
    depth = photographs((256, 256)).astype(np.uint16) * 9
    depth[1] = np.random.default_rng(0).integers(1 << 16, size=(256, 256))  # It does not shrink.
    with store(tmp_path / "s", True) as buffer:
        buffer.extend(obs=depth)
        ids = np.arange(256) % 4
        assert np.array_equal(buffer.read(ids)["obs"], depth[ids])


def test_stores_with_and_without_the_predictor_mix(tmp_path):
    film = photographs((65, 67, 3))
    with store(tmp_path / "a", True) as packed, store(tmp_path / "b", False) as raw:
        packed.extend(obs=[film[0], 0 * film[0] + 7])
        raw.extend(obs=film[1:])
        for both in (mix([packed, raw]), mix([raw, packed])):
            whole = both[:]
            assert len(np.unique(whole["obs"].sum(axis=(1, 2, 3)))) == 5
            for id, image in zip(whole.ids, whole["obs"], strict=True):
                assert np.array_equal(both.read([id])["obs"][0], image)


def test_garbled_residuals_are_reported(tmp_path):
    with store(tmp_path / "s", True) as buffer:
        buffer.add(obs=photographs((65, 67, 3))[0])
        chunk, _ = chunk_of(buffer, 0)
        np.memmap(chunk.path, offset=chunk.heap_offset)[2:12] = 255
        with pytest.raises(CorruptStoreError):
            buffer[0]
