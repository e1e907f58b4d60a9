"""`Job`: one import. It has what the user asked for, and collects what the readers have to tell."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from diskreplay.datasets.checks import IncompleteError, listed, parse_json
from diskreplay.datasets.columns import Column
from diskreplay.fields.tree import is_under

OWN_KEY = "diskreplay"
"""Where an exported file has its `Export.description`."""
T = TypeVar("T")


@dataclass
class Job:
    scratch: Path
    """A folder for temporary files, which lasts as long as the import."""
    roles: dict[str, str | None]
    skip: Collection[str]
    format: str | None = None
    max_episode_steps: int | None = None
    compress: bool | str | None = None
    skip_incomplete: bool = False
    streams: int | None = None
    encoding: str | None = None
    padding: str | None = None
    root: Path = Path()
    """The source, or where it was unpacked."""
    in_folder: bool = False
    """Whether the source is a folder of loose files, each of which may be one episode."""
    shards: dict[Path, list[Path]] = field(default_factory=dict)
    """The files that make up one table, by the first of them."""
    usual_arrays: Collection[str] = ()
    """The .npy files that half of the folders have. A folder that lacks one is incomplete."""
    found_format: str | None = None
    part: Path = Path()
    """The one that is being read."""
    current_file: str | None = None
    """The name of the file of a folder that is open, for messages."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """What the source says about itself."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """For the store's `attrs`: "fps", and "names", which maps a field to its dimensions' names."""
    carried: dict[str, Any] = field(default_factory=dict)
    """What a reader hands from one file to the file that continues it."""
    results: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    """What `once` has kept."""
    flag_keys: dict[str, str] = field(default_factory=dict)
    """The source's key for each kind of end flag."""
    lone_flag: str | None = None
    """The key that was read as terminations, if no other flag tells time limits from them."""
    has_other_masks: bool = False
    """Whether a lone `masks` is 0 within some episode, so that it ends no episode of the source."""
    lacks_time_limits: bool = False
    """Whether no key is known to mark them, though the lengths may yet show that a flag does."""
    detects_resets: list[bool] = field(default_factory=list)
    """Whether `next_obs` shows resets in each run of steps. If all agree, the store looks too."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each incomplete episode or file was left out, by its `place`."""
    notes: dict[str, None] = field(default_factory=dict)

    def place(self, name: str) -> str:
        """A segment's name, with that of its file if there are several."""
        if not (file := self.current_file):
            return name
        stem = name.removesuffix(Path(file).name)
        return f"{name} of {file}" if stem == name else stem + file

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Around the reading of an episode or a file, which may raise `IncompleteError`.

        That refuses the import or, with `skip_incomplete`, ends the block and lists the name.
        """
        try:
            yield
        except IncompleteError as error:
            if not self.skip_incomplete:
                raise
            self.left_out.setdefault(self.place(name), str(error))

    def lose(self, name: str, why: str) -> None:
        """Something is known to be absent."""
        with self.attempt(name):
            raise IncompleteError(why)

    def once(self, name: object, work: Callable[..., T], *arguments: Any) -> T:
        """Do slow work on something of this part in the first reading, and keep the result."""
        if (key := (work, name, self.part)) not in self.results:
            self.results[key] = work(*arguments)
        result: T = self.results[key]
        return result

    def note(self, text: str) -> None:
        """Tell the user, once, of something skipped or assumed."""
        self.notes[text] = None

    def note_unread(self, names: Iterable[str], read: Iterable[str] = ()) -> None:
        """Tell the user of the members of a group that the format has no place for."""
        if unread := sorted(name for name in set(names).difference(read) if not self.skips(name)):
            self.note(f"skipped {listed(unread)}, outside the episodes")

    def describe(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Keep a source's metadata. Takes out and returns what `export_dataset` put in it."""
        own = metadata.pop(OWN_KEY, {})
        own = own if isinstance(own, dict) else parse_json(own, f"the metadata {OWN_KEY!r}")
        self.metadata.update(metadata)
        self.attrs.update({key: own[key] for key in ("fps", "names") if own.get(key)})
        return {key: value for key, value in own.items() if isinstance(value, dict)}

    def skips(self, name: str, column: Column | None = None) -> bool:
        """Whether the user left a column or a label out, by its field's name or by its key."""
        names = (name, column.name) if column else (name,)
        return any(is_under(name, key) for key in self.skip for name in names)
