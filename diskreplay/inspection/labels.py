"""Tells the episodes that lack a label from those that have it."""

import numpy as np

from diskreplay.common.types import Array
from diskreplay.sampling.episodes import EpisodeIndex, episode_keys
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import DROPPED


def lacking(row_range: RowRange, index: EpisodeIndex) -> dict[str, Array]:
    """For each label, which episodes of the table have no value.

    The table gives them NaN, `""` or `False`, and the last would pass for a verdict.
    """
    labels = row_range.table.log.newest().labels if row_range.table.log else {}
    keys = episode_keys(row_range, index.episodes()[1]) if labels else np.zeros(0, np.int64)
    return {
        name: is_blank(label.of(keys)) | ~np.isin(keys, label.columns()[0])
        for name, label in labels.items()
        if name != DROPPED
    }


def is_blank(values: Array) -> Array:
    """NaN and the empty text, by which a label is taken off again."""
    return np.asarray(values == "" if values.dtype.kind == "U" else np.isnan(values))
