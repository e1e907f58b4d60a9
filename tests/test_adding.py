"""What `add` and `extend` make of rows whose meaning they must work out."""

import warnings

import gymnasium
import numpy as np
import pytest

from diskreplay import Field, ReplayBuffer, SchemaError, merge

ENDS = np.isin(np.arange(10), [3, 9])


def column(buffer, name):
    return buffer.episode_table()[name].tolist()


@pytest.mark.parametrize(
    ("flags", "endings"),
    [
        ({"dones": ENDS}, ["terminated"] * 2),
        ({"Terminal": ENDS.astype("f4")}, ["terminated"] * 2),
        ({"dones": ENDS, "timeouts": np.arange(10) == 9}, ["terminated", "truncated"]),
        ({"terminals": ENDS * 0, "timeouts": ENDS, "dones": ~ENDS}, ["truncated"] * 2),
        ({"done": ENDS, "dones": ~ENDS}, ["terminated"] * 2),
        ({"done": ENDS, "timeout": np.full(10, 30.0), "terminal": ["a"] * 10}, ["terminated"] * 2),
    ],
)
@pytest.mark.parametrize("how", ["columns", "list", "add"])
def test_a_new_store_knows_the_usual_names(new, flags, endings, how):
    buffer, given = new(), {"observations": np.arange(10), "rewards": np.ones(10), **flags}
    rows = [{name: values[n] for name, values in given.items()} for n in range(10)]
    for part in {"columns": [given], "list": [rows], "add": rows}[how]:
        (buffer.add if how == "add" else buffer.extend)(part)
    buffer.close()
    with ReplayBuffer(buffer.path, output="numpy") as buffer:
        assert (column(buffer, "ending"), column(buffer, "return")) == (endings, [4, 6])
        assert buffer.sequences(4)[:].ids.tolist() == [0, 4, 5, 6]
        assert buffer.transitions()[0]["next_observations"] == 1


def test_a_state_is_the_observation_only_with_its_twin(new):
    paired, alone = new(), new()
    paired.extend(state=[0, 1, 7], next_state=[1, 2, 8])
    alone.extend(state=[0, 1], reward=[0, 0], done=[False, False])
    assert column(paired, "length") == [2, 1]
    assert len(alone.transitions()) == 2 and "next_state" not in alone.transitions()[0]


def test_two_names_for_one_end_flag_are_refused(new):
    buffer = new()
    with pytest.raises(SchemaError, match=r"roles=.'done': 'dones'"):
        buffer.extend(dones=ENDS, dones_float=~ENDS)
    assert not buffer.schema
    buffer = new(roles={"done": "dones"})
    buffer.extend(dones=ENDS, dones_float=~ENDS)
    assert column(buffer, "length") == [4, 6]


def test_a_store_with_no_roles_keeps_none_until_it_is_copied_into_one_with_them(new, tmp_path):
    old = new()
    old.appender.trust()
    old.extend(dones=ENDS)
    old.label(0, task="lift")
    old.close()
    with ReplayBuffer(old.path) as old:
        old.extend(dones=ENDS)
        assert column(old, "ending") == ["interrupted", "open"]
        (fresh := new()).extend(dones=ENDS)
        (copy := new(roles={"done": "dones"})).extend(old)
        with merge([old, fresh], tmp_path / "both") as both:
            assert column(both, "length") == [4, 6] * 3 and all(column(both, "complete"))
            assert column(copy, "task") == column(both, "task")[:4] == ["lift", "lift", "", ""]


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("declared", [True, False])
def test_a_batch_is_stored_without_its_padding(new, output, declared):
    fields = {"a/r": Field("int64", (None,)), "points": Field("int64", (2, None))}
    source, target = new(fields=fields, output=output), new(fields=fields if declared else {})
    points = [np.ones((2, 3), int), np.ones((2, 1), int)]
    source.extend(a={"r": [[1, 2, 3, 4], [5]]}, points=points)
    target.extend(source[:])
    target.extend(source[:][1:] | {})
    assert target.schema == source.schema
    assert [row["a"]["r"].tolist() for row in target] == [[1, 2, 3, 4], [5], [5]]
    assert [row["points"].shape for row in target] == [(2, 3), (2, 1), (2, 1)]


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_padding_that_has_lost_its_lengths_is_refused(new, output):
    fields = {"r": Field("int64", (2, None))}
    source, target = new(fields=fields, output=output), new(fields=fields)
    source.extend(r=[[[1, 0], [3, 4]], [[5], [6]]])
    with pytest.raises(SchemaError, match="may be padding"):
        target.extend(**source[:])
    assert not len(target)
    target.extend(**source[[0, 0]])
    target.extend(r=list(source[:]["r"]))
    assert [row["r"].shape for row in target] == [(2, 2)] * 4


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_what_a_function_makes_of_padding_is_not_stored(new, output):
    fields = {"tokens": Field("int64", (None,)), "logp": Field("float32", (None,))}
    source, target = new(fields={"tokens": fields["tokens"]}, output=output), new(fields=fields)
    source.extend(tokens=[[1], [2, 3, 4], [5, 6, 7]])
    batch, steps = source[:], source.sequences(2, partial=True)[:]
    with pytest.raises(SchemaError, match="longest 'tokens'"):
        target.extend(batch | {"logp": batch["tokens"] - 0.5})
    source.add_field("logp", fields["logp"])
    for ids, tokens in [(batch.ids, batch["tokens"]), (steps.row_ids, steps["tokens"])]:
        with pytest.raises(SchemaError, match="longest 'tokens'"):
            source.write(ids, logp=tokens - 0.5)
    source.write([1, 2], logp=batch["tokens"][1:] - 0.5)  # Rows of one size have no padding.
    assert [row["logp"].tolist() for row in source] == [[], [1.5, 2.5, 3.5], [4.5, 5.5, 6.5]]


def test_the_lengths_of_a_replaced_value_do_not_cut_the_new_one(new):
    fields = {"tokens": Field("int64", (None,))}
    source, target = new(fields=fields), new(fields=fields)
    source.extend(tokens=[[1], [2, 3], [4, 5, 6]])
    batch = source[:]
    old, nines = batch["tokens"], [9] * 3
    for tokens in ([[7] * 4] * 3, np.c_[nines, old], np.c_[old, nines], old[:, 1:]):
        with pytest.raises(SchemaError, match="set those lengths"):
            target.extend(batch | {"tokens": tokens})
    target.extend(batch[:2])  # It is still padded to the longest of all three.
    target.extend(batch | {"tokens": batch["tokens"] + 1})
    assert [row["tokens"].tolist() for row in target] == [[1], [2, 3], [2], [3, 4], [5, 6, 7]]
    target.clear()
    target.extend((batch | {"tokens": old + 1})[:2])
    assert [row["tokens"].tolist() for row in target] == [[2], [3, 4]]


def test_padding_that_cannot_be_told_from_values_is_refused(new):
    source, target = new(fields={"p": Field("int64", (None, 2))}), new()
    source.extend(p=[np.ones((2, 2), int)] * 3, done=[True, False, True])
    for batch, message in [(source[:], "fields=source.schema"), (source.episodes()[:], "one item")]:
        with pytest.raises(SchemaError, match=message):
            target.extend(batch)
    assert not target.schema


def test_an_item_neither_joins_nor_completes_an_open_episode(new):
    buffer = new()
    buffer.extend(x=np.arange(15), done=np.arange(15) == 9)
    buffer.extend(buffer.episodes()[0])
    buffer.extend(**buffer.episodes()[1])
    buffer.add(x=0, done=False)
    assert column(buffer, "length") == [10, 5, 10, 5, 1]
    assert column(buffer, "ending") == ["terminated", "interrupted"] * 2 + ["open"]


@pytest.mark.parametrize("mapped", [False, True])
def test_an_episode_is_as_complete_in_a_copy_of_its_item(new, mapped):
    source, target = new(capacity=9), new()
    source.extend(obs=[0, 1, 2], next_obs=[1, 2, 3], done=[False, False, True])
    source.extend(obs=[0, 1, 5, 6], next_obs=[1, 2, 6, 7], done=[False] * 4)
    source.end_episode()
    source.extend(obs=[0, 0, 1], next_obs=[1, 1, 2], done=[True, False, False])
    episodes = source.episodes().map(lambda batch: batch) if mapped else source.episodes()
    for episode in episodes:
        target.extend(episode, extra=episode["obs"])
    assert column(source, "complete") == [False, True, True, True, False]
    assert column(target, "complete") == column(source, "complete")
    target.extend(episodes[2], extra=[0, 0], where=[True, False])
    assert (
        column(target, "ending") == ["terminated", "cut", "cut", "terminated"] + ["interrupted"] * 2
    )


def test_a_sequence_that_crosses_episodes_is_stored_as_their_parts(new):
    source, target = new(), new()
    source.extend(x=np.arange(10), done=np.isin(np.arange(10), [2, 4]))
    target.extend(source.sequences(6, cross_episodes=True)[1])
    assert list(target.schema) == ["x", "done"] and column(target, "length") == [2, 2, 2]
    assert column(target, "complete") == [False, True, False]


def test_a_call_that_raises_a_warning_has_stored_nothing(new):
    buffer, stored = new(), 0
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="a reset"):
        while stored < 20:
            buffer.add(obs=2 * stored, next_obs=2 * stored + 1)
            stored += 1
    assert len(buffer) == stored == 8 == buffer.add(obs=0, next_obs=0)
    ring = new(capacity=5)
    ring.extend(obs=np.arange(5), next_obs=np.arange(1, 6))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="a reset"):
        ring.extend(obs=np.arange(20), next_obs=np.arange(20))
    assert ring.add(obs=5, next_obs=6) == 5 and column(ring, "length") == [5]
    assert ring[:]["obs"].tolist() == [1, 2, 3, 4, 5]
    with pytest.warns(UserWarning, match="a reset") as caught:
        new().extend(obs=np.arange(20), next_obs=np.arange(20))
    assert caught[0].filename == __file__


def play(buffer, mask, name="CartPole-v1", **options):
    envs = gymnasium.make_vec(name, 3, "sync", **options)
    obs, flags = envs.reset(seed=0)[0], np.zeros((2, 3), bool)
    for step in range(40):
        where = mask(*flags)
        next_obs, reward, *flags, _ = envs.step(np.full(3, 1 if step < 15 else step % 2))
        row = {"obs": obs, "reward": reward, "next_obs": next_obs}
        buffer.extend(row, terminated=flags[0], truncated=flags[1], stream=range(3), where=where)
        obs = next_obs


def test_a_vector_envs_autoreset_is_refused(new):
    buffer = new()
    with pytest.raises(SchemaError, match=r"where=~\(terminated \| truncated\)"):
        play(buffer, lambda *flags: None)
    assert buffer[:]["reward"].all() and buffer[:]["terminated"].any()
    with pytest.raises(SchemaError, match="autoreset"):
        play(sparse := new(), lambda *flags: None, "FrozenLake-v1")
    assert sparse[:]["terminated"].any() and not np.isin(sparse[:]["obs"], [5, 7, 11, 12]).any()
    with warnings.catch_warnings(action="error"):
        play(new(), lambda terminated, truncated: ~(terminated | truncated), max_episode_steps=12)
    with pytest.warns(UserWarning, match="autoreset") as caught:
        play(new(), lambda terminated, truncated: ~terminated, max_episode_steps=12)
    assert [warning.filename for warning in caught] == [__file__]


def test_steps_that_only_look_like_an_autoreset_are_stored(new):
    def walk(obs, next_obs, reward, **options):
        buffer = new()
        for n, pair in enumerate(zip(obs, next_obs, strict=True)):
            row = {"obs": [pair[0]], "next_obs": [pair[1]], "done": [n % 2 == 0]}
            buffer.extend(row, reward=[0 if n % 2 else reward], stream=[0], **options)
        return len(buffer)

    assert walk([0, 0, 1, 0], [1, 1, 0, 1], 1) == 4  # The first end showed that there is none.
    assert walk([0, 0], [0, 1], 0) == 2  # It ended where episodes start.
    for reward in (0, 1):
        with pytest.raises(SchemaError, match="autoreset"):
            walk([0, 1], [1, 2], reward)
    with pytest.warns(UserWarning, match="autoreset"):
        assert walk([0, 1], [1, 2], 1, where=[True]) == 2


def test_errors_name_the_cause_and_the_way_out(new, tmp_path):
    buffer = new()
    buffer.add(obs={"a": 1})
    for call, error, message in [
        (lambda: buffer.add(obs={"a": 1}, cost=1), SchemaError, "'cost' is not .* add_field"),
        (lambda: buffer.add(obs={"a": 1, "b": 2}), SchemaError, r"'obs': Field\('json'\)"),
        (lambda: buffer.add_field("obs/a/b", Field("f4")), SchemaError, "not a group.* 'obs_a_b'"),
        (lambda: ReplayBuffer(1000), TypeError, "capacity"),
        (lambda: new(output="np"), ValueError, "'torch' or 'numpy'"),
        (lambda: buffer.read(range(10**10)), SchemaError, "a range may have"),
        (lambda: buffer.drop_episodes(range(10**30)), SchemaError, "a range may have"),
    ]:
        with pytest.raises(error, match=message):
            call()
