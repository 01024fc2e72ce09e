"""The posterior of a hierarchy, by Gibbs sampling in the Chinese restaurant franchise (Teh and others, 2006).

A node tells its parent only its *tables*: how many of its counts it drew from there. A sweep goes up the tree, drawing
concentrations and tables with each node's distribution integrated out, and then down, drawing those distributions.
The last axis of every array holds chains, or sets of counts.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import digamma, gammaln

from bayes_pips.inference.pooled.hierarchy import Hierarchy, Level, log_concentration_prior, spread_prior

# Concentrations and spreads are drawn on grids, with the prior's mass around each point.
_POWERS = np.arange(-14.0, 27.0)
CONCENTRATIONS = np.exp2(_POWERS[::2])
_WARMUP, _KEPT = 12, 20
# Chains run side by side up to about this many entries in all.
_ENTRIES, _CHAINS = 2000, 32


@cache
def prior_grids() -> tuple[np.ndarray, np.ndarray]:
    """The prior of a level's spread, and that of a node's concentration given each spread."""
    spreads, between = ((1 + np.exp2(powers)) ** -0.5 for powers in (_POWERS, _POWERS[1:] - 0.5))
    with jax.enable_x64(True):
        below = log_concentration_prior(spreads[:, None]).cdf(np.log(2) * _POWERS[1::2])
        above = 1 - spread_prior().cdf(between)
    return np.diff(above, prepend=0, append=1), np.maximum(np.diff(below, prepend=0, append=1), 1e-16)


class Draws(NamedTuple):
    """For a level, in each draw: its entries' `counts`, its nodes' `concentration`, and its `spread` on the grid."""

    counts: np.ndarray
    concentration: np.ndarray
    spread: np.ndarray

    def select(self, draws: np.ndarray) -> "Draws":
        return Draws(*(part[..., draws % part.shape[-1]] for part in self))

    @property
    def concentration_law(self) -> np.ndarray:
        """The posterior of a new node's concentration."""
        return prior_grids()[1][self.spread].mean(0)


def sample_hierarchy(hierarchy: Hierarchy, counts: np.ndarray, generator: np.random.Generator) -> list[Draws]:
    """Draws for each level, given the counts of the leaves' entries. The root's have only counts."""
    levels, (spread_prior, given_spread) = hierarchy.levels, prior_grids()
    chains = int(np.clip(_ENTRIES // len(counts), 1, _CHAINS))
    leaves = np.repeat(counts[:, None], chains, 1)
    rows, kept = _pooled_rows(hierarchy, leaves), []
    for _ in range(_WARMUP + _KEPT):
        seen, state = leaves, list[Draws]()
        for level, above in zip(levels[:0:-1], rows[::-1], strict=True):
            likelihood = _likelihood(level, seen, above[level.parent])
            evidence = np.log(likelihood @ given_spread.T).sum(0)
            spread = choose(spread_prior * np.exp(evidence - evidence.max(-1, keepdims=True)), generator)
            concentration = CONCENTRATIONS[choose(likelihood * given_spread[spread], generator)]
            state.insert(0, Draws(seen if state else counts[:, None], concentration, spread))
            pull = concentration[level.node] * above[level.parent]
            seen = _sum_to_parents(level, _draw_tables(pull, seen, generator))
        state.insert(0, Draws(seen, np.ones((1, chains)), np.zeros(chains, int)))
        rows = []
        for level, (seen, concentration, _) in zip(levels[:-1], state, strict=False):
            rows.append(draw_entries(hierarchy, level, seen, concentration, rows[-1] if rows else None, generator))
        kept.append(state)
    draws = [
        Draws(*(np.concatenate(part, -1) for part in zip(*own[_WARMUP:], strict=True)))
        for own in zip(*kept, strict=True)
    ]
    return [*draws[:-1], draws[-1]._replace(counts=counts[:, None])]


def draw_entries(
    hierarchy: Hierarchy,
    level: Level,
    counts: np.ndarray,
    concentration: np.ndarray,
    above: np.ndarray | None,
    generator: np.random.Generator,
) -> np.ndarray:
    """The chances of a level's entries. Outcomes that a node has not seen are drawn as one."""
    whole = hierarchy.possible.sum() if above is None else concentration
    pull = np.ones_like(counts) if above is None else concentration[level.node] * above[level.parent]
    seen, unseen = generator.gamma(pull + counts) + 1e-100, generator.gamma(np.maximum(whole - level.totals(pull), 0))
    return seen / (level.totals(seen) + unseen)[level.node]


class Shrinkage(NamedTuple):
    """For a level: its entries' `counts` and their `tables`, and posterior means for its nodes.

    Those are the `weight` of a node's own counts against its parent, and `variance` and `prior_variance`, with and
    without its counts, of its distribution around their mixture, in units of one outcome's variance.
    """

    counts: np.ndarray
    tables: np.ndarray
    weight: np.ndarray
    variance: np.ndarray
    prior_variance: np.ndarray


def shrinkage(hierarchy: Hierarchy, counts: np.ndarray, draws: list[Draws]) -> list[Shrinkage]:
    """The sampler's sweep with means in place of draws, for other counts. Only the spreads come from `draws`."""
    levels, rows = hierarchy.levels, _pooled_rows(hierarchy, counts)
    for _ in range(3):
        seen, found = counts, list[Shrinkage]()
        for level, above, own in zip(levels[:0:-1], rows[::-1], draws[::-1], strict=False):
            law = _likelihood(level, seen, above[level.parent]) * own.concentration_law
            law, total = law / law.sum(-1, keepdims=True), level.totals(seen)
            inverse = law / (total[..., None] + CONCENTRATIONS)
            concentration = inverse @ CONCENTRATIONS / inverse.sum(-1)
            tables = _mean_tables(concentration[level.node] * above[level.parent], seen)
            variance = (law / (total[..., None] + CONCENTRATIONS + 1)).sum(-1)
            found.insert(
                0, Shrinkage(seen, tables, total * inverse.sum(-1), variance, law @ (1 / (CONCENTRATIONS + 1)))
            )
            seen = _sum_to_parents(level, tables)
        total = levels[0].totals(seen) + hierarchy.possible.sum()
        found.insert(0, Shrinkage(seen, 0 * seen, levels[0].totals(seen) / total, 1 / (total + 1), 1 / (total + 1)))
        rows = [(seen + 1) / total]
        for level, own_found in zip(levels[1:-1], found[1:], strict=False):
            rows.append(own_shares(level, own_found) + (1 - own_found.weight)[level.node] * rows[-1][level.parent])
    return found


def own_shares(level: Level, found: Shrinkage) -> np.ndarray:
    """The part of each entry's mean chance that comes from its node's own counts."""
    return found.counts * (found.weight / np.maximum(level.totals(found.counts), 1e-300))[level.node]


def choose(weights: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """An index along the last axis, in proportion to the weights."""
    running = weights.cumsum(-1)
    return (running[..., :-1] < generator.random((*weights.shape[:-1], 1)) * running[..., -1:]).sum(-1)


def _pooled_rows(hierarchy: Hierarchy, counts: np.ndarray) -> list[np.ndarray]:
    """A start: the plain frequencies below each entry of every level but the leaves."""
    rows = list[np.ndarray]()
    for below, level in pairwise(hierarchy.levels[::-1]):
        counts = _sum_to_parents(below, counts)
        rows.insert(0, (counts + 0.5) / (level.totals(counts + 0.5) + 0.5)[level.node])
    return rows


def _sum_to_parents(level: Level, values: np.ndarray) -> np.ndarray:
    batch = values.shape[1]
    return np.bincount((batch * level.parent[:, None] + np.arange(batch)).ravel(), values.ravel()).reshape(-1, batch)


def _likelihood(level: Level, counts: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """Of each node's counts at each concentration, up to a factor: the Dirichlet-multinomial."""
    # Most counts of a large log are 1, and need no gamma function.
    terms, many = (counts == 1)[..., None] * np.log(CONCENTRATIONS), (counts > 0) & (counts != 1)
    pull = parent[many, None] * CONCENTRATIONS
    terms[many] = gammaln(pull + counts[many, None]) - gammaln(pull)
    totals, which = np.unique(level.totals(counts), return_inverse=True)
    logs = level.totals(terms) - (gammaln(CONCENTRATIONS + totals[:, None]) - gammaln(CONCENTRATIONS))[which]
    # The floor keeps clear of subnormal numbers, which are slow.
    return np.exp(np.maximum(logs - logs.max(-1, keepdims=True), -200))


def _mean_tables(pull: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.where(counts == 1, 1, np.maximum(pull * (digamma(pull + counts) - digamma(pull)), 0))


def _draw_tables(pull: np.ndarray, counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Count i opens a table with chance pull / (pull + i). After the first, a binomial has that sum's two moments."""
    mean = _mean_tables(pull, counts)
    later = np.maximum(mean - 1, 0)
    squares = pull**2 * np.maximum(counts - 1, 1e-9) / ((pull + 0.5) * (pull + np.maximum(counts, 1) - 0.5))
    trials = np.ceil(np.clip(later**2 / np.maximum(squares, 1e-300), 1e-9, np.maximum(counts - 1, 1)))
    return np.minimum(mean, 1) + generator.binomial(trials.astype(np.int64), np.minimum(later / trials, 1))
