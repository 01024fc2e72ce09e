"""Thermodynamic integration from a reference q to a target p, along the densities q^(1 − β)·p^β.

Each rung's ratio of masses comes from importance weights, so the sum has no quadrature error, and the particles are
resampled and moved between rungs (Del Moral, Doucet and Jasra, 2006). A reference that fits needs only one rung.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp, softmax

from bayes_pips.inference.density import Points
from bayes_pips.inference.optimisation import LogDensity, dots
from bayes_pips.inference.reference import Reference, Terms
from bayes_pips.inference.resampling import effective_size, longest_rise, systematic_resample

# Chains never exchange particles, so their spread measures the error.
CHAINS, _PARTICLES = 8, 128
# The share of particles that stays effective over a rung, and over the last, after which none need move.
_EFFECTIVE, _EFFECTIVE_AT_LAST = 0.65, 0.35
_MAX_RUNGS, _MAX_MOVES, _MAX_LEAPS = 80, 6, 10
_ACCEPTANCE, _LEAST_ACCEPTANCE = 0.65, 0.15
# Particles move until their log ratios, on which the next weights depend, have this correlation with the last.
_MEMORY = 0.4
_MAX_R_HAT = 1.2


class Particles(NamedTuple):
    """Each chain's mean weight is an unbiased estimate of the target's mass. `doubt` is empty if the checks passed."""

    points: Points
    log_weights: Float[np.ndarray, "chain particle"]
    rungs: int
    doubt: str


class _Ladder:
    def __init__(self, target: LogDensity, reference: Reference, generator: np.random.Generator) -> None:
        self._target, self._reference, self._generator = target, reference, generator
        self.points = reference.sample(CHAINS * _PARTICLES, generator)
        self._values, self._slopes = target(self.points)
        self.ratios = self._values - logsumexp(reference.at(self.points).logs, -1)
        self.beta, self.acceptance, self._step = 0.0, 1.0, min(1.2 * reference.size**-0.25, 0.7)

    def resample(self, log_weights: np.ndarray) -> None:
        # A chain that has lost all its weight may go on from anywhere.
        shares = np.nan_to_num(softmax(log_weights, -1), nan=1)
        rows = [systematic_resample(row, _PARTICLES, self._generator) for row in shares]
        chosen = (np.array(rows) + _PARTICLES * np.arange(CHAINS)[:, None]).ravel()
        self.points, self._values, self._slopes, self.ratios = (
            part[chosen] for part in (self.points, self._values, self._slopes, self.ratios)
        )

    def mix(self) -> None:
        before = self.ratios.copy()
        for _ in range(_MAX_MOVES):
            self._move()
            finite = np.isfinite(before + self.ratios)
            if not np.corrcoef(before[finite], self.ratios[finite])[0, 1] > _MEMORY:
                break

    def _move(self) -> None:
        """Draw each particle's component given its point, and take a Hamiltonian trajectory in that one's metric."""
        reference, generator, beta, count = self._reference, self._generator, self.beta, len(self.points)
        terms = reference.at(self.points)
        labels = (terms.logs + generator.gumbel(size=terms.logs.shape)).argmax(-1)
        own = labels[:, None] == np.arange(terms.logs.shape[1])

        def joint(terms: Terms, values: np.ndarray, slopes: Points) -> tuple[np.ndarray, np.ndarray, Points]:
            total = logsumexp(terms.logs, -1)
            gradient = beta * slopes + terms.gradient(own - beta * np.exp(terms.logs - total[:, None]))
            return values - total, terms.logs[own] + beta * (values - total), reference.scaled(gradient, labels, True)

        _, start, force = joint(terms, self._values, self._slopes)
        points, momentum = self.points, generator.standard_normal(self.points.shape)
        start, step = start - dots(momentum, momentum) / 2, self._step * generator.uniform(0.5, 1.5, (count, 1))
        for _ in range(min(int(1.3 / self._step) + 1, _MAX_LEAPS)):
            momentum = momentum + step / 2 * force
            points = points + step * reference.scaled(momentum, labels)
            values, slopes = self._target(points)
            ratios, end, force = joint(reference.at(points), values, slopes)
            momentum = momentum + step / 2 * force
        accepted = -generator.exponential(size=count) < end - dots(momentum, momentum) / 2 - start
        for old, new in ((self.points, points), (self._values, values), (self._slopes, slopes), (self.ratios, ratios)):
            old[accepted] = new[accepted]
        self.acceptance = float(accepted.mean())
        self._step = min(self._step * np.exp(1.5 * (self.acceptance - _ACCEPTANCE)), 1.0)


@np.errstate(all="ignore")
def integrate(target: LogDensity, reference: Reference, generator: np.random.Generator) -> Particles:
    ladder, log_masses = _Ladder(target, reference, generator), np.zeros((CHAINS, 1))
    for rungs in range(1, _MAX_RUNGS + 1):  # noqa: B007
        ratios, rest = ladder.ratios.reshape(CHAINS, -1), 1 - ladder.beta
        if not np.isfinite(ratios).any():
            return Particles(ladder.points, ratios, rungs, "no draw near the modes was possible")
        if _effective_share(ratios, rest) >= _EFFECTIVE_AT_LAST:
            break
        change = longest_rise(partial(_effective_share, ratios), _EFFECTIVE, rest)
        log_masses += logsumexp(change * ratios, -1, keepdims=True) - np.log(_PARTICLES)
        ladder.resample(change * ratios)
        ladder.beta += change
        ladder.mix()
    else:
        return Particles(ladder.points, ratios * np.nan, rungs, f"the ladder had only reached β = {ladder.beta:.2g}")
    return Particles(ladder.points, log_masses + rest * ratios, rungs, "" if rungs == 1 else _objection(ladder))


def _objection(ladder: _Ladder) -> str:
    if ladder.acceptance < _LEAST_ACCEPTANCE:
        return "the particles stopped moving"
    return disagreement(np.nan_to_num(ladder.ratios).reshape(CHAINS, -1))


def disagreement(values: Float[np.ndarray, "chain draw"]) -> str:
    """By ArviZ's split R-hat on ranks, with a limit that suits a few dozen draws a chain."""
    from arviz_stats.base import array_stats

    r_hat = array_stats.rhat(values, method="z_scale") if np.ptp(values) else 1.0
    return "" if r_hat <= _MAX_R_HAT else f"the chains disagree (R-hat = {r_hat:.2f})"


def _effective_share(ratios: np.ndarray, rise: float) -> float:
    """Among the possible particles, as no shorter rung would save the others."""
    log_weights = rise * ratios
    return effective_size(log_weights.ravel()) / np.isfinite(log_weights).sum()


class Mass(NamedTuple):
    """The log of a mass, with the standard error of that log."""

    log: float
    stderr: float
    doubt: str

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, runs: Sequence[Particles]) -> "Mass":
        """From independent runs."""
        log_weights, doubt = np.concatenate([run.log_weights for run in runs]), max(run.doubt for run in runs)
        log_mass = float(logsumexp(log_weights) - np.log(log_weights.size))
        shares = np.exp(log_weights - log_mass)
        # A few chains can agree by luck, and the last weights alone give the error a floor.
        variance = max(shares.mean(-1).var(ddof=1) / len(shares), shares.var() / shares.size)
        effective = effective_size(logsumexp(log_weights, -1))
        if not doubt and effective < 0.25 * len(shares) + 1:
            doubt = f"about {effective:.0f} of {len(shares)} independent chains carry the probability"
        return cls(log_mass, float(np.sqrt(variance)), doubt)
