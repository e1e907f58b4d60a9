"""Open episodes and attrs, as a writer, its live reader, a copy and plain JSON each see them."""

import json
import os
import signal
import struct
import threading
from random import Random

import numpy as np
import pytest
from xxhash import xxh64_intdigest

from diskreplay import CorruptStoreError, ReplayBuffer
from diskreplay.common.types import MAX_STREAMS
from diskreplay.storage import statefile, system
from tests.helpers import copy_live
from tests.storage.stores import fork, opened, status_of


def slots(folder):
    """The sequence number and the JSON of each slot, or None where it is not whole."""
    pages = np.fromfile(folder / "state", "u1")[4096:].reshape(-1, 4, 4096)
    for slot in range(4):
        data = pages[:, slot].tobytes()
        check, sequence, length = struct.unpack_from("<QQQ", data, 8)
        whole = xxh64_intdigest(data[16 : 32 + length]) == check
        yield (sequence, data[32 : 32 + length]) if whole else None


def plain_notes(folder):
    document = json.loads(max(filter(None, slots(folder)))[1])
    notes = document["contents"]["notes"] if "contents" in document else document
    assert len(dict(notes["open"])) == len(notes["open"])
    return dict(notes["open"]), notes["attrs"]


def notes_of(buffer):
    table, _, end = buffer.store.reader.latest()
    pairs = np.asarray(table.metadata.open)
    assert pairs.dtype == np.int64 and dict(pairs.tolist()) == dict(table.metadata.open)
    return table.open_episodes(end), dict(buffer.attrs)


def notes_at(folder):
    with opened(folder, mode="r") as buffer:
        return notes_of(buffer)


def step(buffer, episodes, streams, ending=()):
    """Add a row to each stream. With `next_obs`, episodes stay open when the store is reopened."""
    streams, zeros = np.array(streams), np.zeros(len(streams))
    ends = np.isin(streams, ending)
    ids = buffer.extend({"obs": zeros, "next_obs": zeros, "terminated": ends}, stream=streams)
    episodes.update(zip(streams.tolist(), ids.tolist(), strict=True))
    for stream in streams[ends].tolist():
        del episodes[stream]


@pytest.mark.parametrize("seed", range(3))
def test_a_random_run_over_thousands_of_streams(in_memory, seed):
    random, store, episodes, attrs = Random(seed), in_memory / "store", {}, {}
    writer = opened(store)
    reader, saved = opened(store, mode="r"), None
    for turn in range(150):
        streams = range(min(3 + turn * turn, 5000))
        calls = ["add", "step", "end", "attrs", "commit", "reopen", "pin", "restore", "end all"]
        (call,) = random.choices(calls, [6, 4, 6, 4, 2, 1, 1, 1, 0.2])
        if call in ("add", "step"):
            some = random.sample(streams, 1 if call == "add" else random.randint(1, len(streams)))
            step(writer, episodes, some, random.sample(streams, len(streams) // 8))
        elif call == "end":
            stream = random.choice([*episodes, 1 << 19])
            writer.end_episode(stream)
            episodes.pop(stream, None)
        elif call == "end all":
            writer.end_episode()
            episodes.clear()
        elif call == "attrs":
            key, value = random.choice(["open", "null"]), [None, '"open":[' * random.randrange(900)]
            writer.attrs[key] = attrs[key] = value
        elif call == "commit":
            writer.commit()
        elif call == "reopen":
            writer.close()
            writer = opened(store)
        elif call == "pin":
            writer.checkpoint("pin")
            saved = dict(episodes), dict(attrs)
        elif saved:
            writer.restore("pin")
            episodes, attrs = map(dict, saved)
        assert notes_of(writer) == (episodes, attrs)
        if call in ("attrs", "commit", "reopen", "pin"):
            assert plain_notes(store) == (episodes, attrs)
        if random.random() < 0.5:
            assert notes_of(reader) == (episodes, attrs)
        if random.random() < 0.1:
            copy = copy_live(store, in_memory / f"copy-{turn}")
            assert notes_at(copy) == (episodes, attrs)
    writer.close()
    assert notes_of(reader) == notes_at(store) == plain_notes(store) == (episodes, attrs)
    reader.close()


@pytest.mark.parametrize("killed", [True, False])
@pytest.mark.parametrize("pages", [0, 1, 3])
def test_a_note_that_stops_between_its_pages_changes_nothing(store, monkeypatch, pages, killed):
    episodes, write, left = {}, system.write, iter(range(pages))
    with opened(store) as buffer:
        step(buffer, episodes, range(3000))

    def stopping(*arguments):
        if threading.current_thread() is threading.main_thread() and next(left, None) is None:
            if killed:
                os.kill(os.getpid(), signal.SIGKILL)
            monkeypatch.setattr(system, "write", write)
            raise OSError("the disk failed")
        write(*arguments)

    def work():
        with opened(store) as buffer:
            buffer.end_episode(1)
            buffer.end_episode(2)
            step(buffer, {}, range(3, 3000))
            monkeypatch.setattr(system, "write", stopping)
            with pytest.raises(OSError, match="the disk failed"):
                buffer.end_episode(0)
            buffer.attrs["after"] = 1

    with opened(store, mode="r") as reader:
        assert status_of(fork(work)) == (-signal.SIGKILL if killed else 0)
        episodes = {0: 0} | {stream: 2997 + stream for stream in range(3, 3000)}
        assert notes_of(reader) == notes_at(store) == (episodes, {} if killed else {"after": 1})


def test_only_open_episodes_take_room(store):
    with opened(store) as buffer:
        step(buffer, {}, range(5000), ending=range(1, 5000))
        step(buffer, {}, [(1 << 20) - 1])
    assert plain_notes(store) == ({0: 0, (1 << 20) - 1: 5000}, {})
    assert (store / "state").stat().st_size < 50_000


def test_a_reader_keeps_notes_that_have_not_changed(store):
    with opened(store) as writer, opened(store, mode="r") as reader:
        step(writer, {}, range(100))
        writer.attrs["a"] = 1
        notes = reader.store.reader.latest().table.metadata
        for _ in range(50):  # Into new chunks, for which the reader looks at the state again.
            step(writer, {}, range(2000))
            assert reader.store.reader.latest().table.metadata is notes


@pytest.mark.parametrize("mode", "ra")
@pytest.mark.parametrize(
    "bad",
    ["[0,2]", "[-1,0]", "[1048576,0]", "[0,1.0]", "[0,true]", "[0]", "[0,0,1,1]", "0,1", "[0 1,1]"],
)
@pytest.mark.parametrize("places", [(0, 1), (2,)], ids=["commit", "note"])
def test_a_bad_list_is_refused_on_opening(store, tmp_path, places, bad, mode):
    with opened(store) as buffer:
        step(buffer, {}, [0, 1])
        buffer.commit()
        buffer.attrs["a"] = 1
        copy = copy_live(store, tmp_path / "copy")
    sequence, text = list(slots(copy))[places[0]]
    assert text.count(b"[1,1]") == 1
    text = text.replace(b"[1,1]", bad.encode())
    body = struct.pack("<QQ", sequence, len(text)) + text
    with open(copy / "state", "r+b") as file:
        for place in places:
            file.seek(4096 * (1 + place) + 8)
            file.write(struct.pack("<Q", xxh64_intdigest(body)) + body)
    with pytest.raises(CorruptStoreError, match="state is damaged"):
        opened(copy, mode=mode)


@pytest.mark.parametrize("torn", [0, 1])
def test_a_torn_copy_of_a_commit_is_the_first_to_be_overwritten(store, monkeypatch, torn):
    episodes = {}
    with opened(store) as buffer:
        step(buffer, episodes, range(3000))
    with open(store / "state", "r+b") as file:  # Its second page: the two prefixes stay equal.
        file.seek(4096 * (5 + torn))
        file.write(bytes(4096))

    def work():
        def last_write(*arguments, write=system.write):
            write(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)

        monkeypatch.setattr(system, "write", last_write)
        opened(store)

    assert status_of(fork(work)) == -signal.SIGKILL
    assert notes_at(store) == (episodes, {})


def test_a_ring_with_an_open_episode_in_every_stream_reopens(tmp_path, monkeypatch):
    streams = MAX_STREAMS // 256  # Both limits are scaled down alike.
    monkeypatch.setattr(statefile, "MAX_STATE_BYTES", statefile.MAX_STATE_BYTES // 256)
    with ReplayBuffer(tmp_path / "store", 2 * streams) as buffer:
        ids = buffer.extend(x=np.zeros(3 * streams), stream=np.arange(3 * streams) % streams)
        buffer.label(ids[-1], good=True)
        copy_live(buffer.path, tmp_path / "killed")
    for name in ("store", "killed"):
        with ReplayBuffer(tmp_path / name) as buffer:
            assert len(buffer) == 2 * streams
