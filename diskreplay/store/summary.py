"""What a buffer shows in a notebook. Like `repr`, it reads no rows."""

import json
from html import escape
from itertools import islice

from diskreplay.store.snapshot import Snapshot

_LINES, _CHARACTERS = 60, 100


def summary_html(snapshot: Snapshot, writing: bool) -> str:
    capacity = snapshot.row_range.capacity
    facts = [
        f"rows {snapshot.rows:,}",
        f"episodes {snapshot.count_episodes():,}",
        "unbounded" if capacity is None else f"capacity {capacity:,}",
        "writing" if writing else "reading",
    ]
    fields = {
        name: field.brief() + f", compress={field.compress!r}" * bool(field.compress)
        for name, field in snapshot.schema.fields().items()
    }
    attrs = {key: json.dumps(value, ensure_ascii=False) for key, value in snapshot.attrs.items()}
    # The classes keep Jupyter from reading a name with dollar signs as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><b>ReplayBuffer</b> <code>{escape(str(snapshot.folder))}</code><br>"
        f"{' · '.join(facts)}</p>{_table('field', 'holds', fields)}"
        f"{_table('attr', 'value', attrs)}</div>"
    )


def _table(key: str, value: str, entries: dict[str, str]) -> str:
    lines = [_line("th", key, value), *(_line("td", *e) for e in islice(entries.items(), _LINES))]
    if len(entries) > _LINES:
        lines.append(_line("td", f"and {len(entries) - _LINES:,} more", ""))
    return f"<table>{''.join(lines)}</table>" if entries else ""


def _line(tag: str, *texts: str) -> str:
    cells = (text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS) for text in texts)
    row = "".join(f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{row}</tr>"
