"""`DiskHerReplayBuffer`: SB3's hindsight replay over a store."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer

from diskreplay._native.generator import Generator
from diskreplay._native.lookup import OPEN
from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.errors import NoEpisodeError, NotEnoughDataError
from diskreplay.fields.arguments import check_count
from diskreplay.sampling.query import Query
from diskreplay.sb3.buffer import DiskReplayBuffer, normalized
from diskreplay.sb3.handles import Start
from diskreplay.sb3.places import Place

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"


def _has_ended(records: Array) -> Array:
    return np.asarray(records["ending"] != OPEN)


class DiskHerReplayBuffer(DiskReplayBuffer, HerReplayBuffer):
    """A `replay_buffer_class` that stands in for `HerReplayBuffer`, and keeps its rows in a store.

    Its arguments are those of `HerReplayBuffer`, and from `path` on those of `DiskReplayBuffer`:
    `resume`, `overwrite`, `compress`, `keep_saves`, `mirror`, `mirror_every` and `single_writer`.
    With `copy_info_dict`, each `info` is stored as JSON, so its arrays come back as lists.

    Raises:
        ValueError: The observations lack `achieved_goal` or `desired_goal`, `n_steps` or
            `frame_stack` is above 1, or there is no such `goal_selection_strategy`.
    """

    _unsaved = DiskReplayBuffer._unsaved | {"env", "_generator", "_query"}  # noqa: SLF001

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        path: str | os.PathLike[str],
        **options: Any,
    ) -> None:
        if not {_ACHIEVED, _DESIRED} <= set(getattr(observation_space, "spaces", ())):
            raise ValueError(
                f"hindsight needs Dict observations with {_ACHIEVED!r} and {_DESIRED!r}, "
                f"got {observation_space}"
            )
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy))
        if strategy.upper() not in GoalSelectionStrategy.__members__:
            raise ValueError(
                f"goal_selection_strategy must be 'future', 'final' or 'episode', got {strategy!r}"
            )
        self.goal_selection_strategy = GoalSelectionStrategy[strategy.upper()]
        self.n_sampled_goal = check_count(n_sampled_goal, "n_sampled_goal", 0)
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        self.copy_info_dict = copy_info_dict
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            path=path,
            **options,
        )
        if self.n_steps > 1 or self._frames:
            raise ValueError(
                "hindsight has no n-step returns or stacks; give n_steps=1, frame_stack=1"
            )
        self.env = env

    def _set_up(self, place: Place, start: Start, model: Any) -> None:
        super()._set_up(place, start, model)
        self.env, self._generator = None, Generator()
        self._query: Query | None = None
        if self.copy_info_dict:
            self._sampled.add("info")

    def _extras(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        if not self.copy_info_dict:
            return {}
        kept = [{k: v for k, v in info.items() if k != "terminal_observation"} for info in infos]
        return {"info": kept if self.n_envs > 1 else kept[0]}

    def truncate_last_trajectory(self) -> None:
        """Close the open episodes, so that they can be sampled. A loaded save's are interrupted."""
        if self._handle.saved:
            self._handle.interrupts, self._query = True, None
        else:
            self.store.end_episode()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Transitions of episodes that have ended, `her_ratio` of them with a new goal.

        Raises:
            NotEnoughDataError: No episode has ended.
        """
        if self.env is None:
            raise ValueError("new goals need the env's compute_reward: call set_env(env) first")
        buffer, generator = self.store, self._generator
        self._check_fields(buffer)
        self._check_actions(buffer)
        query, store = self._hindsight(buffer), buffer.store
        generator.state = np.random.randint(1 << 62)  # So that the model's seed decides.
        with store.lock:
            store.index.refresh(store.latest(), endings=True)
            try:
                picks = query.draw(generator, check_count(batch_size, "batch_size"))
            except NotEnoughDataError:
                raise NoEpisodeError(
                    "no episode has ended, so there is nothing to sample; set learning_starts "
                    "above the length of the longest episode, times the number of envs"
                ) from None
        [(_, (items, rows, _))] = picks.goals
        if self.goal_selection_strategy is GoalSelectionStrategy.EPISODE:
            place = buffer.locate(own := picks.ids[items])
            steps = np.random.randint(-place["step"], place["remaining"] + 1)
            rows[: len(items)] = buffer.shift(own, steps)
        batch = query.read(picks, output="numpy")
        if len(items):
            batch["reward"][items] = self._rewards(self.env, batch, items)
        return self._samples(batch, normalized(batch["reward"][:, None], env), None, env)

    def _rewards(self, envs: VecEnv, batch: Any, items: Array) -> Array:
        """The rewards of the relabelled items. `hindsight(reward=)` could not pass the infos."""
        shapes: Any = self.obs_shape
        after = batch["next_obs"]
        goals = [after[k].take(items, 0).reshape(-1, *shapes[k]) for k in (_ACHIEVED, _DESIRED)]
        infos: Any = [{} for _ in range(len(items))]
        if self.copy_info_dict:
            infos = np.array(batch["info"], object)[items]
        rewards = np.asarray(envs.env_method("compute_reward", *goals, infos, indices=[0])[0])
        if rewards.size != len(items):
            raise ValueError(
                f"compute_reward must give a reward for each of {len(items)} goals, "
                f"got shape {rewards.shape}"
            )
        return rewards.reshape(-1)

    def _hindsight(self, buffer: ReplayBuffer) -> Query:
        if self._query is None or self._query.store is not buffer.store:
            is_final = self.goal_selection_strategy is GoalSelectionStrategy.FINAL
            view = buffer.transitions().where(newest=self.buffer_size * self.n_envs)
            view = view.hindsight(
                f"obs/{_ACHIEVED}",
                f"obs/{_DESIRED}",
                share=self.her_ratio,
                strategy="final" if is_final else "future",
            )
            tests = () if self._handle.interrupts else (_has_ended,)
            self._query = view.query.changed(
                lambda part: replace(part, filters=replace(part.filters, episodes=tests))
            )
        return self._query
