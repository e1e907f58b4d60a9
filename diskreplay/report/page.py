"""Gathers what the report shows, and fills the template.

Every list on the page has a limit, here or where it is made. Together they keep it under 10 MB.
"""

import errno
import json
import os
from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from rich import filesize

from diskreplay.common.urls import local_path
from diskreplay.inspection import formatting
from diskreplay.inspection.checks.faults import find_faults
from diskreplay.inspection.drawing.graphs import Drawing, draw_graph
from diskreplay.inspection.drawing.scales import COLOURS, evenly
from diskreplay.inspection.episode_table import Episodes, EpisodeTable, only
from diskreplay.inspection.opening import Inspected, Location, snapshot_of
from diskreplay.inspection.overview import describe
from diskreplay.inspection.statistics import measure
from diskreplay.report import plots
from diskreplay.report.episodes import best_median_worst, side_by_side
from diskreplay.report.histograms import field_histograms, plotted_fields
from diskreplay.store.snapshot import Snapshot

_HERE = Path(__file__).parent
_ATTR_LEVELS, _LINE = 2, 120
_GRAPH_FIELDS, _GRAPHS = 2, 8
_OPENING = "<!doctype html>\n<!-- diskreplay report -->"


def write_report(
    source: Inspected, target: str | os.PathLike[str], *, progress: bool = False
) -> None:
    """Write one HTML file with a store's statistics, faults, plots and playable frames.

    It is the page of `diskreplay report`: under 10 MB whatever the store, and it needs no network.

    Args:
        source: A store's folder, an open buffer, or a dataset that `import_dataset` reads.
        target: The HTML file. An earlier report there is replaced.
        progress: Whether to draw a bar, if stderr is a terminal.

    Raises:
        FileExistsError: `target` is a file, and not a report.
        CorruptStoreError: A row does not match its checksum.
    """
    target = local_path(target)
    _refuse_other_file(target)
    named = Location.of(source)
    with snapshot_of(named, progress) as snapshot:
        contents = _contents(snapshot, describe(snapshot.folder, named))
    page = render("page.html", title=named.title, **contents)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(page, encoding="utf-8")


def _refuse_other_file(target: Path) -> None:
    if target.is_file():
        with target.open("rb") as file:
            if file.read(len(_OPENING)) not in (b"", _OPENING.encode()):
                message = "The target exists, and is not a report"
                raise FileExistsError(errno.EEXIST, message, str(target))


def _contents(snapshot: Snapshot, info: dict[str, Any]) -> dict[str, Any]:
    episodes = EpisodeTable.of(snapshot)
    stats = measure(snapshot, episodes, None, formatting.SHOWN_VALUES)
    histograms, has_more = field_histograms(snapshot)
    return {
        "info": info,
        "stats": stats,
        "table": list(_table(info["fields"], stats["fields"])),
        "findings": find_faults(snapshot, episodes),
        "attrs": list(_flattened(info["attrs"], "", _ATTR_LEVELS)),
        "trends": _trends(only(episodes, episodes["complete"])),
        "labels": list(stats["labels"].items()),
        "histograms": histograms,
        "more_histograms": has_more,
        "shown": side_by_side(snapshot, episodes, best_median_worst(episodes)),
        "graphs": _graphs(snapshot),
        "repeats": list(snapshot.schema.successors.values()),
    }


def _table(fields: dict[str, Any], figures: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each field's name, form and figures, with the arrays of a graph under it."""
    for name, field in fields.items():
        words = filter(None, (formatting.form(field), formatting.compression(field)))
        yield name, ", ".join(words), figures.get(name)
        if field["dtype"] == "graph":
            parts = [part for part in figures if part.startswith(f"{name}.") and part not in fields]
            yield from ((part, "", figures[part]) for part in parts)


def _flattened(attrs: dict[str, Any], prefix: str, levels: int) -> Iterator[tuple[str, str]]:
    """As text, with a line for each entry of the larger dicts."""
    for key, value in attrs.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict) and levels and len(text) > _LINE:
            yield from _flattened(value, f"{prefix}{key}/", levels - 1)
        else:
            yield prefix + key, text


def _trends(episodes: Episodes) -> list[dict[str, str]]:
    episodes = only(episodes, np.argsort(episodes["last_id"]))
    return [
        {
            "name": name,
            "over_time": plots.over_time(episodes["last_id"], episodes[name]),
            "histogram": plots.histogram(episodes[name], plots.TALL),
        }
        for name in ("return", "length")
        if name in episodes and len(episodes[name]) > 1
    ]


def _graphs(snapshot: Snapshot) -> dict[str, dict[int, Drawing]]:
    names = [codec.name for codec in plotted_fields(snapshot) if codec.kind == "graph"]
    ids = snapshot.at(evenly(snapshot.rows, _GRAPHS)).tolist()
    return {
        name: {id: draw_graph(snapshot.value(name, id)) for id in ids}
        for name in names[:_GRAPH_FIELDS]
        if ids
    }


def render(template: str, **contents: Any) -> str:
    # Text from the store reaches the page only through the template, which escapes all of it.
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shared = ("counted", "number", "some_ids", "visible")
    templates.filters |= {name: getattr(formatting, name) for name in shared}
    templates.filters["size"] = filesize.decimal
    script, style = ((_HERE / name).read_text("utf-8") for name in ("player.js", "page.css"))
    return _OPENING + templates.get_template(template).render(
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        style=style,
        colours=COLOURS,
        version=version("diskreplay"),
        **contents,
    )
