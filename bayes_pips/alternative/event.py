"""The error event: the draws in which a policy is not good enough. Everything else uses this definition."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.following import ByState, follow, value_gradient
from bayes_pips.mdp.planning import (
    Parameters,
    Structure,
    Values,
    at_stage,
    best_value,
    choices,
    greedy,
    greedy_weights,
    occupancy,
    outcome_values,
    plan,
    pool_stages,
    push,
    reachable,
    row_gradient,
    start_sources,
)

# A lead smaller than this share of the returns being compared is rounding, not an advantage.
_ROUNDING = 1e-14

# A deviation is the flat index of a (stage, state, action) that the policy does not take.
Deviation = Int[Array, ""]


def _largest_reward(knowledge: Knowledge, own: Bool[Array, "stage state action"]) -> Float[Array, ""]:
    """The size of the rewards in a near tie with a policy. A penalty that the policy avoids has no part in one."""
    low, width, payoffs = knowledge.reward_low, knowledge.reward_width, knowledge.structure.payoffs
    visits, means = knowledge.reward_data()
    size, gain = jnp.abs(low) + width, low + width
    size = jnp.where(visits > 0, jnp.minimum(size, jnp.abs(low + width * means) + knowledge.reward_std), size)
    if payoffs is not None:
        size, gain = size + knowledge.layout.maximum(jnp.abs(payoffs)), gain + knowledge.layout.maximum(payoffs)
    return jnp.where(own, size, jnp.maximum(gain, 0)).max()


def _accepted(structure: Structure, policy: Array, tied: Any) -> Bool[Array, "stage state action"]:
    return choices(structure, policy) if tied is None else choices(structure, policy) | tied


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Event:
    """Alt(π).

    With ε > 0, a draw is in it when V* − V^π > ε from the start distribution. With ε = 0 (`exact`), when π's
    action is not greedy for Q* at some (stage, state) in `scope`. At the latest such stage, π is greedy
    everywhere later in scope, so Q* can be replaced by the values of following π in scope and acting
    optimally outside it. Without a horizon that holds too, as a policy that no one step improves is optimal.

    Actions that are `tied` with π's in the true MDP count as its own, so Alt needs another to lead them all.
    """

    structure: Structure
    policy: Int[Array, "stage state"]
    scope: Bool[Array, "stage state"]
    threshold: Float[Array, ""]
    exact: bool = field(metadata={"static": True})
    tied: Bool[Array, "stage state action"] | None = None

    @classmethod
    def of(
        cls, knowledge: Knowledge, policy: Array, epsilon: Any, exact: bool, known: Array, tied: Any = None
    ) -> "Event":
        """`known` marks the (stage, state) that the exact event may include."""
        structure, support = knowledge.structure, knowledge.concentration > 0
        accepted = _accepted(structure, policy, tied)
        if exact:
            scope = reachable(structure, support, accepted) & known
        else:
            scope = reachable(structure, support, structure.available)
        largest = _largest_reward(knowledge, scope[..., None] & accepted)
        last = 0 if structure.terminal_values is None else jnp.abs(structure.terminal_values).max()
        return cls(structure, policy, scope, epsilon + _ROUNDING * (structure.steps * largest + last), exact, tied)

    @property
    def accepted(self) -> Bool[Array, "stage state action"]:
        return _accepted(self.structure, self.policy, self.tied)

    @property
    def deviations(self) -> Bool[Array, "stage state action"]:
        return self.scope[..., None] & self.structure.available & ~self.accepted

    @property
    def followed(self) -> Bool[Array, "stage state action"]:
        """The actions open to the policy's side of the comparison."""
        own = self.accepted
        return jnp.where(self.scope[..., None], own, self.structure.available) if self.exact else own

    def _forced(self, deviation: Deviation) -> tuple[Array, Array]:
        """Masks of a deviation's (stage, state, 1) and of its cell."""
        shape = self.structure.available.shape
        cells = jnp.arange(self.structure.available.size).reshape(shape)
        return cells[..., :1] == deviation - deviation % shape[-1], cells == deviation

    def _rival_actions(self, deviation: Deviation | None) -> Bool[Array, "stage state action"]:
        if deviation is None:
            return self.structure.available
        return jnp.where(*self._forced(deviation), self.structure.available)

    def advantages(self, parameters: Parameters) -> Float[Array, "stage state action"]:
        """How far each action leads the policy's, less the threshold."""
        values = plan(self.structure, parameters, self.followed)
        return values.q - values.v[..., None] - self.threshold

    def margin(self, parameters: Parameters, deviation: Deviation | None = None) -> Float[Array, ""]:
        """Positive in Alt. With a deviation, positive in the part of Alt where making it is enough."""
        if self.exact and deviation is not None:
            return self.advantages(parameters).ravel()[deviation]
        if self.exact:
            return self.margin_between(None, plan(self.structure, parameters, self.followed))
        best = plan(self.structure, parameters, self._rival_actions(deviation))
        return self._lead(best.v, follow(self.structure, parameters, self.policy))

    def _lead(self, rival: ByState, own: ByState) -> Float[Array, ""]:
        return self.structure.initial @ (rival[0] - own[0]) - self.threshold

    def margin_between(self, best: Any, followed: Values) -> Float[Array, ""]:
        """The margin, from a draw's optimal values and those within `followed`. The exact event needs no `best`."""
        if self.exact:
            return jnp.where(self.deviations, followed.q - followed.v[..., None] - self.threshold, -jnp.inf).max()
        return self._lead(best.v, followed.v)

    def contains(self, parameters: Parameters) -> Bool[Array, ""]:
        return self.margin(parameters) > 0

    def leading_deviation(self, parameters: Parameters) -> Deviation:
        """The deviation that gains most in a draw, or that loses least."""
        if self.exact:
            gains = self.advantages(parameters)
        else:
            structure = self.structure
            q = plan(structure, parameters).q
            best = choices(structure, greedy(q, structure.available))
            visits = occupancy(structure, parameters.transitions, best, start_sources(structure)).sum(-1)
            gains = q - jnp.take_along_axis(q, self.policy[..., None], -1)
            gains = jnp.where(gains > 0, gains * visits[..., None], gains)
        return jnp.where(self.deviations, gains, -jnp.inf).argmax().astype(jnp.int32)

    def linearise(self, parameters: Parameters, deviation: Deviation | None = None) -> tuple[Array, Parameters]:
        """The margin, and its gradient: d in the rewards and d·V in the rows, for occupancy d."""
        structure = self.structure
        if self.exact:
            deviation = self.leading_deviation(parameters) if deviation is None else deviation
            (place, cell), values = self._forced(deviation), plan(structure, parameters, self.followed)
            margin, sources = (values.q - values.v[..., None]).ravel()[deviation] - self.threshold, 1.0 * place[..., 0]
            own, own_values = greedy(values.q, self.followed), values.v
            if structure.criterion.infinite:
                return margin, self._gradient_of_advantages(parameters, own, own_values, 1.0 * cell)
            rival = jnp.where(place[..., 0], deviation % cell.shape[-1], own).astype(own.dtype)
        else:
            allowed = self._rival_actions(deviation)
            values, own_values = plan(structure, parameters, allowed), follow(structure, parameters, self.policy)
            margin, sources = self._lead(values.v, own_values), start_sources(structure)
            own, rival = self.policy, greedy(values.q, allowed)

        def add(gradient: Parameters, side: tuple[Array, ...]) -> tuple[Parameters, None]:
            policy, values, sign = side
            return value_gradient(structure, parameters, policy, values, sign * sources, gradient), None

        sides = jnp.stack([rival, own]), jnp.stack([values.v, own_values]), jnp.array([1.0, -1.0])
        return margin, jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), sides)[0]

    def _gradient_of_advantages(
        self, parameters: Parameters, own: Array, values: ByState, weights: Array
    ) -> Parameters:
        """Of their sum with these weights. Each is that of deviating once, unlike a stationary rival."""
        structure, (rows, rewards) = self.structure, parameters
        onward = jax.lax.map(lambda stage: push(structure, rows, stage, weights[stage]), jnp.arange(len(weights)))
        if not structure.criterion.infinite:
            onward = jnp.roll(onward, 1, 0).at[0].set(0)
        first = Parameters(row_gradient(structure, weights, values, len(rows)), pool_stages(weights, len(rewards)))
        return value_gradient(structure, parameters, own, values, onward - weights.sum(-1), first)

    def margins(self, parameters: Parameters) -> Float[Array, "margin"]:
        """A draw is in Alt if any of these is positive: one for each cell with ε = 0, and otherwise one in all."""
        if self.exact:
            return jnp.where(self.deviations, self.advantages(parameters), -jnp.inf).ravel()
        return self.margin(parameters)[None]

    def violation(self, parameters: Parameters, weights: Array, power: int) -> tuple[Array, Parameters]:
        """Σ (weight × margin)^power / power over the positive `margins`, and its gradient. It is 0 outside Alt."""
        if not self.exact:
            margin, gradient = self.linearise(parameters)
            excess = jnp.maximum(weights[0] * margin, 0)
            slope = (excess > 0) * weights[0] * excess ** (power - 1)
            return excess**power / power, jax.tree.map(lambda part: slope * part, gradient)
        (q, v), weights = plan(self.structure, parameters, self.followed), weights.reshape(self.deviations.shape)
        excess = jnp.where(self.deviations, jnp.maximum(weights * (q - v[..., None] - self.threshold), 0), 0)
        slopes = (excess > 0) * weights * excess ** (power - 1)
        return (excess**power).sum() / power, self._gradient_of_advantages(
            parameters, greedy(q, self.followed), v, slopes
        )

    def is_empty(self, knowledge: Knowledge) -> Bool[Array, ""]:
        """True if bounds on the values prove that no MDP in the prior's support is in Alt."""
        structure, support = self.structure, knowledge.concentration > 0
        own, layout = self.accepted, structure.layout

        def extreme(sign: int, rewards: Array, allowed: Array) -> Values:
            def ahead(stage: Any, later: Array) -> Array:
                return jnp.where(at_stage(support, stage), sign * outcome_values(structure, stage, later), -jnp.inf)

            def backup(stage: Array, later: Array) -> tuple[Array, Array]:
                q = at_stage(rewards, stage) + sign * layout.maximum(ahead(stage, later))
                return q, best_value(q, at_stage(allowed, stage))

            def taken(q: Array, later: Array) -> tuple[Array, Array]:
                outcomes = ahead(0, later)[None]
                chosen = outcomes == layout.spread(layout.maximum(outcomes))
                return layout.normalised(1.0 * chosen), greedy_weights(q, allowed[0])

            return structure.criterion.recurse(structure, backup, taken)

        highest = extreme(1, knowledge.reward_low + knowledge.reward_width, structure.available).q
        lowest = extreme(-1, knowledge.reward_low, own).v
        # A better policy first leaves π at a state that π reaches, and from there gains at most this.
        first_deviations = self.deviations & reachable(structure, support, own)[..., None]
        return ~(first_deviations & (highest - lowest[..., None] > self.threshold)).any()
