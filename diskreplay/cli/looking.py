"""The commands that only look."""

import json
from pathlib import Path
from typing import Any

import click

from diskreplay import inspection
from diskreplay.cli.terminal import BAD_DATA, EXISTING, json_option, print_json, print_table, say
from diskreplay.inspection.wording import counted, form, number, size, some_ids, visible


@click.command()
@click.argument("path", type=EXISTING)
@json_option
def info(path: Path, as_json: bool) -> None:
    """Show the fields, rows, disk use and checkpoints.

    PATH is a store, or a dataset that `import` can read.

    \b
    Examples:
      diskreplay info pong.replay
      diskreplay info hopper.hdf5 --json
    """
    found = inspection.info(path, progress=True)
    if as_json:
        return print_json(found)
    print_table(["", ""], _summary(found))
    if found["fields"]:
        say()
        rows = [
            (name, form(field), size(field["raw_bytes"]), "compressed" * field["compress"])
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


def _summary(found: dict[str, Any]) -> list[tuple[str, str]]:
    rows, first, capacity = found["rows"], found["first_id"], found["capacity"]
    lines = [
        ("path", found["path"]),
        ("rows", f"{rows:,}" + (f" (ids {first} to {first + rows - 1})" if rows else "")),
        ("capacity", "unbounded" if capacity is None else f"{capacity:,}"),
        ("episodes", f"{found['episodes']:,}"),
        ("on disk", f"{size(found['bytes'])}, for {size(found['raw_bytes'])} of raw values"),
    ]
    if found["checkpoints"]:
        lines.append(("checkpoints", f"hold {size(found['checkpoint_bytes'])} of that"))
    return [*lines, ("writer", "alive" if found["writer"] else "none")]


def print_checkpoints(checkpoints: list[dict[str, Any]]) -> None:
    rows = [(pin["name"], f"{pin['rows']:,}", size(pin["bytes"])) for pin in checkpoints]
    print_table(["checkpoint", ">rows", ">holds"], rows)


@click.command()
@click.argument("path", type=EXISTING)
@json_option
def stats(path: Path, as_json: bool) -> None:
    """Measure every field, and the episodes.

    A field's figures are over all its elements, and leave out NaN and infinity. Returns and
    lengths are those of the complete episodes. PATH is a store, or a dataset that `import` can
    read.

    \b
    Examples:
      diskreplay stats pong.replay
      diskreplay stats hopper.hdf5 --json
    """
    found = inspection.stats(path, progress=True)
    if as_json:
        return print_json(found)
    episodes, shown = found["episodes"], ("min", "max", "mean", "std")
    say(f"{counted(found['rows'], 'row')}, {counted(episodes['count'], 'episode')}")
    if episodes["count"]:
        say("endings: " + ", ".join(f"{n:,} {how}" for how, n in episodes["endings"].items() if n))
    if episodes["complete"]:
        sets = {name: episodes[name] for name in ("return", "length")}
        _print_figures(f"{episodes['complete']:,} complete", sets, (*shown, "median", "non_finite"))
    _print_figures("field", found["fields"], (*shown, "non_finite"))
    sizes = {f"{n} {size}": f for n, sets in found["graphs"].items() for size, f in sets.items()}
    _print_figures("graph", sizes, shown)


def _print_figures(title: str, sets: dict[str, Any], names: tuple[str, ...]) -> None:
    rows = [(name, *(number(found[n]) for n in names)) for name, found in sets.items() if found]
    if rows:
        say()
        print_table([title, *(f">{name.replace('_', '-')}" for name in names)], rows)


@click.command()
@click.argument("path", type=EXISTING)
@json_option
def check(path: Path, as_json: bool) -> int:
    """Look for faults in the data.

    It finds NaN and infinite values, constant fields, resets with no flag, autoresets stored as
    steps, time limits flagged as terminations, and graph indices out of range. If there are any,
    it exits with 1. PATH is a store, or a dataset that `import` can read.

    \b
    Examples:
      diskreplay check pong.replay
      diskreplay show pong.replay --id 261     # a row that it named
    """
    findings = inspection.check(path, progress=True)
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            say(f"{finding['kind']}: {finding['message']}")
            if finding["kind"] != "constant":
                say(f"  ids: {some_ids(finding)}")
        say(f"{counted(len(findings), 'fault') if findings else 'No faults'} found.")
    return BAD_DATA if findings else 0


COMMANDS = [info, stats, check]
