"""Challengers: draws from the inflated posterior in which the current answer is wrong."""

from typing import Any, NamedTuple, Self

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.parts import Part
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.tilting import origin
from bayes_pips.checks import whole_number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters


class Tries(NamedTuple):
    """Running totals: the candidates drawn, and the episodes that ended without an alternative."""

    draws: Float[Array, ""]
    misses: Float[Array, ""]


class Round(NamedTuple):
    """What a challenger answers: the posterior, its inflation η, and Alt of the current answer.

    A challenger's transition probabilities count as at least `floor`.
    """

    knowledge: Knowledge
    eta: Float[Array, ""]
    event: Event
    episode: Float[Array, ""]
    floor: Float[Array, ""]


class Challenger(Part):
    """Subclass this and write `draw`, or `reward` to give the exploration reward without a draw."""

    def certifying(self) -> Self:
        """The challenger to use when the agent's own answer is to be certified."""
        return self

    def init(self, knowledge: Knowledge, event: Event) -> Any:
        return ()

    def draw(
        self, state: Any, knowledge: Knowledge, eta: Array, event: Event, episode: Array, key: PRNGKeyArray
    ) -> tuple[Parameters, Any, Tries]:
        """A challenger, the next state, and this episode's tries."""
        raise NotImplementedError

    def reward(
        self, state: Any, now: Round, key: PRNGKeyArray
    ) -> tuple[Float[Array, "stage state action"], Any, Tries]:
        """Each cell's KL divergence from the empirical MDP to a challenger (Equation 3), floored at 0."""
        knowledge = now.knowledge
        challenger, state, tries = self.draw(state, knowledge, now.eta, now.event, now.episode, key)
        return knowledge.divergence(knowledge.estimate(), challenger, now.floor), state, tries


class RejectionChallenger(Challenger):
    """The paper's: draw until one is an alternative. The cost grows like exp(η t Γ_M).

    After `max_draws` it uses the last draw, which is no alternative, and counts a miss.
    """

    max_draws: int = 2000

    def __post_init__(self) -> None:
        self._check("max_draws", whole_number)

    def draw(
        self, state: Any, knowledge: Knowledge, eta: Array, event: Event, episode: Array, key: PRNGKeyArray
    ) -> tuple[Parameters, Any, Tries]:
        belief = knowledge.belief(eta)

        def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            candidate = belief.sample(jax.random.fold_in(key, carry[1]))
            return candidate, carry[1] + 1, event.contains(candidate)

        start: Any = (belief.parameters(origin(belief)), 0, False)
        candidate, draws, found = jax.lax.while_loop(
            lambda carry: ~carry[2] & (carry[1] < self.max_draws), attempt, start
        )
        return candidate, state, Tries(1.0 * draws, 1.0 - found)
