"""A run never starts from less than its mirror holds, nor mirrors to a place that will not do."""

from pathlib import Path

import fsspec
import pytest

from diskreplay import CorruptStoreError, DiskReplayError, pull
from diskreplay.mirror import transfer
from tests.mirror.stores import ALSO_ON_S3, held, held_at, listing, opened, rows
from tools.crash.pushes import Objects


def client(target):
    return fsspec.url_to_fs(target, skip_instance_cache=True)


@pytest.mark.parametrize("mode", ["a", "x", "r"])
@pytest.mark.parametrize("scheme", ["", "objects://"])
def test_a_mirror_on_a_disk_that_is_not_mounted_is_refused(tmp_path, scheme, mode):
    with pytest.raises(FileNotFoundError, match="mount its disk"):
        opened(tmp_path / "store", mode=mode, mirror=f"{scheme}{tmp_path}/shared/run")
    assert not list(tmp_path.iterdir())


def test_a_bucket_that_does_not_exist_is_refused_and_not_made(tmp_path, s3, new):
    for call in (lambda to: opened(tmp_path / "store", mirror=to), new().push):
        with pytest.raises(FileNotFoundError, match=r"bucket.*s3://mistyped/run"):
            call("s3://mistyped/run")
    assert not client(s3)[0].exists("mistyped") and not (tmp_path / "store").exists()


@pytest.mark.parametrize("place", [" memory://run", "memory://run\n", "\tfar", Path(" s3://b/run")])
def test_a_place_with_a_stray_space_is_refused(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="space"):
        opened("store", mirror=place)
    assert not list(tmp_path.iterdir())


def test_a_mirror_that_cannot_be_written_is_refused_to_a_writer_alone(tmp_path, monkeypatch):
    def deny(*arguments, **options):
        raise PermissionError("access denied")

    url = f"objects://{tmp_path}/far"
    with opened(tmp_path / "first", mirror=url) as buffer:
        buffer.extend(rows(0, 5))
    monkeypatch.setattr(Objects, "pipe_file", deny)
    with pytest.raises(PermissionError, match="access denied"):
        opened(tmp_path / "second", mirror=url)
    assert not (tmp_path / "second").exists()
    with opened(tmp_path / "second", mode="r", mirror=url) as reader:
        assert len(reader) == 5


@ALSO_ON_S3
def test_only_a_new_mirror_is_announced(tmp_path, target, capsys):
    opened(tmp_path / "first", mirror=target).close()
    (line,) = capsys.readouterr().err.splitlines()
    assert "new mirror" in line and line.endswith(target)
    opened(tmp_path / "second", mirror=target).close()
    assert not capsys.readouterr().err
    assert not [name for name, _ in listing(target) if name.startswith(".")]


@ALSO_ON_S3
@pytest.mark.parametrize("pushes, harm", [(1, "deleted"), (2, "deleted"), (1, "emptied")])
def test_a_copy_that_has_lost_its_state_is_damaged_and_not_empty(tmp_path, target, pushes, harm):
    with opened(tmp_path / "store") as buffer:
        for start in range(pushes):
            buffer.extend(rows(start, start + 1))
            buffer.push(target)
        files, root = client(target)
        (state,) = files.glob(f"{root}/state*")
        files.rm_file(state) if harm == "deleted" else files.pipe_file(state, b"")
        before = listing(target)
        for call in (
            lambda: opened(tmp_path / "next", mirror=target),
            lambda: pull(target, tmp_path / "next"),
            lambda: buffer.push(target),
        ):
            with pytest.raises(CorruptStoreError, match="state"):
                call()
    assert listing(target) == before and not (tmp_path / "next").exists()


@ALSO_ON_S3
@pytest.mark.parametrize("name", ["model.pt", "other-run/state.1"])
def test_a_place_that_holds_other_files_is_refused(tmp_path, target, new, name):
    files, root = client(target)
    files.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
    files.pipe_file(f"{root}/{name}", b"theirs")
    before = listing(target)
    for call in (lambda to: opened(tmp_path / "store", mirror=to), new().push):
        with pytest.raises(FileExistsError, match="other files"):
            call(target)
    assert listing(target) == before and not (tmp_path / "store").exists()


def test_a_folder_that_a_console_made_on_s3_is_empty(tmp_path, s3):
    files, root = client(s3)
    bucket, key = root.split("/")
    files.call_s3("put_object", Bucket=bucket, Key=f"{key}/")
    with opened(tmp_path / "store", mirror=s3) as buffer:
        buffer.extend(rows(0, 3))
    assert held_at(s3)["x"] == [0, 1, 2]


@pytest.mark.parametrize("scheme", ["files", "objects"])
def test_a_target_with_no_atomic_create_needs_a_single_writer(tmp_path, monkeypatch, scheme):
    """The first looks before it writes. The second is a server that ignores the condition."""
    url, put = f"{scheme}://{tmp_path}/far", Objects.pipe_file
    monkeypatch.setattr(Objects, "pipe_file", lambda self, path, data, **_: put(self, path, data))
    with pytest.raises(DiskReplayError, match="single_writer=True"):
        opened(tmp_path / "store", mirror=url)
    assert not (tmp_path / "store").exists()
    with opened(tmp_path / "store") as buffer:
        buffer.extend(rows(0, 5))
        with pytest.raises(DiskReplayError, match="single_writer=True"):
            buffer.push(url)
        assert not list(tmp_path.glob("far/*"))
        buffer.push(url, single_writer=True)
    with opened(tmp_path / "next", mirror=url, single_writer=True) as buffer:
        buffer.extend(rows(5, 8))
    with opened(tmp_path / "reader", mode="r", mirror=url) as reader:
        assert len(reader) == 8


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_single_writer_goes_on_after_a_state_that_was_torn(tmp_path, monkeypatch, earlier):
    url, put = f"objects://{tmp_path}/far", Objects.pipe_file

    def tear(self, path, data):
        put(self, path, data[:100] if "/state." in path else data)
        if "/state." in path:
            raise KeyboardInterrupt

    with opened(tmp_path / "store") as buffer:
        for _ in range(earlier):
            buffer.push(url)
        buffer.extend(rows(0, 5))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Objects, "pipe_file", tear)
            buffer.push(url, single_writer=True)
        with pytest.raises(DiskReplayError, match="single_writer=True"):
            buffer.push(url)
        buffer.push(url, single_writer=True)
        assert held_at(url) == held(buffer)


@pytest.mark.parametrize("is_made_again", [False, True])
@pytest.mark.parametrize("mode", ["a", "r"])
def test_the_next_job_goes_on_from_a_first_copy_that_lacks_only_its_name(
    tmp_path, mode, is_made_again
):
    with opened(tmp_path / "first", mirror=tmp_path / "copy") as buffer:
        buffer.extend(rows(0, 30))
        expected = held(buffer)
    draft = (tmp_path / "copy").rename(tmp_path / ".copy.incoming")
    if is_made_again:
        (tmp_path / "copy").mkdir()
    with opened(tmp_path / "second", mode=mode, mirror=tmp_path / "copy") as buffer:
        assert held(buffer) == expected
    assert held_at(tmp_path / "copy") == expected and not draft.exists()


def test_the_state_of_a_copy_is_read_without_its_rows(tmp_path, monkeypatch):
    url, fetched = f"objects://{tmp_path}/far", []
    with opened(tmp_path / "store") as buffer:
        buffer.extend(rows(0, 25))
        buffer.checkpoint("kept")
        buffer.push(url)
    sizes = {file.name: file.stat().st_size for file in buffer.path.glob("ch*")}
    monkeypatch.setattr(
        Objects, "cat_file", lambda _, key: fetched.append(Path(key)) or Path(key).read_bytes()
    )
    for place in (url, f"objects://{buffer.path}"):  # The second is as if it was uploaded.
        name, state, found = transfer.read_copy(place)
        assert (name, state.contents.end, found) == (place, 25, sizes)
        assert [pin.name for pin in state.checkpoints] == ["kept"]
    assert [path.name for path in fetched] == ["state.1", "state"]
