"""Policy identification via posterior sampling (Kone and Jamieson, 2026, Algorithms 1, 2, 4 and 5)."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.agents.challengers import Challenger, Round, Tries
from bayes_pips.agents.conditional_challenger import ConditionalChallenger
from bayes_pips.agents.forced import ForcedExploration
from bayes_pips.agents.hamiltonian_challenger import drawing_given_alt
from bayes_pips.agents.learners import AdaHedge, ExponentialWeights, Learner
from bayes_pips.alternative.event import Event
from bayes_pips.checks import number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.planning import choices, greedy, optimal_policy, plan

# The default share of episodes that test a model, and the part of those that visit every cell alike.
_AUDIT, _FORCED_AUDIT = 0.25, 1 / 3
# The rest draw from a posterior this much inflated, so that a cell that began unluckily is not given up.
_AUDIT_ETA = 0.1


class PIPSState(NamedTuple):
    answer: Policy
    challenger: Any
    learner: Any
    tries: Tries


class PIPS(Agent):
    """Explores where the empirical MDP differs from a posterior draw in which its answer is wrong.

    Args:
        prior: A NumPyro model. By default the paper's.
        epsilon: The loss that still counts as right. By default that of `simulate`, `identify` or the `Study`.
        challenger: How that draw is made.
        learner: What turns the differences into a policy.
        forced: The forced exploration.
        inflation: The draw is from the posterior with η = (t + 1)^−inflation.
        clipping: α. The draw's transition probabilities count as at least exp(−t^α).
        stickiness: With ε > 0, the answer stays while it loses at most this share of ε in the empirical MDP.
        audit: Under a prior that rules some MDPs out, about this share of episodes ignores it, so that the data can
            contradict it. By default a quarter in `identify` or a `Study`, and otherwise none.

    Note:
        The paper leaves these defaults open, and they are ours. So are a floor of 0 on the exploration reward, random
        ties in the forced policy, and no transition term at a last stage whose rows cannot matter.

        With β = log(t + 1), n transitions seen, g steps left and next values V, the learners' `bonus` is either:

        - "capped": min(√(Var V · β/n) + gβ/n, g), which Appendix M.1 gives for the baselines. We also cap the
          exploration reward at t^0.1, as with a small σ the first gains would slow the learners for good.
        - "literal": √(2 Var V · β/n) + 2 max(V) β/(3n), as in Equation 4. A state that is never visited sets max V, so
          this grows severalfold with each stage and swamps the reward.

        `simulate` records `challenger_draws` and `challenger_misses`, and warns if misses pass 1% of the episodes.
    """

    epsilon: float | None = None
    challenger: Challenger = ConditionalChallenger()
    learner: Learner = AdaHedge()
    forced: ForcedExploration = ForcedExploration()
    inflation: float = 0.25
    clipping: float = 0.1
    stickiness: float = 1.0
    audit: float | None = None

    def __post_init__(self) -> None:
        # ε = 0 is another event, which compiled code can tell from None but not from a traced 0.
        if self.epsilon is not None:
            self._check("epsilon", lambda name, value: number(name, value) or None)
        if self.audit is not None:
            self._check("audit", number, maximum=1)
        self._check("inflation", number, maximum=1)
        self._check("clipping", number, maximum=0.5)
        self._check("stickiness", number, maximum=1)
        for name, kind in (("challenger", Challenger), ("learner", Learner), ("forced", ForcedExploration)):
            if not isinstance(getattr(self, name), kind):
                raise ValueError(f"{name} must be an instance of agents.{kind.__name__}, not {getattr(self, name)!r}.")

    def aimed_at(self, delta: float, epsilon: float) -> Self:
        if self.epsilon is not None and self.epsilon > epsilon:
            raise ValueError(
                f"The agent aims at epsilon = {self.epsilon:g}, but {epsilon:g} is to be certified. "
                "Give epsilon once, beside delta."
            )
        audit = _AUDIT if self.audit is None else self.audit
        return replace(self, epsilon=self.epsilon or epsilon, audit=audit, challenger=self.challenger.certifying())

    def measured_at(self, epsilon: float) -> Self:
        return replace(self, epsilon=self.epsilon or epsilon)

    def require_suited(self, objective: Objective) -> None:
        if objective.infinite and isinstance(self.learner, ExponentialWeights):
            name = f"{type(self).__name__} with {type(self.learner).__name__}"
            objective.require_plain_sum(name, "Use SharpPIPS, or learner=agents.BestResponse().")

    def init(self, knowledge: Knowledge) -> Any:
        answer = super().recommend((), knowledge)
        challenger = self._challenger_for(knowledge).init(knowledge, self._event(knowledge, answer))
        return PIPSState(answer, challenger, self.learner.init(knowledge.structure.available), Tries(*jnp.zeros(2)))

    def _challenger_for(self, knowledge: Knowledge) -> Challenger:
        conditional = isinstance(self.challenger, ConditionalChallenger)
        return drawing_given_alt(knowledge, self.challenger) if conditional else self.challenger

    def _played(self, key: PRNGKeyArray, knowledge: Knowledge, episode: Array, weights: Array) -> Policy:
        if not knowledge.restricted or self.audit is None:
            return self.forced.play(key, knowledge, episode, weights)
        chance_key, draw_key, play_key = jax.random.split(key, 3)

        def without_model() -> Array:
            """Posterior sampling with independent cells, which goes where a wrong model would cost most."""
            structure, draw = knowledge.structure, knowledge.data.belief(_AUDIT_ETA).sample(draw_key)
            return choices(structure, optimal_policy(structure, draw)).astype(weights.dtype)

        is_audited = jax.random.uniform(chance_key) < self.audit * (1 - _FORCED_AUDIT)
        weights = jax.lax.cond(is_audited, without_model, lambda: weights)
        return self.forced.play(play_key, knowledge, episode, weights, self.audit * _FORCED_AUDIT)

    def _event(self, knowledge: Knowledge, answer: Policy) -> Event:
        exact = self.epsilon is None
        return Event.of(knowledge, answer, 0.0 if exact else self.epsilon, exact, knowledge.visited)

    def recommend(self, state: Any, knowledge: Knowledge) -> Policy:
        if self.epsilon is None:
            return super().recommend(state, knowledge)
        structure, model = knowledge.structure, knowledge.estimate()
        best, kept = plan(structure, model), plan(structure, model, choices(structure, state.answer))
        loss = structure.initial @ (best.v[0] - kept.v[0])
        return jnp.where(loss < self.stickiness * self.epsilon, state.answer, greedy(best.q, structure.available))

    def play_round(
        self, state: PIPSState, knowledge: Knowledge, episode: Array, key: PRNGKeyArray
    ) -> tuple[PIPSState, Float[Array, "stage state action"], Float[Array, "stage state action"]]:
        """The challenger moves, then the learner. Gives the state, the action probabilities and the reward."""
        challenger_key, learner_key = jax.random.split(key)
        answer = PIPS.recommend(self, state, knowledge)
        eta, floor = (episode + 1.0) ** -self.inflation, jnp.exp(-(episode**self.clipping))
        now = Round(knowledge, eta, self._event(knowledge, answer), episode, floor)
        reward, challenger, tries = self._challenger_for(knowledge).reward(state.challenger, now, challenger_key)
        weights, learner = self.learner.respond(state.learner, knowledge, reward, episode, learner_key)
        return PIPSState(answer, challenger, learner, jax.tree.map(jnp.add, state.tries, tries)), weights, reward

    def propose(self, state: Any, knowledge: Knowledge, episode: Array, key: PRNGKeyArray) -> tuple[Policy, Any]:
        round_key, play_key = jax.random.split(key)
        state, weights, _ = self.play_round(state, knowledge, episode, round_key)
        return self._played(play_key, knowledge, episode, weights), state

    def report(self, state: Any) -> dict[str, Array]:
        return {"challenger_draws": state.tries.draws, "challenger_misses": state.tries.misses}
