"""Exact planning and policy evaluation in a known MDP."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from bayes_pips.mdp.following import follow, policy_value
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import (
    Parameters,
    Structure,
    action_values,
    greedy,
    greedy_weights,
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
reachable_states = compiled()(reachable)


@dataclass(frozen=True, eq=False)
class Solution:
    """An MDP's optimal values. `value` is from the start distribution; `q` is −inf for unavailable actions.

    A policy whose value is within `tolerance` of `value` is optimal up to rounding. Without a horizon, the arrays have
    no stage axis. In an MDP of costs, the values are costs, and `q` is +inf for unavailable actions.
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
        """The ([stage,] state) that some policy can reach and that have several optimal actions."""
        return np.argwhere(self.reachable & (self.optimal_actions.sum(-1) > 1))

    def __repr__(self) -> str:
        return f"Solution(value={self.value:.10g}, ties={len(self.ties)})"


def true_model(mdp: MDP) -> tuple[Structure, Parameters]:
    outcomes: Any = mdp.outcomes
    known: Any = (mdp.initial, mdp.staged_available, outcomes.layout, 1.0 - outcomes.terminated)
    means: Any = mdp.mean_rewards
    return mdp.objective.structure(*known), Parameters(outcomes.probability, means)


@compiled()
def _optimal_actions(structure: Structure, absolute: Parameters, q: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also each state's expected sum of `absolute` rewards. A penalty that is never paid has no part in either."""
    if structure.terminal_values is not None:
        structure = structure._replace(terminal_values=jnp.abs(structure.terminal_values))
    if structure.criterion.infinite:
        # A rough size will do, and saves a linear solve.
        best = greedy_weights(q, structure.available)
        own = jnp.where(best, jnp.abs(q) + structure.steps * absolute.rewards, 0).sum(-1)
    else:
        own = follow(structure, absolute, greedy(q, structure.available))
    slack = TIE_TOLERANCE * jnp.maximum(action_values(structure, absolute, own), own[..., None])
    return structure.available & (q >= q.max(-1, keepdims=True) - slack), own


@in_float64
def staged_solution(mdp: MDP) -> Solution:
    """`solve`'s answer as the package works with it: in rewards, and with a stage axis."""
    structure, parameters = true_model(mdp)
    q, values = map(np.asarray, _plan(structure, parameters))
    within_reach = np.asarray(reachable_states(structure, parameters.transitions > 0, structure.available))
    q = np.where(structure.available, q, -np.inf)
    absolute: Any = mdp.outcomes.expect(np.abs(mdp.outcomes.reward))
    optimal, sizes = map(np.asarray, _optimal_actions(structure, parameters._replace(rewards=absolute), q))
    tolerance = float(TIE_TOLERANCE * structure.steps * mdp.initial @ sizes[0])
    return Solution(float(mdp.initial @ values[0]), optimal.argmax(-1), q, values, optimal, within_reach, tolerance)


def solve(mdp: MDP) -> Solution:
    """Optimal values, by backward induction or without a horizon by policy iteration.

    The policy takes the first of tied actions.
    """
    (value, *tables, tolerance), signed = vars(staged_solution(mdp)).values(), mdp.objective.signed
    policy, q, values, optimal, within_reach = map(mdp.objective.shown, tables)
    return Solution(signed(value), policy, signed(q), signed(values), optimal, within_reach, tolerance)


@in_float64
def expected_return(mdp: MDP, policy: ArrayLike) -> float:
    return float(_policy_value(*true_model(mdp), mdp.problem.policy(policy)))


def evaluate(mdp: MDP, policy: ArrayLike) -> float:
    """A policy's expected return from the start distribution, or its expected cost in an MDP of costs."""
    return mdp.objective.signed(expected_return(mdp, policy))


@compiled()
def _visits(structure: Structure, transitions: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.maximum(occupancy(structure.of_visits, transitions, weights, start_sources(structure)), 0)


@in_float64
def visit_probabilities(mdp: MDP, weights: np.ndarray) -> Float[np.ndarray, "stage state action"]:
    """The expected visits to each cell in an episode, under a policy given as action probabilities."""
    structure, parameters = true_model(mdp)
    return np.array(_visits(structure, parameters.transitions, weights))
