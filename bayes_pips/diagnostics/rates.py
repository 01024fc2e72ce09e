"""Why a rate is what it is: the optimal rate, the rate that an agent's own visits can reach, and a curve's slope."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from bayes_pips.alternative.adversaries import adversary_for
from bayes_pips.alternative.allocation import Care, even_visits
from bayes_pips.alternative.rate import LowerBound, optimal_rate, setting_of
from bayes_pips.alternative.ties import truth_of
from bayes_pips.checks import number
from bayes_pips.diagnostics.contraction import measured_epsilon, records_of
from bayes_pips.diagnostics.scoring import agents_models, scored_models, with_run_dims
from bayes_pips.experiments.records import mdp_of, recorded_statistics, stored
from bayes_pips.inference.priors import Prior
from bayes_pips.io.labels import listing
from bayes_pips.io.results import stamp
from bayes_pips.io.visited import CELL, RUN
from bayes_pips.mdp.planning import pool_stages
from bayes_pips.parallel import Advance, run_jobs
from bayes_pips.precision import in_float64
from bayes_pips.progress import counting_steps

# Two optimal rates count as one if their brackets come this close.
_SAME_RATE = 1.002
# This share of uniform play is added to an allocation, as the search needs some data in every cell.
_UNIFORM_SHARE, _ACCURACY = 1e-6, 1e-3


def optimal_rates(curve: xr.Dataset, given: Sequence[LowerBound] = ()) -> list[tuple[LowerBound, list[str]]]:
    """Each distinct Γ_M in a curve, with the priors or agents that it is for. Those `given` are not computed again."""
    mdp, epsilon, policy = mdp_of(curve), float(stored(curve, "epsilon")), stored(curve, "policy")
    groups: dict[str, tuple[Any, list[str]]] = {}
    for name, model in scored_models(curve, mdp.problem):
        groups.setdefault(setting_of(mdp, model, epsilon, policy), (model, []))[1].append(name)

    def is_for(bound: LowerBound, setting: str) -> bool:
        return setting in (bound.setting, bound.setting[: bound.setting.find(":") + 1])

    if not all(any(is_for(bound, setting) for setting in groups) for bound in given):
        raise ValueError(
            "This bound is for another MDP, epsilon, policy or prior than the curve, so it is not the curve's "
            "optimal rate. Give lower_bound the same ones, or leave bound out to have it computed."
        )
    rates: list[tuple[LowerBound, list[str]]] = []
    for setting, (model, names) in groups.items():
        rate = next((bound for bound in given if is_for(bound, setting)), None)
        if rate is None and (model.full_support or model.program is not None):
            with counting_steps("Bounding the rate"):
                rate = optimal_rate(mdp, model, epsilon, policy)
        if rate is None:
            warnings.warn(
                f"The optimal rate for {listing(names)} is left out, as a saved file could not hold that prior. "
                "Pass bound=lower_bound(mdp, prior=...).",
                stacklevel=3,
            )
        elif same := [shared for other, shared in rates if _overlap(rate, other)]:
            same[0] += names
        elif rate.closest is None:
            rates.append((rate, names))
    return rates


def _overlap(one: LowerBound, other: LowerBound) -> bool:
    return one.bracket[0] <= _SAME_RATE * other.bracket[1] and other.bracket[0] <= _SAME_RATE * one.bracket[1]


@in_float64
def allocation_rates(
    runs: xr.Dataset,
    *,
    prior: Prior | Mapping[str, Prior] | None = None,
    likelihood: str | None = None,
    epsilon: float | None = None,
    policy: ArrayLike | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """The rate that each run would settle at if it went on visiting the cells as it has, up to its last checkpoint.

    That is the least KL divergence per episode from the true MDP to an alternative, under the run's own visits. Γ_M is
    the same under the best visits. The arguments are `contraction`'s.

    Returns:
        `rate` over (agent, seed), and each agent's `gamma`. `allocation` and `optimal_allocation` are visits per
        episode to each cell. `gain` is what one more visit per episode to a cell would add to the rate, until another
        alternative became the hardest. Its largest entry is the bottleneck.
    """
    mdp, epsilon = mdp_of(runs), measured_epsilon(runs, epsilon)
    runs = with_run_dims(runs)
    last, even = records_of(runs, "allocation_rates").isel(episode=-1), even_visits(mdp)
    models, bounds, settings = agents_models(runs, mdp.problem, prior, likelihood), {}, []
    truths = [truth_of(mdp, model, policy, epsilon) for model in models]
    for model, truth in zip(models, truths, strict=True):
        settings.append(setting := setting_of(mdp, model, epsilon, truth.policy))
        if setting not in bounds:
            with counting_steps("Bounding the rate", progress):
                bounds[setting] = optimal_rate(mdp, model, epsilon, policy)
        if bounds[setting].closest is not None:
            raise ValueError("This MDP is outside the prior's class, so no allocation has a rate under that prior.")
    shape = (runs.sizes["agent"], runs.sizes["seed"])
    rates, (allocations, gains) = np.zeros(shape), np.zeros((2, *shape, *even.shape))

    def work(run: tuple[int, ...], advance: Advance) -> None:
        statistics = recorded_statistics(last.isel(agent=run[0], seed=run[1]), mdp.problem)
        allocations[run] = statistics.visits / last["episode"].item()
        adversary, visits = (
            adversary_for(mdp, models[run[0]], truths[run[0]], epsilon),
            allocations[run] + _UNIFORM_SHARE * even,
        )
        adversary.respond(visits, _ACCURACY, Care.THOROUGH)
        cuts, rates[run] = adversary.respond(visits, _ACCURACY, Care.EXHAUSTIVE)
        if len(cuts):
            pooled = pool_stages(visits, cuts.shape[1])
            gains[run] = cuts[np.tensordot(cuts, pooled, 3).argmin()] * (pooled > 0)
        advance(1)

    run_jobs(work, list(np.ndindex(shape)), total=rates.size, unit="runs", progress=progress, workers=None)
    best, shared = [bounds[setting] for setting in settings], [len(model.cells.concentration) == 1 for model in models]
    return xr.Dataset(
        {
            "rate": (RUN[:2], rates),
            "gamma": ("agent", [bound.gamma for bound in best]),
            "allocation": ((*RUN[:2], *CELL), allocations),
            "optimal_allocation": (("agent", *CELL), [bound.allocation.reshape(even.shape) for bound in best]),
            "gain": ((*RUN[:2], *CELL), gains),
            "shared_stages": ("agent", np.array(shared) & (gains == gains[:, :, :1]).all((1, 2, 3, 4))),
            "epsilon": epsilon,
        },
        {dim: runs[dim].to_numpy() for dim in RUN[:2]}
        | {dim: mdp.problem.coords[dim] for dim in CELL}
        | {"episode": last["episode"].item()},
        stamp("allocation_rates"),
    )


def contraction_slope(curve: xr.Dataset, *, start: float | None = None, level: float = 0.9) -> xr.Dataset:
    """How fast −log Pr grows per episode late in a curve. Unlike `rate`, it forgets the head start or lag of a prior.

    Args:
        start: The first episode to use. By default a quarter of the last, or else the last but one.
        level: The coverage of the interval.

    Returns:
        Each seed's least-squares slope as `by_seed`, their mean as `slope`, and Student's interval for that mean from
        `low` to `high`. `reliable` says that every estimate used was.
    """
    if not isinstance(curve, xr.Dataset) or "log_prob" not in curve:
        raise ValueError("contraction_slope takes the result of contraction(runs).")
    curve, level = with_run_dims(curve).sortby("episode"), number("level", level, positive=True, maximum=1)
    episodes = curve["episode"].to_numpy()
    first = min(episodes[-1] / 4, episodes[-2:][0]) if start is None else number("start", start)
    if (late := curve[["log_prob", "reliable"]].sel(episode=episodes >= first)).sizes["episode"] < 2:
        raise ValueError(f"A slope needs two checkpoints from episode {first:g} on, and the last is {episodes[-1]}.")
    centred, seeds = late["episode"] - late["episode"].mean(), curve.sizes["seed"]
    slopes = -(late["log_prob"] * centred).sum("episode", skipna=False) / (centred**2).sum()
    mean = slopes.mean("seed", skipna=False)
    half = (
        stdtrit(seeds - 1, (1 + level) / 2) * slopes.std("seed", ddof=1, skipna=False) / seeds**0.5
        if seeds > 1
        else np.nan
    )
    columns = {
        "slope": mean,
        "low": mean - half,
        "high": mean + half,
        "reliable": late["reliable"].all(["seed", "episode"]),
        "by_seed": slopes,
    }
    return xr.Dataset(columns, attrs=stamp("contraction_slope") | {"start": int(late["episode"][0]), "level": level})
