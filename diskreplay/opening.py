"""Opens a store in one of the three modes, and closes it when its last user lets go."""

import os
import weakref
from dataclasses import replace
from pathlib import Path

from diskreplay.errors import SchemaError
from diskreplay.fields.inference import merge_options
from diskreplay.fields.schema import Options, Schema
from diskreplay.storage.folder import lock_for_writing
from diskreplay.storage.reader import Reader
from diskreplay.storage.writer import Writer
from diskreplay.views.source import Source


def open_store(
    folder: Path, capacity: int | None, mode: str, options: Options, seed: int | None, output: str
) -> Source:
    if mode not in ("a", "x", "r"):
        raise ValueError(f"mode must be 'a', 'x' or 'r', got {mode!r}; no mode destroys data")
    if output not in ("torch", "numpy"):
        raise ValueError(f"output must be 'torch' or 'numpy', got {output!r}")
    if mode == "r":
        source = Source(Reader(folder), seed, output)
        _check(source, capacity, options)
        return source
    lock = lock_for_writing(
        folder, exist_ok=mode == "a", capacity=capacity, schema=Schema(options).plain()
    )
    try:
        source = Source(Reader(folder), seed, output)
        options, schema = _check(source, capacity, options), source.schema()
        source.writer = writer = Writer(source.reader, lock, schema.layout, source.priorities)
        source.priorities.writing = True
        if options != schema.options:
            writer.edit(lambda state: replace(state, schema=Schema(options).plain()))
        if not schema.has_next_obs:
            writer.note(ended=None)  # Nothing could show whether the next row goes on from these.
        weakref.finalize(source, _close_abandoned, writer, os.getpid())
        writer.background.start()
    except BaseException:
        lock.release()
        raise
    return source


def _check(source: Source, capacity: int | None, options: Options) -> Options:
    stored = source.reader.current.table.state.contents.capacity
    if capacity not in (None, stored):
        raise SchemaError(
            f"{source.reader.folder} has capacity {stored}, not {capacity}; open it with "
            f"capacity=None, and call resize({capacity}) to change it"
        )
    return merge_options(source.schema(), options)


def _close_abandoned(writer: Writer, pid: int) -> None:
    # Not on this thread: the collector may have stopped it anywhere, with any lock held.
    if os.getpid() == pid:
        writer.background.close()
