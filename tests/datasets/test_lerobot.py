"""LeRobot datasets. Those that LeRobot itself writes and reads are in test_lerobot_itself.py."""

import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from av.video.reformatter import ColorRange, Colorspace

from diskreplay import DatasetError, Field, ReplayBuffer, export_dataset
from diskreplay.datasets import storing
from diskreplay.datasets.writers import lerobot as lerobot_writer
from diskreplay.inspection.opening import store_at
from tests.datasets.sources import Imported, encoded, frames, stored_bytes
from tests.helpers import shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOP = "observation.images.top"
WRIST = "observation.images.wrist"
LENGTHS = (5, 7)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def difference(got, expected):
    """That of the worst frame. Neighbouring `frames` differ by 7."""
    return np.abs(np.asarray(got, float) - expected).mean(axis=(1, 2, 3)).max()


def write_video(path, pixels, fps=10, format="yuv420p", colours="ITU601", span="MPEG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", fps, {"crf": "10", "bf": "2", "g": "5"})
        stream.height, stream.width = pixels.shape[1:3]
        for frame in pixels:
            frame = av.VideoFrame.from_ndarray(frame, "rgb24")
            frame = frame.reformat(format=format, dst_colorspace=colours, dst_color_range=span)
            if not stream.codec_context.is_open:
                stream.pix_fmt, stream.colorspace = format, Colorspace[colours]
                stream.color_range = ColorRange[span]
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def video_of(root, episode):
    return root / f"videos/chunk-000/{TOP}/episode_{episode:06}.mp4"


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_steps(root, episode, **columns):
    path = root / f"data/chunk-000/episode_{episode:06}.parquet"
    pq.write_table(pa.table(pq.read_table(path).to_pydict() | columns), path)


@pytest.fixture
def v2(tmp_path):
    root = tmp_path / "v2"
    (root / "data/chunk-000").mkdir(parents=True)
    (root / "meta").mkdir()
    features = {
        TOP: {"dtype": "video", "shape": [3, 480, 640]},
        "observation.images.wrist": {"dtype": "image"},
        "action": {"dtype": "float32", "names": {"motors": ["left", "right"]}},
        "action.grip": {"dtype": "float32"},
    }
    info = {"codebase_version": "v2.1", "fps": 10, "splits": {"train": "0:1", "test": "1:2"}}
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    tasks = [{"task_index": 1, "task": "push"}, {"task_index": 0, "task": "lift"}]
    episodes = [{"episode_index": n, "length": LENGTHS[n], "operator": f"op{n}"} for n in (0, 1)]
    for name, lines in (("tasks", tasks), ("episodes", episodes)):
        (root / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    for number, length in enumerate(LENGTHS):
        steps = {
            "observation.images.wrist": [{"bytes": encoded(frame)} for frame in frames(length)],
            "action": [[number, step / 2] for step in range(length)],
            "action.grip": np.ones(length),
            "timestamp": np.arange(length) / 10,
            "task_index": [number] * length,
            "next.done": (np.arange(length) == length - 1) & (number == 0),
        }
        pq.write_table(pa.table(steps), root / f"data/chunk-000/episode_{number:06}.parquet")
        write_video(video_of(root, number), frames(length))
    return root


def test_the_public_gr00t_sample(tmp_path):
    root = shared("lerobot/robot_sim.PickNPlace")
    got = Imported(root, tmp_path, skip=["observation.images.ego_view"])
    assert got.lengths == [416, 470, 470, 412, 328]
    assert (got["reward"].sum(), got["action"].sum()) == pytest.approx((5, -17347.7965), abs=1e-3)
    assert got.labels["task"][4] == "pick the cupcake from the counter and place it in the plate"
    assert "task" not in got.schema
    assert "'observation.images.egoview', whose video files are absent" in got.warnings

    export_dataset(got.path, tmp_path / "v3", format="lerobot")
    lines = (root / "meta/tasks.jsonl").read_text().splitlines()
    tasks = pq.read_table(tmp_path / "v3/meta/tasks.parquet").to_pylist()
    assert tasks == [json.loads(line) for line in lines]
    steps = pq.read_table(tmp_path / "v3/data")
    assert steps["task_index"] == steps["annotation.human.action.task_description"]
    back = Imported(tmp_path / "v3", tmp_path)
    np.testing.assert_equal(dict(back.rows), dict(got.rows))
    np.testing.assert_equal(back.labels, got.labels)
    assert (back.attrs["fps"], back.attrs["names"]) == (20, got.attrs["names"])


def test_version_2(v2, tmp_path):
    got = Imported(v2, tmp_path)
    assert (got.source["format"], got.lengths) == ("lerobot", [5, 7])
    assert (got.where("terminated"), got.where("truncated")) == ([4], [11])
    assert got["action"][6].tolist() == [1, 0.5]
    assert got["action.grip"].tolist() == [1] * 12
    assert difference(got["obs"]["images"]["top"][5:], frames(7)) < 4
    assert [got.schema[f"obs/images/{n}"].compress for n in ("top", "wrist")] == ["video", "jpeg"]
    assert "encoded again" in got.warnings
    assert encoded(frames(7)[6]) in stored_bytes(got.path)
    labels = [got.labels[name].tolist() for name in ("task", "split", "operator")]
    assert labels == [["lift", "push"], ["train", "test"], ["op0", "op1"]]
    with ReplayBuffer(got.path, mode="r") as buffer:
        assert (buffer.attrs["fps"], buffer.attrs["names"]) == (10, {"action": ["left", "right"]})


def test_roles_name_the_keys_of_the_source(v2, tmp_path):
    got = Imported(v2, tmp_path, roles={"truncated": "next.done"}, skip=["obs/images"])
    assert (got.where("terminated"), got.where("truncated")) == ([], [4, 11])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_store_that_the_viewer_makes_is_small(v2, tmp_path):
    np.savez(tmp_path / "raw.npz", obs=frames(5), action=np.ones(5), terminals=np.ones(5, bool))
    for source, name, kept in (v2, "obs/images/top", "video"), (tmp_path / "raw.npz", "obs", True):
        with store_at(source, False, compact=True) as folder, ReplayBuffer(folder) as buffer:
            assert buffer.schema[name].compress == kept


def test_compress_overrides_and_keeps_the_decoded_frames(v2, tmp_path):
    got = Imported(v2, tmp_path, compress=True)
    with av.open(str(video_of(v2, 1))) as file:
        expected = [frame.to_ndarray(format="rgb24") for frame in file.decode()]
    assert np.array_equal(got["obs"]["images"]["top"][5:], expected)


@pytest.mark.parametrize("compress", [None, False])
@pytest.mark.parametrize(
    "form", [("yuv420p", "ITU709", "MPEG"), ("yuv420p", "ITU601", "JPEG"), ("yuv444p",)]
)
def test_colours_are_right_however_a_video_holds_them(v2, tmp_path, form, compress):
    write_video(video_of(v2, 1), frames(7), 10, *form)
    got = Imported(v2, tmp_path, compress=compress)["obs"]["images"]["top"]
    assert difference(got[5:], frames(7)) < 3.5


def test_an_episode_that_is_listed_twice_is_refused(v2, tmp_path):
    listing = v2 / "meta/episodes.jsonl"
    listing.write_text(2 * (listing.read_text().splitlines()[0] + "\n"))
    with pytest.raises(DatasetError, match="lists episodes '0' twice"):
        Imported(v2, tmp_path, skip_incomplete=True)


def test_a_short_video_is_named(v2, tmp_path):
    write_video(video_of(v2, 1), frames(6))
    with pytest.raises(DatasetError, match=r"episode_000001.mp4 has frames for only 6 of the 7"):
        Imported(v2, tmp_path)
    assert Imported(v2, tmp_path, skip=[TOP]).lengths == [5, 7]


def test_a_faster_video_is_matched_by_time(v2, tmp_path):
    write_video(video_of(v2, 1), frames(14), fps=20)
    assert difference(Imported(v2, tmp_path)["obs"]["images"]["top"][5:], frames(14)[::2]) < 4


@pytest.mark.parametrize("most", [1, 2, 3, 6])
def test_threads_can_start_at_any_frame(v2, tmp_path, monkeypatch, most):
    monkeypatch.setattr(storing, "SLAB_BYTES", most * 5000)
    write_video(video_of(v2, 0), frames(16)[11:])
    got = Imported(v2, tmp_path)["obs"]["images"]["top"]
    assert difference(got, frames(16)[[*range(11, 16), *range(7)]]) < 4


@pytest.mark.parametrize("compress", [None, False])
def test_a_frame_that_two_steps_share(v2, tmp_path, compress):
    write_video(video_of(v2, 1), frames(9))
    shown = np.array([0, 1, 1, 1, 4, 3, 8])
    edit_steps(v2, 1, timestamp=shown / 10)
    got = Imported(v2, tmp_path, compress=compress)["obs"]["images"]["top"]
    assert difference(got[5:], frames(9)[shown]) < 4


def test_timestamps_that_were_left_at_zero(v2, tmp_path):
    edit_steps(v2, 1, timestamp=np.zeros(7))
    assert difference(Imported(v2, tmp_path)["obs"]["images"]["top"][5:], frames(7)) < 4


def steps_of(root, episode):
    return root / f"data/chunk-000/episode_{episode:06}.parquet"


def garble(root):
    data = bytearray(video_of(root, 0).read_bytes())
    start, stop = data.index(b"mdat") + 4, data.index(b"moov") - 4
    data[(start + stop) // 2 + 300 : stop] = bytes(stop - (start + stop) // 2 - 300)
    video_of(root, 0).write_bytes(data)


@pytest.mark.parametrize("compress", [None, False])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: video_of(root, 0).unlink(), "episode_000000.mp4 is missing"),
        (lambda root: video_of(root, 0).write_text(POINTER), "mp4 is a Git LFS pointer"),
        (lambda root: write_video(video_of(root, 0), frames(4)), "only 4 of the 5"),
        (garble, "episode_000000.mp4"),
        (lambda root: steps_of(root, 0).unlink(), "episode_000000.parquet is missing"),
        (lambda root: steps_of(root, 0).write_text(POINTER), "parquet is a Git LFS pointer"),
        (lambda root: os.truncate(steps_of(root, 0), 100), "episode_000000.parquet"),
        (lambda root: shutil.copy(steps_of(root, 1), steps_of(root, 0)), "has 7 steps of"),
        (
            lambda root: edit_steps(root, 0, **{WRIST: [{"bytes": None, "path": "0.png"}] * 5}),
            WRIST,
        ),
    ],
)
def test_an_incomplete_episode_is_refused_or_left_out(v2, tmp_path, damage, message, compress):
    write_video(video_of(v2, 1), frames(16)[9:])
    damage(v2)
    with pytest.raises(DatasetError, match=f"{message}.*skip_incomplete=True"):
        Imported(v2, tmp_path, compress=compress)
    got = Imported(v2, tmp_path, compress=compress, skip_incomplete=True)
    assert (got.facts["source_episode"], got.source["incomplete"]) == ([1], ["episode 0"])
    assert difference(got["obs"]["images"]["top"], frames(16)[9:]) < 4


@pytest.mark.parametrize("name", ["info.json", "tasks.jsonl", "episodes.jsonl"])
def test_metadata_that_is_a_pointer(v2, tmp_path, name):
    (v2 / "meta" / name).write_text(POINTER)
    with pytest.raises(DatasetError, match=f"{name} is a Git LFS pointer"):
        Imported(v2, tmp_path)


def test_files_that_are_not_read_are_listed(v2, tmp_path):
    for name in ("meta/modality.json", "README.md", ".gitattributes"):
        (v2 / name).write_text("{}")
    shutil.copy(steps_of(v2, 1), steps_of(v2, 2))
    listed = "'README.md', 'data/chunk-000/episode_000002.parquet', 'meta/modality.json'"
    assert f"skipped the files {listed}" in Imported(v2, tmp_path).source["notes"]


def test_images_that_no_step_names_are_listed(v2, tmp_path):
    (v2 / "images").mkdir()
    for number, frame in enumerate(frames(6)):
        (v2 / f"images/{number}.jpg").write_bytes(encoded(frame))
    edit_steps(v2, 0, **{WRIST: [{"bytes": None, "path": f"./images/{n}.jpg"} for n in range(5)]})
    assert "skipped the files 'images/5.jpg'" in Imported(v2, tmp_path).source["notes"]


def test_skip_gets_past_any_key(v2, tmp_path):
    (v2 / "scores").mkdir()
    for file in (v2 / "scores/bad.parquet", v2 / "meta/tasks.jsonl", video_of(v2, 1)):
        file.write_text("damaged")
    odd = {"next.done": [2] * 5, "timestamp": [[0.0], []] * 2 + [None], "a..b": [{"x": [[]]}] * 5}
    edit_steps(v2, 0, task_index=[None] * 5, **odd)
    got = Imported(v2, tmp_path, skip=[*odd, "scores", "task_index", TOP])
    assert (got.lengths, got["action"][6].tolist()) == ([5, 7], [1, 0.5])


def test_done_at_a_time_limit_is_a_truncation(v2, tmp_path):
    lines = (json.dumps({"episode_index": n, "length": 5}) for n in range(3))
    (v2 / "meta/episodes.jsonl").write_text("\n".join(lines))
    for number in (1, 2):
        shutil.copy(steps_of(v2, 0), steps_of(v2, number))
    got = Imported(v2, tmp_path, skip=[TOP])
    assert (got.where("terminated"), got.where("truncated")) == ([], [4, 9, 14])


def test_datasets_of_different_rates_make_no_store(v2, tmp_path):
    for name in "ab":
        shutil.copytree(v2, tmp_path / "both" / name)
    assert Imported(tmp_path / "both", tmp_path).lengths == [5, 7, 5, 7]
    edit_info(tmp_path / "both/b", fps=20)
    with pytest.raises(DatasetError, match="'fps' is 20, but 10"):
        Imported(tmp_path / "both", tmp_path)


def test_a_camera_with_no_files_is_left_out(v2, tmp_path):
    shutil.rmtree(v2 / "videos")
    got = Imported(v2, tmp_path)
    assert set(got["obs"]["images"]) == {"wrist"}
    assert f"{TOP!r}, whose video files are absent" in got.warnings


def test_plain_keys_and_images_in_files_of_their_own(v2, tmp_path):
    (v2 / "0.png").write_bytes(encoded(frames(1)[0], "PNG"))
    edit_info(v2, features={"image": {"dtype": "image"}, "gone": {"dtype": "image"}})
    for number, length in enumerate(LENGTHS):
        image, gone = ([{"bytes": None, "path": name}] * length for name in ("0.png", "1.png"))
        edit_steps(v2, number, state=np.ones(length), image=image, gone=gone)
    got = Imported(v2, tmp_path)
    assert got["obs"].keys() == {"image", "images", "state"}
    assert np.array_equal(got["obs"]["image"][11], frames(1)[0])
    assert "skipped the camera 'gone'" in got.warnings
    edit_steps(v2, 1, image=[{"bytes": None, "path": __file__}] * 7)
    with pytest.raises(DatasetError, match="leads out"):
        Imported(v2, tmp_path)


def playlist(root):
    video_of(root, 1).write_text("ffconcat version 1.0\nfile episode_000000.mp4\n")


def link_out(root):
    video_of(root, 1).rename(root.parent / "outside.mp4")
    video_of(root, 1).symlink_to(root.parent / "outside.mp4")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: edit_info(root, data_path="../x/{episode_index}"), "leads out"),
        (lambda root: edit_info(root, video_path=str(root.parent / "x.mp4")), "leads out"),
        (link_out, "leads out"),
        (playlist, "episode_000001.mp4 cannot be read"),
        (lambda root: os.truncate(video_of(root, 1), 900), "episode_000001.mp4 cannot be read"),
        (lambda root: edit_info(root, codebase_version="v1.6"), "convert it"),
        (lambda root: edit_info(root, fps="ten"), "info.json is not as its format has it"),
        (lambda root: shutil.rmtree(root / "data"), "episode_000000.parquet.* is missing"),
        (lambda root: edit_steps(root, 0, task_index=[9] * 5), "task numbered 9"),
        (lambda root: edit_steps(root, 0, action=[[0.0, 1]] * 3 + [[0], [0, 1, 2]]), "varying"),
    ],
)
def test_refusals(v2, tmp_path, damage, message):
    damage(v2)
    with pytest.raises(DatasetError, match=message):
        Imported(v2, tmp_path)


def test_a_snapshot_in_the_cache_of_hugging_face(v2, tmp_path):
    snapshot, blobs = tmp_path / "cache/snapshots/abc", tmp_path / "cache/blobs"
    blobs.mkdir(parents=True)
    for number, file in enumerate(filter(Path.is_file, v2.rglob("*"))):
        link = snapshot / file.relative_to(v2)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(file, blobs / str(number)))
    assert Imported(snapshot, tmp_path)["obs"]["images"].keys() == {"top", "wrist"}
    os.truncate(steps_of(snapshot, 1), 100)
    with pytest.raises(DatasetError, match=r"chunk-000/episode_000001\.parquet cannot be read"):
        Imported(snapshot, tmp_path)


def test_steps_without_counters(v2, tmp_path):
    for number in 0, 1:
        edit(v2, steps_of(v2, number), task_index=None)
    assert Imported(v2, tmp_path).lengths == [5, 7]


@pytest.fixture
def demos(new):
    """Episodes of 5, 7 and 4 steps, with no reward. The second terminates."""
    buffer = new(fields={"obs/images/top": Field(compress="video", quality=95)})
    steps = np.arange(16)
    buffer.extend(
        obs={
            "images": {"top": frames(16)[:, 1:], "wrist": frames(16)},
            "state": np.float32([steps, -steps]).T,
            "touch": np.arange(96, dtype=np.int16).reshape(16, 2, 3),
        },
        action=steps[:, None] / 4,
        timestamp=steps + 1e9,
        said=[f"step {step}" for step in steps],
        terminated=steps == 11,
        truncated=np.isin(steps, (4, 15)),
    )
    buffer.label([0, 5, 12], task=["lift", "poussé", "lift"], score=[0.5, 1, 2])
    buffer.label([0, 5, 12], split=["train", "train", "val"])
    buffer.attrs["names"] = {"obs/state": ["pan", "lift"]}
    return buffer


@pytest.mark.parametrize("seconds", [300, 0.3])
def test_export_and_back(demos, tmp_path, monkeypatch, seconds):
    monkeypatch.setattr(lerobot_writer, "_VIDEO_SECONDS", seconds)
    target = tmp_path / "v3"
    with pytest.raises(DatasetError, match="fps=30"):
        export_dataset(demos, target, format="lerobot")
    export_dataset(demos, target, format="lerobot", fps=29.97)
    assert len(list(target.glob("videos/*/*/*.mp4"))) == (1 if seconds == 300 else 2)
    info = json.loads((target / "meta/info.json").read_text())
    assert info["splits"] == {"train": "0:2", "val": "2:3"}
    got, rows = Imported(target, tmp_path), demos[:]
    assert (got.where("terminated"), got.where("truncated")) == ([11], [4, 15])
    assert difference(got["obs"]["images"]["top"], frames(16)[:, 1:]) < 4
    assert np.array_equal(got["obs"]["images"]["wrist"], frames(16))
    assert np.array_equal(got["obs"]["touch"], rows["obs"]["touch"])
    assert np.array_equal(got["action"], rows["action"])
    assert np.array_equal(got["timestamp"], rows["timestamp"])
    assert list(got["said"]) == list(rows["said"])
    for name in ("task", "score", "split"):
        assert got.labels[name].tolist() == demos.episode_table()[name].tolist()
    export_dataset(got.path, tmp_path / "again", format="lerobot")
    again = json.loads((tmp_path / "again/meta/info.json").read_text())
    assert (again["fps"], again["features"]) == (29.97, info["features"])


@pytest.mark.parametrize("compress", [False, "video"])
def test_frames_with_channels_first_are_exported_as_a_camera(new, tmp_path, compress):
    buffer = new(fields={"obs": Field(compress=compress)})
    buffer.extend(obs=np.moveaxis(frames(6), 3, 1), action=np.arange(6))
    with pytest.warns(UserWarning, match="channels last"):
        export_dataset(buffer, tmp_path / "v3", format="lerobot", fps=10)
    assert difference(Imported(tmp_path / "v3", tmp_path)["obs"], frames(6)) < 5


def test_names_like_those_of_lerobot_come_back(new, tmp_path):
    buffer = new()
    buffer.extend(obs=np.eye(2), state=[5, 6])
    buffer.label([0], data="real", stats=1)
    export_dataset(buffer, tmp_path / "v3", format="lerobot", fps=10)
    got = Imported(tmp_path / "v3", tmp_path)
    assert (got["state"].tolist(), got["obs"].shape) == ([5, 6], (2, 2))
    assert (got.facts["data"], got.facts["stats"]) == (["real"], [1])


def test_a_video_that_stops_inside_a_later_episode_is_named(demos, tmp_path):
    export_dataset(demos, tmp_path / "v3", format="lerobot", fps=10)
    write_video(next(tmp_path.glob("v3/videos/*/*/*.mp4")), frames(15))
    with pytest.raises(DatasetError, match=r"file-000.mp4 .* 3 of the 4 steps of episode 2"):
        Imported(tmp_path / "v3", tmp_path)


def test_a_task_that_changes_within_an_episode(new, tmp_path):
    buffer, tasks = new(), ["reach", "reach", "grasp", "lift"]
    buffer.extend(obs=np.eye(4), task=tasks, truncated=[0, 0, 1, 1])
    export_dataset(buffer, tmp_path / "v3", format="lerobot", fps=10)
    got = Imported(tmp_path / "v3", tmp_path)
    assert (list(got["task"]), got.labels["task"].tolist()) == (tasks, ["reach", "lift"])


def test_a_task_that_changes_in_only_one_of_several_datasets(v2, tmp_path):
    for name in "ab":
        shutil.copytree(v2, tmp_path / "both" / name)
    edit_steps(tmp_path / "both/b", 1, task_index=[1] * 6 + [0])
    first = ["lift"] * 5 + ["push"] * 7
    assert list(Imported(tmp_path / "both", tmp_path)["task"]) == [*first, *first[:-1], "lift"]


def test_a_column_named_task_keeps_its_name(v2, tmp_path):
    for number, length in enumerate(LENGTHS):
        edit_steps(v2, number, task=["own"] * length)
    got = Imported(v2, tmp_path)
    assert (list(got["task"]), got.facts["task"]) == (["own"] * 12, ["lift", "push"])
    assert "listed_task" not in got.schema
    edit_steps(v2, 0, task_index=[0, 0, 1, 1, 1])
    assert list(Imported(v2, tmp_path)["listed_task"]) == ["lift"] * 2 + ["push"] * 10


def test_an_absent_file_is_named_where_the_others_are(v2, tmp_path):
    edit_info(v2, data_path="data/chunk-{episode_index:03d}/episode_{episode_index:06d}.parquet")
    steps_of(v2, 1).unlink()
    with pytest.raises(DatasetError, match=r"chunk-000/episode_000001\.parquet is missing"):
        Imported(v2, tmp_path)


def test_a_corrected_label_replaces_the_task_that_it_came_from(new, tmp_path):
    buffer = new()
    tasks = ["reach", "grasp", "lfit", "lfit", "raech", "grasp", "push"]
    buffer.extend(obs=np.eye(7), task=tasks, truncated=[0, 1, 0, 1, 0, 1, 1])
    buffer.attrs.update(tasks=["a user's own"], scores=[1])
    buffer.label([0, 2, 4], task=["grasp", "lift", "reach"])
    export_dataset(buffer, tmp_path / "v3", format="lerobot", fps=10)
    got = list(Imported(tmp_path / "v3", tmp_path)["task"])
    assert got == ["reach", "grasp", "lift", "lift", "reach", "grasp", "push"]


@pytest.mark.parametrize("first", [[0] * 5, [0, 0, 0, 1, 1]])
def test_annotations_that_repeat_the_task_follow_its_correction(v2, tmp_path, first):
    for episode, numbers in enumerate((first, [1] * 7)):
        annotations = {"annotation.task": numbers, "annotation.validity": [1] * len(numbers)}
        edit_steps(v2, episode, task_index=numbers, **annotations)
    with ReplayBuffer(Imported(v2, tmp_path, skip=[TOP]).path) as buffer:
        buffer.label([0, 5], task=["raise", "shove"])
        export_dataset(buffer, tmp_path / "v3", format="lerobot")
    tasks = pq.read_table(tmp_path / "v3/meta/tasks.parquet")["task"].to_pylist()
    steps = pq.read_table(tmp_path / "v3/data").to_pydict()
    named = [tasks[number] for number in steps["annotation.task"]]
    assert named == [("raise", "push")[number] for number in first] + ["shove"] * 7
    assert steps["annotation.validity"] == [1] * 12


def test_task_numbers_with_gaps_are_kept_or_refused(v2, tmp_path):
    def export(far):
        lines = ({"task_index": 0, "task": "lift"}, {"task_index": far, "task": "push"})
        (v2 / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, lines)))
        for episode, number in enumerate((far, 0)):
            numbers = [number] * LENGTHS[episode]
            edit_steps(v2, episode, task_index=numbers, **{"annotation.task": numbers})
        export_dataset(Imported(v2, tmp_path).path, tmp_path / str(far), format="lerobot")

    export(3)
    assert pq.read_table(tmp_path / "3/meta/tasks.parquet")["task"][3].as_py() == "push"
    with pytest.raises(DatasetError, match=r"skip=\['annotation'\]"):
        export(1 << 40)


def test_an_incomplete_episode_stays_so(demos, tmp_path):
    demos.add(dict(demos[0]))
    export_dataset(demos, tmp_path / "v3", format="lerobot", fps=10)
    got = Imported(tmp_path / "v3", tmp_path)
    assert got.labels["complete"].tolist() == [True, True, True, False]


@pytest.fixture
def v3(demos, tmp_path):
    export_dataset(demos, tmp_path / "v3", format="lerobot", fps=10)
    return tmp_path / "v3"


DATA, RECORDS = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
FROM, TO = f"videos/{TOP}/from_timestamp", f"videos/{TOP}/to_timestamp"


def edit(root, name, **columns):
    """Replace or add columns of a Parquet file. `None` removes one."""
    table = pq.read_table(root / name)
    columns = dict(zip(table.column_names, table.columns, strict=True)) | columns
    pq.write_table(pa.table({k: v for k, v in columns.items() if v is not None}), root / name)


def cut_inside_an_episode(root):
    table = pq.read_table(root / DATA)
    pq.write_table(table[:8], root / DATA)
    pq.write_table(table[8:], root / "data/chunk-000/file-001.parquet")


def write_tasks(root, **columns):
    pq.write_table(pa.table(columns), root / "meta/tasks.parquet")


HARMLESS = [
    lambda root: edit(root, RECORDS, **{TO: [0.4, 1.1, 1.5]}),
    lambda root: edit(root, RECORDS, **{TO: [0.6, 1.3, 1.7]}),
    lambda root: edit(root, RECORDS, **{TO: None}, length=None, tasks=None),
    lambda root: edit(root, RECORDS, length=[4, 8, 4]),
    lambda root: edit(root, RECORDS, length=[4, 9, 4], dataset_to_index=[4, 14, 16]),
    lambda root: edit(root, RECORDS, **{"data/file_index": [0, 1, 2]}),
    lambda root: edit_info(root, storage_format="lerobot", codebase_version="3.1"),
    lambda root: edit_info(root, splits={"train": [0, 3]}, data_path="elsewhere"),
    cut_inside_an_episode,
]
"""Changes after which LeRobot loads the same steps."""


@pytest.mark.parametrize(
    "change",
    [
        *HARMLESS,
        lambda root: write_tasks(root, task_index=[1, 0], instruction=["lift", "poussé"]),
        lambda root: write_tasks(root, __index_level_0__=["lift", "poussé"]),
    ],
)
def test_metadata_that_lerobot_does_not_go_by(v3, tmp_path, change):
    change(v3)
    got = Imported(v3, tmp_path)
    assert (got.lengths, got.facts["task"]) == ([5, 7, 4], ["lift", "poussé", "lift"])
    assert got["obs"]["state"][:, 0].tolist() == list(range(16))
    assert difference(got["obs"]["images"]["top"], frames(16)[:, 1:]) < 4


@pytest.mark.parametrize("starts", [[0, 0.4, 1.2], [0, 0.6, 1.2], [0, 0, 1.2], [0, 0.5, 0.1]])
@pytest.mark.parametrize("skip_incomplete", [False, True])
def test_video_spans_that_overlap_are_refused(v3, tmp_path, starts, skip_incomplete):
    edit(v3, RECORDS, **{FROM: starts, TO: np.add(starts, [0.5, 0.7, 0.4])})
    with pytest.raises(DatasetError, match="overlap"):
        Imported(v3, tmp_path, skip_incomplete=skip_incomplete)


def test_an_episode_whose_second_file_is_absent(v3, tmp_path):
    cut_inside_an_episode(v3)
    (v3 / "data/chunk-000/file-001.parquet").unlink()
    with pytest.raises(DatasetError, match="3 steps of episode 1, whose length is 7"):
        Imported(v3, tmp_path)


def test_episodes_that_are_counted_and_not_listed(v3, tmp_path):
    pq.write_table(pq.read_table(v3 / RECORDS)[:2], v3 / RECORDS)
    with pytest.raises(DatasetError, match=r"counts 3 episodes; 2 are listed.*skip_incomplete"):
        Imported(v3, tmp_path)
    got = Imported(v3, tmp_path, skip_incomplete=True)
    assert got.lengths == [5, 7]
    assert "skipped episodes '2', which meta/ does not list" in got.warnings


def depths(dtype, shape=(32, 24, 1)):
    return (500 + np.arange(6 * 32 * 24).reshape(6, *shape) * 3).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "shape", "unit"),
    [("uint16", (32, 24, 1), "mm"), ("float32", (32, 24), "m"), ("int32", (32, 24, 1), "mm")],
)
def test_depth_is_exported_as_depth_and_comes_back(new, tmp_path, dtype, shape, unit):
    buffer, depth, key = new(), depths(dtype, shape), "observation.images.depth"
    buffer.extend(obs={"images": {"depth": depth}}, truncated=np.arange(6) % 3 == 2)
    export_dataset(buffer, tmp_path / "v3", format="lerobot", fps=10)
    feature = json.loads((tmp_path / "v3/meta/info.json").read_text())["features"][key]
    assert (feature["dtype"], feature["shape"]) == ("image", [32, 24, 1])
    assert feature["info"] == {"is_depth_map": True, "depth_unit": unit}
    stats = json.loads((tmp_path / "v3/meta/stats.json").read_text())[key]
    assert (stats["max"], stats["q50"]) == ([[[depth.max()]]], [[[np.median(depth)]]])
    halves = pq.read_table(tmp_path / "v3" / RECORDS)[f"stats/{key}/q50"].to_pylist()
    assert np.ravel(halves).tolist() == [np.median(depth[:3]), np.median(depth[3:])]
    got = Imported(tmp_path / "v3", tmp_path)
    assert (got["obs"]["images"]["depth"].dtype, got.schema["obs/images/depth"].compress) == (
        dtype,
        True,
    )
    assert np.array_equal(got["obs"]["images"]["depth"], depth)


def test_a_video_of_depth_becomes_millimetres(v2, tmp_path):
    info = {"is_depth_map": True, "depth_unit": "m", "video.use_log": False}
    info |= {"video.depth_min": 1.0, "video.depth_max": 9.19}
    edit_info(v2, features={TOP: {"dtype": "video", "info": info}})
    greys = np.arange(7 * 64 * 64, dtype=np.uint16).reshape(7, 64, 64) // 7
    for episode, length in enumerate(LENGTHS):
        with av.open(str(video_of(v2, episode)), "w") as file:
            stream = file.add_stream("libx265", 10, {"x265-params": "lossless=1:log-level=none"})
            stream.pix_fmt, stream.height, stream.width = "gray12le", 64, 64
            for frame in greys[:length]:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray12le")))
            file.mux(stream.encode())
    got = Imported(v2, tmp_path)
    assert np.array_equal(got["obs"]["images"]["top"][5:, ..., 0], 1000 + 2 * greys)
    export_dataset(got.path, tmp_path / "v3", format="lerobot")
    feature = json.loads((tmp_path / "v3/meta/info.json").read_text())["features"][TOP]
    assert feature["info"] == {"is_depth_map": True, "depth_unit": "mm"}


CALL = {"type": "function", "function": {"name": "say", "arguments": {"text": "ça va"}}}
SAID = {"role": "assistant", "content": None, "style": None, "camera": None, "tool_calls": [CALL]}
PLAN = SAID | {"content": "reach", "style": "plan", "timestamp": 0.5, "tool_calls": None}
LANGUAGE = {
    "language_persistent": [[]] * 5 + [[PLAN]] * 7 + [[]] * 4,
    "language_events": [[SAID] if step == 6 else [] for step in range(16)],
}


def add_features(root, **dtypes):
    features = json.loads((root / "meta/info.json").read_text())["features"]
    added = {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in dtypes.items()}
    edit_info(root, features=features | added)


def write_score(root, index):
    (root / "scores").mkdir()
    rows = {"index": index, "episode_index": [1, 1], "frame_index": [0, 2], "progress": [0.25, 1]}
    about = {"lerobot.scores.dataset": '{"repo_id": "a/b"}', "lerobot.scores.info": "{}"}
    pq.write_table(pa.table(rows, metadata=about), root / "scores/sarm.v1.parquet")


def test_subtasks_language_and_scores_go_in_and_out(v3, tmp_path):
    numbers, subtasks = [1] * 8 + [0] * 7 + [-1], {"subtask_index": [0, 1], "subtask": ["b", "a"]}
    edit(v3, DATA, subtask_index=numbers, **LANGUAGE)
    pq.write_table(pa.table(subtasks), v3 / "meta/subtasks.parquet")
    add_features(v3, subtask_index="int64", **dict.fromkeys(LANGUAGE, "language"))
    edit_info(v3, tools=[CALL])
    write_score(v3, [5, 7])
    first, out = Imported(v3, tmp_path), tmp_path / "out"
    export_dataset(first.path, out, format="lerobot")
    for got in first, Imported(out, tmp_path):
        assert list(got["subtask"]) == ["a"] * 8 + ["b"] * 7 + [""]
        assert got["subtask_index"].tolist() == numbers
        assert {key: list(got[key]) for key in LANGUAGE} == LANGUAGE
        progress = got["scores"]["sarm.v1"]["progress"]
        np.testing.assert_equal(progress, [np.nan] * 5 + [0.25, np.nan, 1] + [np.nan] * 8)
        assert got.source["metadata"]["tools"] == [CALL]
    assert pq.read_table(out / "meta/subtasks.parquet")["subtask"].to_pylist() == ["b", "a", ""]
    assert pq.read_table(out / "scores/sarm.v1.parquet") == pq.read_table(v3 / "scores")


def test_annotated_ranges_of_steps_become_subtasks(new, tmp_path):
    buffer, texts = new(), ["", "reach", "reach", "", "lift", "lift", "", ""]
    buffer.extend(obs=np.arange(8.0), done=np.isin(np.arange(8), [4, 7]))
    for name in "subtask", "remark":
        buffer.add_field(name, Field("str"), fill="")
        buffer.write([1, 2, 4, 5], **{name: list(filter(None, texts))})
    source = buffer
    for out in tmp_path / "first", tmp_path / "second":
        export_dataset(source, out, format="lerobot", fps=10)
        steps, table = pd.read_parquet(out / DATA), pd.read_parquet(out / "meta/subtasks.parquet")
        # As LeRobot 0.4 finds a step's subtask, and then as 0.7 does.
        assert [table.iloc[number].name for number in steps["subtask_index"]] == texts
        for text, time, said in zip(texts, steps.timestamp, steps.language_persistent, strict=True):
            begun = [m["content"] for m in said if np.float32(m["timestamp"]) <= time]
            assert begun[-1:] == ([text] if text else [])
        back = Imported(out, tmp_path)
        assert list(back["subtask"]) == list(back["remark"]) == texts
        assert back.schema.keys().isdisjoint(("subtask_index", "language_persistent"))
        source = back.path


def test_a_score_of_other_episodes_is_left_out(v3, tmp_path):
    write_score(v3, [6, 8])
    got = Imported(v3, tmp_path)
    assert "scores" not in got.rows
    assert "'scores/sarm.v1/progress', which was computed for other episodes" in got.warnings


def test_language_that_lerobot_has_no_place_for_is_refused(new, tmp_path):
    buffer = new(fields={"language_events": Field("json")})
    buffer.add(obs=0, language_events=[{"role": "user", "mood": "glad"}])
    with pytest.raises(DatasetError, match="a message has 'mood'"):
        export_dataset(buffer, tmp_path / "v3", format="lerobot", fps=10)


def test_a_camera_whose_files_are_all_unfinished(v2, tmp_path):
    for episode in (0, 1):
        video_of(v2, episode).rename(f"{video_of(v2, episode)}.part")
    with pytest.raises(DatasetError, match=r"episode_000000\.mp4 is missing"):
        Imported(v2, tmp_path)
    assert Imported(v2, tmp_path, skip=[TOP]).lengths == [5, 7]


@pytest.mark.parametrize("name", ["meta/subtasks.parquet", "scores/sarm.parquet"])
def test_a_table_beside_the_steps_that_is_unfinished(v3, tmp_path, name):
    (v3 / "scores").mkdir(exist_ok=True)
    (v3 / f"{name}.part").write_bytes(b"PAR1")
    with pytest.raises(DatasetError, match=f"{name} is missing"):
        Imported(v3, tmp_path)
    assert Imported(v3, tmp_path, skip_incomplete=True).source["incomplete"] == [name]


def test_version_2_that_lacks_some_of_its_metadata(v2, tmp_path):
    edit_info(v2, total_episodes=3)
    with pytest.raises(DatasetError, match=r"counts 3 episodes; 2 are listed.*skip_incomplete"):
        Imported(v2, tmp_path)
    (v2 / "meta/info.json").unlink()
    with pytest.raises(DatasetError, match=r"meta/info\.json is missing"):
        Imported(v2, tmp_path)


def test_a_camera_whose_images_are_all_unfinished(v2, tmp_path):
    (v2 / "frame.png.part").write_bytes(b"\x89PNG")
    for episode, length in enumerate(LENGTHS):
        edit_steps(v2, episode, **{WRIST: [{"bytes": None, "path": "frame.png"}] * length})
    with pytest.raises(DatasetError, match=f"{WRIST}.*skip="):
        Imported(v2, tmp_path)
    assert Imported(v2, tmp_path, skip=[WRIST]).lengths == [5, 7]
