"""What a stopping rule is: a test of one policy against the data so far. It works with any agent."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_pips.agents.parts import Part
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.probability import prepare
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import Model
from bayes_pips.precision import compiled

_weighted = compiled()(Knowledge.weighted)


@dataclass(frozen=True, eq=False)
class Question:
    """Is `policy` ε-optimal, at confidence 1 − δ, after this many episodes? `seed` is the run's.

    `reachable` marks the (stage, state) that some policy can reach, where that is known. `correlation` bounds that
    of each cell's reward with any function of its next state.
    """

    knowledge: Knowledge
    model: Model
    policy: Int[np.ndarray, "stage state"]
    episodes: int
    delta: float
    epsilon: float
    seed: int = 0
    reachable: Bool[np.ndarray, "stage state"] | None = None
    correlation: Float[np.ndarray, "#stage state action"] | float = 0.0

    @property
    def conjugate(self) -> Knowledge:
        """The data under the closed form that is closest to the prior."""
        return self.knowledge.data

    @property
    def reward_std(self) -> float:
        """σ as stated, even if the model also learns it."""
        stated = self.model.problem.reward_std if self.model.learns_noise else None
        return stated or float(self.knowledge.reward_std)

    @property
    def scope(self) -> Bool[np.ndarray, "stage state"]:
        """Where the policy must be optimal with ε = 0, if it can get there: visited or not."""
        return np.ones(self.policy.shape, bool) if self.reachable is None else self.reachable

    def decorrelated(self) -> "Question":
        """For a test that takes a reward and its next state as independent, and so may count one event twice.

        With a correlation ρ, the variance of their sum is up to 1 + ρ times the sum of their variances.
        """
        if not np.any(self.correlation):
            return self
        cells, stages = self.model.cells, np.arange(self.model.problem.horizon)[:, None, None]
        informs = (stages < len(stages) - 1) | (len(cells.concentration) < len(stages))
        informs |= self.model.problem.objective.looks_past_last_stage
        both_learnt = informs & (cells.widths > 1) & (cells.reward_low < cells.reward_high)
        weights = 1 / (1 + self.correlation * both_learnt)
        return replace(self, knowledge=_weighted(self.knowledge, weights, weights), correlation=0.0)

    def prepared(self, eta: float = 1.0) -> tuple[Belief, Event, Any, Any]:
        """That belief, Alt(policy), whether Alt is provably empty, and how many (stage, state) it leaves out."""
        return prepare(self.conjugate, eta, self.policy, self.epsilon, self.epsilon == 0, self.scope)

    def generator(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.episodes])


class Verdict(NamedTuple):
    """`reason` is a clause that says what the rule found. It is true as a condition only if the rule stops."""

    stop: bool
    reason: str

    def __bool__(self) -> bool:
        return self.stop


class StoppingRule(Part):
    """Subclass this and write `check`. It runs outside compiled code, in 64-bit mode."""

    def require_feasible(self, model: Model, delta: float, max_episodes: int) -> None:
        """Refuse, before any episode, a task that the rule cannot do."""

    def check(self, question: Question) -> Verdict:
        raise NotImplementedError

    def basis(self) -> str:
        """A sentence on what the promise of at most δ errors rests on."""
        return "That rests on a stopping rule that was supplied by the user."
