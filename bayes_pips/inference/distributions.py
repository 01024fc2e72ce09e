"""NumPyro distributions that stay right where the library's own do not."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform, biject_to

from bayes_pips.inference.samplers import gamma_rows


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


class _SoftmaxOntoFace(Transform):
    """Maps reals onto a face of the simplex, for NUTS.

    The density does not depend on the forbidden entries, nor on the allowed ones' common level. The
    Jacobian term gives those a standard normal law, so that the sampler's target is proper.
    """

    domain = constraints.real_vector

    def __init__(self, allowed: Array) -> None:
        self.allowed = allowed

    @property
    def codomain(self) -> Any:  # type: ignore[override]
        return _Face(self.allowed)

    def __call__(self, x: Any) -> Any:
        return jax.nn.softmax(x, where=self.allowed)

    def _inverse(self, y: Any) -> Any:
        return jnp.log(jnp.where(self.allowed, y, 1))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        level = jax.nn.logsumexp(x, -1, where=self.allowed, keepdims=True)
        return jnp.where(self.allowed, x - level, -(x**2) / 2).sum(-1) - level[..., 0] ** 2 / 2

    def tree_flatten(self) -> Any:
        return (self.allowed,), (("allowed",), {})


biject_to.register(_Face, lambda face: _SoftmaxOntoFace(face.allowed))


class SparseDirichlet(Distribution):
    """A Dirichlet in which a concentration of 0 marks an impossible outcome."""

    arg_constraints = {"concentration": constraints.independent(constraints.nonnegative, 1)}

    def __init__(self, concentration: Any, *, validate_args: bool | None = None) -> None:
        self.concentration = concentration
        shape = jnp.shape(concentration)
        super().__init__(shape[:-1], shape[-1:], validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> Any:  # type: ignore[override]
        return _Face(self.concentration > 0)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:  # type: ignore[override]
        concentration = jnp.broadcast_to(jnp.asarray(self.concentration, float), self.shape(sample_shape))
        gammas = gamma_rows(key, concentration, concentration.dtype, fractional=True)
        return gammas / gammas.sum(-1, keepdims=True)

    def log_prob(self, value: Any) -> Array:  # type: ignore[override]
        allowed = self.concentration > 0
        concentration = jnp.where(allowed, self.concentration, 1)
        terms = xlogy(concentration - 1, jnp.where(allowed, value, 1)) - gammaln(concentration)
        log_prob = terms.sum(-1) + gammaln(self.concentration.sum(-1))
        return jnp.where(jnp.all(allowed | (value == 0), -1), log_prob, -jnp.inf)

    @property
    def mean(self) -> Array:
        return self.concentration / self.concentration.sum(-1, keepdims=True)
