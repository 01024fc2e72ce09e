"""A posterior mean MDP with each cell's uncertainty, which is what a cautious recommendation is made from."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array

from bayes_pips.mdp.planning import NestedRows, Parameters, Structure, at_stage, expect


class Moments(NamedTuple):
    """For each cell: a posterior `mean` and `variance`, and the variance of one step, its `noise`."""

    mean: Any
    variance: Any
    noise: Any


class Estimate(NamedTuple):
    """A step ends its episode by chance, pays a reward that depends on whether it did, and otherwise `moves`.

    `move_variance` is a row's posterior variance, in units of one outcome's. The mean reward for going on includes the
    next states' `payoffs`, but its variance and noise do not.
    """

    moves: Any
    move_variance: Any
    payoffs: Any
    ending: Moments
    reward_going_on: Moments
    reward_ending: Moments

    @property
    def parameters(self) -> Parameters:
        ends = self.ending.mean
        rewards = (1 - ends) * self.reward_going_on.mean + ends * self.reward_ending.mean
        return Parameters(NestedRows(None, None, 1 - ends, self.moves), rewards)  # type: ignore[arg-type]

    def backup(self, structure: Structure, stage: Array, next_values: Array) -> Moments:
        """Each cell's Q, with the variance that its own parameters give it."""
        ends, on, end = (Moments(*(at_stage(part, stage) for part in own)) for own in self[3:])
        ahead = expect(structure, self.moves, stage, next_values)
        # What a next state pays is paid now, so it must come through the discount whole.
        outcomes = next_values + (self.payoffs if structure.discount is None else self.payoffs / structure.discount)
        first, second = (expect(structure, self.moves, stage, outcomes, power) for power in (1, 2))
        spread, gap, goes_on = (second - first**2).clip(0), on.mean + ahead - end.mean, 1 - ends.mean
        variance = goes_on**2 * (on.variance + spread * at_stage(self.move_variance, stage))
        return Moments(
            end.mean + goes_on * gap,
            variance + ends.mean**2 * end.variance + gap**2 * ends.variance,
            goes_on * (on.noise + spread) + ends.mean * end.noise + gap**2 * ends.noise,
        )


class LogPosterior(Protocol):
    """What `analyze` needs of a posterior, whether the prior is the package's or the user's.

    `size` is the number of entries in a draw, and `stage_size` in one stage of it. `stages_differ` says that the
    log shows them to, and `shared_stages` that the model does not let them.
    """

    structure: Structure
    shared_stages: bool
    stages_differ: bool
    size: int
    stage_size: int

    @property
    def description(self) -> list[str]:
        """The model, in sentences."""

    def estimates(self) -> list[Estimate]:
        """Given the log's first block, its first two, and so on up to all of it."""

    def batches(self, generator: np.random.Generator) -> Iterator[Parameters]:
        """Draws without end, along a first axis."""
