"""Files that were damaged, cut short or lost while the store was closed."""

import os
import shutil
from random import Random

import numpy as np
import pytest

from diskreplay import CorruptStoreError, ReplayBuffer
from diskreplay.storage.layout import ID
from diskreplay.storage.system import PAGE
from tests.storage.probe import each_in_a_child, use
from tests.storage.stores import ids_at, in_child, opened, rows

CASES = 12


def places(path):
    """The file and the range of every stored record and value, and of each chunk's header."""
    found = {"record": [], "value": [], "header": []}
    with opened(path, mode="r") as buffer:
        table, first, end = buffer.store.reader.latest()
        for number, slot, _, count in table.clip(first, end):
            chunk, data = table.chunks[number], table.chunks[number].path.read_bytes()
            name = chunk.path.name
            found["header"].append((name, 0, data.index(b"}\0") + 1))
            for at in chunk.rows_offset + chunk.record_size * np.arange(slot, slot + count):
                found["record"].append((name, int(at), chunk.record_size))
                references = np.frombuffer(data, "<u4", 2 * chunk.references, at + 32)
                for offset, size in references.reshape(-1, 2).tolist():
                    found["value"] += [(name, chunk.heap_offset + offset, size)] if size else []
    blobs = [*path.glob("*.json"), *path.glob("*.bin")]
    return found | {"blob": [(file.name, 0, used(file)) for file in sorted(blobs)]}


def used(file):
    """The bytes that count: a file of the log ends in zeros."""
    data = file.read_bytes()
    return len(data.rstrip(b"\0") if file.suffix == ".bin" else data)


def patch(file, offset, change, size=1):
    with open(file, "r+b") as stream:
        old = os.pread(stream.fileno(), size, offset)
        new = bytes(a ^ b for a, b in zip(old, change, strict=False))
        os.pwrite(stream.fileno(), new, offset)


def errors_after(original, damage, cases):
    def work(case):
        copy = original.parent / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(original, copy)
        damage(copy, *case)
        return use(copy)

    return zip(cases, each_in_a_child(cases, work, original.parent), strict=True)


def assert_named(name, errors, case):
    assert any(kind == "CorruptStoreError" and name in text for kind, text in errors), (
        case,
        errors,
    )


@pytest.mark.parametrize(
    ("part", "original"),
    [(part, False) for part in ("record", "value", "header", "blob")]
    + [("record", True), ("value", True)],
    indirect=["original"],
)
def test_random_damage_is_named_and_crashes_nothing(original, part):
    random, cases, spans = Random(part), [], places(original)[part]
    for _ in range(CASES):
        name, start, size = random.choice(spans)
        at = random.randrange(size)
        noise = b"\xff" + random.randbytes(random.randrange(min(size - at, 64)))
        cases.append((name, start + at, random.choice((bytes([1 << random.randrange(8)]), noise))))

    def damage(copy, name, offset, change):
        patch(copy / name, offset, change, len(change))

    for case, errors in errors_after(original, damage, cases):
        assert_named(case[0], errors, case)


def test_verify_finds_each_flipped_bit_of_a_row(in_memory):
    path = in_memory / "store"
    with opened(path) as buffer:
        buffer.extend(a=[1, 2, 3], text=["one", "two", "three"])
    found = places(path)
    with opened(path, mode="r") as buffer:
        for name, start, size in (found["record"][1], found["value"][1]):
            for bit in range(8 * size):
                patch(path / name, start + bit // 8, [1 << bit % 8])
                with pytest.raises(CorruptStoreError, match=f"{name} has damaged rows, ids 1$"):
                    buffer.verify()
                patch(path / name, start + bit // 8, [1 << bit % 8])
        buffer.verify()


def test_files_that_are_cut_short_or_lost_are_named(original):
    def damage(copy, name, share):
        file = copy / name
        file.unlink() if share is None else os.truncate(file, int(share * used(file)))

    chunks = sorted(file.name for file in original.glob("*.h5"))
    others = sorted({file.name for file in original.iterdir()} - {"lock", *chunks})
    names = [*others, chunks[0], chunks[len(chunks) // 2], chunks[-1]]
    cases = [(name, share) for name in names for share in (None, 0, 0.5, 0.9999)]
    for case, errors in errors_after(original, damage, cases):
        assert_named(case[0], errors, case)


def test_the_state_outlives_damage_to_any_one_page_and_never_goes_back(store):
    with opened(store) as buffer:
        buffer.extend(rows(0, 3))
        buffer.commit()
        buffer.pop()
    sound, random = (store / "state").read_bytes(), Random(0)
    for start in range(0, len(sound), PAGE):
        for offset, size in ((0, PAGE), (16, 8), (24, 8), (100, 1)):
            patch(store / "state", start + offset, random.randbytes(size), size)
            assert ids_at(store) == [0, 1]
            (store / "state").write_bytes(sound)
    for page in (1, 2):
        patch(store / "state", page * PAGE + 100, b"\1")
    for mode in "ra":
        with pytest.raises(CorruptStoreError, match="state is damaged"):
            opened(store, mode=mode)


def test_verify_finds_damage_to_the_hdf5_metadata(store):
    with opened(store) as buffer:
        buffer.extend(rows(0, 3))
    patch(store / "chunk-00000001.h5", PAGE + 20, b"\1")
    with pytest.raises(CorruptStoreError, match=r"00001\.h5 has damaged HDF5 metadata"):
        ids_at(store)


def test_a_damaged_row_is_not_copied_under_a_new_checksum(store, tmp_path):
    with opened(store) as buffer:
        buffer.extend(rows(0, 40))
    name, start, _ = places(store)["value"][30]
    patch(store / name, start, b"\1")
    with opened(tmp_path / "target") as target, opened(store, mode="r") as source:
        with pytest.raises(CorruptStoreError, match="ids 30"):
            target.extend(source)
        assert len(target) == 0


def test_a_very_large_batch_names_its_damaged_row(store):
    """The kernel's scratch memory is then a map of its own, so any use after its end crashes."""
    with ReplayBuffer(store) as buffer:
        buffer.extend({f"field{n}": np.zeros(3, np.uint8) for n in range(100)})
    name, start, _ = places(store)["record"][1]
    patch(store / name, start + ID, b"\1")
    with ReplayBuffer(store, mode="r") as buffer, pytest.raises(CorruptStoreError, match=r"ids 1$"):
        buffer.read([0] * 50_000 + [1])


def test_popping_a_row_with_a_damaged_stream_leaves_a_store_that_opens(store):
    with opened(store) as buffer:
        buffer.extend(rows(0, 3))
    name, start, _ = places(store)["record"][2]
    patch(store / name, start + 19, b"\x7f")
    with opened(store) as buffer:
        buffer.pop()
    assert ids_at(store) == [0, 1]


def test_a_damaged_checkpoint_is_refused_and_changes_nothing(store):
    with opened(store) as buffer:
        buffer.extend(rows(0, 3))
        buffer.checkpoint("early")
        buffer.clear()
        buffer.extend(rows(3, 300))
        buffer.resize(5)
    (store / "chunk-00000001.h5").unlink()
    with opened(store) as buffer:
        with pytest.raises(CorruptStoreError, match=r"00001\.h5 is missing"):
            buffer.restore("early")
        buffer.delete_checkpoint("early")
    assert ids_at(store) == list(range(295, 300))


def test_damage_after_the_last_commit_ends_the_store_at_the_call_before(store):
    def die():
        buffer = opened(store)
        for start in (0, 3, 6):
            buffer.extend(rows(start, start + 3))
        os._exit(0)

    in_child(die)
    name, start, _ = places(store)["value"][4]
    patch(store / name, start, b"\1")
    assert ids_at(store) == [0, 1, 2]
    with opened(store) as buffer:
        buffer.extend(rows(3, 6))
    assert ids_at(store) == list(range(6))
