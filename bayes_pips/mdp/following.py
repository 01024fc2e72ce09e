"""Values and gradients of one deterministic policy. Over a finite horizon they read only the rows that it takes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bayes_pips.mdp.planning import (
    IN_BOUNDS,
    NestedRows,
    Parameters,
    Structure,
    arrivals,
    at_stage,
    backward,
    choices,
    evaluate_weights,
    expect,
    later_values,
    occupancy,
    outcome_values,
    row_gradient,
)

Policy = Int[Array, "stage state"]
ByState = Float[Array, "stage state"]


class _Stage(NamedTuple):
    """One stage of an MDP in which each state has the policy's action alone. `places` and `real` are the layout's."""

    structure: Structure
    rows: Any
    cells: Array
    places: Array
    real: Any

    @classmethod
    def of(cls, structure: Structure, transitions: Array, stage: Array, actions: Array) -> "_Stage":
        cells = jnp.arange(len(actions), dtype=jnp.int32) * structure.available.shape[-1] + actions.astype(jnp.int32)
        layout, places, real = structure.layout.taken(cells)
        shape = transitions.shape[1:]

        def taken(table: Any) -> Any:
            if table is None:
                return None
            listed = jnp.broadcast_to(table, (len(table), *shape)).reshape(-1, shape[-1])
            first = jnp.minimum(stage, len(table) - 1) * (len(listed) // len(table))
            return listed.at[places if len(table) == 1 else first + places].get(**IN_BOUNDS)[None, :, None]

        layout = layout._replace(successors=taken(structure.layout.successors))
        own = structure._replace(
            layout=layout, continuation=taken(structure.continuation), payoffs=taken(structure.payoffs)
        )
        return cls(own, taken(transitions) * real, cells, places, real)


def follow(structure: Structure, parameters: Parameters, policy: Policy) -> ByState:
    """The policy's values. A state without an action is worth 0."""
    if isinstance(parameters.transitions, NestedRows) or structure.criterion.infinite:
        return evaluate_weights(structure, parameters, choices(structure, policy)).v
    acting = structure.available.any(-1)

    def backup(stage: Array, next_values: Array) -> tuple[None, Array]:
        own = _Stage.of(structure, parameters.transitions, stage, at_stage(policy, stage))
        rewards = at_stage(parameters.rewards, stage).ravel().at[own.cells].get(**IN_BOUNDS)
        ahead = expect(own.structure, own.rows, stage, next_values)[:, 0]
        return None, jnp.where(at_stage(acting, stage), rewards + ahead, 0)

    return backward(structure, backup, parameters.rewards.dtype).v


def policy_value(structure: Structure, parameters: Parameters, policy: Policy) -> Float[Array, ""]:
    """A policy's expected return."""
    return structure.initial @ follow(structure, parameters, policy)[0]


def value_gradient(
    structure: Structure, parameters: Parameters, policy: Policy, values: ByState, sources: ByState, onto: Parameters
) -> Parameters:
    """`onto` plus the gradient of a policy's return from `sources`, given its `values`.

    For occupancy d, that is d in the rewards and d·V in the rows.
    """
    transitions, (horizon, states, actions) = parameters.transitions, structure.available.shape
    if structure.criterion.infinite:
        visits = occupancy(structure, transitions, choices(structure, policy), sources)
        return Parameters(onto.transitions + row_gradient(structure, visits, values, 1), onto.rewards + visits)
    later, acting = later_values(structure, values), structure.available.any(-1)

    def step(carry: tuple[Array, Array, Array], stage: Array) -> tuple[Any, None]:
        arrived, rows, rewards = carry
        own = _Stage.of(structure, transitions, stage, at_stage(policy, stage))
        mass = jnp.where(at_stage(acting, stage), arrived + at_stage(sources, stage), 0)[:, None]
        flow = own.structure.layout.spread(mass)
        slopes = flow * own.real * outcome_values(own.structure, stage, at_stage(later, stage))
        # A last stage that has no rows of its own has no slopes either.
        first = jnp.minimum(stage, len(transitions) - 1) * (len(rows) // len(transitions))
        rows = rows.at[first + own.places].add(slopes[:, 0].astype(rows.dtype), **IN_BOUNDS)
        cells = jnp.minimum(stage, len(parameters.rewards) - 1) * states * actions + own.cells
        rewards = rewards.at[cells].add(mass[:, 0], **IN_BOUNDS)
        return (arrivals(own.structure, stage, flow * own.rows[0]), rows, rewards), None

    start = jnp.zeros_like(sources[0]), onto.transitions.reshape(-1, transitions.shape[-1]), onto.rewards.ravel()
    _, rows, rewards = jax.lax.scan(step, start, jnp.arange(horizon))[0]
    return Parameters(rows.reshape(transitions.shape), rewards.reshape(parameters.rewards.shape))
