"""The commands that print what a store or a dataset holds, and change nothing."""

import json
from pathlib import Path
from typing import Any

import click
from rich import filesize

from diskreplay import inspection
from diskreplay.cli.filters import Filters, episode_filters, names_under
from diskreplay.cli.group import diskreplay
from diskreplay.cli.terminal import (
    BAD_DATA,
    TABLE_ROWS,
    URL_ERRORS,
    LocalPath,
    checkpoint_option,
    json_option,
    limit_option,
    print_json,
    print_json_list,
    print_table,
    say,
    source_argument,
    usage_errors,
)
from diskreplay.inspection.formatting import (
    QUANTILES,
    SHOWN_VALUES,
    compression,
    counted,
    form,
    indexed,
    number,
    some_ids,
    spelled,
    visible,
)
from diskreplay.inspection.opening import Location, snapshot_of


@diskreplay.command()
@click.argument("path", type=LocalPath(exists=True, or_url=True))
@checkpoint_option
@json_option
def info(path: Path | str, checkpoint: str | None, as_json: bool) -> None:
    """Show the version, fields, rows, disk use and checkpoints.

    PATH is a store, a dataset that `import` can read, or the URL of a pushed copy, of which no row
    is fetched.

    \b
    Examples:
      diskreplay info pong.replay
      diskreplay info hopper.hdf5 --json
      diskreplay info s3://bucket/run
    """
    if isinstance(path, Path):
        found = inspection.info(Location(path, checkpoint), progress=True)
    elif checkpoint is None:
        found = info_of_copy(path)
    else:
        raise click.UsageError(
            "--checkpoint needs a local store, so pull the copy; `checkpoints list` gives each "
            "one's version and rows from the URL."
        )
    if as_json:
        return print_json(found)
    print_table(["", ""], _summary(found))
    if found["fields"]:
        say()
        rows = [
            (name, form(field), _size(field["raw_bytes"]), compression(field))
            for name, field in found["fields"].items()
        ]
        print_table(["field", "holds", ">raw size", ""], rows)
    if found["checkpoints"]:
        say()
        print_checkpoints(found["checkpoints"])
    if found["attrs"]:
        say()
        attrs = found["attrs"].items()
        print_table(["attr", "value"], [(k, visible(json.dumps(v), 70)) for k, v in attrs])


def info_of_copy(url: str) -> dict[str, Any]:
    with usage_errors(*URL_ERRORS):
        return inspection.info(url)


def _size(count: int | None) -> str:
    return "-" if count is None else filesize.decimal(count)


def _summary(found: dict[str, Any]) -> list[tuple[str, str]]:
    """Without what a dataset lacks, or a copy's state does not tell."""
    rows, first, capacity = found["rows"], found["first_id"], found["capacity"]
    dropped, raw = found["dropped_rows"], found["raw_bytes"]
    ids = f" (ids {first} to {first + rows + (dropped or 0) - 1})" if rows else ""
    more = ", with any that are dropped" if dropped is None else f", and {dropped:,} dropped"
    lines = {
        "path": found["path"],
        "version": found["version"],
        "rows": f"{rows:,}{more * (dropped != 0)}{ids}",
        "capacity": "unbounded" if capacity is None else f"{capacity:,}",
        "episodes": None if found["episodes"] is None else f"{found['episodes']:,}",
        "on disk": _size(found["bytes"]) + f", for {_size(raw)} of raw values" * (raw is not None),
        "checkpoints": found["checkpoints"] and f"hold {_size(found['checkpoint_bytes'])} of that",
        "writer": {True: "alive", False: "none"}.get(found["writer"]),
    }
    return [(name, text) for name, text in lines.items() if text]


def print_checkpoints(checkpoints: list[dict[str, Any]]) -> None:
    rows = [
        (own["name"], own["version"] or "-", f"{own['rows']:,}", _size(own["bytes"]))
        for own in checkpoints
    ]
    print_table(["checkpoint", "version", ">rows", ">holds"], rows)


@diskreplay.command()
@source_argument
@click.option(
    "--quantile",
    "-q",
    "quantiles",
    type=click.FloatRange(0, 1),
    multiple=True,
    default=QUANTILES,
    show_default=True,
    help="A quantile to give for each dimension. Repeat it for several.",
)
@click.option("--field", "-f", "keys", multiple=True, help="List all dimensions of this field.")
@limit_option(SHOWN_VALUES, "List so many values of each label")
@json_option
def stats(source: Location, keys: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Measure every field, each of its dimensions, and the episodes by task and label.

    A field's figures are over all its elements, and leave out NaN and infinity. Returns and
    lengths are those of the complete episodes. PATH is a store, or a dataset that `import` can
    read.

    \b
    Examples:
      diskreplay stats pong.replay
      diskreplay stats robot.replay --field action -q 0.01 -q 0.99
      diskreplay stats hopper.hdf5 --json
    """
    found = inspection.stats(source, progress=True, **options)
    names = names_under(found["dimensions"], keys, "field with dimensions named")
    found["dimensions"] = {name: found["dimensions"][name] for name in names}
    if as_json:
        return print_json(found)
    summary, shown = found["episodes"], ("min", "max", "mean", "std")
    say(f"{counted(found['rows'], 'row')}, {counted(summary['count'], 'episode')}")
    if summary["count"]:
        say("endings: " + ", ".join(f"{n:,} {how}" for how, n in summary["endings"].items() if n))
    if summary["complete"]:
        sets = {name: summary[name] for name in ("return", "length")}
        _print_figures(f"{summary['complete']:,} complete", sets, (*shown, "median", "non_finite"))
    for name, groups in found["labels"].items():
        _print_groups(name, groups, has_return=summary["return"] is not None)
    _print_figures("field", found["fields"], (*shown, "non_finite"))
    sizes = {f"{n} {size}": f for n, sets in found["graphs"].items() for size, f in sets.items()}
    _print_figures("graph", sizes, shown)
    _print_dimensions(found, None if keys else TABLE_ROWS)


def _print_groups(label: str, groups: list[dict[str, Any]], has_return: bool) -> None:
    keys = ["episodes", "rows", "complete", *["mean_return"] * has_return]
    keys += ["non_finite"] * any(group["non_finite"] for group in groups)
    rows = [(visible(own["title"], 100), *(number(own[key]) for key in keys)) for own in groups]
    say()
    print_table([f"<{label}", *(f">{key.replace('_', '-')}" for key in keys)], rows)
    if any(group["values"] and group["value"] is None for group in groups):
        say(f"{counted(sum(group['values'] for group in groups), 'value')} in all; see --limit")


def _print_dimensions(found: dict[str, Any], most: int | None) -> None:
    """With a limit of `most` for each field, `next_X` is left out: it nearly repeats `X`."""
    fields, rows, hidden = found["dimensions"], [], 0
    for field, sets in fields.items():
        if not (most and "next_" in field and field.replace("next_", "", 1) in fields):
            hidden += len(sets) - len(sets[:most])
            for own in sets[:most]:
                figures = own["mean"], own["std"], own["min"], *own["quantiles"], own["max"]
                rows.append((indexed(field, own["name"]), *map(number, figures)))
    if rows:
        say()
        shares = (f">{100 * share:g}%" for share in found["quantiles"])
        print_table(["dimension", ">mean", ">std", ">min", *shares, ">max"], rows)
    if hidden:
        say(f"and {hidden:,} more; see --field")


def _print_figures(title: str, sets: dict[str, Any], names: tuple[str, ...]) -> None:
    rows = [(name, *(number(found[n]) for n in names)) for name, found in sets.items() if found]
    if rows:
        say()
        print_table([title, *(f">{name.replace('_', '-')}" for name in names)], rows)


@diskreplay.command()
@source_argument
@json_option
def check(source: Location, as_json: bool) -> int:
    """Look for faults in the data.

    It finds NaN and infinite values, outliers, jumps in the observations, gaps in a timestamp,
    frozen and blank frames, constant fields, resets with no flag, autoresets stored as steps, time
    limits flagged as terminations, and graph indices out of range. If there are any, it exits
    with 1. PATH is a store, or a dataset that `import` can read.

    \b
    Examples:
      diskreplay check pong.replay
      diskreplay show pong.replay --id 261     # a row that it named
    """
    findings = inspection.check(source, progress=True)
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            say(f"{finding['kind']}: {finding['message']}")
            if finding["kind"] != "constant":
                say(f"  ids: {some_ids(finding)}")
        say(f"{counted(len(findings), 'fault') if findings else 'No faults'} found.")
    return BAD_DATA if findings else 0


@diskreplay.command()
@source_argument
@click.option("--sort", default="id", metavar="NAME", help="The column or label to sort by.")
@click.option("--reverse", "-r", is_flag=True, help="Sort from the highest down.")
@episode_filters
@click.option("--dropped", is_flag=True, help="List the dropped episodes instead.")
@limit_option()
@json_option
def episodes(
    source: Location,
    sort: str,
    reverse: bool,
    dropped: bool,
    limit: int | None,
    as_json: bool,
    filters: Filters,
) -> None:
    """List episodes and their labels, sorted and filtered.

    An episode's id is that of its first row. PATH is a store, or a dataset that `import` can read.

    \b
    Examples:
      diskreplay episodes pong.replay --sort return --reverse -n 10
      diskreplay episodes pong.replay --ending truncated --min-length 500 --json
      diskreplay episodes robot.replay --label task=stack --label success
      diskreplay episodes robot.replay --where 'task has cube' --sort score
    """
    with snapshot_of(source, True, with_dropped=dropped) as snapshot:
        ((table, mask),) = filters.choose([snapshot], sort, *["origin"] * as_json, dropped=dropped)
    order = table.ordered(mask, sort, reverse)
    shown = order[:limit]
    if as_json:
        return print_json_list({name: table[name][row] for name in table} for row in shown)
    headings = [("<" if table[name].dtype.kind in "bUO" else ">") + name for name in table]
    print_table(headings, ([_cell(*pair) for pair in table.row(row).items()] for row in shown))
    if len(shown) < len(order):
        say(f"and {len(order) - len(shown):,} more; see --limit")


def _cell(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return number(value) if name in ("length", "return") or value is None else spelled(value)
