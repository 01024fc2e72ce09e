"""Weighted draws given Alt: what they estimate, and how far that can be trusted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from bayes_pips.inference.resampling import effective_size

# Above this Pareto k the weights' tail is too heavy for their mean to settle (Vehtari et al., 2024).
MAX_PARETO_K = 0.7
MIN_EFFECTIVE_DRAWS = 50


@dataclass(frozen=True, eq=False)
class Estimate:
    """log Pr(Alt), with draws given Alt. `doubt` is empty if the estimate is reliable, and else says why not."""

    log_prob: float
    stderr: float
    method: str
    draws: int
    ess: float
    pareto_k: float = np.nan
    doubt: str = ""
    points: Float[np.ndarray, "draw coordinate"] | None = None
    log_weights: Float[np.ndarray, "draw"] | None = None
    # Turns points into site values.
    decode: Callable[[np.ndarray], dict[str, np.ndarray]] | None = None
    # Where a search for a like posterior, such as the next checkpoint's, can start.
    starts: Any = None

    def without_draws(self) -> "Estimate":
        return replace(self, points=None, log_weights=None, decode=None, starts=None)


def pareto_k(log_weights: np.ndarray) -> float:
    """ArviZ's tail diagnostic for the weights that are not 0. NaN if they are too few, or have no tail."""
    finite = np.sort(log_weights[np.isfinite(log_weights)])
    tail = int(np.ceil(min(len(finite) / 5, 3 * np.sqrt(len(finite)))))
    if tail < 10 or finite[-tail + tail // 4] - finite[-tail + 1] < 1e-9:
        return np.nan
    from arviz_stats.base import array_stats

    # psislw negates its input.
    return float(array_stats.psislw(finite[-1] - finite)[1])


class Reservoir:
    """The weights of all draws, and a priority sample (Duffield et al., 2007) of `capacity` of the draws."""

    def __init__(self, capacity: int, generator: np.random.Generator) -> None:
        self.capacity, self._generator = capacity, generator
        self._log_weights: list[np.ndarray] = []
        self._kept: list[tuple[float, float, np.ndarray]] = []
        self._cutoff = -np.inf
        self.draws = 0

    def add(self, points: np.ndarray, log_weights: np.ndarray) -> None:
        self._log_weights.append(log_weights)
        self.draws += len(log_weights)
        if self.capacity:
            priorities = log_weights + self._generator.exponential(size=len(log_weights))
            self._kept += [
                (priorities[i], log_weights[i], points[i].copy()) for i in np.flatnonzero(priorities > self._cutoff)
            ]
            if len(self._kept) > 1.5 * self.capacity:
                self._trim()

    def _trim(self) -> None:
        self._kept.sort(key=lambda entry: -entry[0])
        if len(self._kept) > self.capacity:
            self._cutoff = self._kept[self.capacity][0]
            del self._kept[self.capacity :]

    @property
    def log_weights(self) -> np.ndarray:
        return np.concatenate(self._log_weights)

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The kept draws and their log weights, which are equal for all that were below the cutoff."""
        self._trim()
        points = np.array([entry[2] for entry in self._kept])
        return points, np.array([max(entry[1], self._cutoff) for entry in self._kept])

    def estimate(self, method: str, doubt: str = "") -> Estimate:
        points, log_weights = self.sample()
        result = judge_weights(self.log_weights, method, doubt)
        return replace(result, points=points, log_weights=log_weights) if result.ess else result


def judge_weights(log_weights: np.ndarray, method: str, doubt: str = "") -> Estimate:
    """The mean of independent weights, with its error and the verdict."""
    draws, ess, shape = len(log_weights), effective_size(log_weights), pareto_k(log_weights)
    if ess == 0:
        return Estimate(np.nan, np.nan, method, draws, 0.0, doubt="no draw fell in the alternative set")
    log_total = float(logsumexp(log_weights))
    largest_share = np.exp(log_weights.max() - log_total)
    # A sample's own variance runs low, and is 0 if every draw is a hit, so its heaviest draw counts twice.
    stderr = np.sqrt(max(1 / ess - 1 / draws, 0) + largest_share**2)
    if ess < MIN_EFFECTIVE_DRAWS:
        doubt = f"the weights' effective sample size is only {ess:.0f}"
    # Nearly equal weights can show a large k, though no draw has any sway.
    elif shape > MAX_PARETO_K and largest_share > 0.02:
        doubt = f"the weights have a heavy tail (Pareto k = {shape:.2f})"
    return Estimate(min(log_total - math.log(draws), 0.0), float(stderr), method, draws, ess, shape, doubt)
