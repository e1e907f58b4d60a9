"""The errors that diskreplay raises. The system's own errors keep their types."""


class DiskReplayError(Exception):
    """The base of every error that diskreplay defines."""


class SchemaError(DiskReplayError, ValueError):
    """A value, an option or a view does not fit the store's fields."""


class StoreLockedError(DiskReplayError):
    """Another handle has the store open for writing."""


class CorruptStoreError(DiskReplayError):
    """A file of the store is damaged, cut short or missing."""


class NotEnoughDataError(DiskReplayError):
    """There is no item to draw."""


class ReadOnlyError(DiskReplayError, PermissionError):
    """A write was asked of a reader."""


class ClosedError(DiskReplayError, ValueError):
    """The handle was used after `close`."""


class NotLocalError(DiskReplayError, ValueError):
    """A URL was given where a store needs a local folder."""


class DatasetError(DiskReplayError, ValueError):
    """A dataset cannot be imported or exported."""


class NoCheckpointError(DiskReplayError, KeyError):
    """The checkpoint has expired, was deleted or replaced, or never was."""

    __str__ = Exception.__str__  # A KeyError would print its message in quotes.


class NoFieldError(SchemaError, KeyError):
    """A function given to `where` asked for a field or a column that there is not."""

    __str__ = Exception.__str__


class UnsupportedError(SchemaError, NotImplementedError):
    """A sharded buffer cannot do this."""
