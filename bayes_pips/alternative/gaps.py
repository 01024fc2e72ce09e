"""A normal approximation to the posterior of each action's gap, cheap enough for an agent's loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_pips.alternative.event import Event
from bayes_pips.inference.belief import Belief, Information
from bayes_pips.mdp.planning import (
    Structure,
    at_stage,
    choices,
    greedy,
    plan,
    values_ahead,
)

Cells = Float[Array, "#stage state action"]


def _gaps(known: Information, event: Event, depth: Any) -> tuple[Cells, Callable[[Cells, Cells], Cells]]:
    """Each action's gap, and its variance as a function of the reciprocals of the row and reward visits."""
    structure, layout = event.structure, event.structure.layout
    shape, rows = structure.available.shape, known.mean.transitions
    values = plan(structure, known.mean, event.followed)
    followed = 1.0 * choices(structure, greedy(values.q, event.followed))
    ahead = values_ahead(structure, values.v)
    # An outcome that was never seen has an exponential tail, which at this depth acts like extra variance.
    sign = layout.spread(1 - 2 * followed)
    mean, variance = layout.moments(rows, ahead)
    centred = sign * (ahead - layout.spread(mean))
    surprise = layout.maximum(jnp.where(rows > 0, centred / (1 + rows * layout.spread(known.row_visits)) ** 0.5, 0))
    row_noise = variance + depth * surprise**2 / known.row_visits
    # Rewards that come with the transition are known, and are in the rows' noise.
    noises = (row_noise, known.reward_noise)[: 1 + (structure.payoffs is None)]
    moves = _moves(structure, rows)
    own_moves = (followed[..., None] * moves).sum(2)
    changes = moves - own_moves[:, :, None]

    def variances(*shares: Cells) -> Cells:
        staged = [noise * share for noise, share in zip(noises, shares, strict=False) if len(share) == shape[0]]
        total: Any = _staged_variances(sum(staged), followed, own_moves, changes) if staged else 0
        for noise, share in zip(noises, shares, strict=False):
            if len(share) < shape[0]:
                loadings = _shared_loadings(jnp.broadcast_to(jnp.sqrt(noise), shape), followed, own_moves, changes)
                total += (loadings**2 * share.ravel()).sum(-1)
        return total

    return jnp.maximum(values.v[..., None] - values.q, 0), variances


def deviation_costs(belief: Belief, event: Event) -> Cells:
    """z = gap²/(2·variance), which is near −log Pr(the action is better than the policy's)."""
    known = belief.information(1.0)
    if 1 < len(known.row_visits) < len(event.policy):
        # The last stage's rows affect nothing, so any will do.
        rows, visits = (jnp.concatenate([part, part[-1:]]) for part in (known.mean.transitions, known.row_visits))
        known = known._replace(mean=known.mean._replace(transitions=rows), row_visits=visits)
    gaps, variances = _gaps(known, event, 0.0)
    return gaps**2 / jnp.maximum(2 * variances(1 / known.row_visits, 1 / known.reward_visits), 1e-300)


def gap_information(known: Information, event: Event, depth: Array) -> tuple[Cells, Array]:
    """How much one more visit to each cell would lower log Pr(Alt), for ε = 0, and a rough −log Pr(Alt).

    A visit raises a deviation's cost z by the KL divergence to the likeliest MDP that makes it. This averages
    those divergences with weights ∝ exp(−z). `depth` is the last such −log Pr(Alt).
    """
    gaps, variances = _gaps(known, event, depth)
    visits = (known.row_visits, known.reward_visits)
    variance, pull_back = jax.vjp(variances, *(1 / count for count in visits))
    uncertain = event.deviations & (variance > event.threshold**2)
    variance = jnp.where(uncertain, variance, 1)
    costs = gaps**2 / (2 * variance)
    least = jnp.where(uncertain, costs, jnp.inf).min()
    weights = jnp.where(uncertain, jnp.exp(least - costs), 0)
    slopes = pull_back(weights / jnp.maximum(weights.sum(), 1) * (costs + 0.5) / variance)
    information: Any = sum(slope / (count * (count + 1)) for slope, count in zip(slopes, visits, strict=True))
    return jnp.broadcast_to(jnp.maximum(information, 0), gaps.shape), jnp.where(uncertain.any(), least, 0)


def _moves(structure: Structure, rows: Array) -> Float[Array, "#stage state action state"]:
    """The chance of going on in each next state."""
    if structure.continuation is not None:
        rows = rows * structure.continuation
    return structure.layout.by_next_state(rows, len(structure.initial))


def _staged_variances(noise: Any, followed: Cells, own_moves: Array, changes: Array) -> Cells:
    """With independent noise in every cell, through the covariance C of the policy's values."""
    own_noise, states = (followed * noise).sum(-1), followed.shape[1]

    def step(covariance: Array, stage: Array) -> tuple[Array, Array]:
        moves = at_stage(own_moves, stage)
        return moves @ covariance @ moves.T + jnp.eye(states) * at_stage(own_noise, stage), covariance

    later = jax.lax.scan(step, jnp.zeros((states, states)), jnp.arange(len(followed)), reverse=True)[1]
    return noise + own_noise[..., None] + (jnp.einsum("hsai,hij->hsaj", changes, later) * changes).sum(-1)


def _shared_loadings(scale: Cells, followed: Cells, own_moves: Array, changes: Array) -> Array:
    """How each gap moves with the noise of each (state, action), when that is the same noise at every stage."""
    _, states, actions = scale.shape
    direct = scale[..., None] * jnp.eye(states * actions).reshape(states, actions, -1)
    own = (followed[..., None] * direct).sum(2)

    def step(loadings: Array, stage: Array) -> tuple[Array, Array]:
        return at_stage(own, stage) + at_stage(own_moves, stage) @ loadings, loadings

    later = jax.lax.scan(step, jnp.zeros_like(own[0]), jnp.arange(len(own)), reverse=True)[1]
    return direct - own[:, :, None] + jnp.einsum("hsai,hix->hsax", changes, later)
