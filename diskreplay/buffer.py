"""`ReplayBuffer`, the public class: opens a store, writes rows and makes views."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from diskreplay import revising
from diskreplay.appending import Appender
from diskreplay.attrs import Attrs
from diskreplay.errors import DiskReplayError, NoCheckpointError
from diskreplay.fields.arguments import as_integers, check_count, check_seed, combine
from diskreplay.fields.codec import Form
from diskreplay.fields.field import Field
from diskreplay.fields.inference import declaration
from diskreplay.fields.schema import Options
from diskreplay.kinds import ViewKinds
from diskreplay.mirroring import transfer
from diskreplay.mirroring.mirror import Mirror
from diskreplay.reading.batch import as_rows
from diskreplay.reading.offsets import Offsets
from diskreplay.sampling.query import Part, Query
from diskreplay.sampling.source import rows_to_copy
from diskreplay.snapshot import Snapshot
from diskreplay.storage import checkpoints
from diskreplay.storage.layout import MAX_IDS, Array
from diskreplay.storage.verify import verify
from diskreplay.storage.writer import Writer
from diskreplay.store import Store, open_store
from diskreplay.summary import summary_html
from diskreplay.urls import local_path
from diskreplay.view import View

_MAX_VIEWS = 64


def _capacity(given: float | None) -> int | None:
    return None if given is None else check_count(given, "capacity", 1, MAX_IDS)


class ReplayBuffer(View, ViewKinds[View]):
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
        mirror: A folder or a URL that keeps a copy. It is pulled first, if `path` is absent or
            behind. A writer pushes to it in the background, and in `checkpoint`, `state_dict`
            and `close`, which raise if that fails.
        mirror_every: The seconds from one background push to the next.

    Raises:
        DiskReplayError: The store and its mirror each hold something that the other does not.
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
        mirror: str | os.PathLike[str] | None = None,
        mirror_every: float = 60,
    ) -> None:
        options = Options(dict(fields or {}), dict(roles or {}), bool(detect_resets))
        if seed is not None:
            seed = check_seed(seed)
        folder, capacity = local_path(path).resolve(), _capacity(capacity)
        copy = None if mirror is None else Mirror(folder, mirror, mirror_every)
        if copy:
            copy.catch_up(mode)
        self._attach(open_store(folder, capacity, mode, options, seed, output))
        if copy and self.store.writer:
            self.mirror: Mirror | None = copy.start(self.store)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached, (type(self), self.store)

    def _attach(self, store: Store) -> None:
        super().__init__(Query([Part(store, Offsets())]))
        self.store, self.appender = store, Appender(store)  # Inner API, like `query`.
        self.mirror = None  # Inner API too.
        self._views: dict[object, View] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.store.reader.closed:
            return f"<ReplayBuffer {str(self.path)!r}, closed>"
        fields = ", ".join(f"{name!r}: {field.brief()}" for name, field in self.schema.items())
        return (
            f"<ReplayBuffer {str(self.path)!r}, {'writing' if self.store.writer else 'reading'}: "
            f"rows {len(self)}, capacity {self.capacity}, "
            f"episodes {Snapshot(self.store).count_episodes()}, fields {{{fields}}}>"
        )

    def _repr_html_(self) -> str | None:
        return None if self.store.reader.closed else summary_html(Snapshot(self.store))

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self.store.folder

    @property
    def capacity(self) -> int | None:
        """How many rows are kept, or `None` if all are."""
        return self.store.reader.latest().table.state.contents.capacity

    @property
    def schema(self) -> dict[str, Field]:
        """The fields by flat name. Before the first row, those that were declared."""
        self.store.reader.latest()
        return self.store.schema().fields()

    @property
    def attrs(self) -> Attrs:
        """A small, persistent mapping of JSON values."""
        return Attrs(self.store)

    def add(self, row: Any = None, /, *, stream: int = 0, **fields: Any) -> int:
        """Store one row, given as keywords, a mapping or a named tuple. Returns its id.

        Raises:
            SchemaError: A field is missing or extra, or its value does not fit.
        """
        return self.appender.add(fields if row is None else combine(row, fields), stream)

    def extend(
        self, rows: Any = None, /, *, stream: Any = 0, where: Any = None, **fields: Any
    ) -> Array:
        """Store rows that lie along axis 0, and return their ids.

        Args:
            rows: A mapping or a named tuple of fields, a list of rows, or an item of `episodes`.
                Or another buffer, or its `where` or `map`, whose rows are appended oldest first,
                with their streams and episodes.
            stream: One int, or one for each row: `range(n_envs)` is a step of a vector env.
            where: A mask of the rows to store, to leave out those that are only an autoreset.
            **fields: Arrays; or lists, for graphs, strings, JSON and ragged arrays.
        """
        if isinstance(rows, View):
            plain = isinstance(stream, int) and not stream and where is None and not fields
            if not plain or rows.query.mixed:
                raise TypeError("extend takes one buffer, not a mix, and then nothing else")
            (source,) = rows_to_copy(rows.query)
            return self.appender.copy(source, source.oldest_first(Form.STORED), keep_streams=True)
        if not isinstance(rows, list) or fields:
            rows = fields if rows is None else combine(rows, fields)
            if "_mask" in rows and np.asarray(rows["_mask"]).dtype == np.bool_:
                ids = self.appender.extend(as_rows(rows, self._field), stream, where)
                self.end_episode(stream)  # Or the next item would go on from it.
                return ids
        return self.appender.extend(rows, stream, where)

    def _field(self, name: str) -> Field:
        schema = self.store.schema()
        return schema.fields().get(name) or declaration(schema.options, name)

    def end_episode(self, stream: int | None = None) -> None:
        """Cut the open episode of one stream, or of all."""
        self.appender.end_episode(stream)

    def write(self, ids: Any, rows: Any = None, /, **fields: Any) -> None:
        """Give rows new values, all or none. They are as safe from a crash as a new row is.

        Args:
            ids: Of any shape. -1 and ids that are gone are skipped; of repeats, the last counts.
            rows: A mapping or a named tuple of fields, nested or by flat name.
            **fields: A value for each id, or one for all.

        Raises:
            SchemaError: A value does not fit, or its field cannot be written. Only numbers of one
                shape can, and not if they are compressed, an end flag, or an `X` with a `next_X`.
        """
        revising.write(self.store, ids, fields if rows is None else combine(rows, fields))

    def add_field(self, name: str, field: Field, *, fill: Any = 0) -> None:
        """Add a field of numbers of one shape, and commit. It takes no room until it is written.

        Rows hold `fill` until then. Later rows may give the field, or leave it out.

        Raises:
            SchemaError: The name is taken, the field is of another kind, or the store has no row.
        """
        revising.add_field(self.store, name, field, fill)

    def label(self, ids: Any, /, **labels: Any) -> None:
        """Set labels on these rows' episodes, open ones too. Each is a column of `episode_table`.

        Args:
            ids: The id of any row of each episode. -1 and ids that are gone are skipped.
            **labels: Bools, numbers or strings: one value, or one for each id.

        Raises:
            SchemaError: A label holds another type, or has the name of one of the table's columns.
        """
        revising.label(self.store, ids, labels)

    def drop_episodes(self, ids: Any) -> None:
        """Take these rows' episodes out of every view, count and export. Other ids do not change.

        Their rows count toward the capacity until the ring passes them. `restore` brings them
        back, and `merge` frees their space. If an open episode goes on, its new rows are dropped.
        """
        revising.drop_episodes(self.store, ids)

    def pop(self) -> dict[str, Any]:
        """Remove and return the newest row, and commit. Its id is given out again.

        Raises:
            IndexError: The buffer is empty.
            DiskReplayError: The newest row is of a dropped episode.
        """
        with self.store.editing():
            if not len(self):
                raise IndexError("pop from an empty buffer")
            version = self.store.reader.latest()
            if version.table.has_drops and self.shift(version.end - 1, 0) < 0:
                raise DiskReplayError(
                    "the newest row is of a dropped episode, so it cannot be popped; add a row "
                    "first, or leave the dropped rows behind with merge"
                )
            row = self[-1]
            self.store.pop()
        return row

    def clear(self) -> None:
        """Remove all rows, and commit. Fields, `attrs` and checkpoints stay, and ids go on."""
        self.store.clear()

    def resize(self, capacity: float | None) -> None:
        """Change the capacity, and commit. A smaller one drops the oldest rows; `None`, none."""
        self.store.resize(_capacity(capacity))

    def commit(self) -> None:
        """Make everything so far survive a loss of power."""
        self.store.commit_with(Writer.commit)

    def close(self) -> None:
        """Commit, let go of the store, and push to any mirror. Batches stay valid; views do not."""
        if not self.store.writer:
            return self.store.reader.close()
        self.appender.free_encoders()
        try:
            self.store.commit_with(Writer.close)
        finally:
            # Even after a commit that failed: the copy may then be all that lasts.
            if self.store.reader.closed and (mirror := self.mirror):
                self.mirror = None
                mirror.close()

    def push(self, target: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Make `target` a whole copy of the store as of now, sending only what it lacks.

        Other threads and processes may write meanwhile. If this is cut short, the old copy stays.

        Args:
            target: A folder, which becomes a store, or a URL that fsspec knows.
            progress: Whether to draw a bar, if stderr is a terminal.

        Raises:
            DiskReplayError: `target` holds another store, or changes that this one does not have.
            CorruptStoreError: What would be sent is damaged.
            OSError: `target` is full, or cannot be reached.
        """
        uuid = self.store.reader.latest().table.state.uuid
        if self.store.writer:
            self.commit()  # So that no loss of power here leaves the copy ahead.
        transfer.push(self.path, target, uuid=uuid, progress=progress)

    def verify(self) -> None:
        """Check every checksum, those of checkpoints included.

        Raises:
            CorruptStoreError: It names the damaged files and ids.
        """
        verify(self.store.reader)

    def episode_table(self) -> dict[str, Array]:
        """NumPy columns with an entry for each episode, in the order of `episodes()`.

        Returns:
            `id` and `last_id`, of its first and last row; `stream`; `length`; `return`, if the
            store has rewards; `ending`; `complete`, false if it is open, interrupted or partly
            evicted; and each label, with `False`, NaN or `""` for an episode that lacks it.
        """
        with self.store.lock:
            return self.store.episode_table(self.store.reader.latest(), self.store.index)

    def locate(self, ids: Any) -> dict[str, Array]:
        """Where rows lie in their episodes, as NumPy columns shaped like `ids`.

        Returns:
            `episode`, the id of its first row in the store; `stream`; `step`, the number of its
            rows before this one; and `remaining`, of those after. For an id of -1, all are -1.

        Raises:
            KeyError: An id is gone.
        """
        ids = as_integers(ids, "ids", flat=False)
        with self.store.lock:
            version = self.store.reader.latest()
            columns = self.store.index.follow(version).columns(version.table, ids.reshape(-1))
        if len(gone := ids.reshape(-1)[(columns["step"] < 0) & (ids.reshape(-1) != -1)]):
            raise KeyError(f"id {gone[0]} is gone, or was never given")
        return {name: column.reshape(ids.shape) for name, column in columns.items()}

    def shift(self, ids: Any, steps: Any) -> Array:
        """The ids `steps` rows later (or earlier) in the same episode, -1 where there is none.

        The arguments broadcast: `shift(batch.ids[:, None], range(8))` names each row of a batch
        of sequences. An id that is gone gives -1.
        """
        ids, steps = as_integers(ids, "ids", flat=False), as_integers(steps, "steps", flat=False)
        with self.store.lock:
            version = self.store.reader.latest()
            return self.store.index.follow(version).shift(version.table, ids, steps)

    def checkpoint(self, name: str | None = None) -> str:
        """Commit, and pin the rows, revisions, open episodes, priorities, `attrs` and generator.

        It copies no row. A named checkpoint stays until it is deleted or its name is used again;
        of the unnamed, the last three stay. Returns the name.
        """
        return str(self.state_dict(name)["checkpoint"])

    def checkpoints(self) -> list[str]:
        """The names of the checkpoints, oldest first."""
        return [pin.name for pin in self.store.reader.latest().table.state.checkpoints]

    def restore(self, name: str, *, continue_episodes: bool = False) -> None:
        """Return to a checkpoint, and commit. The other checkpoints stay valid.

        Open episodes are treated as on reopening, unless `continue_episodes`.

        Raises:
            KeyError: There is no such checkpoint.
        """
        self.store.restore(name, continue_episodes)

    def delete_checkpoint(self, name: str) -> None:
        """Drop a checkpoint, and free the disk space that only it held."""
        checkpoints.delete(self.store.writing(), name)

    def state_dict(self, name: str | None = None) -> dict[str, Any]:
        """Make a checkpoint, and return a few strings that refer to it."""
        generator = self.store.generator.state
        pin = self.store.commit_with(lambda writer: checkpoints.create(writer, name, generator))
        store = self.store.reader.latest().table.state.uuid
        if self.mirror:
            self.mirror.push()
        return {"store": store, "checkpoint": pin.name, "file": pin.file}

    def load_state_dict(self, state: Mapping[str, Any], *, continue_episodes: bool = False) -> None:
        """Restore the checkpoint of a `state_dict`.

        Raises:
            KeyError: It has expired, was replaced, or is of another store. Nothing has changed.
        """
        stored, name = self.store.reader.latest().table.state, state["checkpoint"]
        if state["store"] != stored.uuid:
            raise NoCheckpointError(f"the checkpoint {name!r} is of another store than {self.path}")
        if checkpoints.find(stored, name).file != state["file"]:
            raise NoCheckpointError(
                f"the checkpoint {name!r} was replaced by a later one of that name; to keep "
                "one, give it a name of its own"
            )
        self.restore(name, continue_episodes=continue_episodes)

    def _view(self, make: Callable[..., Offsets], *arguments: Any) -> View:
        """Views are kept, so that one made anew for each sample is not compiled anew."""
        try:
            return self._views[make, arguments]
        except (KeyError, TypeError):
            pass
        wanted = make(*arguments)
        if len(self._views) > _MAX_VIEWS:
            self._views.clear()
        view = self._views.get(wanted)
        if view is None:
            view = self._views[wanted] = View(Query([Part(self.store, wanted)]))
        if all(
            argument is None or isinstance(argument, int | float | str) for argument in arguments
        ):
            self._views[make, arguments] = view
        return view


def _attached(kind: type[ReplayBuffer], store: Store) -> ReplayBuffer:
    """Pickles name this function, those from version 1.0 too."""
    buffer = object.__new__(kind)
    buffer._attach(store)
    return buffer
