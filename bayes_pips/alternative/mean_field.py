"""Tilts that allow for a crowd of close decisions, by a mean-field approximation of the posterior given Alt.

Noise in hundreds of near ties adds up to a loss that a search for modes does not see. So each mode is adjusted until
its tilt follows the mean gradient of the margin over its own draws, and those draws are on Alt's edge on average.
"""

from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from scipy.special import logsumexp

from bayes_pips.alternative.budget import GRADIENTS_A_DESCENT
from bayes_pips.alternative.descent import MAX_TILT, Effort, Modes, within_reach
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.modes import Search, compiled_search, slot_count
from bayes_pips.alternative.tilting import Tilted, divergence, dot, origin, sample_tilted, tilt_to
from bayes_pips.alternative.unvisited import Unvisited
from bayes_pips.inference.belief import UNIFORM_PRECISION, Belief
from bayes_pips.inference.samplers import random_key
from bayes_pips.mdp.planning import optimal_policy
from bayes_pips.precision import compiled

# Two tilts are of one mode if the cosine between them is above this.
_ALIKE, _SAME = 0.75, 0.9
# A mode is adjusted if it costs at most so much more than the best, in proportion and in nats.
_PROMISING = 1.15, 5.0
# A round that adds less than this to the log of the mass shows that the search has settled.
_SETTLED = 0.4
# Nor may it find a mode that is this much cheaper, in proportion and in nats: more may lie beyond that.
_CHEAPER = 0.95, 1.0
_QUIET_ROUNDS = 3
# In nats, what the noise may add to the loss without making a crowd.
_NO_CROWD = 1.5
# About how many gradients' time a step of the adjustment takes.
_STEP = 2.5


class Tilt(NamedTuple):
    """`cost` is its KL divergence from the belief, and the `rival` policy is optimal at its mean."""

    cost: Any
    strength: Any
    tilt: Any
    rival: Any


class Tilts(NamedTuple):
    """Tilts to anneal from. Each had a KL divergence `removed` from it, and its `shape` says where the rest is spent.

    `cost` is near −log Pr of the part of Alt that it leads to.
    """

    cost: Float[np.ndarray, "tilt"]
    strength: Float[np.ndarray, "tilt"]
    removed: Float[np.ndarray, "tilt"]
    tilt: Float[np.ndarray, "tilt coordinate"]
    shape: Float[np.ndarray, "tilt coordinate"]
    rival: Int[np.ndarray, "tilt stage state"] | None

    @classmethod
    def of(cls, found: Any, unvisited: Unvisited) -> "Tilts":
        """Of stacked `Tilt`s or of `Modes`: those of finite cost, without their parts in unvisited cells."""
        belief, filled = unvisited.belief, np.flatnonzero(np.isfinite(found.cost))
        tilts, removed, log_twins = np.zeros((len(filled), belief.size)), *np.zeros((2, len(filled)))
        shapes = np.zeros(tilts.shape, np.float32)
        for index, slot in enumerate(filled):
            tilts[index], removed[index], log_twins[index] = unvisited.untilted(found.tilt[slot])
            # About the root of each coordinate's symmetric KL divergence.
            rows, rewards = belief.split(tilts[index])
            precision = belief.rewards.curvature + UNIFORM_PRECISION + 2 * np.abs(rewards)
            shift = np.r_[
                np.ravel(rows * np.sqrt(belief.concentration / (1 - rows))), np.ravel(rewards / precision**0.5)
            ]
            shapes[index] = shift / max(np.linalg.norm(shift), 1e-300)
        rivals = found.rival[filled] if isinstance(found, Tilt) else None
        return cls(found.cost[filled] - log_twins, found.strength[filled], removed, tilts, shapes, rivals)

    @property
    def log_masses(self) -> np.ndarray:
        """Tilts of one mode share its mass."""
        return -self.cost - np.log(np.maximum((self.shape @ self.shape.T > _ALIKE).sum(-1), 1))

    def merged(self) -> "Tilts":
        """The mean of tilts that differ only by the noise of their draws fits better than any of them."""
        same, free, groups = self.shape @ self.shape.T > _SAME, np.ones(len(self.cost), bool), []
        for index in self.cost.argsort():
            if free[index]:
                groups.append(np.flatnonzero(same[index] & free & (self.cost < self.cost[index] + _PROMISING[1])))
                free[same[index]] = False
        means = jax.tree.map(lambda column: np.array([column[group].mean(0) for group in groups]), self)
        first = self.select(np.array([group[self.cost[group].argmin()] for group in groups], int))
        return means._replace(shape=first.shape, rival=first.rival) if groups else self

    def select(self, indices: np.ndarray) -> "Tilts":
        return jax.tree.map(lambda column: column[indices], self)


@compiled()
def _adjusted(key: PRNGKeyArray, belief: Belief, event: Event, start: Tilted, steps: Any) -> Tilt:
    def step(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        tilted, direction = carry
        centre = belief.parameters(tilted.mean)
        # The first gradient is the mode's own, which one noisy draw could lose.
        drawn = sample_tilted(jax.random.fold_in(key, index), belief, tilted.tilt)
        draw = belief.parameters(jnp.where((index == 0) & (start.strength > 0), tilted.mean, drawn))
        margin, gradient = event.linearise(draw)
        level = margin - dot(direction, draw) + dot(direction, centre)
        share = jnp.where(index == 0, 1, 1 / (4 + jnp.maximum(index - steps / 4, 0)))
        direction = jax.tree.map(lambda old, new: old + share * (new - old), direction, gradient)
        here = dot(direction, centre)
        move = jnp.where((index == 0) & (start.strength > 0), 0, -jnp.minimum(1.5 * share, 1) * level)
        target = within_reach(belief, direction, here, here + move, 0.5)
        slack = 0.1 * jnp.abs(move) + 0.2 / jnp.maximum(tilted.strength, 1e3 / event.threshold)
        return tilt_to(belief, direction, target, tilted.strength, slack, 1e-3), direction

    nothing = jax.tree.map(jnp.zeros_like, belief.parameters(start.mean))
    tilted = jax.lax.fori_loop(0, steps, step, (start, nothing))[0]
    cost = divergence(belief, tilted.tilt)
    usable = jnp.isfinite(cost) & (jnp.abs(tilted.tilt).max() < MAX_TILT) & (tilted.strength > 0)
    rival = optimal_policy(event.structure, belief.parameters(tilted.mean))
    return Tilt(jnp.where(usable, cost, jnp.inf), tilted.strength, tilted.tilt, rival)


def from_centre(belief: Belief, event: Event, steps: int, generator: np.random.Generator) -> Tilt:
    """The one tilt that grows out of the posterior's own noise."""
    centre: Any = np.asarray(origin(jax.device_get(belief)))
    return _adjusted(random_key(generator), belief, event, Tilted(0 * centre[0], 0 * centre, centre), steps)


class Fitted(NamedTuple):
    """`settled` is false if new modes were still adding mass. `spent` is in gradients.

    With ε = 0, the margin to anneal along is the greatest of the deviations' advantages times their `multipliers`.
    With ε > 0, a rival is free to leave its policy for the `untried` actions.
    """

    tilts: Tilts
    settled: bool
    spent: float
    multipliers: Float[np.ndarray, "stage state action"] | None = None
    untried: Bool[np.ndarray, "#stage state action"] | None = None


def deviation_tilts(event: Event, unvisited: Unvisited, found: Search) -> Fitted:
    """With ε = 0 there is no crowd, so the modes need no adjusting."""
    modes, multipliers = jax.device_get(found.modes), np.zeros(event.structure.available.shape)
    modes = modes._replace(cost=np.where(modes.strength > 0, modes.cost, np.inf))
    tilts = Tilts.of(modes, unvisited)
    # A deviation's cheapest mode is written last. Its multiplier puts the advantage in nats.
    order = np.argsort(-tilts.cost)
    multipliers.flat[modes.deviation[np.isfinite(modes.cost)][order]] = tilts.strength[order]
    # Twins never stop turning up, and need not be found.
    settled = bool(found.settled) or unvisited.matter(modes)
    return Fitted(tilts._replace(strength=np.ones(len(order))).merged(), settled, 0, multipliers)


def mean_field_tilts(
    belief: Belief, event: Event, unvisited: Unvisited, crowd_loss: float, budget: float, generator: np.random.Generator
) -> Fitted:
    """Search in rounds, until they add little or the `budget` is spent. Noise alone adds `crowd_loss` to the loss."""
    # The modes need to make up only the rest.
    easier = replace(event, threshold=event.threshold - np.clip(crowd_loss, 0, 0.9 * event.threshold))
    modes = Modes.empty(slot_count(event, belief.size), belief.size, np)
    descents, steps = int(np.clip(budget / 120, 3, 128)), int(np.clip(budget / 300, 12, 64))
    each_round = int(np.clip(budget / (8 * _STEP * steps), 1, 24))
    found, tried = [from_centre(belief, event, steps, generator)], np.zeros((0, belief.size), np.float32)
    spent, mass, least, quiet = _STEP * steps, -np.inf, np.inf, 0
    for number in count():
        effort = Effort.among_many(descents, 0.005)._replace(sweep=number == 0, longest_sweep=2 * descents)
        spent += GRADIENTS_A_DESCENT * (descents * (1 + 2 * (number == 0)) + np.isfinite(modes.cost).sum() / 4)
        modes = jax.device_get(compiled_search(random_key(generator), belief, easier, modes, effort).modes)
        slots, (costs, *_, shapes, _) = np.flatnonzero(np.isfinite(modes.cost)), Tilts.of(modes, unvisited)
        order, cheapest, before = costs.argsort(), costs.min(initial=np.inf), len(found)
        promising = order[costs[order] < _PROMISING[0] * cheapest + _PROMISING[1]]
        for slot, shape in zip(slots[promising], shapes[promising], strict=True):
            if len(found) < before + each_round and (tried @ shape).max(initial=0) < _ALIKE:
                start = Tilted(modes.strength[slot], modes.tilt[slot], modes.mean[slot])
                # Without a crowd the mode fits as it is, and noise could only spoil it.
                needed = steps if crowd_loss * start.strength > _NO_CROWD else 1
                found.append(_adjusted(random_key(generator), belief, event, start, needed))
                tried, spent = np.r_[tried, shape[None]], spent + _STEP * needed
        tilts = Tilts.of(jax.tree.map(lambda *entries: np.stack(entries), *found), unvisited)
        settled = logsumexp(tilts.log_masses) <= mass + _SETTLED and cheapest >= _CHEAPER[0] * least - _CHEAPER[1]
        mass, least, quiet = logsumexp(tilts.log_masses), cheapest, (quiet + 1) * settled
        # The more kinds of mode there are near the best, the likelier it is that another has been missed.
        if quiet >= np.clip(len(tilts.merged().cost), 1, _QUIET_ROUNDS) or (number and spent > budget):
            break
        followed = np.isin(np.arange(len(modes.cost)), slots[promising[:descents]])
        modes = modes._replace(cost=np.where(followed, modes.cost, np.inf))
    return Fitted(tilts.merged(), bool(settled), spent, untried=unvisited.cells)
