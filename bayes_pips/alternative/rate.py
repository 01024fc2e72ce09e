"""Γ_M, the fastest rate at which any agent can make the error probability fall.

The likeliest alternatives to an allocation give cuts, and planning against those gives the next allocation and an
upper bound.
"""

import math
import time
import warnings
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayes_pips.alternative.adversaries import Adversary, OutsideClassError, adversary_for
from bayes_pips.alternative.allocation import Bracket, even_visits, passes
from bayes_pips.alternative.bundle import by_planning
from bayes_pips.alternative.cutting_planes import by_cutting_planes
from bayes_pips.alternative.ties import truth_of
from bayes_pips.checks import number
from bayes_pips.inference.model import Model, read_model
from bayes_pips.inference.priors import Prior
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.solution import staged_solution, visit_probabilities
from bayes_pips.mdp.sparse import entries
from bayes_pips.precision import in_float64
from bayes_pips.progress import counting_steps, report_status

# A hard problem settles for a wider bracket, rather than taking minutes: these widths, after so many rounds on a small
# MDP. A round on a larger one counts as several.
_WIDTHS, _ROUNDS = (1e-3, 0.015, 0.02, 0.04, 0.05, 0.1), (30, 50, 130, 200, 400, 500)
_SMALL_MDP, _MAX_ROUNDS = 30_000, 2500
# The hardest alternative's transitions are listed, if they are sparse and would take more entries than this.
_DENSE_ENTRIES = 2**25
# Up to so many cells a linear program is the quicker way: fewer if the alternatives are many and hard to find.
_PROGRAM_CELLS, _FEW_CELLS = 1000, 40


@dataclass(frozen=True, eq=False)
class LowerBound:
    """The optimal rate `gamma` (Γ_M), per episode, and the `bracket` around it.

    The upper end is certain. The lower end holds if the search found the hardest alternative, which is not a
    convex problem. `allocation` is the expected visits per episode that attain it, and `alternative` holds
    the `transitions` and `rewards` of the MDP that is hardest to rule out under that allocation.

    With ε = 0, `ties` counts the decisions with several optimal actions. The alternatives are then the MDPs whose best
    action, somewhere, is none of those.

    If the prior cannot give the true MDP, `gamma` is NaN. `closest` is then the MDP of its class with the least KL
    divergence from the truth under uniformly random actions, with each cell's `divergence`.
    """

    gamma: float
    bracket: tuple[float, float]
    allocation: np.ndarray
    alternative: xr.Dataset | None
    policy: np.ndarray
    epsilon: float
    bounds_episodes: bool
    setting: str
    closest: xr.Dataset | None = None
    ties: int = 0

    def episodes(self, delta: float) -> float:
        """log(1/(2.4δ))/Γ_M, which any δ-correct algorithm needs in expectation (Theorem 1).

        Unless `bounds_episodes` is true, the theorem does not apply and this is only a scale. It then warns.
        """
        delta = number("delta", delta, positive=True, maximum=1)
        if not self.bounds_episodes:
            reason = (
                "with epsilon > 0 another policy may be easier to certify"
                if self.epsilon
                else "no number of episodes can certify one of several tied actions"
                if self.ties
                else "the policy is tested at states that it never reaches"
            )
            warnings.warn(f"This is not a lower bound on episodes: {reason}.", stacklevel=2)
        return max(-math.log(2.4 * delta), 0) / self.gamma

    def __repr__(self) -> str:
        low, high = self.bracket
        ties = f", ties={self.ties}" if self.ties else ""
        return f"LowerBound(gamma={self.gamma:.5g}, bracket=({low:.5g}, {high:.5g}), epsilon={self.epsilon:g}{ties})"


def lower_bound(
    mdp: MDP,
    *,
    prior: Prior | None = None,
    epsilon: float = 0.0,
    policy: ArrayLike | None = None,
    likelihood: str = "gaussian",
    tolerance: float | None = None,
    seconds: float | None = None,
    progress: bool = True,
) -> LowerBound:
    """Γ_M, against the alternatives that the prior allows. The fewer those are, the higher it is.

    With ε > 0 it is the rate for `policy`, by default the optimal one. `tolerance` is the bracket's
    relative width: by default 0.1%, relaxed to at most 10% where that converges slowly. After about `seconds`, or on
    Ctrl-C, it warns and gives the bracket so far.
    """
    width = None if tolerance is None else number("tolerance", tolerance, positive=True)
    deadline = math.inf if seconds is None else time.monotonic() + number("seconds", seconds, positive=True)
    model, epsilon = read_model(prior, mdp.problem, likelihood), number("epsilon", epsilon)
    with counting_steps("Bounding the rate", progress):
        return optimal_rate(mdp, model, epsilon, policy, width, deadline)


def setting_of(mdp: MDP, model: Model, epsilon: float, policy: np.ndarray) -> str:
    """A digest of all that Γ_M depends on, so that a curve is never drawn against another setting's rate.

    A prior's own class comes after a colon, unless its code was left behind in saving.
    """
    prior = model.cells
    reach = staged_solution(mdp).reachable
    parts: Any = (mdp.staged_rewards, mdp.initial, mdp.likelihood_std, epsilon, np.where(reach, policy, 0))
    parts += (
        *(transitions := entries(mdp.outcomes.by_next_state(), mdp.stages))[0],
        transitions[1],
        *entries(prior.concentration)[0],
        prior.reward_low,
        prior.reward_high,
        prior.payoffs is None,
        prior.successes is None,
    )
    if not (objective := mdp.objective).is_plain_sum:
        terminal = 0 if objective.terminal_values is None else objective.terminal_values
        parts += (1 - objective.discount, objective.infinite, terminal)
    digest = sha256(b"".join((np.asarray(part, np.float32) + 0).tobytes() for part in parts)).hexdigest()[:16]
    return digest if model.full_support else f"{digest}:{'' if model.program is None else hash(model.program)}"


@in_float64
def optimal_rate(
    mdp: MDP,
    model: Model,
    epsilon: float,
    policy: ArrayLike | None,
    tolerance: float | None = None,
    deadline: float = math.inf,
) -> LowerBound:
    model.require_covering(mdp)
    if model.learns_noise or model.family.learns_noise:
        warnings.warn(
            "This is Γ_M with σ known. Having to learn σ makes the optimal rate a little lower.", stacklevel=4
        )
    model.cells.require_matching_stages(mdp)
    truth, shown = truth_of(mdp, model, policy, epsilon), mdp.objective.shown
    actions = truth.policy
    adversary, setting = adversary_for(mdp, model, truth, epsilon), setting_of(mdp, model, epsilon, actions)
    try:
        lower, upper, allocation = _narrowed(mdp, adversary, epsilon == 0 and not truth.ties, tolerance, deadline)
    except OutsideClassError as outside:
        closest, nothing = _closest_member(mdp, adversary, outside), np.full(mdp.available.shape, np.nan)
        return LowerBound(
            math.nan, (math.nan, math.nan), nothing, None, shown(actions), epsilon, False, setting, closest
        )
    hardest = adversary.hardest(allocation)
    if math.isinf(lower) and not adversary.impossible:
        warnings.warn("No alternative was found, so Γ_M is given as infinite, but that is not proved.", stacklevel=4)
    reached = visit_probabilities(mdp, np.eye(mdp.actions)[actions]).any(-1)
    return LowerBound(
        gamma=(lower + upper) / 2,
        bracket=(lower, upper),
        allocation=shown(allocation),
        alternative=None if hardest is None else _labelled(adversary, hardest, mdp),
        policy=shown(actions),
        epsilon=epsilon,
        ties=truth.ties,
        bounds_episodes=epsilon == 0 and not truth.ties and not (adversary.tested & ~reached).any(),
        setting=setting,
    )


def _narrowed(mdp: MDP, adversary: Adversary, exact: bool, tolerance: float | None, deadline: float) -> Bracket:
    """The first bracket that is narrow enough, or with a warning the last one."""
    weight = max(passes(mdp) * adversary.prior.concentration[0].size / _SMALL_MDP, 1) / (1 + 3 * exact)

    def goal(rounds: int) -> float:
        return tolerance or float(np.exp(np.interp(weight * rounds, _ROUNDS, np.log(_WIDTHS))))

    if np.count_nonzero(even_visits(mdp)) <= (_FEW_CELLS if adversary.countless else _PROGRAM_CELLS):
        brackets = by_cutting_planes(mdp, adversary.respond, goal, adversary.harmonic)
    else:
        brackets = by_planning(mdp, adversary.policy, adversary.respond, goal)
    bracket, cause = None, ""
    try:
        for rounds, bracket in enumerate(brackets):
            report_status(f"between {bracket.lower:.4g} and {bracket.upper:.4g}")
            if bracket.is_within(goal(rounds)):
                return bracket
            late = time.monotonic() > deadline
            if (late or rounds > max(_MAX_ROUNDS / max(weight, 4), 40)) and math.isfinite(bracket.upper):
                cause = "Out of time. " * late
                break
    except KeyboardInterrupt:
        if bracket is None or math.isinf(bracket.upper):
            raise
        cause = "Interrupted. "
    assert bracket is not None
    warnings.warn(f"{cause}Γ_M is only known to lie between {bracket.lower:.4g} and {bracket.upper:.4g}.", stacklevel=5)
    return bracket


def _labelled(adversary: Adversary, parameters: Parameters, mdp: MDP) -> xr.Dataset:
    dense = len(parameters.transitions) * mdp.states**2 * mdp.actions
    listed = adversary.prior.layout.successors is not None and dense > _DENSE_ENTRIES
    return adversary.prior.labelled(parameters, mdp.problem, sparse=listed)


def _closest_member(mdp: MDP, adversary: Adversary, outside: OutsideClassError) -> xr.Dataset:
    closest, weighted = adversary.prior.labelled(outside.closest, mdp.problem), outside.divergences * even_visits(mdp)
    warnings.warn(
        "This MDP is outside the prior's class, so it has no optimal rate there, and the posterior may settle on a "
        f"wrong policy. The closest member is {weighted.sum():.3g} nats an episode away, and fits worst at "
        f"{mdp.labels.first(weighted == weighted.max())}. lower_bound gives it as closest.",
        stacklevel=5,
    )
    return closest.assign(divergence=(closest["rewards"].dims, outside.divergences))
