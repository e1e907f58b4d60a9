"""`Appender`: checks rows, encodes them and hands them to the writer."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from diskreplay._native import lookup
from diskreplay.batch import Batch
from diskreplay.batch.fetching import fetched
from diskreplay.batch.unpadding import Episode, Unpadded, unpadded
from diskreplay.common.types import MAX_STREAMS, Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields import written
from diskreplay.fields.arguments import check_mask, check_stream, check_streams, combine, has_rows
from diskreplay.fields.codec import Form
from diskreplay.fields.declarations import declaration, inherited
from diskreplay.fields.encoding import STEP_ROWS, Encoder
from diskreplay.fields.field import Field
from diskreplay.fields.frame_encoder import frame_encoders
from diskreplay.fields.inference import infer, with_usual_roles
from diskreplay.fields.meaning import shared_meaning, with_meaning
from diskreplay.fields.mistakes import Autoresets, UnflaggedResets, refuse_padded, refuse_zipped
from diskreplay.fields.roles import FLAGS
from diskreplay.fields.schema import Schema
from diskreplay.sampling.columns import IS_OPEN, origins
from diskreplay.sampling.query import Part, Query
from diskreplay.sampling.table import Table
from diskreplay.storage.entries import Change
from diskreplay.storage.layout import ENDED, FIRST, INTERRUPTS, LINKED, PARTIAL, TERMINATED, Staging
from diskreplay.storage.log import ORIGIN
from diskreplay.store import revising
from diskreplay.store.frames import LossyFrames
from diskreplay.store.source import Piece, Source, rows_to_copy
from diskreplay.store.store import Store


class Appender:
    """Without a writer, as in a forked child, every call refuses."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._encoder: Encoder | None = None
        self._last_streams: tuple[object, Array, int] | None = None
        self.frames = LossyFrames(store)
        self.check_copy: Callable[[Part], None] | None = None
        """An adapter's own check of a view, before its rows are appended."""
        self._trusted = False
        self._resets, self._autoresets = UnflaggedResets(), Autoresets()
        if store.writer:
            store.writer.on_reset = self._resets.count

    def trust(self) -> None:
        """For a caller that knows its rows' roles, parts and resets: none is guessed or doubted."""
        self._trusted = True
        self._resets.ignore()

    def add(self, row: Any, stream: Any, flags: int = 0) -> int:
        """Store one row, with any more header `flags`."""
        writer = self._store.writer or self._store.writing()
        if type(stream) is not int or not 0 <= stream < MAX_STREAMS:
            stream = check_stream(stream)
        with writer.lock:
            # Taken while in use, or an `add` in a signal handler would mix its row with this one.
            encoder, self._encoder, changes = self._encoder, None, None
            if writer.reader.current.table.schema_version or (
                encoder and encoder.schema.is_revised
            ):
                schema = self._store.schema()
                encoder = _if_current(encoder, schema)
                row, added = written.split_added(schema, row)
                changes = written.new_rows(schema, added, writer.reader.current.end, ())
            is_new = encoder is None
            encoder = encoder or self._new_encoder(row, None, {})
            staging = encoder.row(row, stream)
            if flags:
                staging.header["flags"] |= flags
            if staging.frames:
                self.frames.encode(encoder.schema, staging)
            if is_new:
                self._fix(encoder.schema)
            if changes:
                end = writer.append_revised(staging, stream, changes)
            else:
                end = writer.append(staging, stream)
            self._encoder = encoder
        return end - 1

    def extend_with(
        self, rows: Any, fields: dict[str, Any], stream: Any, where: Any, new_only: bool = False
    ) -> Array:
        """Whatever `ReplayBuffer.extend` takes, with a view given as its query."""
        if isinstance(rows, Query):
            plain = isinstance(stream, int) and not stream and where is None and not fields
            if not plain or rows.mixed:
                raise TypeError("extend takes one buffer, not a mix, and then nothing else")
            if self.check_copy:
                self.check_copy(rows.parts[0])
            if not new_only:
                return self._append_store(*rows_to_copy(rows))
            with self._store.write_lock:  # Or two threads could find the same episodes lacking.
                return self._append_store(*rows_to_copy(self._lacking(rows)))
        if new_only:
            raise TypeError("new_only is for extending with another buffer, or a view of its rows")
        rows, fields, stream, where = fetched(rows, fields, stream, where)
        if isinstance(rows, list) and not fields:
            return self.extend(rows, stream, where)
        given, rows = rows, fields if rows is None else combine(rows, fields)
        if type(given) is Batch or "_mask" in rows or "_lengths" in rows:
            if isinstance(given, Batch | Episode):  # A copy keeps what they know of their rows.
                rows = copy(given)
                rows.update(fields)
            read = unpadded(rows, self._field)
            return self.extend(read.rows, stream, where, read=read)
        return self.extend(rows, stream, where)

    def extend(
        self,
        rows: Any,
        stream: Any,
        where: Any,
        flags: Array | None = None,
        read: Unpadded | None = None,
    ) -> Array:
        """Store many rows.

        Args:
            flags: More header flags, such as `FIRST`, for each row that `where` keeps.
            read: What else is known of rows that a view gave.
        """
        writer = self._store.writing()
        mask = None if where is None else check_mask(where)
        streams, highest = self._streams(stream)
        with writer.lock:
            encoder, self._encoder = self._encoder, None  # As in `add`.
            schema, added = self._store.schema(), None
            encoder = _if_current(encoder, schema)
            if schema.added:
                rows, added = written.split_added(schema, rows)
            if not encoder and (schema.fixed or (has_rows(rows) and (mask is None or mask.any()))):
                first = 0 if schema.fixed or mask is None else int(mask.argmax())
                encoder = self._new_encoder(rows, first, read.ragged if read else {})
            if not encoder or not (staging := encoder.rows(rows, streams, mask)).count:
                self._store.latest()  # Raises if it is closed.
                return np.empty(0, np.int64)
            if not self._trusted and not read:
                if not schema.fixed:
                    refuse_zipped(encoder.schema, rows, staging.count)
                if encoder.schema.ragged:
                    refuse_padded(encoder.schema, encoder.columns(rows))
                if streams.ndim:
                    columns = partial(encoder.columns, rows)
                    self._autoresets.check(encoder.schema, columns, staging, mask)
            if flags is not None:
                staging.header["flags"] |= flags.astype(np.uint8)
            if read and read.starts is not None:
                _set_apart(staging.header, read.starts, read.complete, mask)
            if staging.frames:
                self.frames.encode(encoder.schema, staging)
            if not schema.fixed:
                self._fix(encoder.schema)
            given, start = (
                (staging.count if mask is None else len(mask),),
                writer.reader.current.end,
            )
            if changes := added and written.new_rows(schema, added, start, given, mask):
                end = writer.append_revised(staging, highest, changes)
            else:
                end = writer.append(staging, highest)
            if read and read.starts is not None:  # Or the next row would go on from the item.
                writer.write_metadata(ended=np.unique(staging.header["stream"]).tolist())
            self._encoder = encoder
        return np.arange(end - staging.count, end)

    def _new_encoder(self, rows: Any, position: int | None, ragged: dict[str, Field]) -> Encoder:
        """For the store's fields or, if it has none, for those of a first row."""
        if (schema := self._store.schema().base).fixed:
            return Encoder(schema)
        options = replace(schema.options, declared={**schema.options.declared, **ragged})
        if not self._trusted:
            options = with_usual_roles(options, rows, position)
        return Encoder(infer(options, rows, position))

    def _field(self, name: str) -> Field:
        schema = self._store.schema()
        codec = schema.codecs.get(name)
        return codec.field if codec else declaration(schema.options, name)

    def _streams(self, given: Any) -> tuple[Array, int]:
        """The streams, and the highest. A vector env repeats its own, so the last are cached."""
        key: object = given if type(given) in (int, range) else None
        if type(given) is np.ndarray and given.size <= STEP_ROWS:
            key = given.dtype, given.shape, given.tobytes()
        last = self._last_streams
        if key is None or last is None or key != last[0]:
            streams = check_streams(given).copy()
            last = self._last_streams = key, streams, int(streams.max(initial=0))
        return last[1:]

    def _lacking(self, query: Query) -> Query:
        """Narrowed to the ended episodes whose origins are not here, dropped or lately evicted.

        A copy that lacks rows, as one of an open episode does, stands for no complete one.
        """
        with self._store.lock:
            row_range = self._store.latest()
            stored = lookup.copy_records(self._store.index.refresh(row_range).changed_since())
        own, filters = origins(row_range, stored), query.parts[0].filters
        known, fragments = set(own.tolist()), set[bytes]()
        if not (filters.rows or filters.since or filters.newest):  # Or no copy may be complete.
            lacks_rows = stored["lacks"] & (lookup.NO_START | lookup.NO_END) != 0
            fragments = known - set(own[~lacks_rows].tolist())
        if label := row_range.table.log and row_range.table.log.newest().labels.get(ORIGIN):
            known.update(label.columns()[1].tolist())

        def is_new(table: Table) -> Array:
            pairs = zip(table.read(ORIGIN).tolist(), table.read("complete"), strict=True)
            lacks = [o not in known or (complete and o in fragments) for o, complete in pairs]
            return np.asarray(lacks & ~table.read(IS_OPEN))

        return query.narrowed(is_new, None, None, None)

    def _append_store(self, source: Source) -> Array:
        """The store gets the source's `fps` and `names`, to check later sources against."""
        writer = self._store.writing()
        with writer.lock:
            attrs, schema = writer.reader.latest().attrs, self._store.schema()
            if not source.rows:
                return np.empty(0, np.int64)
            own = schema.options.roles
            source = source.with_roles(
                own if schema.fixed else {**source.schema.options.roles, **own}
            )
            fields = source.schema.codecs
            meaning = shared_meaning(
                [(self._store.folder, attrs, fields), (source.folder, source.attrs, fields)],
                "correct the attrs that are wrong, or make the rows alike with a map and join the "
                "stores with merge(attrs=)",
            )
            if not writer.chunk_writer.cursor().chunk:  # Fields that a failed call has fixed.
                for name, codec in schema.codecs.items():
                    if str(held := codec.field.dtype) != str(fields.get(name, codec).field.dtype):
                        raise SchemaError(
                            f"a call that failed has fixed field {name!r} as {held}, and these "
                            "rows have another dtype; start the empty store afresh with mode='w'"
                        )
            ids = self.copy(source, source.oldest_first(Form.STORED), keep_streams=True)
            if (joined := with_meaning(attrs, meaning)) != attrs:
                writer.write_metadata(attrs=joined)
            return ids

    def copy(self, source: Source, pieces: Iterator[Piece], *, keep_streams: bool) -> Array:
        """Append pieces of a source, all or none, with their episodes, each as complete as it was.

        Without `keep_streams` they go to stream 0. An episode that is open in a stream that gets
        rows is interrupted.
        """
        writer = self._store.writing()
        with writer.lock:
            schema, start = self._store.schema(), writer.reader.latest().end
            if (head := next(pieces, None)) is None:
                return np.empty(0, np.int64)
            if not schema.fixed:
                rows = trees.fill(source.schema.tree, head.rows)
                schema = infer(inherited(schema.options, source.schema), rows, 0)

            # A copy's rows cannot be looked up until it ends, so it has its own frame encoders.
            self.frames.free_encoders()
            end, for_frames, begun = start, frame_encoders(schema.base), set[int]()
            ends_alike = all(schema.roles[role] == source.schema.roles[role] for role in FLAGS)

            def stage(piece: Piece) -> tuple[Staging, list[Change]]:
                nonlocal end
                streams = piece.streams if keep_streams else np.array(0)
                # An encoder for each, since the writer holds two pieces at a time.
                encoder = Encoder(schema.base, copying=True)
                rows, added = written.split_added(
                    schema, trees.fill(source.schema.tree, piece.rows)
                )
                staging = encoder.rows(rows, streams)
                flags, firsts = staging.header["flags"], np.flatnonzero(piece.firsts)
                flags |= np.where(piece.firsts, FIRST, LINKED).astype(np.uint8)
                flags[piece.partial] |= PARTIAL
                if piece.ends is not None and ends_alike:  # Its flag may have been removed.
                    flags[:] = flags & ~np.uint8(ENDED | TERMINATED) | piece.ends
                numbers, places = np.unique(staging.header["stream"][firsts], return_index=True)
                for stream, row in zip(numbers.tolist(), firsts[places].tolist(), strict=True):
                    if stream not in begun:
                        flags[row] |= INTERRUPTS
                        begun.add(stream)
                for frame_encoder in for_frames:
                    frame_encoder.encode(staging)
                changes = written.new_rows(schema, added, end, (staging.count,))
                for name, (labelled, values) in piece.labels.items():
                    changes += revising.label_changes(end + labelled, {name: values})
                end += staging.count
                return staging, changes

            staged = stage(head)
            self._fix(schema)
            revising.allow_labels(writer, source.labels(source.episodes.addresses[:1]))
            # Only `next_obs` can show whether the next row goes on from these.
            goes_on = keep_streams and schema.layout.compares
            left_open = source.open_streams() if goes_on else set()
            writer.append_pieces(chain([staged], map(stage, pieces)), left_open)
            return np.arange(start, writer.reader.current.end)

    def end_episode(self, stream: Any) -> None:
        streams = None if stream is None else check_streams(stream).reshape(-1).tolist()
        self._store.writing().write_metadata(ended=streams)

    def _fix(self, schema: Schema) -> None:
        """Make the schema of a first row the store's, once that row has passed its checks."""
        if not self._store.schema().fixed:
            self._store.writing().edit(lambda state: replace(state, schema=schema.plain()))


def _if_current(encoder: Encoder | None, schema: Schema) -> Encoder | None:
    """The encoder, unless the fields have changed. A first row's has a schema of its own."""
    if encoder and (schema.is_revised or encoder.schema.is_revised):
        return encoder if encoder.schema is schema.base else None
    return encoder


def _set_apart(header: Array, starts: Array, complete: bool | None, where: Array | None) -> None:
    """Make each unbroken run of an item's rows an episode.

    Only an end flag completes one, unless the item says whether it is `complete`.
    """
    kept = np.arange(len(starts)) if where is None else np.flatnonzero(where)
    is_known = complete is not None and len(kept) == len(starts)
    flags, starts = header["flags"], starts[kept] & (complete is not False)
    breaks = (np.diff(kept) != 1) | (np.diff(header["stream"]) != 0) | starts[1:]
    firsts, lasts = np.append(True, breaks), np.append(breaks, True)
    flags[firsts] |= FIRST | INTERRUPTS
    lasts[-1] = not (is_known and complete)
    flags[(firsts & ~starts) | (lasts & (flags & ENDED == 0))] |= PARTIAL
