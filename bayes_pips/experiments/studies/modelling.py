"""The model that a study reads from its agent's prior or from a log's choice, under what was declared of rewards."""

from dataclasses import replace

import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.experiments.studies.declarations import Declarations
from bayes_pips.inference.chosen import ChosenModel, choose_model
from bayes_pips.inference.model import Model, read_model
from bayes_pips.inference.priors import paper
from bayes_pips.mdp.logged import LogStatistics
from bayes_pips.mdp.problem import Problem


def choose_for_study(log: LogStatistics, declared: Declarations, shared_stages: bool | None) -> ChosenModel:
    """A log's rewards do not bound the means. So where a certificate can follow, an untried action may beat them."""
    chosen = choose_model(log, shared_stages=shared_stages, reward_std=declared.reward_std)
    if declared.reward_std is None or declared.mean_range is not None:
        return chosen
    ends = [*chosen.problem.reward_range, *declared.objective.default_range]
    widened = float(min(ends) - np.ptp(ends)), float(max(ends) + np.ptp(ends))
    return replace(chosen, problem=replace(chosen.problem, reward_range=widened))


def study_model(problem: Problem, declared: Declarations, agent: Agent, chosen: ChosenModel | None) -> Model:
    """Of all rewards within bounds that have one mean, those at the two bounds tell least of it (Hoeffding, 1963).

    So with bounds and no σ, the Bernoulli likelihood of the mean is safe for any rewards. A prior that is not flat
    was written for another likelihood. It keeps that, with the σ of Hoeffding's lemma.
    """
    prior, likelihood, bounds = agent.prior, agent.likelihood, declared.reward_bounds
    only_bounds = bounds is not None and declared.reward_std is None
    if chosen is not None and only_bounds:
        # What a log suggests of the rewards, such as that they are known, need not hold for all within the bounds.
        prior = paper(chosen.prior.concentration, shared_stages=len(chosen.prior.concentration) == 1)
    elif chosen is not None:
        problem = replace(problem, reward_range=chosen.problem.reward_range)
        prior, likelihood = chosen.prior, chosen.likelihood
    if bounds is not None and only_bounds:
        problem = replace(problem, reward_std=(bounds[1] - bounds[0]) / 2)
        bounded = replace(problem, reward_range=bounds)
        if likelihood == "gaussian" and _is_flat(read_model(prior, bounded)):
            problem, likelihood = bounded, "bernoulli"
    return read_model(prior, problem, likelihood)


def _is_flat(model: Model) -> bool:
    cells, (low, high) = model.cells, model.problem.reward_range
    uniform = model.is_data and cells.reward_precision is None
    return uniform and bool((cells.reward_low == low).all() and (cells.reward_high == high).all())
