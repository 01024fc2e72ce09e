"""Upper confidence bound value iteration (Azar, Osband and Munos, 2017)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.agents.frequencies import Frequencies, Limits, by_cell
from bayes_pips.agents.optimism import Bonus, capped_bernstein
from bayes_pips.alternative.confidence import ConfidenceSets, mean_radius
from bayes_pips.checks import error_chance
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.planning import Values, at_stage, greedy
from bayes_pips.mdp.rollout import Episode


class UCBVIState(NamedTuple):
    """`value` is that of the last plan, from the start distribution."""

    frequencies: Frequencies
    value: Float[Array, ""]


class UCBVI(Agent):
    """Plays greedily for the empirical MDP's values plus a bonus.

    Args:
        delta: Without it, the bonus is the one that Kone and Jamieson ran, which promises nothing. With it, the
            values are at least V* in every episode, with probability at least 1 − δ.

    Note:
        This is Azar, Osband and Munos (2017). Of `prior` it takes the support, shared stages, reward range and known
        rewards. Let n be a cell's visits or 1, g the range of the value from this stage on, and b that of an outcome's
        value. Without δ the bonus is min(√(Var V · log(t + 1)/n) + g log(t + 1)/n, g), which has no term for the
        rewards' noise.

        With δ, let ρ = √((n + 1)(log(n + 1) + 2 log(2SAH/δ)))/n. By the normal mixture martingale, a mean of
        σ-sub-Gaussian terms ever leaves the radius σρ with probability at most δ/(2SAH). The bonus is σρ + bρ/2, as the
        same holds for the fixed function V*. So values that are optimistic at one stage are at the stage before. This
        needs a known σ, and an MDP within the prior's class. We use this form because the paper's needs the number of
        episodes in advance.

        Actions are ranked before the values are capped, since a cap would tie most early actions.
    """

    delta: float | None = None

    def __post_init__(self) -> None:
        if self.delta is None:
            return
        self._check("delta", error_chance)
        if self.likelihood == "unknown_variance":
            raise ValueError(
                "UCBVI's promise needs the rewards' σ, and the likelihood 'unknown_variance' leaves it unknown. "
                "Use 'gaussian' or 'bernoulli', or leave delta out."
            )

    def require_suited(self, objective: Objective) -> None:
        objective.require_plain_sum(type(self).__name__, "Use SharpPIPS, PSRL or Uniform.")

    def init(self, knowledge: Knowledge) -> UCBVIState:
        frequencies = Frequencies.of(knowledge, rough=self.delta is None)
        return UCBVIState(frequencies, frequencies.limits.ceiling(0))

    def values(self, state: UCBVIState, knowledge: Knowledge, episode: Array) -> Values:
        """The optimistic Q and V. Only V is capped at the largest possible return."""
        limits = state.frequencies.limits
        if self.delta is None:
            rewards, bonus = knowledge.empirical().rewards, capped_bernstein(episode, limits.span)
        else:
            rewards, bonus = _hoeffding(knowledge, limits, self.delta)
        return state.frequencies.plan(knowledge, rewards, bonus, lambda stage, q: jnp.minimum(q, limits.ceiling(stage)))

    def propose(
        self, state: UCBVIState, knowledge: Knowledge, episode: Array, key: PRNGKeyArray
    ) -> tuple[Policy, UCBVIState]:
        structure, (q, v) = knowledge.structure, self.values(state, knowledge, episode)
        return greedy(q, structure.available), state._replace(value=(structure.initial * v[0]).sum())

    def update(self, state: UCBVIState, knowledge: Knowledge, played: Episode) -> UCBVIState:
        return state._replace(frequencies=state.frequencies.after(knowledge, played))

    def report(self, state: UCBVIState) -> dict[str, Array]:
        return {"optimistic_value": state.value}


def _hoeffding(knowledge: Knowledge, limits: Limits, delta: float) -> tuple[Array, Bonus]:
    """Upper rewards, and a bonus that covers (p − p̂)V*. Each cell spends δ/(2SAH) on each."""
    confidence = jnp.log(2.0 * knowledge.structure.available.size) - jnp.log(delta)
    uncertain = by_cell(knowledge.layout.total(knowledge.concentration > 0) > 1)

    def bonus(stage: Array, variance: Array, visits: Array, next_values: Array) -> Array:
        # The radius holds for all counts at once. At one visit it is 2 or more, which an unvisited cell needs.
        radius = mean_radius(visits, confidence)
        return at_stage(uncertain, stage) * limits.outcome_span(stage) / 2 * radius

    return ConfidenceSets.of(knowledge, knowledge.reward_std, delta).high, bonus
