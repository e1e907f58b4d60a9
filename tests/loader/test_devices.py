"""The way to a device. Without a GPU it is run to the meta device, and from CPU to CPU."""

import gc
import io
import threading
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch

from diskreplay import NotEnoughDataError
from diskreplay.loader.devices import Transfer
from tests.helpers import run_python
from tests.loader.rows import assert_same, checked_ids, leaves

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
VIEWS = ["transitions", "sequences", "episodes", "mix", "prioritized", "graphs"]


def through_cpu(loader):
    """A loader skips the thread and the copy for the CPU; this one does not."""
    loader._transfer = Transfer(torch.device("cpu"))
    return loader


def threads():
    return [thread for thread in threading.enumerate() if "-loader" in thread.name]


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("name", "workers"), [*((name, 0) for name in VIEWS), ("transitions", 1), ("graphs", 1)]
)
def test_batches_arrive_whole_and_stay_so(varied, name, workers, device):
    loader = varied[name].loader(5, steps=8, seed=2, device=device, num_workers=workers)
    batches = list(through_cpu(loader) if device == "cpu" else loader)
    for got, expected in zip(batches, varied[name].loader(5, steps=8, seed=2), strict=True):
        assert_same(got, expected, device)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_batch_can_be_saved(varied, name, device):
    loader = varied[name].loader(5, steps=3, device=device)
    for batch in through_cpu(loader) if device == "cpu" else loader:
        torch.save(batch, file := io.BytesIO())
        file.seek(0)
        assert_same(torch.load(file, weights_only=False), batch.to("cpu"), device or "cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_an_early_map_may_give_tensors_that_are_more_than_their_bytes(new, device):
    def unusual(batch):
        return {"sparse": batch["x"].real.to_sparse(), "conjugate": batch["x"].conj()}

    (buffer := new()).extend(x=np.array([1 + 2j, 3j]))
    loader = buffer.map(unusual, workers=True).loader(2, shuffle=False, device=device)
    (batch,) = through_cpu(loader) if device == "cpu" else loader
    assert batch["sparse"].to_dense().tolist() == [1, 0]
    assert batch["conjugate"].resolve_conj().tolist() == [1 - 2j, -3j]
    assert {value.device.type for value in batch.values()} == {device}


def test_workers_start_under_another_default_device(buffer):
    with torch.device("meta"):
        (batch,) = buffer.loader(100, shuffle=False, num_workers=1)
    assert checked_ids([batch]) == [list(range(100))]


def test_a_tensor_that_is_kept_keeps_only_itself(buffer):
    for batch in through_cpu(buffer.transitions().prioritized().loader(8, steps=3)):
        tensors = [leaf for leaf in leaves(batch).values() if torch.is_tensor(leaf)]
        assert len(tensors) == 8
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.4 and 2.10 cannot trace a Batch")
def test_compiled_code_may_change_a_batch_in_place(buffer):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(batch):
        batch["reward"].mul_(2)
        batch["pixel"].add_(1)
        scaled = batch | {name: value * 1 for name, value in batch.items()}
        return scaled["reward"] + scaled.discount if scaled.weights is None else None

    for batch in through_cpu(buffer.transitions(gamma=0.5).loader(8, steps=3)):
        assert step(batch).equal(2 + batch.discount)
        assert batch["pixel"].tolist() == (batch.ids + 1).tolist()


def test_changing_one_field_does_not_upset_autograd_about_another(buffer):
    (batch,) = through_cpu(buffer.loader(8, steps=1))
    weight = torch.ones(3, requires_grad=True)
    loss = (batch["obs"] * weight).sum()
    batch["reward"].clamp_(0, 0.5)
    loss.backward()
    assert torch.equal(weight.grad, batch["obs"].sum(0))


def test_batches_read_ahead_are_not_lost_on_resuming(buffer):
    loader, resumed = through_cpu(buffer.loader(8, seed=0)), buffer.loader(8)
    early = checked_ids(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert early + checked_ids(resumed) == checked_ids(buffer.loader(8, seed=0))


def test_priorities_are_at_most_one_batch_behind(buffer):
    view = buffer.prioritized()
    batches = iter(through_cpu(view.loader(8, steps=20)))
    for id in range(10):
        view.update(range(100), [float(other == id) for other in range(100)])
        next(batches)
        assert next(batches).ids.tolist() == [id] * 8


def test_no_thread_outlives_a_pass(buffer):
    loader = buffer.loader(8, device="meta")
    assert len(list(loader)) == 13
    assert not threads()
    for _ in loader:
        assert len(threads()) == 1
        break
    assert not threads()
    cycle = [iter(loader)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert not threads()


def test_an_error_reaches_the_caller_and_ends_the_thread(buffer):
    delivered = 0
    with pytest.raises(NotEnoughDataError):
        for _ in buffer.loader(8, steps=100, device="meta"):
            delivered += 1
            buffer.clear()
    assert 1 <= delivered <= 3
    assert not threads()


def test_a_pass_left_open_does_not_keep_the_process_alive(buffer):
    code = (
        f"import diskreplay; store = diskreplay.ReplayBuffer({str(buffer.path)!r}, mode='r'); "
        "batches = iter(store.loader(8, steps=10**9, device='meta')); print(len(next(batches)))"
    )
    assert run_python("-c", code) == "4\n"


def test_a_missing_device_fails_at_once(buffer):
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        buffer.loader(8, device="cuda:99")


@pytest.mark.skipif(torch.cuda.is_available(), reason="tells by the failure to start CUDA")
def test_cuda_is_not_started_before_the_first_pass(buffer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    loader = buffer.loader(8, device="cuda")
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        next(iter(loader))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_cuda_means_the_device_that_is_current_at_the_first_pass(buffer):
    loader = buffer.loader(8, device="cuda")
    with torch.cuda.device(1):
        assert next(iter(loader)).ids.device.index == 1


@needs_gpu
def test_an_early_map_may_reuse_pinned_memory_and_work_on_the_callers_stream(buffer):
    scratch, stream = torch.empty(1 << 20).pin_memory(), torch.cuda.Stream()

    def early(batch):
        on_callers = torch.cuda.current_stream() == stream
        return {"id": scratch.fill_(batch.ids[0]), "on_callers": on_callers}

    with torch.cuda.stream(stream):
        got = list(buffer.map(early, workers=True).loader(10, shuffle=False, device="cuda"))
    assert [batch["id"].unique().item() for batch in got] == list(range(0, 100, 10))
    assert all(batch["on_callers"] for batch in got)


@needs_gpu
@pytest.mark.parametrize("late", ["compute", "copy"])
def test_memory_is_not_reused_while_either_stream_is_behind(buffer, late):
    loader, kept = buffer.loader(64, steps=50, seed=0, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            slow = loader._transfer._stream if late == "copy" else torch.cuda.current_stream()
            with torch.cuda.stream(slow):
                torch.cuda._sleep(10_000_000)
            kept.append(batch["obs"].clone())
    torch.cuda.synchronize()
    for got, expected in zip(kept, buffer.loader(64, steps=50, seed=0), strict=True):
        assert torch.equal(got.cpu(), expected["obs"])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_what_an_early_map_gives_keeps_its_type(buffer, device):
    tensordict = pytest.importorskip("tensordict")

    def early(batch):
        series = torch.nn.utils.rnn.pack_sequence(list(batch["obs"]))
        return tensordict.TensorDict(dict(batch), [len(batch.ids)]), series

    ((fields, series),) = buffer.map(early, workers=True).loader(4, steps=1, device=device)
    assert fields.batch_size == (4,) and fields["obs"].device.type == device
    assert (series.data.device.type, series.batch_sizes.device.type) == (device, "cpu")


def test_a_field_named_to_is_not_taken_for_a_method(new):
    (buffer := new()).extend(x=[1, 2])
    move = namedtuple("Move", ["start", "to"])
    view = buffer.map(lambda batch: move(batch["x"], batch["x"] + 1), workers=True)
    (batch,) = view.loader(2, device="meta")
    assert batch.start.is_meta and batch.to.is_meta
