"""Bounds on a policy's loss that hold at all times with probability 1 − δ, whatever the prior's weights.

They use only its support, its shared stages and its reward range. docs/methods.md has the argument.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_pips.alternative.event import Event
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.layout import DENSE, Layout
from bayes_pips.mdp.planning import Structure, Values, at_stage, backward, best_value, choices, outcome_values
from bayes_pips.precision import compiled

Cells = Float[Array, "#stage state action"]
_BISECTIONS = 24


def mean_radius(count: Array, confidence: Array) -> Array:
    """A mean of 1-sub-Gaussian terms ever leaves this radius with probability at most exp(−confidence)."""
    return jnp.sqrt((count + 1) * (jnp.log1p(count) + 2 * confidence)) / count


def greatest_mean(rows: Array, values: Array, possible: Array, radius: Array, layout: Layout = DENSE) -> Array:
    """max p·values over the p on the `possible` outcomes with KL(rows ‖ p) ≤ radius.

    By duality this is the least ν − exp(Σ rows·log(ν − values) − radius), and every ν ≥ max values bounds it.
    """
    top = layout.maximum(jnp.where(possible, values, -jnp.inf))
    behind = jnp.where(rows > 0, layout.spread(top) - values, 0)
    scale = jnp.maximum(layout.maximum(behind), 1e-100)

    def dual(log_excess: Array) -> tuple[Array, Array]:
        excess = scale * jnp.exp(log_excess)
        ratios = behind / layout.spread(excess)
        growth = layout.total(rows * jnp.log1p(ratios)) - radius
        return top - excess * jnp.expm1(growth), jnp.exp(growth) * layout.total(rows / (1 + ratios)) < 1

    def bisect(step: Array, point: Array) -> Array:
        return point + jnp.where(dual(point)[1], -16.0, 16.0) * 0.5**step

    return jnp.minimum(dual(jax.lax.fori_loop(0, _BISECTIONS, bisect, jnp.full(top.shape, -12.0)))[0], top)


class ConfidenceSets(NamedTuple):
    """An interval for each mean reward and a KL ball for each row."""

    rows: Float[Array, "#stage state action outcome"]
    possible: Bool[Array, "#stage state action outcome"]
    radius: Cells
    low: Cells
    high: Cells

    @classmethod
    def of(cls, knowledge: Knowledge, reward_std: Any, delta: Any) -> "ConfidenceSets":
        confidence = jnp.log(2.0 * knowledge.structure.available.size) - jnp.log(delta)
        possible, visits = knowledge.concentration > 0, knowledge.row_visits
        freedom = knowledge.layout.total(possible) - 1.0
        radius = (confidence + freedom * (1 + jnp.log1p(visits / jnp.maximum(freedom, 1)))) / visits
        count, means = knowledge.reward_data()
        reach = reward_std * mean_radius(count, confidence)
        least, width = knowledge.reward_low, knowledge.reward_width
        low, high = (least + jnp.clip(width * means + side * reach, 0, width) for side in (-1, 1))
        return cls(knowledge.empirical().transitions, possible, jnp.minimum(radius, 1e6), low, high)

    def ahead(self, structure: Structure, stage: Array, next_values: Array, sign: int = 1) -> Array:
        """The greatest expected value of each cell's outcome, or with `sign` −1 the least."""
        rows, possible, radius = (at_stage(part, stage) for part in self[:3])
        values = sign * outcome_values(structure, stage, next_values)
        return sign * greatest_mean(rows, values, possible, radius, structure.layout)

    def values(self, structure: Structure, allowed: Array, sign: int) -> Values:
        """Upper bounds on the optimal values over the `allowed` actions, or with `sign` −1 lower bounds."""

        def backup(stage: Array, next_values: Array) -> tuple[Array, Array]:
            q = at_stage(self.high if sign > 0 else self.low, stage) + self.ahead(structure, stage, next_values, sign)
            return q, best_value(q, at_stage(allowed, stage))

        return backward(structure, backup, float)

    def carried_loss(self, structure: Structure, own: Array, local: Float[Array, "stage state"]) -> Array:
        """The most that the policy with the actions `own` loses, if a deviation at each place gains at most `local`."""
        flows = structure._replace(payoffs=None)

        def backup(stage: Array, next_losses: Array) -> tuple[Array, Array]:
            carried = self.ahead(flows, stage, next_losses)
            return carried, jnp.maximum(best_value(carried, at_stage(own, stage)), at_stage(local, stage))

        return structure.initial @ backward(structure, backup, float).v[0]


def _leads(sets: ConfidenceSets, event: Event) -> Float[Array, "stage state"]:
    """How far the best deviation, followed by optimal play, can lead following the policy."""
    structure, own = event.structure, choices(event.structure, event.policy)
    rivals = sets.values(structure, structure.available, 1).q
    floor = sets.values(structure, own, -1).v
    return jnp.maximum(best_value(rivals - floor[..., None], structure.available & ~own), 0)


@compiled()
def loss_bound(knowledge: Knowledge, event: Event, reward_std: float, delta: float) -> Float[Array, ""]:
    """With ε > 0, a bound on V* − V^π. With ε = 0, on how far any deviation in scope leads the policy's action."""
    sets, structure = ConfidenceSets.of(knowledge, reward_std, delta), event.structure
    if not event.exact:
        return sets.carried_loss(structure, choices(structure, event.policy), _leads(sets, event))
    rivals, floor = sets.values(structure, structure.available, 1).q, sets.values(structure, event.followed, -1).v
    return jnp.where(event.deviations, rivals - floor[..., None], 0).max()
