"""A store's `attrs`."""

import copy
import json
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from diskreplay.errors import SchemaError
from diskreplay.fields.text import to_json
from diskreplay.store.store import Store

MAX_ATTRS_BYTES = 1 << 20


def frame_rate(attrs: Mapping[str, Any]) -> float | None:
    """`attrs["fps"]`, if that is a number that a player can use."""
    fps = attrs.get("fps", 0)
    return fps if type(fps) in (int, float) and 1e-3 <= fps <= 1e6 else None


class Attrs(MutableMapping[str, Any]):
    """A small mapping of JSON values, kept in the store and as safe from a kill as a row is.

    Values are copies: to change a list or a dict, assign it again.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def _stored(self) -> dict[str, Any]:
        return self._store.latest().attrs

    def __getitem__(self, key: str) -> Any:
        return copy.deepcopy(self._stored()[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored())

    def __len__(self) -> int:
        return len(self._stored())

    def __repr__(self) -> str:
        return repr(self._stored())

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        writer = self._store.writing()
        with writer.lock:
            attrs = dict(self._stored())
            del attrs[key]
            writer.write_metadata(attrs=attrs)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set several values, all or none."""
        writer, changes = self._store.writing(), dict(other, **more)
        for key in changes:
            if not isinstance(key, str):
                raise SchemaError(f"the keys of attrs are strings, got {key!r}")
        changes = {key: json.loads(to_json(v, f"attrs[{key!r}]")) for key, v in changes.items()}
        with writer.lock:
            attrs = self._stored() | changes
            if (size := len(json.dumps(attrs))) > MAX_ATTRS_BYTES:
                raise SchemaError(f"attrs may hold {MAX_ATTRS_BYTES} bytes of JSON, got {size}")
            writer.write_metadata(attrs=attrs)
