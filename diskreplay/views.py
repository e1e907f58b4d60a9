"""The names in version 1.0's pickles of buffers, views and batches, so that those still load."""

import sys
from typing import Any

from diskreplay.reading import offsets
from diskreplay.reading.batch import Batch as Batch
from diskreplay.sampling.query import Part, Query
from diskreplay.sampling.samplers import BY_SIZE
from diskreplay.store import reopen
from diskreplay.view import View as CurrentView

for _module in ("batch", "prioritized", "source", "spec", "view"):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]


class Spec:
    """The arguments of the call that made a view."""


def _offsets(spec: Any) -> offsets.Offsets:
    stack = spec.stack if isinstance(spec.stack, int) else dict(spec.stack)
    pad: offsets.Pad = "repeat" if spec.repeat else "zeros"
    if spec.kind == "steps":
        return offsets.steps(stack, pad, spec.keys)
    if spec.kind == "transitions":
        return offsets.transitions(spec.length, spec.gamma, stack, pad, spec.keys)
    if spec.kind == "sequences":
        return offsets.sequences(spec.length, spec.burn_in, spec.partial, False, spec.keys)
    return offsets.episodes(spec.complete, spec.bootstrap, spec.keys)


def _view(parts: Any, shares: Any, mixed: bool, alpha: float | None = None) -> CurrentView:
    parts = [Part(store, _offsets(spec)) for store, spec in parts]
    return CurrentView(Query(parts, BY_SIZE if shares is None else shares, mixed, alpha))


View = PrioritizedView = _view
_reopen = reopen
