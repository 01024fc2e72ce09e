"""Draws from the posterior given that a policy is not good enough."""

import warnings
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import softmax

from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.probability import estimate
from bayes_pips.checks import number
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.draws import Drawn
from bayes_pips.inference.resampling import systematic_resample
from bayes_pips.inference.samplers import seeded
from bayes_pips.precision import in_float64
from bayes_pips.progress import counting_steps


@in_float64
def sample_alternatives(
    posterior: Posterior, policy: ArrayLike, draws: int, *, epsilon: float = 0.0, seed: int = 0, progress: bool = True
) -> xr.DataTree:
    """Equally weighted draws in which `policy` is not ε-optimal, in a `posterior` group.

    The group's attributes give `log_prob`, `stderr`, `reliable`, and the draws' effective size `ess`, which
    allows for repeats.
    """
    actions, epsilon = posterior.problem.policy(policy), number("epsilon", epsilon)
    generator = seeded(seed)
    posterior.require_room(draws)
    with counting_steps("Sampling", progress):
        found, _ = estimate(posterior, actions, epsilon, Goal(0.05, max(draws, 1000)), generator)
    if found.log_prob == -np.inf:
        raise ValueError(
            "There are no alternatives to draw: the policy is good enough in every MDP that the prior allows."
        )
    if found.points is None or found.log_weights is None or found.decode is None:
        raise ValueError(f"No alternative could be drawn: {found.doubt}. A smaller epsilon or eta makes them likelier.")
    if found.doubt:
        warnings.warn(f"These draws may not represent the alternative set: {found.doubt}.", stacklevel=3)
    order = generator.permutation(len(found.points))
    chosen = generator.permutation(order[systematic_resample(softmax(found.log_weights[order]), draws, generator)])
    attrs: dict[str, Any] = {
        "epsilon": epsilon,
        "log_prob": found.log_prob,
        "stderr": found.stderr,
        "reliable": int(not found.doubt),
    }
    attrs |= {"doubt": found.doubt, "ess": float(min(draws**2 / (np.bincount(chosen) ** 2).sum(), found.ess))}
    return posterior.labelled(Drawn(found.decode(found.points[chosen]), 1, attrs, {}))
