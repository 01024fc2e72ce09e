"""BPI-UCBVI and its stopping rule (Ménard et al., 2021), for noisy rewards."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_pips.agents.base import Policy
from bayes_pips.agents.frequencies import Frequencies, by_cell
from bayes_pips.agents.proved_stopping import ProvedStopping
from bayes_pips.agents.stopping import Question, StoppingRule, Verdict
from bayes_pips.agents.ucbvi import UCBVI, UCBVIState
from bayes_pips.alternative.confidence import ConfidenceSets
from bayes_pips.checks import KeywordError, error_chance
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Values, at_stage, backward, best_value, choices, greedy
from bayes_pips.precision import compiled


class Bounds(NamedTuple):
    """V* lies between `lower` and `upper`. A policy's value is at least `assured`, which is `upper` less its G."""

    upper: Float[Array, "*stage state"]
    lower: Float[Array, "*stage state"]
    assured: Float[Array, "*stage state"]


def value_bounds(
    frequencies: Frequencies, knowledge: Knowledge, reward_std: Any, delta: float, policy: Policy | None = None
) -> tuple[Float[Array, "stage state action"], Bounds]:
    """The upper Q before its cap, and the bounds. Without a policy, `assured` is not computed."""
    structure, limits = knowledge.structure, frequencies.limits
    horizon, states, actions = structure.available.shape
    confidence = jnp.log(3.0 * structure.available.size) - jnp.log(delta)
    # The rewards' intervals spend half of the δ that they are given, so a third of this one.
    sets = ConfidenceSets.of(knowledge, reward_std, 2 * delta / 3)
    visits, outcomes = by_cell(jnp.maximum(knowledge.row_visits, 1)), by_cell(knowledge.layout.total(sets.possible))
    growth = jnp.log(8 * jnp.e * (visits + 1))
    # β*/n and β/n. A row with one possible outcome is known.
    scalar_term, row_term = ((outcomes > 1) * (confidence + terms * growth) / visits for terms in (1, outcomes))

    def backup(stage: Array, later: Bounds) -> tuple[Array, Bounds]:
        def best(q: Array, allowed: Array) -> Array:
            return best_value(jnp.maximum(q, limits.floor(stage)).reshape(states, actions), at_stage(allowed, stage))

        high, low = at_stage(by_cell(sets.high), stage), at_stage(by_cell(sets.low), stage)
        above, variance = frequencies.moments(structure, stage, later.upper)
        below = frequencies.moments(structure, stage, later.lower)[0]
        root = jnp.sqrt(variance * at_stage(scalar_term, stage))
        linear = horizon * limits.outcome_span(stage) * at_stage(row_term, stage)
        bonus = 3 * root + 14 * linear + (above - below) / horizon
        q = high + above + bonus
        capped, assured = jnp.minimum(q, limits.ceiling(stage)), later.assured
        if policy is not None:
            carried = above - frequencies.moments(structure, stage, later.assured)[0]
            gap = high - low + 6 * root + 36 * linear + (1 + 3 / horizon) * carried
            assured = best(capped - gap, choices(structure, policy))
        upper, lower = best(capped, structure.available), best(low + below - bonus, structure.available)
        return q.reshape(states, actions), Bounds(upper, lower, assured)

    return backward(structure, backup, last=Bounds(*jnp.zeros((3, states))))  # type: ignore[return-value]


@compiled()
def _loss_bound(knowledge: Knowledge, reward_std: float, delta: float, policy: Policy) -> Float[Array, ""]:
    bounds = value_bounds(Frequencies.of(knowledge), knowledge, reward_std, delta, policy)[1]
    return knowledge.structure.initial @ (bounds.upper[0] - bounds.assured[0])


class BPIUCBVIStopping(ProvedStopping):
    """Stops when BPI-UCBVI's bound G on the policy's loss is at most ε. It holds whichever agent gathered the data."""

    def check(self, question: Question) -> Verdict:
        if question.epsilon == 0:
            raise KeywordError("BPI-UCBVI's bound on the loss never reaches 0. Set", "epsilon", "above 0.")
        bound = float(_loss_bound(question.conjugate, question.reward_std, question.delta, question.policy))
        return Verdict(bound <= question.epsilon, f"by BPI-UCBVI's bound, the policy loses at most {bound:.3g}")


class BPIUCBVI(UCBVI):
    """UCBVI with Bernstein bonuses from upper and lower values. Its answer is the policy that it would play next.

    Args:
        delta: `identify` and a `Study` replace it with their own.

    Note:
        This is Ménard et al. (2021), with `UCBVI`'s intervals [r̲, r̄] for the rewards and its b. With K possible next
        states and δ′ = δ/(3SAH), let β₁ = log(8e(n + 1)/δ′) and β = log(1/δ′) + K log(8e(n + 1))::

            bonus = 3√(Var_p̂(V̄) β₁/n) + 14Hbβ/n + p̂(V̄ − V̲)/H
            Q̄ = r̄ + p̂V̄ + bonus        Q̲ = r̲ + p̂V̲ − bonus
            G = r̄ − r̲ + 6√(Var_p̂(V̄) β₁/n) + 36Hbβ/n + (1 + 3/H) p̂G

        It stops when G, along the policy and from the start, is at most ε > 0. The constants rest on this argument.

        - Except with probability δ, every cell has for all n its reward in its interval, n KL(p̂ ‖ p) ≤ β, and abs((p̂
          − p)V*) ≤ √(2 Var_p(V*) β₁/n) + 3bβ₁/n.
        - The KL bound gives Var_p(V*) ≤ 4 Var_p̂(V̄) + 4b p̂ abs(V̄ − V*) + 4b²β/n. With √(xy) ≤ x/H + Hy/4, that makes
          abs((p̂ − p)V*) ≤ 3√(Var_p̂(V̄) β₁/n) + 8Hbβ/n + p̂ abs(V̄ − V*)/H. By induction, V̲ ≤ V* ≤ V̄.
        - It also gives (p − p̂)f ≤ p̂f/H + 5Hbβ/n for any f in [0, b]. Take f = V* − W, where W is the policy's value
          under the lower of the true and the pessimistic backup. By induction, V̄ − W ≤ G, and W ≤ V^π.
    """

    delta: float = 0.05

    def __post_init__(self) -> None:
        self._check("delta", error_chance)

    def aimed_at(self, delta: float, epsilon: float) -> Self:
        return replace(self, delta=delta)

    def stopping_rule(self) -> StoppingRule:
        return BPIUCBVIStopping()

    def values(self, state: UCBVIState, knowledge: Knowledge, episode: Array | None = None) -> Values:
        q, bounds = value_bounds(state.frequencies, knowledge, knowledge.reward_std, self.delta)
        return Values(q, bounds.upper)

    def recommend(self, state: UCBVIState, knowledge: Knowledge) -> Policy:
        return greedy(self.values(state, knowledge).q, knowledge.structure.available)
