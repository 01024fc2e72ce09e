"""The modes of a density that only its gradient describes, each with a normal approximation."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from bayes_pips.inference.density import Density, Points
from bayes_pips.inference.optimisation import LogDensity, climb

# A mode this many nats below the best cannot matter, even if its normal approximation is poor.
NEGLIGIBLE = 15.0
# No direction counts as wider than five of the prior's spreads, however flat the density is at the mode.
_LEAST_PRECISION = 0.04
# Differences are taken over this share of a standard deviation.
_DIFFERENCE = 1e-2
# A mode whose mean is this many of the prior's spreads away is the neck of a funnel. A skewed logit's is under one.
_NECK, _PROBES, _SHARPEST = 1.5, 32, 1e6
_MAX_POLISHES, _MAX_ROUNDS, _STEPS = 12, 4, 60
# A round of starts that adds less than this share of the mass shows that the search has settled.
_SETTLED = 0.03
_UNSETTLED = "the search was still finding modes of the posterior when it stopped"


class Normal(NamedTuple):
    """`root @ root.T` is the covariance, and `inverse` is the root's. `log_density` is the target's at the centre."""

    centre: Float[np.ndarray, "coordinate"]
    root: Float[np.ndarray, "coordinate coordinate"]
    inverse: Float[np.ndarray, "coordinate coordinate"]
    log_determinant: float
    log_density: float

    @property
    def log_mass(self) -> float:
        """Up to a constant that depends on the dimension alone."""
        return self.log_density + self.log_determinant

    @property
    def sharpness(self) -> float:
        """About how many times narrower than the prior it is, at most."""
        return float(np.abs(self.inverse).max())

    def distances(self, points: Points) -> np.ndarray:
        return np.linalg.norm((points - self.centre) @ self.inverse.T, axis=-1)


class Landscape(NamedTuple):
    """The `modes` that matter, heaviest first, and the `peaks` that any climb reached, however low."""

    modes: list[Normal]
    peaks: Points
    doubt: str


def whitening(precision: Any, xp: Any = np) -> tuple[Any, Any, Any]:
    """A covariance's root, its inverse and its log determinant. A direction that curves upwards counts by its size."""
    values, vectors = xp.linalg.eigh(xp.nan_to_num(precision + precision.T, posinf=0, neginf=0) / 2)
    scales = xp.maximum(xp.abs(values), _LEAST_PRECISION) ** -0.5
    return vectors * scales, (vectors / scales).T, xp.log(scales).sum()


def curvature(density: LogDensity, point: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Minus the Hessian times each row of `directions`, which are about a standard deviation long."""
    slopes = density(point + _DIFFERENCE * np.concatenate([-directions, directions]))[1]
    return (slopes[: len(directions)] - slopes[len(directions) :]) / (2 * _DIFFERENCE)


def normal_at(
    density: LogDensity, point: np.ndarray, log_density: float, like: Normal | None, extra: Any = 0
) -> Normal:
    """The approximation at a point. One that is `like` it sets the scale of the differences."""
    small = 1e-3 * np.eye(len(point))
    root, inverse = (small, 1e6 * small) if like is None else (like.root, like.inverse)
    return Normal(point, *whitening(inverse.T @ curvature(density, point, root.T) + extra), log_density)


def polished(density: Density, point: np.ndarray, like: Normal | None = None) -> Normal:
    """The mode above a point. The Hessian is found again whenever the climb has gone far."""
    normal = normal_at(density, point, float(density(point[None])[0][0]), like)
    for _ in range(_MAX_POLISHES):
        peak = climb(density, normal.centre[None], normal.root, _STEPS // 2)
        gain, point, height = peak.log_densities[0] - normal.log_density, peak.points[0], float(peak.log_densities[0])
        if not gain > 0.05 or still_fits(density, point, normal):
            return normal._replace(centre=point, log_density=height)
        normal = normal_at(density, point, height, normal)
    return normal


def still_fits(density: LogDensity, point: np.ndarray, normal: Normal, across: np.ndarray | None = None) -> bool:
    """Whether a few probes find this approximation's curvature at another point, leaving out one whitened direction."""
    across = np.zeros(len(point)) if across is None else across
    probes = np.random.default_rng(0).standard_normal((4, len(point)))
    probes -= np.outer(probes @ across, across)
    errors = curvature(density, point, probes @ normal.root.T) @ normal.root - probes
    # This is about twice the variance that the difference would give to log weights.
    return bool(((errors - np.outer(errors @ across, across)) ** 2).sum(-1).mean() < 0.2)


def _to_mean(density: LogDensity, normal: Normal) -> tuple[np.ndarray, np.ndarray]:
    """Newton's step from the centre, and the further one to the mean that the third derivatives imply."""
    size, directions = len(normal.centre), normal.root.T
    if size > _PROBES:
        directions = np.random.default_rng(0).choice([-1, 1], (_PROBES, size)) @ directions / _PROBES**0.5
    here, *around = density(normal.centre + _DIFFERENCE * np.r_[np.zeros((1, size)), -directions, directions])[1]
    slopes = np.array([here, (around - here).sum(0) / (2 * _DIFFERENCE**2)])
    newton, skew = slopes @ normal.root @ normal.root.T
    return newton, skew


def is_neck(density: LogDensity, normal: Normal, sharpest: float) -> bool:
    """Whether the density is high here only because it is narrow, as where a hierarchical prior's scale is tiny.

    Deep in a neck, differences have no digits left. So a peak that is past the `sharpest` expected counts as one.
    """
    return not (normal.sharpness < sharpest and np.abs(_to_mean(density, normal)[1]).max() <= _NECK)


def _widened(density: Density, point: np.ndarray) -> Normal:
    """Climb the mass of the normal approximation, and not its height. That leads out of a funnel."""
    normal = None
    for _ in range(_STEPS):
        normal = normal_at(density, point, float(density(point[None])[0][0]), normal)
        step = sum(_to_mean(density, normal))
        if not (length := np.abs(step).max()) > 0.1:
            break
        point = point + 0.5 * step / max(length, 1)
    return normal  # type: ignore[return-value]


def _mode_above(density: Density, point: np.ndarray, like: Normal | None = None) -> tuple[Normal, Normal]:
    """The peak, and the approximation that stands for it."""
    peak = polished(density, point, like)
    if not is_neck(density, peak, _SHARPEST):
        return peak, peak
    wider = _widened(density, np.clip(peak.centre, -3, 3))
    return peak, wider if wider.log_mass > peak.log_mass else peak


def starts_a_round(size: int) -> int:
    """Many where they are cheap, which is also where a model most often has several modes."""
    return 256 if size <= 4 else 64 if size <= 32 else 15


def wide_starts(density: Density, count: int, generator: np.random.Generator) -> Points:
    """Draws from the prior. Half are moved up to three times as far from its median, for modes in its tails."""
    stretch = np.maximum(generator.uniform(-1, 3, (count, 1)), 1)
    return np.clip(density.prior_points(count, generator), -20, 20) * stretch


def find_modes(density: Density, generator: np.random.Generator, start: np.ndarray | None = None) -> Landscape:
    """Climb from the prior's median or from `start`, and then from rounds of prior draws until they find no more."""
    peak, mode = _mode_above(density, _first_start(density, generator) if start is None else start)
    modes, summits = [mode], [peak]
    count, peaks = starts_a_round(density.size), []
    for round_number in range(_MAX_ROUNDS):
        before, found = _log_total(modes), climb(density, wide_starts(density, count, generator), modes[0].root, _STEPS)
        peaks.append(found.points[np.isfinite(found.log_densities)])
        waiting = np.isfinite(found.log_densities)
        for peak in summits:
            waiting &= peak.distances(found.points) > 1
        for _ in range(count // 4):
            # A wide mode can be low and still heavy, but none is much wider than the prior.
            waiting &= found.log_densities > modes[0].log_mass - NEGLIGIBLE
            if not waiting.any():
                break
            highest = np.where(waiting, found.log_densities, -np.inf).argmax()
            peak, mode = _mode_above(density, found.points[highest], modes[0])
            waiting &= (peak.distances(found.points) > 1) & (np.arange(count) != highest)
            summits.append(peak)
            if all(other.distances(mode.centre[None])[0] > 1 for other in modes):
                modes = sorted([*modes, mode], key=lambda each: -each.log_mass)
        if settled := bool(_log_total(modes) - before < _SETTLED or (round_number == 0 and len(modes) == 1)):
            break
    kept = [mode for mode in modes if mode.log_mass > modes[0].log_mass - NEGLIGIBLE]
    return Landscape(kept, np.concatenate(peaks), "" if settled else _UNSETTLED)


def _first_start(density: Density, generator: np.random.Generator) -> np.ndarray:
    """The prior's median, unless the data are impossible there."""
    for attempt in range(64):
        points = wide_starts(density, 256, generator) * (1 + attempt / 8) if attempt else np.zeros((1, density.size))
        if np.isfinite(values := density(points)[0]).any():
            return points[values.argmax()]
    raise ValueError(
        "No values of the prior's sites were found under which these data are possible. "
        "Look for a transition that happened, to which the site 'transitions' gives probability 0."
    )


def _log_total(modes: list[Normal]) -> float:
    return float(logsumexp([mode.log_mass for mode in modes]))
