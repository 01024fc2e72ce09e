"""How many posterior draws it takes to find an alternative to an agent's answer."""

from itertools import product

import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.agents.challengers import RejectionChallenger, Tries
from bayes_pips.agents.pips import PIPS
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.probability import estimate, prepare
from bayes_pips.experiments.records import mdp_of, recorded_statistics
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import read_model
from bayes_pips.inference.posterior import posterior_of
from bayes_pips.inference.samplers import random_key
from bayes_pips.io.visited import CELL, RUN
from bayes_pips.precision import compiled, in_float64

# With PIPS's η_t, and with η = 1.
POSTERIORS = ("inflated", "plain")
_GOAL = Goal(0.15)


@compiled()
def _reject(knowledge: Knowledge, eta: Array, event: Event, key: PRNGKeyArray) -> Tries:
    return RejectionChallenger().draw((), knowledge, eta, event, eta, key)[2]


@in_float64
def resampling_cost(runs: xr.Dataset) -> xr.Dataset:
    """`log_draws`, the log of the expected number, under the paper's prior at each checkpoint of `simulate`'s runs.

    The number is geometric, so its mean is 1/Pr(Alt), which can be estimated far beyond what can be counted. As a
    check, `counted_draws` is from one real rejection loop on the inflated posterior, which is `capped` or not.
    """
    mdp = mdp_of(runs)
    model, coords = read_model(None, mdp.problem), {dim: runs[dim].to_numpy() for dim in RUN}
    policies = runs["policy"].transpose(*RUN, *CELL[:2]).to_numpy()
    shape = policies.shape[:3]
    log_draws, reliable, tries = np.zeros((*shape, 2)), np.zeros((*shape, 2), bool), np.zeros((2, *shape))
    for index, plain in product(np.ndindex(shape), (0, 1)):
        seed, episode = coords["seed"][index[1]], coords["episode"][index[2]]
        generator = np.random.default_rng([seed, episode, plain])
        eta = 1.0 if plain else float(episode + 1) ** -PIPS.inflation
        statistics = recorded_statistics(runs.isel(dict(zip(RUN, index, strict=True))), mdp.problem)
        posterior = posterior_of(statistics, model, mdp.likelihood_std, eta)
        found = estimate(posterior, policies[index], 0.0, _GOAL, generator)[0]
        log_draws[*index, plain], reliable[*index, plain] = -found.log_prob, not found.doubt
        if not plain:
            event = prepare(posterior.knowledge, eta, policies[index], 0.0, True, None)[1]
            tries[:, *index] = _reject(posterior.knowledge, eta, event, random_key(generator))
    estimates = {"log_draws": log_draws, "reliable": reliable}
    return xr.Dataset(
        {name: ((*RUN, "posterior"), values) for name, values in estimates.items()}
        | {"counted_draws": (RUN, tries[0]), "capped": (RUN, tries[1] > 0)},
        coords | {"posterior": list(POSTERIORS)},
    )


def counted_over_expected(cost: xr.Dataset) -> tuple[float, float]:
    """The real draws for each alternative found, in units of the estimated 1/Pr(Alt), with its standard error.

    Right estimates give 1. A capped loop adds its draws and no alternative, so the cap does not bias this.
    """
    found = float((~cost["capped"].astype(bool)).sum()) or np.nan
    ratio = float((cost["counted_draws"] * np.exp(-cost["log_draws"].sel(posterior=POSTERIORS[0]))).sum()) / found
    return ratio, ratio / found**0.5
