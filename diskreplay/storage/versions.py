"""The short string that names what a store holds. Working it out reads no row.

It is a hash of the ids, the `attrs` and a few tokens. A token names the writer that last changed
the rows or the revisions. Writers have random names and only append, so with how far it had got,
that names one history. Commits, copies and checkpoints carry the tokens along.
"""

from diskreplay.storage.checksummed_json import digest
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.state import State, Tokens, UnsyncedMetadata


def tokens(table: ExtentTable, end: int) -> Tokens:
    """Those of the last commit, or the present writer's for what it has changed since."""
    state, log = table.state, table.log
    rows, revisions = state.contents.tokens
    if end > state.contents.end:
        rows = f"{state.writer}.{state.generation}"
    if log and log.revised_at > state.log:
        revisions = f"{state.writer}.{state.generation}.{log.revised_at}"
    return Tokens(rows, revisions)


def of_rows(row_range: RowRange) -> str:
    """The version of what a reader sees."""
    table, first, end = row_range
    return _name(table.state, first, end, tokens(table, end), table.metadata)


def of_state(state: State) -> str:
    """The version of a state that no row follows, such as a copy's or a checkpoint's."""
    contents = state.contents
    return _name(state, contents.first, contents.end, contents.tokens, contents.metadata)


def _name(state: State, first: int, end: int, tokens: Tokens, metadata: UnsyncedMetadata) -> str:
    return digest([state.uuid, first, end, tokens, metadata.digest, state.contents.field_changes])
