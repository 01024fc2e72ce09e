"""When to test an agent's answer, and what may be said of it afterwards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from bayes_pips.agents.base import Agent
from bayes_pips.agents.posterior_stopping import PosteriorStopping
from bayes_pips.agents.stopping import Question, StoppingRule, Verdict
from bayes_pips.checks import error_chance, number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import Model
from bayes_pips.mdp.planning import plan
from bayes_pips.precision import compiled, in_float64

_OVERSHOOT = 1.05


def check_times(max_episodes: int) -> Iterator[int]:
    """Episode counts up to the limit, each at most 5% past the first count that the last check did not cover."""
    episodes = 0
    while episodes < max_episodes:
        episodes = min(int((episodes + 1) * _OVERSHOOT), max_episodes)
        yield episodes


@dataclass(frozen=True, eq=False)
class Certificate:
    """A policy, and what is claimed for it. It is true as a condition if the policy is certified.

    A certified policy loses at most `loss_bound`. The claim covers every (stage, state), so `left_out` is 0.
    """

    policy: Int[np.ndarray, "*stage state"]
    episodes: int
    stopped: bool
    reason: str
    statement: str
    loss_bound: float = math.nan
    left_out: int = 0

    def __bool__(self) -> bool:
        return self.stopped

    def __repr__(self) -> str:
        return self.statement


def withheld(policy: Any, episodes: int, reason: str) -> Certificate:
    statement = f"Not certified after {episodes:,} episodes: {reason}. The policy is the best so far."
    return Certificate(np.asarray(policy), episodes, False, reason, statement)


@compiled()
def _empirical_answer(knowledge: Knowledge) -> tuple[jax.Array, jax.Array]:
    return Agent().recommend((), knowledge), plan(knowledge.structure, knowledge.empirical()).q


class Certifier:
    """Applies a stopping rule: the one given, or the agent's own, or the default. `agent` is the one to run."""

    def __init__(
        self, agent: Agent, model: Model, delta: float, epsilon: float, stopping: StoppingRule | None, max_episodes: int
    ) -> None:
        self.delta, self.epsilon = error_chance("delta", delta), number("epsilon", epsilon)
        if stopping is not None and not isinstance(stopping, StoppingRule):
            raise ValueError(f"stopping must be a rule, such as agents.ProvedStopping(), not {stopping!r}.")
        self.agent, self._model = agent.aimed_at(self.delta, self.epsilon), model
        self.rule = stopping or self.agent.stopping_rule() or PosteriorStopping()
        self.rule.require_feasible(model, self.delta, max_episodes)

    @in_float64
    def check(
        self, knowledge: Knowledge, answer: Any, episodes: int, seed: int, last: bool = True, **system: Any
    ) -> Certificate:
        """Test the agent's answer. The `last` check takes more trouble to say why it fails.

        `system` holds what is known of it, as the last fields of `Question`.
        """
        found = self._check(knowledge, np.asarray(answer), episodes, seed, last, **system)
        return replace(found, policy=self._model.problem.objective.shown(found.policy))

    def _check(
        self, knowledge: Knowledge, policy: np.ndarray, episodes: int, seed: int, last: bool, **system: Any
    ) -> Certificate:
        question = Question(knowledge, self._model, policy, episodes, self.delta, self.epsilon, seed, **system)
        if episodes and not self.epsilon and (unvisited := self._unvisited(question)):
            return withheld(policy, episodes, unvisited)
        verdict = self.rule.check(question) if episodes else Verdict(False, "there are no data yet")
        if episodes and not verdict and self.epsilon and self.agent.stopping_rule() is None:
            # A sticky answer may be barely ε-optimal, and any answer may be certified (Equation L.1).
            best = replace(question, policy=np.asarray(_empirical_answer(question.conjugate)[0]))
            if (best.policy != question.policy).any() and ((second := self.rule.check(best)) or last):
                question, verdict = best, second
        if verdict:
            return self._certified(question, verdict.reason)
        reason = verdict.reason + (self._closest_call(question) if last and episodes and not self.epsilon else "")
        return withheld(question.policy, episodes, reason)

    def _unvisited(self, question: Question) -> str:
        """Names a decision that the policy may meet, and about which only the prior speaks."""
        cells, seen = self._model.cells, np.asarray(question.knowledge.tally.visits).any(-1)
        if len(cells.concentration) == 1 and (cells.knows_rewards or len(cells.reward_low) == 1):
            seen = seen.any(0)
        unseen = question.scope & ~seen & (self._model.problem.available.sum(-1) > 1)
        if not unseen.any() or not (unseen := unseen & np.asarray(question.prepared()[1].scope)).any():
            return ""
        where = self._model.problem.cell(*np.argwhere(unseen)[0].tolist())
        remedy = ", or rule it out with initial or the prior's support" * (question.reachable is None)
        return (
            f"the policy may reach {where}, which no episode has visited (such decisions: {unseen.sum():,}). "
            f"Set epsilon above 0 if that is rare{remedy}"
        )

    def _certified(self, question: Question, reason: str) -> Certificate:
        total = self._model.problem.objective.total
        within = f"the policy's expected {total} is within {self.epsilon:g} of the best."
        claim = within if self.epsilon else "the policy is optimal."
        statement = (
            f"Certified after {question.episodes:,} episodes: except with probability at most {self.delta:g}, {claim} "
            f"{self.rule.basis()} It assumes that the states are Markov, and that the prior's support, shared stages "
            "and reward range hold."
        ) + " It also assumes that the prior can give the true MDP." * (not self._model.full_support)
        return Certificate(question.policy, question.episodes, True, reason, statement, self.epsilon)

    def _closest_call(self, question: Question) -> str:
        """Names the decision that may be a tie, which ε = 0 can never settle."""
        q, labels = np.asarray(_empirical_answer(question.conjugate)[1]), self._model.problem.labels
        tried = np.asarray(question.knowledge.tally.visits) > 0
        rivals = jax.device_get(question.prepared()[1]).deviations & tried
        if not rivals.any():
            return ""
        gaps = np.where(rivals, np.abs(np.take_along_axis(q, question.policy[..., None], -1) - q), np.inf)
        stage, state, action = np.unravel_index(gaps.argmin(), gaps.shape)
        own, other = (labels.actions[index] for index in (question.policy[stage, state], action))
        where = self._model.problem.cell(int(stage), int(state))
        return (
            f". Actions {own!r} and {other!r} differ by about {gaps.min():.2g} at {where}; "
            "if they are tied, only an epsilon above 0 can be certified"
        )
