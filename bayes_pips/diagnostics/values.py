"""The posterior of the optimal value, of a policy's loss, and of which actions are optimal."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayes_pips.diagnostics.draws import (
    CELL,
    cell_coords,
    decisions_of,
    doubt_about,
    plan_draws,
    policy_or_recommended,
    require_posterior,
    share_stderr,
    verdict,
)
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.draws import SAMPLE
from bayes_pips.io.results import stamp


def value_posterior(
    posterior: Posterior, policy: ArrayLike | None = None, *, draws: int = 4000, seed: int = 0
) -> xr.DataTree:
    """Draws of `optimal_value` (V*), `policy_value` (V^π) and `loss` (V* − V^π), from the start distribution.

    They are in a `posterior` group, and the policy, by default the recommended one, is in `constant_data`.
    """
    require_posterior(posterior, "value_posterior")
    actions = policy_or_recommended(posterior, policy)
    sampled = posterior.sample(draws, seed)
    values = values_of(posterior, sampled, actions)
    values.attrs.update(method=posterior.method, eta=posterior.eta, **verdict(doubt_about(sampled)))
    problem = posterior.problem
    coords = {dim: problem.coords[dim] for dim in problem.objective.policy_dims}
    return xr.DataTree.from_dict(
        {
            "/": xr.Dataset(attrs=stamp("values")),
            "posterior": values,
            "constant_data": xr.Dataset({"policy": problem.labelled_policy(actions)}, coords),
        }
    )


def values_of(posterior: Posterior, draws: xr.DataTree, policy: np.ndarray) -> xr.Dataset:
    plans = plan_draws(posterior, draws, policy, decisions_of(posterior, policy).rounding)
    loss, signed = plans.losses.sum((-2, -1)), posterior.problem.objective.signed
    columns = {"optimal_value": signed(plans.value), "policy_value": signed(plans.value - loss), "loss": loss}
    return xr.Dataset(
        {name: (SAMPLE, column) for name, column in columns.items()},
        {dim: draws["posterior"][dim].to_numpy() for dim in SAMPLE},
    )


def optimal_actions(posterior: Posterior, *, draws: int = 4000, seed: int = 0) -> xr.Dataset:
    """The `probability` that each action is optimal at each (stage, state), with its `stderr`.

    Tied actions are all optimal, so a decision's probabilities can add up to more than 1. An unavailable action
    has probability 0. Where no policy can meet a decision, as after termination, they are NaN. This counts
    draws: for probabilities below 1/`draws`, use `doubt_map`.
    """
    require_posterior(posterior, "optimal_actions")
    policy = policy_or_recommended(posterior, None)
    decisions, available = decisions_of(posterior, policy), posterior.problem.available
    sampled = posterior.sample(draws, seed)
    optimal = plan_draws(posterior, sampled, policy, decisions.rounding).gaps == 0
    probability = optimal.mean((0, 1))
    size = optimal[..., 0, 0, 0].size if posterior.independent_draws else _effective_sizes(optimal)
    chosen_among_others = available & (available.sum(-1, keepdims=True) > 1)
    stderr = np.where(chosen_among_others, share_stderr(probability, size), 0)
    return xr.Dataset(
        {
            "probability": (CELL, np.where(decisions.possible[..., None], probability, np.nan)),
            "stderr": (CELL, np.where(decisions.possible[..., None], stderr, np.nan)),
            "visits": (CELL, posterior.statistics.visits),
        },
        cell_coords(posterior),
        stamp("optimal_actions") | verdict(doubt_about(sampled)),
    )


def _effective_sizes(indicators: np.ndarray) -> np.ndarray:
    """Each indicator's effective sample size. A constant one has none, and takes the least of the others'."""
    from arviz_stats.base import array_stats

    chains, length = indicators.shape[:2]
    varies = indicators.any((0, 1)) & ~indicators.all((0, 1))
    sizes = np.full(varies.shape, float(chains * length))
    if varies.any():
        found = array_stats.ess(indicators[:, :, varies].astype(float), chain_axis=0, draw_axis=1, method="mean")
        found = np.minimum(found, chains * length)
        sizes[:] = found.min()
        sizes[varies] = found
    return sizes
