"""Time limits, dummy first rows and rows that take turns: where episodes really end."""

import h5py
import numpy as np
import pytest

from diskreplay import DatasetError
from tests.datasets.sources import Imported, d4rl, flags, frames, save


def source_of(layout, lengths, folder):
    """Episodes of these lengths, whose one flag is on at each last step."""
    count, stops = sum(lengths), np.cumsum(lengths)
    obs, ends = np.arange(count) * 1.0, flags(count, *(stops - 1))
    if layout == "imitation":
        arrays = {"obs": np.zeros(count + len(lengths)), "acts": obs, "indices": stops[:-1]}
        return save(folder / "a.npz", arrays | {"terminal": stops > 0}), "terminal"
    if layout == "table":
        rows = (f"{value},{int(end)}\n" for value, end in zip(obs, ends, strict=True))
        (folder / "a.csv").write_text("obs,next.done\n" + "".join(rows))
        return folder / "a.csv", "next.done"
    if layout == "flat":
        return save(folder / "a.npz", {"obs": obs, "dones": ends}), "dones"
    arrays = {}
    for n, length in enumerate(lengths):
        one = {
            "obs": np.ones(length),
            "actions": np.ones(length),
            "dones": flags(length, length - 1),
        }
        arrays |= {f"data/demo_{n}/{key}": values for key, values in one.items()}
        save(folder / "files" / f"{n}.npz", one)
    return folder / "files" if layout == "files" else save(folder / "a.h5", arrays), "dones"


@pytest.mark.parametrize("layout", ["flat", "files", "robomimic", "imitation", "table"])
def test_a_lone_flag_at_the_longest_shared_length_is_a_time_limit(tmp_path, layout):
    source, key = source_of(layout, [7, 3, 7, 5, 7], tmp_path)
    data = Imported(source, tmp_path)
    assert data.labels["ending"].tolist() == ["truncated", "terminated"] * 2 + ["truncated"]
    assert "3 episodes after 7 steps" in data.warnings
    assert "no key marks time limits" not in data.warnings
    named = Imported(source, tmp_path, roles={"terminated": key})
    assert set(named.labels["ending"]) == {"terminated"}


@pytest.mark.parametrize(
    ("lengths", "limit", "truncated"),
    [
        ([7, 7, 7, 9], None, 0),
        ([16, 47, 47, 12, 28], None, 0),
        ([16, 100, 100, 12, 28], None, 2),
        ([12, 12], None, 2),
        ([1, 1, 1], None, 0),
        ([4, 9], 9, 1),
    ],
)
def test_what_counts_as_a_limit(tmp_path, lengths, limit, truncated):
    data = Imported(source_of("flat", lengths, tmp_path)[0], tmp_path, max_episode_steps=limit)
    assert (data["truncated"].sum(), data.lengths) == (truncated, lengths)
    assert ("no key marks time limits" in data.warnings) == (not truncated and not limit)


@pytest.mark.parametrize(("length", "truncated"), [(5, 0), (100, 4)])
def test_d4rls_terminals_are_doubted_only_at_a_round_length(tmp_path, length, truncated):
    steps = np.arange(4 * length)
    source = save(tmp_path / "a.h5", {"obs": steps, "terminals": steps % length == length - 1})
    data = Imported(source, tmp_path)
    assert (data["truncated"].sum(), data["terminated"].sum()) == (truncated, 4 - truncated)


@pytest.mark.parametrize(
    ("dones", "terminated"),
    [
        (["0011", "0111", "0011"], [True] * 3),
        (["0001", "0001", "0000", "0001"], [True, True, False, True]),
        (["0001", "0001", "0011", "0001"], [False, False, True, False]),
    ],
)
def test_success_in_demonstrations_of_one_length_terminates(tmp_path, dones, terminated):
    arrays = {
        f"data/demo_{number}/{key}": list(map(int, own))
        for number, own in enumerate(dones)
        for key in ("actions", "dones")
    }
    data = Imported(save(tmp_path / "a.h5", arrays), tmp_path)
    assert data["terminated"][3::4].tolist() == terminated


@pytest.mark.parametrize(
    ("lengths", "truncated"),
    [
        ([137, 863, 1000, 402, 598, 77], [999, 1999, 2999]),
        ([250, 750, 500, 500, 1000], [999, 1999, 2999]),
        ([137, 863, 1001, 401, 598, 77], []),
        ([1] * 1500 + [2] + [1] * 1500, []),
    ],
)
def test_a_flag_at_every_thousandth_row(tmp_path, lengths, truncated):
    data = Imported(source_of("flat", lengths, tmp_path)[0], tmp_path)
    assert (data.where("truncated"), data.lengths) == (truncated, lengths)
    assert data["terminated"].sum() == len(lengths) - len(truncated)


@pytest.mark.parametrize("more", [{"terminated": 1}, {"terminals": 1, "timeouts": 0}])
def test_flags_that_tell_the_two_apart_are_believed(tmp_path, more):
    arrays = {key: flags(9, 2, 5, 8) * on for key, on in more.items()}
    data = Imported(save(tmp_path / "a.npz", arrays | {"obs": np.ones(9)}), tmp_path)
    assert data.where("terminated") == [2, 5, 8]


def test_data_that_stops_within_an_episode_is_interrupted(tmp_path):
    for name in "ab":
        save(tmp_path / "set" / f"{name}.npz", d4rl())
    table = Imported(tmp_path / "set", tmp_path).labels
    assert table["ending"].tolist() == ["terminated", "truncated", "interrupted"] * 2
    assert table["complete"].tolist() == [True, True, False] * 2


def test_an_id_does_not_end_an_episode_that_both_flags_leave_open(tmp_path):
    source = save(tmp_path / "a.npz", d4rl(episode=[0, 0, 0, 1, 1, 2]))
    endings = Imported(source, tmp_path).labels["ending"].tolist()
    assert endings == ["terminated", "truncated", "interrupted"]


@pytest.mark.parametrize("layout", ["files", "flat", "stacked"])
def test_a_first_row_of_nans_is_a_dummy(tmp_path, layout):
    episodes = [
        {
            "obs": np.arange(3.0)[:, None] + 10 * n,
            "action": np.array([[np.nan], [1], [2]]),
            "reward": np.array([np.nan, 0.5, 1]),
            "terminated": np.array([np.nan, 0, n]),
        }
        for n in (0, 1)
    ]
    if layout == "files":
        for n, arrays in enumerate(episodes):
            source = save(tmp_path / "set" / f"ep_{n + 4}.npz", arrays).parent
    else:
        join = np.stack if layout == "stacked" else np.concatenate
        source = save(tmp_path / "a.h5", {k: join([e[k] for e in episodes]) for k in episodes[0]})
    data = Imported(source, tmp_path, format="episode-major" if layout == "stacked" else None)
    assert data["obs"].ravel().tolist() == [0, 1, 10, 11]
    assert data["next_obs"].ravel().tolist() == [1, 2, 11, 12]
    assert data["action"].ravel().tolist() == [1, 2, 1, 2]
    assert data.labels["return"].tolist() == [1.5, 1.5]
    assert data.labels["ending"].tolist() == ["truncated", "terminated"]
    assert data.numbers == ([4, 5] if layout == "files" else None)


STEP, AGENT = np.divmod(np.arange(18), 3)
TURNS = {"obs": 100.0 * AGENT + STEP, "action": STEP, "dones": np.isin(STEP, (1, 5))}


@pytest.mark.parametrize("name", ["a.npz", "a.csv"])
@pytest.mark.parametrize("more", [{}, {"next_obs": TURNS["obs"] + 1}])
def test_agents_in_turn(tmp_path, name, more):
    arrays = TURNS | more
    if name == "a.csv":
        table = np.stack(list(arrays.values()), axis=1)
        np.savetxt(tmp_path / name, table, delimiter=",", header=",".join(arrays), comments="")
    else:
        save(tmp_path / name, arrays)
    with pytest.raises(DatasetError, match="streams=3"):
        Imported(tmp_path / name, tmp_path)
    data = Imported(tmp_path / name, tmp_path, streams=3)
    assert data.lengths == [2, 4] * 3
    assert data["obs"].tolist() == sorted(TURNS["obs"])
    assert Imported(tmp_path / name, tmp_path, streams=1)["obs"].tolist() == TURNS["obs"].tolist()
    with pytest.raises(DatasetError, match="18 rows are not those of 4 streams"):
        Imported(tmp_path / name, tmp_path, streams=4)


def test_streams_show_in_a_key_and_are_only_for_flat_files(tmp_path):
    arrays = TURNS | {"dones": flags(18, 4, 9), "env_id": AGENT}
    with pytest.raises(DatasetError, match="streams=3"):
        Imported(save(tmp_path / "a.h5", arrays), tmp_path)
    assert Imported(tmp_path / "a.h5", tmp_path, streams=3).lengths == [4, 2, 2, 4, 6]
    with pytest.raises(DatasetError, match="for flat files"):
        Imported(source_of("robomimic", [3], tmp_path)[0], tmp_path, streams=3)


@pytest.mark.parametrize("group", ["data/demo_{}", "traj_{}", "episode_{}", "runs/take {}"])
def test_a_group_keeps_its_number(tmp_path, group):
    arrays = {f"{group.format(n)}/{k}": np.ones(2) for n in (10, 7) for k in ("obs", "actions")}
    assert Imported(save(tmp_path / "a.h5", arrays), tmp_path).numbers == [7, 10]


def test_an_id_is_the_episodes_number_and_is_never_rounded(tmp_path):
    ids = np.array([9, 4, 9, 4])
    arrays = {"obs": np.arange(4), "episode_id": ids}
    assert Imported(save(tmp_path / "a.npz", arrays), tmp_path).numbers == [9, 4]
    large = Imported(save(tmp_path / "b.npz", arrays | {"episode_id": ids + 2**60}), tmp_path)
    assert large.numbers == [str(2**60 + 9), str(2**60 + 4)]


@pytest.mark.parametrize("held", ["attribute", "scalar", "list of one", "each step"])
def test_alohas_instruction_is_the_task(tmp_path, held):
    arrays = {"action": np.ones(3), "observations/qpos": np.ones(3)}
    with h5py.File(save(tmp_path / "episode_12.hdf5", arrays), "a") as file:
        value = {"list of one": [b"fold it"], "each step": [b"fold it"] * 3}.get(held, "fold it")
        (file.attrs if held == "attribute" else file)["language_instruction"] = value
    data = Imported(tmp_path / "episode_12.hdf5", tmp_path)
    assert (data.facts["task"], data.numbers) == (["fold it"], [12])


def test_d3rlpy_without_a_version_or_first_rewards_is_ambiguous(tmp_path):
    arrays = d4rl(timeouts=None, episode_terminals=flags(6, 2, 5), rewards=[0, 1, 1, 0, 1, 1])
    with pytest.raises(DatasetError, match="d3rlpy-shifted"):
        Imported(save(tmp_path / "a.h5", arrays), tmp_path)
    assert Imported(tmp_path / "a.h5", tmp_path, format="d3rlpy").lengths == [3, 3]


def test_compressed_images_stay_so_and_masks_stay_exact(tmp_path):
    arrays = d4rl(photo=frames(6), segmentation=frames(6), wide=np.ones((6, 999)))
    data = Imported(save(tmp_path / "a.npz", arrays), tmp_path)
    assert [data.schema[name].compress for name in ("photo", "wide")] == [True, False]
    assert not Imported(save(tmp_path / "a.h5", arrays), tmp_path).schema["photo"].compress
    lossy = Imported(tmp_path / "a.npz", tmp_path, compress="jpeg")
    assert lossy.schema["photo"].compress == "jpeg"
    assert np.array_equal(lossy["segmentation"], frames(6))


@pytest.mark.parametrize("other", ["goal", "terminated"])
def test_a_source_has_labels_of_its_own_named_complete_and_ending(tmp_path, other):
    for number, ending in enumerate(["fell", other]):
        arrays = {"obs": np.ones(4), "action": np.ones(4), "terminated": flags(4, 3)}
        save(tmp_path / f"set/ep{number}.npz", arrays | {"complete": number > 0, "ending": ending})
    data = Imported(tmp_path / "set", tmp_path)
    assert data.labels["complete"].all()
    assert data.told == {"raw_complete": [False, True], "raw_ending": ["fell", other]}
    assert list(Imported(tmp_path / "set", tmp_path, skip=["ending"]).told) == ["raw_complete"]


def test_a_skipped_discount_still_shows_how_a_drq_episode_ends(tmp_path):
    arrays = {key: np.arange(4.0) for key in ("observation", "action", "reward")}
    source = save(tmp_path / "a.npz", arrays | {"discount": [1, 1, 1, 0]})
    data = Imported(source, tmp_path, skip=["discount"])
    assert (data.where("terminated"), "discount" in data.schema) == ([2], False)


@pytest.mark.parametrize(("key", "ending"), [("done", "truncated"), ("terminated", "terminated")])
def test_a_lone_flag_after_a_first_row_of_nans_may_be_a_time_limit(tmp_path, key, ending):
    steps = np.append(np.nan, np.ones(50))
    arrays = {
        "obs": np.zeros((51, 2)),
        "action": steps,
        "reward": steps,
        key: steps * flags(51, 50),
    }
    for number in range(3):
        save(tmp_path / "set" / f"{number}.npz", arrays)
    assert Imported(tmp_path / "set", tmp_path).labels["ending"].tolist() == [ending] * 3


def test_an_unmarked_reset_in_a_vector_envs_rollout_ends_the_episode(tmp_path):
    obs = np.arange(14.0).reshape(7, 2, 1)
    arrays = {"obs": obs[:-1], "next_obs": obs[1:].copy(), "dones": flags(12, 8).reshape(6, 2)}
    arrays["next_obs"][2, 1] = -1
    data = Imported(save(tmp_path / "a.npz", arrays), tmp_path)
    assert data.lengths == [5, 1, 3, 3]
    assert data.labels["ending"].tolist() == ["terminated", "interrupted", "cut", "interrupted"]


def test_an_empty_trajectory_does_not_terminate_the_one_before(tmp_path):
    arrays = {"obs": np.arange(7), "acts": np.arange(4), "indices": [2, 2], "terminal": [0, 1, 0]}
    data = Imported(save(tmp_path / "a.npz", arrays), tmp_path)
    assert (data["obs"].tolist(), data.where("terminated")) == ([0, 1, 4, 5], [])


def test_a_table_with_an_episode_in_each_row_is_refused(tmp_path):
    lines = [f'{{"obs": {steps}, "reward": {steps}}}\n' for steps in ([1, 2, 3], [4, 5])]
    (source := tmp_path / "a.jsonl").write_text("".join(lines))
    with pytest.raises(DatasetError, match="give each step a row"):
        Imported(source, tmp_path)


def damage_chunk(source, key, number):
    with h5py.File(source) as file:
        chunk = file[key].id.get_chunk_info(number)
    with source.open("r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(bytes(chunk.size))


def test_a_damaged_chunk_does_not_hide_the_resets_of_other_episodes(tmp_path):
    obs, next_obs = np.arange(9000.0), np.arange(1.0, 9001)
    next_obs[8499] = -1
    source = save(tmp_path / "a.h5", {"next_obs": next_obs, "terminated": flags(9000, 4999, 7999)})
    with h5py.File(source, "a") as file:
        file.create_dataset("obs", data=obs, chunks=(1000,), compression="gzip")
    damage_chunk(source, "obs", 6)
    with pytest.raises(DatasetError, match="skip_incomplete"):
        Imported(source, tmp_path)
    data = Imported(source, tmp_path, skip_incomplete=True)
    assert data.lengths == [5000, 500, 500]
    assert data["obs"].tolist() == [*range(5000), *range(8000, 9000)]


def test_damage_in_one_split_of_stacked_episodes_spares_the_other(tmp_path):
    with h5py.File(source := tmp_path / "a.h5", "w") as file:
        for split in "train", "val":
            file[f"{split}/rewards"] = np.ones((2, 3))
            obs = np.ones((2, 4, 1))
            file.create_dataset(f"{split}/obs", data=obs, chunks=(1, 4, 1), compression="gzip")
    damage_chunk(source, "val/obs", 1)
    data = Imported(source, tmp_path, skip_incomplete=True)
    assert data.facts["split"] == ["train", "train", "val"]


def test_a_flag_is_no_time_limit_if_resets_end_episodes_as_long(tmp_path):
    obs = np.arange(200.0) + np.arange(200) // 50 * 1000
    arrays = {"obs": obs, "next_obs": obs + 1, "dones": flags(200, 99, 199)}
    data = Imported(save(tmp_path / "a.npz", arrays), tmp_path)
    assert data.labels["ending"].tolist() == ["cut", "terminated"] * 2


@pytest.mark.parametrize("format", ["episode-major", "time-major"])
def test_not_done_ends_stacked_episodes(tmp_path, format):
    arrays = {"obs": np.ones((3, 3, 1)), "rewards": np.ones((3, 3))}
    source = save(tmp_path / "a.npz", arrays | {"not_done": 1.0 - flags(9, 8).reshape(3, 3)})
    assert Imported(source, tmp_path, format=format).where("terminated") == [8]
