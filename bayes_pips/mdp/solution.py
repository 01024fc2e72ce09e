"""Exact planning and policy evaluation in a known MDP."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from bayes_pips.mdp.following import policy_value
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import (
    Parameters,
    Structure,
    at_stage,
    backward,
    best_value,
    expect,
    occupancy,
    plan,
    reachable,
    start_sources,
)
from bayes_pips.precision import compiled, in_float64

# Two values tie when they differ by less than this share of the absolute rewards that they are sums of.
TIE_TOLERANCE = 1e-12

_plan = compiled()(plan)
_policy_value = compiled()(policy_value)
_reachable = compiled()(reachable)


@dataclass(frozen=True, eq=False)
class Solution:
    """An MDP's optimal values. `value` is from the start distribution; `q` is −inf for unavailable actions.

    A policy whose value is within `tolerance` of `value` is optimal up to rounding.
    """

    value: float
    policy: Int[np.ndarray, "stage state"]
    q: Float[np.ndarray, "stage state action"]
    values: Float[np.ndarray, "stage state"]
    optimal_actions: Bool[np.ndarray, "stage state action"]
    reachable: Bool[np.ndarray, "stage state"]
    tolerance: float

    @property
    def ties(self) -> Int[np.ndarray, "tie 2"]:
        """The (stage, state) pairs that some policy can reach and that have several optimal actions."""
        return np.argwhere(self.reachable & (self.optimal_actions.sum(-1) > 1))

    def __repr__(self) -> str:
        return f"Solution(value={self.value:.10g}, ties={len(self.ties)})"


def true_model(mdp: MDP) -> tuple[Structure, Parameters]:
    mdp.require_horizon()
    outcomes: Any = mdp.outcomes
    known: Any = (mdp.initial, mdp.available, outcomes.layout, 1.0 - outcomes.terminated)
    means: Any = mdp.mean_rewards
    return Structure(*known), Parameters(outcomes.probability, means)


@compiled()
def _optimal_actions(structure: Structure, absolute: Parameters, q: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also each state's expected sum of `absolute` rewards. A penalty that is never paid has no part in either."""

    def backup(stage: jax.Array, later: jax.Array) -> tuple[jax.Array, jax.Array]:
        sizes = at_stage(absolute.rewards, stage) + expect(structure, absolute.transitions, stage, later)
        own = at_stage(q, stage)
        best = own.max(-1, keepdims=True)
        slack = TIE_TOLERANCE * jnp.maximum(sizes, best_value(sizes, own == best)[:, None])
        optimal = at_stage(structure.available, stage) & (own >= best - slack)
        return optimal, best_value(sizes, optimal)

    return backward(structure, backup, float)


@in_float64
def solve(mdp: MDP) -> Solution:
    """Optimal values by backward induction. The policy takes the first of tied actions."""
    structure, parameters = true_model(mdp)
    q, values = map(np.asarray, _plan(structure, parameters))
    within_reach = np.asarray(_reachable(structure, parameters.transitions > 0, structure.available))
    q = np.where(mdp.available, q, -np.inf)
    absolute: Any = mdp.outcomes.expect(np.abs(mdp.outcomes.reward))
    optimal, sizes = map(np.asarray, _optimal_actions(structure, parameters._replace(rewards=absolute), q))
    tolerance = float(TIE_TOLERANCE * len(q) * mdp.initial @ sizes[0])
    return Solution(float(mdp.initial @ values[0]), optimal.argmax(-1), q, values, optimal, within_reach, tolerance)


@in_float64
def evaluate(mdp: MDP, policy: ArrayLike) -> float:
    """A policy's expected return from the start distribution."""
    structure, parameters = true_model(mdp)
    actions: Any = mdp.problem.policy(policy)
    return float(_policy_value(structure, parameters, actions))


@compiled()
def _visits(structure: Structure, transitions: jax.Array, weights: jax.Array) -> jax.Array:
    return occupancy(structure, transitions, weights, start_sources(structure))


@in_float64
def visit_probabilities(mdp: MDP, weights: np.ndarray) -> Float[np.ndarray, "stage state action"]:
    """The chance of visiting each cell under a policy given as action probabilities."""
    structure, parameters = true_model(mdp)
    return np.array(_visits(structure, parameters.transitions, weights))
