"""Recognises a batch that another library has rebuilt as `type(batch)(items)`.

DDP and Lightning do that to move or cast its tensors. The constructor is given only the fields,
so each thread notes the last batch whose `items` it took.
"""

import sys
import threading
import weakref
from functools import partial
from typing import Any

from diskreplay.batch.transfers import Change, all_at_once, upload
from diskreplay.fields.numbers import is_tensor
from diskreplay.fields.tree import flatten, map_leaves, parts_of


class _Noted(threading.local):
    batch: "weakref.ref[Any] | None" = None


_noted = _Noted()
_DDP = {("torch.distributed.utils", name) for name in ("to_map", "<listcomp>")}


def _is_compiling() -> bool:
    """`torch.compile` cannot trace the note."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling()


def note(batch: dict[str, Any]) -> None:
    if not _is_compiling():
        _noted.batch = weakref.ref(batch)


def attributes_for(fields: dict[str, Any]) -> dict[str, Any]:
    """The noted batch's attributes, if these are its fields, at most moved or cast."""
    original = None if _is_compiling() else _noted.batch and _noted.batch()
    if not original or not _same(original, fields, only_moved=_is_ddp()):
        return {}
    device = next((value.device for value in flatten(fields).values() if is_tensor(value)), None)
    if device is None or device.type == "cpu":
        return dict(_each(vars(original), lambda tensor: tensor.to(device)))
    send = partial(upload, send=lambda tensor: tensor.to(device))
    return dict(all_at_once(_each, vars(original), send))


def _each(attributes: Any, change: Change) -> Any:
    return map_leaves(lambda _, value: change(value) if is_tensor(value) else value, attributes)


def _is_ddp() -> bool:
    """Whether DDP's move of inputs called the constructor. To compare would upload all again."""
    caller = sys._getframe(3)  # noqa: SLF001
    return (caller.f_globals.get("__name__"), caller.f_code.co_name) in _DDP


def _same(old: Any, new: Any, *, only_moved: bool) -> bool:
    """By value: the attributes would not fit items that were reordered."""
    old, new = flatten(old, split=_parts), flatten(new, split=_parts)
    if only_moved or old.keys() != new.keys():
        return bool(old.keys() == new.keys())
    # Combined where they are, so that a device is waited for once.
    answers: dict[Any, Any] = {}
    for name in old:
        same = _same_leaf(old[name], new[name])
        device = getattr(same, "device", None)
        answers[device] = same & answers.get(device, True)
    return all(answers.values())


def _parts(name: str, value: Any) -> Any:
    return dict(enumerate(value)) if isinstance(value, list) else parts_of(name, value)


def _same_leaf(old: Any, new: Any) -> Any:
    if old is new or not (is_tensor(old) and is_tensor(new) and old.shape == new.shape):
        return old is new
    if (old.device, old.dtype) == (new.device, new.dtype):
        # Neither moved nor cast, so equal values elsewhere may be those of other items.
        return bool(old.data_ptr() == new.data_ptr() and old.stride() == new.stride())
    old = old.to(new.device, new.dtype, non_blocking=old.is_cpu and new.is_cuda)
    return new.is_meta or ((old == new) | (old != old)).all()
