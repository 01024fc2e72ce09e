"""The game between an allocation of visits and a set of linear cuts, solved by planning alone.

For weights y on the cuts, planning with their mean as the reward bounds the game's value from above. With a penalty
of τ·KL from a reference policy that bound is smooth in y, and the weights that minimise it give the best allocation
near the reference. So nothing is solved over the cells but the MDP itself.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_pips.mdp.planning import (
    Parameters,
    Structure,
    at_stage,
    expect,
    occupancy,
    plan,
    pool_stages,
    start_sources,
)
from bayes_pips.precision import compiled

_MOMENTUM = 0.8
# No weight changes by more than this in its log in one step.
_LONGEST_STEP = 0.5


class Prices(NamedTuple):
    """The dual variables: the cuts' `weights`, and a `bonus` for a visit to each cell."""

    weights: Any
    bonus: Any


class Game(NamedTuple):
    """An MDP's flows, and `cuts` over its cells. Their stage axis has length 1 if the stages share every parameter.

    The `barrier` keeps each weight from 0, where it could never recover, and each cell's visits from 0, where an
    alternative that no cut knows of could be cheap. It is 0 for an empty slot.
    """

    structure: Structure
    transitions: Float[Array, "#stage state action outcome"]
    cuts: Float[Array, "cut #stage state action"]
    barrier: Prices

    def reward(self, weights: Array) -> Float[Array, "#stage state action"]:
        return jnp.tensordot(weights.astype(self.cuts.dtype), self.cuts, 1).astype(float)

    def soft_response(self, reward: Array, reference: Array, temperature: Any) -> tuple[Array, Array]:
        """The most that a policy earns less its KL penalty, and that policy's visits."""
        structure = self.structure

        def backup(stage: Array, later: Array) -> tuple[Array, Array]:
            q = at_stage(reward, stage) / temperature + expect(structure, self.transitions, stage, later)
            own = at_stage(reference, stage)
            top = jnp.where(own > 0, q, 0).max(-1, keepdims=True)
            scores = own * jnp.exp(jnp.minimum(q - top, 0))
            total = jnp.where(own.any(-1, keepdims=True), scores.sum(-1, keepdims=True), 1)
            return scores / total, (top + jnp.log(total))[:, 0]

        policy, values = structure.criterion.recurse(structure, backup, lambda policy, _: (self.transitions, policy))
        visits = occupancy(structure, self.transitions, policy, start_sources(structure))
        return temperature * structure.initial @ values[0], visits


class Play(NamedTuple):
    """The `prices`, the `step` size that suited them, and the soft response to them."""

    prices: Prices
    step: Any
    visits: Any


@compiled()
def play(game: Game, prices: Prices, step: Any, reference: Array, temperature: Any, steps: Any) -> Play:
    """Scale each price by how far its cut or its cell falls short, with momentum. The game's value should be near 1.

    A cut that a rare visit satisfies has a tiny weight and hardly moves the objective, so gradient steps would
    neglect it. These treat all alike.
    """
    count, stages = game.cuts.shape[:2]
    barrier = jnp.concatenate([game.barrier.weights, game.barrier.bonus.ravel()])
    used, noise = barrier > 0, 0.02 * game.barrier.weights.sum() + 1e-6

    def unpacked(logs: Array) -> Prices:
        bonus = jnp.where(used, jnp.exp(logs), 0)[count:].reshape(game.cuts.shape[1:])
        return Prices(jax.nn.softmax(logs[:count], where=used[:count]), bonus)

    def advance(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        logs, velocity, step, best, least, (total, shares) = carry
        weights, bonus = unpacked(logs)
        value, visits = game.soft_response(game.reward(weights) + bonus, reference, temperature)
        pooled = pool_stages(visits, stages)
        heights = jnp.tensordot(game.cuts, pooled.astype(game.cuts.dtype), 3).astype(float)
        level = weights @ heights - game.barrier.weights.sum()
        each = jnp.maximum(jnp.concatenate([weights, bonus.ravel()]), 1e-300)
        value -= barrier @ jnp.log(each)
        wanted = (barrier / each).at[:count].add(jnp.maximum(level, 0))
        shortfall = jnp.log(wanted / jnp.maximum(jnp.concatenate([heights, pooled.ravel()]), 1e-300))
        velocity = _MOMENTUM * velocity + step * jnp.where(used, jnp.clip(shortfall, -2, 2), 0)
        velocity, worse = jnp.clip(velocity, -_LONGEST_STEP, _LONGEST_STEP), ~(value <= least + noise)
        onward = logs + velocity, velocity, jnp.minimum(1.02 * step, 1), logs, value
        back = best, 0 * velocity, 0.6 * step, best, jnp.inf
        # The steps swing about the solution, and the mean of the later responses is much closer to it than any one.
        share = jnp.where(worse, 0, (index + 1.0) ** 3)
        mean = total + jnp.where(worse, 0, share * visits), shares + share
        return *jax.tree.map(lambda one, other: jnp.where(worse, one, other), back, onward), mean

    logs = jnp.log(jnp.where(used, jnp.concatenate([prices.weights, prices.bonus.ravel()]), 1))
    start = logs, jnp.zeros_like(logs), step, logs, jnp.inf, (jnp.zeros_like(reference), 0.0)
    _, _, step, logs, _, (total, shares) = jax.lax.fori_loop(0, steps, advance, start)
    return Play(unpacked(logs), step, total / shares)


@compiled()
def most_earned(structure: Structure, transitions: Array, reward: Array) -> Float[Array, ""]:
    return structure.initial @ plan(structure, Parameters(transitions, reward)).v[0]
