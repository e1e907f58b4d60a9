"""`File`: what HDF5 files, npz files and zarr folders have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from diskreplay.datasets.checks import check_limits, skip_advice
from diskreplay.datasets.columns import Column, Columns
from diskreplay.datasets.job import Job
from diskreplay.errors import DatasetError
from diskreplay.fields.tree import join


class File(ABC):
    """An open file of arrays in nested groups. Each goes by its path, and the root by "".

    What has to be closed with it goes on the stack `opened`.
    """

    def __init__(self, path: Path, job: Job, opened: ExitStack) -> None:
        self.path, self._job, self._opened = path, job, opened

    @abstractmethod
    def members(self, group: str) -> list[str]:
        """The names in a group; none if there is no such group."""

    @abstractmethod
    def attrs(self, group: str = "") -> dict[str, Any]:
        """A group's attributes, as plain Python values."""

    @abstractmethod
    def _array(self, path: str, name: str) -> Column | None:
        """The array at a path, as a column with this name; None if that is a group."""

    @cached_property
    def names(self) -> list[str]:
        return self.members("")

    def column(self, path: str) -> Column:
        return self._column(path, path) or Column.unreadable(path, "is no array")

    def columns(self, group: str = "", without: Collection[str] = ()) -> Columns:
        """Every array under a group, by its path from there, less the members `without`."""
        found: Columns = {}
        for column in self._walk(group, "", without):
            found[column.name] = column
            check_limits(len(found), "")
        return found

    def _walk(self, group: str, prefix: str, without: Collection[str]) -> Iterator[Column]:
        for key in self.members(group):
            path, name = join(group, key), join(prefix, key)
            if name in without or (path != name and self._job.skips(path)):
                continue
            if column := self._column(path, name):
                yield column
            elif not self._job.skips(name):
                yield from self._walk(path, name, without)

    def _column(self, path: str, name: str) -> Column | None:
        """A key that is damaged or unsafe to open refuses the import, unless it is skipped."""
        try:
            check_limits(0, name)
            return self._array(path, name)
        except DatasetError as error:
            if not self._job.skips(name):
                raise type(error)(f"{error}; {skip_advice(name)}") from error.__cause__
            return Column.unreadable(name, f"cannot be read: {error}")
