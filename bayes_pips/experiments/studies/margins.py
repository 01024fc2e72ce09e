"""What the data say of a declared σ, and cautious stand-ins for what nobody has declared."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.special import chdtri, lambertw

from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.logged import Transitions, pooled
from bayes_pips.mdp.planning import pool_stages
from bayes_pips.mdp.statistics import Tally

# A cell's variance is shrunk toward the pooled one by this many observations.
_SHRINKAGE = 4
# Evidence that would arise by chance less often than this is conclusive.
CONCLUSIVE = 1e-6
# This many rewards have a spread below 0.4 of their σ only one time in 400.
_REPEATS = 10


class Scatter(NamedTuple):
    """Each cell's sum of squared deviations and its degrees of freedom.

    A lone reward has no deviation. But `beyond` is how far it lies outside the range of the means, squared.
    `rarity` is the mean of 1/visits over the visited cells.
    """

    squares: np.ndarray
    freedom: np.ndarray
    beyond: np.ndarray
    rarity: float

    @classmethod
    def of(cls, tally: Tally, cells: ConjugatePrior) -> "Scatter":
        stages = len(cells.reward_low)
        visits, sums, squares = (np.asarray(pool_stages(np.asarray(part), stages)) for part in tally[1:])  # type: ignore[arg-type]
        outside = np.maximum(np.maximum(cells.reward_low - sums, sums - cells.reward_high), 0)
        deviations = _deviations(visits, sums, squares)
        rarity = float(np.mean(1 / visits[visits > 0])) if visits.any() else 1.0
        return cls(deviations, np.maximum(visits - 1, 0), (visits == 1) * outside**2, rarity)

    def upper_std(self, chance: float) -> float:
        """The larger of the noisiest cell's σ and a bound on the pooled σ that fails with this chance."""
        total, freedom = self.squares.sum(), self.freedom.sum()
        if not freedom:
            return 0.0
        noisiest = ((self.squares + _SHRINKAGE * total / freedom) / (self.freedom + _SHRINKAGE)).max()
        return math.sqrt(max(total / chdtri(freedom, 1 - chance), noisiest))

    def cautious_std(self) -> float:
        return self._replace(squares=self.squares + self.beyond, freedom=self.freedom + (self.beyond > 0)).upper_std(
            0.05
        )

    def unseen_std(self, width: float) -> float:
        """The σ of a reward of this size that n visits may well have missed, as its chance is 3/n."""
        return float(width) * math.sqrt(min(3 * self.rarity, 1 / 4))

    def contradicts(self, std: float) -> bool:
        """Whether the rewards plainly vary more than this, in one cell or in all together."""
        squares, freedom = (np.append(part, part.sum()) for part in self[:2])
        return bool((squares > std**2 * chdtri(np.maximum(freedom, 1), CONCLUSIVE / len(freedom))).any())


def checked_against_spread(knowledge: Knowledge, least_std: Any, *, noisier_too: bool) -> Knowledge:
    """Until a cell has enough rewards to contradict σ, they count as if their noise were at least `least_std`.

    With `noisier_too`, those of any cell count as if it were at least their own spread.
    """
    visits, sums, squares = (pool_stages(part, len(knowledge.reward_low)) for part in knowledge.tally[1:])
    variance = jnp.maximum(knowledge.reward_std, jnp.where(visits < _REPEATS, least_std, 0)) ** 2
    if noisier_too:
        variance = jnp.maximum(variance, _deviations(visits, sums, squares) / jnp.maximum(visits - 1, 1))
    return knowledge.weighted(rewards=knowledge.reward_std**2 / variance)


def _deviations(visits: Any, sums: Any, squares: Any) -> Any:
    """The sum of squares around the mean, less its rounding."""
    return (squares * (1 - 1e-12) - sums**2 / visits.clip(1)).clip(0)


def seen_correlation(data: Transitions, shape: tuple[int, ...], std: float) -> np.ndarray:
    """The root of the share of σ² that the next state explains in each cell, beyond what noise alone would."""
    data = data.select(data.next_state >= 0)
    data = data._replace(stage=data.stage % shape[0], terminated=0 * data.stage).merged()
    cell, cells = np.ravel_multi_index(data[:3], shape), math.prod(shape)
    count, _, between = pooled(cell, cells, data.count, data.reward, 0 * data.count)
    excess = between / std**2 - np.maximum(np.bincount(cell, minlength=cells) - 1, 0)
    return np.sqrt(np.clip(excess / np.maximum(count, 1), 0, 1)).reshape(shape)


def start_bounds(starts: np.ndarray, chance: float) -> np.ndarray:
    """Upper bounds on the start probabilities that hold together and at all times, except with this chance.

    By Ville's inequality for the Jeffreys mixture, n·KL(frequency, p) stays below log(2√n · states/chance). The
    Poisson divergence is smaller than that KL, and Lambert's function inverts it.
    """
    episodes = max(starts.sum(), 1)
    limit = math.log(2 * math.sqrt(episodes) * len(starts)) - math.log(chance)
    ratio = np.minimum(limit / np.maximum(starts, 1), 700)
    counts = np.where(starts > 0, -starts * lambertw(-np.exp(-1 - ratio), -1).real, limit)
    return np.minimum(np.maximum(counts, limit) / episodes, 1)
