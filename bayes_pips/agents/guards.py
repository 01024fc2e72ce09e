"""What the likelihood must show, whatever the prior's weights, before the posterior's test may stop a run."""

import math
from dataclasses import replace

import jax
import numpy as np

from bayes_pips.agents.stopping import Question
from bayes_pips.alternative.budget import GRADIENTS_A_DESCENT, affordable_gradients, is_large
from bayes_pips.alternative.descent import Effort
from bayes_pips.alternative.likeliest import likeliest_alternatives
from bayes_pips.alternative.margins import Margins
from bayes_pips.alternative.modes import find_modes
from bayes_pips.inference import laplace
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.misfit import misfit
from bayes_pips.inference.posterior import on_every_site, posterior_of

# With the likelihood raised to this power, the prior has no say in which alternative is likeliest.
_LIKELIHOOD_ONLY = 1e5
# A loss of this share of the returns' range must be ruled out without the help of a model that may be wrong. That is
# asked at this δ, as a smaller one would undo what the model saves. A larger loss is ruled out far more firmly.
_GROSS_LOSS, _GROSS_DELTA = 0.125, 0.05


def likelihood_objection(question: Question, generator: np.random.Generator) -> str:
    """Why the data do not yet rule out an alternative, or ""."""
    # The data can hide a rare outcome with a chance of about exp(−ratio), in any one of the cells.
    log_cells = math.log(question.knowledge.structure.available.size)
    needed, gross_needed = (
        log_cells - math.log(delta) for delta in (question.delta, max(question.delta, _GROSS_DELTA))
    )
    if question.model.full_support:
        return _too_close("an MDP in which the policy is wrong", _ratio_among_cells(question, generator), needed)
    model, std = question.model, float(question.knowledge.reward_std)
    posterior = on_every_site(posterior_of(question.knowledge, model, std, _LIKELIHOOD_ONLY))
    landscape = laplace.find_modes(density := posterior.density(), generator)
    best = max(landscape.modes, key=lambda mode: mode.log_density)
    fit = jax.tree.map(lambda part: part[0], density.parameters(best.centre[None]))
    if contradiction := misfit(posterior.knowledge, fit, model.problem.labels):
        return contradiction
    gross = question.epsilon + _GROSS_LOSS * model.problem.total_weight * float(np.ptp(model.problem.reward_range))
    unmodelled = replace(question, knowledge=_within(posterior.knowledge, model.problem.reward_range), epsilon=gross)
    rival = f"an MDP outside the prior's model, in which the policy loses over {gross:.3g},"
    if objection := _too_close(rival, _ratio_among_cells(unmodelled, generator), gross_needed):
        return objection
    found = likeliest_alternatives(Margins(density, question.prepared()[1]), landscape, generator)
    return _too_close("an MDP in which the policy is wrong", found.least / _LIKELIHOOD_ONLY, needed)


def _ratio_among_cells(question: Question, generator: np.random.Generator) -> float:
    belief, event, empty, _ = question.prepared(_LIKELIHOOD_ONLY)
    if empty:
        return math.inf
    effort = Effort.thorough(event)
    if is_large(belief, event) and not event.exact:
        descents = affordable_gradients(belief, event) // (4 * GRADIENTS_A_DESCENT)
        effort = Effort.among_many(descents, 3e-3)._replace(sweep=True, longest_sweep=descents, patiences=2)
    return float(np.min(find_modes(belief, event, generator, effort).modes.cost)) / _LIKELIHOOD_ONLY


def _within(knowledge: Knowledge, reward_range: tuple[float, float]) -> Knowledge:
    """With each mean reward held to the declared range, or to its sample mean if that is beyond."""
    low, high = knowledge.reward_low, knowledge.reward_low + knowledge.reward_width
    seen = np.where(knowledge.rewards.visits > 0, knowledge.empirical().rewards, np.mean(reward_range))
    low, high = np.clip([np.minimum(seen, reward_range[0]), np.maximum(seen, reward_range[1])], low, high)
    return replace(knowledge, reward_low=low, reward_width=high - low)


def _too_close(rival: str, ratio: float, needed: float) -> str:
    if ratio >= needed:
        return ""
    found = f"the log likelihood ratio is {ratio:.1f}, and must reach {needed:.1f}"
    return f"{rival} explains the data almost as well: {found}"
