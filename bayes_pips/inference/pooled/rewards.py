"""Rewards as counts for a Dirichlet, and the bounds that they keep to.

A reward is split between the two knots around it, so that its mean is kept. The knots are the least and the greatest
reward, and a usual one between them, such as 0. Rewards at the knots are then plain counts. Others vary less than
counts would, by a dispersion φ, and so each counts 1/φ times, as in a quasi-binomial likelihood.
"""

from typing import NamedTuple

import numpy as np

from bayes_pips.inference.pooled.dependence import groups
from bayes_pips.mdp.logged import LoggedSteps, pooled
from bayes_pips.mdp.statistics import Statistics

# A reward that this share of the steps pay is a knot.
_USUAL = 1 / 3
# The gamma function keeps enough digits up to this count.
_MOST_TRIALS = 1e12
# Any payoffs leave the mean rewards unbiased, so their fit need not converge.
_SWEEPS = 10


def payoffs_of(steps: LoggedSteps, states: int) -> np.ndarray:
    """What each next state adds to a reward, by least squares within (state, action). They have a mean of 0."""
    cell, payoffs = groups(steps.state, steps.action), np.zeros(states)
    visits, arrivals = (
        np.bincount(cell, steps.count),
        np.maximum(np.bincount(steps.next_state, steps.count, states), 1e-300),
    )
    means = np.full(len(visits), np.average(steps.reward, weights=steps.count))
    for _ in range(_SWEEPS):
        payoffs = np.bincount(steps.next_state, steps.count * (steps.reward - means[cell]), states) / arrivals
        means = np.bincount(cell, steps.count * (steps.reward - payoffs[steps.next_state])) / visits
    return payoffs


def knots_of(steps: LoggedSteps, reward_std: float | None) -> np.ndarray:
    values, which = np.unique(steps.reward, return_inverse=True)
    if reward_std is not None:
        return np.array([values[0] - 3 * reward_std, values[-1] + 3 * reward_std])
    shares = np.bincount(which, steps.count) / steps.count.sum()
    return np.unique([values[0], values[shares.argmax() if shares.max() >= _USUAL else 0], values[-1]])


def split(rewards: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Each reward's weights, `(step, knot)`."""
    return np.stack([np.interp(rewards, knots, own) for own in np.eye(len(knots))], -1)


def dispersion(
    cell: np.ndarray, weights: np.ndarray, count: np.ndarray, knots: np.ndarray, reward_std: float | None
) -> np.ndarray:
    """Each cell's φ. A few calm rewards do not show that a cell is calm, so none is below the pooled φ."""
    parts = [pooled(cell, cell.max() + 1, count, own, 0 * own) for own in weights.T]
    visits, scatter = parts[0][0], np.sum([part[2] for part in parts], 0)
    of_counts = sum(means * (1 - means) for _, means, _ in parts)
    if reward_std is not None:
        return np.maximum(2 * (reward_std / np.ptp(knots)) ** 2 / of_counts, visits / _MOST_TRIALS)
    freedom = np.maximum(visits - 1, 0)
    # What the scatter of plain counts would be, without bias. One imagined toss of a coin keeps φ above 0.
    expected = freedom * of_counts + scatter / visits
    common = (scatter.sum() + 0.5) / (expected.sum() + 0.5)
    # A cell's own φ is believed as far as the cells' differ by more than normal rewards would make them.
    excess = np.where(expected > 0, scatter / np.maximum(common * expected, 1e-300) - 1, 0)
    unequal = max((freedom * excess**2 - 2 * (expected > 0)).sum() / max(freedom[expected > 0].sum(), 1), 0)
    own = common * (1 + excess * unequal * freedom / (unequal * freedom + 2))
    return np.maximum(np.clip(own, common, 1), visits / _MOST_TRIALS)


class Bounds(NamedTuple):
    """Bounds on `single` rewards and on their `means`, and the range of an `untried` action's mean."""

    single: tuple[float, float]
    means: tuple[float, float]
    untried: tuple[float, float]

    @classmethod
    def of(cls, statistics: Statistics, steps: LoggedSteps, cell: np.ndarray, reward_std: float | None) -> "Bounds":
        """What is not declared is [0, 1], widened to hold the log. `cell` numbers the steps' (state, action)."""
        problem, knots = statistics.problem, knots_of(steps, reward_std)
        declared = getattr(statistics, "range_declared", problem.reward_range != problem.objective.default_range)
        low, high = problem.reward_range
        bounds = getattr(statistics, "reward_bounds", None)
        single = bounds or (min(low, float(knots[0])), max(high, float(knots[-1])))
        count, means, scatter = pooled(cell, cell.max() + 1, steps.count, steps.reward, 0 * steps.count)
        if not declared:
            # The log's best reward is no limit to an action that it has not tried, unless that is the 1 of a chance.
            top = single[1] + np.ptp(single) * (single[1] > 1 or (knots[-1] == 1 and not scatter.any()))
            return cls(single, single, (single[0], float(top)))
        std = reward_std or np.sqrt(scatter.sum() / max(np.maximum(count - 1, 0).sum(), 1))
        slack = 6 * np.maximum(std, np.sqrt(scatter / count)) / np.sqrt(count) + 1e-9 * (high - low)
        if (outside := np.maximum(low - means, means - high) > slack).any():
            first, objective = outside[cell].argmax(), problem.objective
            raise ValueError(
                f"The mean {objective.noun} at {problem.labels.cell(None, steps.state[first], steps.action[first])} "
                f"is {objective.signed(means[cell[first]]):g}, outside the declared range "
                f"{objective.signed_range(problem.reward_range)}. Widen reward_range."
            )
        return cls(single, (low, high), (low, high))
