"""Whether one column of a log predicts another within strata, judged against shuffling it within each.

The statistic sums, over the pairs of steps in a stratum that agree in the first column, how far they agree in the
second. Once U-centred (Székely and Rizzo, 2014), its mean under shuffling is 0 and its variance has a closed form,
however sparse the table is.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp


class Dependence(NamedTuple):
    """`excess` is the statistic, and `variance` its variance under independence.

    `full` is its mean if the groups' variance were all of the second column's. `unit` is one pair's typical part.
    """

    excess: float
    variance: float
    full: float
    unit: float

    @property
    def share(self) -> float:
        """An estimate of the share of the variance that lies between groups. NaN if nothing can be compared."""
        return self.excess / self.full if self.full > 0 else math.nan

    @property
    def score(self) -> float:
        """In standard deviations, with a Poisson term so that a few rare coincidences do not make it large."""
        return self.excess / math.sqrt(self.variance + self.unit * self.excess) if self.excess > 0 else 0.0

    @property
    def log_odds(self) -> float:
        """The log Bayes factor for a difference, whose standard deviation has a flat prior, against none."""
        if self.full <= 0:
            return 0.0
        spreads = np.geomspace(1e-6, 1, 400)
        means, variance = self.full * spreads**2, max(self.variance, (1e-9 * self.full) ** 2)
        weights = spreads * math.log(spreads[1] / spreads[0])
        return float(logsumexp((self.excess - means / 2) * means / variance, b=weights))


def groups(*columns: np.ndarray) -> np.ndarray:
    """A number for each distinct combination of whole numbers from 0."""
    return pd.factorize(np.ravel_multi_index(columns, [int(column.max(initial=0)) + 1 for column in columns]))[0]


def dependence(stratum: np.ndarray, predictor: np.ndarray, response: np.ndarray, count: np.ndarray) -> Dependence:
    """A `response` of integers is a category, and one of floats an amount. Each row stands for `count` steps."""
    kept = np.bincount(stratum, count)[stratum] >= 4
    if not kept.any():
        return Dependence(0.0, 0.0, 0.0, 0.0)
    stratum, predictor, response, count = groups(stratum[kept]), predictor[kept], response[kept], count[kept]
    size, ones = np.bincount(stratum, count), np.ones(len(count))
    if response.dtype.kind == "f":
        overall = float(np.cov(response, aweights=count, ddof=0))
        second = stratum, response - (np.bincount(stratum, count * response) / size)[stratum]
    else:
        overall = 1 - ((np.bincount(response, count) / count.sum()) ** 2).sum()
        second = groups(stratum, response), ones
    first = groups(stratum, predictor), ones

    def product(left: tuple[np.ndarray, np.ndarray], right: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """By stratum, the U-centred inner product of two kernels: a pair's values multiplied, if in one group."""

        def row_sums(group: np.ndarray, value: np.ndarray) -> np.ndarray:
            return value * (np.bincount(group, count * value)[group] - value)

        both = row_sums(left[0] if left is right else groups(left[0], right[0]), left[1] * right[1])
        own, other = row_sums(*left), row_sums(*right)
        pairs, rows, *totals = (np.bincount(stratum, count * part) for part in (both, own * other, own, other))
        whole = pairs - 2 * rows / (size - 2) + np.prod(totals, 0) / ((size - 1) * (size - 2))
        return np.where(np.abs(whole) > 1e-13 * np.abs(pairs), whole, 0)

    # Over its size, each stratum counts about as in a χ² test.
    excess, spread = product(first, second) / size, product(first, first) / size
    variance = 2 * spread * product(second, second) / (size**2 * (size - 3))
    unit = np.average(2 / size, weights=np.maximum(excess, 1e-300))
    return Dependence(float(excess.sum()), float(variance.sum()), float(overall * spread.sum()), float(unit))
