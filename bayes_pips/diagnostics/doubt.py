"""Which decisions carry a policy's error probability."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayes_pips.alternative.conditional import sample_alternatives
from bayes_pips.checks import number
from bayes_pips.diagnostics.draws import (
    CELL,
    cell_coords,
    decisions_of,
    doubt_about,
    joined,
    plan_draws,
    policy_or_recommended,
    require_posterior,
    share_stderr,
    verdict,
)
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.io.results import stamp


def doubt_map(
    posterior: Posterior, policy: ArrayLike | None = None, *, epsilon: float = 0.0, draws: int = 2000, seed: int = 0
) -> xr.Dataset:
    """Where `policy`, by default the recommended one, goes wrong, given that it is not ε-optimal.

    Over (stage, state), and NaN where the error event does not test the decision:

    - `share` adds up to 1. With ε = 0, each draw given Alt is divided equally among its wrong decisions. With
      ε > 0, it is divided in proportion to what each decision loses: its visits under π times its gap V* − Q*.
    - `wrong` is the probability, given Alt, that the policy's action is not optimal there.
    - `rival_share` divides `share` among the actions that are optimal instead.

    The attributes give `log_prob` and `stderr` of the whole error probability.

    The standard errors are conservative. A decision can be in doubt because of a poorly known cell at a later stage.
    """
    require_posterior(posterior, "doubt_map")
    actions, epsilon = policy_or_recommended(posterior, policy), number("epsilon", epsilon)
    decisions = decisions_of(posterior, actions, exact=epsilon == 0)
    alternatives = sample_alternatives(posterior, actions, draws, epsilon=epsilon, seed=seed)
    found = alternatives["posterior"].attrs
    plans = plan_draws(posterior, alternatives, actions, decisions.rounding)
    optimal = plans.gaps.reshape(-1, *plans.gaps.shape[2:]) == 0
    wrong = decisions.scope & ~np.take_along_axis(optimal, actions[None, ..., None], -1)[..., 0]
    blame = wrong if epsilon == 0 else plans.losses.reshape(wrong.shape)
    totals = blame.sum((1, 2), keepdims=True)
    shares = blame / np.where(totals > 0, totals, 1)
    rivals = (shares[..., None] * optimal / np.maximum(optimal.sum(-1, keepdims=True), 1)).mean(0)

    doubt = joined(
        posterior.doubt,
        "" if found["reliable"] else doubt_about(alternatives) or "the draws may not represent the alternative set",
        "" if totals.all() else "in some draws the policy's error is too near rounding to be located",
    )
    # The noise of the weighted draws, and that of thinning them.
    size = 1 / (1 / found["ess"] + 1 / len(shares))
    by_decision = {
        "share": shares.mean(0),
        "share_stderr": np.sqrt(shares.var(0) / size + 2 / (size + 4) ** 2),
        "wrong": wrong.mean(0),
        "wrong_stderr": share_stderr(wrong.mean(0), size),
    }
    return xr.Dataset(
        {name: (CELL[:2], np.where(decisions.scope, column, np.nan)) for name, column in by_decision.items()}
        | {
            "rival_share": (CELL, np.where(decisions.scope[..., None], rivals, np.nan)),
            "policy": posterior.problem.labelled_policy(actions),
            "visits": (CELL, posterior.statistics.visits),
        },
        cell_coords(posterior),
        stamp("doubt_map")
        | {"epsilon": epsilon}
        | {name: float(found[name]) for name in ("log_prob", "stderr", "ess")}
        | verdict(doubt),
    )
