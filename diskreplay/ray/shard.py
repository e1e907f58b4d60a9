"""The actor that owns one shard's store."""

import json
import pickle
import warnings
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay._native.generator import Generator
from diskreplay.batch import Batch
from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.fields.arguments import check_streams
from diskreplay.fields.schema import Schema
from diskreplay.ray.ledger import Call, Ledger
from diskreplay.sampling.item_spec import ItemSpec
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


@lru_cache(1)
def _described(schema: Schema) -> str:
    """As JSON, and as if a first row had had these fields, for some may have changed."""
    tree = schema.tree if schema.fixed else None
    return json.dumps(Schema(schema.options, tree, schema.codecs).plain())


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

    def commit(self) -> None:
        self._buffer.commit()

    def close(self) -> None:
        self._buffer.close()

    def state_dict(self, name: str | None) -> dict[str, Any]:
        return self._buffer.state_dict(name)

    def check_state(self, state: dict[str, Any]) -> None:
        ReplayBuffer(self._folder, mode="r", checkpoint=state).close()

    def load_state_dict(self, state: dict[str, Any], continue_episodes: bool) -> None:
        self._buffer.load_state_dict(state, continue_episodes=continue_episodes)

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

    def total(self, recipe: Recipe) -> tuple[float, str]:
        """How many items there are, or their sum of `priority ** alpha`; and the fields."""
        query = self._view(recipe).query
        with query.locked():
            return query.sampler.total(query.refresh()[1]), _described(query.store.schema())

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
        """The ids of other shards fall outside this one's, and are skipped as if gone."""
        self._view(recipe).update(ids - self._offset, priorities)

    def _make_view(self, recipe: Recipe) -> View:
        spec, alpha, wheres = recipe
        if alpha is not None:
            return self._view(Recipe(spec, None, wheres)).prioritized(alpha)
        if not wheres:
            return View(Query([Part(self._buffer.store, spec)]))
        tests = pickle.loads(wheres[-1])
        for name in ("episodes", "rows"):
            if isinstance(tests[name], np.ndarray):  # Other shards' ids then name no row here.
                tests[name] = tests[name] - self._offset
        return self._view(Recipe(spec, None, wheres[:-1])).where(**tests)
