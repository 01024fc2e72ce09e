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
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import logsumexp

from bayes_pips.alternative.budget import GRADIENTS_A_DESCENT
from bayes_pips.alternative.descent import MAX_TILT, Effort, Modes
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.modes import compiled_search, slot_count
from bayes_pips.alternative.tilting import Tilted, divergence, dot, greatest_height, origin, sample_tilted, tilt_to
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.samplers import random_key
from bayes_pips.precision import compiled

# Two tilts are of one mode if the cosine between them is above this.
_ALIKE, _SAME = 0.75, 0.9
# A mode is adjusted if it costs at most so much more than the best, in proportion and in nats.
_PROMISING = 1.15, 5.0
# A round that adds less than this to the log of the mass shows that the search has settled.
_SETTLED = 0.4
# Nor may it find a mode that is this much cheaper, in proportion and in nats: more may lie beyond that.
_CHEAPER = 0.95, 1.0
# About how many gradients' time a step of the adjustment takes.
_STEP = 2.5


class Tilts(NamedTuple):
    """`cost` is the KL divergence from the belief. `shape` is a unit vector that says where the cost is spent."""

    cost: Float[np.ndarray, "tilt"]
    strength: Float[np.ndarray, "tilt"]
    tilt: Float[np.ndarray, "tilt coordinate"]
    shape: Float[np.ndarray, "tilt coordinate"]

    @property
    def log_masses(self) -> np.ndarray:
        """Tilts of one mode share its mass."""
        return -self.cost - np.log(np.maximum((self.shape @ self.shape.T > _ALIKE).sum(-1), 1))

    def merged(self) -> "Tilts":
        """The mean of tilts that differ only by the noise of their draws fits better than any of them."""
        same, free, groups = self.shape @ self.shape.T > _SAME, np.ones(len(self.cost), bool), []
        for index in self.cost.argsort():
            if free[index]:
                groups.append(np.flatnonzero(same[index] & free))
                free[groups[-1]] = False
        means = jax.tree.map(lambda column: np.array([column[group].mean(0) for group in groups]), self)
        return means._replace(shape=self.shape[[group[0] for group in groups]]) if groups else self

    def select(self, indices: np.ndarray) -> "Tilts":
        return jax.tree.map(lambda column: column[indices], self)


def _shape(belief: Belief, tilted: Tilted | Modes) -> Array:
    shift = jnp.sign(tilted.tilt) * jnp.sqrt(jnp.abs(tilted.tilt * (tilted.mean - origin(belief))))
    return (shift / jnp.maximum(jnp.linalg.norm(shift), 1e-300)).astype(jnp.float32)


@compiled()
def _adjusted(key: PRNGKeyArray, belief: Belief, event: Event, start: Tilted, steps: Any) -> Tilts:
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
        target = here + jnp.minimum(move, 0.5 * (greatest_height(belief, direction) - here))
        slack = 0.1 * jnp.abs(move) + 0.2 / jnp.maximum(tilted.strength, 1e3 / event.threshold)
        return tilt_to(belief, direction, target, tilted.strength, slack, 1e-3), direction

    nothing = jax.tree.map(jnp.zeros_like, belief.parameters(start.mean))
    tilted = jax.lax.fori_loop(0, steps, step, (start, nothing))[0]
    cost = divergence(belief, tilted.tilt)
    usable = jnp.isfinite(cost) & (jnp.abs(tilted.tilt).max() < MAX_TILT) & (tilted.strength > 0)
    fields: Any = jnp.where(usable, cost, jnp.inf), tilted.strength, tilted.tilt, _shape(belief, tilted)
    return Tilts(*fields)


_shapes = compiled()(jax.vmap(_shape, (None, 0)))


def from_centre(belief: Belief, event: Event, steps: int, generator: np.random.Generator) -> Tilts:
    """The one tilt that grows out of the posterior's own noise, without a leading axis."""
    centre: Any = np.asarray(origin(jax.device_get(belief)))
    return _adjusted(random_key(generator), belief, event, Tilted(0 * centre[0], 0 * centre, centre), steps)


class Fitted(NamedTuple):
    """`settled` is false if new modes were still adding mass. `spent` is in gradients."""

    tilts: Tilts
    settled: bool
    spent: float


def mean_field_tilts(
    belief: Belief, event: Event, crowd_loss: float, budget: float, generator: np.random.Generator
) -> Fitted:
    """Search in rounds, until one adds little or the `budget` is spent. Noise alone adds `crowd_loss` to the loss."""
    # The modes need to make up only the rest.
    easier = replace(event, threshold=event.threshold - np.clip(crowd_loss, 0, 0.9 * event.threshold))
    modes = Modes.empty(slot_count(event, belief.size), belief.size, np)
    descents, steps = int(np.clip(budget / 120, 3, 128)), int(np.clip(budget / 300, 12, 64))
    each_round = int(np.clip(budget / (8 * _STEP * steps), 1, 24))
    found, tried = [from_centre(belief, event, steps, generator)], np.zeros((0, belief.size), np.float32)
    spent, mass, least = _STEP * steps, -np.inf, np.inf
    for number in count():
        effort = Effort.among_many(descents, 0.005)._replace(sweep=number == 0, longest_sweep=2 * descents)
        spent += GRADIENTS_A_DESCENT * (descents * (1 + 2 * (number == 0)) + np.isfinite(modes.cost).sum() / 4)
        modes = jax.device_get(compiled_search(random_key(generator), belief, easier, modes, effort).modes)
        shapes, order, before = np.asarray(_shapes(belief, modes)), modes.cost.argsort(), len(found)
        promising = order[modes.cost[order] < _PROMISING[0] * modes.cost.min() + _PROMISING[1]]
        for slot in promising:
            if len(found) < before + each_round and (tried @ shapes[slot]).max(initial=0) < _ALIKE:
                start = Tilted(modes.strength[slot], modes.tilt[slot], modes.mean[slot])
                found.append(_adjusted(random_key(generator), belief, event, start, steps))
                tried, spent = np.r_[tried, shapes[slot, None]], spent + _STEP * steps
        tilts = jax.tree.map(lambda *entries: np.stack(entries), *found)
        settled = (
            logsumexp(tilts.log_masses) <= mass + _SETTLED and modes.cost.min() >= _CHEAPER[0] * least - _CHEAPER[1]
        )
        mass, least = logsumexp(tilts.log_masses), modes.cost.min()
        if settled or (number and spent > budget):
            break
        modes = modes._replace(cost=np.where(np.isin(np.arange(len(order)), promising[:descents]), modes.cost, np.inf))
    return Fitted(tilts.select(np.isfinite(tilts.cost)).merged(), bool(settled), spent)
