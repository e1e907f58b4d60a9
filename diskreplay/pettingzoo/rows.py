"""The two ways in which a parallel env's step becomes rows."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import SchemaError
from diskreplay.fields.field import Field
from diskreplay.fields.tree import join, map_leaves
from diskreplay.gym.copiers import Copy, copier
from diskreplay.gym.forms import ARRAYS, declarations, leaves, nested
from diskreplay.gym.setup import declare
from diskreplay.gym.streams import Streams

ByAgent = dict[Any, Any]
_MOST_AGENTS = 1 << 14


class Step(NamedTuple):
    """What one step did. `ends` has the agents that were there, and `action` those that acted."""

    obs: ByAgent
    action: ByAgent
    reward: ByAgent
    next_obs: ByAgent
    ends: dict[Any, tuple[bool, bool]]
    """Whether each terminated, and whether it was truncated."""
    staying: set[Any]
    """The agents that are there after the step."""
    info: ByAgent
    shared: dict[str, Any]
    """Fields that belong to no agent."""


class Rows(ABC):
    """Copies the agents' values in the form of their spaces, and stores steps."""

    marks_acting = True
    """Whether rows have `alive`, without which every agent that is there must act."""

    def __init__(self, env: Any, buffer: ReplayBuffer, streams: Streams, info: bool) -> None:
        self._buffer, self._streams, self._with_info = buffer, streams, info
        self._spaces = {"obs": env.observation_space, "action": env.action_space}
        self._copiers: dict[tuple[str, Any], Copy] = {}
        self._living: dict[Any, int] = {}
        """The agents whose episode goes on, each with its stream."""

    def reset(self, *, after_error: bool) -> None:
        self._streams.reset(after_error=after_error)
        self._living, self._copiers = {}, {}  # A reset may bring other agents, or other spaces.

    def copied(self, kind: str, values: ByAgent) -> ByAgent:
        """Copies of the agents' values of one `kind`: `"obs"` or `"action"`."""
        copies = {}
        for agent, value in values.items():
            if value is not None and (name := self._name(kind, agent)):
                if (kind, agent) not in self._copiers:
                    space = self._spaces[kind](agent)
                    self._copiers[kind, agent] = copier(space, name, self._buffer.schema)
                copies[agent] = self._copiers[kind, agent](value)
        return copies

    def _name(self, kind: str, agent: Any) -> str | None:
        """The field of an agent's observations or actions. `None` if it is no agent."""
        return kind

    @abstractmethod
    def store(self, step: Step) -> None: ...


class JointRows(Rows):
    """A row for each step. Values of like spaces are stacked; others are a dict by agent."""

    def __init__(self, env: Any, buffer: ReplayBuffer, stream: int | None, info: bool) -> None:
        super().__init__(env, buffer, Streams(buffer, stream, 1), info)
        self._agents = {agent: str(agent) for agent in env.possible_agents}
        names = list(self._agents.values())
        if (known := buffer.attrs.get("agents", names)) != names and len(buffer):
            raise SchemaError(f"{buffer.path} holds the agents {known}, not {names}")
        self._stacked, self._blanks, fields = {}, {}, dict[str, Field]()
        for kind, space_of in self._spaces.items():
            own = {agent: space_of(agent) for agent in self._agents}
            self._stacked[kind] = _are_alike(list(own.values()))
            self._blanks[kind] = {agent: _blank(space) for agent, space in own.items()}
            for agent, space in own.items():
                fields |= declarations(space, join(kind, self._agents[agent]))
        declare(buffer, fields)
        buffer.attrs["agents"] = names
        self._blanks = {kind: self.copied(kind, own) for kind, own in self._blanks.items()}

    def _name(self, kind: str, agent: Any) -> str | None:
        if agent not in self._agents:
            return None
        return kind if self._stacked[kind] else join(kind, self._agents[agent])

    def store(self, step: Step) -> None:
        agents = self._agents
        if unknown := step.staying - agents.keys():
            raise SchemaError(f"the agents {unknown} are not in the env's possible_agents")
        # An absent agent counts as terminated, so that the episode ends with its last agent.
        ends = np.array(
            [step.ends.get(agent, (agent not in step.staying, False)) for agent in agents]
        )
        row = {
            "obs": self._joined("obs", step.obs),
            "action": self._joined("action", step.action),
            "reward": [float(step.reward.get(agent, 0)) for agent in agents],
            "next_obs": self._joined("obs", step.next_obs),
            "terminated": ends[:, 0],
            "truncated": ends[:, 1],
            "alive": [agent in step.action for agent in agents],
        }
        if self._with_info:
            row["info"] = {str(agent): info for agent, info in step.info.items()}
        self._streams.add(row | step.shared, starts=not self._living)
        self._living = dict.fromkeys(step.staying, self._streams.numbers[0])

    def _joined(self, kind: str, values: ByAgent) -> Any:
        own = [values.get(agent, blank) for agent, blank in self._blanks[kind].items()]
        if self._stacked[kind]:
            return map_leaves(lambda _, *parts: np.array(parts), *own)
        return dict(zip(self._agents.values(), own, strict=True))


class AgentRows(Rows):
    """A row for each agent, if they are not known beforehand. One agent's life is an episode."""

    def __init__(
        self, env: Any, buffer: ReplayBuffer, stream: int | None, info: bool, *, takes_turns: bool
    ) -> None:
        super().__init__(env, buffer, Streams(buffer, stream, _MOST_AGENTS), info)
        declare(buffer, {})
        self.marks_acting = takes_turns
        self._ended = set[Any]()
        """A player whose game is over stays in `env.agents` until its next turn."""

    def reset(self, *, after_error: bool) -> None:
        super().reset(after_error=after_error)
        self._ended = set()

    def store(self, step: Step) -> None:
        buffer, used = self._buffer, set(self._living.values())
        ends = {a: end for a, end in step.ends.items() if a in step.action or a not in self._ended}
        free = (stream for stream in self._streams.numbers if stream not in used)
        streams = {a: self._living[a] if a in self._living else next(free, -1) for a in ends}
        if -1 in streams.values():
            raise SchemaError(f"at most {_MOST_AGENTS} agents can be recorded at a time")
        if not buffer.store.schema().fixed:
            self._declare(next(iter(streams)))
        waiting = [agent for agent in ends if agent not in step.action]
        blanks = {agent: _blank(self._spaces["action"](agent)) for agent in waiting}
        actions = step.action | self.copied("action", blanks)
        columns: dict[str, list[Any]] = {
            "agent": [str(agent) for agent in ends],
            "obs": [step.obs[agent] for agent in ends],
            "action": [actions[agent] for agent in ends],
            "reward": [float(step.reward.get(agent, 0)) for agent in ends],
            "next_obs": [step.next_obs.get(agent) for agent in ends],
            "terminated": [terminated for terminated, _ in ends.values()],
            "truncated": [truncated for _, truncated in ends.values()],
            "info": [step.info.get(agent, {}) if self._with_info else None for agent in ends],
            **{name: [value] * len(ends) for name, value in step.shared.items()},
        }
        if self.marks_acting:
            columns["alive"] = [agent in step.action for agent in ends]
        starts = [agent not in self._living for agent in ends]
        with buffer.store.write_lock:
            columns["step"] = [buffer.store.latest().end] * len(ends)
            self._streams.extend(columns, list(streams.values()), starts)
        self._living = {agent: own for agent, own in streams.items() if not any(step.ends[agent])}
        self._ended = (step.ends.keys() - self._living.keys()) & step.staying
        gone = step.ends.keys() - step.staying
        self._copiers = {key: copy for key, copy in self._copiers.items() if key[1] not in gone}

    def _declare(self, agent: Any) -> None:
        """Arrays are ragged, since an agent that comes later may have a space of another size."""
        fields = {}
        for kind, space_of in self._spaces.items():
            for name, leaf in leaves(space_of(agent), kind).items():
                if isinstance(leaf, ARRAYS) and leaf.shape:
                    fields[name] = Field(leaf.dtype, (None,) * len(leaf.shape))
            fields |= declarations(space_of(agent), kind)
        declare(self._buffer, fields)
        self._copiers = {}


def _are_alike(own: list[spaces.Space[Any]]) -> bool:
    flat = [leaves(space, "") for space in own]
    forms = [{name: (leaf.dtype, leaf.shape) for name, leaf in parts.items()} for parts in flat]
    are_arrays = all(isinstance(leaf, ARRAYS) for parts in flat for leaf in parts.values())
    return are_arrays and all(form == forms[0] for form in forms)


def _blank(space: spaces.Space[Any]) -> Any:
    """What stands for an absent agent's value: zeros, or any value of a space that has none."""

    def blank(name: str, leaf: spaces.Space[Any]) -> Any:
        if isinstance(leaf, ARRAYS):
            return np.zeros(leaf.shape or (), leaf.dtype)
        leaf = deepcopy(leaf)  # Seeding it must not change the env's own.
        leaf.seed(0)
        return leaf.sample()

    return map_leaves(blank, nested(space))
