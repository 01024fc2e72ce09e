"""Mean rewards as nested normals: each group's is normal around its parent's. The evidence is exact."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from bayes_pips.inference.pooled.nest import Search, search

# Rewards are on a scale on which their range has width 1. Variances are powers of 2, and the least stands for 0.
_POWERS = (-44, 0)
# The degrees of freedom of the t distribution that lets a group stand far from its parent.
_TAILS = 3
Variance = float | np.ndarray


class GroupMean(NamedTuple):
    """What the data below each group say of its mean. A group without any has precision 0."""

    mean: np.ndarray
    precision: np.ndarray


def upward(parent: np.ndarray, seen: GroupMean, variance: Variance) -> tuple[GroupMean, float]:
    """What a level says of the level above, and its share of the log evidence, less a constant."""
    weight = seen.precision / (1 + variance * seen.precision)
    total = np.bincount(parent, weight)
    mean = np.bincount(parent, weight * seen.mean) / np.where(total > 0, total, 1)
    misfit = weight @ (seen.mean - mean[parent]) ** 2
    return GroupMean(mean, total), (np.log(weight[weight > 0]).sum() - np.log(total[total > 0]).sum() - misfit) / 2


def group_means(
    parents: Sequence[np.ndarray], seen: GroupMean, variances: Sequence[Variance]
) -> tuple[list[GroupMean], float]:
    """Each level's group means, from the root down, and the log evidence. The root's own prior is N(0, 1)."""
    found, evidence = [seen], 0.0
    for parent, variance in zip(parents[::-1], variances[::-1], strict=True):
        above, share = upward(parent, found[0], variance)
        found.insert(0, above)
        evidence += share
    spread = 1 + 1 / max(found[0].precision[0], 1e-300)
    return found, evidence - (np.log(spread) + found[0].mean[0] ** 2 / spread) / 2


def widened(parents: Sequence[np.ndarray], seen: GroupMean, variances: Sequence[float]) -> list[np.ndarray]:
    """Each group's own variance around its parent, which is greater where it clearly stands apart.

    One rewarding cell among many that pay nothing would otherwise be pulled down to them. This is EM for a t prior.
    """
    own = [np.full(len(parent), variance) for parent, variance in zip(parents, variances, strict=True)]
    for _ in range(8):
        found = group_means(parents, seen, own)[0]
        above = found[0].mean
        for depth, (parent, (mean, precision)) in enumerate(zip(parents, found[1:], strict=True)):
            kept = 1 / (1 + own[depth] * precision)
            gap = (1 - kept) * (mean - above[parent])
            excess = np.maximum(gap**2 + kept * own[depth] - variances[depth], 0)
            own[depth], above = variances[depth] + excess / (_TAILS + 1), above[parent] + gap
    return own


def as_variances(powers: Sequence[int]) -> tuple[float, ...]:
    return tuple(2.0**power * (power > _POWERS[0]) for power in powers)


def fit_variances(parents: Sequence[np.ndarray], seen: GroupMean, *, cautious: bool) -> Search:
    return search(
        lambda powers: group_means(parents, seen, as_variances(powers))[1],
        [-8] * len(parents),
        _POWERS,
        _POWERS[1] if cautious else None,
    )


def cautious_variances(parents: Sequence[np.ndarray], seen: GroupMean, steady: np.ndarray) -> tuple[float, ...]:
    """The variances to use, given which units' rewards never varied.

    Cells that all pay one fixed amount, such as 0 before the last stage, would suggest that no action matters anywhere.
    So the variances are fitted without them too, and the greater are taken.
    """
    views = [seen]
    amounts, cells = np.unique(seen.mean[steady], return_counts=True)
    if cells.max(initial=0) > 1 and not (fixed := steady & (seen.mean == amounts[cells.argmax()])).all():
        views.append(seen._replace(precision=seen.precision * ~fixed))
    return as_variances(np.max([fit_variances(parents, view, cautious=True).cautious for view in views], 0).tolist())


def moderated(scatter: np.ndarray, freedom: np.ndarray) -> tuple[np.ndarray, float]:
    """Each unit's noise variance, drawn towards the pooled one as far as the evidence favours, and the pooled one.

    The pooled variance counts one imagined deviation of half the range, so that a few equal rewards prove nothing.
    """
    pooled = (scatter.sum() + 0.25) / (freedom.sum() + 1)

    def evidence(weight: float) -> float:
        shape, prior = (weight + freedom) / 2, weight * pooled
        each = gammaln(shape) - gammaln(weight / 2) + weight / 2 * np.log(prior) - shape * np.log(prior + scatter)
        return each.sum()

    weight = max(np.exp2(np.arange(1, 12)), key=evidence)
    return (weight * pooled + scatter) / (weight + freedom), float(pooled)
