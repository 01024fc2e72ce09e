"""A log's posterior under the user's own prior."""

from collections.abc import Iterator
from itertools import tee

import jax
import numpy as np

from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.estimate import Estimate, Moments
from bayes_pips.inference.model import describe
from bayes_pips.inference.pooled.steps import select
from bayes_pips.inference.posterior import posterior, posterior_of
from bayes_pips.inference.priors import Prior
from bayes_pips.inference.samplers import seeded
from bayes_pips.mdp.logged import LoggedSteps, LogStatistics, Transitions
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.statistics import Statistics

# The draws from which each cell's variance is found.
_DRAWS = 100
# A posterior that needs chains is fitted anew only after this many blocks.
_REFIT_EVERY = 4


class GivenPrior:
    """A `LogPosterior`. `block` deals the steps into blocks."""

    def __init__(
        self,
        statistics: Statistics,
        steps: LoggedSteps,
        block: np.ndarray,
        prior: Prior,
        reward_std: float | None,
        seed: int,
    ) -> None:
        self._steps, self._block = steps, block
        self.posterior = whole = posterior(statistics, prior, reward_std=reward_std, seed=seed)
        if whole.doubt:
            raise ValueError(f"The posterior under this prior cannot be trusted: {whole.doubt}")
        # Chains are slow, so their draws are kept for every later question.
        self._sampled = iter(()) if whole.independent_draws else whole.plain_draws(seeded(seed))
        knowledge = whole.knowledge
        self.structure, rows = knowledge.structure, knowledge.concentration
        self.shared_stages = len(rows) == len(knowledge.reward_low) == 1
        self.stages_differ, self.size, self.stage_size = not self.shared_stages, rows.size, rows[0].size
        self.description = [
            f"The prior is {describe(prior)}, with σ = {whole.reward_std:.3g}, on the {whole.method} path."
        ]

    def estimates(self) -> list[Estimate]:
        whole, earlier = self.posterior, list[Estimate]()
        for block in range(self._block.max()):
            reused = not whole.independent_draws and block % _REFIT_EVERY
            earlier.append(earlier[-1] if reused else _estimate(self._given(self._block <= block)))
        return [*earlier, _estimate(whole)]

    def _given(self, rows: np.ndarray) -> Posterior:
        whole, steps = self.posterior, select(self._steps, rows)
        data = Transitions(*steps[1:4], *steps[5:], steps.reward, 0 * steps.count).merged()
        return posterior_of(LogStatistics(whole.problem, data), whole.read, whole.reward_std, 1.0, whole.seed)

    def batches(self, generator: np.random.Generator) -> Iterator[Parameters]:
        if self.posterior.independent_draws:
            drawn = self.posterior.plain_draws(generator)
        else:
            self._sampled, drawn = tee(self._sampled)
        return (jax.tree.map(lambda part: np.asarray(part, float), batch) for batch in drawn)


def _estimate(given: Posterior) -> Estimate:
    layout, mean = given.knowledge.layout, jax.tree.map(np.asarray, given.mean())
    rows, rewards, draws = 0.0, 0.0, 0
    for batch in given.plain_draws(seeded(given.seed)):
        rows += ((np.asarray(batch.transitions) - mean.transitions) ** 2).sum(0)
        rewards += ((np.asarray(batch.rewards) - mean.rewards) ** 2).sum(0)
        if (draws := draws + len(batch.rewards)) >= _DRAWS:
            break
    of_one_outcome = np.maximum(layout.total(mean.transitions * (1 - mean.transitions)), 1e-12)
    never, noise = Moments(*np.zeros((3, 1, *mean.rewards.shape[1:]))), np.full(mean.rewards.shape, given.reward_std**2)
    paid = Moments(mean.rewards, rewards / draws, noise)
    return Estimate(mean.transitions, layout.total(rows / draws) / of_one_outcome, 0.0, never, paid, never)
