"""How the package runs JAX. Every setting is scoped to a call, so importing it changes none."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_float64(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` in 64-bit mode. The mode belongs to a thread, so each worker needs this too."""

    @functools.wraps(function)
    def scoped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return scoped


def compiled(**jit_options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a job on small arrays.

    Splitting one operation over cores, or handing it to a matrix library, costs more than it saves on these.
    The cores share out whole jobs instead. XLA ignores the name of a pass that it does not have.
    """
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner,dot-library-rewriter"}
    return functools.partial(jax.jit, compiler_options=options, **jit_options)
