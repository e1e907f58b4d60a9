"""Stores whose checksums are right, but whose contents no writer of ours would have made."""

import copy
import json
import os
import shutil
import stat
from random import Random

import pytest

from diskreplay import CorruptStoreError, DiskReplayError
from diskreplay.storage import checksummed_json, statefile
from diskreplay.storage.blobs import blob_name
from tests.storage.probe import each_in_a_child, use
from tests.storage.stores import ids_at, opened, row, rows

CASES = 16
VALUES = [None, True, -1, 0, 1, 3, 1.5, 1 << 20, 1 << 31, 1 << 40, 1 << 62, 1 << 70]
VALUES += ["", "../outside", "os.system", "object", "graph", [], {}, [1 << 30], [[0, 0]], [None]]


def read_sealed(file):
    data = file.read_bytes()
    return checksummed_json.unseal(data, file) if file.name != "state" else _read_state(file)


def _read_state(file):
    with open(file, "rb") as stream:
        return statefile._read_slot(stream.fileno(), 0, file)[1]


def write_sealed(file, document, sequence=1000):
    data = checksummed_json.seal(document, sequence)
    pages = [(0, data)]
    if file.name == "state":
        os.truncate(file, statefile._file_size(len(data)))
        pages = [page for slot in (0, 1) for page in statefile._pages(slot, data)]
    with open(file, "r+b") as stream:
        for offset, page in pages:
            os.pwrite(stream.fileno(), page, offset)


def read_document(folder, name):
    if name == "checkpoint":
        return json.loads(next(folder.glob("checkpoint-*")).read_bytes())
    return read_sealed(folder / name)


def write_document(folder, name, document):
    if name == "checkpoint":
        text, state = checksummed_json.encode(document), read_sealed(folder / "state")
        state["checkpoints"][0][2] = blob_name("checkpoint", "json", text)
        (folder / state["checkpoints"][0][2]).write_bytes(text)
        name, document = "state", state
    write_sealed(folder / name, document)


def paths(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*path, key)
        yield from paths(value[key], (*path, key))


def changed(document, path, value):
    document = holder = copy.deepcopy(document)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return document


def errors_after(original, cases):
    def work(case):
        name, path, value = case
        folder = original.parent / "copy"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, folder)
        write_document(folder, name, changed(read_document(folder, name), path, value))
        return use(folder)

    return each_in_a_child(cases, work, original.parent)


@pytest.mark.parametrize(
    ("part", "original"),
    [(part, False) for part in ("state", "schema", "checkpoint", "header")] + [("graph", True)],
    indirect=["original"],
)
def test_any_value_anywhere_is_harmless_or_refused(original, part):
    last = max(file.name for file in original.glob("*.h5"))
    name = {"checkpoint": part, "header": last}.get(part, "state")
    within = {"schema": ("schema",), "graph": ("schema", "fields", "graph")}.get(part, ())
    targets = [
        path for path in paths(read_document(original, name)) if path[: len(within)] == within
    ]
    targets = [path for path in targets if within or path[0] != "schema"]
    cases = [(name, path, value) for path in targets for value in VALUES]
    cases = Random(part).sample(cases, min(CASES, len(cases)))
    (original.parent / "outside").write_text("untouched")
    assert sum(map(bool, errors_after(original, cases))) > len(cases) / 4
    assert (original.parent / "outside").read_text() == "untouched"


def test_states_that_would_mislead_a_writer_are_refused(original):
    contents = read_document(original, "state")["contents"]
    chunk, slot, first, count = contents["extents"][0]
    repeated = [[chunk, slot, first + at, 1] for at in range(contents["notes"]["end"] - first)]
    cases = [
        ("state", ("contents", "extents"), repeated),
        ("state", ("cursor",), [chunk, slot + count, 0]),
        ("state", ("contents", "priorities"), "../priorities-0123456789abcdef.bin"),
        ("state", ("checkpoints", 0, 2), "/checkpoint-0123456789abcdef.json"),
        ("state", ("contents", "notes", "open"), [[1 << 31, first]]),
    ]
    for errors in errors_after(original, cases):
        assert len(errors) == 2 and all("state is damaged" in text for _, text in errors)


def test_counters_at_their_limits(store):
    with opened(store) as buffer:
        buffer.add(row(0))
    state = read_sealed(store / "state")
    write_sealed(store / "state", state | {"generation": (1 << 32) - 2})
    with opened(store) as buffer:
        buffer.add(row(1))
    assert ids_at(store) == [0, 1]
    write_sealed(store / "state", state, (1 << 64) - 1)
    with pytest.raises(CorruptStoreError, match="state is damaged"):
        opened(store)


def test_a_row_with_an_impossible_stream_is_refused(store):
    with opened(store) as buffer:
        buffer.add(row(0))
        table = buffer.store.reader.current.table
        headers = table.chunks[1].headers
        table.chunks[1].headers = headers.copy()
        table.chunks[1].headers["stream"] = 1 << 31
        with pytest.raises(CorruptStoreError, match=r"00001\.h5 has a row whose stream"):
            table.open_episodes(1)


@pytest.mark.parametrize("name", ["state", "chunk-00000001.h5"])
@pytest.mark.parametrize("newer", [{"format": 2}, {"features": ["encryption"]}])
def test_a_newer_format_is_refused_and_left_alone(store, name, newer):
    with opened(store) as buffer:
        buffer.add(row(0))
    write_sealed(store / name, read_sealed(store / name) | newer)
    before = {file.name: file.read_bytes() for file in store.iterdir()}
    for mode in "ra":
        with pytest.raises(DiskReplayError, match=f"{name} needs format.*upgrade diskreplay") as e:
            opened(store, mode=mode)
        assert not isinstance(e.value, CorruptStoreError)
    assert {file.name: file.read_bytes() for file in store.iterdir()} == before


@pytest.mark.parametrize("pattern", ["state", "lock", "*.h5", "*.json", "*.bin"])
def test_links_pipes_and_folders_are_not_opened(in_memory, pattern):
    makers = (
        lambda file: file.symlink_to(in_memory / "outside"),
        lambda file: file.symlink_to(in_memory / "nowhere"),
        lambda file: os.mknod(file, stat.S_IFSOCK | 0o600),
        os.mkfifo,
        os.mkdir,
    )
    for index, make in enumerate(makers):
        with opened(in_memory / str(index)) as buffer:
            buffer.extend(rows(0, 3))
            buffer.prioritized().update([0], [2.0])
            buffer.checkpoint()
        file = next(buffer.path.glob(pattern))
        sound = file.rename(in_memory / "outside").read_bytes()
        make(file)
        refusal = pytest.raises(CorruptStoreError, match=f"{file.name} is not a plain file")
        with refusal, opened(buffer.path) as buffer:
            buffer.verify()
        assert (in_memory / "outside").read_bytes() == sound
        assert not (in_memory / "nowhere").exists()


def test_a_link_where_the_next_chunk_goes_is_not_followed(store, tmp_path):
    opened(store).close()
    (tmp_path / "outside").write_text("untouched")
    (store / "chunk-00000001.h5.tmp").symlink_to(tmp_path / "outside")
    with opened(store) as buffer:
        buffer.add(row(0))
    assert (tmp_path / "outside").read_text() == "untouched" and ids_at(store) == [0]


def test_a_chunk_of_another_store_is_refused(store, tmp_path):
    for path in (store, tmp_path / "other"):
        with opened(path) as buffer:
            buffer.add(row(0))
    shutil.copy(tmp_path / "other/chunk-00000001.h5", store)
    with pytest.raises(CorruptStoreError, match=r"00001\.h5 belongs to another store"):
        opened(store, mode="r")
