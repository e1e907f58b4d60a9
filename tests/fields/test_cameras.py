"""Lossy fields keep every promise of a store: rings, streams, rewinds, readers and copies."""

import pickle
import shutil
import tracemalloc
from random import Random

import gymnasium
import numpy as np
import pytest

import diskreplay
from diskreplay import Field, ReplayBuffer, inspection
from diskreplay.cli import main
from diskreplay.fields import frame_encoder
from diskreplay.fields.codec import Form
from diskreplay.fields.images import video
from diskreplay.gym import Record
from diskreplay.store import snapshot
from tests.fields.footage import (
    SCHEMES,
    SHAPE,
    as_jpeg,
    assert_near,
    assert_right,
    frame,
    frames,
    heap_bytes,
    row,
    rows,
    store,
)
from tests.helpers import ROOT, chunk_of, python_blocks
from tools.crash.workload import small_chunks

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


@pytest.fixture
def calls(monkeypatch):
    """Counts what the video library is asked for."""
    counts = {"encoders": 0, "encoded": 0, "decoded": 0}

    def count(owner, name, key):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            counts[key] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(video.Encoder, "__init__", "encoders")
    count(video.Encoder, "encode", "encoded")
    count(video.av, "Packet", "decoded")
    return counts


def assert_shared(buffer):
    """Within an episode, a row's `next_obs` is exactly the next one's `obs`."""
    batch = buffer[:]
    later = buffer.shift(batch.ids, 1)
    assert np.array_equal(batch["next_obs"][later >= 0], buffer.read(later[later >= 0])["obs"])


@each_scheme
def test_random_calls_on_a_ring_of_interleaved_streams(tmp_path, scheme):
    random, buffer = Random(0), store(tmp_path / "s", scheme, 40)
    reader, seen = ReplayBuffer(tmp_path / "s", mode="r", output="numpy"), {}

    def following(stream):
        steps = buffer.steps(keys=["step", "film", "done"])[:]
        own = np.flatnonzero(steps["film"] == stream) if len(buffer) else []
        return int(steps["step"][own[-1]]) + 1 if len(own) else random.randrange(50)

    with small_chunks():
        buffer.extend(rows(range(2)))
        buffer.checkpoint("mark")
        for turn in range(100):
            stream, call = random.randrange(3), random.random()
            if call < 0.55:
                buffer.add(row(following(stream), stream, call < 0.05), stream=stream)
            elif call < 0.75:
                starts = [following(own) for own in range(3)]
                steps = [row(starts[own] + step, own) for step in range(2) for own in range(3)]
                buffer.extend(steps, stream=[0, 1, 2] * 2)
            elif call < 0.85 and len(buffer) > 1:
                seen.pop(buffer[-1:].ids.item(), None)
                buffer.pop()
            elif call < 0.9:
                buffer.checkpoint("mark")
            elif call < 0.94:
                buffer.restore("mark")
                seen.clear()
            else:
                buffer.close()
                buffer = store(tmp_path / "s", scheme)
            if turn % 5 == 0:
                batch = reader[:]
                assert_right(batch)
                assert_shared(reader)
                for id, image in zip(batch.ids.tolist(), batch["obs"], strict=True):
                    assert np.array_equal(seen.setdefault(id, image), image)
    with buffer:
        buffer.verify()
        first, last = buffer[[0, -1]].ids.tolist()
        assert first > 0 and chunk_of(buffer, first)[0] is not chunk_of(buffer, last)[0]


@each_scheme
def test_next_obs_takes_no_room_and_streams_cost_nothing(tmp_path, scheme):
    with store(tmp_path / "a", scheme) as alone, store(tmp_path / "b", scheme) as mixed:
        for film in range(3):
            alone.extend(obs=frames(range(9), film), done=np.arange(9) == 8)
        for step in range(8):
            mixed.extend([row(step, film) for film in range(3)], stream=range(3))
        assert len(mixed.episodes()) == 3
        assert heap_bytes(mixed) < 1.15 * heap_bytes(alone)


@each_scheme
def test_resets_are_judged_on_the_frames_as_given(tmp_path, scheme):
    flat = np.full(SHAPE, 100, np.uint8)
    touched = flat.copy()
    touched[5, 5, 2] += 1  # Far too little for a codec to keep.
    with store(tmp_path / "s", scheme) as buffer:
        buffer.add(obs=frame(0), next_obs=flat)
        buffer.add(obs=touched, next_obs=frame(1))
    with store(tmp_path / "s", scheme) as buffer:
        reused = frame(1)
        buffer.add(obs=reused, next_obs=frame(2))
        reused[...] = frame(2)
        buffer.add(obs=reused, next_obs=frame(3))
        assert buffer.episode_table()["length"].tolist() == [1, 3]
        assert_shared(buffer)


@each_scheme
def test_every_view_shows_the_frames_of_the_rows(tmp_path, scheme):
    with store(tmp_path / "s", scheme) as buffer, ReplayBuffer(tmp_path / "raw") as raw:
        for step in range(7):
            buffer.extend([row(step, film, step == 6) for film in range(3)], stream=range(3))
        raw.extend(dict(buffer[:]), stream=np.arange(21) % 3)
        for own in (buffer, raw):
            own.drop_episodes([1])
        for view in (
            lambda own: own.steps(stack=3, pad="zeros"),
            lambda own: own.transitions(3, stack=2),
            lambda own: own.windows({"obs": [2, -1, 0], "next_obs": [9]}, pad="zeros"),
            lambda own: own.sequences(4, burn_in=2, partial=True),
            lambda own: own.episodes(bootstrap=True),
        ):
            for name in ("obs", "next_obs"):
                assert np.array_equal(view(buffer)[:][name], view(raw)[:][name])
                assert np.array_equal(view(buffer)[1][name], view(raw)[1][name])
        assert np.allclose(*(inspection.stats(b)["fields"]["obs"]["mean"] for b in (buffer, raw)))


def test_stores_of_every_kind_of_compression_mix(tmp_path):
    kinds = [False, "video", True, "jpeg"]
    buffers = [store(tmp_path / str(kind), kind) for kind in kinds]
    for film, buffer in enumerate(buffers):
        buffer.extend(rows(range(6), film))
    views = [buffer.transitions(stack=2, pad="zeros") for buffer in buffers]
    batch = diskreplay.mix(views, [1] * 4).sample(60)
    for film, view in enumerate(views):
        wanted = view.read(batch["step"][batch.source == film])
        assert len(wanted.ids)
        for name in ("obs", "next_obs"):
            assert np.array_equal(batch[name][batch.source == film], wanted[name])
        buffers[film].close()


def test_a_batch_decodes_each_frame_once(tmp_path, calls):
    with store(tmp_path / "s", "video") as buffer:
        buffer.extend(rows(range(20)))
        assert calls["encoded"] == 21
        buffer.transitions(stack=4).read(np.random.default_rng(0).permutation(40) % 20)
        assert 17 <= calls["decoded"] <= 21


def test_many_streams_share_a_limited_number_of_encoders(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(frame_encoder, "MAX_ENCODERS", 4)
    monkeypatch.setattr(frame_encoder, "_KEPT_FRAMES", 6)
    with store(tmp_path / "s", "video") as buffer:
        for step in range(6):
            buffer.extend([row(step, film) for film in range(10)], stream=range(10))
        assert (calls["encoders"], calls["encoded"], len(buffer.episodes())) == (4, 70, 10)
        assert_right(buffer[:])
        assert_shared(buffer)


def test_a_frame_seen_twice_is_shared_with_the_row_that_stays(tmp_path):
    with store(tmp_path / "s", "video") as buffer:
        buffer.extend(obs=frames([0, 1, 2, 3]), next_obs=frames([1, 2, 3, 1]))
        for _ in range(3):
            buffer.pop()
        buffer.add(obs=frame(1), next_obs=frame(0))
        assert len(buffer.episodes()) == 1
        assert_shared(buffer)


def test_a_copy_of_many_streams_encodes_each_frame_once(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(frame_encoder, "_KEPT_FRAMES", 2)
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 1 << 14)
    with store(tmp_path / "raw", False) as raw, store(tmp_path / "s", "video") as buffer:
        for step in range(4):
            raw.extend([row(step, film) for film in range(10)], stream=range(10))
        buffer.extend(raw)
        buffer.extend([row(4, film) for film in range(10)], stream=range(10))
        assert (calls["encoded"], len(buffer.episodes())) == (60, 10)
        assert_shared(buffer)


def test_an_interrupted_encoder_is_not_used_again(tmp_path, monkeypatch):
    encode = video.Encoder.encode

    def interrupted(*arguments, **options):
        encode(*arguments, **options)
        raise KeyboardInterrupt

    with store(tmp_path / "s", "video") as buffer:
        buffer.add(row(0))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(video.Encoder, "encode", interrupted)
            buffer.add(row(1) | {"next_obs": frame(2, 5)})
        buffer.extend(rows(range(1, 4)))
        assert_right(buffer[:])


@each_scheme
def test_workers_and_pickles_read_the_same(tmp_path, scheme):
    with store(tmp_path / "s", scheme) as buffer:
        buffer.extend(rows(range(12)))
        whole = buffer[:]["obs"]
        assert np.array_equal(pickle.loads(pickle.dumps(buffer.steps()))[:]["obs"], whole)
        batches = list(buffer.loader(4, num_workers=1))
        assert len(batches) == 3
        for batch in batches:
            assert np.array_equal(batch["obs"], whole[np.asarray(batch.ids)])


@each_scheme
def test_frames_are_decoded_straight_into_a_loaders_memory(tmp_path, scheme):
    with store(tmp_path / "s", scheme) as buffer:
        buffer.extend(rows(range(6)))
        view, blocks = buffer.transitions(stack=2, pad="zeros"), []

        def allocate(size):
            blocks.append(np.full(size, 77, np.uint8))
            return blocks[-1]

        picks = view.query.present(np.arange(6), np.random.default_rng(0))
        batch = view.query.read(picks, None, Form.BATCH, allocate, "torch")
        for name in ("obs", "next_obs"):
            assert np.array_equal(batch[name], view[:][name])
            assert any(np.shares_memory(batch[name], block) for block in blocks)


@each_scheme
def test_copies_encode_nothing_again(tmp_path, scheme, calls):
    options = {"output": "numpy", "progress": False}
    with store(tmp_path / "s", scheme, 21, quality=50) as buffer:
        for step in range(9):
            buffer.extend([row(step, film, step == 8) for film in range(3)], stream=range(3))
        buffer.drop_episodes([26])
        wanted, calls["encoded"] = {}, 0
        for item in buffer.steps():
            wanted[int(item["film"]), int(item["step"])] = item["obs"]
        extended = ReplayBuffer(tmp_path / "extended", output="numpy")
        extended.extend(buffer)
        renamed = buffer.map(lambda batch: {"eye": batch.pop("obs"), **batch})
        for copy, name in (
            (extended, "obs"),
            (diskreplay.merge(buffer, tmp_path / "merged", compress=True, **options), "obs"),
            (diskreplay.merge(buffer, tmp_path / "same", compress=scheme, **options), "obs"),
            (diskreplay.merge(renamed, tmp_path / "renamed", **options), "eye"),
            *(
                (c, "obs")
                for c in diskreplay.split(buffer, tmp_path / "t", tmp_path / "v", **options)
            ),
        ):
            with copy:
                assert copy.schema[name] == buffer.schema["obs"]
                assert set(copy.episode_table()["length"]) == {7}
                for item in copy.steps():
                    assert np.array_equal(item[name], wanted[int(item["film"]), int(item["step"])])
        assert calls["encoded"] == 0


def test_jpeg_bytes_survive_a_copy(tmp_path):
    files = [as_jpeg(frame(step), quality=33) for step in range(4)]
    with store(tmp_path / "s", "jpeg") as buffer:
        buffer.extend(obs=files[:-1], next_obs=files[1:])
        diskreplay.merge(buffer, tmp_path / "copy").close()
    stored = (tmp_path / "copy" / "chunk-00000001.h5").read_bytes()
    assert [stored.count(file) for file in files] == [1] * 4


def test_what_map_changes_is_encoded_again_or_kept_whole(tmp_path):
    def change(batch):
        batch["obs"][:] = batch["obs"][:, ::-1].copy()
        return {"obs": batch["obs"], "next_obs": batch["next_obs"][..., 0] / np.float32(255)}

    with store(tmp_path / "s", "video") as buffer:
        buffer.extend(rows(range(5)))
        with diskreplay.merge(buffer.map(change), tmp_path / "copy", output="numpy") as copy:
            assert [field.compress for field in copy.schema.values()] == ["video", True]
            assert_near(copy[:]["obs"], buffer[:]["obs"][:, ::-1])


def test_a_copy_that_decodes_video_holds_few_frames_at_once(tmp_path, monkeypatch):
    still = np.zeros((400, 96, 96, 3), np.uint8)
    with ReplayBuffer(tmp_path / "s", fields={"obs": Field(compress="video")}) as buffer:
        buffer.extend(obs=still)
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 50_000)
    tracemalloc.start()
    with diskreplay.merge(tmp_path / "s", tmp_path / "t", fields={"obs": Field(compress=True)}):
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < still.nbytes / 3


def test_merge_changes_the_codec_only_when_asked(tmp_path, capsys):
    depth = np.arange(6000, dtype=np.uint16).reshape(6, 20, 50)
    for name, scheme in (("raw", False), ("film", "video")):
        with store(tmp_path / name, scheme) as buffer:
            buffer.extend(obs=frames(range(6)), next_obs=frames(range(1, 7)), depth=depth)
    raw, film = tmp_path / "raw", tmp_path / "film"

    def merged(*arguments):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        with pytest.raises(SystemExit, match="0"):
            main(["merge", *map(str, arguments), str(tmp_path / "out")])
        with ReplayBuffer(tmp_path / "out", mode="r", output="numpy") as out:
            assert_near(out[-6:]["obs"], frames(range(6)))
            assert np.array_equal(out[-6:]["depth"], depth)
            exact = np.array_equal(out[-6:]["obs"], frames(range(6)))
            return out.schema["obs"].compress, out.schema["depth"].compress, exact

    assert merged("--compress", raw) == (True, True, True)
    assert merged("--compress=jpeg", film) == ("jpeg", True, False)
    assert merged(film, raw) == (True, False, True)
    assert merged("--compress", "video", raw) == ("video", True, False)
    with pytest.raises(SystemExit, match="0"):
        main(["info", str(tmp_path / "out")])
    assert "video" in capsys.readouterr().out
    lower = {"obs": Field(compress="video", quality=10)}
    with diskreplay.merge(film, tmp_path / "low", fields=lower) as low, store(film, "video") as own:
        assert heap_bytes(low) - depth.nbytes < 0.8 * (heap_bytes(own) - depth.nbytes)


def test_salvage_loses_only_the_frames_that_need_a_damaged_packet(tmp_path):
    with store(tmp_path / "s", "video") as buffer:
        buffer.extend(obs=frames(range(12)))
        whole, chunk = buffer[:]["obs"], chunk_of(buffer, 0)[0]
        np.memmap(chunk.path, offset=chunk.heap_offset)[chunk.heap_end(0, 6) - 3] ^= 1
    assert inspection.salvage(tmp_path / "s", tmp_path / "saved")["lost"] == [[5, 7]]
    with store(tmp_path / "saved", "video") as saved:
        assert np.array_equal(saved[:]["obs"], np.delete(whole, [5, 6, 7], 0))
    with pytest.raises(diskreplay.CorruptStoreError):
        diskreplay.merge(tmp_path / "s", tmp_path / "copy")


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return frame(0), {}

    def step(self, action):
        self.steps += 1
        return frame(self.steps), float(self.steps), self.steps == 5, False, {}


@each_scheme
def test_recording_an_environment(tmp_path, scheme):
    with store(tmp_path / "s", scheme, quality=80) as buffer:
        env = Record(Camera(), buffer)
        for _ in range(2):
            env.reset()
            while not env.step(0)[2]:
                pass
        assert buffer.schema["next_obs"] == Field("uint8", SHAPE, scheme, 80)
        assert buffer.episode_table()["length"].tolist() == [5, 5]
        assert_near(buffer[:]["next_obs"], frames(buffer[:]["reward"].astype(int)))


def every_codec(id):
    steps = np.add.outer(np.arange(96), np.arange(96) * (id + 1)) ** 2 // 40 % 251
    photo = np.stack([steps, steps + 2, steps + id], axis=2).astype(np.uint8)[:56, :56]
    grey = {"grey": frame(id, 1, (1, 31, 47)), "still": as_jpeg(frame(id))}
    return row(id // 2, id % 2) | grey | {"photo": photo}


def write_every_codec(path):
    """How tests/stores/cameras-1 was made. It is never made again."""
    schemes = {"obs": "video", "grey": "video", "still": "jpeg", "photo": True}
    with ReplayBuffer(path, fields={n: Field(compress=s) for n, s in schemes.items()}) as buffer:
        for id in range(10):
            buffer.add(every_codec(id), stream=id % 2)


def test_a_kept_store_opens_and_reads_as_the_format_page_says(tmp_path):
    shutil.copytree(ROOT / "tests" / "stores" / "cameras-1", tmp_path / "s")
    page = {}
    exec("\n".join(python_blocks("docs/format.md")), page)
    assert page["read_state"](tmp_path / "s")["features"] == ["jpeg", "predictor", "video"]
    with ReplayBuffer(tmp_path / "s", output="numpy") as buffer:
        buffer.add(every_codec(10))
        batch = buffer[:]
        assert_right(batch)
        assert_near(batch["still"], frames(range(11)))
        assert_near(batch["grey"], frames(range(11), 1, (1, 31, 47)), (31, 47))
        assert np.array_equal(batch["photo"], [every_codec(id)["photo"] for id in range(11)])
        assert len(buffer.episodes()) == 2
    for id, read in enumerate(page["read_rows"](tmp_path / "s")):
        for name in ("obs", "next_obs"):
            assert np.abs(read[name].astype(int) - batch[name][id]).max() <= 2
        for name in ("grey", "still", "photo"):
            assert np.array_equal(read[name], batch[name][id]), name
    assert id == 10


@each_scheme
@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_popped_rows_that_are_added_again_go_on_with_their_episode(new, scheme, output):
    buffer = new(fields={"obs": Field(compress=scheme)}, output=output)
    buffer.extend(rows(range(6)))
    before = np.asarray(buffer[:]["next_obs"])
    last, other = buffer.pop(), buffer.pop()
    buffer.add(row(0, film=1), stream=1)
    buffer.extend([other, last | {"reward": 2.0}])
    buffer.extend(rows(range(6, 8)))
    buffer.add(buffer.pop() | {"done": True})
    assert buffer.episode_table()["length"].tolist() == [8, 1]
    assert (np.asarray(buffer.episodes()[0]["next_obs"])[:6] == before).all()
    buffer.add(buffer.pop() | {"next_obs": frame(3, film=2)})
    assert_near(np.asarray(buffer[-1]["next_obs"]), frame(3, film=2))


def test_many_popped_rows_go_back_as_one_episode(new, calls):
    buffer = new(fields={"obs": Field(compress="video")}, output="numpy")
    buffer.extend(rows(range(40)))
    popped = [buffer.pop() for _ in range(30)][::-1]
    buffer.extend(popped[:2])
    assert (calls["encoded"], len(buffer.episodes())) == (41, 1)
    buffer.extend(popped[2:])
    assert (calls["encoded"], len(buffer.episodes())) == (41, 1)
    assert_near(buffer[-1]["obs"], frame(39))


@each_scheme
def test_a_lossy_merge_keeps_masks_and_depth_exact_unless_they_are_declared(new, tmp_path, scheme):
    source, classes = new(), np.random.default_rng(0).integers(0, 5, SHAPE, np.uint8)
    exact = {"classes": classes[..., 0], "wristSeg": classes, "depth_rgb": classes}
    source.add(obs={"camera": frame(0), "gray": frame(0)[..., :1], **exact})
    fields = {"obs/gray": Field(compress=scheme)}
    with diskreplay.merge(source, tmp_path / "new", compress=scheme, fields=fields) as copy:
        assert [field.compress for field in copy.schema.values()] == [scheme] * 2 + [True] * 3
        assert all(np.array_equal(copy[0]["obs"][name], exact[name]) for name in exact)


def test_a_resized_and_renamed_video_is_compressed_without_loss(tmp_path):
    with store(tmp_path / "s", "video") as buffer:
        buffer.extend(rows(range(5)))
        view = buffer.map(lambda b: {"small": b["obs"][:, ::2, ::2], "half": b["step"] / 2})
        with diskreplay.merge(view, tmp_path / "copy", output="numpy") as copy:
            assert [field.compress for field in copy.schema.values()] == [True, False]
            assert (copy[:]["small"] == view[:]["small"]).all()
