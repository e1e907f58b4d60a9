"""ALOHA: an HDF5 file for each episode, with `action` and `observations/qpos`."""

import re
from collections.abc import Iterator

from diskreplay.common.advice import option
from diskreplay.datasets.files.hdf5 import Hdf5File
from diskreplay.datasets.files.images import from_opencv
from diskreplay.datasets.files.opening import File
from diskreplay.datasets.roles import with_roles
from diskreplay.datasets.segments import Job, Segment, episode, number_label

_MARKS_EPISODES = re.compile("done|termin|trunc|timeout|episode|index|mask", re.IGNORECASE)


def matches(file: File) -> bool:
    """Whether the file has ALOHA's keys, and is not a flat file of many episodes with the same."""
    return (
        isinstance(file, Hdf5File)
        and "action" in file.names
        and "qpos" in file.members("observations")
        and (not any(map(_MARKS_EPISODES.search, file.names)) or "sim" in file.attrs())
    )


def read(file: Hdf5File, job: Job) -> Iterator[Segment]:
    """The file's one episode, with its attributes as labels."""
    labels = number_label(file.path.name) | file.attrs()
    columns = with_roles(file.columns(without=("compress_len",)), job)
    # The recorder that sets `compress` hands RGB frames to OpenCV, which takes them for BGR.
    is_swapped = labels.pop("compress", False)
    for name, column in columns.items():
        if column.compress == "jpeg" and column.shape[3] == 3:
            job.note(
                "the attribute 'compress' marks ALOHA's recorder, whose JPEGs have red and blue "
                "exchanged, so they are exchanged back, as in its loader; "
                f"{option('format', 'd4rl')} reads them as a picture viewer does"
                if is_swapped
                else "JPEG frames are read as a picture viewer shows them; if RGB frames were "
                "saved through OpenCV, red and blue are exchanged, and setting the files' "
                "attribute 'compress' undoes that"
            )
            columns[name] = from_opencv(column) if is_swapped else column
    for key in ("fps", "frame_rate"):
        if isinstance(labels.get(key), int | float):
            job.attrs["fps"] = labels[key]
    yield episode(file.path.name, columns, job, labels)
