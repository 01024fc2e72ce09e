"""A normal approximation to the posterior of each action's gap, cheap enough for an agent's loop.

With few states the gaps' variances are exact. With many, random probes rank the deviations, and only the likeliest are
worked out, so that the cost follows the number of transitions.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.alternative.event import Deviation, Event
from bayes_pips.inference.belief import Belief, Information
from bayes_pips.mdp.chain import DENSE_STATES
from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.planning import (
    Parameters,
    Structure,
    at_stage,
    choices,
    evaluate_weights,
    greedy,
    later_values,
    outcome_values,
    plan,
    values_ahead,
)

Cells = Float[Array, "#stage state action"]

# Up to this many states, a covariance of their values costs no more than the probes.
_FEW_STATES = 32
# The probes give each variance to a quarter, and so many deviations are then worked out.
_PROBES, _CANDIDATES = 32, 16


def _row_noise(layout: Layout, known: Information, slopes: Array, depth: Any) -> Cells:
    """The variance of one step's `slopes`. A rare outcome's exponential tail acts like extra variance at this depth."""
    rows = known.mean.transitions
    mean, variance = layout.moments(rows, slopes)
    centred = (slopes - layout.spread(mean)) / (1 + rows * layout.spread(known.row_visits)) ** 0.5
    return variance + depth * layout.maximum(jnp.where(rows > 0, centred, 0)) ** 2 / known.row_visits


class _Gaps:
    """Each action's gap at the posterior mean, and the noise that one visit to each cell has in its value."""

    def __init__(self, known: Information, event: Event, depth: Any) -> None:
        structure = self._structure = event.structure
        self._rows = known.mean.transitions
        values = plan(structure, known.mean, event.followed)
        self._followed = 1.0 * choices(structure, greedy(values.q, event.followed))
        self.gaps = jnp.maximum(values.v[..., None] - values.q, 0)

        def noise(followed: Array, ahead: Array) -> Cells:
            return _row_noise(structure.layout, known, structure.layout.spread(1 - 2 * followed) * ahead, depth)

        if len(self._rows) > 1:
            row_noise = noise(self._followed, values_ahead(structure, values.v))
        else:
            # Shared rows are taken a stage at a time, so that no table is made with both axes.
            later = later_values(structure, values.v)
            row_noise = jax.lax.map(
                lambda stage: noise(self._followed[stage], outcome_values(structure, stage, later[stage]))[0],
                jnp.arange(len(later)),
            )
        # Rewards that come with the transition are known, and are in the rows' noise.
        self._noises = (row_noise, known.reward_noise)[: 1 + (structure.payoffs is None)]

    def variances(self, *shares: Cells) -> Cells:
        """As a function of the reciprocals of the row and reward visits."""
        followed, moves = self._followed, _moves(self._structure, self._rows)
        own_moves = (followed[..., None] * moves).sum(2)
        changes, pairs = moves - own_moves[:, :, None], list(zip(self._noises, shares, strict=False))
        if self._structure.criterion.infinite:
            return _stationary_variances(sum(noise * share for noise, share in pairs), followed, own_moves, changes)
        staged = [noise * share for noise, share in pairs if len(share) == len(followed)]
        total: Any = _staged_variances(sum(staged), followed, own_moves, changes) if staged else 0
        for noise, share in pairs:
            if len(share) < len(followed):
                scale = jnp.broadcast_to(jnp.sqrt(noise), followed.shape)
                total += (_shared_loadings(scale, followed, own_moves, changes) ** 2 * share.ravel()).sum(-1)
        return total

    def probed_variances(self, key: PRNGKeyArray, *shares: Cells) -> Cells:
        """The mean square of the gaps in MDPs whose rewards are the cells' noise with random signs."""
        structure = self._structure.unpaid
        scales = [(jnp.sqrt(noise * share), share.shape) for noise, share in zip(self._noises, shares, strict=False)]

        def add(total: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            keyed = zip(jax.random.split(key), scales, strict=False)
            rewards: Any = sum(scale * jax.random.rademacher(key, shape, jnp.int8) for key, (scale, shape) in keyed)
            values = evaluate_weights(structure, Parameters(self._rows, rewards), self._followed)
            return total + (values.q - values.v[..., None]) ** 2 / _PROBES, None

        return jax.lax.scan(add, jnp.zeros_like(self.gaps), jax.random.split(key, _PROBES))[0]


def _has_few_states(event: Event) -> bool:
    return len(event.structure.initial) <= (DENSE_STATES if event.structure.criterion.infinite else _FEW_STATES)


def _costs(key: PRNGKeyArray, known: Information, event: Event, depth: Any) -> Cells:
    gaps, shares = _Gaps(known, event, depth), (1 / known.row_visits, 1 / known.reward_visits)
    variances = gaps.variances(*shares) if _has_few_states(event) else gaps.probed_variances(key, *shares)
    # A tie that holds in every draw is no way into Alt.
    uncertain = event.deviations & (variances > event.exact * event.threshold**2)
    return jnp.where(uncertain, gaps.gaps**2 / (2 * variances), jnp.inf)


def deviation_costs(key: PRNGKeyArray, belief: Belief, event: Event) -> Cells:
    """z = gap²/(2·variance), which is near −log Pr(the action is better than the policy's)."""
    known = belief.information(1.0)
    if 1 < len(known.row_visits) < len(event.policy):
        # The last stage's rows affect nothing, so any will do.
        rows, visits = (jnp.concatenate([part, part[-1:]]) for part in (known.mean.transitions, known.row_visits))
        known = known._replace(mean=known.mean._replace(transitions=rows), row_visits=visits)
    return _costs(key, known, event, 0.0)


def gap_information(key: PRNGKeyArray, known: Information, event: Event, depth: Array) -> tuple[Cells, Array]:
    """How much one more visit to each cell would lower log Pr(Alt), for ε = 0, and a rough −log Pr(Alt).

    A visit raises a deviation's cost z by the KL divergence to the likeliest MDP that makes it. This averages
    those divergences with weights ∝ exp(−z). `depth` is the last such −log Pr(Alt).
    """
    visits = (known.row_visits, known.reward_visits)
    variances: Callable[..., Array]
    if _has_few_states(event):
        every = _Gaps(known, event, depth)
        gaps, possible, variances = every.gaps, event.deviations, every.variances
    else:
        gaps, possible, variances = _likeliest_gaps(key, known, event, depth)
    variance, pull_back = jax.vjp(variances, *(1 / count for count in visits))
    uncertain = possible & (variance > event.threshold**2)
    variance = jnp.where(uncertain, variance, 1)
    costs = gaps**2 / (2 * variance)
    least = jnp.where(uncertain, costs, jnp.inf).min()
    weights = jnp.where(uncertain, jnp.exp(least - costs), 0)
    slopes = pull_back(weights / jnp.maximum(weights.sum(), 1) * (costs + 0.5) / variance)
    information: Any = sum(slope / (count * (count + 1)) for slope, count in zip(slopes, visits, strict=True))
    return jnp.broadcast_to(jnp.maximum(information, 0), event.followed.shape), jnp.where(uncertain.any(), least, 0)


def _likeliest_gaps(
    key: PRNGKeyArray, known: Information, event: Event, depth: Array
) -> tuple[Array, Array, Callable[[Cells, Cells], Array]]:
    """The gaps that the probes find cheapest to close, which of them are deviations, and their exact variances."""
    costs = _costs(key, known, event, depth).ravel()
    candidates = jax.lax.top_k(-costs.astype(jnp.float32), min(_CANDIDATES, len(costs)))[1]

    def worked_out(deviation: Deviation) -> tuple[Array, Array, Array]:
        margin, gradient = event.linearise(known.mean, deviation)
        rows = _row_noise(event.structure.layout, known, gradient.transitions, depth)
        return jnp.maximum(-margin, 0), rows, known.reward_noise * gradient.rewards**2

    gaps, rows, rewards = jax.lax.map(worked_out, candidates)
    return (
        gaps,
        jnp.isfinite(costs[candidates]),
        lambda row_shares, reward_shares: jnp.tensordot(rows, row_shares, 3) + jnp.tensordot(rewards, reward_shares, 3),
    )


def _moves(structure: Structure, rows: Array) -> Float[Array, "#stage state action state"]:
    """The chance of going on in each next state, discounted."""
    if structure.discount is not None:
        rows = rows * structure.discount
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


def _stationary_variances(noise: Any, followed: Cells, own_moves: Array, changes: Array) -> Cells:
    """Without a horizon. A gap rests on its own cell, and on the policy's by how many more visits it brings them."""
    identity = jnp.eye(followed.shape[1])
    visits = changes @ jnp.linalg.inv(identity - own_moves[0]) - identity[:, None]
    return noise + visits**2 @ (followed * noise).sum(-1)[0]


def _shared_loadings(scale: Cells, followed: Cells, own_moves: Array, changes: Array) -> Array:
    """How each gap moves with the noise of each (state, action), when that is the same noise at every stage."""
    _, states, actions = scale.shape
    direct = scale[..., None] * jnp.eye(states * actions).reshape(states, actions, -1)
    own = (followed[..., None] * direct).sum(2)

    def step(loadings: Array, stage: Array) -> tuple[Array, Array]:
        return at_stage(own, stage) + at_stage(own_moves, stage) @ loadings, loadings

    later = jax.lax.scan(step, jnp.zeros_like(own[0]), jnp.arange(len(own)), reverse=True)[1]
    return direct - own[:, :, None] + jnp.einsum("hsai,hix->hsax", changes, later)
