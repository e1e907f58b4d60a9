"""Files with a group for each episode: Minari's, ManiSkill's, robomimic's and anyone's."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets import segments
from diskreplay.datasets.checks import malformed, natural_key, parse_json, read_json
from diskreplay.datasets.columns import Column, Columns, first_under, top
from diskreplay.datasets.files.file import File
from diskreplay.datasets.files.hdf5 import Hdf5File
from diskreplay.datasets.job import Job
from diskreplay.datasets.minari_spaces import compact, leaves, shape_of
from diskreplay.datasets.readers import flat
from diskreplay.datasets.roles import flat_roles, renamed, with_own_names, with_roles
from diskreplay.datasets.rules import keys
from diskreplay.datasets.rules.padding import one_episode, trimmed
from diskreplay.datasets.segments import SPLITS, Segment, count_steps, episode, number_label
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLE_KEYS, plain_name
from diskreplay.fields.tree import join
from diskreplay.sampling.episodes import COLUMNS

NO_LABELS = ("id", "total_steps", *(f"rewards_{f}" for f in ("sum", "mean", "std", "min", "max")))
"""The metadata of an episode that Minari derives from its rows."""
_NUMBERED_KEYS = (r"(?P<episode>\D*\d+)_(?P<key>.+)", r"(?P<key>\D+?)[_/]?(?P<episode>\d+)")
_MAIN_KEYS = (*ROLE_KEYS["action"], *ROLE_KEYS["reward"], *ROLE_KEYS["obs"])


def numbered(file: File, parent: str, prefix: str) -> list[str]:
    """The members of an HDF5 group that are called `<prefix>_<number>`, in order."""
    names = file.members(parent) if isinstance(file, Hdf5File) else []
    found = filter(re.compile(rf"{prefix}_\d{{1,99}}").fullmatch, names)
    return sorted(found, key=lambda name: int(name[len(prefix) + 1 :]))


def _episodes(
    file: Hdf5File,
    parent: str,
    prefix: str,
    job: Job,
    build: Callable[[str, Columns, dict[str, Any]], Segment],
    no_labels: Collection[str] = (),
) -> Iterator[Segment]:
    """Each numbered group, as `build` makes it of its name, its arrays and its labels."""
    names = numbered(file, parent, prefix)
    job.note_unread(file.members(parent), names)
    for name in (name for name in names if not job.skips(name)):
        with job.attempt(name):
            labels = number_label(name) | file.attrs(join(parent, name), no_labels)
            if columns := file.columns(join(parent, name)):
                yield build(name, columns, labels)
            else:
                job.note(f"skipped {name!r}, which is no group of arrays")


def maniskill(file: Hdf5File, job: Job) -> Iterator[Segment]:
    """`traj_<n>` groups, and a JSON file beside them."""
    sidecar = read_json(file.path.with_suffix(".json"))
    job.describe(file.attrs() | sidecar)
    entries = sidecar["episodes"] if isinstance(sidecar.get("episodes"), list) else []
    by_name = {f"traj_{e.get('episode_id')}": e for e in entries if isinstance(e, dict)}

    def build(name: str, columns: Columns, labels: dict[str, Any]) -> Segment:
        derived = ("episode_id", "elapsed_steps", "reset_kwargs")
        entry = {key: value for key, value in by_name.get(name, {}).items() if key not in derived}
        return one_episode(name, flat_roles(columns, job), job, entry | labels)

    return _episodes(file, "", "traj", job, build)


def minari(file: Hdf5File, job: Job) -> Iterator[Segment]:
    """`episode_<n>` groups, whose images may be JPEGs."""
    metadata = file.attrs()
    if file.path.name == "main_data.hdf5":
        metadata |= read_json(file.path.with_name("metadata.json"))
    fields = job.describe(metadata).get("fields", {})
    shapes = read_spaces(len(numbered(file, "", "episode")), job)

    def build(name: str, columns: Columns, labels: dict[str, Any]) -> Segment:
        if not (shapes or fields):  # Minari's own files have spaces.
            return one_episode(name, flat_roles(columns, job), job, labels)
        for key in shapes.keys() & columns.keys():
            if len(shapes[key]) > 1 and columns[key].dtype.kind in "uO":  # It may be JPEG bytes.
                columns[key] = as_in_space(columns[key], shapes[key])
        columns = renamed(with_roles(columns, job), lambda key: str(fields.get(key, key)))
        return episode(name, columns, job, labels)

    return _episodes(file, "", "episode", job, build, NO_LABELS)


def as_in_space(column: Column, shape: tuple[int, ...]) -> Column:
    """Grey JPEG frames have a channel too many, and Minari's Arrow storage has flat rows."""
    if column.problem or math.prod(shape) != math.prod(column.shape[1:]):
        return column.misfit(f"its space has {shape}")
    return column.reshaped(shape)


def read_spaces(episodes: int, job: Job) -> dict[str, tuple[int, ...]]:
    """Check a Minari dataset's metadata, and return the shape that its spaces give each key."""
    metadata, shapes = job.metadata, {}
    for key, entry in {"observations": "observation_space", "actions": "action_space"}.items():
        with malformed(entry):
            if isinstance(metadata.get(entry), str):
                metadata[entry] = compact(parse_json(metadata[entry], entry))
                for name, space in leaves(metadata[entry], key):
                    shapes[name] = np.empty((0, *shape_of(space))).shape[1:]
    if isinstance(total := metadata.get("total_episodes"), int) and total > episodes:
        job.lose("some episodes", f"the metadata counts {total} episodes, but there are {episodes}")
    return (
        {} if metadata.get("flattened_observation") or metadata.get("flattened_action") else shapes
    )


def robomimic(file: Hdf5File, job: Job) -> Iterator[Segment]:
    """`data/demo_<n>` groups, which LIBERO and robosuite have too, and lists of them in `mask`."""
    attrs, shared = file.attrs("data"), {}
    own = job.describe(file.attrs() | attrs)
    made = own.get("made", ())  # What an export added for robomimic's sake.
    if "problem_info" in attrs:
        task = parse_json(attrs["problem_info"], "problem_info").get("language_instruction")
        shared["task"] = "".join(map(str, task)).strip('"') if isinstance(task, str | list) else ""
    is_libero = job.format == "libero" or (bool(shared) and job.format is None)
    job.note_unread(file.names, ["data", "mask"])
    masks = {}
    for mask, column in file.columns("mask").items():
        if len(column.shape) != 1:
            job.note_unread([f"mask/{mask}"])
        elif f"mask/{mask}" not in made:
            masks[f"mask_{mask}" if mask in COLUMNS else mask] = set(column.load().tolist())

    def build(name: str, columns: Columns, labels: dict[str, Any]) -> Segment:
        columns = {key: c for key, c in columns.items() if key not in made and top(key) not in made}
        if "fields" in own:
            columns = with_own_names(columns, own["fields"], job)
        else:  # `dones` marks success, often for many steps on end, so it stays an ordinary field.
            columns = with_roles(columns, job, {**ROLE_KEYS, "next_obs": ("next_obs",), "done": ()})
            if labels.get("num_samples") != count_steps(columns):  # Or all are said to be steps.
                columns = trimmed(columns, job, is_episode=True)
        labels = shared | {mask: name in demos for mask, demos in masks.items()} | labels
        return _demonstration(name, columns, labels, is_libero, job)

    return _episodes(file, "data", "demo", job, build)


def _demonstration(
    name: str, columns: Columns, labels: dict[str, Any], is_libero: bool, job: Job
) -> Segment:
    length, roles = count_steps(columns), set(map(top, columns))
    if (states := columns.get("states")) and states.length < length:  # Some have a dummy.
        columns["states"] = states.misfit(f"there are {length} steps")
    if labels.pop("num_samples", length) != length:
        job.note("'num_samples' disagrees with a demonstration's arrays; every row was kept")
    for key, column in columns.items():
        if top(key) == "next_obs" and _repeats(column, columns.get(key[len("next_") :]), length):
            job.note("where 'next_obs' repeats 'obs' and has a row more, its first row was cut")
            columns[key] = column.rows(1, length + 1)
    if is_libero and length and "obs" in roles and "next_obs" not in roles:
        job.note(
            "LIBERO records obs after the step's action, so each action is paired with the obs of "
            f"the row before, and the first is left out; {option('format', 'robomimic')} keeps the "
            "rows"
        )
        late = roles - {"obs", "robot_states"}
        columns = segments.paired(columns, np.array([length - 1]), length, late=late)
        length -= 1
    if "dones" not in columns or not length or roles & {*FLAGS} or "terminated" in job.roles:
        return episode(name, columns, job, labels)
    columns["dones"] = columns["dones"].squeezed()
    dones = columns["dones"].true_rows(length)
    columns["terminated"] = Column.flag("dones", dones[dones == length - 1], length)
    segment = episode(name, columns, job, labels)
    # A time limit sets `dones` on one step, and success from then on. LIBERO's all succeed.
    if is_libero or length - 2 in dones:
        segment.marks["succeeds"] = segment.lasts
    return segment


def _repeats(next_obs: Column, obs: Column | None, length: int) -> bool:
    """Some recorders save the whole trajectory, first observation included, as `next_obs`."""
    if obs is None or (obs.length, next_obs.length) != (length, length + 1):
        return False
    return all(np.array_equal(v, next_obs.read(start, start + len(v))) for start, v in obs.slabs())


def any_file(file: File, job: Job) -> Iterator[Segment]:
    """Each episode may have a group of any name, or keys with its number. Else the file is flat."""
    has_roles = _has_role(file.names, job)
    may_be_flat = has_roles and not any("0" in file.members(key) for key in ROLE_KEYS["action"])
    is_named = any(top(key or "") in file.names for key in job.roles.values())
    if job.streams or may_be_flat or is_named or flat.is_exported(file):
        return flat.read(file, job)

    def has_steps(parent: str) -> bool:
        return any(_has_role(file.members(join(parent, n)), job) for n in file.members(parent)[:20])

    if not has_roles and (parents := [""] if has_steps("") else [*filter(has_steps, file.names)]):
        job.describe(file.attrs() | file.attrs(parents[0]))
        groups = [join(parent, name) for parent in parents for name in file.members(parent)]
        return _any_groups(file, sorted(groups, key=natural_key), job)
    paths = [join(n, m).rstrip("/") for n in file.names for m in file.members(n) or [""]]
    for pattern in _NUMBERED_KEYS:
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for match in filter(None, map(re.compile(pattern).fullmatch, paths)):
            found[match["episode"]][match["key"]] = match[0]
        rest = set(paths).difference(*(own.values() for own in found.values()))
        is_flat = (rest or len(paths) < 2) if has_roles else _has_role(rest, job)
        if not is_flat and any(_has_role(own, job) for own in found.values()):
            job.note_unread(rest)
            job.describe(file.attrs())
            return _numbered_keys(file, found, job)
    return flat.read(file, job)


def _has_role(names: Collection[str], job: Job) -> bool:
    return any(plain_name(top(name)) in _MAIN_KEYS or name in job.roles.values() for name in names)


def _any_groups(file: File, groups: list[str], job: Job) -> Iterator[Segment]:
    with_steps = {group for group in groups if _has_role(file.members(group), job)}
    # As in Diffusion Policy's layout, the list of episodes may lie beside the one group of steps.
    beside: Columns = {}
    with suppress(DatasetError):
        beside = keys.episode_lists(file.columns("", with_steps)) if len(with_steps) == 1 else {}
    job.note_unread([*groups, *file.names], [*with_steps, *map(top, [*with_steps, *beside])])
    for group in filter(with_steps.__contains__, groups):
        with job.attempt(group):
            columns, attrs = file.columns(group) | beside, file.attrs(group)
            labels: dict[str, Any] = {}
            if top(group) in SPLITS or ("/" in group and top(groups[0]) != top(groups[-1])):
                labels["split" if top(group) in SPLITS else "group"] = top(group)
            if group in SPLITS:
                job.describe({group: attrs} if attrs else {})
            yield from _group(group, columns, job, labels, {} if group in SPLITS else attrs)


def _numbered_keys(file: File, found: dict[str, dict[str, str]], job: Job) -> Iterator[Segment]:
    """`found` has the arrays' names in the file, by episode and then by key."""
    for number in sorted(found, key=natural_key):
        columns = {key: replace(file.column(name), name=key) for key, name in found[number].items()}
        yield from _group(f"part {number}" if number.isdecimal() else number, columns, job, {}, {})


def _group(
    name: str, source: Columns, job: Job, labels: dict[str, Any], attrs: dict[str, Any]
) -> Iterator[Segment]:
    """An episode or, unless it is named as one, a split's, a run's or a task's episodes."""
    columns, is_named = flat_roles(source, job), number_label(name.rpartition("/")[2])
    if name in SPLITS or (not is_named and _holds_several(columns, job)):
        labels |= {} if name in SPLITS else {"group": name}
        for segment in flat.read_columns(name, source, job, {}):
            yield replace(segment, labels=labels | attrs | segment.labels)
    else:
        job.note("each group of arrays, or each number in their keys, was read as an episode")
        labels |= number_label(re.sub(r"^\D+", "", name))
        yield one_episode(name, columns, job, labels | attrs)


def _holds_several(columns: Columns, job: Job) -> bool:
    """Whether these are a run's or a task's steps, by their ids, a list, or flags within them."""
    obs, length = first_under(columns, "obs"), count_steps(columns)
    if not (obs and length) or obs.length == length + 1:
        return False
    if any(columns[flag].squeezed().shape[1:] for flag in FLAGS if flag in columns):
        return True  # Each of several envs has its own.
    ids = keys.episode_ids(columns, length, job, False)
    ends = segments.flagged_rows(columns, length)
    if keys.episode_lists(columns) or (ids and ids.read(0, 1) != ids.read(length - 1, length)):
        return True
    stays_on = 2 * np.count_nonzero(np.diff(ends) == 1) >= len(ends)
    return not stays_on and bool(ends[0] < length - 1)
