"""Random trees of mixes and maps over unlike stores: each item must be as its own view gives it."""

from functools import partial
from random import Random

import numpy as np
import pytest

from diskreplay import Field, ReplayBuffer, mix

HIGH = 1 << 48
KINDS = [
    lambda store, keys, random: store.steps(keys=keys),
    lambda store, keys, random: store.transitions(random.randint(1, 3), random.random(), keys=keys),
    lambda store, keys, random: store.sequences(3, 1, partial=True, keys=keys),
    lambda store, keys, random: store.episodes(keys=keys),
    lambda store, keys, random: store.windows({"reward": [0, random.randint(1, 2)]}, keys=keys),
]


@pytest.fixture(scope="module")
def stores():
    """Each with the name of the field in which it differs from some of the others."""
    found = []
    for number, name in enumerate("xyx"):
        store = ReplayBuffer(capacity=11, seed=0, fields={"tokens": Field("int64", (None,))})
        for n in range(100 * number + 1, 100 * number + 14):
            row = {name: n, "tokens": [n] * (1 + n % (3 + number)), "text": str(n)}
            store.add(row, reward=float(n), terminated=n % (3 + number) == 0)
        ids = store.episode_table()["id"]
        store.label(ids, task=[f"{number} {id}" for id in ids])
        found.append((store, name))
    yield found
    for store, _ in found:
        store.close()


def renamed(name, amount, batch):
    return batch | {"n": batch.pop(name) + amount}


def item_of(batch, at):
    """Without its padding."""
    real = slice(None) if batch.mask is None else batch.mask[at].numpy()
    item = {name: np.ravel(batch[name][at])[real].tolist() for name in ("n", "text", "reward")}
    edges = batch.offsets and batch.offsets["tokens"]
    tokens = batch["tokens"][at if edges is None else slice(edges[at], edges[at + 1])]
    discount = None if batch.discount is None else batch.discount[at].item()
    return item | {"tokens": tokens[tokens > 0].tolist(), "rest": (batch["task"][at], discount)}


@pytest.mark.parametrize("seed", range(20))
def test_every_way_to_read_a_mix_gives_each_views_own_items(stores, seed):
    random, leaves = Random(seed), []

    def tree(depth):
        start = len(leaves)
        if depth == 3 or (depth and random.random() < 0.6):
            store, name = random.choice(stores)
            view = KINDS[seed % 5](store, [name, "tokens", "text", "reward", "task"], random)
            view, function = view.packed() if seed > 14 else view, partial(renamed, name, start)
            leaves.append(view.map(function))
            return view.map(function, workers=random.random() < 0.3)
        view = mix([tree(depth + 1) for _ in range(random.randint(2, 3))])
        if random.random() < 0.5:
            function = partial(renamed, "n", 1000 * random.randint(1, 9))
            leaves[start:] = [leaf.map(function) for leaf in leaves[start:]]
            view = view.map(function, workers=random.random() < 0.3)
        return view

    def checked(batch):
        assert batch.source.equal(batch.ids // HIGH)
        for at, id in enumerate(batch.ids.tolist()):
            assert item_of(batch, at) == wanted[id]
        return batch.ids.tolist()

    view, wanted = tree(0), {}
    for source, leaf in enumerate(leaves):
        own = leaf[:]
        wanted |= {source * HIGH + id: item_of(own, at) for at, id in enumerate(own.ids.tolist())}
    ids = list(wanted)
    assert checked(view[:]) == ids
    for count in (1, 2, 2, 3, 3):
        assert checked(view.read(chosen := random.choices(ids, k=count))) == chosen
    assert sorted(id for batch in view.loader(9, seed=0) for id in checked(batch)) == ids
    (view := view.prioritized(1)).update(ids, [1 + id % HIGH for id in ids])
    for batch in view.loader(2, steps=3, seed=0):
        priorities = 1 + np.array(checked(batch)) % HIGH
        assert batch.weights.tolist() == pytest.approx((priorities.min() / priorities) ** 0.4)
