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
    """`jax.jit` for a job that keeps to one core. The arrays are small, so the cores share out whole jobs."""
    serial = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return functools.partial(jax.jit, compiler_options=serial, **jit_options)
