"""Maps the keys of TorchRL's TensorDicts to the fields of a store, and back."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_non_tensor

from diskreplay.errors import SchemaError
from diskreplay.fields.roles import FLAGS
from diskreplay.fields.schema import Options, Schema

_OUTCOME = ("reward", *FLAGS)
"""A step's own reward and flags are under `next`. Those at the root are the previous step's."""


def field_name(key: tuple[str, ...]) -> str:
    """`next/X` becomes `next_X`, which the store pairs with `X`, and so keeps once."""
    if key[0] == "next" and len(key) > 1:
        return ("" if key[1] in _OUTCOME else "next_") + "/".join(key[1:])
    return ("root_" if key[0] in _OUTCOME or key == ("info",) else "") + "/".join(key)


def take_apart(
    data: TensorDictBase,
    columns: dict[str, Any],
    renamed: Mapping[str, str] = {},
    path: tuple[str, ...] = (),
) -> dict[str, Any]:
    """Put the values of a TensorDict of rows in `columns`, and return its layout, as JSON.

    A layout has the `shape` that a TensorDict adds to the batch's, and its `keys`: for each, a
    field's name or another layout.
    """
    keys: dict[str, Any] = {}
    for key, value in data.items():
        own, name = (*path, key), field_name((*path, key))
        name = renamed.get(name, name)
        if is_non_tensor(value):
            value = value.tolist()
        elif isinstance(value, TensorDictBase):
            keys[key] = take_apart(value, columns, renamed, own)
            continue
        if not isinstance(value, torch.Tensor) and not _are_strings(value):
            raise SchemaError(f"{own} holds neither a tensor nor strings; exclude() that key")
        if name in columns:
            raise SchemaError(f"{own} and another key would both be the field {name!r}; rename one")
        keys[key], columns[name] = name, value
    return {"shape": list(data.batch_size[1:]), "keys": keys}


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def put_together(layout: dict[str, Any], columns: dict[str, Any], count: int) -> TensorDict:
    """The reverse of `take_apart`."""
    values = {}
    for key, part in layout["keys"].items():
        value = columns[part] if type(part) is str else put_together(part, columns, count)
        values[key] = NonTensorStack.from_list(value) if type(value) is list else value
    return TensorDict(values, torch.Size((count, *layout["shape"])))


def present_layout(layout: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """The first batch's layout, with the fields that were since added, renamed or removed."""
    new = {name: None for name, codec in schema.codecs.items() if codec.kind != "json"}

    def kept(node: dict[str, Any]) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for key, part in node["keys"].items():
            if type(part) is not str:
                if (group := kept(part))["keys"] or not part["keys"]:
                    keys[key] = group
            elif part in schema.codecs:
                keys[key] = part
                new.pop(part, None)
        return node | {"keys": keys}

    layout = kept(layout)
    for name in new:
        *groups, key = name.removeprefix("next_").split("/")
        node, is_next = layout, name.startswith("next_") or name in _OUTCOME
        for group in ["next"] * is_next + groups:
            node = node["keys"].setdefault(group, {"shape": node["shape"], "keys": {}})
        node["keys"][key] = name
    return layout


def check_flags(layout: dict[str, Any], schema: Schema) -> None:
    """TorchRL makes up an end flag that is missing, which would hide the true ends."""
    first = layout["keys"].get("next", {"keys": {}})["keys"]
    if gone := [flag for flag in FLAGS if flag in first and flag not in schema.codecs]:
        raise SchemaError(
            f"TorchRL needs the fields {gone}, which were renamed or removed; name them so with "
            "store.rename_field, or restore a checkpoint"
        )


def _groups(role: str, columns: Collection[str]) -> list[str]:
    """The groups of agents that have a reward or a flag of their own."""
    own = (name for name in columns if name.startswith("next_") and name.endswith(f"/{role}"))
    return sorted(name.removeprefix("next_").removesuffix(f"/{role}") for name in own)


def group_roles(columns: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The roles that groups of agents take, and the fields that must be renamed for that.

    A role has one name, so the fields of several groups are nested under it. Agents with their own
    rewards go by their own flags too, as in TorchRL's recipes; the step's `done` still ends them.
    """
    paid = [] if "reward" in columns else _groups("reward", columns)
    roles, renamed, flagged = {}, dict[str, str](), list[str]()
    for role in _OUTCOME:
        groups = _groups(role, columns)
        is_free = role not in columns or (role != "done" and "done" in columns and groups == paid)
        if not (groups and is_free) or flagged not in ([], groups):
            continue
        flagged = groups if role in FLAGS else []
        if len(paid) > 1:
            roles[role] = f"next_{role}" if role in FLAGS else role
            renamed |= {f"next_{group}/{role}": f"{roles[role]}/{group}" for group in groups}
        elif len(groups) == 1:
            roles[role] = f"next_{groups[0]}/{role}"
    return roles, renamed


def options_of(columns: dict[str, Any], roles: dict[str, str]) -> Options:
    """The roles of the fields, as a first batch shows them, beside those of its groups."""
    if "steps_to_next_obs" in columns:
        # `MultiStep` has summed the rewards, and moved `next` on, so no row's is the next row.
        if "next_original_reward" in columns:
            roles["reward"] = "next_original_reward"
        return Options(roles=roles, detect_resets=False)
    return Options(roles=roles | _observation(columns))


def _observation(columns: dict[str, Any]) -> dict[str, str]:
    """The fields by which the store finds resets: `observation`, or the largest with a twin."""
    paired = {
        name: value.numel()
        for name, value in columns.items()
        if isinstance(value, torch.Tensor)
        and name.rpartition("/")[2] not in _OUTCOME
        and value.shape == getattr(columns.get(f"next_{name}"), "shape", None)
    }
    if any(name.partition("/")[0] == "observation" for name in paired):
        obs = "observation"
    else:
        obs = max(sorted(paired), key=paired.__getitem__, default="")
    return {"obs": obs, "next_obs": f"next_{obs}"} if obs else {}
