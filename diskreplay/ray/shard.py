"""The actor that owns one shard's store."""

import warnings
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.arguments import check_streams
from diskreplay.ray.ledger import Call, Ledger
from diskreplay.storage.layout import Array
from diskreplay.views.batch import Batch
from diskreplay.views.gather import SOURCE_SHIFT
from diskreplay.views.generator import Generator
from diskreplay.views.prioritized import PrioritizedView
from diskreplay.views.spec import Spec
from diskreplay.views.view import View

_MAX_VIEWS = 16
_SHARED_STREAM = (
    "another process had an episode open on this stream of shard {}, and it was cut there; "
    "give each writer its own stream=, or its own shard"
)


class Shard:
    """Ray calls it one method at a time, and calls a method again if a kill cut it short.

    Ids going in and out carry the shard's index. An `alpha` of `None` means uniform draws.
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
            self._buffer._recorder.end_episode(taken)
            warnings.warn(_SHARED_STREAM.format(self._index), stacklevel=1)
        self._owners.update(dict.fromkeys(streams, process))

    def end_episode(self, process: str, stream: Any) -> None:
        if stream is None:
            stream = [own for own in self._open_streams() if self._is_free(own, process)]
        self._buffer._recorder.end_episode(stream)

    def _is_free(self, stream: int, process: str) -> bool:
        """After a restart, a stream may be anyone's."""
        return self._owners.get(stream, process) == process

    def _open_streams(self) -> set[int]:
        return set(self._buffer._recorder.writer().chunk_writer.open_episodes())

    def census(self, spec: Spec, alpha: float | None) -> tuple[float, dict[str, Any]]:
        """How many items there are, or their total mass; and the schema."""
        return self._mass(self._view(spec, alpha)), self._buffer._source.schema().plain()

    def draw(
        self, spec: Spec, alpha: float | None, count: int, seed: int
    ) -> tuple[Batch, Array] | None:
        """Items, and the chance of each within this shard. `None` if there are none any more."""
        view = self._view(spec, alpha)
        if not (mass := self._mass(view)):
            return None
        if isinstance(view, PrioritizedView):
            windows, ids, masses = view._draw_by_priority(Generator(seed), count)
        else:
            (windows, ids), masses = view._draw(Generator(seed), count), np.ones(count)
        batch = view._batch(windows, ids)
        batch.ids = ids + self._offset
        return batch, masses / mass

    def update(self, spec: Spec, alpha: float, ids: Array, priorities: Array) -> None:
        """The ids of other shards fall outside this one's, and are skipped as if gone."""
        view = self._view(spec, alpha)
        assert isinstance(view, PrioritizedView)
        view.update(ids - self._offset, priorities)

    def _make_view(self, spec: Spec, alpha: float | None) -> View:
        view = View([(self._buffer._source, spec)])
        return view if alpha is None else view.prioritized(alpha)

    def _mass(self, view: View) -> float:
        count = len(view)
        if not (count and isinstance(view, PrioritizedView)):
            return count
        with view._source.priorities.lock:
            return view._masses(0)[1].tree.root
