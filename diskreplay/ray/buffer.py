"""`ShardedBuffer`, the public class: starts the shards, and makes writers and views."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Self

from diskreplay.buffer import ReplayBuffer, ViewKinds
from diskreplay.common.types import MAX_IDS
from diskreplay.common.urls import local_path
from diskreplay.errors import NoCheckpointError
from diskreplay.fields.arguments import check_count, check_output, check_seed
from diskreplay.fields.field import Field
from diskreplay.ray.cluster import Shards, require_ray, results
from diskreplay.ray.sampling import Sampler
from diskreplay.ray.views import Seeds, ShardedView, refusals
from diskreplay.ray.writer import ShardWriter
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.view import MAX_VIEWS


class ShardedBuffer(ShardedView, ViewKinds[ShardedView]):
    """Stores on the disks of a Ray cluster, sampled as one. It acts as its own `steps()` view.

    It creates the shards, or resumes them on the nodes that have them. Call `ray.init` first.

    Args:
        path: The folder, the same on every node, in which each shard is an ordinary store.
        shards: How many there are. It cannot change later.
        capacity: Rows kept by each shard.
        fields, roles, detect_resets, seed, output: As for `ReplayBuffer`.

    Raises:
        DiskReplayError: Ray is not running in this process.
        FileNotFoundError: Some shards have rows, and another is on no live node.
        SchemaError: An argument contradicts what the shards hold.
        StoreLockedError: Another buffer is writing to a shard.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        shards: int,
        capacity: float | None = None,
        *,
        fields: Mapping[str, Field] | None = None,
        roles: Mapping[str, str] | None = None,
        detect_resets: bool = True,
        seed: int | None = None,
        output: Literal["torch", "numpy"] = "torch",
    ) -> None:
        check_output(output)
        count = check_count(shards, "shards", 1, MAX_VIEWS)
        seeds = Seeds(None if seed is None else check_seed(seed))
        options = {
            "capacity": None if capacity is None else check_count(capacity, "capacity", 1, MAX_IDS),
            "fields": fields,
            "roles": roles,
            "detect_resets": detect_resets,
        }
        require_ray()
        folder = local_path(path).absolute()  # Links are for each node to follow.
        self._shards = Shards(folder, count, options)
        super().__init__(Sampler(self._shards, ItemSpec(), output), seeds)

    write, label, remove_label = refusals("write", "label", "remove_label")
    add_field, rename_field, remove_field = refusals("add_field", "rename_field", "remove_field")
    drop_episodes, undrop_episodes = refusals("drop_episodes", "undrop_episodes")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def writer(self, shard: int) -> ShardWriter:
        """A `ShardWriter` for one shard. Processes that share a shard need different streams."""
        return ShardWriter(self._shards, check_count(shard, "shard", 0, self._shards.count - 1))

    def commit(self) -> None:
        """Make every shard's rows and priorities so far survive a loss of power."""
        self._shards.call_each("run", ReplayBuffer.commit)

    def state_dict(self, name: str | None = None) -> dict[str, Any]:
        """Make a checkpoint on every shard, and return a few strings that refer to them all."""
        shards = self._shards.call_each("run", partial(ReplayBuffer.state_dict, name=name))
        return {"shards": shards, "generator": self._seeds.generator.state}

    def load_state_dict(self, state: Mapping[str, Any], *, continue_episodes: bool = False) -> None:
        """As `ReplayBuffer.load_state_dict`, on every shard. Stop the writers first.

        Raises:
            NoCheckpointError: A shard's checkpoint is gone, was replaced, or is of another store.
                No shard has changed.
        """
        shards, states = self._shards, state.get("shards", ())
        if len(states) != shards.count:
            raise NoCheckpointError(f"this is no state_dict of a buffer of {shards.count} shards")
        generator = int(state["generator"])
        results(shards.send(n, "check_state", own) for n, own in enumerate(states))
        load = partial(ReplayBuffer.load_state_dict, continue_episodes=continue_episodes)
        results(shards.send(n, "run", partial(load, state=own)) for n, own in enumerate(states))
        self._seeds.generator.state = generator

    def close(self) -> None:
        """Commit, and stop the shards, for every process that uses them."""
        self._shards.close()

    def _view(self, make: Callable[..., ItemSpec], *arguments: Any) -> ShardedView:
        return self._with(spec=make(*arguments))
