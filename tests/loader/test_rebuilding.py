"""A batch's attributes, when other libraries take it apart."""

import copy
import pickle

import pytest
import torch
from torch.distributed.utils import _apply_to_tensors, _recursive_to
from torch.utils import _pytree as pytree

from diskreplay import Batch, DiskReplayError, SchemaError
from tests.helpers import run_python
from tests.loader.rows import assert_same

VIEWS = ["transitions", "sequences", "episodes", "mix", "prioritized", "graphs"]


@pytest.mark.parametrize("name", VIEWS)
def test_they_arrive_through_ddps_move_of_inputs_and_through_copies(varied, name):
    batch = varied[name].sample(4)
    (moved,) = _recursive_to(batch, torch.device("cpu"), False)
    for got in (moved, Batch(batch.items()), copy.copy(batch), pickle.loads(pickle.dumps(batch))):
        assert got is not batch
        assert_same(got, batch)


def test_they_follow_the_fields_to_a_device(varied):
    batch = varied["sequences"].sample(4)
    assert_same(_recursive_to(batch, torch.device("meta"), False)[0], batch, "meta")


@pytest.mark.parametrize(
    "change", [lambda v: v.flip(0), lambda v: v.flip(0).double(), lambda v: v[:2]]
)
@pytest.mark.parametrize("name", ["ids", "mask", "weights", "discount"])
def test_reading_one_raises_if_the_items_were_changed(buffer, change, name):
    batch = buffer.transitions()[:4]
    rebuilt = type(batch)({key: change(value) for key, value in batch.items()})
    for lost in (rebuilt, rebuilt.to("cpu"), rebuilt | {"x": 1}):
        with pytest.raises(DiskReplayError, match=rf"as_dict.*'_{name}'"):
            getattr(lost, name, None)


def test_a_new_batch_of_the_same_rows_takes_nothing_from_an_earlier_one(buffer):
    batch = buffer.prioritized().sample(4)
    batch.items()
    assert buffer.read(batch.ids).weights is None


def test_other_items_with_equal_fields_never_lend_theirs(buffer):
    view = buffer.transitions(keys=["reward"])
    earlier, batch = view[0:3], view[7:10]
    assert earlier["reward"].equal(batch["reward"])
    earlier.items()
    assert_same(Batch(batch), batch)
    with pytest.raises(DiskReplayError, match="lost"):
        _ = Batch(reward=batch["reward"]).discount


def test_a_map_may_build_a_batch_of_its_own(buffer):
    view = buffer.map(lambda batch: Batch(x=batch["reward"] + 1))
    assert view[3] == {"x": 2}
    assert next(iter(torch.utils.data.DataLoader(view, 2)))["x"].tolist() == [2, 2]


def test_as_dict_has_the_attributes_that_apply(buffer, varied):
    batch = buffer.transitions().prioritized().sample(4)
    plain = batch.as_dict()
    assert type(plain) is dict and plain.keys() - batch.keys() == {"_ids", "_discount", "_weights"}
    assert plain["_weights"] is batch.weights and plain["obs"] is batch["obs"]
    assert _apply_to_tensors(torch.clone, plain)["_ids"].equal(batch.ids)  # As FSDP casts.
    assert {"_source", "_lengths"} < varied["mix"].sample(2).as_dict().keys()
    assert buffer.windows({"obs": [-1]})[:2].as_dict()["_masks"]["obs"].tolist() == [[0], [1]]
    with pytest.raises(SchemaError, match="'_ids'"):
        (batch | {"_ids": 1}).as_dict()


def test_a_view_may_be_mapped_to_dicts(buffer, varied):
    view = buffer.sequences(3).map(Batch.as_dict)
    for batch in view.loader(40):
        assert batch["_mask"].all() and batch["obs"][:, 0, 0].equal(batch["_ids"].float())
    assert view[1]["_ids"] == 1
    graphs = varied["graphs"].query.store.folder
    with type(buffer)(graphs, mode="r") as reader:
        assert reader.sequences(3).map(Batch.as_dict)[0]["obs"].num_graphs == 3


@pytest.mark.parametrize("name", VIEWS)
def test_a_batch_is_a_pytree_of_torch(varied, name):
    batch = varied[name].sample(4)
    assert_same(pytree.tree_unflatten(*pytree.tree_flatten(batch)), batch)
    assert pytree.tree_map_only(torch.Tensor, lambda t: t[:1], batch).ids.equal(batch.ids[:1])
    paths = {pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(batch)}
    assert paths[".ids"] is batch.ids


def test_libraries_that_are_imported_later_know_it_too(buffer):
    code = f"""
import os, sys, diskreplay
os.environ["JAX_PLATFORMS"] = "cpu"
buffer = diskreplay.ReplayBuffer({str(buffer.path)!r}, mode="r", output="numpy")
batch = buffer.transitions(gamma=0.5)[8:10]
assert not {{"jax", "torch"}} & set(sys.modules)
import jax
out = jax.jit(lambda b: b | {{"target": b["reward"] + b.discount}})(batch)
assert type(out) is diskreplay.Batch and out.weights is None and "torch" not in sys.modules
assert jax.vmap(lambda b: b.discount)(batch).tolist() == [0.5, 0]
assert jax.tree_util.keystr(jax.tree.leaves_with_path(batch)[0][0]) == "['obs']"
from torch.utils._pytree import tree_map
print(out["target"].tolist(), out.ids.tolist(), tree_map(lambda x: x[1:], batch).ids)
"""
    assert run_python("-c", code) == "[1.5, 1.0] [8, 9] [9]\n"
