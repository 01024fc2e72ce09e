"""Calling SciPy's sparse routines from compiled code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array


def on_host(function: Callable[..., np.ndarray], entries: Array, rows: Array, columns: Array, vector: Array) -> Array:
    """`function` of a listed matrix and a vector, in double precision. It gives another such vector."""

    def in_place(*arrays: Array) -> Array:
        """On a CPU, `pure_callback` would wait for a copy by the very threads that are waiting for it."""

        def call(_: Any, result: Any, *buffers: Any) -> None:
            np.asarray(result)[...] = function(*map(np.asarray, buffers))

        return buffer_callback(call, jax.ShapeDtypeStruct(vector.shape, float), vmap_method="sequential")(*arrays)

    def by_copy(entries: Array, rows: Array, columns: Array, vector: Array) -> Array:
        """A callback's thread may not be in 64-bit mode, so doubles travel as pairs of words."""

        def call(indices: Any, words: Any) -> np.ndarray:
            entries, vector = (np.array(part).view(float)[:, 0] for part in words)
            return function(entries, *map(np.asarray, indices), vector).view(np.uint32).reshape(-1, 2)

        words = [jax.lax.bitcast_convert_type(part, jnp.uint32) for part in (entries, vector)]
        result = jax.ShapeDtypeStruct(words[1].shape, jnp.uint32)
        found = jax.pure_callback(call, result, (rows, columns), words, vmap_method="sequential")
        return jax.lax.bitcast_convert_type(found, float)

    return jax.lax.platform_dependent(entries, rows, columns, vector, cpu=in_place, default=by_copy)
