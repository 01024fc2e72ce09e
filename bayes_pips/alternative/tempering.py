"""Pr(Alt) under any prior, by thermodynamic integration in the model's own coordinates.

The posterior's mass is integrated from normal approximations at its modes, and Alt's from those at its likeliest
points. So the cost follows how far the posterior is from normal, and not how small the probability is.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import log_ndtr, logsumexp

from bayes_pips.alternative.counting import COMMON
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.likeliest import Alternatives, likeliest_alternatives
from bayes_pips.alternative.margins import ANY_POLICY, Margins
from bayes_pips.alternative.weights import Estimate, judge_weights
from bayes_pips.inference.density import Points
from bayes_pips.inference.integration import Mass, Particles, integrate
from bayes_pips.inference.laplace import (
    NEGLIGIBLE,
    Landscape,
    Normal,
    find_modes,
    is_neck,
    normal_at,
    still_fits,
)
from bayes_pips.inference.optimisation import dots
from bayes_pips.inference.reference import Component, Reference
from bayes_pips.inference.sampled import SampledPosterior

# Past Alt's edge the density falls by e over 1/λ of margin. Outside it is cut off by a half normal of this many such
# lengths. The two together spread over about `_SPREAD` lengths, and over a third of their mass is in Alt.
_WALL, _SPREAD = 0.7, 1.2
_MAX_COMPONENTS = 256
# Components get Hessians of their own until those have this many entries.
_HESSIAN_ENTRIES, _MAX_HESSIANS = 3e5, 24
# Runs are added while the error is too large, until they have taken this much of `Density.work`: some ten seconds.
_BUDGET, _MAX_RUNS = 1.5e8, 16
# Down to this share, counting can stand in for a search that is in doubt.
_COUNTABLE = 0.003
_NOTHING_FOUND = Estimate(np.nan, np.nan, "tempering", 0, 0.0, doubt="the search found no alternative")
_FUNNEL = (
    "the likeliest alternative is in the neck of a funnel, where a scale is tiny. Write that site as "
    "centre + scale × a standard normal one"
)


class _Wall:
    """The posterior's log density in Alt, falling away outside it. A hard edge would give the particles no gradient."""

    def __init__(self, margins: Margins, widths: np.ndarray) -> None:
        self._margins, self._widths = margins, widths

    def depths(self, points: Points) -> tuple[np.ndarray, Points]:
        """How many widths of the wall each point is inside Alt, and the gradient of that."""
        margins = self._margins
        if margins.event.exact:
            deviations, depths = margins.leading(points, self._widths)
            return depths, margins(points, deviations)[1] / self._widths[deviations, None]
        excess, normals = margins(points, np.full(len(points), ANY_POLICY))
        # The loss is 0 wherever the policy is optimal. Its log has the same slope at the edge, and keeps falling.
        share, width = np.maximum(1 + excess / margins.threshold, 0), self._widths[0]
        return np.log(share) * margins.threshold / width, normals / (width * share[:, None])

    def __call__(self, points: Points) -> tuple[np.ndarray, Points]:
        (values, slopes), (depths, normals) = self._margins.density(points), self.depths(points)
        outside = np.maximum(-np.nan_to_num(depths, nan=-np.inf), 0)
        return values - outside**2 / 2, slopes + np.nan_to_num(outside[:, None] * normals, posinf=0, neginf=0)


def _restricted(particles: Particles, margins: Margins) -> Particles:
    inside = margins.leading(particles.points)[1].reshape(particles.log_weights.shape) > 0
    return particles._replace(log_weights=np.where(inside, particles.log_weights, -np.inf))


def _components(margins: Margins, modes: list[Normal], found: Alternatives, count: int) -> list[Component]:
    """Each is the normal approximation on the edge of Alt, and as thin across it as the wall and the fall beyond."""
    components, size = list[Component](), margins.density.size
    # Differences across a ridge between tied actions would give a spike.
    hessians = int(np.clip(_HESSIAN_ENTRIES / size**2, 2, _MAX_HESSIANS)) * (margins.event.tied is None)
    for index in np.flatnonzero(found.distinct[:count]):
        point, height, _, normal, multiplier, _ = (column[index] for column in found.peaks)
        lagrangian = partial(_lagrangian, margins, found.deviations[index], multiplier)
        shape = min(modes, key=lambda mode: mode.distances(point[None])[0])
        pull = normal @ shape.root * multiplier / _SPREAD
        across = pull / (np.linalg.norm(pull) or 1)
        if hessians and not still_fits(lagrangian, point, shape, across):
            thin = np.outer(normal, normal) * (multiplier / _SPREAD) ** 2
            components.append(Component.of(normal_at(lagrangian, point, height, shape, thin)))
            hessians -= 1
        else:
            squeeze = (1 + pull @ pull) ** -0.5
            components.append(
                Component(point, shape, across, squeeze, height + shape.log_determinant + np.log(squeeze))
            )
    return components


def _lagrangian(margins: Margins, deviation: int, multiplier: float, points: Points) -> tuple[np.ndarray, Points]:
    (values, slopes), (leads, normals) = margins.density(points), margins(points, np.full(len(points), deviation))
    return values + multiplier * leads, slopes + multiplier * normals


def _wall(margins: Margins, mode: Normal, found: Alternatives, count: int) -> _Wall:
    """It is narrow enough for every likely point of each deviation, and to keep the posterior's own bulk out."""
    peaks, deviations = found.peaks.select(np.arange(count)), found.deviations[:count]
    spreads = np.linalg.norm(peaks.normals @ mode.root, axis=-1) + margins.threshold
    exact, centre = margins.event.exact, np.tile(mode.centre, (count, 1))
    gaps = -margins(centre, deviations if exact else np.full(count, ANY_POLICY))[0]
    gaps = gaps if exact else -margins.threshold * np.log(np.maximum(1 - gaps / margins.threshold, 1e-300))
    clear = np.where(gaps > 2 * margins.threshold * exact, gaps, np.inf) / np.sqrt(2 * abs(found.least) + NEGLIGIBLE)
    own = np.minimum(_WALL / (peaks.multipliers + 1 / spreads), clear)
    # A deviation that the search has no use for still counts, but behind a hard edge.
    widths = np.full(margins.cells, np.inf)
    np.minimum.at(widths, deviations if exact else 0 * deviations, own)
    return _Wall(margins, np.where(np.isfinite(widths), widths, 1e-6 * own.min()))


class _Runs:
    """Independent runs of one integral."""

    def __init__(self, run: Callable[[], Particles]) -> None:
        self._run, self.each = run, [run()]

    def add(self) -> None:
        self.each.append(self._run())

    @property
    def log_weights(self) -> np.ndarray:
        return np.concatenate([run.log_weights for run in self.each])

    @property
    def mass(self) -> Mass:
        return Mass.of(self.each)


def by_tempering(
    posterior: SampledPosterior,
    event: Event,
    goal: Goal,
    generator: np.random.Generator,
    previous: Estimate | None = None,
    *,
    only_counting: bool = False,
) -> Estimate:
    """Where Alt is common, its share of the posterior's own particles is the estimate."""
    density = posterior.density()
    start, known = (None, None) if previous is None or not isinstance(previous.starts, tuple) else previous.starts
    landscape, margins = find_modes(density, generator, start), Margins(density, event)
    whole = _Runs(partial(integrate, density, Reference.at_modes(landscape), generator))
    doubt, hits = landscape.doubt, [_restricted(whole.each[0], margins)]

    def may_go_on(runs: int, result: Estimate) -> bool:
        lacking = result.ess < goal.keep or not result.stderr <= goal.stderr or result.doubt != doubt
        effort = 1 + goal.keep / 1000
        return lacking and runs < _MAX_RUNS * effort and density.work < _BUDGET * effort

    def count() -> Estimate:
        while may_go_on(len(hits), result := _counted(hits, whole, doubt)):
            whole.add()
            hits.append(_restricted(whole.each[-1], margins))
        return result

    share = np.exp(logsumexp(hits[0].log_weights) - logsumexp(whole.log_weights))
    if only_counting or share > COMMON:
        result = count()
    elif not len((known := likeliest_alternatives(margins, landscape, generator, known)).costs):
        result = count() if share else _NOTHING_FOUND
    else:
        part, more = _part_in_alt(margins, landscape, known, generator)
        if more and share > _COUNTABLE:
            result = count()
        else:
            doubt, hits = doubt or more, part.each
            while may_go_on(len(hits) + len(whole.each), result := _ratio(part, whole, doubt)):
                gains = [runs.mass.stderr**2 / len(runs.each) for runs in (part, whole)]
                (whole if gains[1] > gains[0] and result.ess >= goal.keep and not part.mass.doubt else part).add()
    result = replace(result, starts=(landscape.modes[0].centre, known))
    log_weights = np.concatenate([run.log_weights.ravel() for run in hits])
    if not goal.keep or not (inside := np.isfinite(log_weights)).any():
        return result
    positions = density.positions(np.concatenate([run.points for run in hits])[inside])
    decode = partial(posterior.sites_at, generator=generator)
    return replace(result, points=positions, log_weights=log_weights[inside], decode=decode)


def _part_in_alt(
    margins: Margins, landscape: Landscape, found: Alternatives, generator: np.random.Generator
) -> tuple[_Runs, str]:
    found = found if margins.event.tied is None else _along_ridges(margins, landscape.modes[0], found)
    likely = found.costs < found.least + NEGLIGIBLE + min(max(-landscape.modes[0].log_determinant, 0), NEGLIGIBLE) / 2
    count, doubt = int((likely & (np.cumsum(found.distinct) <= _MAX_COMPONENTS)).sum()), ""
    if not found.settled:
        doubt = "the search was still finding likely alternatives when it stopped"
    elif logsumexp(-found.costs[count:][found.distinct[count:]]) > found.log_mass - 3:
        doubt = "there are more likely alternatives than the mixture has room for"
    components = _components(margins, landscape.modes, found, count)
    if _is_in_funnel(margins, landscape.modes[0], found, components[0]):
        doubt = _FUNNEL
    reference = Reference(components)
    wall = _wall(margins, landscape.modes[0], found, count)
    return _Runs(lambda: _restricted(integrate(wall, reference, generator), margins)), doubt


def _along_ridges(margins: Margins, mode: Normal, found: Alternatives) -> Alternatives:
    """A climb sees one tied action's normal at a time. Their weighted sum is what balances the density's slope."""
    peaks = found.peaks
    slopes = -margins.density(peaks.points)[1]
    own, whole = peaks.normals @ mode.root, slopes @ mode.root
    multipliers = dots(whole, whole) / np.maximum(dots(own, whole), 1e-300)
    on_edge = (peaks.multipliers > 0) & (dots(own, whole) > 0)
    normals = np.where(on_edge[:, None], slopes / multipliers[:, None], peaks.normals)
    return found._replace(
        peaks=peaks._replace(normals=normals, multipliers=np.where(on_edge, multipliers, peaks.multipliers))
    )


def _is_in_funnel(margins: Margins, mode: Normal, found: Alternatives, best: Component) -> bool:
    """Then its height says nothing of its mass, and the search may have passed over heavier points."""
    lagrangian = partial(_lagrangian, margins, found.deviations[0], found.peaks.multipliers[0])
    sharpest = 1e3 * mode.sharpness * np.sqrt(2 * abs(found.least) + 1)
    has_own_shape = best.shape.centre is best.centre
    return found.least < -1 or (has_own_shape and is_neck(lagrangian, best.shape, sharpest))


def _ratio(part: _Runs, whole: _Runs, doubt: str) -> Estimate:
    inner, outer = part.mass, whole.mass
    result = judge_weights(part.log_weights.ravel() - outer.log, "tempering", doubt)
    stderr = float(np.hypot(inner.stderr, outer.stderr))
    return replace(result, stderr=stderr, doubt=doubt or outer.doubt or result.doubt or inner.doubt)


def _counted(hits: list[Particles], whole: _Runs, doubt: str) -> Estimate:
    outer = whole.mass
    inside = np.concatenate([run.log_weights for run in hits]) - outer.log
    result = judge_weights(inside.ravel(), "counting", doubt)
    # The two sums share their particles, so what counts is each one's departure from the common share.
    excess = np.exp(inside - result.log_prob) - np.exp(whole.log_weights - outer.log)
    variance = max(excess.mean(-1).var(ddof=1) / len(excess), excess.var() / excess.size) + 1 / excess.size**2
    return replace(result, stderr=float(np.sqrt(variance)), doubt=doubt or outer.doubt or result.doubt)


def laplace_log_prob(margins: Margins, mode: Normal, generator: np.random.Generator) -> float:
    """The tail of a normal at the likeliest point that a quick search finds from one mode."""
    found = likeliest_alternatives(margins, Landscape([mode], mode.centre[None], ""), generator, thorough=False)
    if not len(found.costs):
        return -np.inf
    depth = found.peaks.multipliers[0] * np.linalg.norm(found.peaks.normals[0] @ mode.root)
    return float(log_ndtr(-depth) + depth**2 / 2 - found.least)
