"""The alternatives that an allocation of visits rules out most slowly, from which Γ_M gets its cuts.

They are the likeliest alternatives after so many imagined episodes that the prior's weights have no say.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayes_pips.alternative.allocation import Care, Cuts, Response
from bayes_pips.alternative.descent import Effort, Modes
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.likeliest import Alternatives, likeliest_alternatives
from bayes_pips.alternative.margins import Margins
from bayes_pips.alternative.modes import compiled_search, slot_count
from bayes_pips.alternative.probability import prepare
from bayes_pips.alternative.ties import Truth
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.inference.density import Density
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.laplace import Landscape, Normal, find_modes, polished
from bayes_pips.inference.model import Model
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.inference.targets import FullTarget
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import Parameters, pool_stages
from bayes_pips.mdp.solution import expected_return, staged_solution
from bayes_pips.mdp.statistics import Tally
from bayes_pips.precision import compiled

# The imagined episodes make the hardest alternative cost about this many nats.
_IMAGINED_COST = 1e7
# A class whose closest member is this share of the hardest alternative's divergence away does not hold the truth.
_MISFIT = 1e-3
_REMEMBERED_ENTRIES = 2**23
# Two cuts are of one mode if the cosine between the roots of their costs in each cell is above this.
_ALIKE = 0.98


class OutsideClassError(Exception):
    """No MDP that the prior can give is the true one. `divergences` are from that to the `closest`, for each visit."""

    def __init__(self, closest: Parameters, divergences: np.ndarray) -> None:
        self.closest, self.divergences = closest, divergences


class Adversary:
    """`tested` marks the decisions of the event, and `impossible` says that it is provably empty."""

    # Whether each response lists every alternative, at a cost near that under a normal posterior with independent
    # cells; and whether they are whole policies among independent cells, which are far too many to list.
    harmonic = countless = False

    def __init__(self, mdp: MDP, prior: Knowledge, truth: Truth, epsilon: float) -> None:
        solution, policy = staged_solution(mdp), truth.policy
        self._mdp, self.prior, self.policy, self._generator = mdp, prior, policy, seeded(0)
        self._prepare = lambda data: prepare(data, 1.0, policy, epsilon, epsilon == 0, solution.reachable, truth.tied)
        self._belief, self._event, self.impossible, _ = self._prepare(prior)
        self.tested = jax.device_get(self._event).deviations.any(-1)
        if epsilon > 0 and (loss := solution.value - expected_return(mdp, policy)) > epsilon - solution.tolerance:
            raise ValueError(f"The policy loses {loss:g}, which is not below epsilon, so its error never falls.")
        mistaken = self.tested & ~np.take_along_axis(solution.optimal_actions, policy[..., None], -1)[..., 0]
        if epsilon == 0 and mistaken.any():
            raise ValueError(
                f"The policy is not optimal at {mdp.problem.cell(*np.argwhere(mistaken)[0])}, so its error never falls."
            )
        # A shared row is read from the stages at which its action is available.
        rows = prior.layout.place(mdp.outcomes.by_next_state())
        means: Any = mdp.staged_rewards
        rows = rows.max(0, keepdims=True) if len(prior.concentration) == 1 else rows
        self._truth = Parameters(np.broadcast_to(rows, prior.concentration.shape), means)  # type: ignore[arg-type]
        self._hardest: list[tuple[np.ndarray, Parameters]] = []
        self._episodes = _IMAGINED_COST * 100

    def respond(self, allocation: np.ndarray, accuracy: float, care: Care) -> Response:
        """The alternatives that are hardest to rule out, each found to this relative accuracy."""
        if self.impossible:
            return Response(np.empty((0, *allocation.shape)), np.inf)
        visits, means = self._episodes * allocation, self._mdp.staged_rewards
        rows: Any = np.asarray(self._truth.transitions)
        counts = self.prior.layout.spread(pool_stages(visits, len(rows))) * rows  # type: ignore[arg-type]
        tally: Any = (counts, visits, visits * means, visits * means**2)
        imagined = replace(self.prior, tally=Tally(*tally))
        cuts, least, alternatives = self._search(imagined, self._pooled(allocation), accuracy, care)
        if len(cuts):
            heights = np.tensordot(cuts, self._pooled(allocation), 3)
            if care:
                self._hardest.append((allocation, alternatives(heights.argmin())))
            cost = max(heights.min() * self._episodes, 1e-3)
            self._episodes *= _IMAGINED_COST / cost
            if not 1e-2 < cost / _IMAGINED_COST < 1e3 and self._episodes < 1e25:
                return self.respond(allocation, accuracy, care)
        return Response(cuts, least)

    def hardest(self, allocation: np.ndarray) -> Parameters | None:
        """What the last thorough search at this allocation found."""
        return next((found for at, found in reversed(self._hardest) if at is allocation), None)

    def _pooled(self, allocation: Any) -> Any:
        return pool_stages(allocation, _distinct_stages(self.prior))

    def _search(self, imagined: Knowledge, allocation: Any, accuracy: float, care: Care) -> tuple[Cuts, float, Any]:
        """The fields of a `Response`, and a function from the index of a cut to its MDP."""
        raise NotImplementedError


def _distinct_stages(knowledge: Knowledge) -> int:
    """1 if a visit tells the same at every stage."""
    known_rewards = knowledge.structure.payoffs is not None
    return max(len(knowledge.concentration), 1 if known_rewards else len(knowledge.reward_low))


def _cut(knowledge: Knowledge, truth: Parameters, other: Parameters, least: float = 0.0) -> jax.Array:
    divergences = jnp.where(knowledge.structure.available, knowledge.divergence(truth, other, least), 0)
    return divergences.max(0, keepdims=True) if _distinct_stages(knowledge) == 1 else divergences


class _AmongCells(Adversary):
    """For a prior that allows every MDP with its support, shared stages and reward range.

    It remembers more modes than one search has room for. Each search starts from those that look lowest or are stale.
    """

    def __init__(self, mdp: MDP, model: Model, truth: Truth, epsilon: float) -> None:
        cells = _without_far_depths(model.cells, mdp, epsilon)
        super().__init__(mdp, Knowledge.before_data(cells, model.problem, mdp.likelihood_std), truth, epsilon)
        # Every path through tied actions is an alternative of its own.
        size, self.countless = self._belief.size, epsilon > 0 or truth.ties > 0
        self.harmonic = not self.countless
        self._slots, self._swept = slot_count(self._event, size), 0
        self._room = int(np.clip(_REMEMBERED_ENTRIES // size, self._slots, 2048))
        self._known = _Remembered(
            Modes.empty(0, size, np), np.zeros((0, self._pooled(mdp.staged_available).size)), np.zeros(0)
        )

    def _effort(self, event: Event, accuracy: float, care: Care) -> tuple[int, Effort]:
        """How many of the known modes to follow, and how hard to look for others."""
        if not self.countless:
            effort = Effort.thorough(event) if care else Effort(sweep=False, patience=0)
            return self._slots, effort._replace(iterations=40, tolerance=accuracy, overshoot=True)
        slots = min(self._slots, 128)
        effort = Effort.among_many(slots if care else slots // 4, accuracy)._replace(overshoot=True)
        if not care:
            return slots // 6, effort
        # The allocation has evened out the known modes, and a crowd of those would keep new kinds from breeding.
        effort = effort._replace(sweep=True, first_cell=self._swept)
        if care == Care.EXHAUSTIVE:
            return 2, effort._replace(longest_sweep=2**30)
        # Each search takes up the cells where the last one left off.
        self._swept += 2 * slots
        return 2, effort._replace(longest_sweep=2 * slots, patiences=3)

    def _search(self, imagined: Knowledge, allocation: Any, accuracy: float, care: Care) -> tuple[Cuts, float, Any]:
        belief, event, *_ = self._prepare(imagined)
        visits, known = allocation.ravel(), self._known
        revisited, effort = self._effort(event, accuracy, care)
        order = np.argsort(known.cuts @ visits / (1 + (0 if care else 4 * accuracy) * known.ages))
        starts, known = known.select(order[:revisited]).modes, known.select(order[revisited : self._room])
        spare = Modes.empty(self._slots - len(starts.cost), belief.size, np)
        starts = jax.tree.map(lambda *parts: np.concatenate(parts), starts, spare)
        modes = jax.device_get(compiled_search(random_key(self._generator), belief, event, starts, effort).modes)
        filled = np.isfinite(modes.cost)
        cuts = np.asarray(_divergences(self.prior, self._truth, belief, modes.mean))[filled]
        found = _Remembered(
            jax.tree.map(lambda column: column[filled], modes),
            cuts.reshape(len(cuts), len(visits)),
            np.zeros(len(cuts)),
        )
        self._known = found.before(known, visits)
        # Each mode is charged for the rest of the way to Alt's edge, or let off for going past it.
        beyond = found.modes.strength * found.modes.margin / self._episodes
        least = float((found.cuts @ visits - beyond.clip(max=2 * accuracy * found.cuts @ visits)).min(initial=np.inf))
        inside = np.flatnonzero(found.modes.margin >= 0)
        return cuts[inside], least, lambda index: jax.device_get(belief).parameters(found.modes.mean[inside[index]])


class _Remembered(NamedTuple):
    """Modes with their cuts, and the searches since each was last followed."""

    modes: Modes
    cuts: np.ndarray
    ages: np.ndarray

    def select(self, indices: np.ndarray) -> "_Remembered":
        return jax.tree.map(lambda column: column[indices], self)

    def before(self, older: "_Remembered", visits: np.ndarray) -> "_Remembered":
        """These, and the `older` ones whose cost is not on the same cells as one of these."""
        own, other = (
            np.sqrt(cuts * visits / np.maximum(cuts @ visits, 1e-300)[:, None]) for cuts in (self.cuts, older.cuts)
        )
        older = older._replace(ages=older.ages + 1).select((other @ own.T).max(-1, initial=0) < _ALIKE)
        return jax.tree.map(lambda *parts: np.concatenate(parts), self, older)


@compiled()
def _divergences(knowledge: Knowledge, truth: Parameters, belief: Belief, points: jax.Array) -> jax.Array:
    return jax.lax.map(lambda point: _cut(knowledge, truth, belief.parameters(point)), points)


def _without_far_depths(prior: ConjugatePrior, mdp: MDP, epsilon: float) -> ConjugatePrior:
    """No alternative that matters lowers a reward by a hundred returns, and a wider range costs the search digits."""
    if prior.knows_rewards or prior.reward_precision is not None or prior.successes is not None:
        return prior
    solution = staged_solution(mdp)
    gaps = (solution.values[..., None] - solution.q)[solution.reachable[..., None] & ~solution.optimal_actions]
    largest = np.abs(mdp.staged_rewards).max(where=solution.optimal_actions, initial=0)
    terminal = 0 if mdp.objective.terminal_values is None else np.ptp(mdp.objective.terminal_values)
    reach = 100 * (
        mdp.objective.steps(mdp.stages) * largest + terminal + gaps.min(initial=np.inf) + epsilon + mdp.likelihood_std
    )
    lowest = np.where(mdp.staged_available, mdp.staged_rewards - reach, -np.inf)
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

    def __init__(self, mdp: MDP, model: Model, truth: Truth, epsilon: float) -> None:
        super().__init__(mdp, model.knowledge(mdp.likelihood_std), truth, epsilon)
        self._program, self.impossible = model.program, not self.tested.any()
        self._closest: Normal | None = None
        self._found: Alternatives | None = None

    def _search(self, imagined: Knowledge, allocation: Any, accuracy: float, care: Care) -> tuple[Cuts, float, Any]:
        density, first = Density(_KnownNoise(imagined, self._program), 1.0), self._closest is None
        if self._closest is None or care:
            landscape = find_modes(density, self._generator, self._closest and self._closest.centre)
        else:
            landscape = Landscape([polished(density, self._closest.centre, self._closest)], np.zeros(0), "")
        self._closest, margins = max(landscape.modes, key=lambda mode: mode.log_density), Margins(density, self._event)
        self._found = found = likeliest_alternatives(
            margins, landscape, self._generator, self._found, thorough=bool(care)
        )
        points = np.r_[self._closest.centre[None], found.peaks.points[found.distinct]]
        cuts, mdps = density.map(_divergences_in_model, (self._truth,), points)
        costs = self._episodes * np.tensordot(cuts, allocation, 3)
        if first and costs[0] > _MISFIT * min(costs[1:].min(initial=np.inf), 1e3 * _IMAGINED_COST):
            raise OutsideClassError(
                jax.tree.map(lambda part: part[0], mdps), np.broadcast_to(cuts[0], self._mdp.staged_available.shape)
            )
        valid = 1 + np.flatnonzero(np.isfinite(costs[1:]))
        least = float(costs[valid].min(initial=np.inf)) / self._episodes
        return cuts[valid], least, lambda index: jax.tree.map(lambda part: part[valid[index]], mdps)


@compiled()
def _divergences_in_model(target: FullTarget, truth: Parameters, positions: jax.Array) -> tuple[jax.Array, Parameters]:
    mdps = jax.vmap(target.parameters)(positions)
    return jax.vmap(lambda mdp: _cut(target.knowledge, truth, mdp, 1e-300))(mdps), mdps


def adversary_for(mdp: MDP, model: Model, truth: Truth, epsilon: float) -> Adversary:
    return (_AmongCells if model.full_support else _WithinModel)(mdp, model, truth, epsilon)
