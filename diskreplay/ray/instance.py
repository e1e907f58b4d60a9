"""Joins a Ray cluster, or starts an instance that reaches nothing outside this machine."""

import os
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node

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
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address != "local":
        ray.init(address, **options)
        return
    os.environ.update(_LOCAL_ENVIRONMENT)  # For the processes that Ray starts.
    # On finding a TPU, Ray asks the cloud's metadata service about it.
    resources = {"TPU": 0} | (options.pop("resources", None) or {})
    # Ray has no option against the API server, which it starts even with no dashboard and no
    # usage reporting, and which then only asks three metadata services what cloud this is.
    no_api_server = patch.object(Node, "start_api_server")
    with no_api_server, patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        ray.init("local", include_dashboard=False, resources=resources, **options)


def ensure_connected() -> None:
    if not ray.is_initialized():
        connect()
