"""`FrameEncoder`: encodes the frames of one lossy field and its `next_` twin, stream by stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.lossy import Frame, Frames, Lossy, digest_of, pixels_of
from diskreplay.fields.schema import Schema
from diskreplay.storage.layout import ENDED, FIRST, Staging

MAX_ENCODERS = 64
_IDLE_FRAMES = 1024
_KEPT_FRAMES = 256
LastStored = Callable[[str, int], Frame | None]
"""The frame that a field has in the newest row of a stream."""


@dataclass
class _Group:
    """An encoder, and the packets since its key frame."""

    encoder: Any
    packets: tuple[bytes, ...]
    used: int
    """How many frames had been encoded in all when it got its last."""


class FrameEncoder:
    """An `obs` that repeats the `next_obs` before it gets the same packets, and so the same pixels.

    With `last_stored` it keeps the newest frames of a few streams, and looks the others up.
    """

    def __init__(self, codecs: list[Lossy], last_stored: LastStored | None) -> None:
        self._codecs, self._codec, self._last_stored = codecs, codecs[0], last_stored
        self._latest: dict[int, Frame] = {}
        self._groups: dict[int, _Group] = {}
        """The groups that can take more frames, by stream, the longest idle first."""
        self._spare: list[Any] = []
        self._count = 0

    def encode(self, staging: Staging) -> None:
        columns = [staging.frames.pop(codec.name) for codec in self._codecs]
        if not all(isinstance(column, Frames) for column in columns):
            columns = [list(column) for column in columns]
            self._encode_in_place(columns, staging.header)
        for codec, column in zip(self._codecs, columns, strict=True):
            codec.put(staging, column)

    def _encode_in_place(self, columns: list[Any], header: Array) -> None:
        streams, flags = header["stream"], header["flags"].tolist()
        # Stream by stream, so that few groups are open at once.
        for row in np.argsort(streams, kind="stable").tolist():
            stream = int(streams[row])
            before = self._latest.pop(stream, None)
            before = None if flags[row] & FIRST else before
            for column in columns:
                if not isinstance(image := column[row], Frame):
                    digest = digest_of(image)
                    if column is not columns[-1] and not (before and before.digest == digest):
                        before = self._stored(stream, digest)
                    if before and before.digest == digest:
                        column[row] = before
                    else:
                        column[row] = Frame(self._codec, digest, self._pack(stream, image, before))
                before = column[row]
            if flags[row] & ENDED:
                self._close(stream)
            elif before:
                self._latest[stream] = before
                if self._last_stored and len(self._latest) > _KEPT_FRAMES:
                    del self._latest[next(iter(self._latest))]

    def forget(self) -> None:
        """Call when rows were taken back: the newest frames may have gone with them."""
        self._latest.clear()

    def _stored(self, stream: int, digest: int) -> Frame | None:
        """The `next_obs` of the stream's newest row, if it has this digest."""
        frame = self._last_stored(self._codecs[-1].name, stream) if self._last_stored else None
        return frame if frame and frame.digest == digest else None

    def _pack(self, stream: int, image: Array, before: Frame | None) -> tuple[bytes, ...]:
        # An encoder is on no list while in use: one that is interrupted is not used again.
        group = self._groups.pop(stream, None)
        earlier = group.packets if group and before and group.packets == before.packets else ()
        encoder = group.encoder if group else self._encoder()
        packets = (*earlier, encoder.encode(pixels_of(image), key=not earlier))
        self._count += 1
        self._groups[stream] = _Group(encoder, packets, self._count)
        if len(packets) == self._codec.group:
            self._close(stream)
        return packets

    def _close(self, stream: int) -> None:
        if group := self._groups.pop(stream, None):
            self._spare.append(group.encoder)

    def _encoder(self) -> Any:
        if len(self._groups) == MAX_ENCODERS:
            # Streams take turns, so the one that has waited longest is next, unless it has stopped.
            oldest, *_, newest = self._groups
            has_stopped = self._count - self._groups[oldest].used > _IDLE_FRAMES
            self._close(oldest if has_stopped else newest)
        if self._spare:
            return self._spare.pop()
        return self._codec.library.Encoder(self._codec.pixel_shape, self._codec.field.quality)


def frame_encoders(schema: Schema, last_stored: LastStored | None = None) -> list[FrameEncoder]:
    """One for each lossy field that is not the `next_` twin of another."""
    lossy = {name: codec for name, codec in schema.codecs.items() if isinstance(codec, Lossy)}
    twins = schema.sharing
    return [
        FrameEncoder([codec, lossy[twins[name]]] if name in twins else [codec], last_stored)
        for name, codec in lossy.items()
        if name not in twins.values()
    ]
