"""What a store's `attrs` say its rows mean. Stores are joined only if they agree on that."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from diskreplay.errors import SchemaError
from diskreplay.fields.tree import is_under


def dimension_names(attrs: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """The entries of `attrs["names"]` that are for these fields, or for a group of them."""
    names = attrs.get("names")
    entries = names.items() if isinstance(names, Mapping) else ()
    return {key: own for key, own in entries if any(is_under(name, key) for name in fields)}


def shared_meaning(
    stores: Iterable[tuple[object, Mapping[str, Any], Collection[str]]], way_out: str
) -> dict[str, Any]:
    """The `fps` and the `names` that any of the stores states. One that is silent agrees.

    Args:
        stores: For each: what to call it, its `attrs`, and the flat names of the joined fields.
        way_out: What the error advises.

    Raises:
        SchemaError: Two of them differ in `fps`, or in what a field's dimensions or numbers name.
    """
    meaning: dict[str, Any] = {}
    unkept: dict[str, Any] = {}
    stated_by: dict[str, object] = {}

    def state(known: dict[str, Any], key: str, value: Any, what: str, store: object) -> None:
        first, other = known.setdefault(key, value), stated_by.setdefault(what, store)
        are_numbers = isinstance(first, int | float) and isinstance(value, int | float)
        # A rate may have passed through a float32.
        if not (math.isclose(first, value, rel_tol=1e-6) if are_numbers else first == value):
            raise SchemaError(
                f"the stores do not mean the same: {what} is {first!r:.200} in {other}, but "
                f"{value!r:.200} in {store}; {way_out}"
            )

    for store, attrs, fields in stores:
        if (fps := attrs.get("fps")) and fps == fps:
            state(meaning, "fps", fps, "attrs['fps']", store)
        for key, names in dimension_names(attrs, fields).items():
            if names:
                state(
                    meaning.setdefault("names", {}), key, names, f"attrs['names'][{key!r}]", store
                )
        # GR00T's annotations are numbers into the list of tasks that the import kept.
        tasks = imported_metadata(attrs).get("tasks")
        if tasks and any(is_under(name, "annotation") for name in fields):
            state(unkept, "tasks", tasks, "the list of tasks in attrs['source']", store)
    return meaning


def imported_metadata(attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    """That of the dataset which the store was imported from, if any."""
    found = source.get("metadata") if isinstance(source := attrs.get("source"), Mapping) else None
    return found if isinstance(found, Mapping) else {}


def with_meaning(attrs: Mapping[str, Any], meaning: Mapping[str, Any]) -> dict[str, Any]:
    """The `attrs` of a store that has been joined with others, given their `shared_meaning`."""
    joined = {**attrs, **meaning}
    if "names" in meaning and isinstance(attrs.get("names"), Mapping):
        joined["names"] = {**attrs["names"], **meaning["names"]}
    return joined
