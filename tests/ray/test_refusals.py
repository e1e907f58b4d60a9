"""Ray never starts here: `ray.init` is replaced."""

import os

import pytest
import ray
from ray._private import node, ray_constants

from diskreplay import DiskReplayError
from diskreplay.ray import connect


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    calls = []

    def init(address, **options):
        calls.append(address)
        if address == "local":
            raise OSError("no room")

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    cluster, names = ray_constants.ENABLE_RAY_CLUSTER, set(os.environ)
    yield calls
    assert (set(os.environ), getattr(ray_constants, "ENABLE_RAY_CLUSTER", cluster)) == (
        names,
        cluster,
    )


def test_an_unchecked_release_may_only_join_a_cluster(calls, monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.610.0")
    with pytest.raises(DiskReplayError, match=r"loopback: Ray 2\.610\.0"):
        connect()
    connect("auto")
    assert calls == ["auto"]


@pytest.mark.parametrize(
    ("owner", "name"), [(node.Node, "start_api_server"), (ray_constants, "ENABLE_RAY_CLUSTER")]
)
def test_a_ray_without_what_confines_it_is_not_started(calls, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(DiskReplayError, match=name):
        connect()
    assert not calls


@pytest.mark.parametrize("options", [{"resources": {"TPU": 1}}, {"_node_ip_address": "elsewhere"}])
def test_options_that_leave_loopback_are_refused(calls, options):
    with pytest.raises(DiskReplayError, match="loopback"):
        connect(**options)
    assert not calls


def test_a_failed_start_leaves_ray_as_it_was():
    before = node.Node.start_api_server
    with pytest.raises(OSError, match="no room"):
        connect()
    assert node.Node.start_api_server is before
