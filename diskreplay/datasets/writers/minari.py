"""A Minari dataset's folder: one HDF5 group for each episode, and metadata.json."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Slab, nest, top
from diskreplay.datasets.job import OWN_KEY
from diskreplay.datasets.minari_spaces import Space, bounds, leaves, shape_of
from diskreplay.datasets.writers.export import Export, by_key, with_top
from diskreplay.datasets.writers.flat import write_rows
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLES

_KEYS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
    "infos": "infos",
}
_INHERITED = (
    *("env_spec", "eval_env_spec", "requirements", "algorithm_name", "description"),
    *("author", "author_email", "code_permalink"),
    *("ref_min_score", "ref_max_score", "num_episodes_average_score"),
)


class _Seen:
    """The range of one field of the observation or action so far, from which to infer its space."""

    def __init__(self, name: str, values: Array) -> None:
        self.name, self.dtype, self.shape = name, values.dtype, values.shape[1:]
        self.is_discrete = top(name) == "action" and self.dtype.kind in "iu" and not self.shape
        self.low = self.high = 0
        self.characters: set[str] = set()

    def add(self, values: Array) -> None:
        if self.dtype == TEXT:
            self.high = max(self.high, *map(len, values))
            self.characters.update(*values)
        elif self.is_discrete:
            self.low = min(self.low, int(values.min()))
            self.high = max(self.high, int(values.max()))

    def space(self) -> Space:
        if self.dtype == TEXT:
            charset = "".join(sorted(self.characters))
            return {"type": "Text", "min_length": 0, "max_length": self.high, "charset": charset}
        if self.is_discrete:
            count = self.high - self.low + 1
            return {"type": "Discrete", "dtype": "int64", "start": self.low, "n": count}
        if self.dtype.kind == "c":
            raise DatasetError(f"Minari has no space for the complex numbers in {self.name!r}")
        low, high = (0, 1) if self.dtype.kind == "b" else (-np.inf, np.inf)
        if self.dtype.kind in "iu":
            low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        form = {"dtype": self.dtype.name, "shape": list(self.shape)}
        return {"type": "Box", **form, "low": low, "high": high}


def _dataset_id(folder: Path) -> str:
    """The name that Minari loads a folder by: its path from Minari's root, if it is there."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    folder = folder.resolve()
    return folder.relative_to(root).as_posix() if root in folder.parents else folder.name


def write_minari(export: Export, path: Path) -> None:
    """Write a dataset that `minari.load_dataset` reads."""
    export.require("minari", "obs", "action", "reward")
    if not export.has("next_obs"):
        raise DatasetError(
            "Minari holds each episode's final observation, and the store has no next_obs; "
            f"export as 'd4rl', or pass {option('derive_next_obs', True)} to export what "
            "transitions() gives"
        )
    (path / "data").mkdir(parents=True)
    seen: dict[str, _Seen] = {}
    with h5py.File(path / "data" / "main_data.hdf5", "x") as file:
        for number, (length, labels, slabs) in enumerate(export.episodes(all_labels=False)):
            group = file.create_group(f"episode_{number}")
            if "total_steps" in labels:
                export.note("the label 'total_steps' is left out, since Minari has that name")
            group.attrs.update(_attrs(labels) | {"id": number, "total_steps": length})
            for start, slab in slabs:
                _write_slab(group, slab, start, length)
                _observe(seen, slab)
    fields = {_key(name): name for name in export.fields if top(name) not in ROLES}
    metadata = _describe(export, seen) | {
        "dataset_id": _dataset_id(export.target),
        "total_episodes": len(export.lengths),
        "total_steps": export.rows,
        "dataset_size": round((path / "data" / "main_data.hdf5").stat().st_size / 1e6, 1),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": "0.5.0",
        OWN_KEY: export.description(fields),
    }
    (path / "data" / "metadata.json").write_text(json.dumps(metadata))


def _attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    """Minari reads an episode's `seed` as an integer."""
    if "seed" in attrs:
        digits = str(seed := attrs.pop("seed")).removesuffix(".0")
        is_seed = digits.isdecimal() and int(digits) < 2**64
        attrs |= {"seed": int(digits)} if is_seed else {"raw_seed": seed}
    return attrs


def _key(name: str) -> str:
    if top(name) not in _KEYS or name == "infos":
        return f"infos/{name}"
    return with_top(_KEYS, name)


def _write_slab(group: h5py.Group, slab: Slab, start: int, length: int) -> None:
    """Write steps from `start` on. A state and its `next_` value share one dataset of T + 1."""
    states = [name for name in slab if top(name) in ("obs", "infos") and f"next_{name}" in slab]
    for name in slab:
        if top(name) == "obs" and name not in states:
            raise DatasetError(f"Minari holds final observations, and {name!r} has no next value")
    followers = {f"next_{name}" for name in states}
    for key, name in by_key((name for name in slab if name not in followers), _key).items():
        values = slab[name]
        if name not in states:
            write_rows(group, key, values, start, length)
            continue
        following = slab[f"next_{name}"]
        if not _equal(values[1:], following[:-1]) or (
            start and not _equal(values[:1], _row(group[key], start))
        ):
            raise DatasetError(
                f"within {group.name[1:]}, an {name} differs from the next_{name} before it, "
                "and Minari holds only one of the two; export as 'd4rl' or 'npz'"
            )
        write_rows(group, key, np.concatenate([values[:1], following]), start, length + 1)


def _row(dataset: h5py.Dataset, row: int) -> Array:
    return np.asarray((dataset.asstr() if dataset.dtype == TEXT else dataset)[row : row + 1])


def _equal(one: Array, other: Array) -> bool:
    return np.array_equal(one, other, equal_nan=one.dtype.kind in "fc")


def _observe(seen: dict[str, _Seen], slab: Slab) -> None:
    for name, values in slab.items():
        if top(name) in ("obs", "action"):
            seen.setdefault(name, _Seen(name, values)).add(values)
            seen[name].add(slab.get(f"next_{name}", values)[-1:])


def _describe(export: Export, seen: dict[str, _Seen]) -> dict[str, Any]:
    """The spaces, and what else the store knows of its origin."""
    known = export.origin()
    metadata = {key: known[key] for key in _INHERITED if known.get(key) is not None}
    for role, entry in (("obs", "observation_space"), ("action", "action_space")):
        forms = {name: leaf for name, leaf in seen.items() if top(name) == role}
        space: Any = known.get(entry)
        if not _fits(space, role, forms):
            space = _inferred(nest(forms)[role])
            export.note(f"the store does not hold its {entry}, so that was inferred from the rows")
        for box, bound in bounds(space):
            box[bound] = np.broadcast_to(box[bound], box["shape"]).tolist()
        metadata[entry] = json.dumps(space)
    return metadata


def _inferred(seen: Any) -> Space:
    """The space of a `_Seen`, or of dicts and tuples of them."""
    if isinstance(seen, _Seen):
        return seen.space()
    if isinstance(seen, tuple):
        return {"type": "Tuple", "subspaces": [_inferred(item) for item in seen]}
    return {"type": "Dict", "subspaces": {key: _inferred(item) for key, item in seen.items()}}


def _fits(space: Any, role: str, forms: Mapping[str, _Seen]) -> bool:
    """Whether `attrs`, which may hold anything, has a space that describes these fields."""
    try:
        shapes = {name: shape_of(leaf) for name, leaf in leaves(space, role)}
    except (KeyError, TypeError, AttributeError, ValueError):
        return False
    return shapes == {name: form.shape for name, form in forms.items()}
