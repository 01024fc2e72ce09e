"""1 − Pr(Alt), where Alt holds nearly all of the posterior, as under a confident and wrong prior.

Outside Alt every margin is negative at once. So the posterior is penalised by how far the margins are above 0, and the
penalty is raised until a good share of the draws have none. That takes steps in proportion to the root of the depth.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bayes_pips.alternative.budget import affordable_gradients
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.penalised import by_penalised_modes
from bayes_pips.alternative.penalty import by_rising_penalty
from bayes_pips.alternative.probability import prepare, pruned_question
from bayes_pips.alternative.weights import Estimate
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.posterior import on_every_site
from bayes_pips.inference.sampled import CollapsedPosterior, spread_over


def complement(
    posterior: Posterior,
    policy: np.ndarray,
    epsilon: float,
    goal: Goal,
    generator: np.random.Generator,
    known: Any,
    tied: Any,
) -> Estimate:
    """The log probability of the draws that `estimate` does not count."""
    pruned, question = pruned_question(posterior, policy, epsilon, known, tied)
    belief, event, *_ = prepare(pruned.knowledge, float(posterior.eta), *question)
    if posterior.method == "nuts":
        return by_penalised_modes(on_every_site(posterior).density(), event, generator)
    source, hyperparameters, doubt = belief, np.zeros((1, 0)), ""
    if isinstance(posterior, CollapsedPosterior):
        source, doubt = jax.device_put(posterior.target), posterior.doubt
        hyperparameters = spread_over(posterior.chains, 1000)
    found = by_rising_penalty(source, event, hyperparameters, goal, affordable_gradients(belief, event), generator)
    return replace(found, doubt=doubt or found.doubt)
