"""Saving priorities while they change, and following them from a reader."""

import threading
from contextlib import suppress
from functools import partial

import numpy as np

from diskreplay import DiskReplayError, ReplayBuffer
from diskreplay.priorities import parse
from diskreplay.sumtree import Tree
from tests.storage.test_interrupts import ctrl_c, interrupted


def priorities_of(buffer):
    return parse(buffer.prioritized().state_dict()["priorities"][0])[1].tolist()


def test_a_reader_takes_the_writers_priorities_for_rows_that_it_has_not_updated(new):
    actor = new()
    actor.extend(x=[0, 1])
    reader = ReplayBuffer(actor.path, mode="r")
    reader.prioritized().update([0], [0])
    actor.extend(x=[2, 3])
    assert priorities_of(reader) == [0, 1, 1, 1]
    for high in (1000, 50):
        actor.prioritized().update(range(4), [5, 0, high, 0])
        actor.commit()
        assert priorities_of(reader) == [0, 0, high, 0]
        assert set(reader.prioritized().sample(20).ids.tolist()) == {2}


def test_a_background_commit_saves_what_changed_while_it_copied(new, no_timed_commits, monkeypatch):
    buffer, copy_to = new(8), Tree.copy_to
    buffer.extend(x=range(11))
    buffer.prioritized().update(range(3, 11), np.arange(3.0, 11))

    def copy_then_go_on(*arguments):
        copy_to(*arguments)
        buffer.extend(x=range(3))
        buffer.prioritized().update([7, 12], [0.5, 0.25])

    monkeypatch.setattr(Tree, "copy_to", copy_then_go_on)
    buffer.store.writer._commit_in_background()
    saved = priorities_of(ReplayBuffer(buffer.path, mode="r"))
    assert saved == priorities_of(buffer) == [6, 0.5, 8, 9, 10, 10, 0.25, 10]


def test_an_update_that_is_interrupted_anywhere_is_saved_as_it_stands(in_memory):
    with ReplayBuffer(in_memory / "store") as buffer:
        buffer.extend(x=range(4))
        update = partial(buffer.prioritized().update, [0, 1])
        update([1, 1])
        for point in range(1, interrupted(partial(update, [2, 2]), 0, ctrl_c) + 1):
            interrupted(partial(update, [point + 2] * 2), point, ctrl_c)
            buffer.commit()
            assert priorities_of(ReplayBuffer(buffer.path, mode="r")) == priorities_of(buffer)


def test_a_handler_that_checkpoints_during_an_update_does_not_deadlock(new):
    buffer = new()
    buffer.extend(x=range(4))
    priorities, other = buffer.store.priorities, threading.Thread(target=buffer.commit, daemon=True)

    def handler(*_):
        other.start()
        other.join(0.2)
        with suppress(DiskReplayError):
            buffer.checkpoint()

    priorities.before_update = handler
    main = threading.Thread(target=buffer.prioritized().update, args=([0], [3]), daemon=True)
    main.start()
    main.join(60)
    other.join(5)
    assert not main.is_alive() and not other.is_alive()
    assert priorities_of(buffer) == [3, 1, 1, 1]
