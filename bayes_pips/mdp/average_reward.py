"""The optimal gain, the bias and the diameter of a known MDP, by policy iteration."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, sparse
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import splu

from bayes_pips.mdp.continuing import (
    continuing_form,
    missing_route,
    moves_between_states,
    task_states,
    transition_matrix,
)
from bayes_pips.mdp.mdp import MDP

# Discounting by this much a step lets one linear system evaluate any policy, even one that splits the states into
# closed classes. The final values are refined until they solve the equation without it.
_LEAK, _REFINEMENTS = 1e-12, 4
# An answer must solve the optimality equation to this share of its own rewards' spread, or of a step.
_GAIN_TOLERANCE, _TIME_TOLERANCE = 1e-7, 1e-4
_TOO_SLOW = "This MDP is nearly not communicating: some state takes too many steps to reach for {} to be computed."


@dataclass(frozen=True, eq=False)
class AverageRewardSolution:
    """The optimal gain ρ* and a bias h, with ρ* + h(s) = max over a of r(s, a) + Σ p(s′ | s, a) h(s′).

    The bias has mean 0 in the policy's long run, and is NaN at a state that the task leaves out. `gaps` is how far
    each action falls short of that maximum, and is infinite for an unavailable one.
    """

    gain: float
    bias: Float[np.ndarray, "state"]
    policy: Int[np.ndarray, "state"]
    gaps: Float[np.ndarray, "state action"]

    @property
    def span(self) -> float:
        """The greatest bias less the least."""
        return float(np.nanmax(self.bias) - np.nanmin(self.bias))

    def __repr__(self) -> str:
        return f"AverageRewardSolution(gain={self.gain:.10g}, span={self.span:.6g})"


class _Dynamics:
    """A task over its own states. `drift` is P − I, with a row for each (state, action)."""

    def __init__(self, task: MDP) -> None:
        self.kept = task_states(task)
        self.available = task.available[0][self.kept]
        self.transitions = transition_matrix(task)[np.repeat(self.kept, task.actions)][:, self.kept]
        self.states = np.arange(len(self.available))
        own = sparse.eye_array(len(self.states), format="csr")[np.repeat(self.states, task.actions)]
        # Summing the chances of leaving avoids the cancellation in p − 1.
        leaving = self.transitions - self.transitions * own
        self.drift = sparse.csr_array(leaving - own * leaving.sum(1)[:, None])

    def gains(self, rewards: np.ndarray, bias: np.ndarray, drift: sparse.csr_array) -> np.ndarray:
        """r + Ph − h for each (state, action). At a solution, each state's greatest is the gain."""
        return np.where(self.available, rewards + (drift @ bias).reshape(self.available.shape), -np.inf)

    def evaluator(self, policy: np.ndarray, drift: sparse.csr_array, anchor: int) -> Callable[[np.ndarray], np.ndarray]:
        """From a policy's rewards to its bias relative to `anchor`, with its gain in that state's place."""
        size = len(policy)
        system = _LEAK * sparse.eye_array(size) - drift[self.states * self.available.shape[1] + policy]
        if size < 100 or system.nnz > 0.05 * size**2:
            dense = system.toarray()
            dense[:, anchor] = 1
            return partial(linalg.lu_solve, linalg.lu_factor(dense))
        system = system.tocsc()
        return splu(sparse.hstack([system[:, :anchor], np.ones((size, 1)), system[:, anchor + 1 :]], "csc")).solve

    def optimise(
        self, rewards: np.ndarray, drift: sparse.csr_array, guess: np.ndarray, anchor: int, enough: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """A policy and its bias, from a guess at the bias. Stops early if the bias's span is well below `enough`."""
        policy, others = self.gains(rewards, guess, drift).argmax(-1), self.states != anchor
        for _ in range(1000 + 10 * len(policy)):
            evaluate, own = self.evaluator(policy, drift, anchor), rewards[self.states, policy]
            bias = evaluate(own) * others
            gains = self.gains(rewards, bias, drift)
            better = gains.max(-1) > gains[self.states, policy] + 1e-12 * np.abs(own).max() + 1e-14 * np.ptp(bias)
            if not better.any() or np.ptp(bias) < 0.999 * enough:
                break
            policy = np.where(better, gains.argmax(-1), policy)
        for _ in range(_REFINEMENTS):
            bias = evaluate(own + _LEAK * bias) * others
        return policy, bias


def solve_average_reward(mdp: MDP) -> AverageRewardSolution:
    """The greatest long-run reward per step of a stationary MDP, with a bias and a policy that attains it.

    A horizon and a discount are ignored, and an episode that ends restarts. The MDP may be periodic. It need not be
    communicating, but the best gain must be the same from every state. In an MDP of costs, gain and bias are costs.
    """
    task = continuing_form(mdp)
    dynamics = _Dynamics(task)
    means = task.rewards[0][dynamics.kept]
    # Measuring from a typical good reward keeps a far penalty from rounding the others.
    greatest = means.max(-1, where=dynamics.available, initial=-np.inf)
    centre = np.quantile(greatest, 0.5, method="higher")
    rewards, start = means - centre, int(task.initial[dynamics.kept].argmax())
    policy, bias = dynamics.optimise(rewards, dynamics.drift, np.zeros(len(means)), start)
    gains = dynamics.gains(rewards, bias, dynamics.drift)
    # Whatever the bias, the optimal gain lies between the least and the greatest of these.
    best = gains.max(-1)
    if not np.ptp(best) <= _GAIN_TOLERANCE * np.abs(rewards[dynamics.states, policy]).max():
        cause = missing_route(task)
        raise ValueError(f"{cause} Its best gain depends on the start." if cause else _TOO_SLOW.format("the gain"))
    evaluate = dynamics.evaluator(policy, dynamics.drift, start)
    bias = bias - evaluate(bias)[start]

    def by_state(values: np.ndarray, left_out: float) -> np.ndarray:
        table = np.full((task.states, *values.shape[1:]), left_out, values.dtype)
        table[dynamics.kept] = values
        return table

    return AverageRewardSolution(
        mdp.objective.signed(float(centre + np.median(best))),
        by_state(mdp.objective.signed(bias), np.nan),
        by_state(policy, 0),
        by_state(best[:, None] - gains, np.inf),
    )


def diameter(mdp: MDP) -> float:
    """D: over all pairs of states, the longest expected time that the quickest policy takes from one to the other.

    A horizon is ignored, and an episode that ends restarts. An MDP that is not communicating is refused.
    """
    task = continuing_form(mdp)
    if cause := missing_route(task):
        raise ValueError(f"{cause} Its diameter is infinite.")
    dynamics = _Dynamics(task)
    # Retrying each move until it succeeds gives a guess that is exact in a deterministic MDP.
    guesses = dijkstra(moves_between_states(dynamics.transitions).power(-1).T)
    longest = 0.0
    for target in np.argsort(-guesses.max(1)):
        # When the target absorbs and every other step costs 1, the bias is minus the time to the target.
        away = np.broadcast_to(dynamics.states[:, None] != target, dynamics.available.shape)
        rewards, drift = -1.0 * away, sparse.csr_array(dynamics.drift * away.reshape(-1, 1))
        _, bias = dynamics.optimise(rewards, drift, -guesses[target], target, enough=longest)
        if not np.ptp(bias) <= longest:
            if not np.abs(dynamics.gains(rewards, bias, drift).max(-1)).max() <= _TIME_TOLERANCE:
                raise ValueError(_TOO_SLOW.format("the diameter"))
            longest = float(np.ptp(bias))
    return longest
