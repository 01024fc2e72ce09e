"""Digests of the episodes that a study has been told, to notice those that are told twice."""

import math
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln

from bayes_pips.io.labels import parse_label
from bayes_pips.io.steps import Steps

# Outcomes that would come again by chance less often than this are a copy.
_COINCIDENCE = 1e-9


class Receipt(NamedTuple):
    """A digest of a named episode's steps, and how many policies had been asked for when it was told."""

    content: int
    asked: int


def digest(data: bytes | np.ndarray) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), signed=True)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Receipts:
    """`episodes` is by the digest of an episode's name. `tables` gives the steps in a table, by its digest."""

    episodes: dict[int, Receipt] = field(default_factory=dict)
    tables: dict[int, int] = field(default_factory=dict)

    def copy(self) -> "Receipts":
        return Receipts(dict(self.episodes), dict(self.tables))

    def add(self, other: "Receipts") -> None:
        self.episodes.update(other.episodes)
        self.tables.update(other.tables)


class Content(NamedTuple):
    """A table's steps as (stage, state, action, reward, next state), with each episode's last row and name.

    Rows that stand for several have their count in a sixth column.
    """

    rows: np.ndarray
    ends: np.ndarray
    names: list[str] | None

    @classmethod
    def of(cls, steps: Steps) -> "Content":
        # Single precision lets a reward survive a trip through a text file.
        columns = [steps.stage, steps.state, steps.action, steps.reward + 0.0, steps.next_state]
        if steps.counts is not None and steps.counts.max() > 1:
            columns.append(steps.counts)
        rows = np.stack(columns, 1, dtype=np.float32)
        return cls(rows, np.bincount(steps.episode).cumsum(), steps.episode_names)

    def _named(self, asked: int) -> dict[int, tuple[str, Receipt]]:
        if self.names is None:
            return {}
        rows, ends = np.ascontiguousarray(np.delete(self.rows, 4, 1)), self.ends.tolist()
        return {
            digest(str(parse_label(name)).encode()): (name, Receipt(digest(rows[start:end]), asked))
            for name, start, end in zip(self.names, [0, *ends], ends, strict=False)
        }

    def receipts(self, asked: int = 0) -> Receipts:
        episodes = {key: receipt for key, (_, receipt) in self._named(asked).items()}
        return Receipts(episodes, {digest(self.rows): len(self.rows)} if len(self.ends) > 1 else {})

    def reused_names(self, new: Receipts, old: Receipts) -> list[str]:
        """The names that were told before. Refuses a table that looks as if it is being sent again.

        Users who number each table from 0 reuse names too. Their steps mostly differ, or a lone episode answers a
        new ask.
        """
        named = {} if old.episodes.keys().isdisjoint(new.episodes) else self._named(0)
        pairs = [
            (name, new.episodes[key], old.episodes[key]) for key, (name, _) in named.items() if key in old.episodes
        ]
        answers_an_ask = len(new.episodes) == 1 and any(now.asked > before.asked for _, now, before in pairs)
        repeats = [name for name, now, before in pairs if now.content == before.content and not answers_an_ask]
        if len(repeats) >= max(math.ceil(len(pairs) / 2), 1):
            raise ValueError(
                f"Episode {repeats[0]} has been told already, with the same steps ({len(repeats):,} such in this "
                "table), and must not count twice. Tell only the new episodes, or give new names to any that really "
                "are new."
            )
        if len(self.ends) > 1 and (length := self._repeated_start(old)):
            raise ValueError(
                f"The first {length:,} steps of this table are exactly those of one that has been told already, and "
                "must not count twice. Tell only the new episodes."
            )
        return [name for name, *_ in pairs]

    def _repeated_start(self, old: Receipts) -> int:
        """The length of an earlier table with which this one begins, whatever its episodes are called, or 0."""
        running, done, longest = blake2b(digest_size=8), 0, 0
        for length in sorted(length for length in set(old.tables.values()) if length <= len(self.rows)):
            running.update(self.rows[done:length])  # type: ignore[arg-type]
            done = length
            if int.from_bytes(running.digest(), signed=True) in old.tables:
                longest = length
        return longest if longest and _log_chance(self.rows[:longest]) < math.log(_COINCIDENCE) else 0


def _log_chance(rows: np.ndarray) -> float:
    """That the same cells give the same outcomes again, at the rows' own frequencies. It is 0 if nothing is random."""
    table = pd.DataFrame(rows)
    if rows.shape[1] > 5:
        # Counts keep no order, so their chance is the multinomial's.
        outcomes, cells = (table.astype(float).groupby(list(range(columns)))[5].sum() for columns in (5, 3))
        return float(sum(sign * (n * np.log(n) - gammaln(n + 1)).sum() for sign, n in ((1, outcomes), (-1, cells))))
    alike, in_cell = (table.groupby(list(range(columns)))[0].transform("size") for columns in (5, 3))
    return float(np.log(alike / in_cell).sum())
