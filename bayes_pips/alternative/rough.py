"""A quick estimate of log Pr(Alt), by which a stopping rule knows when a careful one is worth making."""

import numpy as np

from bayes_pips.alternative.counting import Pilot
from bayes_pips.alternative.descent import Effort
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.importance import AdaptiveMixture
from bayes_pips.alternative.mean_field import from_centre
from bayes_pips.alternative.modes import find_modes
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.samplers import random_key

_STEPS = 24
# A mean-field tilt's cost is seldom further than this below −log Pr.
_MEAN_FIELD_ALLOWANCE = 2.5


def rough_log_prob(belief: Belief, event: Event, limit: float, generator: np.random.Generator) -> float:
    """A quick estimate that errs low if anything. It spends more only while it may be below `limit`."""
    pilot = Pilot(belief, event, generator, 32)
    if pilot.hits > 2 and (counted := float(np.log(pilot.share))) > limit + 2:
        return counted
    if pilot.favours_annealing():
        return -float(from_centre(belief, event, _STEPS, generator).cost) - _MEAN_FIELD_ALLOWANCE
    modes = find_modes(belief, event, generator, Effort.rough()).modes
    log_weights = AdaptiveMixture(belief, event, modes, generator).batches(belief)(random_key(generator), 0)[1]
    # Leaving out the heaviest draw keeps one lucky weight from deciding.
    return float(np.logaddexp.reduce(np.sort(log_weights)[:-1]) - np.log(len(log_weights)))
