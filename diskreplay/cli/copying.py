"""The commands that make a new store or file. None of them overwrites a store or a dataset."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from diskreplay.cli.filters import Filters, episode_filters
from diskreplay.cli.group import diskreplay
from diskreplay.cli.terminal import EXISTING, NEW, STORE, checkpoint_option, print_table, say
from diskreplay.common.extras import needing
from diskreplay.common.progress import progress_bar
from diskreplay.fields.field import Field
from diskreplay.fields.roles import ROLE_KEYS
from diskreplay.fields.tree import is_under
from diskreplay.inspection.formatting import counted
from diskreplay.store.snapshot import Snapshot

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer

_COMPRESS = {"none": False, "lossless": True, "jpeg": "jpeg", "video": "video"}
compress_option = click.option(
    "--compress",
    type=click.Choice(list(_COMPRESS)),
    callback=lambda context, _, word: _COMPRESS.get(word),
    help="Compress large fields. Alone, it is lossless; jpeg and video apply to images.",
)
skip_option = click.option(
    "--skip", multiple=True, metavar="KEY", help="Leave out this key and all that is nested in it."
)


class _Compressing(click.Command):
    """Its `--compress` may come alone, even before a path, which Click would take as the value."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        spelled = [
            "--compress=lossless" if word == "--compress" and after not in _COMPRESS else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(context, spelled)


def _close_and_announce(verb: str, buffer: "ReplayBuffer", path: Path) -> None:
    with buffer:
        snapshot = Snapshot(buffer.store)
        rows, episodes = snapshot.rows, snapshot.count_episodes()
    say(f"{verb} {counted(rows, 'row')} in {counted(episodes, 'episode')} to {path}")


def _roles(context: click.Context, _: Any, given: tuple[str, ...]) -> dict[str, str | None]:
    from diskreplay.datasets.roles import COUNTER_ROLES

    roles = (*ROLE_KEYS, *COUNTER_ROLES)
    pairs = [text.partition("=") for text in given]
    if not all(equals and role in roles for role, equals, _ in pairs):
        raise click.BadParameter(f"it takes ROLE=KEY, with a role among {', '.join(roles)}.")
    return {role: key or None for role, _, key in pairs}


def _attrs(context: click.Context, _: Any, given: str | None) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(attrs := json.loads(given or "{}"), dict):
            return attrs
    raise click.BadParameter("""it takes a JSON object, as in '{"fps": 30}'.""")


def _format(context: click.Context, _: Any, given: str | None) -> str | None:
    from diskreplay.datasets.exporting import WRITERS
    from diskreplay.datasets.readers import ALIASES, FORMATS

    formats, aliases = (FORMATS, ALIASES) if context.command is import_ else (tuple(WRITERS), {})
    if given is not None and given not in (*formats, *aliases):
        raise click.BadParameter(f"{given!r} is not one of {', '.join(formats)}.")
    return given


@diskreplay.command("import", cls=_Compressing)
@click.argument("source", type=EXISTING)
@click.argument("path", type=NEW, required=False)
@click.option("--format", callback=_format, help="Name the format, if it is not recognised.")
@click.option(
    "--role",
    "roles",
    multiple=True,
    callback=_roles,
    metavar="ROLE=KEY",
    help="The source's key for obs, action, reward, next_obs, terminated, truncated, done, episode "
    "or step, if it is unusual. ROLE= says that it has none, and ROLE=x,y joins a table's columns.",
)
@skip_option
@click.option(
    "--max-episode-steps", type=click.IntRange(1), help="Mark an episode truncated at this length."
)
@click.option(
    "--streams",
    type=click.IntRange(1),
    help="The rows are those of so many envs or agents in turn.",
)
@click.option(
    "--padding",
    type=click.Choice(["drop", "keep"]),
    help="What to do with rows that look like no steps, such as a buffer's spare room.",
)
@click.option("--encoding", help="That of text tables that are not Unicode, such as cp1250 or gbk.")
@click.option(
    "--skip-incomplete",
    is_flag=True,
    help="Leave out the episodes whose files are absent or damaged.",
)
@compress_option
@click.option("--dry-run", is_flag=True, help="Say what would be stored, and store nothing.")
def import_(source: Path, path: Path | None, dry_run: bool, **options: Any) -> None:
    """Copy a LeRobot, D4RL, Minari or other dataset, or a table, into a new store.

    SOURCE is a file, a folder or a zip. PATH is the new store, which --dry-run does not need.
    Whatever is skipped or assumed is printed as a warning.

    \b
    Examples:
      diskreplay import hopper-medium-v2.hdf5 hopper.replay
      diskreplay import ~/.minari/datasets/D4RL/door/human-v2 door.replay
      diskreplay import demos.npz demos.replay --role obs=s --compress
      diskreplay import log.csv --dry-run
    """
    from diskreplay.datasets import import_dataset

    if dry_run:
        _preview(source, options)
    elif path is None:
        raise click.UsageError("Missing argument 'PATH'.")
    else:
        buffer = import_dataset(source, path, output="numpy", **options)
        _close_and_announce("Imported", buffer, path)


def _preview(source: Path, options: dict[str, Any]) -> None:
    from diskreplay.datasets.importing import preview

    about, plan = preview(source, **options)
    episodes = counted(len(plan.episodes.lasts), "episode")
    say(f"Format: {about['format']}")
    say(f"Would store {counted(plan.episodes.rows, 'row')} in {episodes}")
    say(f"Labels: {', '.join(plan.episodes.labels) or 'none'}")
    say()
    keys = {role: [key for n, key in plan.keys.items() if is_under(n, role)] for role in ROLE_KEYS}
    print_table(["Role", "Source key"], [(r, ", ".join(own)) for r, own in keys.items() if own])
    say()
    codecs: dict[Any, str] = {True: "lossless", False: ""}
    fields = [(n, f.brief(), codecs.get(f.compress, f.compress)) for n, f in plan.fields.items()]
    print_table(["Field", "Type", "Compression"], fields)
    if about["notes"]:
        say()
    for note in about["notes"]:
        say(f"Note: {note}")


@diskreplay.command()
@click.argument("path", type=STORE)
@click.argument("target", type=NEW)
@click.option(
    "--format",
    callback=_format,
    required=True,
    help="d4rl, minari, robomimic, npz, parquet, lerobot or zarr.",
)
@click.option("--fps", type=click.FloatRange(0, min_open=True), help="Steps a second, for LeRobot.")
@skip_option
@checkpoint_option
@episode_filters
@click.option(
    "--derive-next-obs", is_flag=True, help="If no next_obs is stored, use the following row's obs."
)
def export(
    path: Path, target: Path, checkpoint: str | None, filters: Filters, **options: Any
) -> None:
    """Write a store in another library's format.

    PATH is the store, and TARGET the file or folder to make, which must not exist.

    \b
    Examples:
      diskreplay export hopper.replay hopper.hdf5 --format d4rl
      diskreplay export hopper.replay ~/.minari/datasets/mine/hopper-v0 --format minari
    """
    from diskreplay.datasets import export_dataset

    export_dataset(filters.views([path], checkpoint)[0], target, **options)
    say(f"Exported {path} to {target}")


@diskreplay.command(cls=_Compressing)
@click.argument("sources", type=STORE, nargs=-1, required=True)
@click.argument("path", type=NEW)
@checkpoint_option
@episode_filters
@compress_option
@click.option(
    "--attrs",
    metavar="JSON",
    callback=_attrs,
    help="Entries of the new store's attrs, as in '{\"fps\": 30}'; null removes one. Sources that "
    "differ in fps or names need it.",
)
def merge(
    sources: tuple[Path, ...], path: Path, checkpoint: str | None, filters: Filters, **options: Any
) -> None:
    """Copy the episodes of one or more stores into a new one.

    SOURCES are stores with the same fields. PATH is the new store, which must not exist.

    \b
    Examples:
      diskreplay merge monday.replay tuesday.replay both.replay
      diskreplay merge pong.replay expert.replay --min-return 18 --complete --compress
      diskreplay merge robot.replay good.replay --label success --compress video
    """
    from diskreplay import copying

    views = filters.views(sources, checkpoint)
    _close_and_announce("Copied", copying.merge(views, path, output="numpy", **options), path)


@diskreplay.command()
@click.argument("env_id")
@click.argument("path", type=NEW)
@click.option(
    "--steps", type=click.IntRange(1), default=10_000, show_default=True, help="Steps to record."
)
@click.option("--seed", type=click.IntRange(0), help="Seeds the environment and the policy.")
@click.option("--info", is_flag=True, help="Store each step's info too.")
@click.option("--compress", is_flag=True, help="Compress the observations, losslessly.")
def record(
    env_id: str, path: Path, steps: int, seed: int | None, info: bool, compress: bool
) -> None:
    """Record a random policy in a Gymnasium environment.

    ENV_ID is a name for gymnasium.make; for a package other than ale-py, write MODULE:ID.
    PATH is the new store, which must not exist.

    \b
    Examples:
      diskreplay record CartPole-v1 cartpole.replay --steps 10000 --seed 0
      diskreplay record ALE/Pong-v5 pong.replay --steps 2000 --compress
    """
    with needing("gym"):
        import gymnasium

    from diskreplay.buffer import ReplayBuffer
    from diskreplay.gym import Record

    try:
        plain = gymnasium.make(f"ale_py:{env_id}" if env_id.startswith("ALE/") else env_id)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="'ENV_ID'") from None
    fields = {"obs": Field(compress=True)} if compress else None
    with plain, ReplayBuffer(path, mode="x", fields=fields, output="numpy") as buffer:
        env = Record(plain, buffer, info=info)
        env.action_space.seed(seed)
        env.reset(seed=seed)
        with progress_bar("Recording", steps, True) as advance:
            for _ in range(steps):
                _, _, terminated, truncated, _ = env.step(env.action_space.sample())
                if terminated or truncated:
                    env.reset()
                advance(1)
        _close_and_announce("Recorded", buffer, path)
