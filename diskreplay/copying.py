"""`merge` and `split`, which copy episodes into new stores."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.advice import option
from diskreplay.common.progress import progress_bar
from diskreplay.common.types import Array
from diskreplay.common.urls import local_path
from diskreplay.errors import DatasetError, NotEnoughDataError, SchemaError
from diskreplay.fields.arguments import check_output
from diskreplay.fields.codec import Form
from diskreplay.fields.declarations import declaration, inherited
from diskreplay.fields.field import LOSSY, Compress, Field, check_compress, compressed
from diskreplay.fields.meaning import shared_meaning, with_meaning
from diskreplay.fields.schema import Options
from diskreplay.store.atomic import staged
from diskreplay.store.source import Piece, Source, rows_to_copy
from diskreplay.view import View

Sourced = View | str | os.PathLike[str]
"""What a copy reads: a buffer, a view of its rows, or the path of a store."""
Choice = list[tuple[Source, Array]]
"""Sources, each with the positions of the episodes to take from it."""


def _sources(given: Sourced) -> list[Source]:
    """The rows that a view, or the store at a path, has now. A mix has several sources."""
    if isinstance(given, str | os.PathLike):
        given = ReplayBuffer(given, mode="r", output="numpy")
    if not isinstance(given, View):
        raise TypeError(f"expected a ReplayBuffer, a view or a path, got {type(given).__name__}")
    return rows_to_copy(given.query)


def source_of(given: Sourced) -> Source:
    """The rows that a view of one store, or the store at a path, has now."""
    source, *others = _sources(given)
    if others:
        raise TypeError("this takes one store, not a mix; merge the mix into a store first")
    return source


def merge(
    sources: Sourced | Iterable[Sourced],
    path: str | os.PathLike[str],
    *,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    complete: bool = False,
    fields: Mapping[str, Field] | None = None,
    compress: Compress = False,
    attrs: Mapping[str, Any] | None = None,
    progress: bool = True,
    output: Literal["torch", "numpy"] = "torch",
) -> ReplayBuffer:
    """Copy chosen episodes into a new store, and return it open for writing.

    The new store is unbounded. It has the `attrs` of the first source, and the roles, `fps` and
    names of dimensions that any source has. Episodes keep their order and labels, each in one
    piece on stream 0. One that is open, interrupted or lacks rows stays incomplete.

    Args:
        sources: One store or several with the same fields, as buffers or paths, or as views
            from their `where`, `split` and `map`. `buffer.where(episodes=ids)` chooses by id.
        path: The new store's folder. It appears whole or not at all.
        min_return: Keep episodes whose rewards sum to at least this.
        max_return: Keep episodes whose rewards sum to at most this.
        min_length: Keep episodes of at least so many rows.
        max_length: Keep episodes of at most so many rows.
        complete: Leave out episodes that are open, interrupted or partly evicted.
        fields: A `Field`, by name, for each field whose dtype or compression is to change.
        compress: `True` compresses the fields whose rows take 1 KiB or more, without loss. With
            `"jpeg"` or `"video"`, the colour images among them are stored in that way instead,
            unless they are named like a mask or depth.
        attrs: Entries to set in the new store's `attrs`; `None` removes one. Sources that differ
            in `fps` or `names` are joined only if this states the result's.
        progress: Draw a progress bar, if stderr is a terminal.
        output: Whether the returned buffer gives torch tensors or NumPy arrays.

    Returns:
        The new store, open for writing.

    Raises:
        SchemaError: The sources differ in their fields, roles, `fps` or names of dimensions; or a
            return is asked of one with no reward.
        NotEnoughDataError: No episode is chosen.
        CorruptStoreError: A row fails its checksum.
        FileExistsError: `path` exists.
    """
    check_output(output)
    compress = check_compress(compress)
    sources = [sources] if isinstance(sources, View | str | os.PathLike) else sources
    found = [source for given in sources for source in _sources(given) if source.rows]
    declared = _shared_options(found, Options(dict(fields or {})))
    found = [source.with_roles(declared.roles) for source in found]
    attrs = _shared_attrs(found, attrs or {})
    choice = []
    for source in found:
        chosen = _within(source.episodes.lengths, min_length, max_length)
        if complete:
            chosen &= source.episodes.complete
        if min_return is not None or max_return is not None:
            if not source.snapshot.schema.rewards:
                raise SchemaError(f"{source.folder} has no reward, so episodes have no return")
            chosen &= _within(source.returns(), min_return, max_return)
        choice.append((source, np.flatnonzero(chosen)))
    if not any(len(positions) for _, positions in choice):
        raise NotEnoughDataError(f"none of the {sum(map(len, found))} episodes is chosen")
    with staged(local_path(path)) as draft:
        _build(choice, draft, declared, attrs, compress, progress)
    return ReplayBuffer(path, output=output)


def split(
    source: Sourced,
    train: str | os.PathLike[str],
    validation: str | os.PathLike[str],
    *,
    fraction: float = 0.1,
    seed: int = 0,
    progress: bool = True,
    output: Literal["torch", "numpy"] = "torch",
) -> tuple[ReplayBuffer, ReplayBuffer]:
    """Copy each episode into one of two new stores, for training and validation.

    Episodes are copied as by `merge`. To split without copying, use the method `View.split`.

    Args:
        source: A store, its path, or a view from its `where`, `split` or `map`.
        train: The folder of the new store for training.
        validation: The folder of the new store for validation.
        fraction: The share of the episodes that go to `validation`, drawn at random. Each store
            gets at least one.
        seed: The same seed draws the same episodes.
        progress: Draw a progress bar, if stderr is a terminal.
        output: Whether the returned buffers give torch tensors or NumPy arrays.

    Returns:
        The two new stores, `(train, validation)`, open for writing.

    Raises:
        DatasetError: `fraction` is not between 0 and 1, or one path lies inside the other.
        NotEnoughDataError: The source has fewer than two episodes.
        CorruptStoreError: A row fails its checksum.
        FileExistsError: One of the two paths exists.
    """
    check_output(output)
    if not 0 < fraction < 1:
        raise DatasetError(f"fraction must be above 0 and below 1, not {fraction!r}")
    paths = [local_path(path).resolve() for path in (train, validation)]
    if paths[0].is_relative_to(paths[1]) or paths[1].is_relative_to(paths[0]):
        raise DatasetError(
            f"train and validation need separate paths, not {train} and {validation}"
        )
    found = source_of(source)
    with staged(paths[0]) as first, staged(paths[1]) as second:
        if len(found) < 2:
            raise NotEnoughDataError(f"a split needs two episodes, and the store has {len(found)}")
        count = min(max(round(fraction * len(found)), 1), len(found) - 1)
        order = np.random.default_rng(seed).permutation(len(found))
        _build([(found, np.sort(order[count:]))], first, Options(), found.attrs, False, progress)
        _build([(found, np.sort(order[:count]))], second, Options(), found.attrs, False, progress)
    return ReplayBuffer(train, output=output), ReplayBuffer(validation, output=output)


def _shared_options(sources: list[Source], declared: Options) -> Options:
    """`declared`, with every source's roles. It raises unless their fields and roles agree."""
    stated: dict[str, tuple[str, Path]] = {}
    names = dict.fromkeys(name for source in sources for name in source.schema.codecs)
    roles: dict[str, str] = {}
    for source in sources:
        schema = source.schema
        fields, own = inherited(declared, schema).declared, schema.roles
        forms = {
            f"field {n!r}": fields[n].brief() if n in schema.codecs else "missing" for n in names
        }
        forms |= {f"the role {role}": repr(name) for role, name in own.names.items() if own[role]}
        for what, form in forms.items():
            first, folder = stated.setdefault(what, (form, source.folder))
            if form != first:
                raise SchemaError(f"{what} is {first} in {folder}, but {form} in {source.folder}")
        roles |= schema.options.roles
    return replace(declared, roles=roles)


def _shared_attrs(sources: list[Source], given: Mapping[str, Any]) -> dict[str, Any]:
    """The first source's, with what any says its rows mean, and then those `given`."""
    if not isinstance(given, Mapping):
        raise TypeError(f"attrs must be a mapping, got {given!r:.60}")
    each = [{k: v for k, v in source.attrs.items() if k not in given} for source in sources]
    meaning = shared_meaning(
        [(s.folder, own, s.schema.codecs) for s, own in zip(sources, each, strict=True)],
        f"make the rows alike with a map, or state the result's with {option('attrs')}",
    )
    stated = {key: value for key, value in given.items() if value is not None}
    return with_meaning(each[0] if each else {}, meaning) | stated


def _within(values: Array, low: float | None, high: float | None) -> Array:
    return (values >= (-np.inf if low is None else low)) & (
        values <= (np.inf if high is None else high)
    )


def _without_positions(attrs: dict[str, Any]) -> dict[str, Any]:
    """A robomimic import by 1.0 or 1.1 lists its masks by position, which no copy keeps."""
    source = attrs.get("source")
    if not (isinstance(source, dict) and source.get("format") in ("robomimic", "libero")):
        return attrs
    metadata = {k: v for k, v in (source.get("metadata") or {}).items() if k != "mask"}
    return attrs | {"source": source | {"metadata": metadata}}


def _compression(fields: list[Field]) -> Field:
    """The first source's. But no source's images lose more than they have, or are encoded again."""
    first = fields[0]
    if first.compress in LOSSY and any(field.compress != first.compress for field in fields):
        return Field(compress=True)
    return first if len({field.quality for field in fields}) == 1 else replace(first, quality=None)


def _build(
    choice: Choice,
    path: Path,
    declared: Options,
    attrs: dict[str, Any],
    compress: Compress,
    progress: bool,
) -> None:
    """Make a store of the chosen episodes."""
    first = choice[0][0]
    options = inherited(declared, first.schema)
    fields = dict(options.declared)
    for name in first.schema.codecs:
        if not declaration(declared, name).compress:
            stored = _compression([source.schema.codecs[name].field for source, _ in choice])
            fields[name] = compressed(fields[name].stored_like(stored), compress, name)
    detect_resets = all(source.schema.options.detect_resets for source, _ in choice)
    total = sum(int(source.episodes.lengths[positions].sum()) for source, positions in choice)
    with (
        ReplayBuffer(
            path, mode="x", fields=fields, roles=options.roles, detect_resets=detect_resets
        ) as buffer,
        progress_bar("Copying", total, progress) as advance,
    ):

        def counted(piece: Piece) -> Piece:
            advance(len(piece.firsts))
            return piece

        buffer.attrs.update(_without_positions(attrs))
        for source, positions in choice:
            pieces = map(counted, source.by_episode(positions, form=Form.STORED))
            buffer.appender.copy(source, pieces, keep_streams=False)
