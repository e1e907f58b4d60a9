"""`LossyFrames`: what a writer remembers of its JPEG and video frames from call to call."""

from contextlib import suppress

import numpy as np

from diskreplay._native import append
from diskreplay.errors import CorruptStoreError
from diskreplay.fields.codec import Form
from diskreplay.fields.frame_encoder import FrameEncoder, frame_encoders
from diskreplay.fields.lossy import Frame, Lossy
from diskreplay.fields.schema import Schema
from diskreplay.storage.layout import Staging
from diskreplay.store.store import Store


class LossyFrames:
    """Encodes the frames of new rows, so that each goes on from its stream's newest row."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._encoders: tuple[Schema, list[FrameEncoder]] | None = None
        self._rewind_count = 0
        self._popped: dict[int, list[dict[str, Frame]]] = {}
        """By stream, the frames of the rows that `pop` removed, in that order."""

    def encode(self, schema: Schema, staging: Staging) -> None:
        if self._popped:
            self._put_back_popped(staging)
        if self._encoders is None or self._encoders[0] is not schema:
            self._encoders = schema, frame_encoders(schema, self._last_stored)
        encoders, rewind_count = self._encoders[1], self._store.rewind_count
        if rewind_count != self._rewind_count:
            for encoder in encoders:
                encoder.forget()
            self._rewind_count = rewind_count
        for encoder in encoders:
            encoder.encode(staging)

    def free_encoders(self) -> None:
        self._encoders = None

    def before_pop(self) -> None:
        """Keep the newest row's frames for when it is added again.

        What `pop` returns is only close to what was given, and would look like a reset.
        """
        row_range, codecs = self._store.latest(), self._store.schema().codecs
        if not (names := [name for name, codec in codecs.items() if isinstance(codec, Lossy)]):
            return
        row = self._store.read(row_range, np.array([row_range.end - 1]), names, Form.STORED)
        stream = int(row_range.table.header(row_range.end - 1)["stream"])
        self._popped.setdefault(stream, []).append({name: row[name][0] for name in names})

    def _put_back_popped(self, staging: Staging) -> None:
        for row, stream in enumerate(staging.header["stream"].tolist()):
            if popped := self._popped.get(stream):
                for name, frame in popped.pop().items():
                    given = staging.frames.get(name)  # The field may have been renamed or removed.
                    if given and np.array_equal(np.asarray(frame), given[row]):
                        staging.frames[name][row] = frame
                if not popped:
                    del self._popped[stream]

    def _last_stored(self, name: str, stream: int) -> Frame | None:
        """The frame of a stream's newest row, so that an `obs` that repeats it is stored once."""
        row_range = self._store.reader.current
        last = self._store.writing().chunk_writer.streams[stream : stream + 1, append.LAST_END] - 1
        if len(last) and row_range.first <= last[0] < row_range.end:
            with suppress(CorruptStoreError):
                frame: Frame = self._store.read(row_range, last, [name], Form.STORED)[name][0]
                return frame
        return None
