"""LeRobot datasets. `make test-lerobot` also runs LeRobot itself, in an environment of its own."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from diskreplay import DatasetError, Field, ReplayBuffer, export_dataset
from diskreplay.datasets.files import transcoding
from diskreplay.datasets.writers import lerobot as lerobot_writer
from diskreplay.inspection.opening import store_at
from tests.datasets.sources import Imported, encoded, frames, stored_bytes
from tests.helpers import shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOP = "observation.images.top"
LENGTHS = (5, 7)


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
                stream.pix_fmt, stream.colorspace = format, frame.colorspace
                stream.color_range = frame.color_range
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
    monkeypatch.setattr(transcoding, "_MOST_FRAMES", most + 1)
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


def test_a_camera_that_an_episode_lacks_is_left_out(v2, tmp_path):
    video_of(v2, 1).unlink()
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
    assert np.array_equal(got["raw_timestamp"], rows["timestamp"])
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
    assert difference(Imported(tmp_path / "v3", tmp_path)["obs"]["image"], frames(6)) < 5


def test_names_like_those_of_lerobot_come_back(new, tmp_path):
    buffer = new()
    buffer.extend(obs=np.eye(2), state=[5, 6])
    buffer.label([0], data="real", stats=1)
    export_dataset(buffer, tmp_path / "v3", format="lerobot", fps=10)
    got = Imported(tmp_path / "v3", tmp_path)
    assert (got["state"].tolist(), got["obs"]["state"].shape) == ([5, 6], (2, 2))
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


@pytest.mark.skipif("LEROBOT_PYTHON" not in os.environ, reason="needs `make test-lerobot`")
def test_lerobot_itself_reads_ours_and_we_read_its(demos, tmp_path):
    ours, theirs, out = tmp_path / "ours", tmp_path / "theirs", tmp_path / "read.npz"
    export_dataset(demos, ours, format="lerobot", fps=30)
    peer = Path(__file__).with_name("lerobot_peer.py")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    subprocess.run([os.environ["LEROBOT_PYTHON"], peer, theirs, ours, out], env=offline, check=True)

    read, rows = np.load(out), demos[:]
    top, wrist = (255 * np.moveaxis(read[key], 1, 3) for key in (TOP, "observation.images.wrist"))
    assert difference(top, frames(16)[:, 1:]) < 4
    assert difference(wrist, frames(16)) < 0.01
    for name in ("state", "touch"):
        assert np.array_equal(read[f"observation.{name}"], rows["obs"][name])
    assert read["action"].tolist() == rows["action"][:, 0].tolist()
    assert read["task"].tolist() == ["lift"] * 5 + ["poussé"] * 7 + ["lift"] * 4
    assert np.flatnonzero(read["is_pad"][:, 1]).tolist() == [4, 11, 15]
    assert np.flatnonzero(read["next.done"]).tolist() == [4, 11, 15]
    assert json.loads(str(read["names"]))["observation.state"] == ["pan", "lift"]
    assert np.allclose(read["std of observation.state"], rows["obs"]["state"].std(0))
    assert np.allclose(read["q90 of action"], np.quantile(rows["action"], 0.9))
    assert np.allclose(read[f"mean of {TOP}"][:, 0, 0], top.mean((0, 1, 2)) / 255, atol=0.01)

    got, steps = Imported(theirs, tmp_path), np.arange(16)
    colours = np.c_[10 + 14 * steps, np.full(16, 128), np.full(16, 40)][:, None, None]
    assert got.lengths == [5, 7, 4]
    assert difference(got["obs"]["images"]["top"], colours) < 4
    assert difference(got["obs"]["images"]["wrist"], colours) == 0
    assert np.array_equal(got["obs"]["touch"], np.arange(6).reshape(2, 3) + steps[:, None, None])
    assert np.array_equal(got["reward"], steps / 2)
    assert got.labels["task"].tolist() == ["lift", "poussé", "lift"]
    assert got.labels["success"].tolist() == [False, True, False]
