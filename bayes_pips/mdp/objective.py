"""What a policy is judged by: the discount, the last state's value, and whether the user counts in costs."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayes_pips.checks import number
from bayes_pips.mdp.discounted import Discounted
from bayes_pips.mdp.planning import Structure

TerminalValues = ArrayLike | Mapping[Hashable, float] | None


@dataclass(frozen=True, eq=False)
class Objective:
    """With an `infinite` horizon, tables have one stage, which every step shares.

    The package maximises rewards, so it holds `costs`, and `terminal_values` that are costs, with the opposite sign.
    """

    discount: float = 1.0
    infinite: bool = False
    terminal_values: Float[np.ndarray, "state"] | None = None
    costs: bool = False

    @classmethod
    def of(
        cls,
        horizon: int | None,
        states: Sequence[Hashable],
        discount: float | None = None,
        terminal_values: TerminalValues = None,
        costs: bool = False,
    ) -> "Objective":
        infinite = is_infinite(horizon, discount)
        if terminal_values is not None and horizon is None:
            raise ValueError("terminal_values pay for the state after the last stage, so they need a horizon.")
        values = None if terminal_values is None else (-1 if costs else 1) * _by_state(terminal_values, states)
        return cls(float(discount or 1), infinite, values, bool(costs))

    @property
    def is_plain_sum(self) -> bool:
        return self.discount == 1 and self.terminal_values is None

    @property
    def looks_past_last_stage(self) -> bool:
        return self.infinite or self.terminal_values is not None

    @property
    def noun(self) -> str:
        return "cost" if self.costs else "reward"

    @property
    def total(self) -> str:
        """What a value is the expectation of."""
        return "discounted " * (self.discount < 1) + ("cost" if self.costs else "return")

    def signed(self, values: Any) -> Any:
        """From rewards to the user's sign, or back."""
        return 0 - values if self.costs else values

    def signed_range(self, ends: Any) -> tuple[float, float]:
        low, high = sorted(self.signed(float(end)) for end in ends)
        return low, high

    @property
    def default_range(self) -> tuple[float, float]:
        """The rewards that are 0 to 1 in the user's sign."""
        return self.signed_range((0, 1))

    def shown(self, by_stage: Any, axis: int = 0) -> Any:
        """Without the stage axis if there is no horizon."""
        return np.squeeze(by_stage, axis) if self.infinite else by_stage

    @property
    def policy_dims(self) -> tuple[str, ...]:
        return ("state",) if self.infinite else ("stage", "state")

    def steps(self, stages: int) -> float:
        """The mean length of an episode that does not terminate."""
        return 1 / (1 - self.discount) if self.infinite else stages

    def weights(self, stages: int) -> Float[np.ndarray, "stage 1 1"]:
        """What a visit at each stage counts for. Without a horizon, episodes end by chance instead."""
        return self.discount ** np.arange(stages)[:, None, None]

    def total_weight(self, stages: int) -> float:
        """The return from a reward of 1 at every step."""
        return self.steps(stages) if self.infinite else float(self.weights(stages).sum())

    def with_states(self, states: int) -> "Objective":
        """A last state that stands for an episode's end may come or go, and is worth 0."""
        if self.terminal_values is None:
            return self
        return replace(self, terminal_values=np.append(self.terminal_values, 0)[:states])

    def structure(self, *known: Any) -> Structure:
        """`known` are its fields up to `payoffs`."""
        discount: Any = None if self.discount == 1 else np.float64(self.discount)
        structure = Structure(*known)._replace(discount=discount, terminal_values=self.terminal_values)  # type: ignore[arg-type]
        return structure._replace(criterion=Discounted()) if self.infinite else structure

    def require_plain_sum(self, name: str, remedy: str) -> None:
        if self.infinite:
            raise ValueError(f"{name} is defined only for a finite horizon, and this task has none. {remedy}")
        if not self.is_plain_sum:
            raise ValueError(f"{name} is not defined for a discount or for terminal values. {remedy}")

    def in_words(self, stages: int | None) -> str:
        parts = [f"horizon {stages:,}"] if not self.infinite else []
        return ", ".join(parts + [f"discount {self.discount:.10g}"] * (self.discount < 1))

    def describe(self, stages: int | None) -> str:
        """As keywords, for a repr."""
        parts = [f"horizon={stages}"] * (not self.infinite) + [f"discount={self.discount:.10g}"] * (self.discount < 1)
        return ", ".join(parts + ["costs=True"] * self.costs)


def is_infinite(horizon: int | None, discount: float | None) -> bool:
    """Checks the discount."""
    if discount is not None and number("discount", discount, positive=True, maximum=1) == 1 and horizon is None:
        raise ValueError(
            "A discount of 1 needs a horizon, as the return has no limit. Pass horizon=, or a discount below 1."
        )
    return discount is not None and horizon is None


def _by_state(values: Any, states: Sequence[Hashable]) -> np.ndarray:
    """States that a mapping leaves out are worth 0."""
    if hasattr(values, "items"):
        positions = {str(label): index for index, label in enumerate(states)}
        given, values = {str(label): value for label, value in values.items()}, [0.0] * len(states)
        if unknown := given.keys() - positions.keys():
            raise ValueError(f"terminal_values names {min(unknown)!r}, which is not a state.")
        for label, value in given.items():
            values[positions[label]] = value
    array = np.asarray(values)
    if array.shape != (len(states),) or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(f"terminal_values must be {len(states)} finite numbers, or a mapping from states to numbers.")
    return array.astype(float)
