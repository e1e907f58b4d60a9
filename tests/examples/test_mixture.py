import re

import numpy as np

from tools.examples import mixture


def test_the_policy_learns_each_robot_from_its_tasks(new, capsys):
    stores, signs = [], np.tile([1.0, -1.0], 15).repeat(2)
    for joints, robot in enumerate(mixture.ROBOTS.values(), 2):
        store, frames = new(output="torch"), np.zeros((60, 8 * joints, 8, 3), np.uint8)
        rows = {robot.camera: frames, "obs/state": np.zeros((60, joints + 1))}
        store.extend(rows, action=signs[:, None] * np.ones(joints), done=np.arange(60) % 2)
        store.label(np.arange(0, 60, 2), task=["go left", "go right"] * 15)
        stores.append(store)
    mixture.train(stores, steps=25, workers=0, seed=0)
    lines = capsys.readouterr().out.splitlines()
    untrained, trained = (np.array(re.findall(r"\d\.\d+", line), float) for line in lines)
    assert len(trained) == 3 and (trained < 0.2 * untrained).all()
