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
from bayes_pips.inference.tracking import SMALL, Approximation, log_posterior
from bayes_pips.mdp.planning import Parameters

# Hyperparameters move every few episodes, and less often as each episode adds less.
_PAUSE, _PAUSE_GROWTH = 4, 1.002
_MOVES_A_DRAW, _LOST = 2, 15.0
# Beyond this many coordinates, factoring the covariance would take seconds each time.
_LARGEST_COVARIANCE = 2048


@dataclass(frozen=True)
class _WithChain(Knowledge):
    chain_state: ChainState
    program: Program = field(metadata={"static": True})
    independent: bool = field(metadata={"static": True})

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

    def estimate(self) -> Parameters:
        return self.empirical() if self.independent else self.belief(every_row=True).information(self.reward_std).mean


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SampledKnowledge(_WithChain):
    """A posterior that is known only through its density. Its conjugate fields describe the enclosing class."""

    approximation: Approximation | None
    full_support: bool = field(metadata={"static": True})
    fixed_rows: bool = field(metadata={"static": True})

    @property
    def target(self) -> FullTarget:
        return FullTarget(self.data, self.program)

    @property
    def joint(self) -> Approximation | None:
        return self.approximation

    @property
    def restricted(self) -> bool:
        return not self.full_support

    def caught_up(self, key: PRNGKeyArray | None = None) -> Self:
        if self.approximation is None:
            return self
        normal = self.approximation

        def refit() -> tuple[Approximation, Array]:
            target, position = self.target, self.chain_state.position
            own = random_key(seeded(0)) if key is None else key
            fitted = normal.refitted(own, target, position, self.fixed_rows)
            # A draw lies about half a nat a coordinate below the mode. A chain far below that has been left behind.
            lost = log_posterior(target, fitted.centre) - log_posterior(target, position) > len(position) + _LOST
            return fitted, jnp.where(lost, fitted.centre, position)

        due = self.tally.visits.sum() >= normal.due_at
        fitted, position = jax.lax.cond(due, refit, lambda: (normal, self.chain_state.position))
        return replace(self, approximation=fitted, chain_state=self.chain_state._replace(position=position))

    @property
    def _root(self) -> Array | None:
        """The covariance's root, if moves are cheap in its metric. Each then nearly forgets where it began."""
        return self.approximation.root if self.approximation and self.program.size <= SMALL else None

    def _moved(self, chain_state: ChainState, key: PRNGKeyArray) -> ChainState:
        return chain_state.moved(key, self.target, 1.0, root=self._root)

    def refreshed(self, key: PRNGKeyArray, episode: Array) -> Self:
        known = self.caught_up(jax.random.fold_in(key, 2))

        def move() -> tuple[ChainState, Array]:
            chain_state = known._moved(known.chain_state, key)
            reward_std = self.target.sites(chain_state.position).get("reward_std", self.reward_std)
            return chain_state, jnp.asarray(reward_std, float)

        # Where draws owe so little to the chain, it need only keep up with the data.
        rests = (self._root is not None) & (episode % jnp.ceil(episode * (_PAUSE_GROWTH - 1)) > 0)
        chain_state, reward_std = jax.lax.cond(rests, lambda: (known.chain_state, known.reward_std), move)
        return replace(known, chain_state=chain_state, reward_std=reward_std)

    def draw(self, key: PRNGKeyArray) -> Parameters:
        """A few moves on from the chain's position, which depend on the key alone."""
        keys = jax.random.split(key, _MOVES_A_DRAW)
        moved = jax.lax.scan(lambda chain, key: (self._moved(chain, key), None), self.chain_state, keys)[0]
        return self.target.parameters(moved.position)

    def estimate(self) -> Parameters:
        if self.approximation is None:
            return self.empirical() if self.independent else self.target.parameters(self.chain_state.position)
        return self.target.parameters(self.approximation.uphill(self.target)[0].centre)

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
    chain: Any = {"chain_state": chain_state, "program": program, "independent": model.independent}
    if model.method == "collapsed":
        conditional = CollapsedTarget(knowledge, 1.0, program).evaluate(chain_state.position)[2]
        return _on_device(CollapsedKnowledge(**vars(conditional), **chain, refresh_at=jnp.zeros((), float)))
    joint = not model.independent and program.size <= _LARGEST_COVARIANCE
    chain["approximation"] = Approximation.of_prior(FullTarget(knowledge, program)) if joint else None
    chain |= {"full_support": model.full_support, "fixed_rows": model.fixed_rows}
    return _on_device(SampledKnowledge(**vars(knowledge), **chain))
