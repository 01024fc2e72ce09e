"""How accurate an estimate must be, and how many draws that takes."""

import math
from typing import NamedTuple

from bayes_pips.alternative.budget import affordable_gradients
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.weights import Estimate
from bayes_pips.inference.belief import Belief

_MAX_DRAWS_PER_EFFECTIVE = 30


class Goal(NamedTuple):
    """The standard error to aim for, and how many draws given Alt to keep.

    If all that is asked is on which side of a `limit` the log probability lies, a larger error may do. An estimate in
    doubt gets no second attempt if it is below `give_up`.
    """

    stderr: float
    keep: int = 0
    limit: float = math.nan
    give_up: float = -math.inf

    def is_met(self, result: Estimate) -> bool:
        return result.stderr <= self.stderr or abs(result.log_prob - self.limit) > 4 * result.stderr

    @property
    def effective_draws(self) -> float:
        return max(0.5 / self.stderr**2, 2 * self.keep)

    def gradients(self, belief: Belief, event: Event) -> float:
        """The budget for annealing, which grows with the draws to keep."""
        return affordable_gradients(belief, event) * (1 + self.keep / 500)

    def draws(self, efficiency: float, affordable: float) -> int:
        """No more than are `affordable`, unless they are to be kept."""
        efficiency = max(efficiency, 1 / _MAX_DRAWS_PER_EFFECTIVE)
        wanted = min(max((1 - efficiency) / self.stderr**2, 256) / efficiency, affordable)
        return int(max(wanted, 3 * self.keep / efficiency))
