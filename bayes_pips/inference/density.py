"""A target's log density at many points at once, for the searches and samplers that run outside compiled code.

They all share one compiled function, so a new model costs one short compilation.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_pips.inference.program import BATCH, forward_draws
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import Target
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled

# A point has the program's free coordinates, each in its prior's spreads from its prior's median.
Points = Float[np.ndarray, "point coordinate"]
# A batch holds about this many numbers, or else few points.
_BATCH_ENTRIES, _SMALL_BATCH = 2**16, 16
# Factoring a Hessian of this size takes a gigabyte and a quarter of a minute, and an estimate needs several.
_MAX_COORDINATES = 4096


@compiled()
def _log_density(target: Target, eta: float, positions: Array) -> tuple[Array, Array]:
    def at(position: Array) -> Array:
        log_prior, log_likelihood = target.log_densities(position)
        return log_prior + jnp.where(eta > 0, eta * log_likelihood, 0)

    return jax.vmap(jax.value_and_grad(at))(positions)


@compiled()
def _parameters(target: Target, positions: Array) -> Parameters:
    return jax.vmap(target.parameters)(positions)


class Density:
    """log prior + η·log likelihood. `work` counts the numbers that it has gone through, as a measure of time."""

    def __init__(self, target: Target, eta: float) -> None:
        self.target, self.eta, self.work = jax.device_put(target), float(eta), 0.0
        self._median, self._spread, self._free = target.program.scales
        self.size, self._entries = len(self._free), target.program.size + target.knowledge.concentration.size
        self._batch = BATCH if BATCH * self._entries <= _BATCH_ENTRIES else _SMALL_BATCH
        if self.size > _MAX_COORDINATES:
            raise ValueError(
                f"This posterior has {self.size:,} free parameters, and without a closed form at most "
                f"{_MAX_COORDINATES:,} can be integrated over. Declare which transitions are possible, share "
                "parameters between the stages, or use a conjugate prior."
            )

    def positions(self, points: Points) -> np.ndarray:
        positions = np.zeros((len(points), self.target.program.size))
        positions[:, self._free] = self._median + self._spread * points
        return positions

    def points(self, positions: Any) -> Points:
        return (np.asarray(positions)[:, self._free] - self._median) / self._spread

    def slopes(self, gradients: np.ndarray) -> Points:
        """Gradients in the positions, as gradients in the points."""
        return np.nan_to_num(gradients[:, self._free] * self._spread, posinf=0, neginf=0)

    def map(self, function: Any, fixed: tuple[Any, ...], points: Points, *columns: np.ndarray) -> Any:
        """`function(target, *fixed, positions, *columns)`, compiled for one size of batch."""
        count, size = len(points), self._batch
        arrays = [
            np.resize(part, (count + -count % size, *part.shape[1:])) for part in (self.positions(points), *columns)
        ]
        # Compiled calls return at once, so the next batch is prepared while the last one runs.
        results = [
            function(self.target, *fixed, *(array[first : first + size] for array in arrays))
            for first in range(0, count, size)
        ]
        self.work += len(arrays[0]) * self._entries
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)

    def __call__(self, points: Points) -> tuple[np.ndarray, Points]:
        """The log density of the points, and its gradient. It is −∞ wherever the model gives no number."""
        values, gradients = self.map(_log_density, (self.eta,), points)
        return np.where(np.isfinite(values), values + np.log(self._spread).sum(), -np.inf), self.slopes(gradients)

    def parameters(self, points: Points) -> Parameters:
        return self.map(_parameters, (), points)

    def prior_points(self, count: int, generator: np.random.Generator) -> Points:
        """Draws from the prior, ignoring any `factor`."""
        batches = [forward_draws(self.target.program, random_key(generator)) for _ in range(0, count, BATCH)]
        return np.nan_to_num(self.points(np.concatenate(batches)[:count]), posinf=0, neginf=0)
