"""Finds each shard's node, starts the actors there, and calls them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import ClosedError, CorruptStoreError, DiskReplayError, SchemaError
from diskreplay.ray.shard import Shard
from diskreplay.store.folders import holds_store, open_reader

_NAME = re.compile(r"shard-(\d+)-of-(\d+)")
# Ray also spends a retry for each second that an actor cannot be reached.
_RETRIES = 100


def require_ray() -> None:
    """Ray would otherwise start an instance of its own, though a cluster may have been meant."""
    if not ray.is_initialized():
        raise DiskReplayError(
            "Ray is not running in this process; first call ray.init(), or ray.init(address) to "
            "join a cluster"
        )


def results(references: Iterable[Any]) -> list[Any]:
    """The results of remote calls. An error is raised as it was there."""
    try:
        return ray.get(list(references))
    except RayTaskError as error:
        raise error.cause from None


def _pinned(node: str) -> dict[str, Any]:
    """Options to run on one node alone, even when tasks have taken all of its CPUs."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _stores_here(path: Path, count: int) -> dict[int, tuple[str, int]]:
    """The UUID and the end id of each shard that this node sees."""
    if path.exists() and holds_store(path):
        raise FileExistsError(f"{path} is a store, not a folder of shards")
    stores = {}
    for folder in path.glob("shard-*"):
        if (match := _NAME.fullmatch(folder.name)) and holds_store(folder):
            if int(match[2]) != count:
                raise SchemaError(f"{path} has {match[2]} shards, not {count}")
            store = open_reader(folder, check_tail=False)
            stores[int(match[1])] = store.uuid, store.latest().end
    return stores


def _place(path: Path, count: int) -> list[str]:
    """A node for each shard: one that has its store or, for a new buffer, each in turn."""
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda n: n["NodeID"])
    nodes = [node["NodeID"] for node in alive]
    workers = [node["NodeID"] for node in alive if node["Resources"].get("CPU")] or nodes
    look = ray.remote(_stores_here)
    seen = results(look.options(**_pinned(node)).remote(path, count) for node in nodes)
    has_rows = any(end for stores in seen for _, end in stores.values())
    places = []
    for index in range(count):
        homes = {
            n: stores[index][0] for n, stores in zip(nodes, seen, strict=True) if index in stores
        }
        if len(set(homes.values())) > 1:
            raise CorruptStoreError(f"nodes {list(homes)} have different shards {index} of {path}")
        if has_rows and not homes:
            raise FileNotFoundError(f"shard {index} of {path} is on no node; is its node down?")
        choices = [node for node in workers if node in homes] or list(homes) or workers
        places.append(choices[index % len(choices)])
    return places


class Shards:
    """The actors of one buffer. They last as long as the process that started them."""

    def __init__(self, path: Path, count: int, options: dict[str, Any]) -> None:
        self.path, self.count = path, count
        actor = ray.remote(max_restarts=-1, max_task_retries=_RETRIES)(Shard)
        self._actors: list[Any] = [
            actor.options(**_pinned(node)).remote(
                index, path / f"shard-{index}-of-{count}", options
            )
            for index, node in enumerate(_place(path, count))
        ]
        try:
            self.call_each("open")
        except BaseException:
            self._kill()
            raise

    def send(self, index: int, method: str, *arguments: Any) -> Any:
        """Start a call, for `results`."""
        if not self._actors:
            raise ClosedError(f"{self.path} is closed")
        return getattr(self._actors[index], method).remote(*arguments)

    def call_each(self, method: str, *arguments: Any) -> list[Any]:
        return results(self.send(index, method, *arguments) for index in range(self.count))

    def close(self) -> None:
        if self._actors:
            closing = [actor.run.remote(ReplayBuffer.close) for actor in self._actors]
            try:
                ray.wait(closing, num_returns=self.count)  # One that fails stops no other's commit.
                results(closing)
            finally:
                self._kill()

    def _kill(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
