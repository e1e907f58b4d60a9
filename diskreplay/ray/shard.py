"""The actor that owns one shard's store."""

import pickle
import warnings
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay._native.generator import Generator
from diskreplay.batch import Batch
from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.fields.arguments import check_streams
from diskreplay.ray.ledger import Call, Ledger
from diskreplay.sampling.item_spec import ItemSpec, Steps
from diskreplay.sampling.items import ItemSchema, Output
from diskreplay.sampling.query import Part, Query
from diskreplay.view import View

_MAX_VIEWS = 16
_SHARED_STREAM = (
    "another process had an episode open on this stream of shard {}, which is left interrupted; "
    "give each writer its own stream=, or its own shard"
)


class Recipe(NamedTuple):
    """How a shard makes its part of a view."""

    spec: ItemSpec
    alpha: float | None
    """`None` means uniform draws."""
    wheres: tuple[bytes, ...]
    """The pickled arguments of each `where`."""


class Form(NamedTuple):
    """What one value of an item must be on every shard, for their batches to be joined."""

    kind: str
    details: object
    steps: Steps = Steps()


@lru_cache(_MAX_VIEWS)
def _forms(item: ItemSchema) -> dict[str, Form]:
    # The rewards shape the discount, even where they are not read.
    rewards = () if item.spec.gamma is None else item.schema.roles["reward"]
    outputs = {name: Output(item.schema.codecs[name], Steps()) for name in rewards} | item.outputs
    forms = {
        name: Form(own.codec.kind, own.codec.form(), own.steps) for name, own in outputs.items()
    }
    return forms | {name: Form("label", kind) for name, kind in item.labels.items()}


class Shard:
    """Ray runs one method at a time, and runs it again if a kill cut it short.

    Ids going in and out carry the shard's index.
    """

    def __init__(self, index: int, folder: Path, options: dict[str, Any]) -> None:
        self._index, self._folder, self._options = index, folder, options
        self._offset = index << SOURCE_SHIFT
        self._owners: dict[int, str] = {}
        """The process that last wrote to each stream."""
        self._view = lru_cache(_MAX_VIEWS)(self._make_view)

    @cached_property
    def _buffer(self) -> ReplayBuffer:
        # Not in the constructor, where an error would lose its type and end the actor for good.
        return ReplayBuffer(self._folder, output="numpy", **self._options)

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self._buffer)

    def open(self) -> None:
        self._ledger.forget()

    def run(self, function: Callable[[ReplayBuffer], Any]) -> Any:
        return function(self._buffer)

    def check_state(self, state: dict[str, Any]) -> None:
        ReplayBuffer(self._folder, mode="r", checkpoint=state).close()

    def write(
        self, call: Call, process: str, method: str, rows: Any, keywords: dict[str, Any]
    ) -> tuple[int, int, list[str]]:
        """`add` or `extend`. Returns the range of ids, and the warnings for the writer."""

        def write() -> None:
            self._take_streams(process, keywords["stream"])
            getattr(self._buffer, method)(rows, **keywords)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            ids = self._ledger.once(call, write)
        messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
        return ids.start + self._offset, ids.stop + self._offset, messages

    def _take_streams(self, process: str, given: Any) -> None:
        """Rows of two processes must never be joined into one episode."""
        streams = np.unique(check_streams(given)).tolist()
        taken = [stream for stream in streams if not self._is_free(stream, process)]
        if taken and self._open_streams().intersection(taken):
            self._buffer.store.interrupt(taken)
            warnings.warn(_SHARED_STREAM.format(self._index), stacklevel=1)
        self._owners.update(dict.fromkeys(streams, process))

    def end_episode(self, process: str, stream: Any) -> None:
        if stream is None:
            stream = [own for own in self._open_streams() if self._is_free(own, process)]
        self._buffer.appender.end_episode(stream)

    def _is_free(self, stream: int, process: str) -> bool:
        """Whether no other process wrote to the stream last, as far as is known since a restart."""
        return self._owners.get(stream, process) == process

    def _open_streams(self) -> set[int]:
        return set(self._buffer.store.latest().open_episodes())

    def total(self, recipe: Recipe) -> tuple[float, dict[str, Form]]:
        """How many items there are, or their sum of `priority ** alpha`; and their forms."""
        query = self._view(recipe).query
        with query.locked():
            total = query.sampler.total(query.refresh()[1])
        return total, _forms(query.plan.items[0]) if query.plan else {}

    def draw(self, recipe: Recipe, count: int, seed: int) -> tuple[Batch, Array] | None:
        """Items, and the chance of each within this shard. `None` if there are none any more."""
        query = self._view(recipe).query
        if not (total := self.total(recipe)[0]):
            return None
        picks = query.draw(Generator(seed), count)
        batch = query.read(picks)
        batch.ids = picks.ids + self._offset
        if batch.row_ids is not None:
            batch.row_ids = np.where(batch.row_ids < 0, -1, batch.row_ids + self._offset)
        return batch, (np.ones(count) if picks.chances is None else picks.chances) / total

    def update(self, recipe: Recipe, ids: Array, priorities: Array) -> None:
        self._view(recipe).update(self._local(ids), priorities)

    def _local(self, ids: Array) -> Array:
        """The ids within this store. Those of other shards become -1, which names no row."""
        return np.where(ids >> SOURCE_SHIFT == self._index, ids - self._offset, -1)

    def _make_view(self, recipe: Recipe) -> View:
        spec, alpha, wheres = recipe
        if alpha is not None:
            return self._view(Recipe(spec, None, wheres)).prioritized(alpha)
        if not wheres:
            try:
                return View(Query([Part(self._buffer.store, spec)]))
            except SchemaError as error:  # Other shards may have the field or the label.
                raise SchemaError(f"on shard {self._index}, {error}") from None
        tests = pickle.loads(wheres[-1])
        for name in ("episodes", "rows"):
            if isinstance(tests[name], np.ndarray):
                tests[name] = self._local(tests[name])
        return self._view(Recipe(spec, None, wheres[:-1])).where(**tests)
