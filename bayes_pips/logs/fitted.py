"""A log with its posterior: what every question about it starts from."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from bayes_pips.inference.estimate import Estimate, LogPosterior
from bayes_pips.inference.pooled.dependence import groups
from bayes_pips.inference.pooled.model import LogModel
from bayes_pips.inference.pooled.posterior import PooledPosterior
from bayes_pips.inference.pooled.rewards import Bounds
from bayes_pips.inference.pooled.steps import dealt, in_pieces, steps_of
from bayes_pips.inference.priors import Prior
from bayes_pips.logs.experience import Experience
from bayes_pips.logs.given_prior import GivenPrior
from bayes_pips.logs.one_step import Followed, Scorer, follow
from bayes_pips.logs.recommendation import Recommendation, recommend
from bayes_pips.mdp.discounted import PASSES_WITHOUT_HORIZON
from bayes_pips.mdp.planning import Parameters, Structure, choices, plan
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.precision import compiled

# The first block only trains. Each later one scores the policy that those before it recommend.
_BLOCKS = np.array([2, 1, 1, 1, 1, 1, 1, 1, 1]) / 10
# Without a horizon a log may be one long episode, and the blocks need this many parts of it to draw from.
_PIECES = 500
# Values that differ by less than this share of the rewards' range are equal up to rounding.
_ROUNDING = 1e-6
# By default, a calculation gets about this many operations. Drawing an entry costs as much as planning over so many.
_EFFORT, _DRAWING = 2e8, 40


class FittedLog:
    """`estimate` is given the whole log, and each of `earlier` given the blocks before one that is `held_out`."""

    def __init__(
        self,
        statistics: Statistics,
        prior: Prior | None,
        shared_stages: bool | None,
        reward_std: float | None,
        only_tried: bool,
        seed: int,
    ) -> None:
        self.statistics, self.seed, generator = statistics, seed, np.random.default_rng([seed, 0])
        self.episodes = steps_of(statistics, reward_std)
        self.objective = statistics.problem.objective
        units = in_pieces(self.episodes, _PIECES) if self.objective.infinite else self.episodes
        steps, block = dealt(units, _BLOCKS, generator)
        self._steps, self._block = steps, np.unique(block, return_inverse=True)[1]
        self.bounds = Bounds.of(statistics, steps, groups(steps.state, steps.action), reward_std)
        self.tolerance = _ROUNDING * float(np.ptp(steps.reward) or np.ptp(self.bounds.single))
        _require_resolvable(statistics, self.tolerance)
        self.posterior: LogPosterior
        if prior is None:
            self.posterior = PooledPosterior(
                LogModel(statistics, steps, shared_stages, reward_std), self._block, generator
            )
        elif shared_stages is None:
            self.posterior = GivenPrior(statistics, steps, self._block, prior, reward_std, seed)
        else:
            raise ValueError("shared_stages is for the log's own model. Give it to your prior instead.")
        self.experience = Experience.of(statistics.problem, steps, statistics.stationary, self.posterior.stages_differ)
        self.tried, self.structure = self.experience.tried, self.posterior.structure
        self.allowed: Any = self.tried if only_tried else np.array(statistics.problem.available)
        *self.earlier, self.estimate = self.posterior.estimates()

    @cached_property
    def starts(self) -> np.ndarray | None:
        """The counts of first states, if the start was estimated from them."""
        statistics, counts = self.statistics, self.experience.steps[0].sum(-1)
        counts = counts * (not self.objective.infinite)
        estimated = counts if np.allclose(counts, counts.sum() * statistics.problem.initial) and counts.any() else None
        return getattr(statistics, "starts", estimated)

    @cached_property
    def held_out(self) -> Scorer:
        return self._scorer(self._block - 1)

    @cached_property
    def in_sample(self) -> Scorer:
        return self._scorer(0 * self._block)

    def _scorer(self, block: np.ndarray) -> Scorer:
        starts = np.inf if self.starts is None else self.starts.sum()
        return Scorer(self.structure, self._steps, block, starts, self.posterior.stages_differ)

    @cached_property
    def recommendation(self) -> Recommendation:
        return self.recommended(self.estimate)

    def recommended(self, estimate: Estimate) -> Recommendation:
        return jax.tree.map(np.asarray, recommend(self.structure, estimate, self.tried, self._habits, self.tolerance))

    @cached_property
    def _habits(self) -> np.ndarray:
        return self.experience.habits

    def weights(self, policy: Any) -> np.ndarray:
        return 1.0 * choices(self.structure, np.asarray(policy))  # type: ignore[arg-type,return-value]

    def followed(self, weights: np.ndarray, initial: Any = None) -> Followed:
        """Some action probabilities in the mean MDP, by default from the problem's start."""
        structure = self.structure if initial is None else self.structure._replace(initial=initial)
        return follow(structure, self.estimate, weights)

    def worst_value(self) -> float:
        """The least value of a policy of tried actions, in the mean MDP."""
        return float(_worst_value(self.structure, self.estimate.parameters, self.tried))

    @property
    def limits(self) -> tuple[float, float]:
        """Bounds on any policy's value."""
        untried = (self.allowed & ~self.experience.steps.any(0) & self.experience.decisions[..., None]).any()
        (low, high), weight = (
            self.bounds.untried if untried else self.bounds.means,
            self.statistics.problem.total_weight,
        )
        last = np.append(0, self.objective.terminal_values if self.objective.terminal_values is not None else 0)
        return min(low, weight * low) + last.min(), max(high, weight * high) + last.max()

    def affordable(self, plans: int) -> float:
        """How many draws to make by default, if each is planned in so many times."""
        passes = PASSES_WITHOUT_HORIZON if self.objective.infinite else len(self.allowed)
        return _EFFORT / (_DRAWING * self.posterior.size + plans * passes * self.posterior.stage_size)

    def batches(self, draws: int) -> Iterator[tuple[Parameters, np.ndarray, np.ndarray]]:
        """The same draws each time, with their start distributions and a mask of those within the number asked for."""
        generator, initial, done = np.random.default_rng([self.seed, 1]), self.statistics.problem.initial, 0
        for batch in self.posterior.batches(generator):
            shape = len(batch.rewards), len(initial)
            starts = (
                np.broadcast_to(initial, shape) if self.starts is None else generator.gamma(self.starts, size=shape)
            )
            yield batch, starts / starts.sum(-1, keepdims=True), np.arange(shape[0]) < draws - done
            if (done := done + shape[0]) >= draws:
                return


@compiled()
def _worst_value(structure: Structure, parameters: Parameters, allowed: jax.Array) -> jax.Array:
    payoffs, terminal = jax.tree.map(lambda paid: -paid, (structure.payoffs, structure.terminal_values))
    opposite = structure._replace(payoffs=payoffs, terminal_values=terminal)
    return -structure.initial @ plan(opposite, parameters._replace(rewards=-parameters.rewards), allowed).v[0]


def _require_resolvable(statistics: Statistics, tolerance: float) -> None:
    """The model rounds in proportion to the rewards' range, which one huge penalty may set."""
    means, visits, squares = statistics.reward_means, statistics.visits, statistics.reward_squares
    sizes = np.abs(means) if squares is None else np.sqrt(squares / np.maximum(visits, 1))
    best = np.where(visits > 0, means, -np.inf).argmax(-1, keepdims=True)
    lost = sizes < 10 * tolerance
    if np.take_along_axis(lost, best, -1).all() and (largest := sizes.max(where=lost, initial=0)):
        raise ValueError(
            f"The rewards' range is so wide that differences below {tolerance:.2g} count as rounding, and the best "
            f"actions' rewards are at most {largest:.2g} in size. If a huge penalty marks forbidden actions, replace "
            "it with one a few times the best return."
        )
