"""Sampled posteriors inside an agent's loop: one warm-started chain moves as the data arrive."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.inference.belief import Belief
from bayes_pips.inference.hamiltonian import ChainState
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import Model
from bayes_pips.inference.program import Program, bulk_of, forward_draws
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.inference.targets import CollapsedTarget, FullTarget
from bayes_pips.mdp.planning import Parameters

# Hyperparameters move every few episodes, and less often as each episode adds less.
_PAUSE, _PAUSE_GROWTH = 4, 1.002


@dataclass(frozen=True)
class _WithChain(Knowledge):
    chain_state: ChainState
    program: Program = field(metadata={"static": True})

    @property
    def learnt(self) -> Any:
        return self

    def having(self, learnt: Any) -> Self:
        return learnt


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CollapsedKnowledge(_WithChain):
    """The conjugate posterior given the chain's current hyperparameters."""

    refresh_at: Array

    def refreshed(self, key: PRNGKeyArray, episode: Array) -> Self:
        def refresh() -> Any:
            target = CollapsedTarget(self.data, 1.0, self.program)
            chain_state = self.chain_state.moved(key, target, 1.0)
            conditional = target.evaluate(chain_state.position)[2]
            return replace(
                self, **vars(conditional), chain_state=chain_state, refresh_at=episode * _PAUSE_GROWTH + _PAUSE
            )

        return jax.lax.cond(episode >= self.refresh_at, refresh, lambda: self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SampledKnowledge(_WithChain):
    """A posterior that is known only through draws. Its conjugate fields are those of the flat prior."""

    has_belief = False

    @property
    def target(self) -> FullTarget:
        return FullTarget(self.data, self.program)

    def refreshed(self, key: PRNGKeyArray, episode: Array) -> Self:
        chain_state = self.chain_state.moved(key, self.target, 1.0)
        reward_std = self.target.sites(chain_state.position).get("reward_std", self.reward_std)
        return replace(self, chain_state=chain_state, reward_std=jnp.asarray(reward_std, float))

    def draw(self, key: PRNGKeyArray) -> Parameters:
        return self.target.parameters(self.chain_state.position)

    def belief(self, eta: Any = 1.0, *, every_row: bool = False) -> Belief:
        raise ValueError("This agent or part needs a conjugate posterior, and its prior has none. Use knowledge.draw.")


def _on_device(knowledge: Knowledge) -> Knowledge:
    """All but the empty tally, which takes no memory until a run copies it."""
    nothing: Any = None
    return replace(jax.device_put(replace(knowledge, tally=nothing)), tally=knowledge.tally)


def starting_knowledge(model: Model, reward_std: float) -> Knowledge:
    knowledge = model.knowledge(reward_std)
    if model.method == "conjugate":
        return _on_device(knowledge)
    program = model.hyperparameters if model.method == "collapsed" else model.program
    chain_state = ChainState.at(*bulk_of(forward_draws(program, random_key(seeded(0)))))
    if model.method == "nuts":
        return _on_device(SampledKnowledge(**vars(knowledge), chain_state=chain_state, program=program))
    conditional = CollapsedTarget(knowledge, 1.0, program).evaluate(chain_state.position)[2]
    return _on_device(
        CollapsedKnowledge(
            **vars(conditional), chain_state=chain_state, program=program, refresh_at=jnp.zeros((), float)
        )
    )
