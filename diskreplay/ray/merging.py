"""Makes one batch of the shards' parts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diskreplay.errors import SchemaError
from diskreplay.fields.schema import Schema
from diskreplay.fields.tree import flatten
from diskreplay.reading.batch import Batch, interleave
from diskreplay.reading.items import ItemSchema
from diskreplay.reading.offsets import Offsets
from diskreplay.reading.program import Program
from diskreplay.storage.layout import Array

_PADDING = {"str": "", "json": None}


class Merger:
    """Merges parts of one view, having checked that the shards agree on what its items are."""

    def __init__(self, path: Path, offsets: Offsets, schemas: list[dict[str, Any]]) -> None:
        self.schemas = schemas
        parsed = [Schema.parse(schema, path) for schema in schemas]
        items = [ItemSchema(schema, offsets) if schema.fixed else None for schema in parsed]
        try:
            Program(items)
        except SchemaError as error:
            raise SchemaError(f"the shards of {path} disagree; {error}") from None
        outputs = next(item.outputs for item in items if item)
        self._padding = {
            name: _PADDING[output.codec.kind]
            for name, output in outputs.items()
            if output.steps.to_last and output.codec.kind in _PADDING
        }

    def merge(self, parts: Sequence[Batch], places: Sequence[Array]) -> Batch:
        """A batch with the items of each part at its places."""
        batch = interleave(parts, places)
        fields = flatten(batch)
        for name, padding in self._padding.items():
            longest = max(map(len, fields[name]))
            for steps in fields[name]:
                steps += [padding] * (longest - len(steps))
        return batch
