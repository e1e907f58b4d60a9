"""One view over several stores."""

from collections.abc import Iterable

import numpy as np

from diskreplay.views.prioritized import PrioritizedView
from diskreplay.views.view import View

MAX_VIEWS = 1 << 14


def mix(views: Iterable[View], weights: Iterable[float] | None = None) -> View:
    """One view over several stores, each of which may have a live writer.

    An id has its view's index in its high bits, and `batch.source` gives that index. The
    sampling generator and the output type are those of the first view.

    Args:
        views: Views whose items have the same form. A buffer stands for its `steps()`.
        weights: Each view's share of the draws, among the views that have items. `None`: by size.

    Raises:
        SchemaError: The views disagree on a field, which it names.
    """
    views = [views] if isinstance(views, View) else list(views)
    if not all(isinstance(view, View) and not view._mixed for view in views):
        raise TypeError("mix takes a list of buffers or views, none of them itself a mix")
    if not 0 < len(views) <= MAX_VIEWS:
        raise ValueError(f"mix takes from 1 to {MAX_VIEWS} views, got {len(views)}")
    shares = None if weights is None else np.array(list(weights), np.float64)
    if shares is not None and not (
        shares.shape == (len(views),) and (shares >= 0).all() and 0 < shares.sum() < np.inf
    ):
        raise ValueError(f"weights needs {len(views)} numbers, none negative and not all 0")
    alphas = {view._alpha if isinstance(view, PrioritizedView) else None for view in views}
    if len(alphas) > 1:
        raise ValueError("the views are not prioritized alike; use mix(views).prioritized(alpha)")
    mixed, alpha = View([view._parts[0] for view in views], shares, mixed=True), alphas.pop()
    return mixed if alpha is None else mixed.prioritized(alpha)
