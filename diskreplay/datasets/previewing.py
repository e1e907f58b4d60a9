"""What an import would store, learned without making a store."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diskreplay.datasets.columns import DERIVED, top
from diskreplay.datasets.importing import field_of, segments_of, start_job
from diskreplay.datasets.planning import make_plan
from diskreplay.datasets.segments import ROLE_KEYS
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
            plan = make_plan(segments, job)
        with segments_of(parts, job) as segments:
            episodes = count_episodes(segments, job)
        fields = {name: field_of(form, compress, job) for name, form in plan.fields.items()}
    roles = defaultdict(list)
    for name, form in plan.fields.items():
        if top(name) in ROLE_KEYS and form.key != DERIVED:
            roles[top(name)].append(form.key)
    labels, notes = list(plan.labels.kinds), list(job.notes)
    return Preview(
        str(job.found_format), plan.rows, episodes, job.detect_resets, roles, fields, labels, notes
    )
