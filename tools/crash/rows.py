"""The rows that the rig writes. Every byte of one follows from its keys."""

from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import shake_128
from typing import Any, NamedTuple

import numpy as np

from diskreplay import Field
from tools.crash import cameras


class Row(NamedTuple):
    """`key` comes from the row's id and its call's nonce. `obs` comes from `before`."""

    key: int
    before: int
    stream: int
    done: bool


@dataclass(frozen=True)
class Kind:
    """A store's schema."""

    name: str
    has_next_obs: bool

    def options(self) -> dict[str, Any]:
        ragged = Field(shape=(None,))
        declared = {
            NUMBERS: {"plan": Field("json")},
            FRAMES: {"packed": Field(compress=True), "ragged": ragged},
            CAMERAS: cameras.FIELDS | {"path": ragged},
        }
        return {"fields": declared.get(self), "output": "torch" if self is GRAPHS else "numpy"}

    def extra(self, number: int) -> Any:
        """The value of the added field that stands for a number. It is ragged in some kinds."""
        return [number] * (1 + number % 3) if self.has_next_obs else number


EXTRA = "more/extra"
NUMBERS, FRAMES, GRAPHS = Kind("numbers", False), Kind("frames", True), Kind("graphs", True)
CAMERAS = Kind("cameras", True)


def _noise(key: int, size: int) -> np.ndarray:
    return np.frombuffer(shake_128(b"%d" % key).digest(size), np.uint8).copy()


def _graph(key: int) -> Any:
    import torch
    from torch_geometric.data import Data

    nodes = 1 + key % 9
    edges = _noise(key % 3, 12).reshape(2, 6).astype(np.int64) % nodes
    features = _noise(key, 16 * nodes).reshape(nodes, 16).astype(np.float32)
    return Data(x=torch.from_numpy(features), edge_index=torch.from_numpy(edges))


def _twins(kind: Kind, *seeds: int) -> dict[str, Any]:
    """A JSON, ragged or text field, and its `next_` twin. That of frames is part of `obs`."""
    if kind is NUMBERS:
        name, values = "plan", [[seed] * (seed % 3) for seed in seeds]
    elif kind is CAMERAS:
        name, values = "path", [_noise(seed, seed % 20) for seed in seeds]
    else:
        name = "obs/words" if kind is FRAMES else "words"
        values = [f"é{seed}" * (seed % 3) for seed in seeds]
    return dict(zip((name, f"next_{name}"), values, strict=True))


def scored(kind: Kind, row: Row, score: int) -> dict[str, Any]:
    """The fields that the rig writes to: in the record, in the heap, of varying size, and twins.

    Until a row is written to, its score is its key.
    """
    fields = {"score": score, "proof": _noise(score, 300), "info": [score] * (score % 5)}
    return fields | _twins(kind, row.before if score == row.key else score + 1, score)


class Fields(NamedTuple):
    """How a store's fields differ from its first row's."""

    has_extra: bool = False
    is_renamed: bool = False
    has_proof: bool = True

    @property
    def score(self) -> str:
        return "grade" if self.is_renamed else "score"

    def named(self, values: dict[str, Any]) -> dict[str, Any]:
        """Values by the first row's flat names, as the store now names them."""
        kept = (name for name in values if name != "proof" or self.has_proof)
        return {self.score if name == "score" else name: values[name] for name in kept}

    def nested(self, values: dict[str, Any]) -> dict[str, Any]:
        """The same, as `add` and `extend` take them."""
        row: dict[str, Any] = {}
        for name, value in self.named(values).items():
            group, _, key = name.rpartition("/")
            (row.setdefault(group, {}) if group else row)[key] = value
        return row


@lru_cache(maxsize=4096)
def fields_of(kind: Kind, row: Row) -> dict[str, Any]:
    key, before = row.key, row.before
    fields = {"key": key, "before": before, "done": row.done} | scored(kind, row, key)
    if kind is NUMBERS:
        return fields | {"obs": _noise(key, 200)}
    if kind is CAMERAS:
        obs, next_obs = (cameras.picture(_noise(seed, cameras.TILES)) for seed in (before, key))
        return fields | {"obs": obs, "next_obs": next_obs, "photo": next_obs}
    if kind is GRAPHS:
        return fields | {"obs": _graph(before), "next_obs": _graph(key)}
    return fields | {
        "obs/pixels": _noise(before, 500),
        "next_obs/pixels": _noise(key, 500),
        "text": f"é{key}" * (key % 4),
        "packed": _noise(key, 20).repeat(40),
        # Now and then larger than a whole chunk.
        "ragged": _noise(key, 40_000 if key % 199 == 0 else key % 50),
    }


def columns_of(kind: Kind, rows: list[Row]) -> dict[str, list[Any]]:
    every = [fields_of(kind, row) for row in rows]
    return {name: [fields[name] for fields in every] for name in every[0]}


def wrong_fields(kind: Kind, rows: list[Row], batch: Any, fields: Fields) -> list[str]:
    """The fields of a batch that are not what these rows hold."""
    columns = columns_of(kind, rows)
    written = list(map(partial(scored, kind), rows, batch[fields.score].tolist()))
    columns = fields.named(columns | {n: [each[n] for each in written] for n in written[0]})
    return [name for name, values in columns.items() if not _same(batch, name, values)]


def extras_in(kind: Kind, batch: Any) -> list[int] | None:
    """The numbers that a batch's added field stands for, unless a value stands for none."""
    values = batch["more"]["extra"].tolist()
    if not kind.has_next_obs:
        return list(values)
    values = [row[:size] for row, size in zip(values, batch.lengths[EXTRA].tolist(), strict=True)]
    return [row[0] for row in values] if all(r and r == kind.extra(r[0]) for r in values) else None


def _same(batch: Any, name: str, values: list[Any]) -> bool:
    group, _, key = name.rpartition("/")
    got = (batch[group] if group else batch)[key]
    if getattr(got, "ndim", 0) == 4:
        return cameras.look_alike(got, values)
    if isinstance(got, list):
        return got == values
    if name in batch.lengths:
        pairs = zip(got, batch.lengths[name], values, strict=True)
        return all(padded[:length].tobytes() == value.tobytes() for padded, length, value in pairs)
    if hasattr(got, "edge_index"):
        nodes = [graph.x.numpy() for graph in values]
        starts = np.cumsum([0, *map(len, nodes)])
        edges = [graph.edge_index.numpy() + starts[at] for at, graph in enumerate(values)]
        whole = (got.x, np.concatenate(nodes)), (got.edge_index, np.hstack(edges))
        return all(np.array_equal(*pair) for pair in (*whole, (got.ptr, starts)))
    return np.array_equal(got, values)
