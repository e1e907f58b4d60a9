"""A plain in-memory replay buffer, written from the API's description alone, to test against."""

import copy
from bisect import bisect
from dataclasses import dataclass, field, replace


@dataclass
class Row:
    id: int
    stream: int
    episode: int
    starts: bool
    values: dict
    open_before: "Row | None" = field(repr=False)
    interrupts: bool
    """Whether it left that episode unfinished."""
    unsure: bool
    """Whether it starts an episode only because the row before was evicted."""
    step: int


@dataclass
class Model:
    capacity: int | None
    has_next: bool
    rows: list = field(default_factory=list)
    next_id: int = 0
    episodes: int = 0
    open: dict = field(default_factory=dict)
    paused: set = field(default_factory=set)
    priorities: dict = field(default_factory=dict)
    attrs: dict = field(default_factory=dict)
    labels: dict | None = None
    dropped: frozenset = frozenset()
    has_drops: bool = False
    fills: dict = field(default_factory=dict)
    names: dict = field(default_factory=lambda: {"spare": "spare"})
    """What the fields that may be renamed or removed are called now."""
    copied: dict = field(default_factory=dict)
    """For each episode that came from another store: by its first id, it and its number there."""
    hidden: list = field(default_factory=list)

    def copy(self):
        copied = {name: copy.copy(value) for name, value in vars(self).items()}
        return Model(**copied)

    def visible(self):
        """What readers see. Its `hidden` has all the rows, the dropped ones too."""
        shown = [row for row in self.rows if row.episode not in self.dropped]
        return replace(self, rows=shown, hidden=self.rows)

    def write(self, id, **values):
        self.rows = [
            replace(row, values=row.values | values) if row.id == id else row for row in self.rows
        ]

    def add_field(self, name, fill):
        self.fills[name], self.names[name] = fill, name
        for row in self.rows:
            self.write(row.id, **{name: fill})

    def remove_field(self, name):
        del self.names[name]
        self.fills.pop(name, None)
        self.rows = [
            replace(row, values={key: row.values[key] for key in row.values if key != name})
            for row in self.rows
        ]

    def add(self, stream, values, starts_copy=False):
        values = self.fills | values
        before = self.open.pop(stream, None)
        # A reset can be seen only while the row before is still in the ring.
        seen = before is not None and bool(self.rows) and before.id >= self.rows[0].id
        paused = before is not None and (stream in self.paused or starts_copy)
        self.paused.discard(stream)
        if self.has_next:
            starts = starts_copy or not seen or before.values["next_obs"] != values["obs"]
        else:
            starts = before is None or paused
        unsure = starts and before is not None and not (seen or paused)
        self.episodes += starts
        episode = self.episodes if starts else before.episode
        step, interrupts = 0 if starts else before.step + 1, starts and paused
        row = Row(self.next_id, stream, episode, starts, values, before, interrupts, unsure, step)
        if not (values["terminated"] or values["truncated"]):
            self.open[stream] = row
        self.next_id += 1
        self.rows.append(row)
        self.resize(self.capacity)
        self.prioritize(row.id)
        return row.id

    def prioritize(self, start):
        """Give the rows from this id on the highest priority of those before that can be drawn."""
        shown = [row.id for row in self.rows if row.id < start and row.episode not in self.dropped]
        highest = max(map(self.priorities.get, shown), default=0) or 1.0
        self.priorities |= {row.id: highest for row in self.rows if row.id >= start}

    def pop(self):
        row = self.rows.pop()
        self.next_id -= 1
        del self.priorities[row.id]
        self.copied.pop(row.id, None)
        self.open.pop(row.stream, None)
        if row.open_before:
            self.open[row.stream] = row.open_before
        self.paused = self.paused - {row.stream} | ({row.stream} if row.interrupts else set())
        return row.values

    def clear(self):
        self.rows, self.open, self.priorities = [], {}, {}
        self.labels, self.has_drops, self.copied = None, False, {}

    def resize(self, capacity):
        self.capacity = capacity
        while capacity and len(self.rows) > capacity:
            del self.priorities[self.rows.pop(0).id]

    def reopen(self):
        stored = {row.id for row in self.rows}
        self.open = {stream: row for stream, row in self.open.items() if row.id in stored}
        self.paused = set(self.open)

    def around(self, row):
        """The rows of its episode up to and including it, and those from it on."""
        episode = [other for other in self.rows if other.episode == row.episode]
        index = [other.id for other in episode].index(row.id)
        return episode[: index + 1], episode[index:]

    def stacked(self, row, depth, pad, name, newest=()):
        frames = [earlier.values[name] for earlier in self.around(row)[0]] + list(newest)
        if depth == 1:
            return frames[-1]
        filler = frames[0] if pad == "repeat" else 0
        return ([filler] * depth + frames)[-depth:]

    def stacks(self, row, last, depth, pad):
        """The observation's fields at a row, and the twins that it stores at a later one."""
        found = {}
        for name in {"obs", "said"} & row.values.keys():
            found[name] = self.stacked(row, depth, pad, name)
            if (twin := f"next_{name}") in row.values:
                found[twin] = self.stacked(last, depth, pad, name, [last.values[twin]])
        return found

    def step_items(self, stack, pad):
        return {row.id: row.values | self.stacks(row, row, stack, pad) for row in self.rows}

    def transition_items(self, n_step, gamma, stack, pad):
        items = {}
        for row in self.rows:
            ahead = self.around(row)[1]
            usable = ahead if self.has_next or ahead[-1].values["terminated"] else ahead[:-1]
            used = usable[:n_step]
            if not used:
                continue
            last, stacks = used[-1].values, self.stacks(row, used[-1], stack, pad)
            if not self.has_next:
                final = ahead[min(len(used), len(ahead) - 1)].values["obs"]
                stacks["next_obs"] = self.stacked(used[-1], stack, pad, "obs", [final])
            items[row.id] = row.values | {
                **stacks,
                "reward": sum(gamma**k * later.values["reward"] for k, later in enumerate(used)),
                "terminated": last["terminated"],
                "truncated": last["truncated"],
                "discount": 0 if last["terminated"] else gamma ** len(used),
            }
        return items

    def sequence_items(self, length, burn_in, partial):
        """For each item, its rows, with None for padding."""
        items = {}
        for row in self.rows:
            behind, ahead = self.around(row)
            if partial or len(ahead) >= length:
                before = ([None] * burn_in + behind[:-1])[len(behind) - 1 :]
                items[row.id] = before + (ahead + [None] * length)[:length]
        return items

    def episode_items(self, complete):
        items = {}
        for row in self.rows:
            behind, ahead = self.around(row)
            ended = self.ending(ahead[-1]) not in ("open", "interrupted")
            if len(behind) == 1 and (not complete or (row.starts and not row.unsure and ended)):
                items[row.id] = ahead
        return items

    def shifted(self, row, steps):
        behind, ahead = self.around(row)
        rows, at = behind + ahead[1:], len(behind) - 1 + steps
        return rows[at] if 0 <= at < len(rows) else None

    def nearest(self, row, steps):
        behind, ahead = self.around(row)
        return self.shifted(row, steps) or (behind[0] if steps < 0 else ahead[-1])

    def stream_items(self, length, burn_in, partial):
        """As `sequence_items`, through the ends of episodes."""
        items = {}
        for row in self.rows:
            stream = [other for other in self.hidden if other.stream == row.stream]
            gaps = [other.id for other in stream if other.episode in self.dropped]
            stream = [o for o in stream if bisect(gaps, o.id) == bisect(gaps, row.id)]
            stream = [other for other in stream if other.id not in gaps]
            at = [other.id for other in stream].index(row.id)
            if partial or at + length <= len(stream):
                padded = [None] * burn_in + stream + [None] * length
                items[row.id] = padded[at : at + burn_in + length]
        return items

    def ending(self, last):
        if last.values["terminated"] or last.values["truncated"]:
            return "terminated" if last.values["terminated"] else "truncated"
        if last.id in [row.id for row in self.open.values()]:
            return "open"
        followed = {row.open_before.id: row for row in self.hidden if row.open_before}
        if last.unsure or (last.id in followed and followed[last.id].interrupts):
            return "interrupted"
        return "reset" if last.id in followed else "cut"

    def episode_table(self):
        episodes, complete = self.episode_items(False).values(), self.episode_items(True)
        tasks = [(self.labels or {}).get(rows[0].episode, "") for rows in episodes]
        return ({} if self.labels is None else {"task": tasks}) | {
            "id": [rows[0].id for rows in episodes],
            "last_id": [rows[-1].id for rows in episodes],
            "stream": [rows[0].stream for rows in episodes],
            "length": [len(rows) for rows in episodes],
            "return": [sum(row.values["reward"] for row in rows) for rows in episodes],
            "ending": [self.ending(rows[-1]) for rows in episodes],
            "complete": [rows[0].id in complete for rows in episodes],
        }
