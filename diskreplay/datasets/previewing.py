"""What an import would store, learned without making a store."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diskreplay.datasets.columns import DERIVED, top
from diskreplay.datasets.importing import field_of, segments_of, start_job
from diskreplay.datasets.inference import find_fields
from diskreplay.datasets.segments import NAMES
from diskreplay.datasets.storing import count_episodes
from diskreplay.fields.field import Field


@dataclass
class Preview:
    format: str
    rows: int
    episodes: int
    cuts_more: bool
    """Whether the store would also end episodes where observations do not chain."""
    roles: dict[str, list[str]]
    """The source's keys for each role."""
    fields: dict[str, Field]
    labels: list[str]
    notes: list[str]


def preview(source: Path, compress: bool | str | None = None, **options: Any) -> Preview:
    """The options are those of `import_dataset`."""
    with start_job(source.expanduser(), None, **options) as (job, parts):
        with segments_of(parts, job) as segments:
            plan = find_fields(segments, job)
        with segments_of(parts, job) as segments:
            episodes = count_episodes(segments, job)
        fields = {name: field_of(form, compress, job) for name, form in plan.forms.items()}
    roles = defaultdict(list)
    for name, form in plan.forms.items():
        if top(name) in NAMES and form.key != DERIVED:
            roles[top(name)].append(form.key)
    labels, notes = list(plan.labels.kinds), list(job.notes)
    return Preview(
        str(job.found), plan.rows, episodes, job.detect_resets, roles, fields, labels, notes
    )
