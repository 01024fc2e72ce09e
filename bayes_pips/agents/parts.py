"""The base of agents, their parts and stopping rules: frozen settings that compiled code can take."""

from dataclasses import dataclass, fields
from functools import cache
from typing import Any, dataclass_transform

import jax

from bayes_pips.inference.model import describe


@cache
def _layout(part: Any) -> tuple[list[str], list[str]]:
    """The fixed and the traced fields. Read on first use, as a class sent to a worker gets its fields late."""
    options = [option for option in fields(part) if option.name not in ("prior", "likelihood")]
    fixed = [option.name for option in options if option.type in (int, bool, str, "int", "bool", "str")]
    return fixed, [option.name for option in options if option.name not in fixed]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Part:
    """Settings for compiled code. A subclass becomes a frozen dataclass and a pytree.

    Fields declared as int, bool or str are compiled in. The others, such as floats and other parts, are traced,
    so changing them does not recompile. A prior stays behind: compiled code sees only its posterior.
    """

    def __init_subclass__(cls) -> None:
        declared: Any = dataclass(frozen=True, kw_only=True, repr=False)(cls)

        def flatten(part: Part) -> tuple[list[Any], tuple[Any, ...]]:
            fixed, traced = _layout(declared)
            return [getattr(part, name) for name in traced], tuple(getattr(part, name) for name in fixed)

        def unflatten(fixed_values: Any, traced_values: Any) -> Part:
            # Skipping __init__ keeps validation away from tracers.
            part, (fixed, traced) = object.__new__(cls), _layout(declared)
            for name, value in zip(fixed + traced, (*fixed_values, *traced_values), strict=True):
                object.__setattr__(part, name, value)
            return part

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def _check(self, name: str, check: Any, **limits: Any) -> None:
        """Validate a field, and keep it in the type that the check returns."""
        object.__setattr__(self, name, check(name, getattr(self, name), **limits))

    def __repr__(self) -> str:
        shown = {name: describe(value) if name == "prior" else repr(value) for name, value in vars(self).items()}
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in shown.items())})"
