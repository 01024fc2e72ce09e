"""The alternatives that an allocation of visits rules out most slowly, from which Γ_M gets its cuts.

They are the likeliest alternatives after so many imagined episodes that the prior's weights have no say.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from bayes_pips.alternative.likeliest import Alternatives, likeliest_alternatives
from bayes_pips.alternative.margins import Margins
from bayes_pips.alternative.modes import Effort, Modes, compiled_search, slot_count
from bayes_pips.alternative.probability import prepare
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.inference.density import Density
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.laplace import Landscape, Normal, find_modes, polished
from bayes_pips.inference.model import Model
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.inference.targets import FullTarget
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.solution import evaluate, solve
from bayes_pips.mdp.statistics import Tally
from bayes_pips.precision import compiled

# The imagined episodes make the hardest alternative cost about this many nats.
_IMAGINED_COST = 1e7
# A class whose closest member is this share of the hardest alternative's divergence away does not hold the truth.
_MISFIT = 1e-3


class OutsideClassError(Exception):
    """No MDP that the prior can give is the true one. `divergences` are from that to the `closest`, for each visit."""

    def __init__(self, closest: Parameters, divergences: np.ndarray) -> None:
        self.closest, self.divergences = closest, divergences


class Adversary:
    """`tested` marks the decisions of the event, and `impossible` says that it is provably empty."""

    # Whether each alternative's cost is near that under a normal posterior with independent cells.
    harmonic = False
    cuts_per_round = 32

    def __init__(self, mdp: MDP, prior: Knowledge, policy: np.ndarray, epsilon: float) -> None:
        solution = solve(mdp)
        self._mdp, self.prior, self._generator = mdp, prior, seeded(0)
        self._prepare = lambda data: prepare(data, 1.0, policy, epsilon, epsilon == 0, solution.reachable)
        self._belief, self._event, self.impossible, _ = self._prepare(prior)
        self.tested = jax.device_get(self._event).deviations.any(-1)
        if epsilon > 0 and (loss := solution.value - evaluate(mdp, policy)) > epsilon - solution.tolerance:
            raise ValueError(f"The policy loses {loss:g}, which is not below epsilon, so its error never falls.")
        mistaken = self.tested & ~np.take_along_axis(solution.optimal_actions, policy[..., None], -1)[..., 0]
        if epsilon == 0 and mistaken.any():
            raise ValueError(
                f"The policy is not optimal at {mdp.labels.cell(*np.argwhere(mistaken)[0])}, so its error never falls."
            )
        # A shared row is read from the stages at which its action is available.
        self._rows = rows = prior.layout.place(mdp.outcomes.by_next_state())
        means: Any = mdp.rewards
        rows = rows.max(0, keepdims=True) if len(prior.concentration) == 1 else rows
        self._truth = Parameters(np.broadcast_to(rows, prior.concentration.shape), means)  # type: ignore[arg-type]
        self.hardest: Parameters | None = None
        self._episodes = _IMAGINED_COST * 100

    def respond(self, allocation: np.ndarray, thorough: bool) -> np.ndarray:
        """Each alternative's KL divergence from the true MDP, cell by cell. Notes the `hardest` alternative."""
        if self.impossible:
            return np.empty((0, allocation.size))
        visits, means = self._episodes * allocation, self._mdp.rewards
        tally: Any = (self.prior.layout.spread(visits) * self._rows, visits, visits * means, visits * means**2)
        cuts, alternatives = self._search(replace(self.prior, tally=Tally(*tally)), thorough)
        if len(cuts):
            heights = cuts @ allocation.ravel()
            self.hardest = alternatives(heights.argmin())
            cost = max(heights.min() * self._episodes, 1e-3)
            self._episodes *= _IMAGINED_COST / cost
            if not 1e-2 < cost / _IMAGINED_COST < 1e3 and self._episodes < 1e25:
                return self.respond(allocation, thorough)
        return cuts

    def _search(self, imagined: Knowledge, thorough: bool) -> tuple[np.ndarray, Any]:
        """The cuts, and a function from the index of one to its MDP."""
        raise NotImplementedError


class _AmongCells(Adversary):
    """For a prior that allows every MDP with its support, shared stages and reward range."""

    def __init__(self, mdp: MDP, model: Model, policy: np.ndarray, epsilon: float) -> None:
        cells = _without_far_depths(model.cells, mdp, epsilon)
        super().__init__(mdp, Knowledge.before_data(cells, model.problem, mdp.likelihood_std), policy, epsilon)
        self._modes = Modes.empty(slot_count(self._event, self._belief.size), self._belief.size, np)
        # Harmonic steps need every alternative in each round, which only ε = 0 can list.
        self.harmonic, self.cuts_per_round = epsilon == 0, len(self._modes.cost) if epsilon == 0 else 8

    def _search(self, imagined: Knowledge, thorough: bool) -> tuple[np.ndarray, Any]:
        belief, event, *_ = self._prepare(imagined)
        effort = Effort.thorough(event) if thorough else Effort(sweep=False, patience=0 if event.exact else 24)
        effort = effort._replace(iterations=40, tolerance=1e-5)
        found = compiled_search(random_key(self._generator), belief, event, self._modes, effort).modes
        self._modes = modes = jax.device_get(found)
        # A cut is valid only if its MDP is in Alt, here to within 0.01% of its cost.
        valid = np.flatnonzero(np.isfinite(modes.cost) & (-modes.strength * modes.margin < 1e-4 * modes.cost + 1))
        cuts = np.asarray(_divergences(self.prior, self._truth, belief, found.mean))[valid]
        return cuts, lambda index: jax.device_get(belief).parameters(modes.mean[valid[index]])


@compiled()
def _divergences(knowledge: Knowledge, truth: Parameters, belief: Belief, points: jax.Array) -> jax.Array:
    return jax.vmap(lambda point: knowledge.divergence(truth, belief.parameters(point)).ravel())(points)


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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _KnownNoise(FullTarget):
    """Γ_M takes σ as known, so the likelihood ignores a site `reward_std`."""

    def observed_sites(self, sites: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in sites.items() if name != "reward_std"}


class _WithinModel(Adversary):
    """For any other prior. The alternatives are the MDPs that its own coordinates give."""

    def __init__(self, mdp: MDP, model: Model, policy: np.ndarray, epsilon: float) -> None:
        super().__init__(mdp, model.knowledge(mdp.likelihood_std), policy, epsilon)
        self._program, self.impossible = model.program, not self.tested.any()
        self._closest: Normal | None = None
        self._found: Alternatives | None = None

    def _search(self, imagined: Knowledge, thorough: bool) -> tuple[np.ndarray, Any]:
        density, first = Density(_KnownNoise(imagined, self._program), 1.0), self._closest is None
        if self._closest is None or thorough:
            landscape = find_modes(density, self._generator, self._closest and self._closest.centre)
        else:
            landscape = Landscape([polished(density, self._closest.centre, self._closest)], np.zeros(0), "")
        self._closest, margins = max(landscape.modes, key=lambda mode: mode.log_density), Margins(density, self._event)
        self._found = found = likeliest_alternatives(
            margins, landscape, self._generator, self._found, thorough=thorough
        )
        points = np.r_[self._closest.centre[None], found.peaks.points[found.distinct]]
        cuts, mdps = density.map(_divergences_in_model, (self._truth,), points)
        costs = cuts @ np.ravel(imagined.tally.visits)
        if first and costs[0] > _MISFIT * min(costs[1:].min(initial=np.inf), 1e3 * _IMAGINED_COST):
            raise OutsideClassError(
                jax.tree.map(lambda part: part[0], mdps), cuts[0].reshape(self._mdp.available.shape)
            )
        valid = 1 + np.flatnonzero(np.isfinite(costs[1:]))
        return cuts[valid], lambda index: jax.tree.map(lambda part: part[valid[index]], mdps)


@compiled()
def _divergences_in_model(target: FullTarget, truth: Parameters, positions: jax.Array) -> tuple[jax.Array, Parameters]:
    mdps = jax.vmap(target.parameters)(positions)
    return jax.vmap(lambda mdp: target.knowledge.divergence(truth, mdp, 1e-300).ravel())(mdps), mdps


def adversary_for(mdp: MDP, model: Model, policy: np.ndarray, epsilon: float) -> Adversary:
    return (_AmongCells if model.full_support else _WithinModel)(mdp, model, policy, epsilon)
