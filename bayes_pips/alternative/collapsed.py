"""Pr(Alt) for a posterior that is conjugate given its hyperparameters: a tilted mixture for each draw of those."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jaxtyping import Array
from scipy.special import logsumexp

from bayes_pips.alternative.counting import COMMON, Batches, counting_batches
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.importance import tilting_batches
from bayes_pips.alternative.weights import MIN_EFFECTIVE_DRAWS, Estimate, Reservoir, judge_weights
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.chains import ShortChains, short_chains
from bayes_pips.inference.draws import Draws
from bayes_pips.inference.integration import disagreement
from bayes_pips.inference.sampled import CollapsedPosterior
from bayes_pips.inference.samplers import batch_size, random_key
from bayes_pips.inference.targets import CollapsedTarget
from bayes_pips.inference.unrolling import with_steps_joined
from bayes_pips.precision import compiled

_HYPER_DRAWS, _MAX_DOUBLINGS = 96, 2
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
    posterior: CollapsedPosterior, event: Event, goal: Goal, generator: np.random.Generator, previous: Estimate | None
) -> Estimate:
    """Chains that have not settled go on, twice as long each time."""
    target, states = jax.device_put(posterior.target), previous.starts if previous else None
    states = states if isinstance(states, list) else None
    for doublings in range(_MAX_DOUBLINGS + 1):
        chains = short_chains(target, 1.0, _HYPER_DRAWS * (1 + goal.keep // 250) << doublings, generator, states)
        states, is_last = chains.states, doublings == _MAX_DOUBLINGS
        if chains.doubt and not is_last:
            continue
        result, settled = _averaged_over(chains, target, event, goal, generator)
        if settled or is_last:
            break
    return replace(result, starts=states)


def _averaged_over(
    chains: ShortChains, target: CollapsedTarget, event: Event, goal: Goal, generator: np.random.Generator
) -> tuple[Estimate, bool]:
    """The tilts are found once, at typical hyperparameters. Each draw then weighs them under its own belief.

    Also says whether more draws of the hyperparameters would be no help.
    """
    positions = chains.positions.reshape(-1, chains.positions.shape[-1])
    beliefs = [_given(target, position) for position in positions[:: len(positions) // 8]]
    # The hyperparameters add most of the error, so each of their draws gets half a batch.
    size = batch_size(beliefs[0].size) // 2
    batches_for: Callable[..., Batches] = partial(counting_batches, event=event)
    share = np.mean([np.isfinite(batches_for(belief, size=size)(random_key(generator), 0)[1]) for belief in beliefs])
    doubt = chains.doubt
    if share < COMMON:
        batches_for, search_doubt = tilting_batches(_given(target, np.median(positions, 0)), event, generator)
        doubt = doubt or search_doubt
    reservoir, means = Reservoir(goal.keep, generator), []
    for position in positions:
        batch = batches_for(_given(target, position), size=size)(random_key(generator), 0)
        points, log_weights = map(np.asarray, batch[:2])
        reservoir.add(np.c_[np.tile(position, (len(points), 1)), points], log_weights)
        means.append(logsumexp(log_weights) - np.log(len(log_weights)))
    # Draws that share hyperparameters are dependent, so their means are the independent units.
    result = judge_weights(np.array(means), "counting" if share >= COMMON else "tilting", doubt)
    if result.ess == 0:
        return result, True
    if result.ess < _EVEN * len(means):
        result = replace(result, doubt=result.doubt or "a few draws of the hyperparameters carry the probability")
    shares = np.exp(np.reshape(means, chains.positions.shape[:2]) - result.log_prob)
    unmixed = disagreement(shares)
    # Successive draws are correlated, which the means of stretches of the chains allow for.
    stretches = shares.reshape(2 * len(shares), -1).mean(-1)
    stderr = max(result.stderr, float(stretches.std(ddof=1) / len(stretches) ** 0.5))
    result = replace(result, stderr=stderr, doubt=result.doubt or unmixed)

    def decode(rows: np.ndarray) -> Draws:
        return with_steps_joined(jax.device_get(_decode(target, rows)))

    points, log_weights = reservoir.sample()
    result = replace(result, draws=reservoir.draws, points=points, log_weights=log_weights, decode=decode)
    return result, not unmixed and not _EVEN * len(means) <= result.ess < MIN_EFFECTIVE_DRAWS
