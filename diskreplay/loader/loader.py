"""`Loader`: what `View.loader` returns."""

from collections import abc
from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from diskreplay._native.generator import Generator
from diskreplay.batch import Batch
from diskreplay.fields.arguments import MAX_BATCH, check_count, check_exponent, check_seed
from diskreplay.loader import ranks
from diskreplay.loader.budget import Budget
from diskreplay.loader.devices import Transfer
from diskreplay.loader.epochs import Epochs, Pass, refuse_rebuilding
from diskreplay.loader.jobs import Job, Read, Runner, generators
from diskreplay.loader.order import Order
from diskreplay.loader.pacing import Pace
from diskreplay.loader.queue import Queue, Run
from diskreplay.loader.workers import Workers
from diskreplay.sampling.query import Query

_MAX_STEPS = 1 << 62
_NEW_PASS = "to start a new pass here, call set_epoch in place of load_state_dict"
_MAX_WORKERS = 1 << 10
_AHEAD = 2


class Loader(DataLoader[Batch]):
    """A `DataLoader` of a view's batches. Make one with `View.loader`, which lists the arguments.

    Each loop over it is a *pass*: every item once, in a new order, or `steps` sampled batches.
    With `follow` it is a queue, and each pass goes on from the last.
    Under `torch.distributed` it splits a pass over the ranks by itself. All ranks must start a
    pass over every item together, since they agree on its items then.

    Raises:
        ValueError: An argument is out of range; the view has priorities or weights, and the loader
            no `steps`, or `follow`; or it has priorities, and the loader has workers.
        NotEnoughDataError: A pass starts over a side of a split that got none of the items.
    """

    def __init__(
        self,
        view: Any,
        batch_size: int,
        steps: int | None,
        shuffle: bool,
        drop_last: bool,
        device: Any,
        num_workers: int,
        seed: int | None,
        samples_per_insert: float | None,
        follow: bool,
        budget: Mapping[str, int] | None,
    ) -> None:
        query: Query = view.query
        self._query, self._shuffle = query, bool(shuffle)
        self._size = check_count(batch_size, "batch_size", 1, MAX_BATCH)
        self._steps = None if steps is None else check_count(steps, "steps", 0, _MAX_STEPS)
        self._pace = None if samples_per_insert is None else Pace(query, samples_per_insert)
        self._budget, self._epochs = Budget(query, self._size, budget), Epochs(view)
        super().__init__(
            view,
            self._size,
            sampler=self._epochs,
            drop_last=bool(drop_last),
            num_workers=check_count(num_workers, "num_workers", 0, _MAX_WORKERS),
        )
        self._queue = Queue(query, self._budget, self.drop_last) if follow else None
        self._check_sampler()
        device = None if device is None else torch.device(device)
        if self._queue:  # It asks `where`. A worker's copy of a function may answer otherwise.
            query = query.changed(lambda part: replace(part, filters=part.filters.for_reading()))
        if self.num_workers:
            query = query.without_late()
        self._runner = Runner(query, None if device is None else "torch", self._size)
        self._transfer = None if device is None or device.type == "cpu" else Transfer(device)
        self._seed = query.store.generator.take(1) if seed is None else check_seed(seed)

    def _check_sampler(self) -> None:
        query = self._query
        has_weights = len(query.shares) or any(part.filters.weights for part in query.parts)
        if self._queue and (has_weights or query.alpha is not None):
            raise ValueError(
                "follow=True gives each item once, so it would ignore the view's weights or "
                "priorities; follow a view that has none, or give steps= alone to sample by them"
            )
        if has_weights and self._steps is None:
            raise ValueError(
                "a pass over every item once would ignore the view's weights; give steps= to "
                "sample by them, or use a view without weights"
            )
        if query.alpha is not None:
            if self._steps is None:
                raise ValueError("a prioritized loader samples its batches, so it needs steps=")
            if self.num_workers:
                raise ValueError(
                    "a prioritized loader needs num_workers=0: workers would not see update()"
                )

    @property
    def beta(self) -> float:
        """The exponent of a prioritized view's `batch.weights`. It can be set during a pass."""
        return self._runner.beta

    @beta.setter
    def beta(self, value: float) -> None:
        if self._query.alpha is None:
            raise ValueError("beta is for the loader of a prioritized view; use view.prioritized()")
        self._runner.beta = check_exponent(value, "beta")

    @property
    def missed(self) -> int:
        """With `follow`: how many items were found to have been evicted before their turn."""
        return self._queue.missed if self._queue else 0

    @property
    def collate_fn(self) -> Any:
        """There is none. Only code that rebuilds a loader asks for it, and is refused."""
        refuse_rebuilding()

    @collate_fn.setter
    def collate_fn(self, function: Any) -> None:
        if function is not default_collate:  # Which `DataLoader.__init__` sets.
            raise TypeError(
                "a view's loader reads whole batches and has no collate_fn; to change them, use "
                "view.map(function).loader(...)"
            )

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole pass that starts now.

        Raises:
            TypeError: It has `follow` or a `budget`, and no `steps`.
        """
        if self._steps is not None:
            return self._steps
        if self._queue or self._budget.limits:
            raise TypeError("a loader with follow= or budget= has no len() unless it has steps=")
        return self._share(len(self._query)).batches

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return self._deliver(self._start())

    def _start(self) -> Pass:
        self._check_sampler()
        current = self._epochs.next
        if self._steps is None and current.order is None and not self._queue:
            own = Order.of(self._query)
            agreed = ranks.of_first(lambda: (self._seed, current.epoch, self._cut(own, current)))
            ranks.check_stores(own.suits(agreed[2]))
            self._seed, current.epoch, current.order = agreed
            if not current.order.count:
                self._query.check_split()
        return self._epochs.start()

    def _key(self, current: Pass) -> int | None:
        return Generator(current.epoch, 0, self._seed).state if self._shuffle else None

    def _cut(self, order: Order, current: Pass) -> Order:
        if not self._budget.limits:
            return order
        edges = self._budget.edges(order.pieces(self._key(current)))
        return replace(order, edges=ranks.levelled(edges, order.count, self.drop_last))

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass the order of this epoch. Without this call, epochs count up from 0.

        If a state that was saved during that epoch has been loaded, the pass still resumes it.
        """
        self._epochs.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain data. Rank 0's serves every rank."""
        current, uuids = self._epochs.current, self._query.uuids()
        order = current.order
        state = self._epochs.state() | {
            "settings": self._settings(),
            "seed": self._seed,
            "beta": self._runner.beta,
            "items": order and [order.stores, order.count, order.starts, order.shifts, order.edges],
        }
        if not self._query.mixed:
            state["store"] = uuids[0]
        if self._pace:
            state |= {"delivered": self._pace.delivered, "rows": self._pace.rows()}
        if current.carried:
            state["carried"] = [uuids, list(current.carried)]
        if self._queue:
            state["queue"] = self._queue.state()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`, which `state_dict` returned.

        A mix may have gained or lost stores since, or have them in another order.

        Raises:
            ValueError: It is incomplete; or it was saved during a pass, with other arguments,
                another number of ranks or another store. Nothing has changed.
        """
        if missing := sorted(
            {*self._epochs.state(), "settings", "seed", "beta", "items"} - {*state}
        ):
            raise ValueError(f"this state_dict lacks {missing}; {_NEW_PASS}")
        order, uuids = state["items"] and Order(*state["items"]), self._query.uuids()
        if state["batches"] or order or "queue" in state or self._queue:
            self._check_settings(state)
            is_other = not self._query.mixed and state.get("store") not in (None, *uuids)
            if order and {*order.stores} & {*uuids}:
                order = order.moved(uuids, self._query.places_in(order.stores))
            elif order or is_other:
                self._check_own_store(order)
        if self._queue:
            self._queue.load(state["queue"])
        if self._pace:
            self._pace.resume(state.get("delivered", 0), state.get("rows", {}))
        self._seed, self._runner.beta = state["seed"], state["beta"]
        stores, carried = state.get("carried", (uuids, ()))
        self._epochs.load(state, order, carried if stores == uuids else ())

    def _settings(self) -> dict[str, Any]:
        return {
            "view": ", ".join(part.spec.name for part in self._query.parts),
            "batch_size": self._size,
            "budget": self._budget.limits or None,
            "steps": self._steps,
            "shuffle": self._shuffle,
            "drop_last": self.drop_last,
            "ranks": ranks.place()[1],
        }

    def _check_settings(self, state: Mapping[str, Any]) -> None:
        own: dict[str, Any] = self._settings() | {"follow": bool(self._queue)}
        saved = state["settings"] | {"follow": "queue" in state}
        if {*saved["view"].split(", ")} & {*own["view"].split(", ")}:  # A mix's views come and go.
            saved["view"] = own["view"]
        # A queue's place is in items, however they are batched.
        for name in ("follow", "view") if self._queue else ("follow", *own):
            if saved.get(name) != own[name]:
                raise ValueError(
                    f"this state_dict was saved during a pass with {name}={saved.get(name)!r}, and "
                    f"cannot go on with {name}={own[name]!r}"
                )

    def _check_own_store(self, order: Order | None) -> None:
        """Only the other ranks may have stores of their own, and be given rank 0's state."""
        if not ranks.place()[0] or (order and not order.suits(Order.of(self._query))):
            raise ValueError(
                f"this state_dict was saved during a pass over another store; {_NEW_PASS}"
            )

    def _share(self, count: int, edges: list[int] | None = None) -> ranks.Share:
        return ranks.Share(count, self._size, self.drop_last, *ranks.place(), edges)

    def _runs(self, current: Pass) -> Iterator[tuple[Run | None, Iterator[Job]]]:
        """The pass's jobs, in series that can be read ahead. Only a queue has more than one."""
        stop = _MAX_STEPS if self._steps is None else self._steps
        first = Generator(current.epoch, 1 + ranks.place()[0], self._seed)
        rest = partial(generators, first, stop=stop)
        if self._queue:
            runs = self._queue.runs(self.timeout)
            while current.batches < stop:
                run = next(runs)
                yield run, map(Job, run, rest(current.batches))
        elif order := current.order:
            key, share = self._key(current), self._share(order.count, order.edges)
            turns = range(current.batches, share.batches)
            ids = (order.ids(share.places(turn), key) for turn in turns)
            yield None, map(Job, ids, rest(current.batches))
        elif self._budget.limits:
            yield None, self._budget.drawn(rest(current.batches), current.carried)
        else:
            yield None, map(partial(Job, None), rest(current.batches))

    def _deliver(self, current: Pass) -> Iterator[Batch]:
        if current.withdrawn:
            current = self._start()
        current.begun = True
        query, queue, pace = self._query, self._queue, self._pace
        # Ranks wait for each other at every batch, so even a wholly evicted one is delivered.
        keeps_empty = not queue and (current.order is None or ranks.place()[1] > 1)
        self._runner.keeps_empty = keeps_empty
        if pace and current.batches < (self._steps or 0) and not queue:
            # Before anything is read ahead.
            pace.wait(1 if self._budget.limits else self._size, self.timeout, to_draw=True)
        with closing(Workers(self, self._runner)) if self.num_workers else nullcontext() as workers:
            for run, jobs in self._runs(current):
                query.await_labels()
                with closing(self._read(jobs, workers)) as reads:
                    for count, carried, batch in reads:
                        if pace:
                            pace.wait(count, self.timeout)
                        if queue and run and not queue.accept(run, count):
                            continue
                        if pace:
                            pace.delivered += count
                        current.batches, current.carried = current.batches + 1, carried
                        if keeps_empty or count:
                            yield query.late(batch) if query.late else batch
        self._epochs.finish(current)

    def _read(
        self, jobs: Iterator[Job], workers: Workers | None
    ) -> abc.Generator[Read, None, None]:
        runner, ahead = self._runner, _AHEAD if self._query.alpha is None else 1
        if workers:
            reads = workers.read(jobs)
            if self._transfer is None:
                return reads
            return self._transfer.batches(lambda allocate: next(reads, None), ahead)
        jobs = runner.looking_ahead(jobs)
        if self._transfer is None:
            return (runner.read(job) for job in jobs)
        # Early maps borrow the global generators, which the loop must not use meanwhile.
        ahead *= not self._query.early
        return self._transfer.batches(
            lambda to: next((runner.read(j, to) for j in jobs), None), ahead
        )
