"""ManiSkill: one `traj_<n>` group for each episode, and a JSON file beside them."""

from collections.abc import Iterator

from diskreplay.datasets.files import File, read_json
from diskreplay.datasets.hdf5 import Hdf5File
from diskreplay.datasets.segments import Job, Segment, episode, with_roles


def matches(file: File) -> bool:
    """Whether there are `traj_<n>` groups."""
    return isinstance(file, Hdf5File) and bool(file.numbered("", "traj"))


def read(file: File, job: Job) -> Iterator[Segment]:
    """One segment for each episode."""
    assert isinstance(file, Hdf5File)
    job.metadata.update(read_json(file.path.with_suffix(".json")))
    names = file.numbered("", "traj")
    job.note_unread(file.names, names)
    for name in names:
        yield episode(name, with_roles(file.columns(name), job), job)
