"""Priors over MDPs. Each is a NumPyro model of one argument, with sites `transitions` and `rewards`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from bayes_pips.checks import number
from bayes_pips.inference.distributions import SparseDirichlet
from bayes_pips.inference.families import reward_family
from bayes_pips.mdp.arrays import as_table, flags, is_sparse, per_transition, sparse_rows
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem, checked_range
from bayes_pips.mdp.sparse import Indices, SparseTable, Table, as_array, entries, lookup, negated, row_sums
from bayes_pips.memory import require_memory

__all__ = ["SparseDirichlet", "centred", "hierarchical", "jeffreys", "paper", "sparse"]

Prior = Callable[[Problem], object]
Source = MDP | ArrayLike | SparseTable | None


def paper(
    concentration: ArrayLike = 1.0,
    *,
    support: Source = None,
    known_rewards: Source = None,
    shared_stages: bool = False,
    reward_range: tuple[float, float] | None = None,
) -> Prior:
    """Independent Dirichlet rows and uniform mean rewards, as in Kone and Jamieson (2026).

    Args:
        concentration: The Dirichlet parameter, as a number or `([stage,] state, action, next_state)`.
        support: The possible transitions, as dense or SciPy sparse booleans of that shape, or an MDP to take them from.
        known_rewards: `([stage,] state, action)`, or `(stage or 1, state, action, next_state)` for rewards
            that come with the transition, or an MDP to take them from.
        shared_stages: One set of parameters for all stages.
        reward_range: The uniform's ends. By default, the problem's reward range. For a task in costs, this and
            `known_rewards` are costs.
    """
    weights = as_array(as_table("concentration", concentration))
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError("concentration must be positive and finite. Declare impossible transitions in support.")
    return _Paper(support, known_rewards, shared_stages, reward_range, concentration=weights)


def sparse(**options: Any) -> Prior:
    """A total concentration of 1 in each row, spread over its possible next states. Takes `paper`'s keywords."""
    return _Sparse(**options)


def jeffreys(**options: Any) -> Prior:
    """Dirichlet(1/2) rows, and flat mean rewards, or Beta(1/2, 1/2) if they are Bernoulli. Takes `paper`'s keywords."""
    return _Jeffreys(**options)


def centred(guess: MDP, strength: float, **options: Any) -> Prior:
    """`sparse`, as if it had seen `strength` visits to each cell of the MDP `guess`. Takes `paper`'s keywords."""
    if not isinstance(guess, MDP):
        raise ValueError(f"guess must be an MDP, not {type(guess).__name__}.")
    return _Centred(**options, guess=guess, strength=number("strength", strength, positive=True))


def hierarchical(
    *, support: Source = None, known_rewards: Source = None, reward_range: tuple[float, float] | None = None
) -> Prior:
    """Learns how concentrated the rows are, and how much the stages share.

    A stage's row is Dirichlet(`concentration` + `sharing`·`base_transitions`). Its mean reward is normal around
    `base_rewards` with `reward_spread`, or beta if it is Bernoulli. The bases are flat and the scalars log-normal.

    Their medians are 1/2, the number of states, and 0.15 of the range. Their log standard deviations are 1, 2 and 1.
    """
    return _Hierarchical(support, known_rewards, False, reward_range)


@dataclass(frozen=True, eq=False, repr=False)
class _BuiltIn:
    """The options that all built-in priors share. A subclass gives the rows' concentration and the rewards' law."""

    support: Source = None
    known_rewards: Source = None
    shared_stages: bool = False
    reward_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name in ("support", "known_rewards"):
            if isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} takes an array, or the MDP to read it from, such as {name}=mdp.")
            if is_sparse(source := getattr(self, name)):
                rows = sparse_rows(source)
                object.__setattr__(self, name, rows.reshape(-1, *rows.shape[-3:]))
        if self.reward_range is not None:
            checked_range(self.reward_range)

    def __call__(self, problem: Problem) -> None:
        cells = (1 if self.shared_stages else problem.horizon, problem.states, problem.actions)
        numpyro.sample("transitions", SparseDirichlet(self.rows(problem, (*cells, problem.states))).to_event(3))
        if self.known_rewards is None:
            own = None if self.reward_range is None else problem.objective.signed_range(self.reward_range)
            low, high = map(float, own or problem.reward_range)
            numpyro.sample("rewards", self.rewards(problem, low, high).expand(cells).to_event(3))
        else:
            numpyro.deterministic("rewards", self._known(problem))

    def rows(self, problem: Problem, shape: tuple[int, ...]) -> Any:
        if self.support is None:
            _require_room(shape)
            return np.broadcast_to(self.pseudo_counts(problem, np.indices(shape, sparse=True), problem.states), shape)
        support = self._support(problem)
        where = entries(support, shape[0])[0]
        return SparseTable.of(shape, where, self.pseudo_counts(problem, where, lookup(row_sums(support), where[:3])))

    def pseudo_counts(self, problem: Problem, where: Indices, widths: Any) -> Any:
        """The concentration at these transitions, whose rows have so many possible outcomes."""
        raise NotImplementedError

    def rewards(self, problem: Problem, low: float, high: float) -> dist.Distribution:
        return dist.Uniform(low, high)

    def _support(self, problem: Problem) -> SparseTable:
        """1 at the possible transitions."""
        if isinstance(self.support, MDP):
            declared: Table = self.support.outcomes.by_next_state()
        else:
            declared = flags("support", as_table("support", self.support))
        declared = _rows("support", declared, problem.horizon, problem)
        (stage, *rest), shape = entries(declared)[0], (1 if self.shared_stages else len(declared), *declared.shape[1:])
        empty = row_sums(declared) == 0
        if (empty & problem.available).any():
            raise ValueError(f"support allows no next state at {problem.labels.first(empty & problem.available)}.")
        # An unavailable action's row is never used, but must be a distribution.
        unused = np.nonzero((empty.all(0, keepdims=True) if self.shared_stages else empty)[..., None])
        keys = SparseTable.of(shape, tuple(map(np.append, (stage % shape[0], *rest), unused)), 1).keys
        return SparseTable(shape, keys, np.ones(len(keys)))

    def _known(self, problem: Problem) -> Table:
        known, sizes = self.known_rewards, (problem.horizon, problem.states, problem.actions)
        if isinstance(known, MDP):
            known = known.mean_rewards if known.transition_rewards is None else known.transition_rewards
        rewards = per_transition("known_rewards", known, sizes, staged=isinstance(self.known_rewards, MDP))
        if problem.objective.costs and not isinstance(self.known_rewards, MDP):
            rewards = negated(rewards)
        return as_array(rewards)[..., 0] if rewards.shape[-1] == 1 else rewards

    def __repr__(self) -> str:
        def shown(value: object) -> str:
            if isinstance(value, np.ndarray | list | SparseTable):
                return f"<array {np.shape(value)}>" if np.ndim(value) else f"{value:g}"
            return repr(value)

        given = [
            f"{name}={shown(value)}" for name, value in vars(self).items() if value is not None and value is not False
        ]
        return f"{type(self).__name__[1:].lower()}({', '.join(given)})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Paper(_BuiltIn):
    concentration: np.ndarray

    def pseudo_counts(self, problem: Problem, where: Indices, widths: Any) -> Any:
        if not self.concentration.ndim:
            return self.concentration
        return lookup(
            _rows("concentration", self.concentration, 1 if self.shared_stages else problem.horizon, problem), where
        )


class _Sparse(_BuiltIn):
    def pseudo_counts(self, problem: Problem, where: Indices, widths: Any) -> Any:
        return 1 / widths


class _Jeffreys(_BuiltIn):
    def pseudo_counts(self, problem: Problem, where: Indices, widths: Any) -> Any:
        return 0.5

    def rewards(self, problem: Problem, low: float, high: float) -> dist.Distribution:
        return reward_family(problem.likelihood).jeffreys(low, high)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Centred(_Sparse):
    guess: MDP
    strength: float

    def _guessed(self, problem: Problem, values: Table) -> Any:
        if len(values) not in (1, problem.horizon) or values.shape[1:3] != problem.available.shape[1:]:
            raise ValueError(f"The guess is {self.guess!r}, but the problem has {problem.available.shape} cells.")
        if not self.shared_stages:
            return values
        if isinstance(values, np.ndarray):
            return values.mean(0, keepdims=True)
        (stage, *rest), chances = entries(values)
        total = SparseTable.of((1, *values.shape[1:]), (0 * stage, *rest), chances)
        return replace(total, values=total.values / len(values))

    def pseudo_counts(self, problem: Problem, where: Indices, widths: Any) -> Any:
        guessed = lookup(self._guessed(problem, self.guess.outcomes.by_next_state()), where)
        return super().pseudo_counts(problem, where, widths) + self.strength * guessed

    def rewards(self, problem: Problem, low: float, high: float) -> dist.Distribution:
        means = self._guessed(problem, self.guess.mean_rewards)
        return reward_family(problem.likelihood).after_visits(
            means, self.strength, self.guess.likelihood_std, low, high
        )


class _Hierarchical(_BuiltIn):
    def rows(self, problem: Problem, shape: tuple[int, ...]) -> Any:
        _require_room(shape)
        allowed = np.broadcast_to(True if self.support is None else np.asarray(self._support(problem)) > 0, shape)
        concentration = numpyro.sample("concentration", dist.LogNormal(np.log(0.5), 1.0))
        sharing = numpyro.sample("sharing", dist.LogNormal(np.log(problem.states), 2.0))
        base = numpyro.sample("base_transitions", SparseDirichlet(1.0 * allowed.any(0)).to_event(2))
        return (concentration + sharing * base) * allowed

    def rewards(self, problem: Problem, low: float, high: float) -> dist.Distribution:
        base = numpyro.sample("base_rewards", dist.Uniform(low, high).expand(problem.available.shape[1:]).to_event(2))
        spread = numpyro.sample("reward_spread", dist.LogNormal(np.log(0.15 * (high - low)), 1.0))
        return reward_family(problem.likelihood).around(base, spread, low, high)


def _rows(name: str, table: Table, stages: int, problem: Problem) -> Table:
    """With a stage axis."""
    row = (problem.states, problem.actions, problem.states)
    if table.shape not in (row, (1, *row), (stages, *row)):
        raise ValueError(f"{name} must have shape {row} or {(stages, *row)}, not {table.shape}.")
    return table.reshape(-1, *row)


def _require_room(shape: tuple[int, ...]) -> None:
    require_memory(
        40.0 * math.prod(shape),
        "A prior that allows every transition, over {:,} stages, {:,} states and {:,} actions,".format(*shape),
        "Declare its support, share its stages, or merge states.",
    )
