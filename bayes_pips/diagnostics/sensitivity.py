"""ArviZ's power-scaling sensitivity of the optimal value and of a policy's loss."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayes_pips.checks import number, whole_number
from bayes_pips.diagnostics.draws import doubt_about, joined, policy_or_recommended, require_posterior, verdict
from bayes_pips.diagnostics.values import values_of
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.draws import SAMPLE

_POWERS = (0.99, 1.01)
_QUANTITIES = ("optimal_value", "loss")
# How many times the draws are paired with the wrong weights, to see what noise alone gives.
_MISMATCHES = 16
# A quantity's tail is not resolved by fewer draws above its least value.
_LEAST_DISTINCT = 100


class _Scaling(NamedTuple):
    sensitivity: float
    noise: float
    pareto_k: float
    doubt: str


def power_sensitivity(
    posterior: Posterior, policy: ArrayLike | None = None, *, threshold: float = 0.05, draws: int = 4000, seed: int = 0
) -> pd.DataFrame:
    """How far V* and the loss of `policy` move when the prior, or the likelihood, is raised to a power near 1.

    `prior` and `likelihood` are ArviZ's `psense`, and `diagnosis` compares them with `threshold`. A flat prior
    is the same at every power, so its sensitivity is 0 however much it matters: use `compare_priors` as well.

    A row is not `reliable` if `pareto_k` is above 0.7, if a log density is not finite, if under 100 draws differ from
    the least, or if a sensitivity is within twice its noise of the threshold. `prior_noise` and `likelihood_noise` are
    what `psense` gives with the wrong weights. They fall with more `draws`.
    """
    require_posterior(posterior, "power_sensitivity")
    actions, threshold = policy_or_recommended(posterior, policy), number("threshold", threshold, positive=True)
    sampled, densities = posterior.sample_with_densities(whole_number("draws", draws, 2 * _LEAST_DISTINCT), seed)
    values = values_of(posterior, sampled, actions)
    rows = {}
    for name in _QUANTITIES:
        quantity = values[name].to_numpy()
        prior, likelihood = (_scale(quantity, density, part, threshold) for part, density in densities.items())
        doubt = joined(doubt_about(sampled), prior.doubt, likelihood.doubt)
        rows[name] = {
            "prior": prior.sensitivity,
            "likelihood": likelihood.sensitivity,
            "diagnosis": "" if doubt else _diagnosis(prior, likelihood, threshold, _is_flat(densities["prior"])),
            "reliable": not doubt,
            "prior_noise": prior.noise,
            "likelihood_noise": likelihood.noise,
            "pareto_k": np.fmax(prior.pareto_k, likelihood.pareto_k),
            "doubt": doubt,
        }
    verdict(joined(*(f"for {name}, {row['doubt']}" for name, row in rows.items() if row["doubt"])))
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("quantity")


def _is_flat(log_density: np.ndarray) -> bool:
    return bool(np.isfinite(log_density).all() and np.ptp(log_density) < 1e-7)


def _scale(quantity: np.ndarray, log_density: np.ndarray, part: str, threshold: float) -> _Scaling:
    from arviz_stats import psense
    from arviz_stats.base import array_stats

    if _is_flat(log_density):
        return _Scaling(0.0, 0.0, np.nan, "")
    if not np.isfinite(log_density).all():
        return _Scaling(np.nan, np.nan, np.nan, f"the log {part} is not finite in some draws")
    distinct = int((quantity > quantity.min() + 1e-12 * np.abs(quantity).max()).sum())
    if distinct < _LEAST_DISTINCT:
        return _Scaling(np.nan, np.nan, np.nan, f"it takes the same value in all but {distinct} draws")

    # ArviZ exponentiates these, and a large log likelihood would underflow.
    centred = log_density - np.median(log_density)
    # Rolling the draws keeps their autocorrelation, and unties them from the weights.
    shifts = np.arange(_MISMATCHES + 1) * (quantity.size // (_MISMATCHES + 1))
    rolled = np.stack([np.roll(quantity, shift) for shift in shifts], -1)
    tree = xr.DataTree.from_dict(
        {
            "posterior": xr.Dataset({"quantity": ((*SAMPLE, "shift"), rolled)}),
            f"log_{part}": xr.Dataset({"joint": (SAMPLE, centred)}),
        }
    )
    found = psense(tree, group=part, alphas=_POWERS, sample_dims=list(SAMPLE))["quantity"].to_numpy()
    sensitivity, noise = float(found[0]), float(np.sqrt(np.mean(found[1:] ** 2)))
    # psislw negates its input.
    pareto_k = max(float(array_stats.psislw((1 - power) * centred.ravel())[1]) for power in _POWERS)
    doubt = ""
    if not pareto_k <= min(1 - 1 / np.log10(quantity.size), 0.7):
        doubt = f"the weights that scale the {part} have a heavy tail (Pareto k = {pareto_k:.2f})"
    elif not abs(sensitivity - threshold) > 2 * noise:
        doubt = f"more draws are needed to tell on which side of {threshold:g} the sensitivity to the {part} lies"
    return _Scaling(sensitivity, noise, pareto_k, doubt)


def _diagnosis(prior: _Scaling, likelihood: _Scaling, threshold: float, flat: bool) -> str:
    if flat:
        return "flat prior, which no power changes"
    if prior.sensitivity < threshold:
        return "not sensitive to the prior"
    return "possible prior-data conflict" if likelihood.sensitivity >= threshold else "strong prior or weak likelihood"
