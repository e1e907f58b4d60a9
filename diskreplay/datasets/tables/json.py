"""JSON Lines, RLlib's lines of batches, and a JSON list of steps.

jiter parses them. Unlike pyarrow, orjson and msgspec, it takes the NaN and Infinity that Python
writes and also keeps every integer exact.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import methodcaller
from typing import IO, Any

import jiter
import pyarrow as pa
import pyarrow.compute as pc

from diskreplay.datasets.checks import MAX_ROW_BYTES, IncompleteError, check_limits
from diskreplay.datasets.columns import SLAB_BYTES
from diskreplay.datasets.tables.arrow import Problems, column_errors, converted
from diskreplay.errors import DatasetError

_BLOCKS_IN_BATCH = 64
_FORMS = (
    "save one step's object on each line, as DataFrame.to_json(orient='records', lines=True) does, "
    f"or one list of steps of up to {MAX_ROW_BYTES >> 20} MiB"
)


def read(stream: IO[str], is_list: bool, problems: Problems) -> Iterator[Any]:
    """Batches of a few megabytes, each made of blocks that have the same types."""
    blocks = enumerate(_typed(stream, is_list, problems))
    for _, run in groupby(blocks, lambda pair: (pair[0] // _BLOCKS_IN_BATCH, pair[1].schema)):
        yield from pa.Table.from_batches([block for _, block in run]).combine_chunks().to_batches()


def _typed(stream: IO[str], is_list: bool, problems: Problems) -> Iterator[Any]:
    """Each block is typed by itself, since a column of zeros may go on with floats."""
    start, clocks = 0, dict[str, Any]()
    for steps in _parsed([stream.read(MAX_ROW_BYTES)], 1) if is_list else _blocks(stream):
        steps = [step if isinstance(step, dict) else _numbered(step) for step in steps]
        members = list(_members("", steps))
        arrays = [pa.nulls(len(steps))] * len(members)
        for place, (name, cells) in enumerate(members):
            with column_errors(name, problems):
                array = converted(_array, cells, start)
                # The first block says whether a column's text is times, of which "" is missing.
                if array.type == "string" and (clock := clocks.setdefault(name, _clock(array))):
                    times = pc.if_else(pc.equal(array, ""), None, array)
                    array = converted(methodcaller("cast", clock), times, start)
                arrays[place] = array
        yield pa.record_batch(arrays, [name for name, _ in members])
        start += len(steps)


def _numbered(step: Any) -> dict[int, Any]:
    if not isinstance(step, list):
        raise DatasetError(f"{step!r:.40} is no step; {_FORMS}")
    return dict(enumerate(step))


def _blocks(stream: IO[str]) -> Iterator[list[Any]]:
    """The steps of a block of lines at a time. Larger ones keep the garbage collector busy."""
    first = 1
    while text := stream.read(SLAB_BYTES // _BLOCKS_IN_BATCH) + stream.readline(MAX_ROW_BYTES):
        parsed = _parsed(lines := text.split("\n"), first)
        yield [step for line in parsed for step in _steps(line)] if "Batch" in text else parsed
        first += len(lines) - 1


def _parsed(lines: list[str], first: int) -> list[Any]:
    """The value of each line that is not blank."""
    values = []
    for number, line in enumerate(lines, first):
        try:
            if line and not line.isspace():
                values.append(jiter.from_json(line.encode(), catch_duplicate_keys=True))
        except ValueError as error:
            what = "the list" if "\n" in line else f"line {number}"
            is_cut = number == first + len(lines) - 1  # No newline follows it.
            kind = IncompleteError if is_cut else DatasetError
            raise kind(f"{what} is not valid JSON ({error}); {_FORMS}") from error
    return values


def _steps(line: Any) -> list[Any]:
    """A line is a step, or RLlib's batch with a list for each column."""
    kind = line.get("type") if isinstance(line, dict) else None
    if kind == "MultiAgentBatch":
        raise DatasetError("these are RLlib's multi-agent batches; record one policy's")
    if kind != "SampleBatch":
        return [line]
    del line["type"]
    count = max((len(values) for values in line.values() if isinstance(values, list)), default=0)
    for key, values in line.items():
        if not isinstance(values, list) or len(values) != count:
            # Text is a pickle, whose start is enough to know it by.
            line[key] = [values[:100] if isinstance(values, str) else None] * count
    return [dict(zip(line, step, strict=True)) for step in zip(*line.values(), strict=True)]


def _members(prefix: str, objects: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each key's cells, with the members of an object as `a/b`."""
    for key in dict.fromkeys(chain.from_iterable(objects)):
        name, cells = f"{prefix}{key}", [own.get(key) for own in objects]
        check_limits(0, name)
        if not all(isinstance(cell, dict | None) for cell in cells):
            yield name, cells
        elif any(cells):
            yield from _members(f"{name}/", [cell or {} for cell in cells])
        else:
            yield name, [None] * len(cells)


def _array(cells: list[Any]) -> Any:
    try:
        return pa.array(cells)
    except OverflowError:
        return pa.array(cells, pa.uint64())


def _clock(texts: Any) -> Any:
    """The type of timestamp that all these are, if any."""
    for kind in pa.timestamp("ns"), pa.timestamp("ns", "UTC"):
        with suppress(pa.ArrowInvalid):
            return texts.cast(kind).type
    return None
