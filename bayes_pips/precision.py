"""64-bit arithmetic, scoped to a call so that importing the package changes no JAX setting."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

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
