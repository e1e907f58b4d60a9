"""Stores of every kind of field, and a reading of all that one holds through every view."""

import contextlib
import os
import pickle
import resource
from pathlib import Path

import numpy as np

from diskreplay import DiskReplayError, Field
from tests.storage.stores import fork, opened, status_of

ROWS = 60
_MEMORY = 1 << 30


def make_store(path, graphs=False):
    """Three streams over several chunks, with evicted rows, a checkpoint and priorities."""
    random = np.random.default_rng(0)
    fields = {"ragged": Field(shape=(None, None)), "packed": Field(compress=True)}
    fields["story"] = Field("str", compress=True)
    with opened(path, ROWS, fields=fields) as buffer:
        for id in range(ROWS + 20):
            extra = {"graph": _graph(id)} if graphs else {}
            buffer.add(
                stream=id % 3,
                obs=np.full(300, id, np.uint8),
                next_obs=np.full(300, id + 3, np.uint8),
                reward=1.0,
                done=id % 11 == 0,
                text=f"row {id}",
                story=f"row {id} " * 30,
                info={"id": id},
                ragged=random.random((id % 4, 1 + id % 3)),
                packed=np.full(200, id),
                **extra,
            )
            if id == 30:
                buffer.prioritized().update([5], [3.0])
                buffer.checkpoint("early")
        buffer.prioritized().update([ROWS], [2.0])
        buffer.attrs["note"] = "kept"


def _graph(id):
    import torch
    from torch_geometric.data import Data

    edges = torch.zeros((2, id % 4), dtype=torch.long)
    return Data(x=torch.full((1 + id % 5, 3), float(id)), edge_index=edges, name=f"g{id}")


def _readings(buffer):
    views = (
        buffer.steps,
        lambda: buffer.steps(3, "zeros"),
        lambda: buffer.transitions(3, stack=2),
        lambda: buffer.transitions(2, keys=["reward", "obs"]),
        lambda: buffer.sequences(3, 2),
        lambda: buffer.sequences(4, partial=True),
        lambda: buffer.episodes(bootstrap=True),
        lambda: buffer.episodes(complete=True),
    )
    for view in views:
        yield lambda view=view: view()[:]
        yield lambda view=view: len(view()) and (view()[0], view()[-1], view().sample(16))
    yield lambda: buffer.sequences(2).prioritized().sample(16)
    yield lambda: (
        repr(buffer),
        dict(buffer.attrs),
        buffer.episode_table(),
    )
    yield buffer.verify


def _writings(buffer):
    yield lambda: buffer.extend(buffer)
    yield lambda: len(buffer) and buffer.add(buffer.pop())
    yield lambda: buffer.restore("early")
    yield lambda: buffer.episodes()[:]


def use(path):
    """The errors that the store gives, each of which must be one of the library's own."""
    errors = []

    @contextlib.contextmanager
    def noting():
        try:
            yield
        except DiskReplayError as error:
            errors.append((type(error).__name__, str(error)))

    for mode, uses in (("r", _readings), ("a", _writings)):
        with noting(), opened(path, mode=mode) as buffer:
            for one in uses(buffer):
                with noting():
                    one()
    return errors


def each_in_a_child(cases, work, scratch):
    """`work(case)` for each, in a child that may not crash, hang or take much more memory."""

    def run():
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = pages * os.sysconf("SC_PAGE_SIZE") + _MEMORY
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        results = []
        for case in cases:
            (scratch / "case").write_text(repr(case)[:500])
            results.append(work(case))
        (scratch / "results").write_bytes(pickle.dumps(results))

    assert status_of(fork(run)) == 0, (scratch / "case").read_text()
    return pickle.loads((scratch / "results").read_bytes())
