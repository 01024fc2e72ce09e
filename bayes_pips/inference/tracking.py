"""A normal approximation that follows a sampled posterior inside an agent's loop, by Fisher scoring."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.inference.density import Density
from bayes_pips.inference.laplace import Normal, normal_at, polished
from bayes_pips.inference.optimisation import climb
from bayes_pips.inference.program import Position
from bayes_pips.inference.targets import FullTarget, as_parameters

# Up to this many coordinates, a covariance costs no more than a few gradients.
SMALL = 128
# The covariance is found again each time the data have grown by this factor, or by the second if it is not small.
_GROWTH, _SLOW_GROWTH = 1.05, 1.15
# With up to so many coordinates, draws from the prior look for a better mode each time too.
_FEW, _RESTARTS = 8, 7
_MAX_STEPS = 20
_STEP_LENGTHS = np.array([0, 1, 0.4, 0.1, 0.01, 1e-3])


def log_posterior(target: FullTarget, position: Position) -> Array:
    return jnp.nan_to_num(sum(target.log_densities(position)), nan=-jnp.inf, neginf=-jnp.inf)


class Approximation(NamedTuple):
    """`root @ root.T` is the covariance. It is due to be found again once the data have `due_at` steps."""

    centre: Position
    root: Float[Array, "coordinate coordinate"]
    prior_precision: Float[Array, "coordinate coordinate"]
    due_at: Float[Array, ""]

    @classmethod
    def of_prior(cls, target: FullTarget) -> "Approximation":
        density, (_, spread, free) = Density(target, 0.0), target.program.scales
        normal, size = normal_at(density, np.zeros(density.size), 0.0, None), target.program.size
        # The coordinates that are not free are standard normal.
        root, inverse = np.eye(size), np.eye(size)
        root[np.ix_(free, free)], inverse[np.ix_(free, free)] = spread[:, None] * normal.root, normal.inverse / spread
        parts: Any = (density.positions(normal.centre[None])[0], root, inverse.T @ inverse, np.float64(0))
        return cls(*parts)

    def mode_of(self, density: Density) -> Normal:
        """The mode above the centre. Unless the data have left it behind, this covariance saves finding a Hessian."""
        _, spread, free = density.target.program.scales
        root = np.asarray(self.root)[np.ix_(free, free)] / spread[:, None]
        peak = climb(density, density.points([self.centre]), root, _MAX_STEPS)
        if not peak.arrived[0]:
            return polished(density, peak.points[0])
        return Normal(peak.points[0], root, np.linalg.inv(root), np.linalg.slogdet(root)[1], peak.log_densities[0])

    def uphill(self, target: FullTarget) -> tuple["Approximation", Array, Array]:
        """After one step of the centre towards the mode. Also gives the log density there, and what it gained."""
        direction = self.root @ (jax.grad(log_posterior, 1)(target, self.centre) @ self.root)
        candidates = self.centre + _STEP_LENGTHS[:, None] * jnp.nan_to_num(direction)
        heights = jax.vmap(log_posterior, (None, 0))(target, candidates)
        return self._replace(centre=candidates[heights.argmax()]), heights.max(), heights.max() - heights[0]

    def refitted(self, key: PRNGKeyArray, target: FullTarget, start: Position, fixed_rows: bool) -> "Approximation":
        """From a draw, such as the chain's. A hierarchical prior's mode can be far from where its draws are."""

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            factor = jnp.linalg.cholesky(self.prior_precision + _fisher_information(target, carry[0], fixed_rows))
            root = solve_triangular(factor, jnp.eye(len(start)), lower=True).T
            root = jnp.where(jnp.isfinite(root).all(), root, carry[1])
            moved, height, gain = self._replace(centre=carry[0], root=root).uphill(target)
            return moved.centre, root, height + jnp.log(jnp.abs(jnp.diag(root))).sum(), gain, carry[4] + 1

        def ascend(position: Position) -> tuple[Array, ...]:
            first: Any = (position, self.root, 0.0, jnp.inf, 0)
            return jax.lax.while_loop(lambda carry: (carry[3] > 0.5) & (carry[4] < _MAX_STEPS), step, first)[:3]

        if len(start) > _FEW:
            centre, root, _ = ascend(start)
        else:
            others = jax.vmap(target.program.forward)(jax.random.split(key, _RESTARTS))
            centres, roots, masses = jax.vmap(ascend)(jnp.concatenate([start[None], others]))
            best = jnp.nanargmax(masses)
            centre, root = centres[best], roots[best]
        due_at = target.knowledge.tally.visits.sum() * (_GROWTH if len(start) <= SMALL else _SLOW_GROWTH) + 1
        return self._replace(centre=centre, root=root, due_at=due_at)


def _fisher_information(target: FullTarget, position: Position, fixed_rows: bool) -> Array:
    """Of all the data, at a position. Unlike the Hessian it is never negative, and needs only first derivatives."""
    knowledge, means = target.knowledge, target.parameters(position).rewards
    slopes = jax.grad(lambda others: knowledge.family.divergence(knowledge.rewards, means, others, 1e-12).sum())
    precisions = knowledge.rewards.visits * jax.jvp(slopes, (means,), (jnp.ones_like(means),))[1]

    def standardised(position: Position) -> Array:
        """The parameters, on scales where the data's noise is 1."""
        rows, rewards = as_parameters(sites := target.sites(position), knowledge)
        parts = [jnp.sqrt(precisions) * rewards]
        if not fixed_rows:
            parts.append(2 * jnp.sqrt(knowledge.row_visits[..., None]) * jnp.sqrt(rows + 1e-300))
        if "reward_std" in sites:
            parts.append(jnp.sqrt(2 * knowledge.tally.visits.sum()) * jnp.log(sites["reward_std"]))
        return jnp.concatenate([part.ravel() for part in parts])

    jacobian = jax.jacfwd(standardised)(position)
    return jacobian.T @ jacobian
