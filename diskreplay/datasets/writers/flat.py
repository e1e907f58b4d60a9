"""D4RL's layout, as HDF5 or npz: one array for each field, episode after episode."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import h5py
import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Column, top
from diskreplay.datasets.job import OWN_KEY
from diskreplay.datasets.segments import END_FLAGS
from diskreplay.datasets.writers.export import Export, by_key, with_top

_MAX_COMMENT = 65535
_KEYS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def write_d4rl(export: Export, path: Path) -> None:
    """Write an HDF5 file that D4RL's loader reads."""
    export.require("obs", "action", "reward")
    with h5py.File(path, "x") as file:
        file.attrs[OWN_KEY] = _description(export, _write_arrays(export, file))


def write_npz(export: Export, path: Path) -> None:
    """Write an npz file. A zip takes one member at a time, so the arrays go to HDF5 first."""
    with (
        TemporaryFile(dir=path.parent) as scratch,
        h5py.File(scratch, "w") as file,
        zipfile.ZipFile(path, "x") as archive,
    ):
        keys = _write_arrays(export, file)
        if len(comment := f"{OWN_KEY}={_description(export, keys)}".encode()) <= _MAX_COMMENT:
            archive.comment = comment
        else:
            with archive.open(f"{OWN_KEY}.npy", "w", force_zip64=True) as member:
                np.save(member, np.bytes_(comment.partition(b"=")[2]))
        for key in keys:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                _write_npy(file[key], member)


def _description(export: Export, fields: dict[str, str]) -> str:
    """The labels go here, since readers of this layout index every array by step."""
    labels = {name: values.tolist() for name, values in export.labels().items()}
    episodes = {"lengths": export.lengths.tolist(), "labels": labels} if labels else None
    return json.dumps(export.description(fields) | {"episodes": episodes})


def _write_arrays(export: Export, file: h5py.File) -> dict[str, str]:
    """Write every row, and return the name of each key's field."""
    names = [*export.fields, *END_FLAGS]
    taken = [key for role, key in _KEYS.items() if role in map(top, names)]
    keys = by_key(names, lambda name: with_top(_KEYS, export.apart(name, taken)))
    for start, slab in export.slabs():
        for key, name in keys.items():
            write_rows(file, key, slab[name], start, export.rows)
    return keys


def write_rows(group: h5py.Group, key: str, values: Array, start: int, total: int) -> None:
    """Write some of a dataset's `total` rows; the first of them create it."""
    if start == 0:
        dtype = h5py.string_dtype() if values.dtype == TEXT else values.dtype
        group.create_dataset(key, (total, *values.shape[1:]), dtype)
    if values.size:
        group[key][start : start + len(values)] = values


def _write_npy(dataset: h5py.Dataset, member: IO[bytes]) -> None:
    values = dataset.asstr() if (dtype := dataset.dtype) == TEXT else dataset
    column = Column(dataset.name, dataset.shape, dtype, lambda a, b: values[a:b])
    if dtype == TEXT:  # It is as wide as its longest value.
        dtype = np.dtype((str, max(max(1, *map(len, texts)) for _, texts in column.slabs())))
    header = np.lib.format.header_data_from_array_1_0(np.empty(0, dtype))
    np.lib.format.write_array_header_1_0(member, header | {"shape": dataset.shape})
    for _, rows in replace(column, dtype=dtype).slabs():
        member.write(rows.astype(dtype, copy=False).tobytes())
