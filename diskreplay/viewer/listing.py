"""The table of episodes as the page asks for it: filtered, sorted, a page at a time."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection.formatting import plain
from diskreplay.stats.summaries import Moments
from diskreplay.viewer.catalog import Catalog

PAGE = 100
_DOTS, _EXTREMES, _CHOICES, _CHARACTERS = 1200, 20, 50, 500
_KINDS = {"b": "bool", "U": "text"}
_TESTS: dict[str, Callable[[Array, Any], Any]] = {
    "=": operator.eq,
    "≠": operator.ne,
    "≥": operator.ge,
    "≤": operator.le,
    "has": lambda column, part: np.char.find(column, part) >= 0,
}


class Listing:
    """The episodes of a catalog, with the `findings` of `check` laid over them."""

    def __init__(self, catalog: Catalog, findings: Sequence[Mapping[str, Any]]) -> None:
        self.catalog, self.findings = catalog, findings
        self.located = [catalog.locate(finding["ids"]) for finding in findings]
        self._places = [np.unique(places[places >= 0]) for places, _ in self.located]
        faults = np.zeros_like(catalog.table["id"])
        for places in self._places:
            faults[places] += 1
        self.table = catalog.table | {"faults": faults}
        self._last: tuple[object, Array] | None = None

    def summary(self) -> dict[str, Any]:
        table, kept = self.table, ~self.table["dropped"]
        done = kept & table["complete"]
        counts = [int(kept[places].sum()) for places in self._places]
        return {
            "rows": int(table["length"][kept].sum()),
            "episodes": int(kept.sum()),
            "dropped": int(table["dropped"].sum()),
            "faulty": int(np.count_nonzero(table["faults"][kept])),
            "figures": {
                name: Moments.of_finite(table[name][done]).plain()
                for name in ("return", "length")
                if name in table
            },
            "columns": {name: _described(column) for name, column in table.items()},
            # A fault goes once its last episode is dropped or evicted.
            "findings": [
                {"show": finding["show"], "message": finding["message"], "episodes": count}
                for finding, count in zip(self.findings, counts, strict=True)
                if count or not len(finding["ids"])
            ],
            "newest": int(table["last_id"][kept].max(initial=-1)),
        }

    def chosen(self, query: Mapping[str, Any]) -> Array:
        """The places of the episodes that pass, in order."""
        asked = query["show"], query["where"], query["sort"], query["descending"]
        if self._last is None or self._last[0] != asked:
            mask = self._shown(query["show"])
            for name, test, value in query["where"]:
                mask &= self._passing(name, test, value)
            places = np.flatnonzero(mask)
            values = self._column(query["sort"])[places]
            if query["descending"]:  # Negated, so that NaN comes last either way.
                values = np.unique(values, return_inverse=True)[1] if _is_text(values) else values
                values = -values.astype(np.float64)
            self._last = asked, places[values.argsort(kind="stable")]
        return self._last[1]

    def _passing(self, name: str, test: str, value: Any) -> Array:
        """An episode that lacks a label passes no test of its value."""
        column, unset = self._column(name), self.catalog.unset.get(name, np.False_)
        return np.asarray(unset if test == "is unset" else _TESTS[test](column, value) & ~unset)

    def _column(self, name: str) -> Array:
        if name not in self.table:
            raise LookupError(f"The episodes have no column {name!r}.")
        return self.table[name]

    def _shown(self, show: str) -> Array:
        if show == "dropped":
            return self.table["dropped"].copy()
        mask = np.full(len(self.table["id"]), show == "all")
        for finding, places in zip(self.findings, self._places, strict=True):
            mask[places] |= show in ("faulty", "clean", finding["show"])
        shown: Array = (~mask if show == "clean" else mask) & ~self.table["dropped"]
        return shown

    def page(self, query: Mapping[str, Any]) -> dict[str, Any]:
        """The rows from `start` on or, if it passes, those around the episode `around`."""
        places, start = self.chosen(query), max(int(query["start"]), 0)
        if query.get("around") is not None:
            (wanted,), _ = self.catalog.locate(np.array([query["around"]], np.int64))
            start = int(next(iter(np.flatnonzero(places == wanted)), start))
        start = max(min(start, len(places) - 1), 0) // PAGE * PAGE
        return {
            "total": len(places),
            "start": start,
            "size": PAGE,
            "rows": [self.row(place) for place in places[start : start + PAGE].tolist()],
            "dots": self._dots(np.sort(places), self._column(query["plot"])),
        }

    def row(self, place: int) -> dict[str, Any]:
        row = {name: plain(column[place]) for name, column in self.table.items()}
        row |= {name: None for name, unset in self.catalog.unset.items() if unset[place]}
        return {n: v[:_CHARACTERS] if isinstance(v, str) else v for n, v in row.items()}

    def _dots(self, places: Array, column: Array) -> dict[str, Any]:
        """Of many episodes: an even sample, some with faults, and the highest and the lowest."""
        places = places[np.isfinite(column[places])]
        if sampled := len(places) > _DOTS:
            ranked = places[column[places].argpartition([_EXTREMES, -_EXTREMES])]
            faulty = places[self.table["faults"][places] > 0]
            parts = [own[:: len(own) // _DOTS + 1] for own in (places, faulty)]
            places = np.unique(np.concatenate([*parts, ranked[:_EXTREMES], ranked[-_EXTREMES:]]))
        dots = {"ids": self.table["id"], "values": column, "faults": self.table["faults"]}
        about = {
            "sampled": sampled,
            "span": [*dots["ids"][:1].tolist(), self.catalog.row_range.end],
        }
        return {name: own[places].tolist() for name, own in dots.items()} | about


def _is_text(column: Array) -> bool:
    return bool(column.dtype.kind == "U")


def _described(column: Array) -> dict[str, Any]:
    """Its kind and, for text, some values to choose from."""
    values = np.unique(column[:: len(column) // 5000 + 1]).tolist() if _is_text(column) else []
    choices = [value for value in values if 0 < len(value) <= _CHARACTERS][:_CHOICES]
    return {"kind": _KINDS.get(column.dtype.kind, "number"), "choices": choices}
