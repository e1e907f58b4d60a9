"""A Minari dataset's folder: one HDF5 group for each episode, and metadata.json."""

import json
import os
from collections import defaultdict
from contextlib import suppress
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
_SPACED = ("obs", "next_obs", "action")
_INHERITED = (
    *("env_spec", "eval_env_spec", "requirements", "algorithm_name", "description"),
    *("author", "author_email", "code_permalink"),
    *("ref_min_score", "ref_max_score", "num_episodes_average_score"),
)


def _dataset_id(folder: Path) -> str:
    """The name that Minari loads a folder by: its path from Minari's root, if it is there."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    folder = folder.resolve()
    return folder.relative_to(root).as_posix() if root in folder.parents else folder.name


def write_minari(export: Export, path: Path) -> None:
    """Write a dataset that `minari.load_dataset` reads."""
    export.require("obs", "action", "reward")
    if not export.has("next_obs"):
        raise DatasetError(
            "Minari holds each episode's final observation, and the store has no next_obs; "
            f"export as 'd4rl', or pass {option('derive_next_obs', True)} to export what "
            "transitions() gives"
        )
    (path / "data").mkdir(parents=True)
    seen: dict[str, set[Any]] = defaultdict(set)
    with h5py.File(path / "data" / "main_data.hdf5", "x") as file:
        for number, (length, labels, slabs) in enumerate(export.episodes(all_labels=False)):
            group = file.create_group(f"episode_{number}")
            labels = {export.apart(name, ["total_steps"]): v for name, v in labels.items()}
            group.attrs.update(_attrs(labels) | {"id": number, "total_steps": length})
            for start, slab in slabs:
                _write_slab(group, slab, start, length)
                for name, values in slab.items():
                    if values.dtype == TEXT and top(name) in _SPACED:
                        seen[name.removeprefix("next_")].update(*values, map(len, values))
                    elif top(name) == "action" and values.dtype.kind in "iu" and values.ndim == 1:
                        seen[name] |= {int(values.min()), int(values.max())}
    fields = {_key(name): name for name in export.fields if top(name) not in ROLES}
    metadata = _describe(export, slab, seen) | {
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
        stored = group[key].asstr() if start and values.dtype == TEXT else group.get(key, values)
        before = np.concatenate([stored[start : start + 1], slab[f"next_{name}"]])
        if not np.array_equal(values, before[:-1], equal_nan=values.dtype.kind in "fc"):
            raise DatasetError(
                f"within {group.name[1:]}, an {name} differs from the next_{name} before it, "
                "and Minari holds only one of the two; export as 'd4rl' or 'npz'"
            )
        write_rows(group, key, before, start, length + 1)


def _describe(export: Export, slab: Slab, seen: dict[str, set[Any]]) -> dict[str, Any]:
    """The spaces, and what else the store knows of its origin."""
    known = export.origin()
    metadata = {key: known[key] for key in _INHERITED if known.get(key) is not None}
    for role, entry in (("obs", "observation_space"), ("action", "action_space")):
        names, space = [name for name in slab if top(name) == role], known.get(entry, {})
        shapes = None
        with suppress(KeyError, TypeError, AttributeError, ValueError):  # `attrs` may be anything.
            shapes = {name: shape_of(leaf) for name, leaf in leaves(space, role)}
        if shapes != {name: slab[name].shape[1:] for name in names}:
            space = _composed(nest({n: [_inferred(n, slab[n], seen[n])] for n in names})[role])
            export.note(f"the store does not hold its {entry}, so that was inferred from the rows")
        for box, bound in bounds(space):
            box[bound] = np.broadcast_to(box[bound], box["shape"]).tolist()
        metadata[entry] = json.dumps(space)
    return metadata


def _inferred(name: str, values: Array, seen: set[Any]) -> Space:
    """One field's space. `seen` has a text's characters and lengths, or an action's extremes."""
    low, high = (pick([0, *(n for n in seen if isinstance(n, int))]) for pick in (min, max))
    if (dtype := values.dtype) == TEXT:
        charset = "".join(sorted(character for character in seen if isinstance(character, str)))
        return {"type": "Text", "min_length": 0, "max_length": high, "charset": charset}
    if seen:
        return {"type": "Discrete", "dtype": "int64", "start": low, "n": high - low + 1}
    if dtype.kind == "c":
        raise DatasetError(f"Minari has no space for the complex numbers in {name!r}")
    ends = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else ends
    form = {"dtype": dtype.name, "shape": list(values.shape[1:])}
    return {"type": "Box", **form, "low": ends[0], "high": ends[1]}


def _composed(tree: Any) -> Any:
    """The space of dicts and tuples, whose leaves are each a list of one space."""
    if isinstance(tree, dict):
        return {"type": "Dict", "subspaces": {key: _composed(item) for key, item in tree.items()}}
    is_tuple = isinstance(tree, tuple)
    return {"type": "Tuple", "subspaces": list(map(_composed, tree))} if is_tuple else tree[0]
