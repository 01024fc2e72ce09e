"""Whether the data contradict the best fit that a model can give, and where: a test of deviance."""

import jax
import numpy as np
from jaxtyping import Array
from scipy.special import chdtrc

from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.problem import Labels
from bayes_pips.precision import compiled

# Levels for each of two tests, of all the cells together and of the worst. A false alarm at the first only delays a
# certificate, so it can be high enough to catch a misfit early. The second is for calling the model wrong.
_SUSPECT, _CONTRADICTED = 0.01, 1e-3


@compiled()
def _deviances(knowledge: Knowledge, fit: Parameters) -> tuple[tuple[Array, Array], ...]:
    """For the rows and then for the rewards: twice the log likelihood ratio of each, and its degrees of freedom."""
    seen, row_visits, reward_visits = knowledge.empirical(), knowledge.row_visits, knowledge.rewards.visits
    rows = knowledge.divergence(seen, seen._replace(transitions=fit.transitions), 1e-300)[: len(row_visits)]
    rewards = knowledge.divergence(seen, seen._replace(rewards=fit.rewards), 1e-300)[: len(reward_visits)]
    freedom = (row_visits * rows > 0) * (knowledge.layout.total(knowledge.concentration > 0) - 1)
    return (2 * row_visits * rows, freedom), (2 * reward_visits * rewards, 1 * (reward_visits > 0))


def misfit(knowledge: Knowledge, fit: Parameters, labels: Labels) -> str:
    """A clause that names the cell that the fit explains worst, or "" if chance can explain them all."""
    parts = jax.device_get(_deviances(knowledge, fit))
    deviances, freedoms = (np.concatenate([part[column].ravel() for part in parts]) for column in (0, 1))
    tested = freedoms > 0
    tails = np.where(tested, chdtrc(np.maximum(freedoms, 1), deviances), 1)
    chance = min(tails.min() * max(tested.sum(), 1), chdtrc(max(freedoms.sum(), 1), deviances[tested].sum()))
    if chance >= _SUSPECT:
        return ""
    worst = np.arange(len(deviances)) == np.lexsort((-deviances, tails))[0]
    rows, rewards = np.split(worst, [parts[0][0].size])
    if rows.any():
        where = f"the next states at {labels.first(rows.reshape(parts[0][0].shape))} are not those that it predicts"
    else:
        cell = rewards.reshape(parts[1][0].shape)
        seen, predicted = (float(np.asarray(side.rewards)[cell][0]) for side in (knowledge.empirical(), fit))
        where = f"the mean reward at {labels.first(cell)} is {seen:.3g}, and its best fit has {predicted:.3g}"
    return f"the data {'contradict' if chance < _CONTRADICTED else 'cast doubt on'} the prior's model: {where}"
