"""How the package runs JAX. Every setting is scoped to a call, so importing it changes none."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from bayes_pips.memory import calls, require_memory
from bayes_pips.progress import report_step

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_float64(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` in 64-bit mode, and count its memory. The mode belongs to a thread, so workers need this too."""

    @functools.wraps(function)
    def scoped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.enable_x64(True), calls:
            return function(*args, **kwargs)

    return scoped


class _Compiled:
    """A jitted function that refuses arguments for which its arrays would not fit in memory.

    The check takes tens of microseconds, which `unchecked` saves a caller who repeats the same shapes.
    """

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        # Splitting one operation over cores, or handing it to a matrix library, costs more than it saves on small
        # arrays, and so does running operations side by side. The cores share out whole jobs instead. XLA ignores
        # the name of a pass that it does not have.
        options = {
            "xla_disable_hlo_passes": "cpu-parallel-task-assigner,dot-library-rewriter",
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        }
        self.unchecked = jax.jit(function, compiler_options=options, **jit_options)
        self._static, self._memory = jit_options.get("static_argnums"), dict[int, int]()
        functools.update_wrapper(self, function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unchecked, name)

    def memory(self, *args: Any, **kwargs: Any) -> int:
        """The bytes that a call allocates. A later call finds the compilation in JAX's cache."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        static = None if self._static is None else args[self._static]
        shapes = hash((structure, static, *(getattr(leaf, "shape", None) for leaf in leaves)))
        if shapes not in self._memory:
            # Compiling takes memory too, so the count starts here at the latest.
            calls.held()
            sizes = self.trace(*args, **kwargs).lower().compile().memory_analysis()
            copied = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray))
            self._memory[shapes] = sizes.temp_size_in_bytes + sizes.output_size_in_bytes + copied
        return self._memory[shapes]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        report_step()
        remedy = "Declare the prior's support, share its stages, merge states, or shorten the horizon."
        require_memory(self.memory(*args, **kwargs), "One step of this calculation", remedy)
        return self.unchecked(*args, **kwargs)


def compiled(**jit_options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit`, with a check of the memory that its arguments need."""
    return functools.partial(_Compiled, **jit_options)
