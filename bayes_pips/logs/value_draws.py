"""Policies against posterior draws of a log's MDP."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array

from bayes_pips.alternative.event import Event
from bayes_pips.logs.experience import shares
from bayes_pips.logs.fitted import FittedLog
from bayes_pips.mdp.planning import Parameters, Structure, Values, choices, evaluate_weights, plan
from bayes_pips.precision import compiled


class Contest(NamedTuple):
    """Over draws, the chance that each action beats the recommended one, that any does, and the mean excess."""

    beats: Any
    beaten: Any
    excess: Any
    regret: Any


def draw_values(log: FittedLog, reach: np.ndarray, exact: bool, draws: int) -> tuple[pd.DataFrame, np.ndarray, Contest]:
    """The draws' values, their margins in the error event among all and among tried actions, and the actions' contest.

    With ε > 0 the margin is the loss, from which ε is yet to be taken.
    """
    experience, structure = log.experience, log.structure._replace(available=log.allowed)
    visited: Any = experience.visits.any(-1)
    visited[0] |= experience.problem.initial > 0
    event = Event(structure, log.recommendation.policy, (reach > 0) & visited, log.tolerance, exact)  # type: ignore[arg-type]
    generator, columns, contest = np.random.default_rng([log.seed, 2]), [], Contest(0, 0, 0, 0)
    # The behaviour is known only through its counts. One that ignores the stage has a single set of them.
    counts, available = experience.behaviour, experience.problem.available
    counts = counts if experience.by_stage or (counts != counts[0]).any() else counts[:1]
    seen = counts[counts > 0]
    for parameters, initial, wanted in log.batches(draws):
        behaviour = np.zeros((len(wanted), *counts.shape))
        behaviour[:, counts > 0] = generator.gamma(seen, size=(len(wanted), len(seen))) + 1e-300
        behaviour = np.broadcast_to(shares(behaviour), (len(wanted), *available.shape))
        found, sums = _against_draws(event, log.tried, parameters, initial, behaviour, wanted)
        columns.append(np.asarray(found)[wanted])
        contest = Contest(*(before + np.asarray(more) / draws for before, more in zip(contest, sums, strict=True)))
    values = np.concatenate(columns)
    return pd.DataFrame(values[:, :4], columns=["optimal", "tried", "recommended", "behaviour"]), values[:, 4:], contest


@compiled()
def _against_draws(
    event: Event, tried: Array, parameters: Parameters, initial: Array, behaviour: Array, wanted: Array
) -> tuple[Array, Contest]:
    def one(parameters: Parameters, initial: Array, behaviour: Array) -> tuple[Array, Array]:
        structure = event.structure._replace(initial=initial)
        events = [replace(event, structure=structure._replace(available=own)) for own in (structure.available, tried)]
        masks = [
            structure.available,
            tried,
            choices(structure, event.policy),
            *(own.followed for own in events if own.exact),
        ]
        q, v = jax.vmap(lambda allowed: plan(structure, parameters, allowed))(jnp.stack(masks))
        plans = list(map(Values, q, v))
        followed = plans[3:] or [plans[2]] * 2
        margins = [own.margin_between(*sides) for own, *sides in zip(events, plans, followed, strict=False)]
        logged = evaluate_weights(structure, parameters, behaviour).v[0]
        lead = q[0] - jnp.take_along_axis(q[0], event.policy[..., None], -1)
        values = jnp.stack([*(v[:3, 0] @ initial), logged @ initial, *margins])
        return values, jnp.where(structure.available & (lead > event.threshold), lead, 0)

    values, lead = jax.vmap(one)(parameters, initial, behaviour)
    lead = jnp.where(wanted[:, None, None, None], lead, 0)
    return values, Contest(*(part.sum(0) for part in (lead > 0, lead.max(-1) > 0, lead, lead.max(-1))))


def policy_draws(log: FittedLog, policies: np.ndarray, draws: int) -> np.ndarray:
    """The values `(policy, draw)` of some action probabilities, in the draws of `draw_values`."""
    batches = log.batches(draws)
    return np.concatenate(
        [np.asarray(_values(log.structure, policies, *batch))[wanted] for *batch, wanted in batches]
    ).T


@compiled()
def _values(structure: Structure, policies: Array, parameters: Parameters, initial: Array) -> Array:
    def one(parameters: Parameters, initial: Array) -> Array:
        return jax.vmap(lambda weights: evaluate_weights(structure, parameters, weights).v[0] @ initial)(policies)

    return jax.vmap(one)(parameters, initial)
