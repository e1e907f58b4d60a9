"""`sequences(stride=)` and `where(since=)`."""

import pickle

import numpy as np
import pytest
import torch

from diskreplay import ReplayBuffer, SchemaError, mix


class Actors:
    """Adds rows to random streams. Each row holds its own step, and its place in its stream."""

    def __init__(self, streams, ending):
        self.random, self.ending = np.random.default_rng(0), ending
        self.steps, self.places = dict.fromkeys(streams, 0), dict.fromkeys(streams, 0)

    def add(self, buffer, count):
        rows = []
        for stream in (streams := self.random.choice(list(self.steps), count)).tolist():
            done = self.random.random() < self.ending
            rows.append({"step": self.steps[stream], "place": self.places[stream], "done": done})
            self.steps[stream] = 0 if done else self.steps[stream] + 1
            self.places[stream] += 1
        buffer.extend(rows, stream=streams)


@pytest.mark.parametrize("ending", [0, 0.1])
@pytest.mark.parametrize("streams", [[0], [9, 2, 70_000]])
@pytest.mark.parametrize(("cross", "partial"), [(False, False), (True, False), (False, True)])
def test_every_view_has_the_same_starts_as_a_ring_turns(tmp_path, cross, partial, streams, ending):
    actors, kind = Actors(streams, ending), {"cross_episodes": cross, "partial": partial}
    with ReplayBuffer(tmp_path / "s", 60, output="numpy") as buffer:
        kept = buffer.sequences(4, stride=3, **kind)
        followers = [
            kept,
            pickle.loads(pickle.dumps(kept)),
            kept.where(rows=lambda r: r["step"] >= 0),
        ]
        for turn in range(24):
            actors.add(buffer, [1, 7, 29, 150][turn % 4])
            if turn % 5 == 0:
                buffer.commit()
            every = buffer.sequences(4, **kind)[:]
            wanted = every.ids[every["place" if cross else "step"][:, 0] % 3 == 0].tolist()
            for view in (*followers, pickle.loads(pickle.dumps(kept))):
                assert view[:].ids.tolist() == wanted
        assert wanted


def test_starts_last_through_restore_pop_resize_and_clear(tmp_path):
    with ReplayBuffer(tmp_path / "s", 20, output="numpy") as buffer:
        view = buffer.sequences(3, stride=3, cross_episodes=True)
        buffer.extend(x=np.arange(31))
        name = buffer.checkpoint()
        buffer.extend(x=np.arange(31, 62))
        assert view[:].ids.tolist() == [42, 45, 48, 51, 54, 57]
        buffer.restore(name, continue_episodes=True)
        assert view[:].ids.tolist() == [12, 15, 18, 21, 24, 27]
        buffer.pop(), buffer.pop(), buffer.resize(10)
        assert view[:].ids.tolist() == [21, 24]
        buffer.clear()
        buffer.extend(x=np.arange(7))
        assert view[:].ids.tolist() == [29, 32]
    with ReplayBuffer(tmp_path / "s", output="numpy") as buffer:
        buffer.extend(x=np.arange(7))
        assert buffer.sequences(3, stride=3, cross_episodes=True)[:].ids.tolist() == [35, 38]


def test_streams_that_come_and_go_are_forgotten_by_every_view_alike(tmp_path):
    with ReplayBuffer(tmp_path / "s", 500, output="numpy") as buffer:
        kept, sizes = buffer.sequences(1, stride=2, cross_episodes=True), []
        for start in range(0, 20_000, 400):
            streams = np.append(
                np.arange(start, start + 400) + 2, [0, 1][: 1 + (start % 8000 == 0)]
            )
            buffer.extend(done=np.ones(len(streams), bool), stream=streams)
            buffer.commit()
            assert kept[:].ids.tolist() == pickle.loads(pickle.dumps(kept))[:].ids.tolist()
            sizes.append((buffer.path / "state").stat().st_size)
        assert sizes[-1] == sizes[15]


def test_a_stride_of_the_length_reads_each_row_once(tmp_path):
    with ReplayBuffer(tmp_path / "s", output="numpy") as buffer:
        buffer.extend(x=np.arange(25), done=np.isin(np.arange(25), [6, 24]))
        pieces = buffer.sequences(4, partial=True, stride=4)
        assert pieces[:]["x"][pieces[:].mask].tolist() == list(range(25))
        assert set(pieces.prioritized().sample(300).ids) == {0, 4, 7, 11, 15, 19, 23}
        with pytest.raises(ValueError, match="stride"):
            buffer.sequences(4, stride=0)


def test_since_keeps_the_rows_from_an_id_on(tmp_path):
    with ReplayBuffer(tmp_path / "s", 10, output="numpy") as buffer:
        rows = buffer.where(since=torch.tensor(6)).where(since=2)
        pairs = buffer.sequences(2, stride=2).where(since=7).prioritized()
        for end in range(1, 22):
            buffer.add(x=end - 1)
            wanted = list(range(max(6, end - 10), end))
            assert (
                rows[:].ids.tolist() == pickle.loads(pickle.dumps(rows))[:].ids.tolist() == wanted
            )
            assert pairs[:].ids.tolist() == [id for id in wanted[:-1] if id >= 7 and id % 2 == 0]
        assert set(pairs.sample(200).ids) == {12, 14, 16, 18}
        assert buffer.where(since=18, newest=5)[:].ids.tolist() == [18, 19, 20]
        with pytest.raises(ValueError, match="since"):
            buffer.where(since=-1)
        with ReplayBuffer() as other, pytest.raises(SchemaError, match="each view its own"):
            mix([buffer, other]).where(since=3)
