"""Counts waits and uploads: on a GPU, or on a stand-in that keeps its values on the CPU."""

import warnings
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
counts = Counter()


class Remote(torch.Tensor):
    """Says that it is on the meta device, but has values. Reading them counts as a wait."""

    is_meta = False

    def __new__(cls, held):
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="meta"
        )
        self.held = held
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()


def _check_devices(function, args):
    """As CUDA does. Only a number, an index or one side of a copy may be on the host."""
    if function in (aten.index.Tensor, aten.index_put_.default):
        args = args[0], args[2:]
    on_host = any(type(leaf) is torch.Tensor and leaf.ndim for leaf in tree_leaves(args))
    if on_host and function is not aten.copy_.default:
        raise RuntimeError(f"{function} expected all tensors to be on the same device")


def _run(function, args, kwargs):
    was_there = any(isinstance(leaf, Remote) for leaf in tree_leaves((args, kwargs)))
    target = kwargs.get("device")
    is_there = was_there if target is None else target.type == "meta"
    if not (was_there or is_there):
        return function(*args, **kwargs)
    if was_there:
        _check_devices(function, args)
    held, options = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))
    result = function(*held, **options | ({"device": torch.device("cpu")} if target else {}))
    if function is aten._to_copy.default and not was_there:
        counts["uploads"] += result.numel() > 0
    if not is_there or isinstance(result, bool | int | float):
        counts["waits"] += args[0].numel() > 0  # Torch skips a copy of nothing.
        return result
    return args[0] if result is held[0] else tree_map_only(torch.Tensor, Remote, result)


class StandIn(TorchDispatchMode):
    """In this mode, what goes to the meta device becomes `Remote`."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class _Uploads(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is aten._to_copy.default and args[0].is_cpu and result.is_cuda:
            counts["uploads"] += result.numel() > 0
        return result


@contextmanager
def counted(device):
    """This thread's counts, once the block ends. On a GPU, a blocking upload is a wait too."""
    counts.clear()
    found = Counter()
    if device != "cuda":
        yield found
    else:
        with warnings.catch_warnings(record=True) as caught, _Uploads():
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts["waits"] = sum("called a synchronizing" in str(own.message) for own in caught)
    found.update(counts)
