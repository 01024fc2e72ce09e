"""SharpPIPS: PIPS with a sharpened challenger and a best response. The paper's theorems do not cover it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.base import Policy
from bayes_pips.agents.challengers import Challenger
from bayes_pips.agents.forced import ForcedExploration
from bayes_pips.agents.learners import BestResponse, Learner
from bayes_pips.agents.pips import PIPS, PIPSState
from bayes_pips.agents.sharp_challenger import SharpChallenger
from bayes_pips.checks import number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.rollout import Episode

# A response is kept for at most this share of the episodes so far.
_LONGEST_HOLD = 0.005


class SharpState(NamedTuple):
    """The last response, and the exploration reward and the episodes left before the next."""

    game: PIPSState
    weights: Float[Array, "stage state action"]
    reward: Float[Array, "stage state action"]
    allowance: Float[Array, ""]
    expires: Float[Array, ""]


class SharpPIPS(PIPS):
    """Explores the few cells on which the answer depends. Takes PIPS's arguments, with other defaults.

    Args:
        hold: A response is played again until it has earned this much exploration reward, in nats. By default 0.02,
            or 0.5 with ε > 0, where the reward is that of a few rivals and not an average over all.
    """

    challenger: Challenger = SharpChallenger()
    learner: Learner = BestResponse()
    forced: ForcedExploration = ForcedExploration(decay=0.7)
    inflation: float = 0.0
    stickiness: float = 0.0
    hold: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hold is not None:
            self._check("hold", number)

    def init(self, knowledge: Knowledge) -> SharpState:
        cells = jnp.zeros(knowledge.structure.available.shape)
        return SharpState(super().init(knowledge), cells, cells, *jnp.zeros(2))

    def propose(
        self, state: SharpState, knowledge: Knowledge, episode: Array, key: PRNGKeyArray
    ) -> tuple[Policy, SharpState]:
        round_key, play_key = jax.random.split(key)
        hold = (0.02 if self.epsilon is None else 0.5) if self.hold is None else self.hold

        def respond() -> SharpState:
            game, weights, reward = self.play_round(state.game, knowledge, episode, round_key)
            return SharpState(game, weights, reward, jnp.asarray(hold, float), episode * (1 + _LONGEST_HOLD))

        state = jax.lax.cond((state.allowance <= 0) | (episode > state.expires), respond, lambda: state)
        return self._played(play_key, knowledge, episode, state.weights), state

    def update(self, state: SharpState, knowledge: Knowledge, played: Episode) -> SharpState:
        earned = state.reward[played.cells(len(state.reward))]
        return state._replace(allowance=state.allowance - (earned * played.alive).sum())

    def recommend(self, state: SharpState, knowledge: Knowledge) -> Policy:
        return super().recommend(state.game, knowledge)

    def report(self, state: SharpState) -> dict[str, Array]:
        return super().report(state.game)
