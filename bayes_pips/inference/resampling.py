"""Weighted samples: their effective size, and turning them into equally weighted ones."""

import numpy as np
from scipy.special import logsumexp


def effective_size(log_weights: np.ndarray) -> float:
    if not np.isfinite(log_weights).any():
        return 0.0
    return float(np.exp(2 * logsumexp(log_weights) - logsumexp(2 * log_weights)))


def systematic_resample(shares: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Indices in which each draw appears count × share times, rounded at random."""
    thresholds = np.cumsum(shares)
    return np.searchsorted(thresholds, (np.arange(count) + generator.random()) / count * thresholds[-1])
