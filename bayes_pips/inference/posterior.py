"""Making a posterior: from a user's statistics, or from an agent's knowledge."""

from dataclasses import replace

import numpy as np

from bayes_pips.checks import number, whole_number
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.closed_form import ConjugatePosterior
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import Model, read_model
from bayes_pips.inference.priors import Prior, paper
from bayes_pips.inference.sampled import CollapsedPosterior, RewardPosterior, SampledPosterior
from bayes_pips.mdp.statistics import Statistics

_PATHS = {path.method: path for path in (ConjugatePosterior, CollapsedPosterior, SampledPosterior)}


def posterior_of(
    data: Statistics | Knowledge, model: Model, reward_std: float, eta: float = 1.0, seed: int = 0
) -> Posterior:
    """Without checks."""
    rows_apart = model.method == "nuts" and model.hyperparameters is not None
    return (RewardPosterior if rows_apart else _PATHS[model.method])(data, model, float(reward_std), eta, seed)


def on_every_site(posterior: Posterior) -> SampledPosterior:
    """The same posterior with no shortcut, over the coordinates of all its prior's latent sites."""
    model = posterior.read
    if model.program is None:
        model = read_model(model.prior, model.problem, posterior.likelihood, "nuts")
    return SampledPosterior(posterior.data, model, posterior.reward_std, posterior.eta, posterior.seed)


def posterior(
    statistics: Statistics,
    prior: Prior | None = None,
    *,
    reward_std: float | None = None,
    eta: float = 1.0,
    likelihood: str = "gaussian",
    method: str = "auto",
    seed: int = 0,
) -> Posterior:
    """The posterior, with the likelihood raised to the power `eta` (η).

    Args:
        prior: A NumPyro model. By default the paper's.
        reward_std: σ. By default the problem's own, or else the spread that `reward_squares` show.
        likelihood: "gaussian", "unknown_variance", or "bernoulli" for rewards at the two ends of the range.
        method: "nuts" samples every site, even where a shortcut exists.
        seed: For the chains of a sampled posterior.

    Note:
        An unknown σ is log-normal, with a quarter of the range as its median and a log standard deviation of 2, unless
        the prior has a site `reward_std`. A transition outside the support is an error. So is a sample mean six
        standard errors outside the range.

        NUTS runs four chains, and doubles them up to 4,096 draws until R-hat is at most 1.02 and the effective size 200
        in every coordinate. If that fails, or 1% of the trajectories diverge, `doubt` says so. With up to 64
        coordinates the modes are sought first. If there are several, the draws are tempering's particles, as a chain
        cannot weigh them.
    """
    if not isinstance(statistics, Statistics):
        raise ValueError(
            f"posterior takes Statistics, as from Statistics.from_counts, not {type(statistics).__name__}."
        )
    eta, seed = number("eta", eta, positive=True, maximum=1), whole_number("seed", seed, 0)
    if statistics.stationary and prior is None:
        prior = paper(shared_stages=True)
    problem, largest = statistics.problem, float(np.abs(statistics.reward_means).max())
    if largest > np.abs(problem.reward_range).max():
        # A power of ten lets like data share their compiled code.
        problem = replace(problem, extent=10.0 ** np.ceil(np.log10(largest)))
    model = read_model(prior, problem, likelihood, method)
    shared_rewards = model.cells.knows_rewards or len(model.cells.reward_low) == 1
    if statistics.stationary and not (len(model.cells.concentration) == 1 and shared_rewards):
        raise ValueError("This log has no stages, so the prior must share them: give it shared_stages=True.")
    model.cells.require_support(statistics.counts, model.problem, "the data contain it")
    if reward_std is not None:
        reward_std = number("reward_std", reward_std, positive=True)
    model.family.require_data(statistics)
    if not model.family.has_noise:
        reward_std = float(np.ptp(model.problem.reward_range)) / 2
    elif model.learns_noise:
        reward_std = statistics.pooled_reward_std()
        if statistics.reward_squares is None or (reward_std is None and statistics.visits.max() > 1):
            raise ValueError("Learning the rewards' variance needs reward_squares that show some spread within a cell.")
        reward_std = reward_std or float(np.ptp(model.problem.reward_range))
    reward_std = reward_std or model.problem.reward_std or statistics.pooled_reward_std()
    if reward_std is not None:
        model.cells.require_plausible_means(statistics, reward_std)
    elif not model.cells.knows_rewards:
        raise ValueError(
            "The rewards' standard deviation is unknown, and the statistics show no spread to estimate it from. "
            "Pass reward_std=, or give the statistics reward_squares, or give the prior known_rewards."
        )
    return posterior_of(statistics, model, reward_std or 1.0, eta, seed)
