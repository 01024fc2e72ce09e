"""What a log and its posterior say of each decision, as tables in the user's labels."""

import numpy as np
import pandas as pd

from bayes_pips.io.text import TextFrame
from bayes_pips.logs.experience import Experience, shares
from bayes_pips.logs.forecast import Plan
from bayes_pips.logs.value_draws import Contest

PRIOR_ALONE = "prior alone"
# Rarer decisions, and smaller shares, are left out of the short lists.
_NEGLIGIBLE = 1e-4


def policy_table(
    experience: Experience, policy: np.ndarray, reach: np.ndarray, contest: Contest, withheld: bool
) -> pd.DataFrame:
    """A decision `departs` from the logged behaviour if the log took another action there more often."""
    stage, state = where = np.nonzero(experience.decisions)
    cells, habits = (stage, state, policy[where]), experience.habits
    tried = [experience.visits[cells] > 0, experience.steps.sum(0)[cells[1:]] > 0]
    departs = habits[cells] < habits[where].max(-1)
    return experience.frame(
        cells,
        basis=np.select(tried, ["data", "other stages"], PRIOR_ALONE),
        reach=reach[where],
        chance_best=np.nan if withheld else 1 - contest.beaten[where],
        departs=departs,
        usual_action=experience.named("actions", np.where(departs, habits[where].argmax(-1), policy[where])),
        logged_share=shares(experience.behaviour)[cells],
    )


def doubt_table(
    experience: Experience, policy: np.ndarray, reach: np.ndarray, contest: Contest, tolerance: float
) -> pd.DataFrame:
    """The decisions by their part of the expected loss, which is the discounted sum of reach × regret."""
    loss = reach * experience.problem.objective.weights(len(reach))[..., 0] * contest.regret * experience.decisions
    stage, state = where = _largest_first(loss, loss > max(_NEGLIGIBLE * loss.sum(), tolerance))
    rival = contest.excess[where].argmax(-1)
    return experience.frame(
        (stage, state, policy[where]),
        rival=experience.named("actions", rival),
        rival_visits=np.round(experience.visits[stage, state, rival]).astype(int),
        chance_better=contest.beats[stage, state, rival],
        expected_loss=loss[where],
    )


def prior_alone_table(table: pd.DataFrame) -> pd.DataFrame:
    rows = table[(table["basis"] == PRIOR_ALONE) & (table["reach"] > 0)].filter(
        ["stage", "state", "action", "reach", "chance_best"]
    )
    return rows.sort_values("reach", ascending=False, kind="stable", ignore_index=True)


def exploration_table(experience: Experience, plan: Plan) -> pd.DataFrame:
    cells = _largest_first(plan.shares, plan.shares > _NEGLIGIBLE)
    table = experience.frame(cells, share_of_doubt=plan.shares[cells], visits_per_episode=plan.visits[cells])
    return table if len(plan.shares) == experience.problem.horizon else table.drop(columns="stage")


def rule_table(experience: Experience, rule: np.ndarray, visits: np.ndarray) -> pd.DataFrame:
    (state,) = np.nonzero(experience.decisions.any(0))
    counts = experience.steps[0] if experience.stationary else experience.steps.sum(0)
    own = counts[state, rule[state]]
    return TextFrame(
        {
            "state": experience.named("states", state),
            "action": experience.named("actions", rule[state]),
            "visits": own.round().astype(int),
            "visits_per_episode": visits.sum((0, 2))[state],
            "departs": own < counts[state].max(-1),
        }
    )


def probability_table(experience: Experience, weights: np.ndarray, visits: np.ndarray) -> pd.DataFrame:
    cells = np.nonzero(weights * experience.decisions[..., None])
    return experience.frame(cells, probability=weights[cells], reach=visits.sum(-1)[cells[:2]]).drop(columns="visits")


def _largest_first(values: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, ...]:
    order = np.argsort(-values[kept], kind="stable")
    return tuple(index[order] for index in np.nonzero(kept))
