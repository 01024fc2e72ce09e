"""The discounted return without a horizon, as a criterion for compiled code. Its tables have one stage."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from bayes_pips.mdp.chain import DENSE_STATES, Chain
from bayes_pips.mdp.planning import (
    Backup,
    Criterion,
    Parameters,
    Structure,
    Taken,
    Values,
    action_values,
)

# A state's Bellman equation holds when it does to this share of its terms. A value that is exactly 0 has no such
# share, so it gets the second one of the largest value.
_ROUNDING, _NOTHING = 1e-14, 1e-22
# Where a linear solve is slow, plain backups first carry the last one's news this many steps further.
_LOOKAHEAD = 24
# A plan takes about as long as one over so many stages.
PASSES_WITHOUT_HORIZON = 20


@jax.tree_util.register_static
@dataclass(frozen=True)
class Discounted(Criterion):
    """Every fixed point is found by linear solves, so the work hardly grows as γ nears 1."""

    infinite = True

    def recurse(self, structure: Structure, backup: Backup, taken: Taken, dtype: Any = float) -> Values:
        """By Newton's method, which for a maximum over actions is policy iteration."""
        states, stage = len(structure.initial), jnp.zeros((), int)
        lookahead = _LOOKAHEAD * (states > DENSE_STATES)

        def linearised(values: Array) -> tuple[Chain, Array]:
            output, backed_up = backup(stage, values)
            return Chain.of(structure, *taken(output, values)), backed_up - values

        def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            values, _, rounds = carry
            if lookahead:
                values = jax.lax.fori_loop(
                    0, lookahead, lambda _, v: jax.lax.stop_gradient(backup(stage, v)[1]), values
                )
            chain, residual = jax.lax.stop_gradient(linearised(values))
            sizes = jnp.abs(values)
            unsolved = (jnp.abs(residual) > _ROUNDING * (sizes + chain.ahead(sizes)) + _NOTHING * sizes.max()).any()
            return jax.lax.cond(unsolved, lambda: values + chain.values(residual), lambda: values), unsolved, rounds + 1

        start: Any = jnp.zeros(states), True, 0
        most = 200 + 2 * states // (1 + lookahead)
        values = jax.lax.while_loop(lambda carry: carry[1] & (carry[2] < most), improve, start)[0]
        return jax.tree.map(lambda part: part[None], Values(*backup(stage, _at_root(values, *linearised(values)))))

    def evaluate(self, structure: Structure, parameters: Parameters, weights: Array) -> Values:
        paid = action_values(structure, parameters, jnp.zeros((1, len(structure.initial))))
        values = Chain.of(structure, parameters.transitions, weights[0]).values((paid * weights).sum(-1)[0])
        q = action_values(structure, parameters, values[None])
        return Values(q, (q * weights).sum(-1))

    def occupancy(self, structure: Structure, transitions: Any, weights: Array, sources: Array) -> Array:
        return Chain.of(structure, transitions, weights[0]).occupancy(sources[0])[:, None] * weights

    def reachable(self, structure: Structure, support: Array, allowed: Array) -> Array:
        return Chain.of(structure, 1.0 * support, allowed[0]).reached(structure.initial > 0)[None]

    def later(self, structure: Structure, values: Array) -> Array:
        return values


@jax.custom_jvp
def _at_root(values: Array, chain: Chain, residual: Array) -> Array:
    """The values, with the derivative that keeps their residual at 0."""
    return values


@_at_root.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    return primals[0], primals[1].values(tangents[2])
