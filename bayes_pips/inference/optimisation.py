"""Climbing a log density from many starts at once, perhaps to its highest point where a margin is not negative.

This is sequential quadratic programming with damped BFGS updates (Nocedal and Wright, 2006, chapter 18). Each step is
the best under a normal approximation to the density and a linear one to the margin.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bayes_pips.inference.density import Points

LogDensity = Callable[[Points], tuple[np.ndarray, Points]]
# (points, which climbs they belong to) -> margins and their gradients
Margin = Callable[[Points, np.ndarray], tuple[np.ndarray, Points]]

# No coordinate moves further in a step, in its prior's spreads. Beyond, logits saturate and gradients vanish.
_LONGEST_STEP = 2.0
# A climb has arrived when a step would gain less than this, in nats and as a share of the cost of the margin.
_GAIN, _GAIN_SHARE = 1e-3, 1e-7
_SHORTEST_STEP = 1e-9


class Peaks(NamedTuple):
    """Where some climbs ended. A `multiplier` λ is the log density that one more unit of margin would cost there."""

    points: Points
    log_densities: Float[np.ndarray, "point"]
    margins: Float[np.ndarray, "point"]
    normals: Points
    multipliers: Float[np.ndarray, "point"]
    arrived: Bool[np.ndarray, "point"]

    def select(self, rows: np.ndarray) -> "Peaks":
        return Peaks(*(column[rows] for column in self))


def dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", first, second)


class _Covariances:
    """Each climb's inverse Hessian: the identity, and a symmetric update of rank two for each step taken."""

    def __init__(self, count: int, size: int, steps: int) -> None:
        self._left, self._right = np.zeros((2, count, steps, size))
        self._used = np.zeros(count, int)

    def times(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Of `vectors` with the axes (climb, vector, coordinate)."""
        left, right = (part[rows, : self._used[rows].max(initial=0)] for part in (self._left, self._right))
        return vectors + (vectors @ right.mT) @ left + (vectors @ left.mT) @ right

    def update(self, rows: np.ndarray, step: Points, change: Points, expected: Points) -> None:
        """The gradient fell by `change` over the step, where the old Hessian `expected` otherwise."""
        seen, predicted = dots(step, change), dots(step, expected)
        # Powell's damping keeps the matrix positive definite where the density is not concave.
        trust = np.where(seen < 0.2 * predicted, 0.8 * predicted / (predicted - seen), 1)[:, None]
        change = trust * change + (1 - trust) * expected
        moved, inverse = self.times(rows, change[:, None])[:, 0], 1 / dots(step, change)[:, None]
        partner = inverse * ((1 + inverse * dots(change, moved)[:, None]) * step / 2 - moved)
        valid = np.isfinite(partner).all(-1) & (predicted > 0)
        where = rows[valid], self._used[rows[valid]]
        self._left[where], self._right[where] = step[valid], partner[valid]
        self._used[rows[valid]] += 1


@np.errstate(all="ignore")
def climb(
    density: LogDensity,
    starts: Points,
    root: np.ndarray,
    steps: int,
    margin: Margin | None = None,
    top: float = 0.0,
    give_up: Callable[[float], float] | None = None,
) -> Peaks:
    """`root @ root.T` is a guess at the covariance. With a margin, `top` is the log density's greatest value.

    A climb that has fallen `give_up(least)` below it, where the best to arrive has fallen `least`, is abandoned.
    """
    count, size = starts.shape

    def evaluate(points: Points, rows: np.ndarray) -> list[np.ndarray]:
        values, slopes = density(points)
        if margin is None:
            return [points, values, slopes @ root, np.full(len(points), np.inf), np.zeros(points.shape)]
        margins, normals = margin(points, rows)
        return [points, values, slopes @ root, np.nan_to_num(margins, nan=-np.inf), normals @ root]

    points, values, slopes, margins, normals = state = evaluate(starts.copy(), np.arange(count))
    covariances, active = _Covariances(count, size, steps), np.isfinite(values)
    lengths, multipliers, arrived = np.ones(count), np.zeros(count), np.zeros(count, bool)
    for remaining in reversed(range(steps + 1)):
        rows = np.flatnonzero(active)
        slope, normal, short = slopes[rows], normals[rows], -margins[rows]
        uphill, inward = covariances.times(rows, np.stack([slope, normal], 1)).swapaxes(0, 1)
        variance = dots(normal, inward)
        wanted = np.nan_to_num(np.maximum((short - dots(normal, uphill)) / variance, 0))
        # Where the margin is nearly flat, its tangent would throw the climb far away.
        cost = np.maximum(top - values[rows], 0) if margin else np.zeros(len(rows))
        multiplier = np.where(variance > 0, np.minimum(wanted, np.sqrt((100 + 50 * cost) / variance)), 0)
        direction, pull = uphill + multiplier[:, None] * inward, slope + multiplier[:, None] * normal
        gain, slack = dots(direction, pull), _GAIN + _GAIN_SHARE * cost
        feasible = (short < 0) | ((multiplier == wanted) & (multiplier > 0) & (multiplier * short < slack))
        multipliers[rows] = np.where(multiplier == wanted, multiplier, np.inf)
        arrived[rows] = feasible & (gain < slack)
        going = ~arrived[rows] & (gain > 0) & (lengths[rows] > _SHORTEST_STEP)
        if give_up is not None and arrived.any() and remaining < steps - 3:
            going &= (short < 0) | (cost < give_up(top - values[arrived].max()))
        active[rows] = going
        if not going.any() or not remaining:
            break
        rows, direction, pull, multiplier, gain = (part[going] for part in (rows, direction, pull, multiplier, gain))
        move = direction @ root.T
        length = np.minimum(lengths[rows], _LONGEST_STEP / np.abs(move).max(-1))
        trial = evaluate(points[rows] + length[:, None] * move, rows)
        shortfalls = np.minimum(trial[3], 0) - np.minimum(margins[rows], 0)
        rise = trial[1] - values[rows] + np.where(multiplier > 0, 2 * multiplier * shortfalls, 0)
        # A step that had no need of the margin may still lose it, and is then charged for the way back.
        lost = np.where(multiplier > 0, 0, np.minimum(trial[3], 0) ** 2 / dots(trial[4], trial[4]))
        better = rise - np.where(margins[rows] > 0, np.nan_to_num(lost), 0) > 0.05 * length * gain
        change = pull - trial[2] - multiplier[:, None] * trial[4]
        step, expected = length[:, None] * direction, length[:, None] * pull
        covariances.update(rows[better], step[better], change[better], expected[better])
        for column, new in zip(state, trial, strict=True):
            column[rows[better]] = new[better]
        # A parabola through the failed step says how far to go back.
        shrink = np.clip(np.nan_to_num(length * gain / (2 * (length * gain - rise))), 0.05, 0.5)
        lengths[rows] = np.where(better, np.minimum(4 * length + 0.1, 1), length * shrink)
    in_points = normals if margin is None else margin(points, np.arange(count))[1]
    return Peaks(points, values, margins, in_points, multipliers, arrived)
