"""The steps behind any statistics, in an order that does not depend on the log's, and dealt into blocks."""

import numpy as np
import pandas as pd

from bayes_pips.mdp.logged import LoggedSteps, LogStatistics, transitions_of
from bayes_pips.mdp.statistics import Statistics


def select(steps: LoggedSteps, rows: np.ndarray) -> LoggedSteps:
    return LoggedSteps(*(part[rows] for part in steps))


def steps_of(statistics: Statistics, reward_std: float | None) -> LoggedSteps:
    """Identical episodes are merged. Where only sums are kept, each step stands for an episode."""
    if not isinstance(statistics, Statistics):
        raise ValueError(f"This takes Statistics, as from read_episodes, not {type(statistics).__name__}.")
    steps = getattr(statistics, "steps", None) or _with_same_sums(statistics, reward_std)
    # The ranks of the rewards keep the order the same in any units.
    content = pd.DataFrame(steps._asdict()).drop(columns=["episode", "count"])
    content["reward"] = pd.factorize(steps.reward, sort=True)[0]
    first = _first_rows(steps)
    digests = np.add.reduceat(pd.util.hash_pandas_object(content, index=False).to_numpy(), first)
    _, kept, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    return _episodes(steps, kept, np.bincount(copy_of, steps.count[first]))


def dealt(steps: LoggedSteps, shares: np.ndarray, generator: np.random.Generator) -> tuple[LoggedSteps, np.ndarray]:
    """The steps and the block of each. Whole episodes fall into the blocks at random, with these chances."""
    count = steps.count[_first_rows(steps)]
    whole = np.maximum(count.round(), 1).astype(np.int64)
    single, several = np.flatnonzero(whole == 1), np.flatnonzero(whole > 1)
    copies = generator.multinomial(whole[several], shares)
    which, block = np.nonzero(copies)
    episodes = np.append(single, several[which])
    counts = np.append(np.ones(len(single)), copies[which, block]) * (count / whole)[episodes]
    steps = _episodes(steps, episodes, counts)
    return steps, np.append(generator.choice(len(shares), len(single), p=shares), block)[steps.episode]


def in_pieces(steps: LoggedSteps, pieces: int) -> LoggedSteps:
    """With long episodes cut, so that there are about so many or more. Without a horizon, each piece is an episode."""
    length = max(int(steps.count.sum()) // pieces, 1)
    place = np.arange(len(steps.episode)) - _first_rows(steps)[steps.episode]
    return steps._replace(episode=np.cumsum(place % length == 0) - 1)


def _first_rows(steps: LoggedSteps) -> np.ndarray:
    return np.flatnonzero(np.diff(steps.episode, prepend=-1))


def _episodes(steps: LoggedSteps, episodes: np.ndarray, counts: np.ndarray) -> LoggedSteps:
    lengths = np.bincount(steps.episode)[episodes]
    episode = np.arange(len(episodes)).repeat(lengths)
    rows = np.arange(len(episode)) + (_first_rows(steps)[episodes] - (lengths.cumsum() - lengths))[episode]
    return select(steps, rows)._replace(episode=episode, count=counts[episode])


def _with_same_sums(statistics: Statistics, reward_std: float | None) -> LoggedSteps:
    """Two rewards for each transition, with its mean and variance. They are the two bounds if the real ones were."""
    data, (low, high) = transitions_of(statistics), statistics.problem.reward_range
    if not len(data.count):
        raise ValueError("The statistics hold no steps.")
    variance = data.scatter / data.count
    if isinstance(statistics, LogStatistics):
        low, high = statistics.reward_extremes
    elif statistics.reward_squares is None:
        if (reward_std := reward_std or statistics.problem.reward_std) is None:
            raise ValueError(
                "These statistics do not show the rewards' spread. Give them reward_squares, or pass reward_std=."
            )
        variance = reward_std**2 * np.maximum(1 - 1 / statistics.visits[data[:3]], 0)
    inside = (variance > 0) & (variance <= (1 + 1e-9) * (data.reward - low) * (high - data.reward))
    upper = np.where(inside, (data.reward - low) / ((high - low) or 1), 0.5)
    share, side = np.append(upper, 1 - upper), np.repeat([1, -1], len(upper))
    stage, state, action, next_state, terminated, count, mean, _ = (np.tile(part, 2) for part in data)
    reward = mean + side * np.sqrt(np.tile(variance, 2) * (1 - share) / share)
    for end in (low, high):
        reward[np.abs(reward - end) < 1e-9 * (high - low)] = end
    stage = stage * (not statistics.stationary)
    return LoggedSteps(np.arange(len(side)), stage, state, action, reward, next_state, terminated, count * share)
