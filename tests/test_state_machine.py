"""Random runs of every call, compared after each step with a plain in-memory model."""

import shutil
import tempfile
import warnings
from contextlib import suppress
from functools import reduce
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch_geometric.data import Data

from diskreplay import Field, NotEnoughDataError, ReplayBuffer, SchemaError, merge, mix
from diskreplay.fields.tree import flatten
from diskreplay.sampling.priorities import parse
from diskreplay.storage.background import Background
from tests.model import Model
from tools.crash.workload import small_log_files

STREAMS = st.sampled_from([0, 0, 0, 1, 5])
ENDS = st.sampled_from(["no"] * 6 + ["terminated", "truncated", "reset"])
CAPACITIES = st.sampled_from([1, 2, 5, 9, 70, None])
OFFSETS = st.lists(st.integers(-5, 5), min_size=1, max_size=4)
STACKS = st.tuples(st.integers(1, 4), st.sampled_from(["repeat", "zeros"]))

# The fields that can be added: each one's declaration, and the value that stands for a number.
ADDED = {
    "extra": (Field("int32"), int),
    "notes/text": (Field("str"), lambda number: "é" * number),
    "notes/json": (Field("json"), lambda number: {"number": number} if number else None),
    "tokens": (Field("int16", (None,)), lambda number: [1] * number),
}
# A part of the observation and its twin, which hold values like one of those, and can be written.
PAIR = {"said": "obs/said", "next_said": "next_obs/said"}
PAIRS = st.sampled_from([None, "notes/text", "notes/json", "tokens"])


def number_of(value):
    """The inverse of those. Padding stands for 0."""
    if isinstance(value, list):
        return list(map(number_of, value))
    return value["number"] if isinstance(value, dict) else len(value or "")


def graph_of(number):
    nodes = 1 + number % 3
    edges = torch.tensor([[0] * nodes, list(range(nodes))])
    return Data(x=torch.full((nodes, 1), float(number)), edge_index=edges)


def table_of(handle):
    table = {name: column.tolist() for name, column in handle.episode_table().items()}
    assert len(set(table.pop("origin"))) == len(table["id"])
    return {"return": []} | table


def yielded(view):
    """All that can be told of a view's items, and of their chances."""
    batch = view[:]
    found = {name: value.tolist() for name, value in flatten(batch.as_dict()).items()}
    if view.query.alpha is not None:
        with suppress(NotEnoughDataError):
            batch = view.sample(999, beta=1, replace=False)
            found["weights"] = dict(zip(batch.ids.tolist(), batch.weights.tolist(), strict=True))
    return found


class Machine(RuleBasedStateMachine):
    """An observation is an array filled with one number, so that the model need only know that."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.handles = []

    @property
    def model(self):
        return self.truth.visible()

    def teardown(self):
        for handle in self.handles and [*self.handles, self.idle, self.actor]:
            handle.close()
        shutil.rmtree(self.folder)

    @initialize(
        capacity=CAPACITIES,
        has_next=st.booleans(),
        # The largest size fills a chunk every few rows.
        form=st.sampled_from([(1, False), (300, True), (300_000, False)]),
        graphs=st.booleans(),
        # A look at the writer's priorities works out those that would otherwise be left till later.
        watches_writer=st.booleans(),
        pair=PAIRS,
    )
    def create(self, capacity, has_next, form, graphs, watches_writer, pair):
        self.watches_writer = watches_writer
        self.size, compress = form
        self.graphs, self.can_write_obs = graphs, not (compress or has_next)
        self.truth, self.kinds, self.obs = Model(capacity, has_next), dict(ADDED), "obs"
        fields = {"ragged": Field("int64", (None,))}
        if pair and has_next:
            self.truth.names |= PAIR
            self.kinds |= dict.fromkeys(PAIR, ADDED[pair])
            self.obs = "obs/array"
            fields |= dict.fromkeys(PAIR.values(), ADDED[pair][0])
        fields[self.obs], self.first_names = Field(compress=compress), dict(self.truth.names)
        self.actor, self.recorded = ReplayBuffer(fields=fields), []
        self.buffer = ReplayBuffer(self.folder, capacity, fields=fields, output="numpy", seed=0)
        self.reader = ReplayBuffer(self.folder, mode="r", output="numpy", seed=1)
        self.handles = [self.buffer, self.reader]
        self.saved, self.positions, self.serial = {}, {}, 0
        self.versions, self.expiries, self.rewound = {}, {}, 0
        self.chosen, self.looked_at, self.sides, self.gives_extra = None, 0, {}, False
        self.idle = ReplayBuffer(self.folder, mode="r", output="numpy")
        self.floor, self.checked = 0, None
        self.queue, self.followed, self.evicted = self.new_queue(), set(), 0
        self.by_weight = self.reader.steps(keys="serial").weighted(lambda e: e["length"] % 3)
        self.live, self.writers, self.idlers = map(
            self.live_views, (self.reader, self.buffer, self.idle)
        )

    def values(self, stream, end):
        self.serial += 2
        obs = self.positions.get(stream, self.serial - 1)
        self.positions[stream] = self.serial
        if end != "no":
            del self.positions[stream]
        flags = {"terminated": end == "terminated", "truncated": end == "truncated"}
        later = {"next_obs": self.serial} if self.truth.has_next else {}
        for name in self.truth.names:
            if name in self.first_names or self.gives_extra:
                later[name] = self.serial % 7
        if "said" in later:  # It goes on from the row before as that is now, written or not.
            before = (row.values for row in self.truth.rows if row.values["next_obs"] == obs)
            later["said"] = next(before, {"next_said": obs % 7})["next_said"]
        return {"obs": obs, "reward": float(self.serial), "serial": self.serial} | flags | later

    def stored_as(self, name):
        return self.truth.names.get(name, name.replace("obs", self.obs))

    def value_of(self, name, number):
        if name.endswith("obs"):
            return np.full(self.size, number, np.int16)
        return self.kinds[name][1](number) if name in self.kinds else number

    def row(self, values):
        serial = values["serial"]
        row = {"text": f"row {serial}", "ragged": [serial] * (serial % 3)}
        for name, number in values.items():
            *groups, key = self.stored_as(name).split("/")
            group = reduce(lambda outer, part: outer.setdefault(part, {}), groups, row)
            group[key] = self.value_of(name, number)
        return row | ({"graph": graph_of(serial)} if self.graphs else {})

    @rule(stream=STREAMS, end=ENDS)
    def add(self, stream, end):
        values = self.values(stream, end)
        with warnings.catch_warnings(action="ignore"):
            assert self.buffer.add(self.row(values), stream=stream) == self.truth.add(
                stream, values
            )
        self.floor = self.serial - 12
        self.settle_priorities(self.truth.next_id - 1)

    def settle_priorities(self, start):
        """Where episodes were dropped, new rows get theirs from the rows there at the next look."""
        if self.truth.has_drops:
            self.truth.prioritize(start)
            self.check_priorities(self.buffer)

    @rule(steps=st.lists(st.tuples(STREAMS, ENDS, st.integers(0, 5)), min_size=1, max_size=14))
    def extend(self, steps):
        self.store([stream for stream, _, _ in steps], steps)

    @rule(steps=st.lists(st.tuples(ENDS, ENDS, st.integers(0, 5)), min_size=3, max_size=5))
    def step_a_vector_env(self, steps):
        for first, second, kept in steps:
            self.store(range(2), [(0, first, kept), (1, second, kept != 1)])

    def store(self, streams, steps):
        where = [kept > 0 for _, _, kept in steps]
        values = [self.values(stream if kept else 99, end) for stream, end, kept in steps]
        rows = [self.row(one) for one in values]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        with warnings.catch_warnings(action="ignore"):
            ids = self.buffer.extend(columns, stream=streams, where=where)
        added = zip(streams, values, where, strict=True)
        assert ids.tolist() == [self.truth.add(s, one) for s, one, kept in added if kept]
        self.settle_priorities(self.truth.next_id - len(ids))

    @precondition(lambda self: self.first_names.items() <= self.truth.names.items())
    @rule(stream=STREAMS, length=st.integers(0, 3), end=st.sampled_from(["no", "terminated"]))
    def extend_by_what_is_new(self, stream, length, end):
        """Another store gets an episode. It is ended with a flag, or left open for good."""
        if length:
            rows = [self.values("actor", "no") for _ in range(length - 1)]
            rows.append(self.values("actor", end))
            rows = [{n: own[n] for n in own.keys() - ADDED.keys()} for own in rows]
            rows = [own | {"serial": own["serial"] + 1} for own in rows]  # Odd: it may come late.
            stream = stream if end != "no" else 10 + len(self.recorded)
            self.actor.extend([self.row(own) for own in rows], stream=stream)
            self.recorded.append((stream, rows))
            self.positions.pop("actor", None)
        start, there = self.truth.next_id, {n for _, n in self.truth.copied.values()}
        for number, (stream, rows) in enumerate(self.recorded):
            if number not in there and rows[-1]["terminated"]:
                self.truth.copied[self.truth.next_id] = self.truth.episodes + 1, number
                for own in rows:
                    self.truth.add(stream, own, starts_copy=own is rows[0])
        ids = self.buffer.extend(self.actor, new_only=True)
        assert ids.tolist() == list(range(start, self.truth.next_id))
        self.settle_priorities(start)

    @invariant()
    def only_copies_have_the_origins_of_the_other_store(self):
        theirs = self.actor.episode_table()["origin"].tolist()
        wanted = {episode: theirs[number] for episode, number in self.truth.copied.values()}
        heads = [rows[0] for rows in self.model.episode_items(False).values()]
        for row, origin in zip(heads, self.reader.episode_table()["origin"], strict=True):
            assert origin == wanted[row.episode] if row.episode in wanted else origin not in theirs

    @precondition(lambda self: self.truth.rows)
    @rule()
    def refuse_a_bad_call_whole(self):
        rows = [self.row(self.values(99, "no")) for _ in range(3)]
        rows[2]["serial"] = 0.5
        with pytest.raises(SchemaError, match="serial"):
            self.buffer.extend(rows)
        with pytest.raises(SchemaError, match="serial"):
            self.buffer.write(self.truth.rows[0].id, text="never stored", serial=0.5)

    @rule(stream=st.none() | STREAMS)
    def end_episode(self, stream):
        self.buffer.end_episode(stream)
        self.truth.open = {s: row for s, row in self.truth.open.items() if stream not in (None, s)}

    def some_rows(self, data, least=0):
        return data.draw(st.lists(st.sampled_from(self.model.rows), min_size=least, max_size=4))

    @precondition(lambda self: self.model.rows)
    @rule(data=st.data())
    def write(self, data):
        names = ["reward", *["obs"] * self.can_write_obs, *self.truth.names]
        self.write_fields(data, [data.draw(st.sampled_from([n for n in names if n not in PAIR]))])

    @precondition(lambda self: self.model.rows and "said" in self.truth.names)
    @rule(data=st.data(), stack=STACKS)
    def write_a_pair(self, data, stack):
        newest = self.truth.next_id - 1
        with pytest.raises(SchemaError, match="without its twin"):
            self.buffer.write(newest, {self.stored_as("said"): self.value_of("said", 1)})
        self.write_fields(data, PAIR, newest)
        self.transitions(2, stack)

    def some_ids(self, data):
        """Perhaps none. Some may be repeated, dropped, evicted, -1 or not given out yet."""
        end = self.truth.next_id
        edges = [-1, end, end - len(self.truth.rows) - 1]
        ids = st.sampled_from([*(row.id for row in self.truth.rows), *edges])
        return data.draw(st.lists(ids, max_size=5))

    @precondition(lambda self: self.model.rows and self.obs != "obs")
    @rule(data=st.data(), kind=st.sampled_from(list(ADDED)))
    def write_an_added_part_of_obs(self, data, kind):
        """That also writes its twin in the rows before, of which there may be none."""
        (field, value_of), ids = ADDED[kind], self.some_ids(data)
        self.buffer.add_field("obs/new", field, fill=value_of(0))
        self.buffer.write(ids, {"obs/new": [value_of(1) for _ in ids]})
        afters = [self.model.shifted(row, 1) for row in self.model.rows]
        for handle in self.handles:
            batch = handle[:]
            for name, rows in ("obs/new", self.model.rows), ("next_obs/new", afters):
                got = batch[name]
                got = number_of(got) if type(got) is list else got.reshape(len(rows), -1).sum(1)
                assert list(got) == [bool(row and row.id in ids) for row in rows]
        self.commit()
        self.buffer.verify()
        self.buffer.remove_field("obs/new")

    @precondition(lambda self: self.model.rows)
    @rule(ids=st.sampled_from([[], [-1], -1]))
    def change_nothing(self, ids):
        version = self.buffer.version
        self.buffer.write(ids, text="")
        self.buffer.drop_episodes(ids)
        self.buffer.undrop_episodes(ids)
        assert not len(self.buffer.extend([]))
        assert self.buffer.version == version

    def write_fields(self, data, names, *more):
        ids, fields = [*self.some_ids(data), *more], {}
        for name in names:
            numbers = [data.draw(st.integers(0, 99)) for _ in ids]
            fields[self.stored_as(name)] = [self.value_of(name, number) for number in numbers]
            for id, number in zip(ids, numbers, strict=True):
                self.truth.write(id, **{name: number})
        self.buffer.write(ids, fields)

    @precondition(lambda self: self.model.rows)
    @rule(name=st.sampled_from(list(ADDED)), fill=st.integers(0, 3), gives=st.booleans())
    def add_field(self, name, fill, gives):
        self.gives_extra, (field, value_of) = gives, ADDED[name]
        if name not in self.truth.names:
            self.buffer.add_field(name, field, fill=value_of(fill))
            self.truth.add_field(name, fill)

    @precondition(lambda self: self.model.rows and self.truth.names)
    @rule(data=st.data(), removes=st.sampled_from([False, False, True]))
    def rename_or_remove_field(self, data, removes):
        names = self.truth.names
        name = data.draw(st.sampled_from([own for own in names if own != "next_said"]))
        now, first = names[name], PAIR.get(name, name)
        if removes:
            self.buffer.remove_field(now)
            for own in PAIR if name in PAIR else [name]:
                self.truth.remove_field(own)
            return
        names[name] = first if now != first else "obs/told" if name in PAIR else f"moved/{name}"
        self.buffer.rename_field(now, names[name])
        if name in PAIR:
            names["next_said"] = f"next_{names[name]}"

    @precondition(lambda self: self.model.rows)
    @rule(data=st.data())
    def label(self, data):
        rows = self.some_rows(data, 1)
        tasks = [f"task {row.id + self.serial}" for row in rows]
        self.buffer.label([row.id for row in rows], task=tasks)
        labels = dict(zip([row.episode for row in rows], tasks, strict=True))
        self.truth.labels = (self.truth.labels or {}) | labels

    @precondition(lambda self: self.model.rows and self.truth.labels is not None)
    @rule(data=st.data())
    def remove_label(self, data):
        rows, labels = self.some_rows(data), self.truth.labels
        chosen = {row.episode for row in rows}
        self.buffer.remove_label("task", [row.id for row in rows] or None)
        left = {row.episode for row in self.truth.rows if rows} - chosen
        kept = {episode: labels[episode] for episode in left & labels.keys()}
        self.truth.labels = labels if rows and not labels.keys() & chosen else kept or None

    @precondition(lambda self: len(self.model.rows) > 3)
    @rule(data=st.data())
    def drop_episode(self, data):
        row = data.draw(st.sampled_from(self.model.rows))
        self.buffer.drop_episodes(row.id)
        self.truth.dropped |= {row.episode}
        self.truth.has_drops = True

    @precondition(lambda self: len(self.model.rows) < len(self.truth.rows))
    @rule()
    def undrop_episodes(self):
        self.buffer.undrop_episodes([row.id for row in self.truth.rows])
        self.truth.dropped -= {row.episode for row in self.truth.rows}

    @precondition(lambda self: self.model.rows and self.model.rows[-1] is self.truth.rows[-1])
    @rule()
    def pop(self):
        assert self.buffer.pop()["serial"] == self.truth.pop()["serial"]
        self.rewound += 1
        self.choose_again()

    @precondition(lambda self: len(self.truth.rows) > 4 or self.truth.capacity == 1)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.truth.clear()

    @rule(capacity=CAPACITIES)
    def resize(self, capacity):
        self.buffer.resize(capacity)
        self.truth.resize(capacity)

    @rule()
    def set_attr(self):
        self.buffer.attrs["serial"] = self.truth.attrs["serial"] = self.serial

    @rule()
    def commit(self):
        version = self.buffer.version
        self.buffer.commit()
        with ReplayBuffer(self.folder, mode="r") as reader:
            assert reader.version == version
            self.check_priorities(reader)
        self.check_priorities(self.reader)

    def check_priorities(self, handle):
        first, values = parse(handle.prioritized().state_dict()["priorities"][0])
        assert dict(enumerate(values.tolist(), first)) == self.truth.priorities

    @rule()
    def reopen(self):
        version = self.buffer.version
        self.buffer.close()
        self.handles[0] = self.buffer = ReplayBuffer(self.folder, output="numpy", seed=0)
        self.writers = self.live_views(self.buffer)
        self.truth.reopen()
        self.buffer.verify()
        assert self.buffer.version == version

    @rule(name=st.sampled_from("ab"))
    def checkpoint(self, name):
        self.saved[name] = self.truth.copy(), self.buffer.version
        self.buffer.checkpoint(name)
        assert self.buffer.version == self.saved[name][1]

    @precondition(lambda self: self.saved)
    @rule(data=st.data(), continue_episodes=st.booleans())
    def restore(self, data, continue_episodes):
        name, before, version = self.some_checkpoint(data), self.truth, self.buffer.version
        kept = self.buffer.restore(name, continue_episodes=continue_episodes)
        assert (kept is None) == (version in [held for _, held in self.saved.values()])
        if kept:
            assert kept.startswith("before-")
            self.saved[kept] = before, version
        holders = [own for own, (_, held) in self.saved.items() if held == version]
        if name not in holders and all(own.startswith("before-") for own in holders):
            self.expiries[holders[0]] = before.next_id + self.rewound
        self.truth = self.saved[name][0].copy()
        self.truth.episodes = before.episodes
        self.choose_again()
        self.rewound += before.next_id - self.truth.next_id
        assert self.buffer.version == self.saved[name][1]
        if not continue_episodes:
            self.truth.reopen()

    def some_checkpoint(self, data):
        return list(self.saved)[data.draw(st.sampled_from(range(len(self.saved))))]

    @precondition(lambda self: self.saved)
    @rule(data=st.data())
    def read_at_a_checkpoint(self, data):
        name, present = self.some_checkpoint(data), self.truth
        self.truth, version = self.saved[name]
        with ReplayBuffer(self.folder, mode="r", checkpoint=name, output="numpy") as past:
            assert (past.version, past.attrs) == (version, self.truth.attrs)
            self.check_steps(past.transitions(2, 0.5), self.model.transition_items(2, 0.5, 1, ""))
            assert table_of(past) == self.model.episode_table()
            self.check_priorities(past)
        self.truth = present

    @precondition(lambda self: len(self.saved) > 1)
    @rule()
    def delete_checkpoint(self):
        self.buffer.delete_checkpoint(self.saved.popitem()[0])

    @rule(
        updates=st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0, 0.5, 2, 7])), max_size=4),
        commit=st.booleans(),
    )
    def update_priorities(self, updates, commit):
        ids = [self.truth.next_id - age for age, _ in updates]
        version = self.buffer.version
        self.buffer.prioritized().update(ids, [priority for _, priority in updates])
        for id, (_, priority) in zip(ids, updates, strict=True):
            if id in self.truth.priorities:
                self.truth.priorities[id] = priority
        if commit and self.truth.priorities.keys() & set(ids):
            self.buffer.commit()
            self.check_priorities(self.reader)
        assert self.buffer.version == version

    @rule(length=st.integers(1, 3))
    def draw_by_priority(self, length):
        items = self.model.sequence_items(length, 0, False)
        wanted = {id: self.model.priorities[id] for id in items if self.model.priorities[id]}
        view = self.buffer.sequences(length, keys=["serial"]).prioritized(alpha=1)
        if not wanted:
            with pytest.raises(NotEnoughDataError):
                view.sample(1)
            return
        batch = view.sample(1000, beta=1, replace=False)
        weights = dict(zip(batch.ids.tolist(), batch.weights.tolist(), strict=True))
        assert weights == pytest.approx({id: min(wanted.values()) / p for id, p in wanted.items()})

    def whole(self, view, items):
        """All of a view's items, having checked that they are these, however they are asked for."""
        assert len(view) == len(items)
        batch = view[:]
        assert batch.ids.tolist() == list(items)
        if items:
            assert sorted(view.sample(999, replace=False).ids.tolist()) == list(items)
            assert set(view.sample(3).ids.tolist()) <= items.keys()
        for id in {self.model.next_id, *range(self.model.next_id)[-12:]} - items.keys():
            with pytest.raises(KeyError):
                view.read([id])
        return batch

    def numbers(self, observations):
        assert (observations == observations[..., :1]).all()
        return observations[..., 0].tolist()

    def column(self, batch, name):
        """A field's values as the model has them."""
        got = batch.discount if name == "discount" else batch[self.stored_as(name)]
        if name.endswith("obs"):
            return self.numbers(got)
        if isinstance(got, list):
            return number_of(got)
        return (got.sum(-1) if self.kinds.get(name) is ADDED["tokens"] else got).tolist()

    def check_steps(self, view, items):
        batch = self.whole(view, items)
        for name in next(iter(items.values()), {}):
            assert self.column(batch, name) == [item[name] for item in items.values()], name
        if items:
            self.check_rest(batch, batch["serial"].tolist(), batch["text"], batch.lengths["ragged"])

    def check_rest(self, batch, serials, texts, lengths):
        assert list(texts) == [f"row {serial}" for serial in serials]
        assert lengths.tolist() == [serial % 3 for serial in serials]
        assert batch["ragged"].sum() == sum(serial * (serial % 3) for serial in serials)
        if self.graphs:
            graphs = [graph_of(serial) for serial in serials]
            for got, graph in zip(batch["graph"].to_data_list(), graphs, strict=True):
                assert got.x.equal(graph.x) and got.edge_index.equal(graph.edge_index)

    def check_windows(self, view, items):
        batch = self.whole(view, items)
        if not items:
            return
        longest = max(map(len, items.values()))
        windows = [rows + [None] * (longest - len(rows)) for rows in items.values()]
        assert batch.mask.tolist() == [[row is not None for row in rows] for rows in windows]
        assert batch.row_ids.tolist() == [[r.id if r else -1 for r in rows] for rows in windows]
        for name in self.model.rows[0].values:
            got = self.column(batch, name)
            assert got == [[row.values[name] if row else 0 for row in rows] for rows in windows]
        mask = batch.mask
        serials, texts = batch["serial"][mask].tolist(), np.array(batch["text"])[mask]
        self.check_rest(batch, serials, texts, batch.lengths["ragged"][mask])
        packed, lengths = view.packed()[:], batch.lengths["ragged"]
        assert packed["ragged"].tolist() == [n for n in serials for _ in range(n % 3)]
        assert view.sizes("ragged").tolist() == lengths.sum(1).tolist()
        assert np.diff(packed.offsets["ragged"]).tolist() == lengths.sum(1).tolist()

    @rule(stack=STACKS)
    def steps(self, stack):
        for handle in self.handles:
            self.check_steps(handle.steps(*stack), self.model.step_items(*stack))

    @rule(n_step=st.integers(1, 4), stack=STACKS)
    def transitions(self, n_step, stack):
        items = self.model.transition_items(n_step, 0.5, *stack)
        for handle in self.handles:
            self.check_steps(handle.transitions(n_step, 0.5, *stack), items)

    @rule(length=st.integers(1, 4), burn_in=st.integers(0, 2), partial=st.booleans())
    def sequences(self, length, burn_in, partial):
        items = self.model.sequence_items(length, burn_in, partial)
        for handle in self.handles:
            self.check_windows(handle.sequences(length, burn_in, partial), items)

    @rule(stride=st.integers(2, 4), age=st.integers(0, 20))
    def fresh_sequences_at_a_stride(self, stride, age):
        since = max(self.truth.next_id - age, 0)
        items = self.model.sequence_items(2, 0, False)
        items = {
            id: rows for id, rows in items.items() if id >= since and not rows[0].step % stride
        }
        for handle in self.handles:
            self.check_windows(handle.sequences(2, stride=stride).where(since=since), items)

    @precondition(lambda self: self.model.rows and self.truth.labels is not None)
    @rule()
    def labels_in_a_mix_of_unlike_views(self):
        def first(batch):
            return {"serial": batch["serial"][:, 0], "task": batch["task"]}

        keys, tasks = ["serial", "task"], self.truth.labels
        pairs = self.buffer.sequences(2, partial=True, keys=keys).map(first)
        batch = mix([mix([self.reader.steps(keys=keys).map(dict)]), pairs])[:]
        wanted = [(row.values["serial"], tasks.get(row.episode, "")) for row in self.model.rows]
        assert list(zip(batch["serial"].tolist(), batch["task"], strict=True)) == wanted * 2

    @rule()
    def draw_by_weight(self):
        episodes = self.model.episode_items(False).values()
        wanted = sorted(row.id for rows in episodes for row in rows if len(rows) % 3)
        if not wanted:
            with pytest.raises(NotEnoughDataError):
                self.by_weight.sample(1)
            return
        assert sorted(self.by_weight.sample(999, replace=False).ids.tolist()) == wanted

    @rule(resumes=st.booleans())
    def follow(self, resumes):
        """No item comes twice, and none is left out that was there all along."""
        if resumes:
            state, self.queue = self.queue.state_dict(), self.new_queue()
            self.queue.load_state_dict(state)
        with pytest.raises(NotEnoughDataError):
            for batch in self.queue:
                for id, serials in zip(batch.ids.tolist(), batch["serial"].tolist(), strict=True):
                    # An odd one may have been copied again, to the same id.
                    assert (id, serials[0]) not in self.followed or serials[0] % 2
                    self.followed.add((id, serials[0]))
        for id, rows in self.model.sequence_items(2, 0, False).items():
            assert (id, rows[0].values["serial"]) in self.followed or id < self.evicted

    def new_queue(self):
        loader = self.reader.sequences(2, keys="serial").loader(3, follow=True)
        loader.timeout = 0.002
        return loader

    @invariant()
    def note_what_has_left(self):
        self.evicted = max(self.evicted, self.truth.next_id - len(self.truth.rows))

    @rule(complete=st.booleans())
    def episodes(self, complete):
        for handle in self.handles:
            self.check_windows(handle.episodes(complete), self.model.episode_items(complete))

    @rule(length=st.integers(1, 5), burn_in=st.integers(0, 3), partial=st.booleans())
    def sequences_across_episodes(self, length, burn_in, partial):
        items = self.model.stream_items(length, burn_in, partial)
        for handle in self.handles:
            view = handle.sequences(length, burn_in, partial, cross_episodes=True)
            self.check_windows(view, items)
            starts = [[bool(row and row.starts) for row in rows] for rows in items.values()]
            assert not items or view[:].is_first.tolist() == starts

    @precondition(lambda self: self.model.rows)
    @rule(one=OFFSETS, two=OFFSETS, repeat=st.booleans())
    def windows(self, one, two, repeat):
        model, names = self.model, ["serial", "text", "ragged", *["graph"] * self.graphs]
        find = model.nearest if repeat else model.shifted
        for handle in self.handles:
            offsets = {"obs": one} | dict.fromkeys(names, two)
            view = handle.windows(offsets, "repeat" if repeat else "zeros")
            batch = self.whole(view, {row.id: row for row in model.rows})
            assert batch["reward"].tolist() == [row.values["reward"] for row in model.rows]
            for name, got in (
                ("obs", self.numbers(batch[self.obs])),
                ("serial", batch["serial"].tolist()),
            ):
                found = [[find(row, step) for step in offsets[name]] for row in model.rows]
                assert got == [[row.values[name] if row else 0 for row in rows] for rows in found]
                real = [[bool(model.shifted(row, k)) for k in offsets[name]] for row in model.rows]
                assert batch.masks[name].tolist() == real
            read = batch.masks["serial"] | repeat
            serials, texts = batch["serial"][read].tolist(), np.array(batch["text"])[read]
            self.check_rest(batch, serials, texts, batch.lengths["ragged"][read])

    @rule(steps=OFFSETS)
    def locate_and_shift(self, steps):
        model, ids = self.model, np.array([row.id for row in self.model.rows], int)
        places = [(row, *model.around(row)) for row in model.rows]
        for handle in self.handles:
            assert {name: column.tolist() for name, column in handle.locate(ids).items()} == {
                "episode": [behind[0].id for _, behind, _ in places],
                "stream": [row.stream for row in model.rows],
                "step": [len(behind) - 1 for _, behind, _ in places],
                "remaining": [len(ahead) - 1 for _, _, ahead in places],
            }
            found = [[model.shifted(row, step) for step in steps] for row in model.rows]
            wanted = [[row.id if row else -1 for row in rows] for rows in found]
            assert handle.shift(ids[:, None], steps).tolist() == wanted

    @precondition(lambda self: self.model.rows)
    @rule(data=st.data())
    def choose_episodes(self, data):
        rows = data.draw(st.lists(st.sampled_from(self.model.rows), max_size=3))
        view = self.reader.where(episodes=[row.id for row in rows])
        self.chosen = view, {row.id for row in rows}, set()

    def choose_again(self):
        """The chosen ids may name other rows now. Of one that is evicted, the model cannot tell."""
        if self.chosen:
            (view, ids, _), first = self.chosen, self.truth.next_id - len(self.truth.rows)
            self.chosen = (view, ids, set()) if min(ids, default=first) >= first else None

    @precondition(lambda self: self.model.rows)
    @rule(strategy=st.sampled_from(["future", "final"]))
    def hindsight(self, strategy):
        items = self.model.transition_items(1, 0.5, 1, "zeros")
        plain = self.reader.transitions(gamma=0.5)
        view = plain.hindsight(
            self.obs,
            self.obs,
            reward=lambda one, two: (two - one)[:, 0],
            share=1,
            strategy=strategy,
        )
        batch = self.whole(view, items)
        rows = [row for row in self.model.rows if row.id in items]
        for row, goal, reward in zip(
            rows, self.numbers(batch[self.obs]), batch["reward"], strict=True
        ):
            ahead = self.model.around(row)[1][: None if self.model.has_next else -1]
            if not (later := [items[r.id]["next_obs"] for r in ahead]):
                assert (goal, reward) == (row.values["obs"], row.values["reward"])
                continue
            assert goal in (later[-1:] if strategy == "final" else later)
            assert reward == goal - items[row.id]["next_obs"]
        assert (batch[self.obs] == batch[f"next_{self.obs}"]).all()

    @precondition(lambda self: any(row.values["serial"] % 3 for row in self.model.rows))
    @rule()
    def copy_and_measure_some_rows(self):
        view = self.reader.where(rows=lambda rows: rows["serial"] % 3 > 0)
        runs = {}
        for row in self.model.rows:
            if serial := row.values["serial"] * (row.values["serial"] % 3 > 0):
                before = self.model.shifted(row, -1)
                run = next((run for run in runs.values() if before and run[-1] is before), None)
                (runs.setdefault(serial, []) if run is None else run).append(row)
        wanted = [[row.values["serial"] for row in run] for run in runs.values()]
        with tempfile.TemporaryDirectory() as folder:
            mapped = view.map(lambda batch: {**batch, "twice": 2 * batch["serial"]})
            with merge(mapped, Path(folder, "copy"), output="numpy") as copy:
                assert [(episode["twice"] // 2).tolist() for episode in copy.episodes()] == wanted
                batch = copy[:]
                serials = batch["serial"].tolist()
                self.check_rest(batch, serials, batch["text"], batch.lengths["ragged"])
        stats = view.stats("serial", [0.3])
        assert stats["mean"] == pytest.approx(np.mean(serials))
        assert stats["quantiles"] == pytest.approx(np.quantile(serials, [0.3]))

    def live_views(self, handle):
        """One of every kind. They are made before the first row, and kept."""
        steps, keys = handle.steps(keys="serial"), ["serial", "reward"]
        train, validation = steps.split(0.4)
        across = handle.sequences(4, cross_episodes=True, keys="serial")
        return {
            "best": steps.where(episodes=lambda e: e["return"] >= np.median(e["return"])),
            "odd": handle.sequences(2, keys="serial").where(
                rows=lambda r: r["serial"] % 4 == 0, newest=6
            ),
            "paid": steps.where(rows=lambda r: r["reward"] % 4 == 0),
            "across": across,
            "across by priority": across.prioritized(1),
            "far across": handle.sequences(7, 2, cross_episodes=True, keys="serial"),
            "fresh": steps.where(
                rows=lambda r: (r["serial"] >= self.floor) & (r["serial"] % 2 == 0)
            ),
            "stacks": handle.steps({"serial": 3}, keys="serial").split(0.5, by="row")[0],
            "returns": handle.transitions(3, keys=keys).prioritized(1),
            "windows": handle.windows({"reward": [-2, 1]}, keys=keys).where(newest=5),
            "labelled": steps.where(episodes=lambda e: e.get("task", e["ending"]) > "open"),
            "complete": handle.episodes(True, keys=keys).prioritized(1),
            "mix": mix([train.where(newest=3), steps], [1, 2]).prioritized(1),
            "weighted": steps.prioritized().where(episodes=lambda e: e["length"] % 2 == 0),
            "strides": handle.sequences(3, cross_episodes=True, stride=3, keys="serial"),
            "by weight": steps.where(since=4).weighted(lambda e: e["length"] % 3).prioritized(1),
            "train": train,
            "validation": validation,
        }

    def check_against_a_new_reader(self, *kept):
        with ReplayBuffer(self.folder, mode="r", output="numpy") as reader:
            for name, view in self.live_views(reader).items():
                wanted = yielded(view)
                for views in kept:
                    got = yielded(views[name])
                    if views is self.writers:  # It may have priorities that are not saved yet.
                        got["weights"] = wanted.get("weights")
                    assert {"weights": None} | got == {"weights": None} | wanted, name
            saved = reader.prioritized().state_dict()["priorities"]
        assert kept[0]["returns"].state_dict()["priorities"] == saved

    @invariant()
    def kept_views_equal_new_ones(self):
        store = self.buffer.store
        moment = store.latest().key(), store.priorities.values.updates
        if moment != self.checked:  # Many rules only read.
            self.check_against_a_new_reader(self.live, *[self.writers] * self.watches_writer)
        self.checked = moment

    @rule()
    def idle_views_catch_up(self):
        self.check_against_a_new_reader(self.idlers, self.writers)

    @invariant()
    def narrowed_views_keep_up(self):
        model, episodes = self.model, self.model.episode_items(False).values()
        table = model.episode_table()
        for handle in self.handles:
            assert table_of(handle) == table

        def ids_of(passing):
            return sorted(
                row.id for rows, ok in zip(episodes, passing, strict=True) if ok for row in rows
            )

        middle, pairs = np.median(table["return"] or [0]), model.sequence_items(2, 0, False)
        for name, ids in {
            "best": ids_of(total >= middle for total in table["return"]),
            "odd": [
                r.id for r in model.hidden[-6:] if r.id in pairs and r.values["serial"] % 4 == 0
            ],
            "paid": [row.id for row in model.rows if row.values["reward"] % 4 == 0],
            "across": list(model.stream_items(4, 0, False)),
            "weighted": ids_of(length % 2 == 0 for length in table["length"]),
        }.items():
            assert self.live[name][:].ids.tolist() == ids, name
        if self.chosen:
            view, ids, chosen = self.chosen
            chosen |= {row.episode for row in model.hidden if row.id in ids}
            # An episode that loses all of its rows at once may go on unrecognised.
            if chosen <= {row.episode for row in model.hidden if row.id < self.looked_at}:
                assert view[:].ids.tolist() == [r.id for r in model.rows if r.episode in chosen]
            else:
                self.chosen = None
        self.looked_at = self.truth.next_id
        train, validation = (self.live[side][:].ids.tolist() for side in ("train", "validation"))
        assert sorted(train + validation) == ids_of(rows[0].starts for rows in episodes)
        for row in model.rows:
            if row.id in train + validation:
                assert self.sides.setdefault(row.episode, row.id in train) == (row.id in train)

    @invariant()
    def a_version_names_one_content(self):
        model = self.model
        table = model.episode_table()
        tasks = table.get("task", [])
        content = repr([model.rows, model.names, table["complete"], tasks, model.attrs])
        assert self.versions.setdefault(self.buffer.version, content) == content
        assert self.reader.version == self.buffer.version

    @invariant()
    def checkpoints_expire_only_in_a_ring(self):
        added, capacity = self.truth.next_id + self.rewound, self.truth.capacity
        for name, then in list(self.expiries.items()):
            if capacity and added - then >= capacity:
                del self.expiries[name]
                self.saved.pop(name, None)
        for handle in self.handles:
            assert set(handle.checkpoints()) == set(self.saved)

    @invariant()
    def agrees_on_what_is_there(self):
        """After every step, so that the indexes are kept up to date and not built afresh."""
        model, keys = self.model, ["serial"]
        for handle in self.handles:
            assert (len(handle), handle.capacity) == (len(model.rows), model.capacity)
            assert handle.attrs == model.attrs
            assert f"episodes {len(model.episode_items(False))}," in repr(handle)
            for view, items in [
                (handle.transitions(keys=keys), model.transition_items(1, 1, 1, "zeros")),
                (handle.sequences(3, keys=keys), model.sequence_items(3, 0, False)),
                (handle.episodes(keys=keys), model.episode_items(False)),
                (handle.episodes(True, keys=keys), model.episode_items(True)),
            ]:
                assert view[:].ids.tolist() == list(items)


@pytest.mark.parametrize("seed", range(8))
def test_long_runs_of_changes(seed):
    """Hypothesis seldom strings together the drops, updates and commits that outdate a view."""
    random, machine = Random(seed), Machine()
    data = SimpleNamespace(draw=lambda strategy: random.choice(strategy.elements))

    def extend():
        ends = random.choices(["no", "terminated"], [3, 1], k=random.choice([1, 2, 9]))
        machine.extend([(random.choice([0, 0, seed % 2]), end, 1) for end in ends])

    def update():
        machine.update_priorities([(random.randint(1, 9), random.choice([0, 0.5, 7, 99]))], False)

    changes = {
        extend: 8,
        update: 4,
        machine.commit: 3,
        lambda: machine.model.rows and machine.drop_episode(data): seed % 4,
        lambda: (
            len(machine.model.rows) < len(machine.truth.rows) and machine.undrop_episodes()
        ): 0.3,
        lambda: machine.checkpoint(random.choice("bc")): 0.5,
        lambda: machine.restore(data, random.random() < 0.5): 1,
        machine.reopen: 0.3,
        lambda: machine.extend_by_what_is_new(0, random.randint(0, 3), "terminated"): 2,
    }
    machine.create([None, 9, 70][seed % 3], seed > 5, (1, False), False, seed > 3, None)
    try:
        extend()
        machine.checkpoint("a")
        machine.update_priorities([(1, 3)], seed % 3 != 1)
        for change in random.choices(list(changes), changes.values(), k=50):
            change()
            machine.checkpoints_expire_only_in_a_ring()
            machine.only_copies_have_the_origins_of_the_other_store()
            machine.kept_views_equal_new_ones()
        machine.idle_views_catch_up()
    finally:
        machine.teardown()


@pytest.fixture(autouse=True)
def frequent_compactions(monkeypatch):
    # No commit in the background: it would save priorities at moments that the model cannot know.
    monkeypatch.setattr(Background, "hurry", lambda _: None)
    with small_log_files():
        yield


@pytest.fixture(autouse=True)
def same_examples_always(monkeypatch):
    """Hypothesis also draws the constants of whichever modules earlier tests have imported."""
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=80,
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
