"""Single seed randomisation (Xiong, Shen, Cui, Fazel and Du, 2022)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.agents.frequencies import Frequencies
from bayes_pips.agents.optimism import capped_bernstein
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.planning import Values, greedy
from bayes_pips.mdp.rollout import Episode


class SSR(Agent):
    """UCBVI with its bonus multiplied by one N(0, 1) draw an episode, which all cells share.

    This is Xiong et al. (2022). We clip the values to twice their range around the least possible return.
    """

    def require_suited(self, objective: Objective) -> None:
        objective.require_plain_sum(type(self).__name__, "Use SharpPIPS, PSRL or Uniform.")

    def init(self, knowledge: Knowledge) -> Frequencies:
        return Frequencies.of(knowledge, rough=True)

    def values(self, state: Frequencies, knowledge: Knowledge, episode: Array, noise: Array) -> Values:
        """The randomised Q and V. With rewards in [0, 1], V is clipped to ± twice the steps left."""
        bonus = capped_bernstein(episode, state.limits.span)

        def clip(stage: Array, q: Array) -> Array:
            floor, span = state.limits.floor(stage), state.limits.span(stage)
            return jnp.clip(q, floor - 2 * span, floor + 2 * span)

        return state.plan(knowledge, knowledge.empirical().rewards, lambda *cell: noise * bonus(*cell), clip)

    def propose(
        self, state: Frequencies, knowledge: Knowledge, episode: Array, key: PRNGKeyArray
    ) -> tuple[Policy, Frequencies]:
        q = self.values(state, knowledge, episode, jax.random.normal(key)).q
        return greedy(q, knowledge.structure.available), state

    def update(self, state: Frequencies, knowledge: Knowledge, played: Episode) -> Frequencies:
        return state.after(knowledge, played)
