"""Functions as JAX traced them: fixed once and for all, and compared by what they compute."""

from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun


def _constants(value: Any) -> Iterator[Any]:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        # The two are one class in later releases of JAX.
        body = getattr(value, "jaxpr", value)
        steps = ([*step.invars, *step.params.values()] for step in body.eqns)
        yield from _constants([*getattr(value, "consts", ()), *body.outvars, *steps])
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _constants(entry)
    elif isinstance(value, Literal):
        yield value.val
    elif hasattr(value, "__array__"):
        yield value


def digest_of(text: str, jaxpr: ClosedJaxpr) -> str:
    """Of a program's text and of the arrays that it closes over at any depth, which the text may leave out."""
    digest = sha256(text.encode())
    for constant in _constants(jaxpr):
        digest.update(plain_array(constant).tobytes())
    return digest.hexdigest()[:24]


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def plain_array(leaf: Any) -> np.ndarray:
    """A NumPy array, also of a random key."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


class Frozen:
    """A function of one array, as it is now. Later changes to the variables that it reads do not reach it."""

    def __init__(self, function: Callable[[Any], Any], example: Any) -> None:
        def flat(argument: Any) -> list[Any]:
            leaves, self._outputs = jax.tree.flatten(function(argument))
            return leaves

        traced = jax.make_jaxpr(flat)(example)
        self._jaxpr = ClosedJaxpr(traced.jaxpr, [part if is_key(part) else np.array(part) for part in traced.consts])

    def __call__(self, argument: Any) -> Any:
        return jax.tree.unflatten(self._outputs, jaxpr_as_fun(self._jaxpr)(argument))

    def digest(self) -> str:
        return digest_of(f"{self._jaxpr} {self._outputs}", self._jaxpr)


def is_constant(value: Any) -> bool:
    """Whether a pytree depends on nothing that is being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
