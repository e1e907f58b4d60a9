"""`ReplayBuffer`: the face that users hold."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from diskreplay.attrs import Attrs
from diskreplay.errors import NoCheckpointError
from diskreplay.fields.arguments import combine
from diskreplay.fields.field import Field
from diskreplay.fields.schema import Options
from diskreplay.opening import open_store
from diskreplay.recorder import Recorder
from diskreplay.storage import checkpoints
from diskreplay.storage.layout import FIRST, MAX_IDS, Array
from diskreplay.storage.verify import verify
from diskreplay.views import spec as specs
from diskreplay.views.items import Rule
from diskreplay.views.source import Source
from diskreplay.views.spec import Keys, Pad, Spec, Stack
from diskreplay.views.view import View

_MAX_VIEWS = 64


def _capacity(given: float | None) -> int | None:
    return None if given is None else specs.count(given, "capacity", 1, MAX_IDS)


class ReplayBuffer(View):
    """An experience store on disk, which also acts as its own `steps()` view.

    A call that returned survives a kill of the process; `commit` makes it survive a loss of
    power too. A call stores all of its rows or none.

    Args:
        path: The store's folder.
        capacity: Rows kept; the oldest go first. `None`: a new store is unbounded, and an
            existing one keeps its own.
        mode: `"a"` creates or resumes, `"x"` only creates, `"r"` only reads.
        fields: `{name: Field(...)}`, where inference from the first row is not enough.
        roles: Other names for `obs`, `next_obs`, `action`, `reward`, `terminated`, `truncated`
            and `done`, as in `{"obs": "state"}`.
        detect_resets: Whether an `obs` other than the `next_obs` before it starts an episode.
        seed: Seeds this handle's sampling.
        output: Whether batches hold `"torch"` tensors or `"numpy"` arrays.

    Raises:
        StoreLockedError: Another handle is writing to the store.
        SchemaError: An argument contradicts what the store holds.
        CorruptStoreError: One of its files is damaged or missing.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: float | None = None,
        *,
        mode: Literal["a", "x", "r"] = "a",
        fields: Mapping[str, Field] | None = None,
        roles: Mapping[str, str] | None = None,
        detect_resets: bool = True,
        seed: int | None = None,
        output: Literal["torch", "numpy"] = "torch",
    ) -> None:
        options = Options(dict(fields or {}), dict(roles or {}), bool(detect_resets))
        if seed is not None:
            seed = specs.seed(seed)
        folder = Path(path).expanduser().resolve()
        self._attach(open_store(folder, _capacity(capacity), mode, options, seed, output))

    def _attach(self, source: Source) -> None:
        super().__init__([(source, Spec())])
        self._recorder = Recorder(source)
        self._views: dict[object, View] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached, (type(self), self._source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._source.reader.closed:
            return f"<ReplayBuffer {str(self.path)!r}, closed>"
        table, first, end = self._source.reader.latest()
        fields = ", ".join(f"{name!r}: {field.brief()}" for name, field in self.schema.items())
        return (
            f"<ReplayBuffer {str(self.path)!r}, {'writing' if self._source.writer else 'reading'}: "
            f"rows {end - first}, capacity {self.capacity}, "
            f"episodes {table.count_episodes(first, end)}, fields {{{fields}}}>"
        )

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self._source.reader.folder

    @property
    def capacity(self) -> int | None:
        """How many rows are kept, or `None` if all are."""
        return self._source.reader.latest().table.state.contents.capacity

    @property
    def schema(self) -> dict[str, Field]:
        """The fields by flat name. Before the first row, those that were declared."""
        self._source.reader.latest()
        return self._source.schema().fields()

    @property
    def attrs(self) -> Attrs:
        """A small, persistent mapping of JSON values."""
        return Attrs(self._source.reader, self._recorder)

    def add(self, row: Any = None, /, *, stream: int = 0, **fields: Any) -> int:
        """Store one row, given as keywords, a mapping or a named tuple. Returns its id.

        Raises:
            SchemaError: A field is missing or extra, or its value does not fit.
        """
        return self._recorder.add(fields if row is None else combine(row, fields), stream)

    def extend(
        self, rows: Any = None, /, *, stream: Any = 0, where: Any = None, **fields: Any
    ) -> Array:
        """Store rows that lie along axis 0, and return their ids.

        Args:
            rows: A mapping or a named tuple of fields, or a list of rows. Or another buffer,
                whose rows are appended oldest first, with their streams and episodes.
            stream: One int, or one for each row: `range(n_envs)` is a step of a vector env.
            where: A mask of the rows to store, to leave out those that are only an autoreset.
            **fields: Arrays; or lists, for graphs, strings, JSON and ragged arrays.
        """
        if isinstance(rows, View):
            plain = isinstance(stream, int) and not stream and where is None and not fields
            if not (plain and isinstance(rows, ReplayBuffer)):
                raise TypeError("extend takes a whole buffer, not a view, and then nothing else")
            return self._recorder.extend_from(rows)
        if not isinstance(rows, list) or fields:
            rows = fields if rows is None else combine(rows, fields)
        return self._recorder.extend(rows, stream, where)

    def end_episode(self, stream: int | None = None) -> None:
        """Cut the open episode of one stream, or of all."""
        self._recorder.end_episode(stream)

    def pop(self) -> dict[str, Any]:
        """Remove and return the newest row, and commit. Its id is given out again.

        Raises:
            IndexError: The buffer is empty.
        """
        return self._recorder.pop(self)

    def clear(self) -> None:
        """Remove all rows, and commit. Fields, `attrs` and checkpoints stay, and ids go on."""
        self._recorder.clear()

    def resize(self, capacity: float | None) -> None:
        """Change the capacity, and commit. A smaller one drops the oldest rows; `None`, none."""
        self._recorder.resize(_capacity(capacity))

    def commit(self) -> None:
        """Make everything so far survive a loss of power."""
        self._recorder.writer().commit()

    def close(self) -> None:
        """Commit, and let go of the store. Batches stay valid; views do not."""
        (self._source.writer or self._source.reader).close()

    def verify(self) -> None:
        """Check every checksum, those of checkpoints included.

        Raises:
            CorruptStoreError: It names the damaged files and ids.
        """
        verify(self._source.reader)

    def steps(self, stack: Stack = 1, pad: Pad = "repeat", *, keys: Keys = None) -> View:
        """A view in which an item is a row.

        Args:
            stack: Above 1, `obs` and `next_obs` gain an axis of that many frames, oldest
                first. A mapping gives the depth for other fields by name.
            pad: What stands for frames from before the episode, or no longer in the ring: the
                earliest frame (`"repeat"`), or `"zeros"`.
            keys: The fields to read. `None`: all.
        """
        return self._view(specs.steps, stack, pad, keys)

    def transitions(
        self,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: Stack = 1,
        pad: Pad = "repeat",
        *,
        keys: Keys = None,
    ) -> View:
        """A view in which an item is a row and up to `n_step - 1` more of its episode.

        `reward` is their discounted sum; the end flags and `next_*` are the last row's.
        `batch.discount` is `gamma ** rows_used`, or 0 on termination. Without a stored
        `next_obs`, a row is an item only if it terminated or another follows it. `stack`, `pad`
        and `keys` are as for `steps`.

        Raises:
            SchemaError: The store has no reward, or no end flag.
        """
        return self._view(specs.transitions, n_step, gamma, stack, pad, keys)

    def sequences(
        self, length: int, burn_in: int = 0, partial: bool = False, *, keys: Keys = None
    ) -> View:
        """A view in which an item is `burn_in + length` consecutive rows of one episode.

        Its id is that of the first row after the burn-in. `partial=True` admits windows that run
        past the episode's end. Rows that do not exist are zeros, and false in `batch.mask`.
        """
        return self._view(specs.sequences, length, burn_in, partial, keys)

    def episodes(
        self, complete: bool = False, *, keys: Keys = None, bootstrap: bool = False
    ) -> View:
        """A view in which an item is an episode, `[T, ...]`, with the id of its first row.

        Batches are padded with zeros, which are false in `batch.mask`.

        Args:
            complete: Whether to leave out episodes that are open or partly evicted.
            keys: The fields to read. `None`: all.
            bootstrap: Whether `obs` has `T + 1` steps, ending with the last `next_obs`.
        """
        return self._view(specs.episodes, complete, bootstrap, keys)

    def checkpoint(self, name: str | None = None) -> str:
        """Commit, and pin the rows, open episodes, priorities, `attrs` and sampling generator.

        It copies no row. A named checkpoint stays until it is deleted or its name is used again;
        of the unnamed, the last three stay. Returns the name.
        """
        return str(self.state_dict(name)["checkpoint"])

    def checkpoints(self) -> list[str]:
        """The names of the checkpoints, oldest first."""
        return [pin.name for pin in self._source.reader.latest().table.state.checkpoints]

    def restore(self, name: str, *, continue_episodes: bool = False) -> None:
        """Return to a checkpoint, and commit. The other checkpoints stay valid.

        Open episodes are treated as on reopening, unless `continue_episodes`.

        Raises:
            KeyError: There is no such checkpoint.
        """
        self._recorder.restore(name, continue_episodes)

    def delete_checkpoint(self, name: str) -> None:
        """Drop a checkpoint, and free the disk space that only it held."""
        checkpoints.delete(self._recorder.writer(), name)

    def state_dict(self, name: str | None = None) -> dict[str, Any]:
        """Make a checkpoint, and return a few strings that refer to it."""
        pin = checkpoints.create(self._recorder.writer(), name, self._source.generator.state)
        store = self._source.reader.latest().table.state.uuid
        return {"store": store, "checkpoint": pin.name, "file": pin.file}

    def load_state_dict(self, state: Mapping[str, Any], *, continue_episodes: bool = False) -> None:
        """Restore the checkpoint of a `state_dict`.

        Raises:
            KeyError: It has expired, was replaced, or is of another store. Nothing has changed.
        """
        stored, name = self._source.reader.latest().table.state, state["checkpoint"]
        if state["store"] != stored.uuid:
            raise NoCheckpointError(f"the checkpoint {name!r} is of another store than {self.path}")
        if checkpoints.find(stored, name).file != state["file"]:
            raise NoCheckpointError(
                f"the checkpoint {name!r} was replaced by a later one of that name; to keep "
                "one, give it a name of its own"
            )
        self.restore(name, continue_episodes=continue_episodes)

    def _view(self, make: Callable[..., Spec], *arguments: Any) -> View:
        """Views are kept, so that one made anew for each sample does not plan anew."""
        try:
            return self._views[make, arguments]
        except (KeyError, TypeError):
            pass
        spec = make(*arguments)
        if len(self._views) > _MAX_VIEWS:
            self._views.clear()
        view = self._views.get(spec)
        if view is None:
            view = self._views[spec] = View([(self._source, spec)])
        if all(
            argument is None or isinstance(argument, int | float | str) for argument in arguments
        ):
            self._views[make, arguments] = view
        return view

    def _links(self, start: int, stop: int) -> Array:
        """By position: each row's `id`, `stream`, and `previous` row in its episode, or -1."""
        table, first, end = self._source.reader.latest()
        start, stop = min(first + start, end), min(first + stop, end)
        links = np.empty(stop - start, [("id", "i8"), ("stream", "i8"), ("previous", "i8")])
        links["id"] = np.arange(start, stop)
        for id, run in table.headers(start, stop):
            own = links[id - start :][: len(run)]
            before = own["id"] - run["back"]
            own["stream"] = run["stream"]
            own["previous"] = np.where((run["flags"] & FIRST == 0) & (before >= first), before, -1)
        return links

    def _episode_table(self) -> dict[str, Array]:
        """The `id`, `length`, `stream` and `complete` of each episode, by first row."""
        view = self.episodes()
        with view._looking() as (windows, population):
            ids = population.select(np.arange(population.count))
            whole = self._source.items(Rule(heads=True, complete=True))
            whole.follow(windows[0])
            complete = whole.contains(ids)
        table, first, end = windows[0]
        streams = np.empty(len(ids), np.int64)
        for start, run in table.headers(first, end):
            low, high = np.searchsorted(ids, [start, start + len(run)])
            streams[low:high] = run["stream"][ids[low:high] - start]
        lengths = view._scene(windows, "numpy").episode_lengths(ids) if len(ids) else ids
        return {"id": ids, "length": lengths, "stream": streams, "complete": complete}


def _attached(kind: type[ReplayBuffer], source: Source) -> ReplayBuffer:
    buffer = object.__new__(kind)
    buffer._attach(source)
    return buffer
