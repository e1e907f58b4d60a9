"""What `check` reports: a kind of fault, with the rows that have it."""

from typing import Any

from diskreplay.storage.layout import Array

MAX_LISTED_IDS = 1000


class Finding:
    """It counts every row, and keeps the ids of the first."""

    def __init__(self, kind: str, field: str | None = None) -> None:
        self.kind, self.field, self.count = kind, field, 0
        self.ids: list[int] = []

    def add(self, ids: Array) -> "Finding":
        self.count += len(ids)
        self.ids += ids[: MAX_LISTED_IDS - len(self.ids)].tolist()
        return self

    def plain(self, message: str) -> dict[str, Any]:
        return vars(self) | {"message": message}
