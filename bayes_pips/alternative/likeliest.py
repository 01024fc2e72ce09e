"""The likeliest points of Alt in a model's own coordinates, sought from the posterior outwards.

It needs only gradients, so it serves any prior: the estimator, Γ_M and the stopping rule's guard all use it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import logsumexp

from bayes_pips.alternative.margins import Margins
from bayes_pips.inference.density import Points
from bayes_pips.inference.laplace import NEGLIGIBLE, Landscape, Normal, starts_a_round, wide_starts
from bayes_pips.inference.optimisation import Peaks, climb, dots

_STEPS, _MAX_ROUNDS = 60, 5
# At most so many deviations get a climb from each of the posterior's heaviest modes. A quick search has fewer.
_DEVIATIONS, _QUICK_DEVIATIONS, _MODES = 256, 16, 4
# A round of random starts that adds less than this to the log of the mass shows that the search has settled.
_SETTLED = 0.15


class Alternatives(NamedTuple):
    """The likeliest points at which some deviations pay, cheapest first. One point may serve several deviations.

    A cost is how far the log density there is below its greatest value. `distinct` marks the first at each point.
    """

    peaks: Peaks
    deviations: Int[np.ndarray, "point"]
    costs: Float[np.ndarray, "point"]
    distinct: np.ndarray
    settled: bool = True

    @property
    def least(self) -> float:
        return float(self.costs.min(initial=np.inf))

    @property
    def log_mass(self) -> float:
        return float(logsumexp(-self.costs[self.distinct]))


class _Search:
    def __init__(self, margins: Margins, mode: Normal, top: float) -> None:
        self._margins, self._mode, self._top = margins, mode, top
        nowhere, nothing = np.zeros((0, len(mode.centre))), np.zeros(0)
        peaks = Peaks(nowhere, nothing, nothing, nowhere, nothing, nothing > 0)
        self.found = Alternatives(peaks, nothing.astype(int), nothing, nothing > 0)

    def climb_from(self, starts: Points, deviations: np.ndarray) -> None:
        margins, known = self._margins, self.found
        if not len(starts):
            return
        peaks = climb(
            margins.density,
            starts,
            self._mode.root,
            _STEPS,
            lambda points, rows: margins(points, deviations[rows]),
            self._top,
            lambda least: 4 * max(min(least, known.least), 0) + 4 * NEGLIGIBLE,
        )
        peaks = peaks._replace(
            multipliers=np.where(peaks.margins > 0, np.nan_to_num(peaks.multipliers, posinf=0), peaks.multipliers)
        )
        # A climb can end just short of the edge, as at a kink, and is charged for the rest of the way.
        with np.errstate(invalid="ignore"):
            fall, rest = self._top - peaks.log_densities, peaks.multipliers * np.maximum(-peaks.margins, 0)
        usable = np.isfinite(fall) & ((peaks.margins > 0) | ((peaks.multipliers > 0) & (rest < 0.5 + 1e-5 * fall)))
        peaks = Peaks(*map(np.concatenate, zip(known.peaks, peaks.select(usable), strict=True)))
        deviations, costs = np.r_[known.deviations, deviations[usable]], np.r_[known.costs, (fall + rest)[usable]]
        order = np.argsort(costs)
        first, distinct = self._without_repeats(peaks.points[order], deviations[order], costs[order])
        self.found = Alternatives(
            peaks.select(order[first]), deviations[order[first]], costs[order[first]], distinct[first]
        )

    def _without_repeats(self, points: Points, deviations: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Which points are the first of their deviation in their place, and which are the first of any."""
        whitened = (points - self._mode.centre) @ self._mode.inverse.T
        lengths = dots(whitened, whitened)
        repeats = np.tril(lengths[:, None] + lengths - 2 * whitened @ whitened.T < 1 + 1e-4 * costs, -1)
        return ~(repeats & (deviations[:, None] == deviations)).any(-1), ~repeats.any(-1)

    def climb_by_tangents(self, mode: Normal, most: int) -> None:
        """From a mode, for the deviations that would be cheapest if their margins were linear."""
        deviations, centre = self._margins.deviations, mode.centre
        margins, normals = self._margins(np.broadcast_to(centre, (len(deviations), len(centre))), deviations)
        variances = ((normals @ mode.root) ** 2).sum(-1)
        moves = (margins > 0) | (variances > self._margins.threshold**2)
        costs = np.minimum(margins[moves], 0) ** 2 / (2 * variances[moves] + 1e-300)
        wanted = max((costs < 2 * costs.min(initial=np.inf) + NEGLIGIBLE).sum(), most // 4)
        chosen = deviations[moves][np.argsort(costs)[: min(wanted, most)]]
        self.climb_from(np.tile(centre, (len(chosen), 1)), chosen)

    def climb_from_random(self, generator: np.random.Generator, others: Points) -> None:
        """From draws of the prior and of a widened posterior, which find what no tangent at a mode shows."""
        margins, mode = self._margins, self._mode
        count = max(starts_a_round(len(mode.centre)) // 2, 32)
        widths = (2 * np.clip(self.found.least, 0, 1e9) + 4) ** generator.uniform(0, 0.6, (count, 1))
        shifts = widths * (generator.standard_normal((count, len(mode.centre))) @ mode.root.T)
        # What the data leave as the prior had it is widened no further than the prior goes.
        limits = np.maximum(np.abs(mode.centre), 2.5) + 0.5
        starts = np.r_[
            others, np.clip(mode.centre + shifts, -limits, limits), wide_starts(margins.density, count, generator)
        ]
        deviations, leads = margins.leading(starts)
        at_random = ~(leads > 0) | (generator.random(len(starts)) < 0.3)
        at_random[: len(others)] = False
        self.climb_from(starts, np.where(at_random, generator.choice(margins.deviations, len(starts)), deviations))


def likeliest_alternatives(
    margins: Margins,
    landscape: Landscape,
    generator: np.random.Generator,
    previous: Alternatives | None = None,
    *,
    thorough: bool = True,
) -> Alternatives:
    """Climbs start from the `previous` search's points and from the modes, and if `thorough` from random points."""
    search = _Search(margins, landscape.modes[0], max(mode.log_density for mode in landscape.modes))
    if not len(margins.deviations):
        return search.found
    if previous is not None:
        kept = np.flatnonzero(np.isin(previous.deviations, margins.deviations))[:_DEVIATIONS]
        search.climb_from(previous.peaks.points[kept], previous.deviations[kept])
    for mode in landscape.modes[:_MODES]:
        search.climb_by_tangents(mode, _DEVIATIONS if thorough else _QUICK_DEVIATIONS)
    if not thorough:
        return search.found
    # A low mode of the posterior that lies in Alt can outweigh the whole tail of a high one.
    others = landscape.peaks[np.unique(landscape.peaks.round(2), return_index=True, axis=0)[1]]
    for _ in range(_MAX_ROUNDS):
        before = search.found.log_mass
        search.climb_from_random(generator, others)
        if search.found.log_mass <= before + _SETTLED:
            return search.found
        others = others[:0]
    return search.found._replace(settled=False)
