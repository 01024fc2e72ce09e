"""The posterior of a mean reward, on a scale where the prior's range is [0, 1]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.inference.samplers import truncated_normal

# Integrals stop where the density is e^-21 of its peak. These nodes then give seven digits.
_LOG_DENSITY_DROP = 21.0
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(24)


class UnitNormal(NamedTuple):
    """The density ∝ exp(slope·(x − peak) − curvature·(x − peak)²/2) on [0, 1].

    The slope is 0 unless the peak is at an edge. Working from the peak keeps every digit when the normal's
    own mean is far outside, and a curvature of 0 gives the uniform with no special case.
    """

    peak: Array
    slope: Array
    curvature: Array

    @classmethod
    def around(cls, centre: Array, curvature: Array, xp: Any = jnp) -> "UnitNormal":
        """N(centre, 1/curvature), truncated."""
        peak = xp.clip(centre, 0, 1)
        return cls(peak, curvature * (centre - peak), curvature)

    def times(self, centre: Array, curvature: Array) -> "UnitNormal":
        """This density, which must have some curvature, times N(centre, 1/curvature)."""
        total = self.curvature + curvature
        return self.around(self.peak + (self.slope + curvature * (centre - self.peak)) / total, total)

    def log_kernel(self, x: Array) -> Array:
        offset = x - self.peak
        return offset * (self.slope - self.curvature * offset / 2)

    def tilted(self, tilt: Array) -> "UnitNormal":
        """This density times exp(tilt·x), renormalised."""
        slope = self.slope + tilt
        peak = jnp.clip(self.peak + jnp.where(slope == 0, 0, slope / self.curvature), 0, 1)
        at_edge = (peak == 0) | (peak == 1)
        return UnitNormal(peak, jnp.where(at_edge, slope - self.curvature * (peak - self.peak), 0), self.curvature)

    def _quadrature(self) -> tuple[Array, Array]:
        steepness = jnp.abs(self.slope)
        reach = 2 * _LOG_DENSITY_DROP / (steepness + jnp.sqrt(steepness**2 + 2 * _LOG_DENSITY_DROP * self.curvature))
        below, above = jnp.minimum(reach, self.peak), jnp.minimum(reach, 1 - self.peak)
        nodes, weights = (part.reshape(-1, *[1] * reach.ndim) for part in (_NODES, _NODE_WEIGHTS))
        offsets = (above + below) * (nodes + 1) / 2 - below
        # Single precision has as many digits as the nodes give, and its exponential is ten times quicker.
        density = jnp.exp((offsets * (self.slope - self.curvature * offsets / 2)).astype(jnp.float32))
        return offsets, density * (weights * (above + below) / 2)

    def log_integral(self, log_density: Callable[[Array], Array]) -> Array:
        """log ∫ exp(log_density), for one proportional to this density. Gradients flow through `log_density` alone."""
        fixed = jax.lax.stop_gradient(self)
        offsets, masses = fixed._quadrature()
        points = fixed.peak + offsets
        # The ratio is the same at every node, so the mean of its log has the right value and gradient.
        log_ratios, mass = log_density(points) - fixed.log_kernel(points), masses.sum(0)
        return jnp.log(mass) + (masses * log_ratios).sum(0) / mass

    def log_mass(self) -> Array:
        """The log integral of the kernel."""
        return jnp.log(self._quadrature()[1].sum(0))

    def log_prob(self, x: Array) -> Array:
        return jnp.where((x >= 0) & (x <= 1), self.log_kernel(x) - self.log_mass(), -jnp.inf)

    def mean(self) -> Array:
        offsets, masses = self._quadrature()
        return self.peak + (offsets * masses).sum(0) / masses.sum(0)

    def divergence_from(self, other: "UnitNormal") -> Array:
        """KL(self ‖ other)."""
        offsets, masses = self._quadrature()
        own = offsets * (self.slope - self.curvature * offsets / 2)
        mass = masses.sum(0)
        return (masses * (own - other.log_kernel(self.peak + offsets))).sum(0) / mass - jnp.log(mass) + other.log_mass()

    def rough_moments(self) -> tuple[Array, Array]:
        """The mean, to 0.4 standard deviations, and its derivative in the slope, which is near the variance.

        Searches call this hundreds of times. It is the root of (τ + 8)x² − (b + 2)x − 1, where b is the slope
        at the nearer edge: exact for the uniform, for a sharp peak and far out in a tail.
        """
        flipped = self.peak + self.slope / (self.curvature + 1) > 0.5
        near, slope = (jnp.where(flipped, 1 - self.peak, self.peak), jnp.where(flipped, -self.slope, self.slope))
        linear, quadratic = slope + self.curvature * near + 2, self.curvature + 8
        spread = jnp.sqrt(linear**2 + 4 * quadratic)
        root = jnp.where(linear > 0, (linear + spread) / (2 * quadratic), 2 / (spread - linear))
        return jnp.where(flipped, 1 - root, root), root / spread

    def sample(self, key: PRNGKeyArray, precision: Any) -> Array:
        return truncated_normal(key, self.peak, self.slope, self.curvature, precision)
