"""Downloads that did not finish, damaged keys, and files that an import has no use for."""

import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from diskreplay import DatasetError
from tests.datasets.sources import Imported, d4rl, flags, save


def one(number):
    return {"obs": np.random.default_rng(0).random((4, 500)), "action": np.full(3, number)}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda path: path.write_bytes(path.read_bytes()[:900]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        lambda path: path.rename(f"{path}.part"),
    ],
)
def test_one_file_of_a_folder(tmp_path, damage):
    paths = [save(tmp_path / "set" / f"episode_{n}.npz", one(n)) for n in range(3)]
    damage(paths[1])
    with pytest.raises(DatasetError, match=r"episode_1\.npz.*skip_incomplete=True"):
        Imported(tmp_path / "set", tmp_path)
    data = Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
    assert (data["action"].tolist(), data.numbers) == ([0] * 3 + [2] * 3, [0, 2])
    assert "left out episode_1.npz" in data.warnings
    assert len(data.source["incomplete"]) == 1


def test_no_episode_of_an_array_that_fails_its_checksum_is_kept(tmp_path):
    obs = np.random.default_rng(0).random((6, 20_000))
    np.savez(source := tmp_path / "a.npz", **d4rl(observations=obs))
    flip(source)
    with pytest.raises(DatasetError, match="no episode is whole"):
        Imported(source, tmp_path, skip_incomplete=True)


def test_an_episode_whose_flags_are_still_being_fetched(tmp_path):
    for number in range(2):
        (folder := tmp_path / "set" / str(number)).mkdir(parents=True)
        for key, values in (one(number) | {"terminated": flags(3, 2)}).items():
            np.save(folder / key, values)
    (folder / "terminated.npy").rename(folder / "terminated.npy.part")
    data = Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
    assert (data["action"].tolist(), data.where("terminated")) == ([0] * 3, [2])


def test_one_demonstration_of_a_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(3):
            for key, values in one(number).items():
                file.create_dataset(f"data/demo_{number}/{key}", data=values, compression="gzip")
        file["data/demo_1/obs"].id.write_direct_chunk((0, 0), b"no gzip")
    with pytest.raises(DatasetError, match=r"demo_1/obs.*skip_incomplete=True"):
        Imported(tmp_path / "a.h5", tmp_path)
    assert Imported(tmp_path / "a.h5", tmp_path, skip_incomplete=True).numbers == [0, 2]


@pytest.mark.parametrize(("version", "chunk"), [(2, "1.0"), (3, "c/1/0")])
def test_a_zarr_chunk_that_is_still_being_fetched(tmp_path, version, chunk):
    root = zarr.create_group(source := tmp_path / "a.zarr", zarr_format=version)
    root.create_array("data/action", data=np.arange(1, 10)[:, None], chunks=(3, 1))
    root.create_array("meta/episode_ends", data=np.array([2, 4, 6, 9]))
    (source / "data/action" / chunk).rename(source / "data/action" / f"{chunk}.part")
    with pytest.raises(DatasetError, match=f"{chunk} is missing.*skip_incomplete=True"):
        Imported(source, tmp_path)
    data = Imported(source, tmp_path, skip_incomplete=True)
    assert (data["action"].ravel().tolist(), data.lengths) == ([1, 2, 7, 8, 9], [2, 3])
    assert data.source["incomplete"] == ["episode 1 of data", "episode 2 of data"]


def test_every_file_is_imported_or_named(tmp_path):
    save(tmp_path / "set" / "a" / "ep.npz", one(0))
    np.save(tmp_path / "set" / "a" / "mean.npy", np.ones(3))
    (tmp_path / "set" / "b").mkdir()
    for key, values in one(1).items():
        np.save(tmp_path / "set" / "b" / key, values)
    (tmp_path / "set" / "b" / "camera.mp4").write_bytes(b"video")
    data = Imported(tmp_path / "set", tmp_path)
    assert data["action"].tolist() == [0] * 3 + [1] * 3
    assert "skipped the files 'a/mean.npy', 'b/camera.mp4'" in data.warnings


@pytest.mark.parametrize("fault", ["link", "storage", "loop", "header", "bytes"])
def test_skip_gets_past_any_key(tmp_path, fault):
    source = save(tmp_path / ("a.npz" if fault == "header" else "a.h5"), d4rl())
    if fault == "header":
        with zipfile.ZipFile(source, "a") as archive:
            archive.writestr("bad.npy", b"\x93NUMPY\1\0junk")
    else:
        with h5py.File(source, "a") as file:
            if fault == "link":
                file["bad"] = h5py.ExternalLink("other.h5", "x")
            elif fault == "storage":
                file.create_dataset("bad", (6,), float, external=[("other.bin", 0, 48)])
            elif fault == "loop":
                file["bad/again"] = file.create_group("bad")
            else:
                file["bad"] = np.bytes_(b"\xff")
    with pytest.raises(DatasetError, match=r"skip=\['bad"):
        Imported(source, tmp_path)
    assert Imported(source, tmp_path, skip=["bad"]).lengths == [3, 2, 1]


def test_a_skipped_id_marks_episodes_unless_it_is_at_fault(tmp_path):
    for ids, lengths in (([b"a"] * 3 + [b"b"] * 3, [3, 3]), ([b"\xff"] * 6, [6])):
        source = save(tmp_path / "a.npz", d4rl(terminals=None, timeouts=None, episode=ids))
        assert Imported(source, tmp_path, skip=["episode"]).lengths == lengths


def test_a_chain_of_chunks_that_lost_its_first(tmp_path):
    arrays = {key: np.ones(5) for key in ("image", "action", "reward")}
    arrays |= {"is_first": flags(5, 2), "is_last": flags(5, 1, 4)}
    data = Imported(save(tmp_path / "20240101T000001F1-bb-00-5.npz", arrays), tmp_path)
    assert (data.lengths, data.labels["complete"].tolist()) == ([1, 2], [False, True])


def test_a_chain_of_chunks_is_not_joined_across_a_damaged_one(tmp_path):
    for number, name in enumerate(["aa-bb", "bb-cc", "cc-00"]):
        rows = np.arange(3) + 3 * number
        arrays = {
            "image": np.random.default_rng(0).random((3, 500)),
            "action": rows,
            "reward": rows,
        }
        arrays |= {"is_first": rows == 0, "is_last": rows == 8}
        path = save(tmp_path / "set" / f"20240101T00000{number}F1-{name}-3.npz", arrays)
        if number == 1:
            flip(path)
    data = Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
    assert (data["action"].tolist(), data.labels["complete"].tolist()) == (
        [0, 1, 6, 7],
        [False] * 2,
    )


def test_attributes_without_values(tmp_path):
    with h5py.File(save(tmp_path / "a.h5", d4rl()), "a") as file:
        file.attrs.update(none=h5py.Empty("f"), list=np.zeros(0), table=np.zeros((0, 3)))
    metadata = Imported(tmp_path / "a.h5", tmp_path).source["metadata"]
    assert metadata == {"none": None, "list": [], "table": []}


def test_a_flipped_bit_in_the_length_of_a_string(tmp_path):
    with h5py.File(save(source := tmp_path / "a.h5", d4rl()), "a") as file:
        file.attrs["note"] = "hello there world"
    data = bytearray(source.read_bytes())
    data[data.index(b"hello") - 8] ^= 64
    source.write_bytes(data)
    # In a process of its own, since a loop inside HDF5 cannot be interrupted.
    command = [sys.executable, "-m", "diskreplay", "import", source, "--dry-run"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "damaged" in result.stderr) == (1, True)
    assert Imported(source, tmp_path, skip=["note"]).lengths == [3, 2, 1]


@pytest.mark.parametrize("start", [b"#ROSBAG V2.0\n", b"\x89MCAP0\r\n"])
def test_a_ros_bag_is_named(tmp_path, start):
    (tmp_path / "take").mkdir()
    (tmp_path / "take" / "take.bag").write_bytes(start + bytes(99))
    for source in (tmp_path / "take" / "take.bag", tmp_path / "take"):
        with pytest.raises(DatasetError, match="a ROS bag"):
            Imported(source, tmp_path)


@pytest.mark.parametrize("group", ["", "data/demo_0/", "runs/first/"])
def test_attributes_of_arrays_and_inner_groups_are_listed(tmp_path, group):
    arrays = {f"{group}{key}": np.ones(3) for key in ("obs/arm/angle", "actions")}
    with h5py.File(save(tmp_path / "a.h5", arrays), "a") as file:
        file[f"{group}actions"].attrs["units"] = "rad"
        file[f"{group}obs/arm"].attrs["serial"] = 7
        file[group.partition("/")[0] or "/"].attrs["robot"] = "ur5"
    data = Imported(tmp_path / "a.h5", tmp_path)
    assert "['units'] of 'actions'" in data.warnings
    assert "['serial'] of 'obs/arm'" in data.warnings
    assert data.source["metadata"]["robot"] == "ur5"


@pytest.mark.parametrize(
    ("keys", "cuts", "kept"),
    [
        ("episode,step,done", (5, 10), [0, 3]),
        ("episode,done", (5, 10), [0, 3]),
        ("episode", (5, 10), [0, 3]),
        ("done", (5, 10), [0, 3]),
        ("episode,step,done", (5, 8), [0, 2, 3]),
        ("episode,step,done", (4, 10), [0, 3]),
        ("episode,done", (4, 10), [0, 3]),
        ("done", (4, 10), [0, 3]),
        ("episode", (4, 10, 12), [3]),
    ],
)
@pytest.mark.parametrize("lost", ["part-1.parquet", "part-1.parquet.part"])
def test_episodes_that_reach_into_a_lost_shard(tmp_path, keys, cuts, kept, lost):
    episode, step = np.divmod(np.arange(16), 4)
    frame = pd.DataFrame({"obs": episode, "episode": episode, "step": step, "done": step == 3})
    for number, rows in enumerate(np.split(np.arange(16), cuts)):
        path = tmp_path / "set" / f"part-{number}.parquet"
        path.parent.mkdir(exist_ok=True)
        frame.iloc[rows][["obs", *keys.split(",")]].to_parquet(path, index=False)
    (tmp_path / "set" / "part-1.parquet").unlink()
    (tmp_path / "set" / lost).write_bytes(b"PAR1 and no more")
    data = Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
    assert (data["obs"].tolist(), data.lengths) == (np.repeat(kept, 4).tolist(), [4] * len(kept))
    assert set(data.schema) <= {"obs", "episode", "step", "terminated", "truncated"}


def test_files_that_are_named_as_episodes_do_not_reach_into_a_lost_one(tmp_path):
    (tmp_path / "set").mkdir()
    for number in range(4):
        text = f"obs,done\n{number},0\n{number},1\n" if number != 1 else ""
        (tmp_path / "set" / f"episode_{number}.csv").write_text(text)
    data = Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
    assert data["obs"].tolist() == [0, 0, 2, 2, 3, 3]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("keys", ["episode,step,done", "episode,step", "env,episode,done"])
def test_interleaved_episodes_that_reach_into_a_lost_shard(tmp_path, keys, seed):
    """The envs take turns at random, so one may wait longer at the lost shard than elsewhere."""
    env = np.random.default_rng(seed).permutation(np.repeat(range(3), 24))
    length = np.array([4, 6, 8])[env]
    number, step = np.divmod(pd.Series(env).groupby(env).cumcount().to_numpy(), length)
    episode = number * 3 + env
    columns = {"env": env, "episode": episode, "step": step, "done": step == length - 1}
    frame = pd.DataFrame({"obs": episode} | {key: columns[key] for key in keys.split(",")})
    (tmp_path / "set").mkdir()
    for number, rows in enumerate([frame[:28], frame[28:37], frame[37:]]):
        rows.to_parquet(tmp_path / "set" / f"part-{number}.parquet", index=False)
    (tmp_path / "set" / "part-1.parquet").write_bytes(b"PAR1 and no more")
    if keys != "episode,step,done":  # Only with both does an episode show that it is whole.
        with pytest.raises(DatasetError, match="no episode is whole"):
            Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
        return
    data = Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
    kept, counts = np.unique(data["obs"], return_counts=True)
    assert counts.tolist() == np.bincount(episode)[kept].tolist()
    assert set(kept) == set(episode) - set(episode[28:37])


def test_a_shard_is_lost_in_the_middle_of_a_round_of_streams(tmp_path):
    step, env = np.divmod(np.arange(24), 2)
    frame = pd.DataFrame({"obs": step // 4 * 2 + env, "done": step % 4 == 3})
    (tmp_path / "set").mkdir()
    for number, rows in enumerate([frame[:9], frame[9:13], frame[13:]]):
        rows.to_parquet(tmp_path / "set" / f"part-{number}.parquet", index=False)
    (tmp_path / "set" / "part-1.parquet").write_bytes(b"PAR1 and no more")
    data = Imported(tmp_path / "set", tmp_path, skip_incomplete=True, streams=2)
    assert data["obs"].tolist() == np.repeat([0, 4, 1, 5], 4).tolist()


@pytest.mark.parametrize(
    ("name", "there", "lost", "kept"),
    [
        ("train-{:05}-of-00003.parquet", (0, 2), 1, [0, 3]),
        ("train-{:05}-of-00003.parquet", (1, 3), 2, [0, 3]),
        ("train-{0:05}-of-00003-{0}123456789abcdef.parquet", (0, 1), 2, [0, 1]),
    ],
)
def test_a_shard_that_only_the_names_of_the_others_show(tmp_path, name, there, lost, kept):
    episode, first = np.arange(16) // 4, min(there)
    frame = pd.DataFrame({"obs": episode, "episode": episode, "done": np.arange(16) % 4 == 3})
    (source := tmp_path / "set").mkdir()
    shards = dict(enumerate([frame[:5], frame[5:10], frame[10:]], first))
    for number in there:
        shards[number].to_parquet(source / name.format(number), index=False)
    with pytest.raises(DatasetError, match=f"0000{lost}-of-00003.parquet is missing"):
        Imported(source, tmp_path)
    data = Imported(source, tmp_path, skip_incomplete=True)
    assert data["obs"].tolist() == np.repeat(kept, 4).tolist()
    shards[lost].to_parquet(source / name.format(lost), index=False)
    assert Imported(source, tmp_path).lengths == [4] * 4


@pytest.mark.parametrize("key", ["terminated", "action"])
def test_an_episode_that_lacks_a_file_that_the_others_have(tmp_path, key):
    for number in range(3):
        (folder := tmp_path / "set" / str(number)).mkdir(parents=True)
        for name, values in (one(number) | {"terminated": flags(3, 2)}).items():
            np.save(folder / name, values)
    (folder / f"{key}.npy").unlink()
    np.save(tmp_path / "set" / "0" / "extra.npy", np.ones(3))
    with pytest.raises(DatasetError, match=rf"{key}\.npy is missing.*skip_incomplete=True"):
        Imported(tmp_path / "set", tmp_path)
    assert Imported(tmp_path / "set", tmp_path, skip_incomplete=True).where("terminated") == [2, 5]
    assert Imported(tmp_path / "set", tmp_path, skip=[key]).lengths == [3] * 3


@pytest.mark.parametrize("left", [None, ".zarray.part", "zarr.json.part"])
def test_a_zarr_array_that_has_not_arrived(tmp_path, left):
    root = zarr.create_group(source := tmp_path / "a.zarr", zarr_format=2)
    root.create_array("data/action", data=np.ones((6, 2)))
    root.create_array("meta/episode_ends", data=np.array([2, 6]))
    root.create_group("data/empty")
    (source / "data/img").mkdir()
    if left:
        (source / "data/img" / left).write_text("{")
    with pytest.raises(DatasetError, match=r"'data/img' is missing.*skip=\['img'\]"):
        Imported(source, tmp_path)
    assert Imported(source, tmp_path, skip=["img"]).lengths == [2, 4]


@pytest.mark.parametrize(
    ("suffix", "head", "row"),
    [("jsonl", "", '{"obs":1,"action":1,"done":true}\n'), ("csv", "obs,action,done\n", "1,1,1\n")],
)
def test_a_text_table_that_is_cut_short(tmp_path, suffix, head, row):
    (source := tmp_path / "set").mkdir()
    (source / f"a.{suffix}").write_text(head + 2 * row)
    (source / f"b.{suffix}").write_text(head + 3 * row + row[:3])
    with pytest.raises(DatasetError, match="skip_incomplete=True"):
        Imported(source, tmp_path)
    data = Imported(source, tmp_path, skip_incomplete=True)
    assert (data.lengths, data.source["incomplete"]) == ([1, 1], [f"b.{suffix}"])
    (source / f"b.{suffix}").write_text(head + 3 * row + row[:3] + "\n" + row)
    with pytest.raises(DatasetError, match=r"line 4|mend that row"):
        Imported(source, tmp_path, skip_incomplete=True)


def test_damage_in_a_flat_files_first_rows_costs_only_their_episode(tmp_path):
    obs, steps = np.random.default_rng(0).random((601, 4)), np.arange(600)
    arrays = {"obs": obs[:-1], "next_obs": obs[1:], "terminated": steps % 200 == 199}
    with h5py.File(source := tmp_path / "a.h5", "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, chunks=(100, *values.shape[1:]), fletcher32=True)
        place = file["obs"].id.get_chunk_info(0).byte_offset
    with source.open("r+b") as stream:
        stream.seek(place)
        stream.write(bytes(8))
    assert Imported(source, tmp_path, skip_incomplete=True)["obs"].tolist() == obs[200:-1].tolist()
