"""`push` and `pull`: whole copies, made of what is new."""

import errno
import shutil
import threading
import traceback
from collections import Counter
from pathlib import Path
from random import Random

import fsspec
import numpy as np
import pytest

from diskreplay import (
    CorruptStoreError,
    DiskReplayError,
    Field,
    ReplayBuffer,
    StoreLockedError,
    merge,
    pull,
)
from diskreplay.mirror import bucket, folder, keeping, source
from tests.helpers import ROOT, folder_bytes
from tests.mirror.stores import ALSO_ON_S3, flip, held, held_at, listing, opened, rows
from tools.crash.checks import BrokenPromiseError
from tools.crash.pushes import Objects, run_pushes
from tools.crash.rows import FRAMES
from tools.crash.workload import small_chunks as rig_chunks


@pytest.mark.filterwarnings("ignore:.*was restored to a checkpoint")
def test_every_kind_of_change_arrives(tmp_path, target, small_chunks, monkeypatch):
    for module in (source, folder, bucket, keeping):
        monkeypatch.setattr(module, "PART", 12_288)
    with opened(tmp_path / "store", 30) as buffer:
        pinned = {}

        def checkpoint():
            pinned[buffer.checkpoint(f"at-{len(pinned)}")] = held(buffer)

        changes = [
            lambda: None,
            lambda: buffer.extend(rows(0, 25)),
            lambda: buffer.prioritized().update([3, 4], [7.0, 9.0]),
            lambda: buffer.write([5, 24], score=[-1.0, -2.0]),
            lambda: buffer.label([12], task="stack"),
            checkpoint,
            lambda: buffer.write([5], score=-3.0),
            lambda: buffer.attrs.update(step=7),
            lambda: buffer.add_field("value", Field("float32"), fill=2),
            lambda: buffer.extend(rows(25, 80)),
            lambda: buffer.drop_episodes([61]),
            checkpoint,
            buffer.end_episode,
            buffer.pop,
            lambda: buffer.restore("at-0"),
            buffer.clear,
        ]
        for change in changes:
            change()
            buffer.push(target)
            pull(target, tmp_path / "follower")
            with opened(tmp_path / "follower", mode="r") as follower:
                assert held(follower) == held(buffer)
    with opened(tmp_path / "follower") as follower:
        for name, expected in pinned.items():
            follower.restore(name, continue_episodes=True)
            assert held(follower) == expected | {"checkpoints": follower.checkpoints()}


@ALSO_ON_S3
def test_only_what_is_new_is_sent_and_the_copy_does_not_outgrow_the_store(tmp_path, target):
    with opened(tmp_path / "store", 8000) as buffer:
        for start in range(0, 16_000, 4000):
            buffer.extend(rows(start, start + 4000))
        buffer.push(target)
        before = listing(target)
        buffer.extend(rows(16_000, 16_400))
        buffer.push(target)
        after, size = listing(target), folder_bytes(buffer.path)
        assert 0.04 < sum(after[key] for key in after.keys() - before.keys()) / size < 0.1
        assert sum(after.values()) < 1.01 * size
        buffer.push(target)
        assert [name[:5] for name, _ in listing(target).keys() - after.keys()] == ["state"]


def test_a_reader_pushes_whole_calls_while_the_ring_turns(tmp_path, target, small_chunks):
    stop = threading.Event()

    def write():
        start = 10
        while not stop.wait(0.002):
            writer.extend(rows(start, start := start + 10))
            writer.write([start - 1], score=-1.0)
            if start % 100 == 0:
                writer.checkpoint("newest")

    with opened(tmp_path / "store", 50) as writer, opened(writer.path, mode="r") as reader:
        writer.extend(rows(0, 10))
        thread = threading.Thread(target=write)
        thread.start()
        try:
            for _ in range(5):
                oldest_allowed = reader[-1]["x"]
                reader.push(target)
                copy = held_at(target)
                assert copy["x"] == copy["ids"] and copy["x"][-1] >= oldest_allowed
                assert copy["x"][-1] % 10 == 9
        finally:
            stop.set()
            thread.join()


def test_rows_added_during_a_push_are_not_in_it(tmp_path, monkeypatch):
    verify = source.FolderSource.verify

    def write_meanwhile(self, file):
        buffer.extend(rows(3, 5))
        verify(self, file)

    with opened(tmp_path / "store") as buffer, monkeypatch.context() as patch:
        buffer.extend(rows(0, 3))
        patch.setattr(source.FolderSource, "verify", write_meanwhile)
        buffer.push(tmp_path / "copy")
    for _ in range(2):
        with opened(tmp_path / "copy") as copy:
            assert copy[:]["x"].tolist() == [0, 1, 2]


def test_a_reader_of_a_pushed_folder_follows(tmp_path):
    with opened(tmp_path / "store", 50) as buffer:
        buffer.push(tmp_path / "copy")
        with opened(tmp_path / "copy", mode="r") as reader:
            for start, stop in ((0, 3), (3, 6), (6, 500)):
                buffer.extend(rows(start, stop))
                buffer.push(f"file:{'//' if start else ''}{tmp_path}/copy")
                assert held(reader) == held(buffer)


@pytest.mark.parametrize("name", ["format-1", "revisions-1"])
def test_stores_of_earlier_versions_are_pushed_and_go_on(tmp_path, name):
    store = shutil.copytree(ROOT / "tests" / "stores" / name, tmp_path / "store")
    with opened(store, mode="r") as reader:
        reader.push(tmp_path / "copy")
    with opened(store) as writer:
        writer.attrs["is_new"] = True
        writer.push(tmp_path / "copy")
        with opened(tmp_path / "copy", mode="r") as copy:
            copy.verify()
            assert copy.attrs == writer.attrs and len(copy) == len(writer) > 0


@pytest.mark.parametrize(
    "files, pattern",
    [
        ("chunk-*", np.full(256, 11).tobytes()),
        ("chunk-*", b"\x89HDF"),
        ("revisions-*", np.float32(-77).tobytes()),
        ("checkpoint-*", b"generator"),
    ],
    ids=["row", "metadata", "revision", "checkpoint"],
)
def test_damage_is_never_pushed_over_a_good_copy(tmp_path, target, files, pattern):
    with opened(tmp_path / "store", fields={"score": Field("float32")}) as buffer:
        buffer.extend(rows(0, 10))
        buffer.push(target)
        good = held(buffer)
        buffer.extend(rows(10, 12))
        buffer.write([1], score=-77.0)
        buffer.checkpoint()
        flip(max(f for f in buffer.path.glob(files) if pattern in f.read_bytes()), pattern)
        with pytest.raises(CorruptStoreError, match=files[:-1]):
            buffer.push(target)
    assert held_at(target) == good


def test_a_damaged_copy_is_not_pulled_and_a_push_replaces_a_lost_file(
    tmp_path, target, small_chunks
):
    with opened(tmp_path / "store") as buffer:
        buffer.extend(rows(0, 20))
        buffer.push(target)
        files, root = fsspec.url_to_fs(target, skip_instance_cache=True)
        oldest = min(name for name in files.ls(root) if "chunk-" in name)
        files.pipe_file(oldest, files.cat_file(oldest).replace(bytes([1] + [0] * 7), bytes(8)))
        for message in ("damaged", "missing"):
            with pytest.raises(CorruptStoreError, match=message):
                pull(target, tmp_path / "pulled")
            assert not (tmp_path / "pulled").exists()
            if files.exists(oldest):
                files.rm_file(oldest)
        buffer.push(target)
        assert held_at(target) == held(buffer)


@pytest.mark.parametrize("exists", [False, True])
def test_a_pull_that_is_cut_short_goes_on_from_what_had_arrived(
    tmp_path, small_chunks, monkeypatch, exists
):
    url, path, fetched = f"objects://{tmp_path}/far", tmp_path / "pulled", []
    with opened(tmp_path / "store") as buffer:
        buffer.extend(rows(0, 100))
        buffer.push(url)
        expected = held(buffer)
    if exists:
        path.mkdir()

    def fetch(self, key):
        if "chunk-00000009" in key and not fetched.count("lost"):
            fetched.append("lost")
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset")
        fetched.append(key)
        return Path(key).read_bytes()

    monkeypatch.setattr(Objects, "cat_file", fetch)
    with pytest.raises(ConnectionResetError):
        pull(url, path)
    assert path.exists() == exists
    with pytest.raises(FileNotFoundError):
        opened(path, mode="r")
    pull(url, path)
    chunks = [key for key in fetched if "chunk-" in key]
    assert len(chunks) == len(set(chunks)) > 9
    assert held_at(path) == expected
    assert not [*tmp_path.glob(".*"), *path.glob(".*")]


def test_a_first_copy_that_lacks_only_its_name_is_taken_up_and_updated(tmp_path, small_chunks):
    with opened(tmp_path / "store", 30) as buffer:
        buffer.extend(rows(0, 25))
        buffer.push(tmp_path / "copy")
        draft = (tmp_path / "copy").rename(tmp_path / ".copy.incoming")
        buffer.extend(rows(25, 50))
        buffer.push(tmp_path / "copy")
        assert held_at(tmp_path / "copy") == held(buffer) and not draft.exists()


def test_a_push_that_is_cut_short_goes_on_too(tmp_path, small_chunks, monkeypatch):
    url, sent, send = f"objects://{tmp_path}/far", [], Objects.pipe_file

    def lose_the_state(self, key, data, **options):
        sent.append(Path(key).name)
        if sent[-1] == "state.1" and sent.count("state.1") == 1:
            raise TimeoutError
        send(self, key, data, **options)

    monkeypatch.setattr(Objects, "pipe_file", lose_the_state)
    with opened(tmp_path / "store") as buffer:
        buffer.extend(rows(0, 30))
        with pytest.raises(OSError, match="TimeoutError"):
            buffer.push(url)
        buffer.push(url)
        assert [name for name in sent if name[0] != "."][-2:] == ["state.1", "state.1"]
        assert held_at(url) == held(buffer)


def test_what_is_not_its_own_copy_is_left_alone(tmp_path, target):
    with opened(tmp_path / "a") as a, opened(tmp_path / "b") as b:
        with pytest.raises(FileNotFoundError):
            pull(target, tmp_path / "c")
        assert not list(tmp_path.glob("*c*"))
        a.extend(rows(0, 3))
        a.push(target)
        files, root = fsspec.url_to_fs(target, skip_instance_cache=True)
        files.pipe_file(f"{root}/model.pt", b"weights")
        with pytest.raises(DiskReplayError, match="another store"):
            b.push(target)
        a.push(target)
        assert files.cat_file(f"{root}/model.pt") == b"weights"
        with pytest.raises(StoreLockedError):
            pull(target, a.path)
        with pytest.raises(DiskReplayError, match="itself"):
            a.push(a.path)
        with pytest.raises(FileExistsError, match="other files"):
            a.push(tmp_path)
        with pytest.raises(DiskReplayError, match="not pushed"):
            a.push(f"objects://{b.path}")
    with pytest.raises(DiskReplayError, match="another store"):
        pull(target, tmp_path / "b")


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("s3://bucket/x"), "sftp://me:pa55@host/x"])
def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch, new, url):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    buffer = new()
    buffer.extend(rows(0, 10))
    for call in (ReplayBuffer, lambda to: pull(buffer.path, to), lambda to: merge(buffer, to)):
        with pytest.raises(ValueError, match=r"mirror=.*pull") as refusal:
            call(url)
        assert "pa55" not in str(refusal.value)
    assert not list(Path().iterdir())


class Tattler(fsspec.AbstractFileSystem):
    """A client whose errors repeat the URL."""

    def ls(self, path, **options):
        raise RuntimeError(f"cannot reach {path}, as {path.split('/')[0]}")


@pytest.mark.parametrize("form", ["me:{}@host/x", "me:{0}/{0}@1@host/x", "host/x?signature={}"])
def test_credentials_in_a_url_are_not_shown(new, form):
    fsspec.register_implementation("tattler", Tattler, clobber=True)
    secret = "hunter" + "2"
    for scheme in ("tattler", "unknown"):
        with pytest.raises(OSError, match="host/x") as failure:
            new().push(f"{scheme}://{form.format(secret)}")
        assert secret not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("sync", ["new-file", "folder"])
def test_the_rig_catches_a_push_that_skips_a_sync(tmp_path, monkeypatch, sync):
    monkeypatch.setattr("tools.crash.pushes._kill_each", lambda *_: None)
    monkeypatch.setattr("tools.crash.pushes.hop", lambda *_: Counter())
    broken = BrokenPromiseError, CorruptStoreError, FileNotFoundError, FileExistsError
    with rig_chunks(), pytest.raises(broken):
        run_pushes(FRAMES, tmp_path, 3000, Random(0), without=sync)
