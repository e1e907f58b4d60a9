import os
import shutil

import h5py
import numpy as np
import pytest

from diskreplay import CorruptStoreError, Field, ReplayBuffer, StoreLockedError, inspection
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.opening import snapshot_of
from tests.inspection.stores import contents, flip, flip_value, with_episodes, writer
from tests.storage.test_strangers import read_sealed, write_sealed

ROWS, STREAMS, LENGTH = 900, 3, 40


def frame(id):
    return np.random.default_rng(id).integers(0, 256, 1000, np.uint8)


def add_rows(buffer, ids):
    """Three streams take turns. Each row says which it is."""
    for id in ids:
        done = id // STREAMS % LENGTH == LENGTH - 1
        buffer.add(n=id, frame=frame(id), note=f"row {id}", done=done, stream=id % STREAMS)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    with writer(path, 5000) as buffer:
        add_rows(buffer, range(ROWS))
        buffer.attrs["env"] = "toy"
    return path


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "store")


def chunks(store):
    return sorted(store.glob("chunk-*.h5"))


def ids_in(chunk):
    with h5py.File(chunk) as file:
        rows = file["rows"][:]
    return rows["n"][rows["_row"]["generation"] > 0].tolist()


def salvaged(store):
    """The result and the rows kept, having checked the values and every link between them."""
    before, target = contents(store), store.with_name("saved")
    result = inspection.salvage(store, target)
    assert contents(store) == before
    with ReplayBuffer(target, mode="r", output="numpy") as buffer:
        buffer.verify()
        rows, episodes = buffer[:], buffer.episodes(keys="n")[:]
    kept = rows["n"].tolist()
    assert result["rows"] == len(kept)
    assert np.array_equal(rows["frame"], [frame(id) for id in kept])
    assert rows["note"] == [f"row {id}" for id in kept]
    heads = [id for id in kept if id - STREAMS not in set(kept) or id // STREAMS % LENGTH == 0]
    assert episodes["n"][:, 0].tolist() == heads
    assert (np.diff(episodes["n"])[episodes.mask[:, 1:]] == STREAMS).all()
    return result, kept


def without(lost):
    return sorted(set(range(ROWS)) - set(lost))


def test_an_intact_store_is_copied_whole(store):
    result, _ = salvaged(store)
    assert result == {"rows": ROWS, "lost": [], "lost_rows": 0, "notes": []}
    with writer(store.with_name("saved")) as buffer:
        assert (buffer.capacity, dict(buffer.attrs)) == (5000, {"env": "toy"})


def test_only_damaged_rows_are_lost(store):
    for id in (0, 100, 101, 500, ROWS - 1):
        flip_value(store, frame(id).tobytes())
    flip_value(store, b"row 700")
    result, kept = salvaged(store)
    assert result["lost"] == [[0, 0], [100, 101], [500, 500], [700, 700], [ROWS - 1, ROWS - 1]]
    assert (kept, result["lost_rows"]) == (without([0, 100, 101, 500, 700, ROWS - 1]), 6)


@pytest.mark.parametrize("how", ["missing", "empty", "zeros", "foreign"])
def test_a_chunk_that_is_gone_loses_its_rows(store, tmp_path, how):
    chunk = chunks(store)[1]
    lost, size = ids_in(chunk), chunk.stat().st_size
    chunk.unlink()
    if how == "foreign":
        with writer(tmp_path / "other", 5000) as other:
            add_rows(other, range(ROWS))
        shutil.copy(tmp_path / "other" / chunk.name, chunk)
    elif how != "missing":
        chunk.write_bytes(bytes(size * (how == "zeros")))
    result, kept = salvaged(store)
    assert (kept, result["lost"]) == (without(lost), [[lost[0], lost[-1]]])
    assert [note for note in result["notes"] if chunk.name in note]


def test_a_chunk_cut_short_keeps_the_rows_before_the_cut(store):
    chunk = chunks(store)[1]
    ids = ids_in(chunk)
    os.truncate(chunk, chunk.read_bytes().index(frame(ids[50]).tobytes()) + 10)
    result, kept = salvaged(store)
    assert kept == without(ids[50:])
    assert "cut short" in result["notes"][0]


@pytest.mark.parametrize("wiped", [50, 8192])
def test_rows_are_found_behind_damaged_headers(store, wiped):
    for chunk in chunks(store):
        with open(chunk, "r+b") as file:
            file.write(b"\xff" * wiped)
    result, kept = salvaged(store)
    assert kept == without([])
    assert len(result["notes"]) == len(chunks(store))


def test_a_damaged_header_with_no_heap(tmp_path):
    store = with_episodes(tmp_path / "store", [10, 20])
    flip(chunks(store)[0], 60)
    assert inspection.salvage(store, tmp_path / "saved")["rows"] == 30
    assert inspection.stats(tmp_path / "saved")["episodes"]["length"]["max"] == 20


@pytest.mark.parametrize("how", ["missing", "cut", "zeros"])
def test_the_chunks_stand_in_for_a_lost_state_file(store, how):
    state = store / "state"
    damaged = {"cut": state.read_bytes()[:100], "zeros": bytes(state.stat().st_size)}
    state.unlink() if how == "missing" else state.write_bytes(damaged[how])
    flip_value(store, frame(300).tobytes())
    flip(chunks(store)[0], 60)
    result, kept = salvaged(store)
    assert (kept, result["lost"]) == (without([300]), [[300, 300]])
    assert "capacity, attrs" in result["notes"][0]


def test_without_the_state_a_history_that_was_taken_back_stays_out(tmp_path):
    with writer(tmp_path / "store") as buffer:
        buffer.extend(x=np.arange(10))
        buffer.checkpoint("a")
        buffer.extend(x=np.arange(100, 120))
        buffer.restore("a", continue_episodes=True)
        buffer.extend(x=np.arange(200, 205))
    (tmp_path / "store" / "state").unlink()
    result = inspection.salvage(tmp_path / "store", tmp_path / "saved")
    assert result["notes"][-1].endswith("left out: 20")
    with writer(tmp_path / "saved") as buffer:
        assert [e["x"].tolist() for e in buffer.episodes()] == [[*range(10)], [*range(200, 205)]]


@pytest.mark.parametrize("generation", [0, (1 << 32) - 5000])
def test_without_the_state_every_writers_rows_are_found(tmp_path, generation):
    writer(store := tmp_path / "store").close()
    write_sealed(store / "state", read_sealed(store / "state") | {"generation": generation})
    for start in range(0, 80, 10):
        with writer(store) as buffer:
            buffer.extend(x=np.arange(start, start + 10))
    (store / "state").unlink()
    inspection.salvage(store, tmp_path / "saved")
    with writer(tmp_path / "saved") as buffer:
        assert buffer[:]["x"].tolist() == list(range(80))


def endings(path):
    table = inspection.episodes(path)
    return list(
        zip(*(table[name].tolist() for name in ("length", "ending", "complete")), strict=True)
    )


def test_every_ending_is_kept(tmp_path):
    store, killed = tmp_path / "store", tmp_path / "killed"
    with writer(store, 21) as buffer:
        buffer.extend(x=np.arange(3), done=[False, False, True])  # It loses a row to eviction.
        for stream, length in enumerate([2, 3, 4]):
            buffer.extend(x=np.arange(length), done=[False] * length, stream=stream)
        buffer.end_episode(0)
        buffer.store.interrupt([1])
    with writer(store) as buffer:
        for stream in range(3):
            buffer.extend(x=[0, 1], done=[False, stream == 1], stream=stream)
        buffer.end_episode(0)
        buffer.extend(x=np.arange(4), done=[False] * 4, stream=3)
        shutil.copytree(store, killed, ignore=shutil.ignore_patterns("*claim*", "writer*"))
    expected = [
        (2, "terminated", False),
        (2, "cut", True),
        (3, "interrupted", False),
        (4, "interrupted", False),
        (2, "cut", True),
        (2, "terminated", True),
    ]
    for path, last in ((store, "open"), (killed, "interrupted")):
        inspection.salvage(path, saved := path.with_suffix(".saved"))
        inspection.salvage(saved, again := path.with_suffix(".again"))
        assert endings(saved) == endings(again) == [*expected, (2, last, False), (4, last, False)]
    assert endings(store) == endings(store.with_suffix(".saved"))


@pytest.mark.parametrize("lost", [0, 2, 4, 7, 9, 14])
def test_an_episode_that_lost_a_row_is_not_complete(tmp_path, lost):
    with writer(tmp_path / "store") as buffer:
        for id in range(15):
            buffer.add(n=id, frame=frame(id), done=id == 4)
            if id in (9, 14):
                buffer.end_episode()
    flip_value(tmp_path / "store", frame(lost).tobytes())
    inspection.salvage(tmp_path / "store", tmp_path / "saved")
    with writer(tmp_path / "saved") as buffer:
        table = buffer.episode_table()
        heads = buffer.read(table["id"][table["complete"]])["n"].tolist()
    assert heads == [head for head in (0, 5, 10) if not head <= lost < head + 5]


def test_a_checkpoint_is_salvaged_with_its_own_labels_and_no_others(tmp_path):
    with writer(store := with_episodes(tmp_path / "store", [3, 4, 5])) as buffer:
        buffer.label([0, 3], good=[True, False])
        buffer.checkpoint("v1")
        buffer.label([0, 7], good=False)
        buffer.extend(buffer[:2])
    assert inspection.salvage(store, tmp_path / "saved", checkpoint="v1")["rows"] == 12
    with snapshot_of(tmp_path / "saved", False) as saved:
        assert saved.episode_table()["good"].tolist() == [True, False, False]
        assert EpisodeTable.of(saved).lacking("good").tolist() == [False, False, True]


def test_rows_after_damage_in_the_uncommitted_tail_are_kept(tmp_path):
    store = tmp_path / "store"
    with writer(store) as buffer:
        add_rows(buffer, range(100))
        buffer.commit()
        committed = (store / "state").read_bytes()
        add_rows(buffer, range(100, ROWS))
    (store / "state").write_bytes(committed)
    flip_value(store, frame(400).tobytes())
    result, kept = salvaged(store)
    assert (kept, result["lost"]) == (without([400]), [[400, 400]])


def test_evicted_rows_do_not_come_back(tmp_path):
    with writer(tmp_path / "store", 250) as buffer:
        add_rows(buffer, range(ROWS))
    result, kept = salvaged(tmp_path / "store")
    assert (kept, result["lost"]) == (list(range(ROWS - 250, ROWS)), [])


@pytest.mark.parametrize("seed", range(8))
def test_random_damage_never_gives_a_wrong_row(store, seed):
    rng = np.random.default_rng(seed)
    for chunk in chunks(store):
        with open(chunk, "r+b") as file:
            file.seek(int(rng.integers(0, 30_000)))
            file.write(rng.bytes(int(rng.integers(1, 3000))))
    result, kept = salvaged(store)
    lost = [id for first, last in result["lost"] for id in range(first, last + 1)]
    assert kept == without(lost)


def test_refusals_leave_nothing_behind(store, tmp_path):
    with writer(store), pytest.raises(StoreLockedError, match="stop that writer"):
        inspection.salvage(store, tmp_path / "saved")
    with pytest.raises(FileExistsError):
        inspection.salvage(store, store)
    (store / "state").unlink()
    for chunk in chunks(store):
        flip(chunk, 60)
    with pytest.raises(CorruptStoreError, match="no chunk has a whole copy of the schema"):
        inspection.salvage(store, tmp_path / "saved")
    assert os.listdir(tmp_path) == ["store"]


def test_a_label_whose_episodes_are_all_gone_does_not_stop_the_others(tmp_path):
    with writer(tmp_path / "store", 4) as buffer:
        buffer.label(buffer.extend(x=[0, 1], done=[False, True])[0], task="gone")
        buffer.label(buffer.extend(x=[2, 3, 4, 5], done=[False, True] * 2)[0], note="kept")
    assert inspection.salvage(tmp_path / "store", tmp_path / "saved")["rows"] == 4
    assert inspection.episodes(tmp_path / "saved")["note"].tolist() == ["kept", ""]


@pytest.mark.parametrize("lost, kept", [([1], [0, 2, 4]), ([0], [2, 4]), ([0, 1], [])])
def test_a_dropped_episode_stays_out_though_its_first_row_is_lost(tmp_path, lost, kept):
    with writer(store := tmp_path / "store") as buffer:
        frames = np.stack([frame(id) for id in range(6)])
        buffer.extend(n=np.arange(6), frame=frames, stream=[0, 1, 0, 1, 0, 1])
        buffer.drop_episodes([1])
    for id in lost:
        flip_value(store, frame(id).tobytes())
    notes = inspection.salvage(store, tmp_path / "saved")["notes"]
    assert any("may have been dropped" in note for note in notes) == (1 in lost)
    with writer(tmp_path / "saved") as buffer:
        assert [row["n"] for row in buffer] == kept
        buffer.undrop_episodes(range(6 - len(lost)))
        assert len(buffer) == 6 - len(lost)


def test_a_row_whose_added_field_never_reached_the_log_is_lost(tmp_path):
    with writer(tmp_path / "store") as buffer:
        buffer.add(n=0)
        buffer.add_field("value", Field("float64", ()), fill=0)
        buffer.add(n=1, value=1.5)
        buffer.commit()
        for row in ({"n": 2, "value": 2.5}, {"n": 3, "value": 12345.5}, {"n": 4}):
            buffer.add(row)
        unclaimed = shutil.ignore_patterns("*claim*", "writer*")
        killed = shutil.copytree(buffer.path, tmp_path / "killed", ignore=unclaimed)
    (log,) = killed.glob("revisions-*")
    flip(log, log.read_bytes().index(np.float64(12345.5).tobytes()))
    assert inspection.salvage(killed, tmp_path / "saved")["lost"] == [[3, 3]]
    with writer(tmp_path / "saved") as buffer:
        assert buffer[:]["value"].tolist() == [0, 1.5, 2.5, 0]


def test_damaged_revisions_are_named_by_their_present_field_and_their_rows(tmp_path):
    with writer(store := tmp_path / "store") as buffer:
        buffer.extend(old=np.zeros(5))
        buffer.write([1, 3], old=[12345.5, 1])
        buffer.rename_field("old", "new")
    (log,) = store.glob("revisions-*")
    flip(log, log.read_bytes().index(np.float64(12345.5).tobytes()))
    note = inspection.salvage(store, tmp_path / "saved")["notes"][0]
    assert "2 damaged values of 'new'" in note and note.endswith("begin with [1, 3]")
