"""Rows whose contents follow from their ids, so that any batch can be checked."""

import numpy as np
import torch

EPISODE = 10


def rows(start, stop):
    ids = np.arange(start, stop)
    return {
        "obs": np.repeat(ids[:, None], 3, axis=1).astype(np.float32),
        "pixel": (ids % 251).astype(np.uint8),
        "reward": np.ones(len(ids), np.float32),
        "terminated": ids % EPISODE == EPISODE - 1,
    }


def checked_ids(batches):
    """The ids of each batch of steps, once its rows are seen to be those of its ids."""
    found = []
    for batch in batches:
        ids = np.asarray(batch.ids)
        assert (np.asarray(batch["obs"]) == ids[:, None]).all()
        assert (np.asarray(batch["pixel"]) == ids % 251).all()
        found.append(ids.tolist())
    return found


def flat(batches):
    return [id for batch in batches for id in batch]


def leaves(value, name=""):
    """Everything in a batch, attributes and the parts of graphs included, by path."""
    if hasattr(value, "stores"):
        parts = value.to_dict()
    elif isinstance(value, dict):
        parts = {**value, **{f".{k}": v for k, v in getattr(value, "__dict__", {}).items()}}
    elif isinstance(value, tuple):
        parts = dict(enumerate(value))
    else:
        return {name: value}
    return {k: v for key, part in parts.items() for k, v in leaves(part, f"{name}/{key}").items()}


def assert_same(got, expected, device="cpu"):
    """On the meta device there are no values to compare."""
    assert type(got) is type(expected)
    got, expected = leaves(got), leaves(expected)
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        if torch.is_tensor(value):
            form = (got[name].device.type, got[name].dtype, got[name].shape)
            assert form == (device, value.dtype, value.shape), name
            assert device == "meta" or torch.equal(got[name].cpu(), value), name
        else:
            assert got[name] == value, name
