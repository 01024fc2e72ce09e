"""Checks of the model against the log, and cautions about it."""

from typing import NamedTuple

import numpy as np

from bayes_pips.inference.pooled.dependence import dependence, groups
from bayes_pips.inference.pooled.steps import select
from bayes_pips.logs.fitted import FittedLog
from bayes_pips.logs.one_step import Mean, total
from bayes_pips.mdp.logged import LoggedSteps
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.problem import Problem

# The scores at which the checks fail. The Markov check takes the largest of six, each skewed like a χ².
_RETURN_SCORE, _MARKOV_SCORE = 3.0, 4.5


class Check(NamedTuple):
    """`passed` is None if the log does not allow the check. `score` is the discrepancy in standard errors."""

    name: str
    passed: bool | None
    score: float | None
    statement: str


def observed_return(steps: LoggedSteps, problem: Problem) -> Mean | None:
    """The mean return over the logged stages. An episode that was cut short is taken to go on as the others did."""
    objective, rewards = problem.objective, steps.reward
    if objective.terminal_values is not None:
        paid = (steps.stage == problem.horizon - 1) & ~steps.terminated
        if (steps.next_state[paid] < 0).any():
            return None
        rewards = rewards + paid * objective.discount * objective.terminal_values[steps.next_state]
    steps = steps._replace(reward=rewards * objective.discount**steps.stage)
    visits = np.bincount(steps.stage, steps.count)
    paid, going = (np.bincount(steps.stage, steps.count * part) / visits for part in (steps.reward, ~steps.terminated))
    ahead, alive = np.zeros(len(visits) + 1), np.append(1, going[:-1].cumprod())
    for stage in reversed(range(len(visits))):
        ahead[stage] = paid[stage] + going[stage] * ahead[stage + 1]
    errors = steps.reward + ahead[steps.stage + 1] * ~steps.terminated - ahead[steps.stage]
    counts = np.bincount(steps.episode, steps.count) / np.bincount(steps.episode)
    return total(np.bincount(steps.episode, errors * (alive / visits)[steps.stage]), counts)._replace(
        value=float(ahead[0])
    )


def return_check(observed: Mean | None, modelled: float, spread: float, objective: Objective) -> Check:
    """`modelled` is the model's mean return for the logged starts and actions, and `spread` its uncertainty."""
    if observed is None:
        reason = "episodes may be cut anywhere" if objective.infinite else "the log does not show its episodes"
        return Check("return", None, None, f"The mean {objective.total} cannot be checked, as {reason}.")
    score = float(abs(modelled - observed.value) / max(observed.stderr, spread))
    error = f" ± {observed.stderr:.2g}" * bool(np.isfinite(observed.stderr))
    logged, modelled = map(objective.signed, (observed.value, modelled))
    found = f"The log's mean {objective.total} is {logged:.4g}{error}, and the model's is {modelled:.4g}."
    passed = score < _RETURN_SCORE
    return Check("return", passed, score, found + " The model does not describe this log." * (not passed))


def markov_check(steps: LoggedSteps, problem: Problem, shared_stages: bool) -> Check:
    """Among steps in the same cell, does the previous step's state, action or reward predict what follows?"""
    infinite, noun = problem.objective.infinite, problem.objective.noun
    horizon = np.inf if infinite else problem.horizon
    later = np.flatnonzero((np.diff(steps.episode) == 0) & (infinite | (np.diff(steps.stage) == 1))) + 1
    if not len(later):
        reason = "episodes have one step" if horizon == 1 else "the log does not tie its steps to each other"
        return Check("markov", None, None, f"The previous step cannot be checked for information, as {reason}.")
    cell = groups(*steps[1 + shared_stages : 4])
    # Only whether a reward is above its cell's mean counts, so that a few huge ones cannot raise an alarm.
    means = (np.bincount(cell, steps.count * steps.reward) / np.bincount(cell, steps.count))[cell]
    high = (steps.reward - means > 1e-9 * np.abs(means)).astype(int)
    now, before = select(steps, later), select(steps, later - 1)
    # At the last stage, an end may be the time limit.
    moved = (now.stage < horizon - 1) & (now.terminated | (now.next_state >= 0))
    responses = {
        "next state": (np.where(now.terminated, 0, now.next_state + 1), moved),
        noun: (high[later], np.ones(len(later), bool)),
    }
    scores = {
        (cause, effect): dependence(cell[later][rows], predictor[rows], response[rows], now.count[rows]).score
        for cause, predictor in (("state", before.state), ("action", before.action), (noun, high[later - 1]))
        for effect, (response, rows) in responses.items()
    }
    (cause, effect), score = max(scores.items(), key=lambda item: item[1])
    if score < _MARKOV_SCORE:
        return Check("markov", True, score, "The previous step is not seen to predict what the state does not.")
    statement = (
        f"The previous step's {cause} predicts the {effect}, beyond the state and action ({score:,.1f} standard "
        "errors). So the state leaves out something that matters. Add that to it, or the previous step itself."
    )
    return Check("markov", False, score, statement)


def notes(log: FittedLog) -> list[str]:
    """What a reader must know about this log in particular."""
    found, problem, steps = list(getattr(log.statistics, "notes", ())), log.statistics.problem, log.episodes
    tried, noun = log.experience.steps.any(0), log.objective.noun
    cells = (problem.available & log.experience.steps.any(-1, keepdims=True)).any(0)
    if untried := np.count_nonzero(cells & ~tried):
        counted = (log.allowed & cells & ~tried).any()
        role = "counted as possibly better, unless only_tried is set" if counted else "taken as unavailable"
        found.append(
            f"Of the {cells.sum():,} actions in the states that the log acts in, {untried:,} were never tried there. "
            f"They are never recommended, and are {role}."
        )
    if not np.ptp(steps.reward):
        found.append(f"Every logged {noun} is the same, so {noun}s do not rank the actions. Any other has gone unseen.")
    elif np.ptp(steps.reward) < 0.1 * np.ptp(log.bounds.single) and not getattr(log.statistics, "reward_bounds", None):
        found.append(
            "The intervals allow for unseen {}s from {:.4g} to {:.4g}, far beyond those logged. ".format(
                noun, *log.objective.signed_range(log.bounds.single)
            )
            + "If there can be none, declare reward_bounds."
        )
    if log.statistics.stationary and problem.horizon > 1:
        found.append("The log has no stages, so the logged behaviour is taken to be the same at every stage.")
    elif (logged := steps.stage.max() + 1) < problem.horizon:
        source = "are taken to be like the earlier ones" if log.posterior.shared_stages else "have no data of their own"
        found.append(f"The log reaches {logged} of the {problem.horizon} stages. The later ones {source}.")
    return found
