"""Priors over MDPs. Each is a NumPyro model of one argument, with sites `transitions` and `rewards`."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from bayes_pips.inference.distributions import SparseDirichlet
from bayes_pips.mdp.arrays import dense, flags, per_transition
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem, checked_range

__all__ = ["SparseDirichlet", "paper"]

Prior = Callable[[Problem], object]


def paper(
    concentration: ArrayLike = 1.0,
    *,
    support: MDP | ArrayLike | None = None,
    known_rewards: MDP | ArrayLike | None = None,
    shared_stages: bool = False,
    reward_range: tuple[float, float] | None = None,
) -> Prior:
    """Independent Dirichlet rows and uniform mean rewards, as in Kone and Jamieson (2026).

    Args:
        concentration: The Dirichlet parameter, as a number or `([stage,] state, action, next_state)`.
        support: The possible transitions, as booleans of that shape or as an MDP to take them from.
        known_rewards: `([stage,] state, action)`, or `(stage or 1, state, action, next_state)` for rewards
            that come with the transition, or an MDP to take them from.
        shared_stages: One set of parameters for all stages.
        reward_range: The uniform's ends. By default, the problem's reward range.
    """
    weights = dense("concentration", concentration)
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError("concentration must be positive and finite. Declare impossible transitions in support.")
    for name, value in (("support", support), ("known_rewards", known_rewards)):
        if isinstance(value, bool):
            raise ValueError(f"{name} takes an array, or the MDP to read it from, such as {name}=mdp.")
    ends = None if reward_range is None else checked_range(reward_range)
    return _PaperPrior(weights, support, known_rewards, bool(shared_stages), ends)


@dataclass(frozen=True, eq=False)
class _PaperPrior:
    concentration: np.ndarray
    support: MDP | ArrayLike | None
    known_rewards: MDP | ArrayLike | None
    shared_stages: bool
    reward_range: tuple[float, float] | None

    def __call__(self, problem: Problem) -> None:
        cells = (1 if self.shared_stages else problem.horizon, problem.states, problem.actions)
        numpyro.sample("transitions", SparseDirichlet(self._concentration(problem, cells)).to_event(3))
        if self.known_rewards is None:
            low, high = self.reward_range or problem.reward_range
            numpyro.sample("rewards", dist.Uniform(low, high).expand(cells).to_event(3))
        else:
            numpyro.deterministic("rewards", self._rewards(problem))

    def _concentration(self, problem: Problem, cells: tuple[int, int, int]) -> np.ndarray:
        weights = _rows("concentration", self.concentration, (*cells, problem.states))
        if self.support is None:
            return weights
        declared = self.support.transitions > 0 if isinstance(self.support, MDP) else self.support
        allowed = _rows("support", flags("support", np.asarray(declared)), (problem.horizon, *weights.shape[1:]))
        empty = ~allowed.any(-1)
        if (empty & problem.available).any():
            raise ValueError(f"support allows no next state at {problem.labels.first(empty & problem.available)}.")
        if self.shared_stages:
            allowed = allowed.max(0, keepdims=True)
        # An unavailable action's row is never used, but must be a distribution.
        unused = ~allowed.any(-1, keepdims=True) & (np.arange(problem.states) == 0)
        return weights * (allowed | unused)

    def _rewards(self, problem: Problem) -> np.ndarray:
        known = self.known_rewards
        if isinstance(known, MDP):
            known = known.mean_rewards if known.transition_rewards is None else known.transition_rewards
        rewards = per_transition(
            "known_rewards",
            known,
            (problem.horizon, problem.states, problem.actions),
            staged=isinstance(self.known_rewards, MDP),
        )
        return rewards[..., 0] if rewards.shape[-1] == 1 else rewards

    def __repr__(self) -> str:
        def shown(value: object) -> str:
            if isinstance(value, np.ndarray | list):
                return f"<array {np.shape(value)}>" if np.ndim(value) else f"{value:g}"
            return repr(value)

        options = ((option.name, getattr(self, option.name)) for option in fields(self))
        given = [f"{name}={shown(value)}" for name, value in options if value is not None and value is not False]
        return f"paper({', '.join(given)})"


def _rows(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.ndim and array.shape not in (shape, shape[1:], (1, *shape[1:])):
        raise ValueError(f"{name} must have shape {shape[1:]} or {shape}, not {array.shape}.")
    return np.broadcast_to(array, shape)
