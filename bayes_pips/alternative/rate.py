"""Γ_M, the fastest rate at which any agent can make the error probability fall.

Cutting planes: the likeliest alternatives to an allocation give cuts, and a linear program over the true
MDP's flows gives the next allocation and an upper bound.
"""

import math
import warnings
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayes_pips.alternative.allocation import Schedule, maximise
from bayes_pips.alternative.modes import Effort, Modes, compiled_search, slot_count
from bayes_pips.alternative.probability import prepare
from bayes_pips.alternative.ties import target_policy
from bayes_pips.checks import number
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import Model, read_model
from bayes_pips.inference.priors import Prior
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.solution import evaluate, solve, visit_probabilities
from bayes_pips.mdp.sparse import entries
from bayes_pips.mdp.statistics import Tally
from bayes_pips.precision import compiled, in_float64

# Alternatives are sought after enough imagined episodes to cost about this much, so the prior has no say.
_IMAGINED_COST = 1e7
_TIGHT, _LOOSE = 1e-3, 0.1
_HARMONIC_ROUNDS = 20


@dataclass(frozen=True, eq=False)
class LowerBound:
    """The optimal rate `gamma` (Γ_M), per episode, and the `bracket` around it.

    The upper end is certain. The lower end holds if the search found the hardest alternative, which is not a
    convex problem. `allocation` is the expected visits per episode that attain it, and `alternative` holds
    the `transitions` and `rewards` of the MDP that is hardest to rule out under that allocation.
    """

    gamma: float
    bracket: tuple[float, float]
    allocation: np.ndarray
    alternative: xr.Dataset | None
    policy: np.ndarray
    epsilon: float
    bounds_episodes: bool
    setting: str

    def episodes(self, delta: float) -> float:
        """log(1/(2.4δ))/Γ_M, which any δ-correct algorithm needs in expectation (Theorem 1).

        Unless `bounds_episodes` is true, the theorem does not apply and this is only a scale. It then warns.
        """
        delta = number("delta", delta, positive=True, maximum=1)
        if not self.bounds_episodes:
            reason = (
                "with epsilon > 0 another policy may be easier to certify"
                if self.epsilon
                else "the policy is tested at states that it never reaches, or the prior rules out some alternatives"
            )
            warnings.warn(f"This is not a lower bound on episodes: {reason}.", stacklevel=2)
        return max(-math.log(2.4 * delta), 0) / self.gamma

    def __repr__(self) -> str:
        low, high = self.bracket
        return f"LowerBound(gamma={self.gamma:.5g}, bracket=({low:.5g}, {high:.5g}), epsilon={self.epsilon:g})"


def lower_bound(
    mdp: MDP,
    *,
    prior: Prior | None = None,
    epsilon: float = 0.0,
    policy: ArrayLike | None = None,
    likelihood: str = "gaussian",
    tolerance: float | None = None,
) -> LowerBound:
    """Γ_M, against alternatives with the prior's shared stages, support, reward range and known rewards.

    With ε > 0 it is the rate for `policy`, by default the optimal one. `tolerance` is the bracket's
    relative width: by default 0.1%, relaxed to at most 10% where that converges slowly.
    """
    width = None if tolerance is None else number("tolerance", tolerance, positive=True)
    return optimal_rate(mdp, read_model(prior, mdp.problem, likelihood), number("epsilon", epsilon), policy, width)


def setting_of(mdp: MDP, prior: ConjugatePrior, epsilon: float, policy: np.ndarray) -> str:
    """A digest of all that Γ_M depends on, so that a curve is never drawn against another setting's rate."""
    reach = solve(mdp).reachable
    parts: Any = (mdp.rewards, mdp.initial, mdp.likelihood_std, epsilon, np.where(reach, policy, 0))
    parts += (
        *(transitions := entries(mdp.outcomes.by_next_state(), len(policy)))[0],
        transitions[1],
        *entries(prior.concentration)[0],
        prior.reward_low,
        prior.reward_high,
        prior.payoffs is None,
        prior.successes is None,
    )
    return sha256(b"".join((np.asarray(part, np.float32) + 0).tobytes() for part in parts)).hexdigest()[:16]


@in_float64
def optimal_rate(
    mdp: MDP, model: Model, epsilon: float, policy: ArrayLike | None, tolerance: float | None = None
) -> LowerBound:
    prior = model.cells
    model.require_covering(mdp)
    if not model.full_support:
        warnings.warn(
            "This is Γ_M against every MDP with the prior's support, stages and reward range. If the prior rules "
            "some of those out, its own optimal rate is higher.",
            stacklevel=4,
        )
    if model.learns_noise or model.family.learns_noise:
        warnings.warn(
            "This is Γ_M with σ known. Having to learn σ makes the optimal rate a little lower.", stacklevel=4
        )
    prior.require_matching_stages(mdp)
    knowledge = Knowledge.before_data(_without_far_depths(prior, mdp, epsilon), model.problem, mdp.likelihood_std)
    actions = target_policy(mdp, knowledge, policy, epsilon)
    adversary = _Adversary(mdp, knowledge, actions, epsilon)
    # A hard problem settles for a wider bracket, rather than taking minutes.
    rounds, patient_rounds = (150, 60) if epsilon == 0 else (60, 20)
    widths = np.clip(_TIGHT * 1.25 ** (np.arange(rounds) - patient_rounds), _TIGHT, _LOOSE)
    widths = widths if tolerance is None else np.full(4 * rounds, tolerance)
    # Harmonic steps need every alternative in each round, which only ε = 0 can list.
    schedule = Schedule(widths, adversary.cuts_per_round, _HARMONIC_ROUNDS * (epsilon == 0))
    lower, upper, allocation = maximise(mdp, adversary.respond, schedule)
    if upper > lower * (1 + schedule.widths[-1]):
        warnings.warn(f"Γ_M is only known to lie between {lower:.4g} and {upper:.4g}.", stacklevel=4)
    if math.isinf(lower) and not adversary.impossible:
        warnings.warn("No alternative was found, so Γ_M is given as infinite, but that is not proved.", stacklevel=4)
    reached = visit_probabilities(mdp, np.eye(mdp.actions)[actions]).any(-1)
    return LowerBound(
        gamma=(lower + upper) / 2,
        bracket=(lower, upper),
        allocation=allocation,
        alternative=None if adversary.hardest is None else knowledge.labelled(adversary.hardest, mdp.problem),
        policy=actions,
        epsilon=epsilon,
        bounds_episodes=epsilon == 0 and model.full_support and not (adversary.tested & ~reached).any(),
        setting=setting_of(mdp, prior, epsilon, actions),
    )


def _without_far_depths(prior: ConjugatePrior, mdp: MDP, epsilon: float) -> ConjugatePrior:
    """No alternative that matters lowers a reward by a hundred returns, and a wider range costs the search digits."""
    if prior.knows_rewards or prior.reward_precision is not None or prior.successes is not None:
        return prior
    solution = solve(mdp)
    gaps = (solution.values[..., None] - solution.q)[solution.reachable[..., None] & ~solution.optimal_actions]
    largest = np.abs(mdp.rewards).max(where=solution.optimal_actions, initial=0)
    reach = 100 * (mdp.horizon * largest + gaps.min(initial=np.inf) + epsilon + mdp.likelihood_std)
    lowest = np.where(mdp.available, mdp.rewards - reach, -np.inf)
    lowest = lowest.min(0, keepdims=True) if len(prior.reward_low) == 1 else lowest
    return replace(prior, reward_low=np.maximum(prior.reward_low, lowest))


class _Adversary:
    """Finds the alternatives that an allocation rules out most slowly."""

    def __init__(self, mdp: MDP, knowledge: Knowledge, policy: np.ndarray, epsilon: float) -> None:
        solution = solve(mdp)
        self._mdp, self._prior, self._generator = mdp, knowledge, seeded(0)
        self._prepare = lambda data: prepare(data, 1.0, policy, epsilon, epsilon == 0, solution.reachable)
        belief, event, self.impossible, _ = self._prepare(knowledge)
        self.tested = jax.device_get(event).deviations.any(-1)
        if epsilon > 0 and (loss := solution.value - evaluate(mdp, policy)) > epsilon - solution.tolerance:
            raise ValueError(f"The policy loses {loss:g}, which is not below epsilon, so its error never falls.")
        mistaken = self.tested & ~np.take_along_axis(solution.optimal_actions, policy[..., None], -1)[..., 0]
        if epsilon == 0 and mistaken.any():
            raise ValueError(
                f"The policy is not optimal at {mdp.labels.cell(*np.argwhere(mistaken)[0])}, so its error never falls."
            )
        self._modes = Modes.empty(slot_count(event, belief.size), belief.size, np)
        # A shared row is read from the stages at which its action is available.
        self._rows = rows = knowledge.layout.place(mdp.outcomes.by_next_state())
        means: Any = mdp.rewards
        rows = rows.max(0, keepdims=True) if len(knowledge.concentration) == 1 else rows
        self._truth = Parameters(np.broadcast_to(rows, knowledge.concentration.shape), means)  # type: ignore[arg-type]
        self.hardest: Parameters | None = None
        self.cuts_per_round = len(self._modes.cost) if event.exact else 8
        self._episodes = _IMAGINED_COST * 100

    def respond(self, allocation: np.ndarray, thorough: bool) -> np.ndarray:
        """Each alternative's KL divergence from the true MDP, cell by cell. Notes the `hardest` alternative."""
        if self.impossible:
            return np.empty((0, allocation.size))
        visits, means = self._episodes * allocation, self._mdp.rewards
        tally: Any = (self._prior.layout.spread(visits) * self._rows, visits, visits * means, visits * means**2)
        belief, event, *_ = self._prepare(replace(self._prior, tally=Tally(*tally)))
        effort = Effort.thorough(event) if thorough else Effort(sweep=False, patience=0 if event.exact else 24)
        effort = effort._replace(iterations=40, tolerance=1e-5)
        found = compiled_search(random_key(self._generator), belief, event, self._modes, effort).modes
        self._modes = modes = jax.device_get(found)
        # A cut is valid only if its MDP is in Alt, here to within 0.01% of its cost.
        valid = np.flatnonzero(np.isfinite(modes.cost) & (-modes.strength * modes.margin < 1e-4 * modes.cost + 1))
        cuts = np.asarray(_divergences(self._prior, self._truth, belief, found.mean))[valid]
        if len(cuts):
            heights = cuts @ allocation.ravel()
            self.hardest = jax.device_get(belief).parameters(modes.mean[valid[heights.argmin()]])
            cost = max(heights.min() * self._episodes, 1e-3)
            self._episodes *= _IMAGINED_COST / cost
            if not 1e-2 < cost / _IMAGINED_COST < 1e3 and self._episodes < 1e25:
                return self.respond(allocation, thorough)
        return cuts


@compiled()
def _divergences(knowledge: Knowledge, truth: Parameters, belief: Belief, points: jax.Array) -> jax.Array:
    return jax.vmap(lambda point: knowledge.divergence(truth, belief.parameters(point)).ravel())(points)
