"""How the package runs JAX. Every setting is scoped to a call, so importing it changes none."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from bayes_pips.checks import require_program_memory

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_float64(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` in 64-bit mode. The mode belongs to a thread, so each worker needs this too."""

    @functools.wraps(function)
    def scoped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return scoped


class _Compiled:
    """A jitted function that refuses arguments for which its arrays would not fit in memory."""

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        # Splitting one operation over cores, or handing it to a matrix library, costs more than it saves on small
        # arrays. The cores share out whole jobs instead. XLA ignores the name of a pass that it does not have.
        options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner,dot-library-rewriter"}
        self._jitted = jax.jit(function, compiler_options=options, **jit_options)
        self._static, self._fitting = jit_options.get("static_argnums"), set[int]()
        functools.update_wrapper(self, function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        static = None if self._static is None else args[self._static]
        sizes = hash((structure, static, *(getattr(leaf, "shape", None) for leaf in leaves)))
        if sizes not in self._fitting:
            # The call below finds this compilation in JAX's cache.
            require_program_memory(
                self.trace(*args, **kwargs).lower().compile(),
                "One step of this calculation",
                "Declare the prior's support, share its stages, merge states, or shorten the horizon.",
            )
            self._fitting.add(sizes)
        return self._jitted(*args, **kwargs)


def compiled(**jit_options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit`, with a check of the memory that each new size of arguments needs."""
    return functools.partial(_Compiled, **jit_options)
