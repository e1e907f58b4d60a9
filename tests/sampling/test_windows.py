"""Windows at any offsets, and sequences across episodes."""

import numpy as np
import pytest

from diskreplay import Field, SchemaError, mix


@pytest.fixture
def buffer(new):
    """Two streams in turn. Stream 0 has the values 0 to 2 and then 3 to 4; stream 1, 10 to 14."""
    buffer = new(fields={"obs/image": Field(compress=True)})
    for step in range(5):
        for stream in range(2):
            x = step + 10 * stream
            obs = {"image": np.full((40, 40), x, np.uint8), "state": x}
            buffer.add(obs=obs, action=x, done=x == 2, stream=stream)
    return buffer


def test_a_chunk_of_actions_with_the_frames_before(buffer):
    batch = buffer.windows({"obs": [-1, 0], "action": range(3)}).read([0, 2, 6, 9])
    assert batch["obs"]["state"].tolist() == [[0, 0], [0, 1], [3, 3], [13, 14]]
    assert (batch["obs"]["image"] == batch["obs"]["state"][..., None, None]).all()
    assert batch["action"].tolist() == [[0, 1, 2], [1, 2, 2], [3, 4, 4], [14, 14, 14]]
    assert batch.masks["action"].sum(1).tolist() == [3, 2, 2, 1]
    assert batch.masks["obs"][:, 0].tolist() == [False, True, False, True]
    assert batch["done"].shape == (4,) and batch.mask is None


def test_offsets_may_be_far_apart_unordered_and_repeated(buffer):
    offsets = {"action": np.array([1_000_000, -2, 2, -2]), "obs": [0], "obs/state": [-1]}
    item = buffer.windows(offsets)[5]
    assert item["action"].tolist() == [14, 10, 14, 10]
    assert item["_masks"]["action"].tolist() == [False, True, True, True]
    assert (item["obs"]["state"].tolist(), item["obs"]["image"][:, 0, 0].tolist()) == ([11], [12])
    zeros = buffer.windows(offsets, "zeros", keys="action")[5]
    assert zeros["action"].tolist() == [0, 10, 14, 10] and "obs" not in zeros


@pytest.mark.parametrize(
    ("offsets", "named"),
    [
        ({"act": [0]}, "'act'"),
        *(({"action": bad}, "'action'") for bad in ([], 3, [0.5], [[0]], [True], "ab", [1 << 21])),
        ({"action": range(10**12)}, "'action'"),
        ([0, 1], "maps names"),
    ],
)
def test_bad_offsets_are_named(buffer, offsets, named):
    with pytest.raises(SchemaError, match=named):
        buffer.windows(offsets)


def test_sequences_follow_the_stream_through_episode_ends(buffer):
    view = buffer.sequences(3, burn_in=1, cross_episodes=True)
    assert len(view) == 6
    batch = view.read([0, 4])
    assert batch["action"].tolist() == [[0, 0, 1, 2], [1, 2, 3, 4]]
    assert batch.is_first.tolist() == [[False, True, False, False], [False, False, True, False]]
    assert batch.mask.tolist() == [[False, True, True, True], [True] * 4]
    assert view[4]["_is_first"].tolist() == [False, False, True, False]


def test_only_like_windows_mix(buffer):
    one = buffer.windows({"action": [0, 1], "obs": [-1]})
    assert mix([one, buffer.windows({"obs": [-1], "action": range(2)})])[10]["action"].tolist() == [
        0,
        1,
    ]
    with pytest.raises(SchemaError, match="items differ"):
        mix([one, buffer.windows({"action": [0, 1, 2], "obs": [-1]})])
    with pytest.raises(SchemaError, match="items differ"):
        mix([buffer.sequences(2), buffer.sequences(2, cross_episodes=True)])
