"""Sufficient statistics from a log of episodes."""

import re
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_pips.io.available import Available, read_available
from bayes_pips.io.bins import Bins
from bayes_pips.io.counts import count_hint
from bayes_pips.io.labels import Start, listing, lookalikes, start_weights
from bayes_pips.io.long import log_schema
from bayes_pips.io.lookup import Lookup
from bayes_pips.io.missing import Guess
from bayes_pips.io.ordering import UNKNOWN, counting_up
from bayes_pips.io.receipts import Content
from bayes_pips.io.sources import Source
from bayes_pips.io.steps import EarlyEnd, Steps, read_steps
from bayes_pips.io.variables import END, FEWEST_UNIQUE, NEARLY_ALL, measurement_advice
from bayes_pips.mdp.logged import LoggedSteps, LogStatistics, Transitions
from bayes_pips.mdp.objective import Objective, TerminalValues, is_infinite
from bayes_pips.mdp.problem import Labels, Problem, checked_range, require_within, start_distribution
from bayes_pips.mdp.sparse import SparseTable, Table, broadcast_table, dense_if_small
from bayes_pips.memory import require_memory

_FRACTION = re.compile(r"\d\.\d*[1-9]|^[+−-]?\d+,\d{2,}$")


def read_episodes(
    path_or_frame: Source,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    terminal_values: TerminalValues = None,
    initial: Start | None = None,
    states: int | Sequence[Hashable] | None = None,
    actions: int | Sequence[Hashable] | None = None,
    reward_bounds: tuple[float, float] | None = None,
    reward_range: tuple[float, float] | None = None,
    columns: Mapping[str, Any] | None = None,
    ignore: Collection[str] = (),
    bins: Bins | None = None,
    available: Available | None = None,
    early_end: EarlyEnd = None,
    missing: Collection[str] | None = None,
    autoreset: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> LogStatistics:
    """Read a log with one row for each step: episode, step, state, action, reward, next_state, terminated, truncated.

    A `cost` in place of the reward is minimised. `reward_bounds`, `reward_range` and `terminal_values` are then costs.

    Args:
        path_or_frame: A CSV, TSV, Parquet or .npz file, a data frame, a dict of columns or a list of dicts.
        horizon: The number of stages. By default the length of the longest episode, unless there is a discount.
        discount, terminal_values: As in `MDP`. With a discount and no horizon, episodes may be cut anywhere.
        initial: A state's label, a mapping from labels to probabilities, or a vector of probabilities.
            By default the frequencies with which the logged episodes start.
        states, actions: All the labels in order, or their number if they are 0, 1, .... By default those logged.
        reward_bounds: Bounds on every single reward. A row outside them is refused.
        reward_range: Bounds on the mean rewards, for the prior. By default `reward_bounds`.
        columns: The table's names for roles that are not recognised, such as `{"reward": "payoff"}`. A state may be
            several columns, as in `{"state": ("age", "severity")}`, and `{"count": "n"}` names a column that counts
            identical rows. For a table with one row for each subject, a list for each role, such as
            `{"action": ["first", "second"], ...}`.
        ignore: Columns to leave out.
        bins: For columns of the state or the action, cut points such as `{"age": [40, 65]}`, or a number of quantile
            bins such as `{"age": 4}`.
        available: The actions on offer: a mapping from states to their actions, a table of `[stage,] state, action`,
            a boolean array, or "logged" for those that the log shows in each state. States left out offer all.
        early_end: Where no column marks termination, whether short episodes were "terminated" or "truncated".
        missing: The texts that stand for an empty cell, such as `["NA"]`. By default those that can be nothing else.
        autoreset: Whether the row after each episode's end is a vector environment's reset. By default the log shows.
        decimal: "." or ",". Needed only when the numbers do not show it.
        encoding: A text file's encoding.

    Returns:
        `Statistics`, whose `notes` say what was inferred, and whose `steps` are the rows as arrays of indices. A step
        whose next state is unknown counts for the rewards only.

    Note:
        **Columns.** Text is read as by `read_mdp`. These names are recognised too: `s`, `obs` and `observation`; `a`
        and `act`; `r` and `rew`; `sp`, `s'`, `next_obs` and `new_state`; `ep`, `episode_id` and `trajectory`; `t`, `h`,
        `stage` and `timestep`; `terminal`, `timeout` and `done`. Without `next_state` it is the state in the episode's
        next row, and a last row may hold only the final state. Without a step, rows must be in order. Labels that
        differ only in case or spacing stay apart, with a warning.

        **Refused,** with the row's number: a repeated (episode, step), an empty reward, a next state that contradicts
        the next row, a row after the episode's end, steps that do not restart, and an action that is not on offer. A
        missing row is allowed, and is not bridged.

        **States of several columns** have labels joined by " & ". A 2-D array is such a state. A next state is unknown
        if any part is empty.

        **Bins** hold their lower edge, and the outer ones are open. A tuple of columns, an array or a role may be the
        key. A next state takes its state's edges. Equal values stay together, so there may be fewer quantile bins than
        asked for. If four states or actions in five, and at least 20, occur in one episode alone, they look like
        measurements: fractions are refused, others warn, and `states` or `actions` says that they are categories.

        **Times** such as months 0, 3 and 6 become the stages 0, 1 and 2. At least half of the episodes must begin at
        the first and go on from each to the next, so time stamps and row counters are refused. A visit that every
        episode misses cannot be noticed.

        **Counts** are read only if `columns` names them. With an episode column, a count stands for identical episodes
        and must be constant within each. A column named as `successes` takes the reward's place.

        **Without episodes or steps,** rows in order are split at the flags, as D4RL stores them. If next states show
        that the rows are not in order, they are transitions of a stationary model. That needs `horizon` and a prior
        with shared stages. The starts are then the surplus of departures over arrivals, and a warning asks for
        `initial` if that is inexact.

        **With a row for each subject,** `action` lists a column for each stage, and a stage offers the actions in its
        column. Each entry of `state` is a column, a tuple of columns, or None for the common state "(start)", and one
        more entry gives the last state. `reward` lists a column or None for each stage, or is one final outcome. Empty
        later actions make a short episode.

        **Markers** such as NA, NULL or "." are missing in a binned column, and in an action whose reward is missing
        too. With a warning, they are missing as a next state that five or more unterminated steps enter and none acts
        in, and as a later treatment that is never a first one. Any other such action is a label, with a warning, unless
        it comes only in last steps, which is refused. A later treatment such as "none" is a label if others in that
        state got another, and is otherwise refused.

        **Resets.** A vector environment spends a row on each reset. If nine ends in ten are followed by one, they are
        left out. Keep the rows in their logged order. If none leaves a terminal state, or there is no `next_state`,
        pass `autoreset`.

        **Ends.** Truncation ends nothing, and a row with both flags is terminated. A flag on every row of the last
        stage is the time limit. Without flags, a short episode has ended if its last state is unknown or never acted
        in, with a warning. An end in an unknown state enters the added state "(end)". Without a horizon, a state that
        is entered three times and never acted in is an end, with a warning.
    """
    layout: dict[str, Any] = {"columns": columns, "ignore": ignore, "early_end": early_end, "missing": missing}
    layout |= {"bins": bins, "autoreset": autoreset, "decimal": decimal, "encoding": encoding}
    layout["infinite"] = is_infinite(horizon, discount)
    steps = read_steps(path_or_frame, horizon=horizon, states=states, actions=actions, **layout)
    for kind in (kind for kind, given in (("states", states), ("actions", actions)) if given is None):
        _check_for_measurements(steps, kind)
        parts = (variable.labels for stage in getattr(steps.coding, kind) for variable in stage if not variable.edges)
        if pair := next(filter(None, map(lookalikes, (*parts, getattr(steps.labels, kind)))), None):
            steps.notes.append(Guess(f"The {kind} {pair[0]!r} and {pair[1]!r} are kept apart, though they look alike."))
    by_stage = steps.coding.wide and actions is None and not steps.infinite
    objective = Objective.of(
        None if steps.infinite else steps.horizon, steps.labels.states, discount, terminal_values, steps.costs
    )
    statistics = count_steps(steps, objective, initial, reward_bounds, reward_range, available, by_stage)
    log_schema().warn_unused(steps.unused, count_hint(steps.unused))
    for note in statistics.notes:
        if isinstance(note, Guess):
            warnings.warn(note, stacklevel=2)
    return statistics


def _check_for_measurements(steps: Steps, kind: str) -> None:
    """Refuses fractions. Other labels may be those of a large task that the log has barely begun to cover."""
    labels, column = getattr(steps.labels, kind), steps.state if kind == "states" else steps.action
    if len(labels) < FEWEST_UNIQUE:
        return
    first, last = np.full(len(labels), steps.episode[-1] + 1), np.full(len(labels), -1)
    np.minimum.at(first, column, steps.episode)
    np.maximum.at(last, column, steps.episode if steps.counts is None else steps.episode + (steps.counts > 1))
    unique = [labels[index] for index in np.flatnonzero(first == last)]
    if len(unique) < max(FEWEST_UNIQUE, NEARLY_ALL * np.count_nonzero(last >= 0)):
        return
    variables = {variable for stage in getattr(steps.coding, kind) for variable in stage if not variable.edges}
    names = [variable.name for variable in sorted(variables, key=lambda each: (-len(each.labels), each.name))]
    message = (
        f"{len(unique):,} of the {np.count_nonzero(last >= 0):,} {kind}, such as {listing(unique, 3)}, occur in one "
        f"episode alone, so the log cannot compare the actions. {measurement_advice(kind, names)}"
    )
    if 2 * sum(isinstance(label, float) or bool(_FRACTION.search(str(label))) for label in unique) > len(unique):
        raise ValueError(message)
    steps.notes.append(Guess(message))


def count_steps(
    steps: Steps,
    objective: Objective,
    initial: Start | None,
    bounds: tuple[float, float] | None,
    reward_range: tuple[float, float] | None,
    available: Available | None = None,
    actions_by_stage: bool = False,
) -> LogStatistics:
    """The statistics of validated steps, with the start and the termination that they show."""
    labels, notes = steps.labels, list(steps.notes)
    bounds = None if bounds is None else objective.signed_range(checked_range(bounds, "reward_bounds"))
    reward_range = bounds if reward_range is None else objective.signed_range(checked_range(reward_range))
    require_within(bounds, steps.reward, objective, steps.row)
    require_memory(
        40.0 * steps.horizon * len(labels.states) * len(labels.actions),
        f"A log with {len(labels.states):,} states, {len(labels.actions):,} actions and {steps.horizon:,} stages",
        "States and actions must be categories, so put measurements into bins with bins=.",
    )
    cells, zeros = (steps.stage, steps.state, steps.action, steps.next_state), np.broadcast_to(0.0, len(steps.state))
    data = Transitions(*cells, steps.terminated, steps.weights, steps.reward, zeros)
    data = _dealt(data, steps.horizon).merged() if steps.stationary else data.merged()
    # Without a horizon, episodes of one step have no earlier stages to tell a time limit from an end.
    if not steps.stationary and (steps.stage.any() or not steps.infinite):
        data = _without_time_limit(data)
    terminated, next_state = _ends_as_in(data, steps), steps.next_state
    data = data._replace(stage=0 * data.stage).merged() if steps.infinite else data
    if (lost := data.terminated & (data.next_state == UNKNOWN)).any():
        labels = Labels(tuple(dict.fromkeys([*labels.states, END])), labels.actions)
        data = data._replace(next_state=np.where(lost, labels.states.index(END), data.next_state)).merged()
        next_state = np.where(terminated & (next_state == UNKNOWN), labels.states.index(END), next_state)
    states = len(labels.states)
    starts = _starts(steps, states, notes if initial is None else [])
    problem = Problem(
        starts / starts.sum() if initial is None else start_distribution(start_weights(initial, labels.states), labels),
        _on_offer(steps, data, labels, available, actions_by_stage),
        _continuation(data, states, len(labels.actions)),
        reward_range or objective.default_range,
        None,
        labels,
        objective=objective.with_states(states),
    )
    rows = [part.astype(np.int32, copy=False) for part in (steps.episode, steps.model_stage, steps.state, steps.action)]
    low, high = steps.reward.min(), steps.reward.max()
    return LogStatistics(
        problem,
        transitions=data,
        reward_extremes=(float(low), float(high)),
        two_valued=bool(low < high and ((steps.reward == low) | (steps.reward == high)).all()),
        range_declared=reward_range is not None,
        starts=starts if initial is None else None,
        stationary=steps.stationary,
        episodes=None if steps.stationary else steps.episodes if steps.episode_names else int(starts.sum()),
        notes=tuple(notes),
        reward_bounds=bounds,
        receipts=Content.of(steps).receipts,
        steps=LoggedSteps._make([*rows, steps.reward, next_state, terminated, steps.weights]),
        coding=steps.coding,
    )


def _on_offer(
    steps: Steps, data: Transitions, labels: Labels, available: Available | None, by_stage: bool
) -> np.ndarray:
    """`Problem.available`. With `by_stage`, each stage has its own options, as the action columns of a wide log do."""
    offered = np.broadcast_to(True, (steps.horizon, len(labels.states), len(labels.actions)))
    if by_stage:
        logged = np.zeros_like(offered[:, :1])
        logged[data.stage, 0, data.action] = True
        offered = np.broadcast_to(logged | ~logged.any(-1, keepdims=True), offered.shape)
    if available is None:
        return offered
    offered = read_available(available, Lookup(labels, steps.horizon, steps.coding), data, offered)
    if steps.stationary and (offered != offered[0]).any():
        raise ValueError("This log has no stages, so available cannot differ between them.")
    if (faulty := np.flatnonzero(~offered[steps.model_stage, steps.state, steps.action])).size:
        first = faulty[steps.row[faulty].argmin()]
        stage = None if steps.stationary or steps.infinite else steps.stage[first]
        cell = labels.cell(stage, steps.state[first], steps.action[first])
        raise ValueError(f"Row {steps.row[first]} has {cell}, which available does not offer.")
    return offered


def _dealt(data: Transitions, horizon: int) -> Transitions:
    """Stages for steps that have none, dealt in turn. Pooling them restores the totals, and none looks unvisited."""
    order = np.lexsort((data.reward, data.terminated, data.next_state, data.action, data.state))
    counts = data.count[order].astype(np.int64)
    if counts.max() == 1:
        stage = np.empty(len(order), int)
        stage[order] = np.arange(len(order)) % horizon
        return data._replace(stage=stage)
    # A row that stands for several is shared among the stages that they would be dealt to.
    reached = np.minimum(counts, horizon)
    require_memory(150.0 * reached.sum(), f"Dealing these counts over {horizon:,} stages", "Shorten the horizon.")
    row, turn = np.repeat(np.arange(len(order)), reached), counting_up(reached)
    stage, share = ((counts.cumsum() - counts)[row] + turn) % horizon, (counts[row] - turn - 1) // horizon + 1
    return data.select(order[row])._replace(stage=stage, count=share.astype(float))


def _without_time_limit(data: Transitions) -> Transitions:
    """A flag on every step of the last stage marks the time limit. Earlier stages say which of them really end."""
    last = data.stage == data.stage.max()
    if not data.terminated[last].all():
        return data
    table = pd.DataFrame({**data._asdict(), "lead": np.where(data.terminated, data.count, -data.count) * ~last})
    by_transition, by_state = (
        table.groupby(keys)["lead"].transform("sum").to_numpy() for keys in (list(data._fields[1:4]), "next_state")
    )
    lead = np.where(by_transition != 0, by_transition, by_state)
    ends = (data.next_state != UNKNOWN) & np.where(lead != 0, lead > 0, ~np.isin(data.next_state, data.state))
    return data._replace(terminated=np.where(last, ends, data.terminated)).merged()


def _ends_as_in(data: Transitions, steps: Steps) -> np.ndarray:
    """The steps' `terminated`, less the flags that `data` takes for the time limit."""
    last = np.flatnonzero(steps.stage == data.stage.max())
    if steps.stationary or not steps.terminated[last].all():
        return steps.terminated
    data = data.select(data.terminated & (data.stage == data.stage.max()))
    states, actions = map(len, vars(steps.labels).values())
    logged, ending = (
        np.ravel_multi_index((state, action, next_state + 1), (states, actions, states + 1))
        for state, action, next_state in ((steps.state[last], steps.action[last], steps.next_state[last]), data[1:4])
    )
    terminated = steps.terminated.copy()
    terminated[last] = np.isin(logged, ending)
    return terminated


def _starts(steps: Steps, states: int, notes: list[str]) -> np.ndarray:
    """How many episodes start in each state."""
    if not steps.stationary or (steps.horizon == 1 and not steps.infinite):
        return np.bincount(steps.state[steps.stage == 0], steps.weights[steps.stage == 0], states)
    # In whole episodes, a state is left as often as it is entered or started in, whatever the order of the rows.
    departures = np.bincount(steps.state, steps.weights, states)
    goes_on = ~steps.terminated & ~steps.truncated & (steps.next_state != UNKNOWN)
    surplus = departures - np.bincount(steps.next_state[goes_on], steps.weights[goes_on], states)
    starts = np.maximum(surplus, 0) if surplus.max() > 0 else departures
    if surplus.min() < 0 or surplus.max() <= 0:
        likeliest = [steps.labels.states[state] for state in np.argsort(-starts, kind="stable") if starts[state]]
        note = Guess(
            f"The table does not show where episodes start. They are taken to start in {listing(likeliest, 5)}, "
            "which the value depends on. If that is wrong, pass initial=."
        )
        notes.append(note)
    return starts


def _continuation(data: Transitions, states: int, actions: int) -> Table | None:
    """A transition goes on as often as it was seen to, or else as often as those into its next state."""
    if not data.terminated.any():
        return None
    data = data.select(data.next_state != UNKNOWN)

    def share(group: np.ndarray, groups: int) -> np.ndarray:
        total, ended = (np.bincount(group, weights, groups) for weights in (data.count, data.count * data.terminated))
        return 1 - ended / np.maximum(total, 1)

    by_state, shape = share(data.next_state, states), (1, states, actions, states)
    if np.isin(by_state, (0, 1)).all():
        return broadcast_table(by_state, shape)
    seen, group = np.unique(np.ravel_multi_index(data[1:4], shape[1:]), return_inverse=True)
    return dense_if_small(SparseTable(shape, seen, share(group, len(seen)), by_state))
