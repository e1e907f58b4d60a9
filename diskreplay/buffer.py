"""`ReplayBuffer`, the public class: opens a store, writes rows and makes views."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

from diskreplay.common.types import MAX_IDS, Array
from diskreplay.common.urls import local_path
from diskreplay.errors import DiskReplayError
from diskreplay.fields.arguments import check_count, check_seed, combine
from diskreplay.fields.field import Field
from diskreplay.fields.schema import Options
from diskreplay.mirror import transfer
from diskreplay.mirror.mirror import Mirror
from diskreplay.sampling import item_spec
from diskreplay.sampling.item_spec import ItemSpec, Keys, Pad, Stack
from diskreplay.sampling.query import Part, Query
from diskreplay.store import folders, revising
from diskreplay.store.appending import Appender
from diskreplay.store.attrs import Attrs
from diskreplay.store.snapshot import Snapshot
from diskreplay.store.store import Store, open_store
from diskreplay.store.summary import summary_html
from diskreplay.view import View

V = TypeVar("V")
_MAX_VIEWS = 64


def _capacity(given: float | None) -> int | None:
    return None if given is None else check_count(given, "capacity", 1, MAX_IDS)


class ViewKinds(Generic[V]):
    """The calls that make a buffer's views. A sharded buffer has them too."""

    @abstractmethod
    def _view(self, make: Callable[..., ItemSpec], *arguments: Any) -> V: ...

    def steps(self, stack: Stack = 1, pad: Pad = "repeat", *, keys: Keys = None) -> V:
        """A view in which an item is one row.

        Args:
            stack: Frame stacking. Above 1, `obs` and `next_obs` become `[stack, ...]`, oldest frame
                first. A mapping such as `{"obs/image": 4}` stacks the fields that it names.
            pad: What replaces frames that are evicted or before the episode's start: its earliest
                frame (`"repeat"`), or `"zeros"`.
            keys: The fields to read, each with all that is nested in it. `None` reads all.
        """
        return self._view(item_spec.steps, stack, pad, keys)

    def transitions(
        self,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: Stack = 1,
        pad: Pad = "repeat",
        *,
        keys: Keys = None,
    ) -> V:
        """A view in which an item is a transition, for a TD target.

        The target is `batch["reward"] + batch.discount * value(batch["next_obs"])`. If `next_obs`
        is not stored, it is the following row's `obs`, and a row is an item only if it has a
        following row or terminated. `stack`, `pad` and `keys` are as for `steps`.

        Args:
            n_step: How many rows an item covers, or fewer at an episode's end. `reward` is their
                discounted sum; the end flags and `next_*` fields are those of the last.
            gamma: The discount factor. `batch.discount` is `gamma ** rows`, or 0 on termination.

        Raises:
            SchemaError: The store has no reward, or no end flag.
        """
        return self._view(item_spec.transitions, n_step, gamma, stack, pad, keys)

    def sequences(
        self,
        length: int,
        burn_in: int = 0,
        partial: bool = False,
        *,
        cross_episodes: bool = False,
        stride: int = 1,
        keys: Keys = None,
    ) -> V:
        """A view in which an item is consecutive rows of an episode, `[burn_in + length, ...]`.

        Rows that do not exist are zeros, and false in `batch.mask`, which is `[B, T]`.

        Args:
            length: The rows to train on. The first of them gives the item its id.
            burn_in: The rows before those, to warm up a recurrent state.
            partial: Whether to include sequences that run past the episode's end.
            cross_episodes: Whether a sequence runs on into its stream's next episode, as in
                Dreamer. `batch.is_first` then marks the rows that start an episode.
            stride: Only every so many rows of an episode, or with `cross_episodes` of a stream,
                start a sequence. With `stride=length`, no two overlap but for their burn-in.
            keys: As for `steps`.
        """
        return self._view(
            item_spec.sequences, length, burn_in, partial, cross_episodes, keys, stride
        )

    def windows(
        self, offsets: Mapping[str, Iterable[int]], pad: Pad = "repeat", *, keys: Keys = None
    ) -> V:
        """A view in which an item is a row with some fields read at nearby steps: action chunks.

        Args:
            offsets: For each field, the steps to read, counted from the item's row, as in
                `{"obs": [-1, 0], "action": range(16)}`. The field becomes `[len(steps), ...]`, and
                `batch.masks[name]` marks the steps that lie within the episode.
            pad: What replaces the others: the episode's nearest row (`"repeat"`), or `"zeros"`.
            keys: As for `steps`.

        Raises:
            SchemaError: There is no such field, or its offsets are not a list of integers.
        """
        return self._view(item_spec.windows, offsets, pad, keys)

    def episodes(self, complete: bool = False, *, keys: Keys = None, bootstrap: bool = False) -> V:
        """A view in which an item is an episode, `[T, ...]`, with the id of its first row.

        A batch is padded with zeros to its longest episode. `batch.mask` marks the real steps.

        Args:
            complete: Whether to leave out episodes that are open, interrupted or partly evicted.
            keys: As for `steps`.
            bootstrap: Whether `obs` has `T + 1` steps, ending with the last `next_obs`.
        """
        return self._view(item_spec.episodes, complete, bootstrap, keys)


class ReplayBuffer(View, ViewKinds[View]):
    """Opens a store, adds rows to it, and makes views to sample from.

    A *store* is a folder of *rows*. A row is one step of an environment, made of named *fields*.
    Its *id* counts the rows added before it. A *stream* is one environment's rows, in order.

    A call stores all of its rows or none. Once it returns, they survive a kill of the process.
    They survive a power loss after the next commit, which starts every 2 seconds.

    A buffer is also a `View` of its rows, the same as `steps()`. Use `with`, or call `close`.

    Args:
        path: The store's folder, on a local or mounted file system. With `None`, the store is
            temporary, and `close` deletes it.
        capacity: How many rows to keep; the oldest are evicted first. With `None`, a new store
            has no limit and an existing one keeps its own.
        mode: `"a"` creates or reopens a store, `"x"` only creates one, and `"r"` only reads.
            `"w"` starts afresh: it destroys any store there, after closing a writer of this
            process. A store has one writer at a time, and any number of readers.
        checkpoint: With `mode="r"`, read the store as it was at this checkpoint, given by its
            name or as a `state_dict`. That changes nothing, and a writer may go on meanwhile.
        fields: `{name: Field(...)}`, to set what is otherwise inferred from the first row.
        roles: Your names for the fields `obs`, `next_obs`, `action`, `reward`, `terminated`,
            `truncated` and `done`, as in `{"obs": "state"}`.
        detect_resets: Whether a row starts a new episode if its `obs` is not the `next_obs` of
            the row before.
        seed: Seeds this buffer's sampling. No global generator is used.
        output: Whether batches hold `"torch"` tensors or `"numpy"` arrays.
        mirror: A folder or URL that keeps a copy of the store. If `path` is missing or older, it
            is first fetched from there. A writer then updates the copy in the background, and in
            `checkpoint`, `state_dict` and `close`, which raise if that fails.
        mirror_every: Seconds between background updates of the mirror.
        single_writer: Your word that no other job uses the mirror. Without it, a URL that cannot
            create a file atomically, such as SFTP, is refused.

    Raises:
        FileNotFoundError: The mode is `"r"`, and there is no store; or the mirror's bucket or
            parent folder does not exist.
        FileExistsError: The mode is `"x"`, and there is one; or the folder has other files only.
        StoreLockedError: Another buffer is writing to the store.
        NoCheckpointError: There is no such checkpoint.
        SchemaError: An argument contradicts what the store holds.
        CorruptStoreError: One of the store's files is damaged or missing.
        DiskReplayError: The store and its mirror each have changes that the other lacks.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        capacity: float | None = None,
        *,
        mode: Literal["a", "w", "x", "r"] = "a",
        checkpoint: str | Mapping[str, Any] | None = None,
        fields: Mapping[str, Field] | None = None,
        roles: Mapping[str, str] | None = None,
        detect_resets: bool = True,
        seed: int | None = None,
        output: Literal["torch", "numpy"] = "torch",
        mirror: str | os.PathLike[str] | None = None,
        mirror_every: float = 60,
        single_writer: bool = False,
    ) -> None:
        options = Options(dict(fields or {}), dict(roles or {}), bool(detect_resets))
        if seed is not None:
            seed = check_seed(seed)
        if checkpoint is not None and mode != "r":
            raise ValueError(
                "checkpoint= is for mode='r'; to write on from a checkpoint, open the store and "
                "call restore or load_state_dict"
            )
        folder, capacity = None if path is None else local_path(path).resolve(), _capacity(capacity)
        copy = None
        if mirror is not None:
            if mode == "w" or folder is None:
                raise ValueError(
                    "mirror= goes on from what the mirror holds, so it needs a path, and a mode "
                    "other than 'w'; to start afresh, give a new path and a new mirror"
                )
            copy = Mirror(folder, mirror, mirror_every, single_writer=single_writer)
            copy.catch_up(mode)
        self._attach(open_store(folder, capacity, mode, options, seed, output, checkpoint))
        if copy and self.store.writer:
            self.mirror: Mirror | None = copy.start(self.store)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached, (type(self), self.store)

    def _attach(self, store: Store) -> None:
        super().__init__(Query([Part(store, ItemSpec())]))
        self.store, self.appender = store, Appender(store)  # Inner API, like `query`.
        self.mirror = None  # Inner API too.
        self._views: dict[object, View] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.store.closed:
            return f"<ReplayBuffer {str(self.path)!r}, closed>"
        fields = ", ".join(f"{name!r}: {field.brief()}" for name, field in self.schema.items())
        return (
            f"<ReplayBuffer {str(self.path)!r}, {'writing' if self.store.writer else 'reading'}: "
            f"rows {len(self)}, capacity {self.capacity}, "
            f"episodes {Snapshot(self.store).count_episodes()}, fields {{{fields}}}>"
        )

    def _repr_html_(self) -> str | None:
        store = self.store
        return None if store.closed else summary_html(Snapshot(store), bool(store.writer))

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self.store.folder

    @property
    def capacity(self) -> int | None:
        """How many rows are kept, or `None` if all are."""
        return self.store.latest().capacity

    @property
    def version(self) -> str:
        """A short string that names the data, to log or to save with a model. It reads no row.

        It changes with the rows, their episodes, revisions and labels, and `attrs`; not with
        reopening, sampling or priorities. A copy by `push` or `pull` has the same one, and so has
        a checkpoint of that moment.
        """
        return self.store.version

    @property
    def schema(self) -> dict[str, Field]:
        """Each field by its flat name, such as `"obs/image"`. Before any row, those declared."""
        self.store.latest()
        return self.store.schema().fields()

    @property
    def attrs(self) -> Attrs:
        """A dict of JSON values that is kept in the store, up to 1 MiB. Reads give copies."""
        return Attrs(self.store)

    def add(self, row: Any = None, /, *, stream: int = 0, **fields: Any) -> int:
        """Store one row, and return its id. The first row fixes the names, shapes and dtypes.

        Args:
            row: The fields as a mapping or a named tuple, if they are not keywords.
            stream: The number of the environment that the row is from.
            **fields: Arrays, tensors, numbers, strings or PyG graphs, or dicts or tuples of them.

        Raises:
            SchemaError: A field is missing or extra, or its value does not fit.
            OSError: The disk is full. Nothing was stored.
        """
        return self.appender.add(fields if row is None else combine(row, fields), stream)

    def extend(
        self,
        rows: Any = None,
        /,
        *,
        stream: Any = 0,
        where: Any = None,
        new_only: bool = False,
        **fields: Any,
    ) -> Array:
        """Store many rows, all or none, and return their ids as an int64 array.

        Args:
            rows: A mapping, named tuple or data frame of fields; a list of rows; a batch of steps;
                or an item of `episodes` or `sequences`. Or another buffer, or its `where` or `map`,
                whose rows are appended oldest first, with their streams and episodes.
            stream: One int, or one for each row. For a step of a vector env, `range(n_envs)`.
            where: A bool mask of the rows to store, such as those that are not an autoreset.
            new_only: Of another buffer, take only the ended episodes whose `origin` this store
                lacks. Those that it has dropped count as there, and so do the last 100,000 copied
                ones that it has evicted. A copy of only part of a complete episode does not.
            **fields: Arrays shaped `[rows, ...]`; lists for graphs, text, JSON and ragged arrays.

        Raises:
            SchemaError: A field is missing or extra, or its values do not fit; or the other buffer
                has another `fps` or other names of dimensions.
            OSError: The disk is full.
        """
        given = rows.query if isinstance(rows, View) else rows
        return self.appender.extend_with(given, fields, stream, where, new_only)

    def end_episode(self, stream: int | None = None) -> None:
        """End the open episode of one stream, or of all. No row's end flags change."""
        self.appender.end_episode(stream)

    def write(self, ids: Any, rows: Any = None, /, **fields: Any) -> None:
        """Change fields of stored rows, all or none. This survives a crash as a new row does.

        Args:
            ids: Row ids, in any shape. -1 and evicted ids are skipped; of repeats, the last counts.
            rows: The fields as a mapping or a named tuple, nested or by flat name.
            **fields: For each field, values shaped `[*ids.shape, ...]`, or one value for all. Text,
                JSON and ragged arrays come in lists that nest as `ids` does.

        Raises:
            SchemaError: A value does not fit, or its field cannot be changed: it holds graphs or
                compressed arrays of one shape, or is an end flag. A pair that was stored as `X` and
                `next_X` must be given together, and hold text, JSON or ragged arrays.
        """
        revising.write(self.store, ids, fields if rows is None else combine(rows, fields))

    def add_field(self, name: str, field: Field, *, fill: Any = None) -> None:
        """Add a field to every row, and commit. It takes no disk space until it is written.

        Args:
            name: A new flat name, such as `"obs/embedding"`. Later rows may leave the field out.
                A part of `obs` also joins a stored `next_obs`: writing it sets that of the row
                before in the episode, so only final observations need writing there.
            field: Numbers of a fixed shape, a ragged array, `Field("str")` or `Field("json")`.
            fill: The value of a row that was not given one. By default it is zeros, an empty array,
                `""` or `None`.

        Raises:
            SchemaError: The name is taken, the field is of another kind, or the store has no row.
        """
        revising.add_field(self.store, name, field, fill)

    def rename_field(self, old: str, new: str) -> None:
        """Rename a field or a group in every row, and commit. No row is copied.

        Its `next_` twin, its role and its entry in `attrs["names"]` follow. Later rows use the
        new name.

        Raises:
            SchemaError: There is no such field, or the new name is taken or is an end flag's.
        """
        revising.rename_field(self.store, old, new)

    def remove_field(self, name: str) -> None:
        """Take a field or a group out of every row, and commit. Later rows leave it out.

        Its `next_` twin, its role and its entry in `attrs["names"]` go too. Its values stay on
        the disk until their rows are evicted; a copy made by `merge` omits them.

        Raises:
            SchemaError: There is no such field, or none of the first row's would be left.
        """
        revising.remove_field(self.store, name)

    def label(self, ids: Any, /, **labels: Any) -> None:
        """Give episodes named values, such as `success=True`, as columns of `episode_table`.

        Args:
            ids: The id of any row of each episode, ended or not. -1 and evicted ids are skipped.
            **labels: Bools, numbers or strings: one value for all, or one for each id.

        Raises:
            SchemaError: A label already holds another type, or is named like a built-in column.
        """
        revising.label(self.store, ids, labels)

    def remove_label(self, name: str, ids: Any = None) -> None:
        """Take a label off some episodes. Once none has it, its column and its type go too.

        Args:
            name: The label.
            ids: The id of any row of each episode, as for `label`. `None` is all of them.

        Raises:
            SchemaError: There is no such label.
        """
        revising.remove_label(self.store, name, ids)

    def drop_episodes(self, ids: Any) -> None:
        """Hide the episodes of these rows from every view, count and export. No id changes.

        Dropped rows count toward the capacity until they are evicted. A copy made by `merge`
        omits them. Later rows of a dropped episode are dropped too.
        """
        revising.drop_episodes(self.store, ids)

    def undrop_episodes(self, ids: Any) -> None:
        """Bring back the dropped episodes of these rows, with their labels and priorities."""
        revising.undrop_episodes(self.store, ids)

    def pop(self) -> dict[str, Any]:
        """Remove and return the newest row, and commit. The next row added gets its id.

        Raises:
            IndexError: The buffer is empty.
            DiskReplayError: The newest row is in a dropped episode.
        """
        with self.store.editing():
            if not len(self):
                raise IndexError("pop from an empty buffer")
            row_range = self.store.latest()
            if row_range.table.has_drops and self.shift(row_range.end - 1, 0) < 0:
                raise DiskReplayError(
                    "the newest row is of a dropped episode, so it cannot be popped; add a row "
                    "first, or bring the episode back with undrop_episodes"
                )
            row = self[-1]
            self.appender.frames.before_pop()
            self.store.pop()
        return row

    def clear(self) -> None:
        """Remove all rows, and commit. Fields, `attrs` and checkpoints stay; no id is reused."""
        self.store.clear()

    def resize(self, capacity: float | None) -> None:
        """Change the capacity, and commit. A smaller one evicts old rows; `None` is no limit."""
        self.store.resize(_capacity(capacity))

    def commit(self) -> None:
        """Sync to disk, so that every change so far survives a power loss."""
        self.store.commit()

    def close(self) -> None:
        """Commit, release the store, and update any mirror. Batches stay usable; views do not."""
        self.appender.frames.free_encoders()
        self.store.close()

    def push(
        self, target: str | os.PathLike[str], *, single_writer: bool = False, progress: bool = False
    ) -> None:
        """Make `target` a copy of the store as it is now, sending only what it lacks.

        Other threads and processes may write meanwhile. If this is cut short, the old copy stays.

        Args:
            target: A folder, which becomes a store, or an fsspec URL such as `s3://bucket/run`.
            single_writer: Your word that no other job uses the target. Without it, a URL that
                cannot create a file atomically, such as SFTP, is refused.
            progress: Whether to draw a progress bar, if stderr is a terminal.

        Raises:
            DiskReplayError: `target` holds another store, or changes that this one does not have.
            CorruptStoreError: What would be sent is damaged.
            OSError: `target` is full, or cannot be reached.
        """
        self.store.latest()  # It raises if the store is closed, or was replaced.
        if self.store.checkpoint:
            raise DiskReplayError(
                "a push copies the whole store, with its checkpoints, so open it without "
                "checkpoint=; to copy only what this checkpoint holds, use merge"
            )
        if self.store.writer:
            self.commit()  # So that no loss of power here leaves the copy ahead.
        uuid = self.store.uuid
        transfer.push(self.path, target, uuid=uuid, single_writer=single_writer, progress=progress)

    def verify(self) -> None:
        """Check every checksum in the store and its checkpoints. Sampling does not check them.

        Raises:
            CorruptStoreError: Something is damaged. The message names the files and the row ids.
        """
        folders.verify_store(self.store)

    def checkpoint(self, name: str | None = None) -> str:
        """Commit, and record the present state so that `restore` can return to it.

        That is the rows, their revisions and labels, open episodes, priorities, `attrs` and
        the sampling generator. No row is copied, but the rows stay on disk after their eviction.

        Args:
            name: A checkpoint stays until it is deleted or its name is used again. But a store
                with a capacity keeps only the last three that were made with no name.

        Returns:
            The checkpoint's name.
        """
        return str(self.state_dict(name)["checkpoint"])

    def checkpoints(self) -> list[str]:
        """The names of the checkpoints, oldest first."""
        return folders.checkpoint_names(self.store)

    def restore(self, name: str, *, continue_episodes: bool = False) -> str | None:
        """Return to a checkpoint, and commit. The other checkpoints stay valid, later ones too.

        What this discards is first kept as a checkpoint whose name starts with `before-`, unless
        one holds it already. In a store with a capacity, that expires after as many more rows.

        Args:
            name: What `checkpoint` returned.
            continue_episodes: Whether episodes that were open go on in a store that has no
                `next_obs`. Pass `True` if you restored the environments too.

        Returns:
            The name of the `before-` checkpoint, if one was made.

        Raises:
            NoCheckpointError: There is no such checkpoint.
        """
        return self.store.restore(name, continue_episodes)

    def delete_checkpoint(self, name: str) -> None:
        """Delete a checkpoint, and free the disk space that only it held."""
        self.store.delete_checkpoint(name)

    def state_dict(self, name: str | None = None) -> dict[str, Any]:
        """Make a `checkpoint`, and return a few strings that refer to it, to save with a model."""
        state = self.store.make_checkpoint(name)
        if self.mirror:
            self.mirror.push()
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, continue_episodes: bool = False) -> None:
        """`restore` the checkpoint that a `state_dict` refers to.

        Raises:
            NoCheckpointError: It is gone, was replaced, or is of another store. Nothing changed.
        """
        self.store.restore(state, continue_episodes)

    def _view(self, make: Callable[..., ItemSpec], *arguments: Any) -> View:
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
    """An unpickled buffer, on a store that is already open."""
    buffer = object.__new__(kind)
    buffer._attach(store)
    return buffer
