"""The table of episodes as the page asks for it: filtered, sorted, a page at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from diskreplay.common.types import Array
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.formatting import plain
from diskreplay.stats.summaries import Moments
from diskreplay.viewer.catalog import Catalog
from diskreplay.viewer.checking import Checked

PAGE = 100
_DOTS, _EXTREMES, _CHOICES, _CHARACTERS = 1200, 20, 50, 500
_KINDS = {"b": "bool", "U": "text"}


class Listing:
    """The episodes of a catalog, with what `check` found laid over them."""

    def __init__(self, catalog: Catalog, checked: Checked) -> None:
        self.catalog, self.checked, self.findings = catalog, checked, checked.findings
        self.located = [catalog.locate(finding["ids"]) for finding in self.findings]
        self._positions = [np.unique(positions[positions >= 0]) for positions, _ in self.located]
        faults = np.zeros_like(catalog.table["id"])
        for positions in self._positions:
            faults[positions] += 1
        self._unchecked = ~checked.covers(catalog)
        unset = {**catalog.table.unset, "faults": self._unchecked & (faults == 0)}
        self.table = EpisodeTable(catalog.table | {"faults": faults}, unset)
        self._last: tuple[object, Array] | None = None

    def summary(self) -> dict[str, Any]:
        table, kept = self.table, ~self.table["dropped"]
        done = kept & table["complete"]
        counts = [int(kept[positions].sum()) for positions in self._positions]
        return {
            "rows": int(table["length"][kept].sum()),
            "episodes": int(kept.sum()),
            "dropped": int(table["dropped"].sum()),
            "faulty": int(np.count_nonzero(table["faults"][kept])),
            "clean": int(self._shown("clean").sum()),
            "unchecked": int(self._shown("unchecked").sum()),
            "labels": list(self.catalog.table.labels()),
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

    def target(self, id: int = -1, query: Any = None, digest: str = "") -> Array:
        """The position of a row's episode, or those that the page listed with this `digest`."""
        if not query:
            return np.array(self.catalog.position(id)[:1])
        if self._digest(positions := self.chosen(query)) != digest or not len(positions):
            raise ValueError("the list has changed, so nothing was done; look at it again")
        return positions

    def _digest(self, positions: Array) -> str:
        return xxh3_64_hexdigest(self.table["last_id"][positions].tobytes())

    def chosen(self, query: Mapping[str, Any]) -> Array:
        """The positions of the episodes that pass, in order."""
        asked = query["show"], query["where"], query["sort"], query["descending"]
        if self._last is None or self._last[0] != asked:
            mask = self._shown(query["show"])
            for name, test, value in query["where"]:
                table = self.table if name in self.table else self.catalog.with_task
                mask &= table.passing(name, test, value)
            positions = self.table.ordered(mask, query["sort"], query["descending"])
            if query["sort"] in ("return", "length"):  # Of what is left, they would be the worst.
                positions = positions[self.table["evicted"][positions].argsort(kind="stable")]
            self._last = asked, positions
        return self._last[1]

    def _shown(self, show: str) -> Array:
        if show == "dropped":
            return self.table["dropped"].copy()
        mask = np.full(len(self.table["id"]), show == "all")
        for finding, positions in zip(self.findings, self._positions, strict=True):
            mask[positions] |= show in ("faulty", "clean", finding["show"])
        if show in ("clean", "unchecked"):
            mask = ~(mask | self._unchecked) if show == "clean" else self._unchecked
        return np.asarray(mask & ~self.table["dropped"])

    def page(self, query: Mapping[str, Any]) -> dict[str, Any]:
        """The rows from `start` on or, if it passes, those around the episode `around`."""
        positions, start = self.chosen(query), max(int(query["start"]), 0)
        if query.get("around") is not None:
            (wanted,), _ = self.catalog.locate(np.array([query["around"]], np.int64))
            start = int(next(iter(np.flatnonzero(positions == wanted)), start))
        start = max(min(start, len(positions) - 1), 0) // PAGE * PAGE
        return {
            "total": len(positions),
            "digest": self._digest(positions),
            "start": start,
            "size": PAGE,
            "rows": [self.row(position) for position in positions[start : start + PAGE].tolist()],
            "dots": self._dots(np.sort(positions), self.table[query["plot"]]),
        }

    def row(self, position: int) -> dict[str, Any]:
        row = plain(self.table.row(position))
        cut = {n: v for n, v in row.items() if isinstance(v, str) and len(v) > _CHARACTERS}
        return {**row, **{name: text[:_CHARACTERS] + "…" for name, text in cut.items()}}

    def _dots(self, positions: Array, column: Array) -> dict[str, Any]:
        """Of many episodes: an even sample, some with faults, and the highest and the lowest."""
        positions = positions[np.isfinite(column[positions])]
        if sampled := len(positions) > _DOTS:
            ranked = positions[column[positions].argpartition([_EXTREMES, -_EXTREMES])]
            faulty = positions[self.table["faults"][positions] > 0]
            parts = [own[:: len(own) // _DOTS + 1] for own in (positions, faulty)]
            positions = np.unique(np.concatenate([*parts, ranked[:_EXTREMES], ranked[-_EXTREMES:]]))
        dots = {"ids": self.table["id"], "values": column, "faults": self.table["faults"]}
        dots["complete"] = self.table["complete"]
        about = {
            "sampled": sampled,
            "span": [*dots["ids"][:1].tolist(), self.catalog.snapshot.end],
        }
        return {name: own[positions].tolist() for name, own in dots.items()} | about


def _described(column: Array) -> dict[str, Any]:
    """Its kind and, for text, some values to choose from."""
    sample = column[:: len(column) // 5000 + 1]
    values = np.unique(sample).tolist() if column.dtype.kind == "U" else []
    choices = [value for value in values if 0 < len(value) <= _CHARACTERS][:_CHOICES]
    return {"kind": _KINDS.get(column.dtype.kind, "number"), "choices": choices}
