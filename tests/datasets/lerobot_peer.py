"""Runs in LeRobot's own environment, as `lerobot_peer.py TO_WRITE TO_READ OUT.npz`."""

import json
import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def write(root):
    """Episodes of 5, 7 and 4 steps, whose every value follows from the step's index."""
    camera = {"shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.images.top": {"dtype": "video", **camera},
        "observation.images.wrist": {"dtype": "image", **camera},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]},
        "observation.touch": {"dtype": "int32", "shape": (2, 3), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": {"motors": ["left", "right"]}},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("test/peer", 30, features, root=root, robot_type="arm")
    index = 0
    for length, task in ((5, "lift"), (7, "poussé"), (4, "lift")):
        for step in range(length):
            frame = np.full((64, 96, 3), (10 + 14 * index, 128, 40), np.uint8)
            dataset.add_frame(
                {
                    "observation.images.top": frame,
                    "observation.images.wrist": frame,
                    "observation.state": np.float32([index, -index]),
                    "observation.touch": np.arange(6, dtype=np.int32).reshape(2, 3) + index,
                    "action": np.float32([index, step]),
                    "next.reward": np.float32([index / 2]),
                    "next.success": np.array([step == 6]),
                    "task": task,
                }
            )
            index += 1
        dataset.save_episode()
    dataset.finalize()


def read(root, out):
    """Save every item, with the next action too, and what the metadata says."""
    dataset = LeRobotDataset("test/peer", root, video_backend="pyav")
    chunks = LeRobotDataset(
        "test/peer", root, video_backend="pyav", delta_timestamps={"action": [0, 1 / dataset.fps]}
    )
    items = [dataset[index] for index in range(len(dataset))]
    arrays = {key: np.stack([np.asarray(item[key]) for item in items]) for key in items[0]}
    arrays["is_pad"] = np.stack([chunks[index]["action_is_pad"] for index in range(len(chunks))])
    for key, stats in dataset.meta.stats.items():
        arrays |= {f"{name} of {key}": values for name, values in stats.items()}
    np.savez(out, names=json.dumps(dataset.meta.names), fps=dataset.fps, **arrays)


if __name__ == "__main__":
    write(sys.argv[1])
    read(*sys.argv[2:])
