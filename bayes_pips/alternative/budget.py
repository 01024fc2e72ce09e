"""How much work an estimate may take. It is counted in gradients, so that a seed repeats on any machine."""

import math

from bayes_pips.alternative.event import Event
from bayes_pips.inference.belief import Belief
from bayes_pips.mdp.chain import DENSE_STATES

# An estimate gets about this many nanoseconds, and up to ten times that where a gradient takes longer than `_LARGE`.
_NANOSECONDS, _LARGE, _GROWTH = 2e10, 1.5e6, 0.7
# A descent to a mode takes about as long as this many gradients.
GRADIENTS_A_DESCENT = 16
# The linear solves in a gradient without a horizon.
_SOLVES = 7


def _gradient_cost(belief: Belief, event: Event) -> float:
    """Roughly, in nanoseconds on one core."""
    states, stage = len(event.structure.initial), 3 * math.prod(belief.concentration.shape[1:]) + 4000
    planning: float = len(event.policy) * stage
    if event.structure.criterion.infinite:
        solve = states**3 / 30 + 20 * states**2 if states <= DENSE_STATES else 2e6 + 2000 * states
        planning = _SOLVES * (stage + solve)
    return planning + 60 * belief.size + 30_000


def is_large(belief: Belief, event: Event) -> bool:
    """Whether a search for every mode, or tens of thousands of draws, would take minutes."""
    return _gradient_cost(belief, event) > _LARGE / 3


def affordable_gradients(belief: Belief, event: Event) -> int:
    cost = _gradient_cost(belief, event)
    return int(_NANOSECONDS * min(max(cost / _LARGE, 1) ** _GROWTH, 10) / cost)
