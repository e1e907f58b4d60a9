"""Ranks share a pass, with equal numbers of batches."""

import itertools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from diskreplay import Field, NotEnoughDataError, ReplayBuffer
from diskreplay.loader.ranks import Share
from tests.helpers import PATIENCE, run_warm
from tests.loader.rows import checked_ids, flat, rows


def test_shares_are_equal_in_batches_and_repeat_an_item_only_if_they_must():
    for count, size, ranks in itertools.product(range(30), range(1, 6), range(1, 6)):
        for drop_last in (False, True):
            shares = [Share(count, size, drop_last, rank, ranks) for rank in range(ranks)]
            batches = [s.places(i).tolist() for s in shares for i in range(shares[0].batches)]
            turns = flat(batches)
            if drop_last:
                assert sorted(turns) == list(range(count - count % (size * ranks)))
                assert all(len(batch) == size for batch in batches)
            else:
                assert set(turns) == set(range(count))
                assert len(turns) == max(count, len(batches))
                assert all(1 <= len(batch) <= size for batch in batches)


def train(loader):
    """Each backward pass waits for the other rank's."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    for batch in loader:
        model(batch["obs"]).sum().backward()
        yield batch


def run_rank(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    meeting, limit = f"file://{folder}/meeting", timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", meeting, limit, world_size=2, rank=rank)
    writer = None if rank else ReplayBuffer(folder / "store")
    buffer = ReplayBuffer(folder / "store", mode="r")
    loader = buffer.loader(10)
    seen = {"len": len(loader), "epochs": [checked_ids(train(loader)) for _ in range(2)]}

    batches = iter(loader)
    seen["early"] = checked_ids(itertools.islice(batches, 2))
    if writer is not None:
        torch.save(loader.state_dict(), folder / "state")
    dist.barrier()
    resumed = buffer.loader(10)
    resumed.load_state_dict(torch.load(folder / "state", weights_only=True))
    seen["rest"], seen["resumed"] = checked_ids(batches), checked_ids(train(resumed))
    seen["sampled"] = checked_ids(buffer.loader(10, steps=3, seed=0))
    narrowed = buffer.where(rows=range(0, 101, 2), newest=50).split(0.2, by="row")[0]
    seen["narrowed"] = flat(narrowed.map(lambda batch: batch.ids.tolist()).loader(10))
    seen["items"] = narrowed[:].ids.tolist()

    batches = iter(buffer.loader(10, shuffle=False))
    if writer is not None:
        writer.extend(rows(101, 142))
    dist.barrier()
    seen["evicted"] = checked_ids(train(batches))

    queue = buffer.loader(10, follow=True, steps=2)
    seen["followed"] = checked_ids(train(queue))
    if writer is not None:
        torch.save(queue.state_dict(), folder / "queue")
        writer.extend(rows(142, 187))
    dist.barrier()
    queue = buffer.loader(10, follow=True)
    queue.load_state_dict(torch.load(folder / "queue", weights_only=True))
    queue.timeout = 0.1
    with pytest.raises(NotEnoughDataError):
        for batch in train(queue):
            seen["followed"] += checked_ids([batch])
    seen["missed"] = queue.missed

    ragged = ReplayBuffer(folder / "ragged", mode="r")
    budgeted = (ragged.loader(4, budget={"tokens": n}) for n in range(5, 15))
    seen["budgeted"] = [[batch.ids.tolist() for batch in loader] for loader in budgeted]

    with ReplayBuffer(folder / f"own{rank}") as own:
        own.extend(rows(0, 20 + rank))
        with pytest.raises(ValueError) as caught:
            iter(own.loader(10))
        with pytest.raises(ValueError, match="another store"):
            next(iter(own.loader(10, follow=True)))
    seen["refusal"] = str(caught.value)
    dist.destroy_process_group()
    print(json.dumps(seen))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of two real ranks saw of a store of 101 rows."""
    folder = tmp_path_factory.mktemp("ranks")
    with ReplayBuffer(folder / "store", capacity=101) as buffer:
        buffer.extend(rows(0, 101))
    with ReplayBuffer(folder / "ragged", fields={"tokens": Field(shape=(None,))}) as ragged:
        ragged.extend(tokens=[torch.ones(id % 7) for id in range(23)])
    with ThreadPoolExecutor(2) as pool:
        module = "tests.loader.test_ranks"
        outputs = pool.map(lambda rank: run_warm("-m", module, folder, rank), range(2))
        return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_unseeded_ranks_share_each_epoch(ranks):
    for one, two in zip(*(rank["epochs"] for rank in ranks), strict=True):
        assert len(one) == len(two) == ranks[0]["len"] == ranks[1]["len"] == 6
        assert all(one + two)
        assert sorted(flat(one + two)) == list(range(101))
    assert ranks[0]["epochs"][0] != ranks[0]["epochs"][1]


def test_ranks_resume_from_the_state_of_one(ranks):
    assert all(rank["resumed"] == rank["rest"] for rank in ranks)
    assert sorted(flat(flat(rank["early"] + rank["resumed"] for rank in ranks))) == list(range(101))


def test_ranks_with_one_seed_sample_different_batches(ranks):
    assert len({tuple(batch) for rank in ranks for batch in rank["sampled"]}) == 6


def test_ranks_share_a_narrowed_and_mapped_view(ranks):
    assert sorted(ranks[0]["narrowed"] + ranks[1]["narrowed"]) == ranks[0]["items"]
    assert 15 < len(ranks[0]["items"]) < 25


def test_eviction_leaves_the_batch_counts_equal(ranks):
    one, two = (rank["evicted"] for rank in ranks)
    assert len(one) == len(two) == 6
    assert sorted(flat(one + two)) == list(range(41, 101))


def test_ranks_share_a_queue_and_resume_it_from_the_state_of_one(ranks):
    one, two = (rank["followed"] for rank in ranks)
    assert flat(flat(zip(one, two, strict=True))) == [*range(41, 81), *range(86, 186)]
    assert ranks[0]["missed"] == ranks[1]["missed"] == 5


def test_ranks_get_as_many_batches_to_a_budget(ranks):
    for limit, one, two in zip(range(5, 15), *(r["budgeted"] for r in ranks), strict=True):
        assert len(one) == len(two) and sorted(flat(one + two)) == list(range(23))
        assert all(one + two)
        assert all(len(ids) == 1 or sum(id % 7 for id in ids) <= limit for ids in one + two)


def test_all_ranks_refuse_to_share_a_pass_over_different_stores(ranks):
    assert all("rank 1 has another store" in rank["refusal"] for rank in ranks)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
