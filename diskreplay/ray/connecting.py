"""Joins a Ray cluster, or starts an instance that reaches nothing outside this machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import ray

from diskreplay.errors import DiskReplayError

_CHECKED_RELEASES = ("2.61",)
"""Those whose source was read for what it contacts. The `ray` extra has the same bound."""
_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on every system this makes the node's address loopback. Otherwise Ray
    # finds one from the route to a public DNS server, and listens on all interfaces.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def connect(address: str | None = None, **options: Any) -> None:
    """Join the cluster at `address` or `$RAY_ADDRESS`; with neither, start a local instance.

    A local instance is on loopback alone, with no dashboard and no usage reporting. It lasts until
    `ray.shutdown()`, or the end of this process.

    Args:
        address: As for `ray.init`, such as `"auto"` or `"head:6379"`.
        **options: For `ray.init`, such as `num_cpus`.

    Raises:
        DiskReplayError: A local instance could not be kept on loopback. Nothing was started.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        _start_local(options)
    else:
        ray.init(address, **options)


def ensure_connected() -> None:
    if not ray.is_initialized():
        connect()


def _start_local(options: dict[str, Any]) -> None:
    if ".".join(ray.__version__.split(".")[:2]) not in _CHECKED_RELEASES:
        _refuse(f"Ray {ray.__version__} is not one of the releases {_CHECKED_RELEASES}")
    # On finding a TPU, Ray asks the cloud's metadata service about it.
    resources = {"TPU": 0} | (options.pop("resources", None) or {})
    if resources["TPU"] or options.get("_node_ip_address") not in (None, "127.0.0.1"):
        _refuse("TPUs and _node_ip_address reach beyond it")
    with ExitStack() as stack:
        worker = _confine(stack)
        with _environment(_LOCAL_ENVIRONMENT):  # For the processes that Ray starts.
            ray.init("local", include_dashboard=False, resources=resources, **options)
        _close_at_shutdown(stack.pop_all(), worker.node)


def _confine(stack: ExitStack) -> Any:
    """Change what Ray has no option for, until `stack` closes. Returns this process's worker."""
    try:
        from ray._common.usage import usage_lib
        from ray._private import node, ray_constants, worker

        # Ray starts the API server even with no dashboard and no usage reporting, and it then
        # only asks three metadata services what cloud this is.
        stack.enter_context(patch.object(node.Node, "start_api_server"))
        # These two do for this process what the environment does for the others.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        off = usage_lib.UsageStatsEnabledness.DISABLED_EXPLICITLY
        stack.enter_context(patch.object(usage_lib, "_usage_stats_enabledness", lambda: off))
        return worker.global_worker
    except (ImportError, AttributeError) as error:
        _refuse(f"this build of Ray is not as expected ({error})")


def _close_at_shutdown(stack: ExitStack, node: Any) -> None:
    kill = node.kill_all_processes

    def kill_and_close(*arguments: Any, **options: Any) -> None:
        with stack:
            kill(*arguments, **options)

    node.kill_all_processes = kill_and_close


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """Unlike `patch.dict`, it keeps the variables that Ray itself sets meanwhile."""
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _refuse(reason: str) -> NoReturn:
    raise DiskReplayError(
        f"a local Ray instance cannot be kept on loopback: {reason}. Give connect() the address "
        "of a cluster or, for Ray's own defaults, call ray.init() first"
    )
