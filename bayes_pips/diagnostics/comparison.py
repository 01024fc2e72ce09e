"""One set of data under several priors: the evidence, the recommendation and its error probability."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_pips.alternative.probability import error_probability
from bayes_pips.checks import number, whole_number
from bayes_pips.diagnostics.draws import decisions_of, joined, verdict
from bayes_pips.inference.posterior import posterior
from bayes_pips.inference.priors import Prior
from bayes_pips.io.text import TextFrame
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics

_CHANGES_NAMED = 3


def compare_priors(
    statistics: Statistics,
    priors: Mapping[Any, Prior | None],
    *,
    epsilon: float = 0.0,
    policy: ArrayLike | None = None,
    target_stderr: float = 0.03,
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """A table with a row for each named prior, in the order given.

    `difference` is the log evidence less that of the best prior, and `changes` counts the visited decisions at
    which the recommendation differs from that prior's. `log_prob` is the log error probability of each prior's
    own recommendation, or of `policy` if one is given. `options` go to `posterior`.

    `log_evidence` comes with `evidence_stderr`, `evidence_exact` and `evidence_doubt`. The best prior, `attrs["best"]`,
    has the highest that is not in doubt. A prior that knows the rewards of transitions has evidence for the transitions
    alone, so its `difference` from others is NaN. Priors with the same `recommendation` agree at every visited
    decision. `changed` names the first three changes, and `unvisited_changes` counts those where the prior alone
    decides.
    """
    if not isinstance(statistics, Statistics):
        raise ValueError(f"compare_priors takes Statistics, not {type(statistics).__name__}.")
    if not isinstance(priors, Mapping) or not priors:
        raise ValueError("priors must map a name to each prior, such as {'paper': priors.paper()}.")
    epsilon, seed = number("epsilon", epsilon), whole_number("seed", seed, 0)
    number("target_stderr", target_stderr, positive=True)
    tested = None if policy is None else statistics.problem.policy(policy)

    rows, policies, decisions, covers_rewards = [], [], [], []
    for name, prior in priors.items():
        try:
            fitted = posterior(statistics, prior, seed=seed, **options)
            evidence, recommended = fitted.log_evidence(), statistics.problem.policy(fitted.recommend())
        except ValueError as fault:
            raise ValueError(f"With the prior {name!r}: {fault}") from fault
        error = error_probability(
            fitted, recommended if tested is None else tested, epsilon=epsilon, seed=seed, target_stderr=target_stderr
        )
        doubt = joined(error.doubt, "" if fitted.doubt in error.doubt else fitted.doubt)
        policies.append(recommended)
        decisions.append(decisions_of(fitted, recommended))
        covers_rewards.append(evidence.covers_rewards)
        rows.append(
            {
                "method": fitted.method,
                "log_evidence": float(evidence.value),
                "evidence_stderr": float(evidence.stderr),
                "evidence_exact": bool(evidence.exact),
                "evidence_doubt": evidence.doubt or fitted.doubt,
                "log_prob": error.log_prob,
                "stderr": error.stderr,
                "reliable": not doubt,
                "doubt": doubt,
                "left_out": error.left_out,
            }
        )
    table = TextFrame(rows, pd.Index(list(priors), name="prior", tupleize_cols=False))
    best = _add_differences(table, np.array(covers_rewards))
    visited = np.any([each.visited for each in decisions], 0)
    unvisited = np.any([each.possible for each in decisions], 0) & ~visited
    changed = [each != policies[best] for each in policies]
    groups: dict[bytes, int] = {}
    table = table.assign(
        recommendation=[groups.setdefault(each[visited].tobytes(), len(groups) + 1) for each in policies],
        changes=[int((mask & visited).sum()) for mask in changed],
        unvisited_changes=[int((mask & unvisited).sum()) for mask in changed],
        changed=[
            _describe_changes(each, policies[best], mask & visited, statistics.problem)
            for each, mask in zip(policies, changed, strict=True)
        ],
        policy=pd.Series(list(map(statistics.problem.objective.shown, policies)), table.index, object),
    )
    first = ["method", "log_evidence", "difference", "recommendation", "changes", "log_prob", "stderr", "reliable"]
    table = table[first + [column for column in table if column not in first]]
    table.attrs.update(epsilon=epsilon, best=table.index[best], own_policies=tested is None)
    verdict(joined(*(_named(name, row) for name, row in table.iterrows())))
    return table


def _named(name: Hashable, row: pd.Series) -> str:
    doubt = joined(row["doubt"], row["evidence_doubt"])
    return doubt and f"with the prior {name!r}, {doubt}"


def _add_differences(table: pd.DataFrame, covers_rewards: np.ndarray) -> int:
    """Add each evidence's difference from the best of those that can be trusted, and return the best's row."""
    # Evidence for the transitions alone is the probability of other data than evidence for both.
    comparable = covers_rewards == covers_rewards.any()
    table.loc[~comparable, "evidence_doubt"] = "its evidence leaves out the rewards, so it cannot be compared"
    values = np.where(comparable, table["log_evidence"], np.nan)
    trusted = (table["evidence_doubt"] == "").to_numpy()
    best = max(range(len(table)), key=lambda row: (np.isfinite(values[row]), trusted[row], values[row]))
    errors = table["evidence_stderr"].to_numpy()
    spread = np.where(np.arange(len(table)) == best, 0, np.hypot(errors, errors[best]))
    table["difference"] = values - values[best]
    table["difference_stderr"] = np.where(table["difference"].isna(), np.nan, spread)
    return best


def _describe_changes(policy: np.ndarray, reference: np.ndarray, changed: np.ndarray, problem: Problem) -> str:
    places, labels = np.argwhere(changed), problem.labels
    parts = [
        f"{problem.cell(stage, state, policy[stage, state])} instead of {labels.actions[reference[stage, state]]!r}"
        for stage, state in places[:_CHANGES_NAMED]
    ]
    return "; ".join(parts) + f"; and {len(places) - len(parts)} more" * (len(places) > len(parts))
