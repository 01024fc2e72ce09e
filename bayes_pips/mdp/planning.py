"""Backward and forward passes over a tabular model, as array code for compiled functions.

An array's stage axis may be shorter than the horizon. Later stages then reuse its last entry, which is how
parameters are shared between stages.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bayes_pips.mdp.layout import DENSE, Layout

# Checking an index costs as much as using it.
IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


# (stage, the next stage's values) -> (any output, such as Q, and this stage's values)
Backup = Callable[[Array, Any], tuple[Any, Any]]
# (a backup's output, the next values) -> the rows and the action weights by which it averaged them
Taken = Callable[[Any, Array], tuple[Any, Array]]


class Criterion:
    """How values and visits go from step to step. A subclass is a pytree. The functions below say what each gives."""

    infinite = False

    def values(self, structure: "Structure", parameters: "Parameters", allowed: Array) -> "Values":
        def backup(stage: Array, next_values: Array) -> tuple[Array, Array]:
            q = _backed_up(structure, parameters, stage, next_values)
            return q, best_value(q, at_stage(allowed, stage))

        def taken(q: Array, _: Array) -> tuple[Any, Array]:
            return parameters.transitions, greedy_weights(q, allowed[0])

        return self.recurse(structure, backup, taken, parameters.rewards.dtype)

    def recurse(self, structure: "Structure", backup: Backup, taken: Taken, dtype: Any = float) -> "Values":
        """The outputs and the values that satisfy `backup` at every stage."""
        raise NotImplementedError

    def evaluate(self, structure: "Structure", parameters: "Parameters", weights: Array) -> "Values":
        raise NotImplementedError

    def occupancy(self, structure: "Structure", transitions: Any, weights: Array, sources: Array) -> Array:
        raise NotImplementedError

    def reachable(self, structure: "Structure", support: Array, allowed: Array) -> Array:
        raise NotImplementedError

    def later(self, structure: "Structure", values: Array) -> Array:
        raise NotImplementedError


@jax.tree_util.register_static
@dataclass(frozen=True)
class FiniteHorizon(Criterion):
    """The expected return over the stages, by one pass through them."""

    def recurse(self, structure: "Structure", backup: Backup, taken: Taken, dtype: Any = float) -> "Values":
        return backward(structure, backup, dtype)

    def evaluate(self, structure: "Structure", parameters: "Parameters", weights: Array) -> "Values":
        def backup(stage: Array, next_values: Array) -> tuple[Array, Array]:
            q = _backed_up(structure, parameters, stage, next_values)
            return q, (q * at_stage(weights, stage)).sum(-1)

        return backward(structure, backup, parameters.rewards.dtype)

    def occupancy(self, structure: "Structure", transitions: Any, weights: Array, sources: Array) -> Array:
        def step(arrived: Array, stage: Array) -> tuple[Array, Array]:
            visits = (arrived + at_stage(sources, stage))[:, None] * at_stage(weights, stage)
            return push(structure, transitions, stage, visits), visits

        return jax.lax.scan(step, jnp.zeros_like(sources[0]), jnp.arange(len(sources)))[1]

    def reachable(self, structure: "Structure", support: Array, allowed: Array) -> Array:
        def step(here: Array, stage: Array) -> tuple[Array, Array]:
            flow = structure.layout.spread(here[:, None] & at_stage(allowed, stage)) & at_stage(support, stage)
            return arrivals(structure, stage, flow.astype(float)) > 0, here

        return jax.lax.scan(step, structure.initial > 0, jnp.arange(len(allowed)))[1]

    def later(self, structure: "Structure", values: Array) -> Array:
        return jnp.concatenate([values[1:], _last_values(structure, values.dtype)[None]])


class Structure(NamedTuple):
    """The known part of a model. Tables over outcomes, here and in its parameters, are in this `layout`.

    The `discount` multiplies what follows each step: values on the way back, and mass on the way forward.
    """

    initial: Float[Array, "state"]
    available: Bool[Array, "stage state action"]
    layout: Layout = DENSE
    continuation: Float[Array, "#stage state action outcome"] | None = None
    payoffs: Float[Array, "#stage state action outcome"] | None = None
    criterion: Criterion = FiniteHorizon()
    discount: Float[Array, ""] | None = None
    terminal_values: Float[Array, "state"] | None = None

    @property
    def last_rows_matter(self) -> bool:
        """Whether the last stage's next states can affect a return."""
        return self.payoffs is not None or self.terminal_values is not None or self.criterion.infinite

    @property
    def steps(self) -> Any:
        """The mean length of an episode that does not terminate."""
        return 1 / (1 - self.discount) if self.criterion.infinite else len(self.available)  # type: ignore[operator]

    @property
    def unpaid(self) -> "Structure":
        """Without its known rewards."""
        return self._replace(payoffs=None, terminal_values=None)

    @property
    def of_visits(self) -> "Structure":
        """For counting visits, or rewards that are invented for them. Only without a horizon does γ end episodes."""
        return self.unpaid._replace(discount=self.discount if self.criterion.infinite else None)


class NestedRows(NamedTuple):
    """Rows that mix their `own` few outcomes with an `inherited` share of a `parent` row that cells have in common.

    `own` is in this `layout`, or both are None. `inherited` is `(#stage, #state, #action)`, and the parent's axes
    broadcast against it. Whatever a row lacks of 1 is the chance that the episode ends.
    """

    layout: Layout | None
    own: Any
    inherited: Any
    parent: Any


class Parameters(NamedTuple):
    """The part of a model that data inform: transition rows p and mean rewards μ."""

    transitions: Float[Array, "#stage state action outcome"]
    rewards: Float[Array, "#stage state action"]


class Values(NamedTuple):
    q: Float[Array, "stage state action"]
    v: Float[Array, "stage state"]


def at_stage(array: Array, stage: Array) -> Array:
    if len(array) == 1:
        return array[0]
    return jax.lax.dynamic_index_in_dim(jnp.asarray(array), stage, keepdims=False, allow_negative_indices=False)


def outcome_values(structure: Structure, stage: Array, next_values: Float[Array, "state"]) -> Array:
    """The value of each outcome of each cell, in a shape that broadcasts against the stage's rows."""
    values = next_values if structure.discount is None else next_values * structure.discount.astype(next_values.dtype)
    if (successors := structure.layout.successors) is not None:
        values = values.at[at_stage(successors, stage)].get(**IN_BOUNDS)
    if structure.continuation is not None:
        values = values * at_stage(structure.continuation, stage).astype(values.dtype)
    if structure.payoffs is not None:
        values = values + at_stage(structure.payoffs, stage).astype(values.dtype)
    return values


def _last_values(structure: Structure, dtype: Any) -> Float[Array, "state"]:
    terminal = structure.terminal_values
    return jnp.zeros(len(structure.initial), dtype) if terminal is None else jnp.asarray(terminal, dtype)


def later_values(structure: Structure, values: Float[Array, "stage state"]) -> Float[Array, "stage state"]:
    """For each stage, the values of the states that it leads to."""
    return structure.criterion.later(structure, values)


def values_ahead(structure: Structure, values: Float[Array, "stage state"]) -> Array:
    """`outcome_values` for every stage, given each stage's values."""
    later = later_values(structure, values)
    ahead = jax.vmap(partial(outcome_values, structure))(jnp.arange(len(later)), later)
    return ahead if ahead.ndim == 4 else ahead[:, None, None]


def expect(
    structure: Structure, transitions: Array | NestedRows, stage: Array, next_values: Array, power: int = 1
) -> Float[Array, "state action"]:
    """The expected value of each cell's outcome, or of its power."""
    if not isinstance(transitions, NestedRows):
        values = outcome_values(structure, stage, next_values)
        return structure.layout.total(at_stage(transitions, stage) * (values if power == 1 else values**power))
    layout, own, inherited, parent = transitions
    above = at_stage(inherited, stage) * expect(structure, parent, stage, next_values, power)
    if layout is None or own is None:
        return above
    return above + expect(structure._replace(layout=layout), own, stage, next_values, power)


def _backed_up(structure: Structure, parameters: Parameters, stage: Array, next_values: Array) -> Array:
    return at_stage(parameters.rewards, stage) + expect(structure, parameters.transitions, stage, next_values)


def action_values(structure: Structure, parameters: Parameters, values: Float[Array, "stage state"]) -> Array:
    """Q = r + γpV at every stage, for any V."""
    later = later_values(structure, values)
    if len(later) == 1:
        return _backed_up(structure, parameters, jnp.zeros((), int), later[0])[None]
    return jax.lax.map(lambda each: _backed_up(structure, parameters, *each), (jnp.arange(len(later)), later))


def backward(
    structure: Structure, backup: Backup, dtype: Any = float, *, last: Any = None, unroll: bool = False
) -> Values:
    """Run `backup` from the last stage of a finite horizon to the first. Its values may be a pytree like `last`."""

    def step(next_values: Any, stage: Array) -> tuple[Any, Values]:
        values = Values(*backup(stage, next_values))
        return values.v, values

    last = _last_values(structure, dtype) if last is None else last
    return jax.lax.scan(step, last, jnp.arange(len(structure.available)), reverse=True, unroll=unroll)[1]


def best_value(q: Array, allowed: Array) -> Array:
    """The maximum over allowed actions. A state without any is worth 0."""
    best = jnp.where(allowed, q, -jnp.inf).max(-1)
    return jnp.where(best == -jnp.inf, 0, best)


def greedy(q: Array, allowed: Array) -> Int[Array, "stage state"]:
    """The first of the best allowed actions. Two plain reductions are several times quicker than `argmax`."""
    q, count = jnp.where(allowed, q, -jnp.inf), q.shape[-1]
    return jnp.where(q == q.max(-1, keepdims=True), np.arange(count, dtype=np.int32), count).min(-1) % count


def greedy_weights(q: Array, allowed: Array) -> Bool[Array, "*stage state action"]:
    return (greedy(q, allowed)[..., None] == np.arange(q.shape[-1])) & allowed


def choices(structure: Structure, policy: Int[Array, "stage state"]) -> Bool[Array, "stage state action"]:
    """The mask that allows only a policy's actions."""
    return (policy[..., None] == np.arange(structure.available.shape[-1])) & structure.available


def plan(structure: Structure, parameters: Parameters, allowed: Array | None = None) -> Values:
    """Optimal values under the structure's criterion, over the `allowed` actions. By default all that are available."""
    return structure.criterion.values(structure, parameters, structure.available if allowed is None else allowed)


def evaluate_weights(
    structure: Structure, parameters: Parameters, weights: Float[Array, "#stage state action"]
) -> Values:
    """The values of a policy that takes its actions with these probabilities."""
    return structure.criterion.evaluate(structure, parameters, weights)


def optimal_policy(structure: Structure, parameters: Parameters) -> Int[Array, "stage state"]:
    return greedy(plan(structure, parameters).q, structure.available)


def arrivals(structure: Structure, stage: Array, flow: Float[Array, "state action outcome"]) -> Array:
    """The mass that a flow into a stage's outcomes brings to each state of the next stage."""
    if structure.continuation is not None:
        flow = flow * at_stage(structure.continuation, stage)
    if structure.discount is not None:
        flow = flow * structure.discount
    if (successors := structure.layout.successors) is None:
        return flow.sum((0, 1))
    return jnp.zeros(len(structure.initial), flow.dtype).at[at_stage(successors, stage)].add(flow, **IN_BOUNDS)


def push(structure: Structure, transitions: Array | NestedRows, stage: Array, visits: Array) -> Float[Array, "state"]:
    """The mass that visits to a stage's cells bring to each state of the next stage."""
    cells = transitions.inherited if isinstance(transitions, NestedRows) else transitions
    if structure.layout.owners is None:
        visits = visits.sum(tuple(axis for axis in (0, 1) if cells.shape[axis + 1] == 1), keepdims=True)
    if not isinstance(transitions, NestedRows):
        return arrivals(structure, stage, structure.layout.spread(visits) * at_stage(transitions, stage))
    layout, own, inherited, parent = transitions
    above = push(structure, parent, stage, visits * at_stage(inherited, stage))
    if layout is None or own is None:
        return above
    return above + push(structure._replace(layout=layout), own, stage, visits)


def occupancy(
    structure: Structure, transitions: Array, policy: Array, sources: Float[Array, "stage state"]
) -> Float[Array, "stage state action"]:
    """Expected visits to each cell under a policy's action weights, discounted, with mass entering at `sources`."""
    return structure.criterion.occupancy(structure, transitions, policy, sources)


def row_gradient(structure: Structure, visits: Array, values: Float[Array, "stage state"], stages: int) -> Array:
    """The derivative of a return in rows with this many stages: each cell's visits times its outcomes' values."""
    if stages > 1:
        return (structure.layout.spread(visits) * values_ahead(structure, values))[:stages]
    later = later_values(structure, values)

    def at(stage: Any) -> Array:
        return structure.layout.spread(visits[stage]) * outcome_values(structure, stage, later[stage])

    # Shared rows are summed a stage at a time, so that no table is made with both axes.
    return jax.lax.fori_loop(1, len(visits), lambda stage, total: total + at(stage), at(0))[None]


def start_sources(structure: Structure) -> Float[Array, "stage state"]:
    return jnp.zeros(structure.available.shape[:2]).at[0].set(structure.initial)


def reachable(structure: Structure, support: Array, allowed: Array) -> Bool[Array, "stage state"]:
    """The (stage, state) that allowed actions can reach through the outcomes in `support`."""
    return structure.criterion.reachable(structure, support, allowed)


def pool_stages(by_stage: Array, stages: int) -> Array:
    """Collect a quantity of each stage onto parameters with this many stages."""
    return by_stage.sum(0, keepdims=True) if stages == 1 else by_stage[:stages]
