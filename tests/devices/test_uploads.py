"""Batches go to a device in few transfers, and are there what they are on the host."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.distributed.utils import _recursive_to

from diskreplay import Batch, DiskReplayError, mix
from diskreplay.batch.fetching import fetched, map_nested
from diskreplay.loader.devices import Transfer
from tests.devices.counting import counted
from tests.loader.rows import assert_same, leaves

VIEWS = ["transitions", "sequences", "episodes", "mix", "prioritized", "graphs"]


def loaded(batch, device):
    """As a loader's thread sends it. On a GPU, only this thread's transfers are counted."""
    transfer = Transfer(torch.device(device))
    next(transfer.batches(lambda allocate: None, 0), None)
    sent = transfer._send(lambda allocate: batch)
    if sent.copied:
        sent.copied.synchronize()
    return sent.batch


def assert_arrived(got, expected, device):
    assert {leaf.device.type for leaf in leaves(got).values() if torch.is_tensor(leaf)} == {device}
    assert_same(map_nested(got, lambda tensor: tensor.cpu()), expected)


@pytest.mark.parametrize("name", VIEWS)
def test_small_tensors_take_one_transfer(varied, name, device):
    batch = varied[name].sample(5)
    for send in (loaded, Batch.to):
        with counted(device) as counts:
            sent = send(batch, device)
        assert counts["uploads"] == 1
        assert_arrived(sent, batch, device)


def test_a_large_tensor_goes_alone(new, device):
    (buffer := new(output="torch")).extend(obs=torch.rand(8, 10_000), reward=torch.rand(8))
    expected = buffer[:]
    (batch,) = buffer.loader(8, seed=0, device=device)
    assert_arrived(batch, expected[batch.ids.cpu()], device)
    with counted(device) as counts:
        loaded(expected, device)
    assert counts["uploads"] == 2


def test_moving_keeps_gradients_and_strides(buffer, device):
    weight = torch.ones(4, requires_grad=True)
    sent = (buffer[:4] | {"scaled": weight * 2, "turned": torch.rand(3, 4).T}).to(device)
    assert sent["scaled"].requires_grad and sent["turned"].stride() == (1, 4)


def test_no_garbage_keeps_a_batch_on_the_device(buffer, device):
    gc.disable()
    try:
        for send in (loaded, Batch.to):
            kept = weakref.ref(fetched(sent := send(buffer[:4], device)) and sent["obs"])
            del sent
            assert kept() is None
    finally:
        gc.enable()


def test_ddp_leaves_a_batch_that_is_there_alone(varied, device):
    batch = varied["prioritized"].sample(5).to(device)
    with counted(device) as counts:
        (moved,) = _recursive_to(batch, batch.ids.device, False)
    assert counts["uploads"] == counts["waits"] == 0
    assert moved.weights is batch.weights and moved["reward"] is batch["reward"]


def test_ddp_uploads_each_field_of_a_host_batch_once_and_its_attributes_together(buffer, device):
    batch, there = buffer.transitions().prioritized().sample(5), torch.empty(0).to(device).device
    with counted(device) as counts:
        (moved,) = _recursive_to(batch, there, False)
    assert counts["uploads"] == len(batch) + 1
    assert counts["waits"] == (counts["uploads"] if device == "cuda" else 0)  # They are blocking.
    assert_arrived(moved, batch, device)


def test_recognising_a_cast_batch_waits_once(buffer, device):
    batch = buffer.transitions()[:4].to(device)
    with counted(device) as counts:
        cast = Batch({key: value.double() for key, value in batch.items()})
    assert (counts["uploads"], counts["waits"]) == (0, 1)
    assert cast.ids is batch.ids
    with pytest.raises(DiskReplayError, match="lost"):
        _ = Batch({key: value.flip(0).double() for key, value in batch.items()}).ids


def noisy(batch):
    return batch | {"obs": batch["obs"] + torch.rand(3), "extra": np.arange(len(batch.ids))}


@pytest.mark.parametrize("workers", [0, 1])
def test_maps_in_workers_run_on_the_host_and_others_on_the_device(buffer, device, workers):
    view = buffer.map(noisy, workers=True).map(lambda b: b | {"on": b["obs"].device.type})
    got = list(view.loader(8, steps=3, seed=1, device=device, num_workers=workers))
    for batch, expected in zip(got, view.loader(8, steps=3, seed=1), strict=True):
        assert (batch.pop("on"), expected.pop("on")) == (device, "cpu")
        assert_arrived(batch, expected.to("cpu"), device)


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_unlike_stores_are_mixed_on_the_device(new, device, output):
    one, two = new(output=output), new(output=output)
    depth = np.arange(65_000, 65_009, dtype=np.uint16)  # Torch cannot assign it by index.
    one.extend(obs=torch.rand(9, 2), depth=depth)
    two.extend(state=torch.rand(9, 4), depth=depth)
    alike = two.map(lambda b: {"obs": b["state"][:, :2] + 1, "depth": b["depth"]})
    view = mix([one.steps(), alike], [1, 1])
    assert view[0]["obs"].shape == (2,)  # So the first view is seen on the host, and no other.
    got = list(view.loader(6, steps=3, seed=1, device=device))
    for batch, expected in zip(got, view.loader(6, steps=3, seed=1), strict=True):
        assert_arrived(batch, expected.to("cpu"), device)


@pytest.mark.parametrize("key", [slice(1, 4), [4, 0, 0], torch.arange(5) % 2 == 0])
@pytest.mark.parametrize("name", ["packed", "graphs"])
def test_a_batch_is_sliced_on_the_device(varied, device, name, key):
    view = varied["graphs"] if name == "graphs" else varied["prioritized"].packed()
    (batch,) = view.loader(5, steps=1, seed=1, device=device)
    (expected,) = view.loader(5, steps=1, seed=1)
    assert_arrived(batch[key.to(device) if torch.is_tensor(key) else key], expected[key], device)
