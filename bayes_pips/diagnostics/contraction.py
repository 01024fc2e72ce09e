"""Contraction curves: how fast the posterior probability of an error falls along each run."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.probability import estimate
from bayes_pips.alternative.rate import LowerBound, optimal_rate, setting_of
from bayes_pips.alternative.ties import target_policy
from bayes_pips.checks import number, whole_number
from bayes_pips.experiments.records import mdp_of, mdp_variables, model_of, model_variables, recorded_statistics, stored
from bayes_pips.inference.model import Model, describe, read_model
from bayes_pips.inference.posterior import posterior_of
from bayes_pips.inference.priors import Prior
from bayes_pips.io.labels import listing
from bayes_pips.io.results import stamp
from bayes_pips.io.visited import DENSE_VARIABLES, RUN
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.solution import staged_solution
from bayes_pips.parallel import Advance, run_jobs
from bayes_pips.precision import in_float64
from bayes_pips.progress import counting_steps

# What stands in for an estimate that Ctrl-C forestalled.
_UNMADE = dict.fromkeys(["log_prob", "stderr", "ess", "pareto_k"], np.nan) | {"method": "", "doubt": "interrupted"}


def with_run_dims(results: xr.Dataset) -> xr.Dataset:
    """Restore the agent, seed or episode dimension that a selection has dropped."""
    return results.expand_dims([dim for dim in RUN if dim not in results.dims])


@in_float64
def contraction(
    runs: xr.Dataset,
    *,
    prior: Prior | Mapping[str, Prior] | None = None,
    likelihood: str | None = None,
    epsilon: float | None = None,
    policy: ArrayLike | None = None,
    target_stderr: float = 0.1,
    seed: int = 0,
    progress: bool = True,
    workers: int | None = None,
) -> xr.Dataset:
    """log Pr(`policy` is not ε-optimal) at each checkpoint of `simulate`'s runs, and `rate` = −log Pr / t.

    `policy` defaults to the true optimal one, `epsilon` to `simulate`'s, and `prior` and `likelihood` to each agent's
    own. `prior` may be a dict by agent name. With ε = 0 the policy is tested wherever any policy can reach in the true
    MDP, visited or not. After Ctrl-C it warns, and the estimates not yet made are NaN.
    """
    mdp, simulated = mdp_of(runs), float(stored(runs, "epsilon")) if epsilon is None and "epsilon" in runs else 0.0
    epsilon = simulated if epsilon is None else number("epsilon", epsilon)
    if "transition_counts" not in runs:
        raise ValueError("contraction takes the runs from simulate, with their transition_counts.")
    goal, seed = Goal(number("target_stderr", target_stderr, positive=True)), whole_number("seed", seed, 0)
    runs, problem = with_run_dims(runs), mdp.problem
    if isinstance(prior, Mapping):
        prior, names = {str(name): each for name, each in prior.items()}, list(map(str, runs["agent"].to_numpy()))
        # A selection of the runs may be given all the priors, as long as each of its agents finds its own.
        if (unknown := [name for name in prior if name not in names]) and not set(names) <= set(prior):
            raise ValueError(f"prior names {listing(unknown)}, but the agents in these runs are {listing(names)}.")
    models = [_model_for(runs.isel(agent=index), problem, prior, likelihood) for index in range(runs.sizes["agent"])]
    for model in models:
        model.require_covering(mdp)
        actions = target_policy(mdp, model, policy, epsilon)

    seeds, episodes, reachable = runs["seed"].to_numpy(), runs["episode"].to_numpy(), staged_solution(mdp).reachable
    # Selecting from every variable would take a tenth of a small estimate's time.
    records = runs[[name for name in map(str, runs) if name in DENSE_VARIABLES or name.startswith("visited_")]]
    reward_std = mdp.likelihood_std
    found: Any = np.empty([runs.sizes[dim] for dim in RUN], object)

    def work(indices: list[tuple[int, ...]], advance: Advance) -> None:
        previous = None
        for index in indices:
            generator = np.random.default_rng([seed, seeds[index[1]], episodes[index[2]]])
            statistics = recorded_statistics(records.isel(dict(zip(RUN, index, strict=True))), problem)
            posterior = posterior_of(statistics, models[index[0]], reward_std, seed=seed)
            previous = estimate(posterior, actions, epsilon, goal, generator, known=reachable, previous=previous)[0]
            found[index] = previous.without_draws()
            advance(1)

    jobs: list[list[tuple[int, ...]]] = []
    for run in reversed(list(np.ndindex(found.shape[:2]))):
        indices = [(*run, checkpoint) for checkpoint in range(len(episodes))]
        # A sampled posterior starts from the one before. Otherwise the last checkpoints come first: they need the
        # slowest code, which then compiles beside the rest.
        jobs += [[index] for index in reversed(indices)] if models[run[0]].is_data else [indices]
    interrupted = bool(runs.attrs.get("interrupted"))
    try:
        run_jobs(work, jobs, total=found.size, unit="estimates", progress=progress, workers=workers)
    except KeyboardInterrupt:
        if not (made := sum(each is not None for each in found.flat)):
            raise
        warnings.warn(f"Interrupted after {made} of {found.size} estimates. The others are NaN.", stacklevel=3)
        interrupted = True
    columns = {
        name: np.reshape([getattr(each, name, unmade) for each in found.flat], found.shape)
        for name, unmade in _UNMADE.items()
    }
    columns |= {"reliable": columns["doubt"] == "", "rate": (0 - columns["log_prob"]) / episodes}
    if unreliable := int((~np.isin(columns["doubt"], ["", _UNMADE["doubt"]])).sum()):
        warnings.warn(
            f"{unreliable} of {found.size} estimates are not reliable. The variable 'doubt' says why.", stacklevel=3
        )
    settings = runs["agent_settings"]
    return xr.Dataset(
        {name: (RUN, column) for name, column in columns.items()}
        | {
            "policy": problem.labelled_policy(actions),
            "epsilon": epsilon,
            "agent_settings": settings.isel({dim: 0 for dim in RUN[1:] if dim in settings.dims}, drop=True),
        }
        | mdp_variables(mdp)
        | model_variables(models),
        {**{dim: runs[dim].to_numpy() for dim in RUN}, **problem.coords},
        stamp("contraction")
        | ({"interrupted": 1} if interrupted else {})
        | {
            "prior": "each agent's own" if prior is None or isinstance(prior, Mapping) else describe(prior),
            "seed": seed,
            "target_stderr": goal.stderr,
        },
    )


def _model_for(
    one_agent: xr.Dataset, problem: Problem, prior: Prior | Mapping[str, Prior] | None, likelihood: str | None
) -> Model:
    name, own = str(one_agent["agent"].item()), model_of(one_agent, problem)
    given = prior.get(name) if isinstance(prior, Mapping) else prior
    if given is not None:
        return read_model(given, problem, likelihood or own.problem.likelihood)
    if likelihood not in (None, own.problem.likelihood):
        raise ValueError("To change the likelihood, pass prior= as well.")
    if not own.is_data and own.prior is None:
        raise ValueError(
            f"The prior of {name!r} is not conjugate, so a saved file could not hold it. "
            f"Pass it again, as prior={{{name!r}: ...}}."
        )
    return own


def optimal_rates(curve: xr.Dataset, given: LowerBound | None = None) -> list[tuple[LowerBound, list[str]]]:
    """Γ_M for each class of model in a curve, with the agents measured under it. `given` must be one of them."""
    curve, mdp = with_run_dims(curve), mdp_of(curve)
    epsilon, policy = float(stored(curve, "epsilon")), stored(curve, "policy")
    groups: dict[str, tuple[Any, list[str]]] = {}
    for index, name in enumerate(curve["agent"].to_numpy()):
        model = model_of(curve.isel(agent=index), mdp.problem)
        groups.setdefault(setting_of(mdp, model, epsilon, policy), (model, []))[1].append(str(name))

    def is_given(setting: str) -> bool:
        return given is not None and setting in (given.setting, given.setting[: given.setting.find(":") + 1])

    if given is not None and not any(map(is_given, groups)):
        raise ValueError(
            "This bound is for another MDP, epsilon, policy or prior than the curve, so it is not the curve's "
            "optimal rate. Give lower_bound the same ones, or leave bound out to have it computed."
        )
    rates = []
    for setting, (model, names) in groups.items():
        if given is not None and is_given(setting):
            rates.append((given, names))
        elif model.full_support or model.program is not None:
            with counting_steps("Bounding the rate"):
                rates.append((optimal_rate(mdp, model, epsilon, policy), names))
        else:
            warnings.warn(
                f"The optimal rate for {listing(names)} is left out, as a saved file could not hold that prior. "
                "Pass bound=lower_bound(mdp, prior=...).",
                stacklevel=3,
            )
    return [(rate, names) for rate, names in rates if rate.closest is None]
