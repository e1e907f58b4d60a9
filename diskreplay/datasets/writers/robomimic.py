"""robomimic's layout: one HDF5 file with a group `data/demo_<n>` for each episode."""

import json
from pathlib import Path

import h5py
import numpy as np

from diskreplay.datasets.columns import top
from diskreplay.datasets.job import OWN_KEY
from diskreplay.datasets.segments import END_FLAGS
from diskreplay.datasets.writers.export import Export, by_key, with_top
from diskreplay.datasets.writers.flat import write_rows

_NO_ENV = {"env_name": "", "type": 2, "env_kwargs": {}}  # Type 2 is any Gym environment.


def write_robomimic(export: Export, path: Path) -> None:
    """Write the fields and both end flags, with the labels as attributes and as masks."""
    export.require("obs", "action")
    fields = by_key((*export.fields, *END_FLAGS), _key)
    made = {} if "dones" in fields else {"dones": "terminated"}
    with h5py.File(path, "x") as file:
        for number, (length, labels, slabs) in enumerate(export.episodes(all_labels=False)):
            group = file.create_group(f"data/demo_{number}")
            labels = {export.apart(name, ["num_samples"]): v for name, v in labels.items()}
            group.attrs.update(labels | {"num_samples": length})
            for start, slab in slabs:
                for key, name in (fields | made).items():
                    write_rows(group, key, slab[name], start, length)
        labels = {name: values.data for name, values in export.labels().items()}
        splits = labels.get("split", np.array([])).astype(str)
        masks = {split: splits == split for split in np.unique(splits).tolist()}
        masks |= {name: values for name, values in labels.items() if values.dtype == bool}
        for name, chosen in masks.items():
            if name.isidentifier():
                demos = [f"demo_{number}" for number in np.flatnonzero(chosen)]
                file[f"mask/{name}"] = np.array(demos, "S")
                made[f"mask/{name}"] = name
        env = export.origin().get("env_args", _NO_ENV)
        file["data"].attrs.update(
            total=export.rows, env_args=env if isinstance(env, str) else json.dumps(env)
        )
        file.attrs[OWN_KEY] = json.dumps(export.description(fields) | {"made": made})


def _key(name: str) -> str:
    """robomimic takes an observation as one level of named arrays."""
    if top(name) in ("obs", "next_obs"):
        return f"{top(name)}/{name.partition('/')[2].replace('/', '_') or 'state'}"
    return with_top({"action": "actions", "reward": "rewards"}, name)
