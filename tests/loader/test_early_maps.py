"""`map(workers=True)` augments alike wherever it runs, and leaves the trainer's randomness be."""

import os
import random
import threading
import time
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch

from diskreplay import mix
from tests.loader.test_devices import through_cpu

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Pair = namedtuple("Pair", "crops note")


def draws():
    return [torch.rand(1).item(), np.random.rand(), random.random()]


def augment(batch):
    time.sleep(0.001)  # Lets another thread draw, if one may.
    return batch | {"noise": torch.tensor(draws()), "pid": os.getpid()}


def seed_all():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)


@pytest.mark.parametrize("options", [{}, {"steps": 10}, {"steps": 10, "follow": True}], ids=str)
def test_noise_depends_on_the_batch_alone(buffer, options):
    view, runs = buffer.map(augment, workers=True), []
    seed_all()
    undisturbed = [draws() for _ in range(10)]
    for workers, device in [(0, False), (0, True), (2, False)]:
        loader = view.loader(10, seed=1, num_workers=workers, **options)
        seed_all()
        pairs = [(batch, draws()) for batch in (through_cpu(loader) if device else loader)]
        assert [own for _, own in pairs] == undisturbed
        assert (pairs[0][0]["pid"] == os.getpid()) == (not workers)
        runs.append([batch["noise"].tolist() for batch, _ in pairs])
    stopped, resumed = view.loader(10, seed=1, **options), view.loader(10, **options)
    list(islice(stopped, 4))
    resumed.load_state_dict(stopped.state_dict())
    assert runs[0][4:] == [batch["noise"].tolist() for batch in resumed]
    assert runs[0] == runs[1] == runs[2]
    buffer.extend(buffer[:])
    later = [batch["noise"].tolist() for batch in resumed]
    assert len(np.unique(runs[0] + later)) == 60


@pytest.mark.parametrize("workers", [0, 1])
def test_early_maps_see_the_cpu_and_may_give_anything(buffer, workers):
    lock = threading.Lock()  # It cannot be pickled.

    def early(batch):
        assert batch["obs"].is_cpu
        return Pair([batch["obs"].numpy()[::-1], {"all": batch["obs"].expand(2, -1, -1)}], "text")

    def late(pair):
        with lock:
            return pair.crops[0].device.type, pair.crops[1]["all"].device.type, pair.note

    view = mix([buffer, buffer]).map(lambda batch: batch).map(early, workers=True).map(late)
    loader = view.loader(8, steps=2, device="meta", num_workers=workers)
    assert list(loader) == [("meta", "meta", "text")] * 2


def test_large_values_come_whole_from_workers(buffer):
    def enlarge(batch):
        image = batch["obs"][:, :, None].repeat(1, 1, 20_000)
        return batch | {"image": image.permute(0, 2, 1), "array": image.numpy()}

    for batch in list(buffer.map(enlarge, workers=True).loader(4, steps=3, num_workers=1)):
        assert batch["image"].sub_(batch.ids[:, None, None]).count_nonzero() == 0
        assert (batch["array"] == batch.ids.numpy()[:, None, None]).all()
