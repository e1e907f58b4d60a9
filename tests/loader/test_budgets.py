"""`budget=`: a batch takes items until one more would pass it."""

from itertools import islice, pairwise

import numpy as np
import pytest

from diskreplay import Field, SchemaError, mix
from diskreplay.loader import order
from tests.loader.rows import flat

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SIZES = np.random.default_rng(0).choice([0, 1, 2, 3, 9, 25], 120)
BUDGET = {"tokens": 20}


def filled(buffer, sizes=SIZES):
    buffer.extend(tokens=[np.ones(size) for size in sizes], other=[np.ones(3)] * len(sizes))
    return buffer


@pytest.fixture
def make(new):
    fields = {name: Field("float32", (None,)) for name in ("tokens", "other")}
    return lambda sizes=SIZES, **options: filled(new(fields=fields, **options), sizes)


def ids_of(batches):
    return [batch.ids.tolist() for batch in batches]


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"steps": 60}, {"steps": 30, "follow": True}], ids=str
)
def test_batches_are_as_full_as_they_may_be_with_workers_and_resuming(make, monkeypatch, options):
    monkeypatch.setattr(order, "_PIECE", 16)
    view = mix([make(), make(SIZES[::-1])])

    def loader(**more):
        return view.loader(5, budget=BUDGET, seed=0, **options, **more)

    batches = list(loader())
    sizes = [batch.lengths["tokens"].tolist() for batch in batches]
    assert all(len(own) == 1 or (sum(own) <= 20 and len(own) <= 5) for own in sizes)
    assert all(len(own) == 5 or sum(own) + later[0] > 20 for own, later in pairwise(sizes))
    assert [25] in sizes and 5 in map(len, sizes)
    if "steps" not in options:
        assert sorted(flat(ids_of(batches))) == view[:].ids.tolist()
        assert ids_of(loader(drop_last=True)) in (ids_of(batches), ids_of(batches[:-1]))
    stopped, resumed = loader(num_workers=1), loader()
    early = ids_of(islice(stopped, 7))
    resumed.load_state_dict(stopped.state_dict())
    assert early + ids_of(resumed) == ids_of(batches)


def test_every_key_limits_a_batch(make):
    batches = make([1] * 10).loader(10**9, budget=BUDGET | {"other": 12})
    assert [len(ids) for ids in ids_of(batches)] == [4, 4, 2]


def test_graphs_are_limited_by_their_nodes(varied):
    nodes = [b["obs"].num_nodes for b in varied["graphs"].loader(9, budget={"obs": 10})]
    assert sum(nodes) == 90 and max(nodes) <= 10 and min(nodes[:-1]) > 6


def test_sampling_does_not_favour_small_items(make):
    drawn = flat(ids_of(make([1, 25]).loader(64, budget=BUDGET, steps=1000, seed=0)))
    assert np.mean(drawn) == pytest.approx(0.5, abs=0.04)


def test_an_item_that_was_left_for_the_next_batch_may_be_evicted(make):
    buffer = make([25], capacity=1)
    for id, batch in enumerate(buffer.loader(4, budget=BUDGET, steps=3)):
        assert batch.ids.tolist() == [id]
        filled(buffer, [25])


def test_priorities_give_their_weights(make):
    view = make([7, 9]).prioritized(alpha=1)
    view.update([0, 1], [1, 4])
    loader = view.loader(8, budget=BUDGET, steps=40, seed=0)
    loader.beta = 1
    mixed = [batch for batch in loader if len({*batch.ids.tolist()}) == 2]
    assert mixed and all(b.weights.tolist() == [[1, 0.25][i] for i in b.ids] for b in mixed)


def test_a_pass_resumes_after_eviction_and_with_other_stores(make):
    a, b = make(capacity=120), make()
    loader = mix([b, a]).loader(5, budget=BUDGET, seed=0)
    batches = iter(loader)
    next(batches)
    resumed = mix([a, make()]).loader(5, budget=BUDGET)
    resumed.load_state_dict(loader.state_dict())
    filled(a, SIZES[:30])
    assert flat(ids_of(resumed)) == [id - 2**48 for id in flat(ids_of(batches)) if id >= 2**48]


def test_a_bad_budget_is_refused(make):
    buffer = make()
    for budget, error in [(20, TypeError), ({}, TypeError), ({"tokens": 0}, ValueError)]:
        with pytest.raises(error, match="budget"):
            buffer.loader(4, budget=budget)
    with pytest.raises(SchemaError, match="token"):
        buffer.loader(4, budget={"token": 4})
    loader = buffer.loader(4, budget=BUDGET)
    with pytest.raises(TypeError, match="steps="):
        len(loader)
    next(iter(loader))
    with pytest.raises(ValueError, match="budget="):
        buffer.loader(4).load_state_dict(loader.state_dict())
