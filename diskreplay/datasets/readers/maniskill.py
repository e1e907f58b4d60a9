"""ManiSkill: one `traj_<n>` group for each episode, and a JSON file beside them."""

from collections.abc import Iterator
from dataclasses import replace

from diskreplay.datasets.files.opening import File, read_json
from diskreplay.datasets.files.hdf5 import Hdf5File
from diskreplay.datasets.segments import Job, Segment, episode, with_roles

_NO_LABELS = ("episode_id", "elapsed_steps", "reset_kwargs")


def matches(file: File) -> bool:
    """Whether there are `traj_<n>` groups."""
    return isinstance(file, Hdf5File) and bool(file.numbered("", "traj"))


def read(file: File, job: Job) -> Iterator[Segment]:
    """One segment for each episode."""
    assert isinstance(file, Hdf5File)
    sidecar = read_json(file.path.with_suffix(".json"))
    job.metadata.update(sidecar)
    entries = sidecar["episodes"] if isinstance(sidecar.get("episodes"), list) else []
    facts = {f"traj_{e.get('episode_id')}": e for e in entries if isinstance(e, dict)}
    names = file.numbered("", "traj")
    job.note_unread(file.names, names)
    for name in names:
        labels = {k: v for k, v in facts.get(name, {}).items() if k not in _NO_LABELS}
        segment = episode(name, with_roles(file.columns(name), job), job)
        yield replace(segment, labels=labels | file.attrs(name))
