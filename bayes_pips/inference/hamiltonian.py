"""A Hamiltonian move that can be confined to a region, and a chain of such moves that tunes itself."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.inference.program import Position
from bayes_pips.inference.targets import Target
from bayes_pips.mdp.planning import Parameters

_LEAPS, _WHITENED_LEAPS = 12, 5
_ACCEPTANCE = 0.65


class Region(Protocol):
    """A region where a margin is positive. Trajectories bounce off its edge."""

    def linearise(self, parameters: Parameters) -> tuple[Array, Parameters]: ...


def trajectory(
    key: PRNGKeyArray, start: Position, target: Target, region: Region | None, eta: Array, scale: Array, step: Array
) -> tuple[Position, Array, Array]:
    """One Metropolis move. Gives the position, whether it moved, and the log density's gradient there.

    `scale` has each coordinate's standard deviation, or is a root of the whole covariance.
    """
    leaps = _LEAPS if scale.ndim == 1 else _WHITENED_LEAPS

    def whitened(gradient: Array) -> Array:
        return scale * gradient if scale.ndim == 1 else gradient @ scale

    momentum_key, uniform_key = jax.random.split(key)
    jitter, uniform = jax.random.uniform(uniform_key, (2,))
    step = step * (0.4 + 1.2 * jitter)
    momentum = jax.random.normal(momentum_key, start.shape, jnp.float32).astype(float)

    @jax.value_and_grad
    def density(position: Position) -> Array:
        log_prior, log_likelihood = target.log_densities(position)
        return log_prior + eta * log_likelihood

    def leap(carry: tuple[Array, Array], count: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        position, momentum = carry
        log_density, gradient = density(position)
        at_end = (count == 0) | (count == leaps)
        following, inside = momentum + jnp.where(at_end, step / 2, step) * whitened(gradient), jnp.bool_(True)
        if region is not None:
            parameters, pull_back = jax.vjp(target.parameters, position)
            margin, slope = region.linearise(parameters)
            normal, inside = whitened(pull_back(slope)[0]), margin > 0
            reflected = momentum - 2 * normal * (normal @ momentum) / jnp.maximum(normal @ normal, 1e-300)
            following = jnp.where(inside, following, reflected)
        velocity = scale * following if scale.ndim == 1 else scale @ following
        moved = position + jnp.where(count < leaps, step, 0) * velocity
        return (moved, following), (jnp.where(inside, log_density, -jnp.inf), gradient)

    (end, last_momentum), (log_densities, gradients) = jax.lax.scan(leap, (start, momentum), jnp.arange(leaps + 1))
    gain = log_densities[-1] - log_densities[0] + (momentum @ momentum - last_momentum @ last_momentum) / 2
    accepted = jnp.log(uniform) < gain
    return jnp.where(accepted, end, start), accepted, jnp.where(accepted, gradients[-1], gradients[0])


class ChainState(NamedTuple):
    """One chain that follows a changing posterior. The mean squared gradient estimates each coordinate's precision."""

    position: Position
    precision: Float[Array, "coordinate"]
    least_precision: Float[Array, "coordinate"]
    step: Float[Array, ""]

    @classmethod
    def at(cls, position: Any, prior_spread: Any) -> "ChainState":
        precision = jnp.asarray(prior_spread, float) ** -2.0
        return cls(jnp.asarray(position), precision, precision / 8, jnp.full((), 0.2, float))

    @property
    def scale(self) -> Array:
        return (self.precision + self.least_precision) ** -0.5

    def moved(
        self, key: PRNGKeyArray, target: Target, eta: Array | float, region: Region | None = None, root: Any = None
    ) -> "ChainState":
        position, accepted, gradient = trajectory(
            key, self.position, target, region, jnp.asarray(eta), self.scale if root is None else root, self.step
        )
        precision = self.precision + (jnp.nan_to_num(gradient, nan=1, posinf=1, neginf=1) ** 2 - self.precision) / 50
        step = jnp.clip(self.step * jnp.exp((accepted - _ACCEPTANCE) / 10), 1e-4, 0.5)
        return self._replace(position=position, precision=precision, step=step)
