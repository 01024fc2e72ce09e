"""The model that a study runs on: from the user's declarations, from a log's choice, and from the data so far."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.experiments.studies.declarations import Declarations, Ending
from bayes_pips.experiments.studies.margins import CONCLUSIVE, Scatter
from bayes_pips.experiments.studies.modelling import study_model
from bayes_pips.experiments.studies.observations import Observations
from bayes_pips.inference.chosen import ChosenModel
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import Model
from bayes_pips.inference.online import starting_knowledge
from bayes_pips.io.receipts import Receipts
from bayes_pips.io.steps import UNKNOWN
from bayes_pips.mdp.logged import LogStatistics, Transitions
from bayes_pips.mdp.sparse import extremes_by_next_state, lookup
from bayes_pips.mdp.statistics import Tally

_FEW_VISITS, _FAR_NOISIER = 10, 10


def log_statistics(declared: Declarations, observations: Observations, stationary: bool = False) -> LogStatistics:
    """All that was told, as `read_episodes` would give it."""
    ending = Ending.of(declared, observations.transitions)
    problem, data = ending.problem(declared), ending.modelled(observations.transitions, shared=True)
    chances = ending.chances(data)
    data = data._replace(terminated=np.where((chances > 0) & (chances < 1), data.terminated, chances == 0))
    starts = np.pad(observations.starts, (0, int(ending.apart)))
    return LogStatistics(
        replace(problem, initial=starts / starts.sum()) if declared.initial is None and starts.any() else problem,
        transitions=data.merged(),
        reward_extremes=(min(observations.values, default=0.0), max(observations.values, default=0.0)),
        two_valued=len(observations.values) == 2,
        range_declared=declared.mean_range is not None,
        starts=starts if declared.initial is None else None,
        stationary=stationary,
        episodes=None if stationary else observations.episodes,
        notes=(),
        reward_bounds=declared.reward_bounds,
        receipts=Receipts,
        coding=declared.coding,
    )


@dataclass(frozen=True, eq=False)
class Assumptions:
    """`chosen` is the model that a log chose, if one did. `blank` is the knowledge before any data.

    `player` is the agent with its numbers on the device, which saves sending them at each ask.
    `two_valued` says that the user chose the Bernoulli likelihood.
    """

    declared: Declarations
    ending: Ending
    chosen: ChosenModel | None
    model: Model
    blank: Knowledge
    player: Agent
    two_valued: bool

    @classmethod
    def of(
        cls,
        declared: Declarations,
        observations: Observations,
        agent: Agent,
        chosen: ChosenModel | None,
        blocks: bool = True,
    ) -> "Assumptions":
        ending = Ending.of(declared, observations.transitions)
        try:
            model = replace(study_model(ending.problem(declared), declared, agent, chosen), blocks=blocks)
        except ValueError as error:
            if not ending.apart:
                raise
            raise ValueError(
                "Where these episodes end is not a matter of the next state alone, so the model needs one more state "
                f"for their end, and the prior has no room for it: {error} Use a prior that suits any number of states."
            ) from error
        std = declared.reward_std or float(np.ptp(model.problem.reward_range)) / 2
        blank, player = starting_knowledge(model, std), jax.device_put(agent)
        return cls(declared, ending, chosen, model, blank, player, agent.likelihood == "bernoulli")

    @property
    def shared(self) -> bool:
        return len(self.model.cells.concentration) == 1 < self.declared.horizon

    @property
    def needs_std(self) -> bool:
        return self.model.family.has_noise and not self.model.cells.knows_rewards

    @property
    def rewards_from_log(self) -> bool:
        """Whether the rewards' model is the one that a log chose."""
        return self.chosen is not None and (self.declared.reward_bounds is None or bool(self.declared.reward_std))

    @property
    def bounds_tails(self) -> bool:
        """Whether the user has ruled out a reward so rare that it is still unseen, and so large that it matters."""
        declared = self.declared.reward_bounds or self.declared.reward_std
        return bool(declared or (self.chosen is None and not self.needs_std))

    @cached_property
    def _half_range(self) -> float:
        """By Hoeffding's lemma, no reward within a range needs a σ above half of it."""
        cells = self.model.cells
        flat = cells.reward_precision is None and not cells.knows_rewards
        width = np.max(cells.reward_high - cells.reward_low) if flat else np.ptp(self.model.problem.reward_range)
        return float(np.ptp(self.declared.reward_bounds) if self.declared.reward_bounds else width) / 2

    @property
    def least_std(self) -> float:
        """The declared or chosen σ, or else half of the range."""
        if not self.model.family.has_noise:
            return float(np.ptp(self.model.problem.reward_range)) / 2
        chosen = self.chosen.reward_std if self.chosen and self.rewards_from_log else None
        return self.declared.reward_std or chosen or self._half_range

    @property
    def unchecked_std(self) -> float:
        """The least noise of a cell with too few rewards to contradict a declared σ."""
        to_check = self.needs_std and self.declared.reward_std and not self.declared.std_known
        return self._half_range if to_check else 0.0

    @cached_property
    def ordinary_rewards(self) -> tuple[float, float]:
        """A reward outside these limits is worth a look at once."""
        cells, reach = self.model.cells, 4 * self.least_std
        payoffs = np.array(0 if cells.payoffs is None else extremes_by_next_state(cells.payoffs))
        return cells.reward_low.min() + payoffs.min() - reach, cells.reward_high.max() + payoffs.max() + reach

    def std_stands(self, tally: Tally) -> bool:
        """Whether the model rests on a declared σ, which it does unless the rewards plainly vary more."""
        std = self.declared.reward_std
        return self.needs_std and std is not None and not Scatter.of(tally, self.model.cells).contradicts(std)

    def std(self, tally: Tally) -> float:
        """The σ to work with. Without a declared one that stands, or bounds, it is an estimate for the agent alone."""
        if not self.needs_std or self.std_stands(tally):
            return self.least_std
        if self.declared.reward_bounds:
            return self._half_range
        scatter = Scatter.of(tally, self.model.cells)
        unseen = scatter.unseen_std(np.ptp(self.model.problem.reward_range)) if self.chosen else 0
        return max(self.least_std, scatter.cautious_std(), unseen)

    def with_data(self, observations: Observations) -> Knowledge:
        """The knowledge of an agent that meets all the data at once."""
        data = self.ending.modelled(observations.transitions, self.shared)
        for fault, faulty in self.faults(data, np.zeros(len(data.count), bool)).items():
            if faulty.any():
                cell = (int(part[faulty.argmax()]) for part in data[:3])
                raise ValueError(f"A step at {self.model.problem.labels.cell(*cell)} {fault}")
        log = LogStatistics(self.model.problem, transitions=data)
        return self.blank.given(log.counts, log.reward_means, log.reward_squares, log.visits)

    def faults(self, data: Transitions, followed: np.ndarray) -> dict[str, np.ndarray]:
        """The steps, in the model's states, that the declarations or the prior rule out. Each key ends a sentence."""
        problem, cells, faults = self.model.problem, self.model.cells, {}
        if self.declared.available is not None:
            faults["takes an action that was declared unavailable."] = ~problem.available[data[:3]]
        if self.ending.declared:
            fault = "contradicts what was declared about termination, or ends its episode with no next state."
            faults[fault] = self.ending.contradictions(data, followed)
        if not cells.allows_all:
            rows = lookup(cells.concentration, data.indices)
            faults["leads where the prior's support rules out."] = (rows == 0) & (data.next_state != UNKNOWN)
        if self.two_valued:
            low, high = problem.reward_range
            spread = data.count * (high - data.reward) * (data.reward - low)
            fault = f"has a reward other than {low:g} or {high:g}, as the Bernoulli likelihood needs."
            faults[fault] = ~np.isclose(spread, data.scatter, atol=1e-12 * (high - low) ** 2)
        return faults

    def outgrown_by(self, data: Transitions, followed: np.ndarray) -> bool:
        """Whether these steps contradict something that was only inferred from earlier ones."""
        if not self.ending.declared and self.ending.contradictions(data, followed).any():
            return True
        if self.chosen is None or not self.rewards_from_log:
            return False
        if (payoffs := self.model.cells.payoffs) is not None:
            data = self.ending.modelled(data, self.shared)
            paid = np.isclose(data.reward, lookup(payoffs, data.indices), rtol=1e-6, atol=0)
            return not (paid | (data.next_state == UNKNOWN)).all()
        if self.chosen.likelihood == "bernoulli":
            return not np.isin(data.reward, self.model.problem.reward_range).all()
        low, high = self.ordinary_rewards
        return not self.declared.reward_std and bool(((data.reward < low) | (data.reward > high)).any())

    def require_plausible(self, knowledge: Knowledge, std: float | None = None) -> None:
        """Refuse a mean reward that is six standard errors outside the prior's range, by default whatever σ may be."""
        tally, cells = knowledge.tally, self.model.cells
        visits = np.asarray(tally.visits)
        means = np.asarray(tally.reward_sums) / np.maximum(visits, 1)
        counts = None if cells.payoffs is None else knowledge.statistics(self.model.problem).counts
        if not (std := std or self.declared.reward_std):
            std = max(self.least_std, Scatter.of(tally, self.model.cells).upper_std(CONCLUSIVE))
            # A few rewards may agree by chance in a cell that is far noisier than the others.
            visits = np.where(visits < _FEW_VISITS, visits / _FAR_NOISIER**2, visits)
        told: Any = SimpleNamespace(counts=counts, visits=visits, reward_means=means, problem=self.model.problem)
        self.model.cells.require_plausible_means(told, std)

    def range_objection(self, knowledge: Knowledge, std: float) -> str:
        """Why a range that nobody declared cannot be relied on yet. This needs less evidence than a refusal."""
        errors = 6 if self.declared.mean_range else min(math.sqrt(2 * math.log(math.prod(self.declared.cells))) + 2, 6)
        try:
            self.require_plausible(knowledge, std * errors / 6)
        except ValueError:
            return (
                f"a mean {self.declared.objective.noun} is over {errors:.1f} standard errors outside what the prior "
                "allows, so declare a reward_range that covers it"
            )
        return ""

    def sentences(self, std: float) -> list[str]:
        """A sentence for each thing that is taken for granted, beyond the rule's own."""
        cells, declared, found = self.model.cells, self.declared, []
        objective, noun = declared.objective, declared.objective.noun
        if self.chosen:
            found.append("The model was chosen from the log, and is taken to hold, with no states but the study's.")
            found += [line for line in self.chosen.description if not line.startswith(("Rewards", "Costs"))]
        ends = cells.reward_low.min(), cells.reward_high.max()
        if declared.mean_range is None and (self.rewards_from_log or ends == objective.default_range):
            found.append(
                "No reward_range was declared, so every mean {} is taken to lie between {:.4g} and {:.4g}.".format(
                    noun, *objective.signed_range(ends)
                )
            )
        if declared.reward_bounds:
            found.append(
                "Every {} is taken to lie between {:g} and {:g}.".format(
                    noun, *objective.signed_range(declared.reward_bounds)
                )
            )
        if self.needs_std and declared.reward_std == std:
            found.append(f"{noun.title()}s are taken to have tails no heavier than a normal's with σ = {std:.3g}.")
        elif self.needs_std and declared.reward_std and declared.reward_bounds:
            found.append(f"The {noun}s vary more than the declared reward_std allows, so only the bounds are used.")
        if not (self.ending.declared or self.ending.apart) and declared.last_stage > 0:
            terminal = [label for label, ends in zip(declared.labels.states, self.ending.terminal, strict=True) if ends]
            otherwise = "only when cut short" if objective.infinite else "only at the horizon"
            where = f"exactly on entering one of {terminal}" if terminal else otherwise
            found.append(f"No terminal_states were declared, so episodes are taken to end {where}, as all have so far.")
        return found
