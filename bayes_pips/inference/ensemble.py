"""Sequential Monte Carlo in η: a population of particles that follows prior × likelihood^η."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax
from scipy.stats import spearmanr

from bayes_pips.inference.hamiltonian import ACCEPTANCE, Region, trajectory
from bayes_pips.inference.program import Position
from bayes_pips.inference.resampling import effective_size, systematic_resample
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import Target
from bayes_pips.precision import compiled

# Islands never exchange particles, so their spread measures the error.
ISLANDS, PARTICLES = 8, 1024
_EFFECTIVE_SHARE = 0.65
# A run gives up after this many moves of each particle, which take minutes.
_BUDGET = 1200
_MAX_MOVES, _MEMORY = 24, 0.3


@compiled()
def _move(
    key: PRNGKeyArray, positions: Array, target: Target, region: Region | None, eta: Array, scale: Array, step: Array
) -> tuple[Array, ...]:
    def one(key: PRNGKeyArray, start: Position) -> tuple[Array, ...]:
        end, accepted, gradient = trajectory(key, start, target, region, eta, scale, step)
        return end, accepted, gradient, target.log_densities(end)[1]

    return jax.vmap(one)(jax.random.split(key, len(positions)), positions)


class Ensemble:
    """`log_ratios` holds each island's estimate of the log normaliser now, over the one at the start."""

    def __init__(
        self,
        target: Target,
        positions: np.ndarray,
        eta: float,
        generator: np.random.Generator,
        region: Region | None = None,
    ) -> None:
        self.target, self.eta, self.region, self._generator = target, eta, region, generator
        self.islands = positions.reshape(ISLANDS, -1, positions.shape[-1])
        self.log_ratios, self.stages, self.doubt = np.zeros(ISLANDS), 0, ""
        self._scale, self._step = np.maximum(positions.std(0), 1e-12), 0.1
        self._acceptances: list[float] = []

    @property
    def positions(self) -> np.ndarray:
        return self.islands.reshape(-1, self.islands.shape[-1])

    def move(self) -> np.ndarray:
        """One trajectory for each particle. Gives their log likelihoods."""
        settings = (self.target, self.region, float(self.eta), self._scale, float(self._step))
        moves = [_move(random_key(self._generator), island, *settings) for island in self.islands]
        self.islands, accepted, gradients, log_likelihoods = (np.array(part) for part in zip(*moves, strict=True))
        self._step = min(self._step * np.exp(1.5 * (accepted.mean() - ACCEPTANCE)), 0.5)
        self._acceptances.append(accepted.mean())
        # Separate modes widen the positions and the gradients alike, so their ratio keeps one mode's scale.
        spreads = [np.nanstd(part.reshape(-1, len(self._scale)), 0) for part in (self.islands, gradients)]
        self._scale = np.sqrt(np.maximum(spreads[0], 1e-12) / np.maximum(spreads[1], 1e-12))
        return np.nan_to_num(log_likelihoods, nan=-1e300, neginf=-1e300)

    def mix(self) -> np.ndarray:
        """Move until the log likelihood, on which the next weights depend, has forgotten its past. Gives it."""
        before = self.move().ravel()
        for _ in range(_MAX_MOVES):
            log_likelihoods = self.move()
            if not np.ptp(before) or spearmanr(before, log_likelihoods.ravel()).statistic < _MEMORY:
                break
        return log_likelihoods

    def resample(self, log_weights: np.ndarray) -> None:
        size = log_weights.shape[1]
        self.log_ratios += logsumexp(log_weights, -1) - np.log(size)
        chosen = [systematic_resample(softmax(row), size, self._generator) for row in log_weights]
        self.islands = np.take_along_axis(self.islands, np.array(chosen)[..., None], 1)

    def toward(self, eta: float) -> Iterator[None]:
        """Step η up or down to a goal, pausing after the moves at each stage."""
        while len(self._acceptances) < _BUDGET:
            log_likelihoods = self.mix()
            yield
            if self.eta == eta:
                if np.mean(self._acceptances[-10:]) < 0.2:
                    self.doubt = "the particles stopped moving"
                return
            # Lowering η by half or more would give weights of infinite variance.
            change = _bearable(log_likelihoods, max(eta - self.eta, -0.35 * self.eta))
            self.eta, self.stages = eta if change == eta - self.eta else self.eta + change, self.stages + 1
            self.resample(change * log_likelihoods)
        self.log_ratios += np.nan
        self.doubt = f"tempering ran out of moves at η = {self.eta:.2g}"

    def run_to(self, eta: float) -> None:
        for _ in self.toward(eta):
            pass

    def pooled(self) -> tuple[float, float, str]:
        """The log of the islands' mean ratio, its standard error, and any doubt."""
        spread = float(np.std(self.log_ratios, ddof=1))
        doubt = self.doubt or ("" if spread < 1.5 else f"independent runs differ by {spread:.1f} on the log scale")
        stderr = min(np.sqrt(np.expm1(min(spread**2, 20)) / ISLANDS), spread)
        return float(logsumexp(self.log_ratios) - np.log(ISLANDS)), float(stderr), doubt


def _bearable(log_likelihoods: np.ndarray, most: float) -> float:
    """The largest share of this change in η that keeps enough of the particles effective."""
    centred = (log_likelihoods - np.median(log_likelihoods, -1, keepdims=True)).ravel()

    def surplus(log_share: float) -> float:
        return effective_size(np.exp(log_share) * most * centred) / len(centred) - _EFFECTIVE_SHARE

    if surplus(0) >= 0:
        return most
    return most * float(np.exp(brentq(surplus, -200, 0, xtol=0.01) if surplus(-200) > 0 else -200))
