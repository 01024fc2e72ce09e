"""The challenger for a posterior that is known only through draws."""

from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.agents.challengers import Challenger, Tries
from bayes_pips.alternative.event import Event
from bayes_pips.inference.hamiltonian import ChainState
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.online import SampledKnowledge
from bayes_pips.mdp.planning import Parameters

_MAX_PUSHES = 24


class HamiltonianChallenger(Challenger):
    """A Hamiltonian chain on the inflated posterior that bounces off the edge of Alt, one trajectory an episode.

    When the answer changes and leaves it outside, it is pushed back along the margin's gradient.
    """

    def init(self, knowledge: Any, event: Event) -> ChainState:
        return knowledge.chain_state

    def draw(
        self, state: ChainState, knowledge: Any, eta: Array, event: Event, episode: Array, key: PRNGKeyArray
    ) -> tuple[Parameters, ChainState, Tries]:
        target = knowledge.target

        def push(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            position, _, count = carry
            parameters, pull_back = jax.vjp(target.parameters, position)
            margin, gradient = event.linearise(parameters)
            normal = state.scale * pull_back(gradient)[0]
            length = jnp.maximum(jnp.linalg.norm(normal), 1e-300)
            step = jnp.where(margin > 0, 0, jnp.clip(0.1 - margin / length, 0, 2))
            return position + step * state.scale * normal / length, margin > 0, count + 1

        start: Any = (state.position, False, 0)
        position, inside, _ = jax.lax.while_loop(lambda carry: ~carry[1] & (carry[2] < _MAX_PUSHES), push, start)
        # Where there is no gradient to follow, the unconstrained chain's draws give other places to try.
        chain_state = jax.lax.cond(
            inside,
            lambda: state._replace(position=position).moved(key, target, eta, event),
            lambda: knowledge.chain_state,
        )
        return target.parameters(chain_state.position), chain_state, Tries(jnp.ones(()), 1.0 - inside)


@singledispatch
def drawing_given_alt(knowledge: Knowledge, tilting: Challenger) -> Challenger:
    """Each kind of posterior has its way to draw from Alt."""
    return tilting


@drawing_given_alt.register
def _(knowledge: SampledKnowledge, tilting: Challenger) -> Challenger:
    return HamiltonianChallenger()
