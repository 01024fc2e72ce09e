"""Pr(Alt) for a posterior that is conjugate given its hyperparameters: a tilted mixture for each draw of those."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jaxtyping import Array
from scipy.special import logsumexp

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.importance import Batches, Goal, counting_batches, tilting_batches
from bayes_pips.alternative.weights import Estimate, Reservoir, judge_weights
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.draws import Draws
from bayes_pips.inference.sampled import CollapsedPosterior, spread_over
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import CollapsedTarget
from bayes_pips.precision import compiled

_HYPER_DRAWS = 256
# Below this share of effective hyperparameter draws, Alt's mass lies in their tails.
_EVEN = 0.2


@compiled()
def _given(target: CollapsedTarget, position: Array) -> Belief:
    return target.evaluate(position)[2].belief(target.eta, every_row=True)


@compiled()
def _decode(target: CollapsedTarget, rows: Array) -> dict[str, Array]:
    def one(row: Array) -> dict[str, Array]:
        _, values, conditional = target.evaluate(row[: target.program.size])
        return values | conditional.belief(target.eta, every_row=True).parameters(row[target.program.size :])._asdict()

    return jax.vmap(one)(rows)


def by_conditioning(
    posterior: CollapsedPosterior, event: Event, goal: Goal, generator: np.random.Generator
) -> Estimate:
    """The tilts are found once, at typical hyperparameters. Each draw then weighs them under its own belief."""
    target, chains = posterior.target, posterior.chains
    positions = spread_over(chains, _HYPER_DRAWS * (1 + goal.keep // 500))
    beliefs = (_given(target, position) for position in positions[:: len(positions) // 8])
    share = np.mean([np.isfinite(counting_batches(belief, event)(random_key(generator), 0)[1]) for belief in beliefs])
    batches_for: Callable[[Belief], Batches] = partial(counting_batches, event=event)
    doubt = chains.doubt
    if share < 0.03:
        batches_for, search_doubt = tilting_batches(_given(target, np.median(positions, 0)), event, generator)
        doubt = doubt or search_doubt
    reservoir, means = Reservoir(goal.keep, generator), []
    for position in positions:
        points, log_weights = map(np.asarray, batches_for(_given(target, position))(random_key(generator), 0)[:2])
        reservoir.add(np.c_[np.tile(position, (len(points), 1)), points], log_weights)
        means.append(logsumexp(log_weights) - np.log(len(log_weights)))
    # Draws that share hyperparameters are dependent, so their means are the independent units.
    result = judge_weights(np.array(means), "counting" if share >= 0.03 else "tilting", doubt)
    if result.ess == 0:
        return result
    if result.ess < _EVEN * len(means):
        result = replace(result, doubt=result.doubt or "a few draws of the hyperparameters carry the probability")

    def decode(rows: np.ndarray) -> Draws:
        return jax.device_get(_decode(target, rows))

    points, log_weights = reservoir.sample()
    stderr = result.stderr * np.sqrt(max(len(means) / chains.ess, 1))
    return replace(
        result, stderr=float(stderr), draws=reservoir.draws, points=points, log_weights=log_weights, decode=decode
    )
