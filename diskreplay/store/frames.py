"""`LossyFrames`: what a writer remembers of its JPEG and video frames from call to call."""

from collections import deque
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

_POPPED_BYTES = 64 << 20
_FRAME_OVERHEAD = 512  # About what a frame's Python objects take, in bytes.
Frames = dict[str, Frame]
"""Those of one row, by flat name."""


class LossyFrames:
    """Encodes the frames of new rows, so that each goes on from its stream's newest row."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._encoders: tuple[Schema, list[FrameEncoder]] | None = None
        self._rewind_count = 0
        self._popped: dict[int, deque[Frames]] = {}
        """By stream, the frames of the rows that `pop` removed, in that order."""
        self._popped_bytes = 0

    def encode(self, schema: Schema, staging: Staging) -> None:
        if self._popped:
            self._put_back_popped(staging)
        if self._encoders is None or self._encoders[0] is not schema:
            self._encoders = schema, frame_encoders(schema, self._last_stored)
        encoders, rewind_count = (
            self._encoders[1],
            self._store.reader.current.table.state.rewind_count,
        )
        if rewind_count != self._rewind_count:
            for encoder in encoders:
                encoder.forget()
            self._rewind_count = rewind_count
        for encoder in encoders:
            encoder.encode(staging)

    def free_encoders(self) -> None:
        self._encoders = None

    def before_pop(self) -> None:
        """Keep the newest row's frames for when it is added again, up to `_POPPED_BYTES` in all.

        What `pop` returns is only close to what was given, and would look like a reset.
        """
        row_range, codecs = self._store.latest(), self._store.schema().codecs
        if not (names := [name for name, codec in codecs.items() if isinstance(codec, Lossy)]):
            return
        row = self._store.read(row_range, np.array([row_range.end - 1]), names, Form.STORED)
        stream = int(row_range.table.header(row_range.end - 1)["stream"])
        frames = {name: row[name][0] for name in names}
        self._popped.setdefault(stream, deque()).append(frames)
        self._popped_bytes += _size(frames)
        while self._popped and self._popped_bytes > _POPPED_BYTES:
            self._take(max(self._popped, key=lambda own: len(self._popped[own])), oldest=True)

    def _take(self, stream: int, *, oldest: bool = False) -> Frames:
        popped = self._popped[stream]
        frames = popped.popleft() if oldest else popped.pop()
        if not popped:
            del self._popped[stream]
        self._popped_bytes -= _size(frames)
        return frames

    def _put_back_popped(self, staging: Staging) -> None:
        for row, stream in enumerate(staging.header["stream"].tolist()):
            if stream in self._popped:
                for name, frame in self._take(stream).items():
                    if np.array_equal(np.asarray(frame), staging.frames[name][row]):
                        staging.frames[name][row] = frame

    def _last_stored(self, name: str, stream: int) -> Frame | None:
        """The frame of a stream's newest row, so that an `obs` that repeats it is stored once."""
        row_range = self._store.reader.current
        last = self._store.writing().chunk_writer.streams[stream : stream + 1, append.LAST_END] - 1
        if len(last) and row_range.first <= last[0] < row_range.end:
            with suppress(CorruptStoreError):
                frame: Frame = self._store.read(row_range, last, [name], Form.STORED)[name][0]
                return frame
        return None


def _size(frames: Frames) -> int:
    return sum(_FRAME_OVERHEAD + sum(map(len, frame.packets)) for frame in frames.values())
