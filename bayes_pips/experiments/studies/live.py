"""Playing a study's policies in a live Gymnasium environment, through `reset` and `step` alone."""

import math
from collections import Counter
from collections.abc import Hashable
from itertools import product, repeat
from typing import Any

import numpy as np

from bayes_pips.checks import whole_number
from bayes_pips.experiments.studies.told import episode_steps
from bayes_pips.io.gymnasium import make_environment
from bayes_pips.io.steps import Steps
from bayes_pips.mdp.problem import Labels
from bayes_pips.memory import require_memory

# This many truncations at a stage that no episode has passed show a step limit.
_TRUNCATIONS = 30


def _is_a(space: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(space).__mro__)


def _members(space: Any, name: str) -> Any:
    """The labels of a discrete space: whole numbers, or tuples of them."""
    if _is_a(space, "Discrete"):
        return range(int(space.start), int(space.start + space.n))
    if _is_a(space, "MultiDiscrete") and space.nvec.ndim == 1:
        parts = [
            range(start, start + size) for start, size in zip(space.start.tolist(), space.nvec.tolist(), strict=True)
        ]
    elif _is_a(space, "Tuple"):
        parts = [_members(part, name) for part in space.spaces]
    else:
        raise ValueError(f"The environment's {name} must be Discrete, MultiDiscrete or a Tuple of those, not {space}.")
    size = math.prod(map(len, parts))
    require_memory(
        40.0 * float(size) ** 2, f"A model of an {name} with {size:,} values", "Merge values with a wrapper."
    )
    return list(product(*parts))


def _label(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(_label, value)) if isinstance(value, tuple | list) else value


def _as_member(label: Any, space: Any) -> Any:
    if _is_a(space, "Tuple"):
        return tuple(map(_as_member, label, space.spaces))
    return np.array(label, space.dtype) if _is_a(space, "MultiDiscrete") else label


class Environment:
    """An environment, or its id. `labels` lists its observations and its actions."""

    def __init__(self, env: Any, horizon: int | None) -> None:
        self._env, self._horizon = (
            make_environment(env) if isinstance(env, str) else env,
            None if horizon is None else whole_number("horizon", horizon),
        )
        states, actions = (
            _members(getattr(self._env, name, None), name) for name in ("observation_space", "action_space")
        )
        self.labels, self._ends = (states, actions), Counter[tuple[int, bool]]()
        self._require_steps(getattr(getattr(self._env, "spec", None), "max_episode_steps", None) or math.inf)

    def use(self, labels: Labels) -> None:
        """Speak in a study's indices from here on."""
        if foreign := set(labels.actions) - set(self.labels[1]):
            raise ValueError(f"The study's action {foreign.pop()!r} is not in the environment's action_space.")
        self._study_labels, self._states = labels, {label: index for index, label in enumerate(labels.states)}
        self._actions = [_as_member(label, self._env.action_space) for label in labels.actions]

    def _require_steps(self, limit: float) -> None:
        if self._horizon and limit < self._horizon:
            raise ValueError(
                f"horizon is {self._horizon}, but the environment truncates episodes after {limit} steps. "
                f"Shorten it, or use gymnasium.make(..., max_episode_steps={self._horizon})."
            )

    def _state(self, observation: Any) -> int:
        if (label := _label(observation)) not in self._states:
            raise ValueError(f"The environment gave the observation {label!r}, which is not among the study's states.")
        return self._states[label]

    def play(self, policy: np.ndarray, seed: int | None, length: int) -> Steps:
        """One episode, of at most so many steps."""
        path, actions, rewards = [self._state(self._env.reset(seed=seed)[0])], [], []
        for choices in repeat(policy.tolist(), length) if self._horizon is None else policy.tolist():
            actions.append(choices[path[-1]])
            observation, reward, terminated, truncated, _ = self._env.step(self._actions[actions[-1]])
            if np.size(reward) != 1 or not math.isfinite(reward := np.asarray(reward, float).item()):
                raise ValueError(f"The environment gave the reward {reward!r}, which is not one finite number.")
            path.append(self._state(observation))
            rewards.append(reward)
            if terminated or truncated:
                break
        self._ends[length := len(actions), bool(truncated and not terminated)] += 1
        if self._ends[length, True] >= _TRUNCATIONS and max(self._ends)[0] == length:
            self._require_steps(length)
        return episode_steps(self._study_labels, self._horizon, path, actions, rewards, (terminated, truncated))
