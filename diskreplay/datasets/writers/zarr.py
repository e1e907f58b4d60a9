"""Zarr 2 in Diffusion Policy's layout, as a folder or a zip."""

import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import zarr

from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT
from diskreplay.datasets.job import OWN_KEY
from diskreplay.datasets.segments import END_FLAGS
from diskreplay.datasets.writers.export import Export, by_key

_CHUNK_BYTES = 2 << 20
_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0}


def write_zarr(export: Export, path: Path) -> None:
    """Write a zip if the target's name ends in `.zip`, else a folder."""
    if path.suffix.lower() != ".zip":
        _write_folder(export, path)
        return
    # A zip cannot take a chunk twice, as rows that arrive in slabs need.
    with TemporaryDirectory(dir=path.parent) as folder, zipfile.ZipFile(path, "x") as archive:
        _write_folder(export, Path(folder))
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            archive.write(file, file.relative_to(folder))
            file.unlink()


def _write_folder(export: Export, path: Path) -> None:
    labels = export.labels()
    names = by_key((*export.fields, *END_FLAGS), _key)
    label_names = by_key(labels, lambda name: export.apart(_key(name), ["episode_ends"]))
    attributes = {OWN_KEY: export.description(names, label_names) | {"unset": export.unset()}}
    root = zarr.create_group(path, zarr_format=2, attributes=attributes)
    data, meta = root.create_group("data"), root.create_group("meta")
    arrays: dict[str, Any] = {}
    for start, slab in export.slabs():
        for key, name in names.items():
            if not start:
                arrays[key] = _create(data, key, slab[name], export.rows)
            arrays[key][start : start + len(slab[name])] = slab[name]
    per_episode = {key: labels[name].data for key, name in label_names.items()}
    for key, values in (per_episode | {"episode_ends": export.lengths.cumsum()}).items():
        _create(meta, key, values, len(values))[:] = values


def _key(name: str) -> str:
    """Diffusion Policy takes no nested groups, and names an observation by its own key."""
    flat = name.removeprefix("obs/").replace("next_obs/", "next_", 1).replace("/", "_")
    return flat.replace("\\", "_").lstrip(".")


def _create(group: Any, key: str, values: Array, rows: int) -> Any:
    shape = values.shape[1:]
    chunk = min(max(_CHUNK_BYTES // max(values[:1].nbytes, 8), 1), rows)
    return group.create_array(
        key,
        shape=(rows, *shape),
        chunks=(chunk, *(max(size, 1) for size in shape)),
        dtype=str if values.dtype == TEXT else values.dtype,
        compressors=_COMPRESSOR,
        config={"write_empty_chunks": True},
    )
