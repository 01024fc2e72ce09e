"""The state of a study. A value of this class never changes, so a step that fails leaves nothing half done."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.agents.sharp_pips import SharpPIPS
from bayes_pips.agents.stopping import StoppingRule
from bayes_pips.experiments.arguments import MAX_EPISODES
from bayes_pips.experiments.certificate import Certificate, Certifier, withheld
from bayes_pips.experiments.loop import Keys, first_state
from bayes_pips.experiments.studies.assumptions import Assumptions, log_statistics
from bayes_pips.experiments.studies.declarations import Declarations
from bayes_pips.experiments.studies.margins import checked_against_spread, seen_correlation, start_bounds
from bayes_pips.experiments.studies.modelling import choose_for_study
from bayes_pips.experiments.studies.observations import Observations, as_transitions
from bayes_pips.experiments.studies.stepping import Batch, answers, batches, learn, propose
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.io.steps import UNKNOWN, Steps
from bayes_pips.mdp.problem import require_within
from bayes_pips.precision import compiled, in_float64

# The share of δ that goes to the bound on an undeclared start distribution.
_START_SHARE = 0.1
# Estimates are renewed each time the episodes grow by this factor.
_REVIEW_GROWTH = 1.05
UNBOUNDED = (
    "nothing rules out a rare, large reward that has not been seen yet. Declare reward_bounds=(low, high), which "
    "hold for every single reward, or reward_std=, the noise of rewards with normal tails"
)

_checked_against_spread = compiled(static_argnames="noisier_too")(checked_against_spread)


def one_agent(agent: Agent | None) -> Agent:
    """The agent for an identification."""
    if agent is not None and not isinstance(agent, Agent):
        raise ValueError(f"agent must be one agent, such as agents.SharpPIPS(), not {agent!r}.")
    return agent or SharpPIPS()


@dataclass(frozen=True, eq=False)
class StudyState:
    """`choice` holds the keywords of `choose_model` if the data choose the model. `stationary` is a log's.

    The agent's σ and start distribution were last estimated after `reviewed` episodes.
    """

    agent: Agent
    choice: dict[str, Any] | None
    stationary: bool
    observations: Observations
    assumptions: Assumptions
    state: Any
    knowledge: Knowledge
    reviewed: int
    unlearnt: Batch | None = None
    has_proposed: bool = False

    @cached_property
    @in_float64
    def current(self) -> tuple[Any, Knowledge]:
        """The state and the knowledge, with the `unlearnt` episode. That usually waits to go in with the next ask."""
        if self.unlearnt is None:
            return self.state, self.knowledge
        return learn(self.agent, self.state, self.knowledge, self.unlearnt)

    @classmethod
    def afresh(
        cls,
        agent: Agent,
        declared: Declarations,
        observations: Observations,
        choice: dict[str, Any] | None = None,
        stationary: bool = False,
    ) -> "StudyState":
        """A new agent that is given all the data."""
        chosen, observations = (
            None,
            replace(
                observations, starts=np.pad(observations.starts, (0, declared.cells[1] - len(observations.starts)))
            ),
        )
        require_within(declared.reward_bounds, np.array(observations.values), declared.objective)
        if choice is not None:
            chosen = choose_for_study(log_statistics(declared, observations, stationary), declared, **choice)
        agent.require_suited(declared.objective)
        assumptions = Assumptions.of(declared, observations, agent, chosen)
        if stationary and not (assumptions.shared or declared.horizon == 1):
            raise ValueError("This log has no stages, so the prior must share them: give it shared_stages=True.")
        knowledge = jax.device_put(assumptions.with_data(observations))
        study_state = cls(agent, choice, stationary, observations, assumptions, None, knowledge, 0)._reviewed()
        return replace(study_state, state=first_state(agent, study_state.knowledge))

    def restarted(self, declared: Declarations, observations: Observations) -> "StudyState":
        return self.afresh(self.agent, declared, observations, self.choice, self.stationary)

    def proposals(self, keys: Keys, first: int, count: int) -> tuple[np.ndarray, "StudyState"]:
        """The policies for so many episodes, from the one with this number."""
        state, knowledge, unlearnt, policies = self.state, self.knowledge, self.unlearnt, []
        player, least_std = self.assumptions.player, self.assumptions.unchecked_std
        for episode in range(first, first + count):
            policy, state, knowledge = propose(
                player, state, knowledge, unlearnt, keys, episode, least_std, self.has_proposed
            )
            unlearnt = None
            policies.append(np.asarray(policy)[:, : len(self.observations.starts)])
        return np.array(policies), replace(self, state=state, knowledge=knowledge, unlearnt=None, has_proposed=True)

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(answers(self.agent, *self.current))

    def told(self, steps: Steps, observations: Observations) -> "StudyState":
        """After these steps, which `observations` already includes."""
        assumptions, data = self.assumptions, as_transitions(steps)
        require_within(assumptions.declared.reward_bounds, steps.reward, assumptions.declared.objective, steps.row)
        followed = np.append(steps.episode[1:] == steps.episode[:-1], False)
        modelled = assumptions.ending.modelled(data, assumptions.shared)
        for fault, faulty in assumptions.faults(modelled, followed).items():
            if faulty.any():
                raise ValueError(f"Row {steps.row[faulty.argmax()]} {fault}")
        first_variety = assumptions.rewards_from_log and len(self.observations.values) < 2 <= len(observations.values)
        if first_variety or assumptions.outgrown_by(data, followed):
            return self.restarted(assumptions.declared, observations)
        (state, knowledge), unlearnt = self.current, None
        if steps.counts is not None and steps.counts.max() > 1:
            # An agent learns one episode at a time, so it meets counted ones as it meets a log: afresh, all at once.
            knowledge = replace(knowledge, tally=jax.device_put(assumptions.with_data(observations).tally))
            state = first_state(self.agent, knowledge)
        else:
            for batch in batches(modelled, steps.episode, knowledge.structure):
                if len(batch) == 1:
                    unlearnt = batch
                else:
                    state, knowledge = learn(self.agent, state, knowledge, batch)
        after = replace(self, observations=observations, state=state, knowledge=knowledge, unlearnt=unlearnt)
        low, high = assumptions.ordinary_rewards
        if (
            observations.episodes < self.reviewed * _REVIEW_GROWTH
            and low <= min(rewards := steps.reward.tolist()) <= max(rewards) <= high
        ):
            return after
        try:
            return after._reviewed()
        except ValueError:
            if self.choice is None:
                raise
            return self.restarted(assumptions.declared, observations)

    def _reviewed(self) -> "StudyState":
        """With the rewards checked against the prior, and with what was not declared estimated anew."""
        assumptions, starts, (state, knowledge) = self.assumptions, self.observations.starts, self.current
        assumptions.require_plausible(knowledge)
        std = None if assumptions.model.learns_noise else assumptions.std(knowledge.tally)
        initial = starts / starts.sum() if assumptions.declared.initial is None and starts.any() else None
        knowledge = self._assuming(std, initial)
        return replace(self, state=state, knowledge=knowledge, reviewed=self.observations.episodes, unlearnt=None)

    def _assuming(self, std: float | None, initial: np.ndarray | None) -> Knowledge:
        knowledge = self.current[1]
        if std is not None:
            knowledge = replace(knowledge, reward_std=jax.device_put(np.float64(std)))
        if initial is not None:
            padded = np.append(initial, [0.0] * self.assumptions.ending.apart)
            knowledge = replace(knowledge, structure=knowledge.structure._replace(initial=jax.device_put(padded)))
        return knowledge

    def certificate(
        self, delta: float, epsilon: float, rule: StoppingRule | None, seed: int, last: bool
    ) -> Certificate:
        """The rule's verdict, under cautious values for whatever was not declared."""
        assumptions, starts, episodes = self.assumptions, self.observations.starts, self.observations.episodes
        std, weights, notes = assumptions.std(self.current[1].tally), None, []
        if assumptions.declared.initial is None and len(starts) > 1:
            # With ε = 0 it matters only that every state may be a start.
            weights = np.full(len(starts), 1 / len(starts))
            if epsilon and episodes:
                # The loss is a sum over start states, so bounds on their chances bound it, whatever their total.
                notes = [f"No initial was declared, so bounds on it take the chance of an error to {delta:g} in all."]
                weights, delta = start_bounds(starts, _START_SHARE * delta), (1 - _START_SHARE) * delta
        knowledge = self._assuming(std, weights)
        problem = replace(assumptions.model.problem, initial=np.asarray(knowledge.structure.initial), reward_std=std)
        model = replace(assumptions.model, problem=problem)
        answer = self.answers()[0]
        if objection := self._objection() or assumptions.range_objection(knowledge, std):
            found = withheld(problem.objective.shown(answer), episodes, objection)
        else:
            knowledge, correlation = self._evidence(knowledge, std)
            certifier = Certifier(self.agent, model, delta, epsilon, rule, MAX_EPISODES)
            found = certifier.check(knowledge, answer, episodes, seed, last, correlation=correlation)
        statement = " ".join([found.statement, *assumptions.sentences(std), *notes])
        return replace(found, policy=np.array(found.policy[..., : len(starts)]), statement=statement)

    def _evidence(self, knowledge: Knowledge, std: float) -> tuple[Knowledge, np.ndarray | float]:
        """The data at the weight that they deserve, and how closely a reward may go with its next state."""
        assumptions = self.assumptions
        if not assumptions.std_stands(knowledge.tally):
            # Within bounds, a reward and a next state that are both still unseen may be one event.
            return knowledge, 1.0
        data, cells = (
            assumptions.ending.modelled(self.observations.transitions, assumptions.shared),
            assumptions.model.cells.widths.shape,
        )
        checked = _checked_against_spread(knowledge, assumptions.unchecked_std, noisier_too=True)
        return checked, seen_correlation(data, cells, std)

    @cached_property
    def contradiction(self) -> str:
        """Why the declared σ, if a certificate would rest on it alone, cannot be true."""
        assumptions, tally = self.assumptions, self.current[1].tally
        declared = assumptions.declared
        if (
            declared.reward_bounds
            or not (assumptions.needs_std and declared.reward_std)
            or assumptions.std_stands(tally)
        ):
            return ""
        return (
            f"the rewards vary more than reward_std = {declared.reward_std:g} allows, and suggest "
            f"{assumptions.std(tally):.2g}. Declare a larger reward_std, or reward_bounds"
        )

    def _objection(self) -> str:
        """What the declarations and the data leave too unclear for any certificate."""
        if not self.assumptions.bounds_tails:
            return UNBOUNDED
        if self.contradiction:
            return self.contradiction
        if self.assumptions.rewards_from_log and len(self.observations.values) < 2:
            return "every reward so far is the same, so the data cannot show what a better policy would earn"
        declared, ending = self.assumptions.declared, self.assumptions.ending
        if declared.early_end == "truncated" or not any(
            state == UNKNOWN or not (ending.declared or ending.terminal[state])
            for state in self.observations.unexplained
        ):
            return ""
        return (
            "some episodes stopped early, and no column said whether they had ended. Declare the terminal_states, or "
            "early_end='truncated' if they were only cut short"
        )
