"""Checks on scalar arguments, shared by every layer."""

import math
from numbers import Integral, Real


class KeywordError(ValueError):
    """A refusal that a keyword would settle. The command line names its option instead."""

    def __init__(self, before: str, keyword: str, after: str) -> None:
        super().__init__(before, keyword, after)

    def __str__(self) -> str:
        return " ".join(self.args)

    def for_command_line(self) -> str:
        before, keyword, after = self.args
        return f"{before} --{'-'.join(keyword.split('_'))} {after}"


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def number(name: str, value: object, *, positive: bool = False, maximum: float = math.inf) -> float:
    """A finite number from 0 to `maximum`; `positive` excludes 0."""
    if isinstance(value, Real) and not isinstance(value, bool):
        result = float(value)
        if math.isfinite(result) and 0 <= result <= maximum and (result > 0 or not positive):
            return result
    limits = ("above 0" if positive else "0 or more") + (f" and at most {maximum:g}" * (maximum < math.inf))
    raise ValueError(f"{name} must be a finite number, {limits}, not {value!r}.")


def error_chance(name: str, value: object) -> float:
    if (chance := number(name, value, positive=True)) >= 1:
        raise ValueError(f"{name} is the chance of an error, and must be below 1, not {value!r}.")
    return chance
