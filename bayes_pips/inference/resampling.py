"""Weighted samples: their effective size, how far to temper them, and turning them into equally weighted ones."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq


def effective_size(log_weights: np.ndarray) -> float:
    if not np.isfinite(log_weights).any():
        return 0.0
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights**2).sum())


def longest_rise(effective_share: Callable[[float], float], wanted: float, most: float) -> float:
    """The rise in an inverse temperature, up to `most`, that leaves the `wanted` share of the particles effective."""

    def surplus(log_share: float) -> float:
        return effective_share(most * math.exp(log_share)) - wanted

    if surplus(0) >= 0:
        return most
    return most * math.exp(brentq(surplus, -120, 0, xtol=0.01) if surplus(-120) > 0 else -120)


def systematic_resample(shares: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Indices in which each draw appears count × share times, rounded at random."""
    thresholds = np.cumsum(shares)
    return np.searchsorted(thresholds, (np.arange(count) + generator.random()) / count * thresholds[-1])
