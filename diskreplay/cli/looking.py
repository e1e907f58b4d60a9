"""The commands that only look."""

import json
from pathlib import Path
from typing import Any

import click

from diskreplay import inspection
from diskreplay.cli.terminal import EXISTING, json_option, print_json, print_table, say
from diskreplay.inspection.wording import form, size, visible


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


COMMANDS = [info]
