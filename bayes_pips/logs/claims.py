"""What may be said of a value: the posterior's word, as far as the logged steps bear it out."""

import math
from dataclasses import dataclass

import numpy as np

from bayes_pips.checks import number
from bayes_pips.logs.one_step import Mean


def quantiles(draws: np.ndarray, level: float) -> tuple[float, float]:
    tail = (1 - number("level", level, positive=True, maximum=1)) / 2
    if tail * len(draws) < 1 - 1e-9:
        raise ValueError(f"{len(draws):,} draws cannot give a level of {level}. Lower it, or pass more draws=.")
    low, high = np.quantile(draws, [tail, 1 - tail], method="weibull")
    return float(low), float(high)


@dataclass(frozen=True, eq=False, repr=False)
class Quantity:
    """A value or a difference of values, with its posterior `draws` and its `one_step` estimate from the steps.

    It lies within `limits`. If it concerns a policy that was chosen on the log, it was scored on held-out episodes,
    and `modelled` is its value in the mean MDP. If it is `withheld`, a check of the model has failed.
    The fields are in rewards. `draws`, `value` and `interval` are in the user's `sign`.
    """

    returns: np.ndarray
    one_step: Mean
    limits: tuple[float, float]
    tolerance: float
    modelled: float | None
    withheld: bool
    sign: int

    @property
    def draws(self) -> np.ndarray:
        return self.sign * self.returns

    @property
    def value(self) -> float:
        return self.sign * self.estimate + 0.0

    @property
    def estimate(self) -> float:
        """The one-step estimate. A chosen policy's modelled value runs high, and its held-out forerunners' low."""
        value = np.clip(self.one_step.value, *self.limits)
        if self.modelled is not None:
            value = np.clip(min(self.modelled, (self.modelled + value) / 2), *self.limits)
        return float(value)

    def interval(self, level: float = 0.9) -> tuple[float, float]:
        low, high = sorted(self.sign * end + 0.0 for end in self.return_interval(level))
        return low, high

    def return_interval(self, level: float) -> tuple[float, float]:
        """One that holds both the posterior's and the one-step estimate's. If withheld, all that is possible."""
        ends = np.clip([*quantiles(self.returns, level), *self.one_step.interval(level)], *self.limits)
        low, high = np.clip([ends.min() - self.tolerance, ends.max() + self.tolerance], *self.limits)
        return self.limits if self.withheld else (float(low), float(high))

    @property
    def chance_positive(self) -> float:
        """The smaller of the posterior's chance and the one-step estimate's. NaN if withheld."""
        chances = float((self.returns > self.tolerance).mean()), self.one_step.chance_above(self.tolerance)
        return math.nan if self.withheld else min(chances)

    def __repr__(self) -> str:
        value, low, high = (
            f"{each:.4g}" if abs(each) < 9999 else f"{each:,.0f}" for each in (self.value, *self.interval())
        )
        return f"{value} ({'no interval: a check failed' if self.withheld else f'90%: {low} to {high}'})"


@dataclass(frozen=True, eq=False, repr=False)
class PolicyValue(Quantity):
    """A policy's `value` and `interval(level)`, with its `lead` over the logged behaviour, or its saving."""

    lead: Quantity

    @property
    def beats_behaviour(self) -> float:
        return self.lead.chance_positive
