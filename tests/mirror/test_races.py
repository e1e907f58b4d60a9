"""Transfers into a folder that someone else starts on at the same moment."""

import pytest

from diskreplay import DiskReplayError, pull
from diskreplay.mirror import folder, source
from tests.mirror.stores import held, held_at, opened, rows


def once_before(monkeypatch, owner, name, action):
    """Have `action` run just before the next call of `owner.name`."""
    function = getattr(owner, name)

    def late(*arguments, **options):
        monkeypatch.setattr(owner, name, function)
        action()
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, late)


@pytest.fixture
def buffer(tmp_path):
    with opened(tmp_path / "store") as buffer:
        buffer.extend(rows(0, 25))
        yield buffer


@pytest.mark.parametrize("transfer", [lambda b, to: b.push(to), lambda b, to: pull(b.path, to)])
def test_a_copy_whose_place_is_taken_meanwhile_is_not_reported_as_made(
    tmp_path, monkeypatch, buffer, transfer
):
    def take_the_place():
        with opened(tmp_path / "copy") as other:
            other.extend(rows(100, 103))

    once_before(monkeypatch, source.FolderSource, "verify", take_the_place)
    with pytest.raises(DiskReplayError, match="holds another store"):
        transfer(buffer, tmp_path / "copy")
    assert held_at(tmp_path / "copy")["x"] == [100, 101, 102]


def test_a_first_copy_that_has_just_begun_is_not_taken_for_a_strangers_files(
    tmp_path, monkeypatch, buffer
):
    def fail(*_):
        raise KeyboardInterrupt

    def begin_another():
        once_before(monkeypatch, folder, "_write_state", fail)
        with pytest.raises(KeyboardInterrupt):
            buffer.push(tmp_path / "copy")

    def is_vacant(path, exist_ok):
        if path.name == "copy":
            monkeypatch.setattr(folder, "is_vacant", real)
            begin_another()
        return real(path, exist_ok)

    (tmp_path / "copy").mkdir()
    real = folder.is_vacant
    monkeypatch.setattr(folder, "is_vacant", is_vacant)
    buffer.push(tmp_path / "copy")
    assert held_at(tmp_path / "copy") == held(buffer)
