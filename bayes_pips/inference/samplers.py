"""Gamma and truncated normal variates that are exact in the tails, and quick on a CPU.

Both are rejection samplers that accept nearly always. One pass covers the whole array, and later passes
touch only the rejected entries. Noise is drawn in `precision`; the result has the parameters' type.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.checks import whole_number
from bayes_pips.mdp.layout import DENSE, Layout

# A NaN parameter never accepts. A valid one fails this often with probability below 1e-30.
_MAX_ROUNDS = 64
# Rejections are tracked as the bits of one word for each group of this many entries.
_GROUP = 32


def seeded(seed: int) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, 0))


def random_key(generator: np.random.Generator, *, wide: bool = False) -> PRNGKeyArray:
    """A JAX key. Philox costs a fraction of JAX's default generator on a CPU.

    A `wide` key has 64 bits in place of 32, so that billions of keys derived from it stay distinct.
    """
    return as_key(key_words(generator, wide=wide))


def key_words(generator: np.random.Generator, *, wide: bool = False) -> np.ndarray:
    return generator.integers(2**32, size=1 + wide, dtype=np.uint32)


def as_key(words: Any) -> PRNGKeyArray:
    return jax.random.wrap_key_data(words, impl="philox4x32" if words.shape[-1] > 1 else "philox2x32")


def uniform_pair(key: PRNGKeyArray, shape: tuple[int, ...], precision: Any) -> tuple[Array, Array]:
    """Two uniforms in (0, 1): the first symmetric about 1/2, the second fine near 0, for its logarithm."""
    if jnp.dtype(precision) == jnp.float64 or not jax.enable_x64.value:
        dtype = jax.dtypes.canonicalize_dtype(precision)
        first, second = jax.random.uniform(key, (2, *shape), dtype) + jnp.finfo(dtype).eps / 2
        return first, second
    bits = jax.random.bits(key, shape, jnp.uint64)
    high, low = (bits >> 41).astype(jnp.int32), (bits.astype(jnp.uint32) >> 1).astype(jnp.int32)
    second = jnp.minimum((low.astype(precision) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return (high.astype(precision) + 0.5) * 2.0**-23, second


def _until_accepted(
    attempt: Callable[..., Array], key: PRNGKeyArray, parameters: tuple[Array, ...], precision: Any
) -> Array:
    """Repeat `attempt(uniform, uniform, *parameters)`, which gives NaN to reject, for each entry."""
    shape, size = parameters[0].shape, parameters[0].size
    flat = [parameter.ravel() for parameter in parameters]
    values = attempt(*uniform_pair(key, (size,), precision), *flat)
    groups = -(-size // _GROUP)
    rejected = jnp.pad(jnp.isnan(values), (0, groups * _GROUP - size)).reshape(_GROUP, groups)
    pending = jnp.where(rejected, np.uint32(1) << np.arange(_GROUP, dtype=np.uint32)[:, None], 0)

    def retry(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, pending, rounds = carry
        lowest = pending & (~pending + 1)
        # A finished group points past the end, where the write is dropped.
        index = jax.lax.population_count(lowest - 1).astype(jnp.int32) * groups + jnp.arange(groups, dtype=jnp.int32)
        uniforms = uniform_pair(jax.random.fold_in(key, rounds + np.uint32(2**31)), (groups,), precision)
        redrawn = attempt(*uniforms, *(parameter.at[index].get(mode="clip") for parameter in flat))
        values = values.at[index].set(redrawn, mode="drop", unique_indices=True)
        return values, jnp.where(jnp.isnan(redrawn), pending, pending ^ lowest), rounds + 1

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return carry[1].any() & (carry[2] < _MAX_ROUNDS + 2 * _GROUP)

    start = (values, pending.sum(0, dtype=jnp.uint32), jnp.uint32(0))
    return jax.lax.while_loop(unfinished, retry, start)[0].reshape(shape)


def _attempt_gamma(first: Array, second: Array, shape: Array) -> Array:
    """Marsaglia and Tsang (2000), for a shape of 1 or more."""
    offset = shape - 1 / 3
    normal = 2**0.5 * jax.lax.erf_inv(2 * first - 1)
    exact_step = normal / jnp.sqrt(9 * offset.astype(first.dtype))
    # The log acceptance ratio is 3·offset·(log(1 + step) less its cubic Taylor polynomial). That difference
    # cancels for small steps, where its series takes over. Logarithms are far quicker in single precision.
    step = exact_step.astype(jnp.float32)
    series = -(step**4) * (1 / 4 - step * (1 / 5 - step * (1 / 6 - step * (1 / 7 - step / 8))))
    direct = jnp.log(1 + step) - step * (1 - step * (1 / 2 - step / 3))
    log_ratio = 3 * offset.astype(step.dtype) * jnp.where(jnp.abs(step) < 0.1, series, direct)
    log_uniform = jnp.log(jnp.minimum(second.astype(step.dtype), 1 - 2.0**-24))
    candidate = jnp.where(log_uniform < log_ratio, offset * (1 + exact_step.astype(shape.dtype)) ** 3, jnp.nan)
    return jnp.where(shape == 1, -log_uniform, candidate)


def gamma_rows(
    key: PRNGKeyArray,
    concentration: Float[Array, "*row outcome"],
    precision: Any,
    *,
    fractional: bool,
    layout: Layout = DENSE,
) -> Float[Array, "*row outcome"]:
    """Gamma(concentration) variates, which normalise to Dirichlet rows. A concentration of 0 gives 0.

    `fractional` allows concentrations between 0 and 1. Their variates underflow, so they are computed in
    logs, and a row whose entries are all negligible is scaled up, keeping its proportions.
    """
    small = concentration < 1
    variates = _until_accepted(_attempt_gamma, key, (concentration + small,), precision)
    if not fractional:
        return jnp.where(small, 0, variates)
    uniform = uniform_pair(jax.random.fold_in(key, np.uint32(2**31 - 1)), concentration.shape, precision)[1]
    logs = jnp.log(variates) + jnp.where(small, jnp.log(uniform) / concentration, 0)
    negligible = float(np.log(jnp.finfo(logs.dtype).tiny)) / 4
    return jnp.exp(logs + jnp.maximum(negligible - layout.spread(layout.maximum(logs)), 0))


def _attempt_offset(first: Array, second: Array, slope: Array, curvature: Array, below: Array) -> Array:
    """A draw of x ∈ [−below, 1 − below] with log density −slope·x − curvature·x²/2, whose peak is at 0."""
    root = jnp.sqrt(curvature / 2)
    shift = slope / (2 * root)
    low, high = jax.lax.erf(shift - root * below), jax.lax.erf(shift + root * (1 - below))
    inverted = (jax.lax.erf_inv(low + first * (high - low)) - shift) / root
    # Inversion loses its digits far out in a tail and on a nearly flat density. There an exponential from
    # the near edge is a close envelope.
    by_envelope = (shift > 1.4) | (curvature < 0.1)
    rate = jnp.maximum(slope, 1e-12)
    enveloped = -jnp.log1p(first * jnp.expm1(-rate)) / rate - below
    accepted = jnp.log(second) < -curvature * enveloped**2 / 2
    inverted = jnp.where(jnp.isfinite(inverted), inverted, jnp.nan)
    return jnp.where(by_envelope, jnp.where(accepted, enveloped, jnp.nan), inverted)


def truncated_normal(key: PRNGKeyArray, peak: Array, slope: Array, curvature: Array, precision: Any) -> Array:
    """A normal truncated to [0, 1], given by its log density's peak and its derivatives there."""
    flipped = peak > 0.5
    below = jnp.where(flipped, 1 - peak, peak)
    parameters = jnp.broadcast_arrays(*(part.astype(precision) for part in (jnp.abs(slope), curvature, below)))
    offset = _until_accepted(_attempt_offset, key, tuple(parameters), precision).astype(peak.dtype)
    return jnp.clip(peak + jnp.where(flipped, -offset, offset), 0, 1)


def batch_size(coordinates: int) -> int:
    """Draws for each compiled call: enough to spread its overhead, few enough to stay in the cache."""
    return int(2 ** np.clip(np.floor(np.log2(2**17 / coordinates)), 3 + (coordinates < 2**17), 8))
