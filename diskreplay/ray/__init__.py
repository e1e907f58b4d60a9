"""A buffer sharded over Ray actors, and a store as a Ray Data source."""

from diskreplay.common.extras import needing

with needing("ray", __name__):
    from diskreplay.ray.buffer import ShardedBuffer
    from diskreplay.ray.data import read_store

__all__ = ["ShardedBuffer", "read_store"]
