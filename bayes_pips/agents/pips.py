"""Policy identification via posterior sampling (Kone and Jamieson, 2026, Algorithms 1, 2 and 4)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.agents.challengers import Challenger, ConditionalChallenger, Tries
from bayes_pips.agents.forced import ForcedExploration
from bayes_pips.agents.learners import AdaHedge, Learner, LearnerState
from bayes_pips.agents.optimism import bernstein, explore_optimistically
from bayes_pips.agents.walking_challenger import WalkingChallenger
from bayes_pips.alternative.event import Event
from bayes_pips.checks import number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.online import SampledKnowledge
from bayes_pips.mdp.planning import Parameters

# The bonus of unvisited cells compounds over stages. This keeps its square finite on long horizons.
_CEILING = 1e140


class PIPSState(NamedTuple):
    challenger: Any
    learner: LearnerState
    tries: Tries


class PIPS(Agent):
    """Explores where the empirical MDP differs from a posterior draw in which its best policy is not optimal.

    Args:
        prior: A NumPyro model. By default the paper's.
        challenger: How that draw is made.
        learner: The online learner of each (stage, state).
        forced: The forced exploration.
        inflation: The draw is from the posterior with η = (t + 1)^−inflation.
        clipping: α. The draw's transition probabilities count as at least exp(−t^α).
    """

    challenger: Challenger = ConditionalChallenger()
    learner: Learner = AdaHedge()
    forced: ForcedExploration = ForcedExploration()
    inflation: float = 0.25
    clipping: float = 0.1

    def __post_init__(self) -> None:
        self._check("inflation", number, maximum=1)
        self._check("clipping", number, maximum=0.5)

    def init(self, knowledge: Knowledge) -> PIPSState:
        challenger = self._challenger_for(knowledge).init(knowledge, self._event(knowledge))
        return PIPSState(challenger, self.learner.init(knowledge.structure.available), Tries(*jnp.zeros(2)))

    def _challenger_for(self, knowledge: Knowledge) -> Challenger:
        sampled = isinstance(knowledge, SampledKnowledge) and isinstance(self.challenger, ConditionalChallenger)
        return WalkingChallenger() if sampled else self.challenger

    def _event(self, knowledge: Knowledge) -> Event:
        return Event.of(knowledge, super().recommend((), knowledge), 0.0, True, knowledge.visited)

    def propose(
        self, state: PIPSState, knowledge: Knowledge, episode: Array, key: PRNGKeyArray
    ) -> tuple[Policy, PIPSState]:
        challenger_key, play_key = jax.random.split(key)
        available = knowledge.structure.available
        eta = (episode + 1.0) ** -self.inflation
        challenger, chain, tries = self._challenger_for(knowledge).draw(
            state.challenger, knowledge, eta, self._event(knowledge), episode, challenger_key
        )
        weights = self.learner.weights(state.learner, available)
        gains = self.gains(knowledge, self.exploration_reward(knowledge, challenger, episode), weights, episode)
        learner = self.learner.update(state.learner, gains, available)
        policy = self.forced.play(play_key, knowledge, episode, weights)
        return policy, PIPSState(chain, learner, jax.tree.map(jnp.add, state.tries, tries))

    def exploration_reward(
        self, knowledge: Knowledge, challenger: Parameters, episode: Array
    ) -> Float[Array, "stage state action"]:
        """Each cell's KL divergence from the empirical MDP to the challenger (Equation 3), floored at 0."""
        return knowledge.divergence(knowledge.empirical(), challenger, jnp.exp(-(episode**self.clipping)))

    def gains(
        self, knowledge: Knowledge, reward: Array, weights: Array, episode: Array
    ) -> Float[Array, "stage state action"]:
        """The optimistic Q of the exploration policy (Equation 4)."""
        return explore_optimistically(knowledge, reward, bernstein(episode), _CEILING, weights).q

    def report(self, state: PIPSState) -> dict[str, Array]:
        return {"challenger_draws": state.tries.draws, "challenger_misses": state.tries.misses}
