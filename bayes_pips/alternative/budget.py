"""How much work an estimate may take. It is counted in gradients, so that a seed repeats on any machine."""

from bayes_pips.alternative.event import Event
from bayes_pips.inference.belief import Belief

# An estimate gets about this many nanoseconds, and up to ten times that where a gradient takes longer than `_LARGE`.
_NANOSECONDS, _LARGE, _GROWTH = 2e10, 1.5e6, 0.7
# A descent to a mode takes about as long as this many gradients.
GRADIENTS_A_DESCENT = 16


def _gradient_cost(belief: Belief, event: Event) -> float:
    """Roughly, in nanoseconds on one core."""
    return len(event.policy) * (3 * belief.concentration[0].size + 4000) + 60 * belief.size + 30_000


def is_large(belief: Belief, event: Event) -> bool:
    """Whether a search for every mode, or tens of thousands of draws, would take minutes."""
    return _gradient_cost(belief, event) > _LARGE / 3


def affordable_gradients(belief: Belief, event: Event) -> int:
    cost = _gradient_cost(belief, event)
    return int(_NANOSECONDS * min(max(cost / _LARGE, 1) ** _GROWTH, 10) / cost)
