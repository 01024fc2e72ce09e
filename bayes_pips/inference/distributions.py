"""NumPyro distributions that stay right where the library's own do not."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, ExpandedDistribution, Independent, constraints
from numpyro.distributions.transforms import Transform, biject_to

from bayes_pips.inference.samplers import gamma_rows
from bayes_pips.mdp.arrays import is_sparse, sparse_rows
from bayes_pips.mdp.layout import DENSE, Layout
from bayes_pips.mdp.sparse import as_array


class _Face(constraints.Constraint):
    """Probability vectors that are 0 outside `allowed`."""

    event_dim = 1

    def __init__(self, allowed: Array) -> None:
        self.allowed = allowed

    def __call__(self, x: Any) -> Any:
        return constraints.simplex(x) & jnp.all(self.allowed | (x == 0), -1)

    def feasible_like(self, prototype: Any) -> Any:
        return jnp.broadcast_to(self.allowed / self.allowed.sum(-1, keepdims=True), jnp.shape(prototype))

    def tree_flatten(self) -> Any:
        return (self.allowed,), (("allowed",), {})


def free_sticks(allowed: Array) -> Array:
    """The allowed entries of each row but its last."""
    return allowed & (jnp.cumsum(allowed, -1) < allowed.sum(-1, keepdims=True))


def break_sticks(logits: Array, allowed: Array) -> tuple[Array, Array]:
    """Log probabilities on the `allowed` entries, and a log Jacobian for each row.

    Under a Dirichlet the logits are independent, which suits a sampler with a diagonal metric. Those that the
    row does not use get a standard normal law through the Jacobian, so that its target is proper.
    """
    free = free_sticks(allowed)
    left = jnp.where(free, jax.nn.log_sigmoid(-logits), 0)
    logs = jnp.where(free, jax.nn.log_sigmoid(logits), 0) + jnp.cumsum(left, -1) - left
    jacobian = jnp.where(allowed, logs, 0) - jnp.where(free, 0, logits**2 / 2)
    return jnp.where(allowed, logs, -jnp.inf), jacobian.sum(-1)


def stick_logits(rows: Array, allowed: Array, unused: Array | float = 0.0) -> Array:
    """The inverse of `break_sticks`."""
    rows = jnp.where(allowed, jnp.maximum(rows, 1e-300), 0)
    later = jnp.flip(jnp.cumsum(jnp.flip(rows, -1), -1), -1)
    return jnp.where(free_sticks(allowed), jnp.log(rows) - jnp.log(jnp.roll(later, -1, -1)), unused)


class _OntoFace(Transform):
    domain = constraints.real_vector

    def __init__(self, allowed: Array) -> None:
        self.allowed = allowed

    @property
    def codomain(self) -> Any:  # type: ignore[override]
        return _Face(self.allowed)

    def __call__(self, x: Any) -> Any:
        return jnp.exp(break_sticks(x, self.allowed)[0])

    def _inverse(self, y: Any) -> Any:
        return stick_logits(y, self.allowed)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return break_sticks(x, self.allowed)[1]

    def tree_flatten(self) -> Any:
        return (self.allowed,), (("allowed",), {})


biject_to.register(_Face, lambda face: _OntoFace(face.allowed))


def base_law(law: Any) -> Any:
    """A distribution without the wrappers that only change its shape."""
    while isinstance(law, Independent | ExpandedDistribution):
        law = law.base_dist
    return law


def _log_gamma(x: Array) -> Array:
    """Of a positive number, to 12 digits, by Stirling's series at x + 6. Its gradient is quicker than JAX's own."""
    shifted, inverse = x + 6, 1 / (x + 6)
    series = inverse * jnp.polyval(
        np.array([-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12]), inverse**2
    )
    rising = math.prod((x + step) * inverse for step in range(6))
    return (x - 0.5) * jnp.log(shifted) - shifted + math.log(2 * math.pi) / 2 + series - jnp.log(rising)


def log_beta_gain(before: Array, after: Array, layout: Layout, changed: Array | None = None) -> Array:
    """The sum of the rows' `log_beta` after some counts, less that before.

    `changed` saves time by listing the flat entries that have counts. Those past the end are ignored.
    """
    if changed is None:
        return (log_beta(after, layout) - log_beta(before, layout)).sum()
    entries = (_log_gamma(part.ravel().at[changed].get(mode="fill", fill_value=1)) for part in (after, before))
    totals = (_log_gamma(layout.total(part)) for part in (after, before))
    return jnp.subtract(*entries).sum() - jnp.subtract(*totals).sum()


def log_beta(concentration: Array, layout: Layout = DENSE) -> Array:
    """Each row's log multivariate beta function, over its positive entries."""
    terms = jnp.where(concentration > 0, _log_gamma(jnp.where(concentration > 0, concentration, 1)), 0)
    return layout.total(terms) - _log_gamma(layout.total(concentration))


class SparseDirichlet(Distribution):
    """A Dirichlet in which a concentration of 0 marks an impossible outcome.

    The rows of a prior may be SciPy sparse: `([stage,] state, action, next_state)`, `(state·action, next_state)`, or a
    list with a matrix for each action. A conjugate posterior then needs no dense array.
    """

    arg_constraints = {"concentration": constraints.independent(constraints.nonnegative, 1)}

    def __init__(self, concentration: Any, *, validate_args: bool | None = None) -> None:
        self.concentration = sparse_rows(concentration) if is_sparse(concentration) else concentration
        shape = np.shape(self.concentration)
        super().__init__(shape[:-1], shape[-1:], validate_args=not is_sparse(self.concentration) and validate_args)

    @property
    def dense(self) -> Any:
        return as_array(self.concentration)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> Any:  # type: ignore[override]
        return _Face(self.dense > 0)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:  # type: ignore[override]
        concentration = jnp.broadcast_to(jnp.asarray(self.dense, float), self.shape(sample_shape))
        gammas = gamma_rows(key, concentration, concentration.dtype, fractional=True)
        return gammas / gammas.sum(-1, keepdims=True)

    def log_prob(self, value: Any) -> Array:  # type: ignore[override]
        allowed = (concentration := self.dense) > 0
        terms = xlogy(jnp.where(allowed, concentration - 1, 0), jnp.where(allowed, value, 1))
        log_prob = terms.sum(-1) - log_beta(concentration)
        return jnp.where(jnp.all(allowed | (value == 0), -1), log_prob, -jnp.inf)

    @property
    def mean(self) -> Array:
        return (concentration := self.dense) / concentration.sum(-1, keepdims=True)
