"""Sequences and whole episodes."""

from itertools import takewhile

import numpy as np
import pytest
import torch

from diskreplay import NotEnoughDataError, SchemaError, by_agent, mix


def test_no_window_crosses_the_seam(new):
    buffer = new(10)
    buffer.extend(obs=np.arange(18), done=np.arange(18) % 9 == 8)
    assert buffer.sequences(4)[:]["obs"].tolist() == [list(range(i, i + 4)) for i in range(9, 15)]


def test_burn_in_and_partial_windows_are_masked(new):
    buffer = new()
    buffer.extend(obs=[1, 2, 3, 4], done=[False, False, True, False])
    batch = buffer.sequences(2, burn_in=1, partial=True)[:]
    assert batch["obs"].tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 0], [0, 4, 0]]
    assert (batch.mask == (batch["obs"] > 0)).all()
    assert buffer.sequences(2, burn_in=1)[0]["_mask"].tolist() == [False, True, True]


def test_the_one_valid_window_among_many_rows_is_found(new):
    buffer = new()
    buffer.extend(done=np.ones(200_000, bool))
    view = buffer.sequences(3)
    with pytest.raises(NotEnoughDataError, match="partial=True"):
        view.sample(1)
    buffer.extend(done=[False, False, True, True])
    assert view.sample(5).ids.tolist() == [200_000] * 5


def test_indexes_kept_up_to_date_match_those_built_afresh(new):
    random, buffer = np.random.default_rng(0), new(700)

    def views(handle):
        return [handle.sequences(5), handle.episodes(), handle.episodes(complete=True)]

    kept = views(buffer)
    for _ in range(150):
        count = random.choice([1, 3, 90, 400])
        streams = np.minimum(random.geometric(0.6, count), 9)
        buffer.extend(done=random.random(count) < 0.02, stream=streams)
        with type(buffer)(buffer.path, mode="r", output="numpy") as fresh:
            for old, built in zip(kept, views(fresh), strict=True):
                assert old[:].ids.tolist() == built[:].ids.tolist()


def test_a_multi_agent_rollout(new):
    buffer, agents = new(output="torch"), 3
    hidden = torch.ones(agents, 4, requires_grad=True)
    for time in [0, 1, 2, 10]:
        obs = torch.full((agents, 2), float(time))
        done = [time == 2, time >= 1, time == 2]
        buffer.add(obs=obs, next_obs=obs + 1, hidden=hidden * time, done=done, state=torch.ones(5))
    view = buffer.episodes(bootstrap=True)
    assert view[0]["hidden"].shape == (3, agents, 4)
    assert view[:]["obs"][:, :, 0, 0].tolist() == [[0, 1, 2, 3], [10, 11, 0, 0]]
    with pytest.raises(SchemaError, match="shared="):
        by_agent(view[0])
    one, both = by_agent(view[0], shared=["state"]), by_agent(view[:], shared=["state"])
    assert (one["obs"].shape, one["state"].shape) == ((agents, 4, 2), (3, 5))
    assert (both["hidden"].shape, both.mask.shape) == ((2, agents, 3, 4), (2, 3))


def test_bootstrap_needs_next_obs(new):
    buffer = new()
    buffer.add(obs=1)
    with pytest.raises(SchemaError, match="next_obs"):
        buffer.episodes(bootstrap=True)


def test_a_kept_view_across_episodes_stops_at_one_that_is_dropped(new):
    def add_episode(length):
        buffer.extend(x=range(length), done=np.arange(length) == length - 1)

    buffer = new()
    for length in (2, 6, 5):
        add_episode(length)
    view = buffer.sequences(4, cross_episodes=True)
    buffer.drop_episodes(2)
    view.sample(1)
    add_episode(5)
    assert view[:].ids.tolist() == list(range(8, 15)) and view[:].mask.all()


@pytest.mark.parametrize("partial", [False, True])
def test_a_sequence_across_episodes_reads_no_row_of_the_other_side(new, partial):
    def sides(view):
        train, validation = view.split(0.4, seed=1)
        return validation, *train.split(0.5)

    buffer, random = new(90), np.random.default_rng(0)
    whole = buffer.sequences(4, burn_in=2, partial=partial, cross_episodes=True)
    kept, crossed = sides(whole), 0
    for _ in range(12):
        buffer.extend(done=random.random(14) < 0.3, stream=np.arange(14) % 2)
        for view, steps in zip(kept, sides(buffer.steps()), strict=True):
            own = set(steps[:].ids.tolist())

            def run(id, way, count, own=own):
                ids = list(takewhile(own.__contains__, range(id, id + way * count, way)))
                return ids + [-1] * (count - len(ids))

            wanted = [run(id, -2, 3)[:0:-1] + run(id, 2, 4) for id in sorted(own)]
            wanted = [ids for ids in wanted if partial or ids[-1] >= 0]
            assert view[:].row_ids.tolist() == wanted
            assert mix([whole, view])[len(whole) :].mask.tolist() == view[:].mask.tolist()
            crossed += view[:].is_first[:, 3:].sum()
    assert crossed
