"""The max–min behind Γ_M: an allocation of visits against the alternatives, each of which gives a linear cut."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayes_pips.mdp.discounted import PASSES_WITHOUT_HORIZON
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.solution import visit_probabilities

_FIRST_SEARCHES = 8

Allocation = Float[np.ndarray, "stage state action"]
# The stage axis has length 1 if a visit tells the same at every stage.
Cuts = Float[np.ndarray, "cut #stage state action"]


class Response(NamedTuple):
    """Some alternatives' KL divergences for each visit. `least` is the lowest total that the search found."""

    cuts: Cuts
    least: float


class Care(IntEnum):
    """How hard to look: near the known alternatives, for new ones too, or also from every cell."""

    QUICK, THOROUGH, EXHAUSTIVE = range(3)


# (allocation, relative accuracy, care) -> the alternatives that it rules out most slowly
Respond = Callable[[Allocation, float, Care], Response]
# round -> the relative width that is good enough by then
Goal = Callable[[int], float]


class Bracket(NamedTuple):
    """Bounds on the max–min. A thorough search at the `allocation` found nothing below `lower`."""

    lower: float
    upper: float
    allocation: Allocation

    def is_within(self, width: float) -> bool:
        return self.upper <= self.lower * (1 + width)

    @classmethod
    def first(cls, allocation: Allocation, respond: Respond, accuracy: float) -> tuple["Bracket", Cuts]:
        """Both ends are infinite if there is no alternative."""
        # A mode that ends just short of Alt gives no cut, and the next search takes it further.
        for _ in range(_FIRST_SEARCHES):
            cuts, least = respond(allocation, accuracy, Care.THOROUGH)
            if len(cuts) or math.isinf(least):
                return cls(least, math.inf, allocation), cuts
        raise RuntimeError(
            f"The search for Γ_M came close to alternatives, at a rate of {least:.3g}, but reached none."
        )


def policy_of(visits: Allocation) -> Allocation:
    return visits / np.maximum(visits.sum(-1, keepdims=True), 1e-300)


def even_visits(mdp: MDP) -> Allocation:
    """Those of uniformly random actions."""
    return visit_probabilities(mdp, policy_of(1.0 * mdp.staged_available))


def passes(mdp: MDP) -> int:
    """About how many passes over the transitions planning is worth."""
    return PASSES_WITHOUT_HORIZON if mdp.objective.infinite else mdp.stages
