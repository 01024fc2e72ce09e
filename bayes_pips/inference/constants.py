"""Which entries of a computed array are the same whatever its input, read from the computation itself.

The function is run with NaN for every unknown number, under rules such as 0 × unknown = 0. An operation that has no
rule makes its whole result unknown, so an entry is never called constant when it is not.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array

# These give NaN wherever they read one. Each has the positions of its operands that are indices.
_CARRY_NAN: dict[str, slice] = (
    dict.fromkeys(
        "broadcast_in_dim reshape squeeze transpose slice concatenate pad rev split stack unstack tile copy "  # noqa: SIM905
        "stop_gradient reduce_sum cumsum neg abs exp log log1p sqrt square integer_pow tanh logistic".split(),
        slice(0),
    )
    | dict.fromkeys(["gather", "scatter", "scatter-add"], slice(1, 2))
    | {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}
)
_ENTRY_BY_ENTRY = {"max", "min", "eq", "ne", "lt", "le", "gt", "ge"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}


class _Value(NamedTuple):
    """An array that `varies` with the input is held as floats, whatever its own type."""

    array: Any
    varies: bool


def constant_entries(function: Callable[[Array], Array], argument: Array) -> Array:
    """The function's result, with NaN for each entry that may depend on its argument."""
    traced = jax.make_jaxpr(function)(argument)
    return jnp.asarray(_run(traced, [_Value(argument * jnp.nan, True)])[0].array, float)


def _run(closed: Any, arguments: Sequence[_Value]) -> list[_Value]:
    body = getattr(closed, "jaxpr", closed)
    constants = [_Value(constant, False) for constant in getattr(closed, "consts", ())]
    values = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> _Value:
        return _Value(variable.val, False) if isinstance(variable, Literal) else values[variable]

    for step in body.eqns:
        values.update(zip(step.outvars, _apply(step, [read(variable) for variable in step.invars]), strict=True))
    return [read(variable) for variable in body.outvars]


def _apply(step: Any, operands: list[_Value]) -> list[_Value]:
    name, primitive = step.primitive.name, step.primitive
    if name in _CALLS:
        return _run(step.params.get("jaxpr") or step.params["call_jaxpr"], operands)
    varies = any(operand.varies for operand in operands)
    result = _partly_known(step, operands) if varies else _rerun(step, *(operand.array for operand in operands))
    if result is None:
        return [_Value(jnp.full(variable.aval.shape, jnp.nan), True) for variable in step.outvars]
    return [_Value(array, varies) for array in (result if primitive.multiple_results else [result])]


def _rerun(step: Any, *arrays: Any) -> Any:
    return step.primitive.bind(*arrays, **step.primitive.get_bind_params(step.params))


def _partly_known(step: Any, operands: list[_Value]) -> Any:
    """The result of an operation on some unknown numbers, or None if nothing can be said."""
    name = step.primitive.name
    if any(jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.extended) for variable in step.invars):
        return None
    arrays = [jnp.asarray(operand.array, float) for operand in operands]
    if name in _CARRY_NAN:
        indices = operands[_CARRY_NAN[name]]
        arrays[_CARRY_NAN[name]] = [index.array for index in indices]
        return None if any(index.varies for index in indices) else _rerun(step, *arrays)
    if name == "convert_element_type" and jnp.issubdtype(step.outvars[0].aval.dtype, jnp.floating):
        return arrays[0]
    if name == "select_n" and len(arrays) == 3:
        choice, first, second = arrays
        return jnp.where(choice == 1, second, jnp.where((choice == 0) | (first == second), first, jnp.nan))
    if name in _ENTRY_BY_ENTRY:
        return jnp.where(reduce(jnp.logical_or, map(jnp.isnan, arrays)), jnp.nan, _rerun(step, *arrays))
    if len(arrays) != 2:
        return None
    left, right = arrays
    if name in ("add", "sub"):
        # An unknown number is finite, so a logit of −∞ stays that.
        right = right if name == "add" else -right
        return jnp.where(jnp.isinf(left), left, jnp.where(jnp.isinf(right), right, left + right))
    if name == "mul":
        return jnp.where((left == 0) | (right == 0), 0, left * right)
    if name == "div":
        return jnp.where(left == 0, 0, left / right)
    if name == "dot_general":

        def product(first: Array, second: Array) -> Array:
            return jax.lax.dot_general(1.0 * first, 1.0 * second, step.params["dimension_numbers"])

        unknown = product(jnp.isnan(left), right != 0) + product(left != 0, jnp.isnan(right))
        return jnp.where(unknown > 0, jnp.nan, product(jnp.nan_to_num(left), jnp.nan_to_num(right)))
    return None
