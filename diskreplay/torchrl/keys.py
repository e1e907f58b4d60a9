"""Maps the keys of TorchRL's TensorDicts to the fields of a store, and back."""

from collections.abc import Collection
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
    data: TensorDictBase, columns: dict[str, Any], path: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Put the values of a TensorDict of rows in `columns`, and return its layout, as JSON.

    A layout has the `shape` that a TensorDict adds to the batch's, and its `keys`: for each, a
    field's name or another layout.
    """
    keys: dict[str, Any] = {}
    for key, value in data.items():
        own, name = (*path, key), field_name((*path, key))
        if is_non_tensor(value):
            value = value.tolist()
        elif isinstance(value, TensorDictBase):
            keys[key] = take_apart(value, columns, own)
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
    if len(of_groups("reward", new.keys() - {"reward"})) > 1:
        new.pop("reward", None)  # It only joins the groups' rewards.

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


def of_groups(role: str, columns: Collection[str]) -> list[str]:
    """The fields in which groups of agents have a reward or a flag, if the step has none itself."""
    own = (name for name in columns if name.startswith("next_") and name.endswith(f"/{role}"))
    return [] if role in columns else sorted(own)


def options_of(columns: dict[str, Any]) -> Options:
    """The roles of the fields, as a first batch shows them."""
    roles = {role: own[0] for role in _OUTCOME if len(own := of_groups(role, columns)) == 1}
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
        and value.shape == getattr(columns.get(f"next_{name}"), "shape", None)
    }
    if any(name.partition("/")[0] == "observation" for name in paired):
        obs = "observation"
    else:
        obs = max(sorted(paired), key=paired.__getitem__, default="")
    return {"obs": obs, "next_obs": f"next_{obs}"} if obs else {}
