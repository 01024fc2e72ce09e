"""Contraction curves: how fast the posterior probability of an error falls along each run."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayes_pips.alternative.complement import complement
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.probability import estimate
from bayes_pips.alternative.ties import Truth, truth_of
from bayes_pips.alternative.weights import Estimate
from bayes_pips.checks import number, whole_number
from bayes_pips.diagnostics.scoring import agents_models, named_models, with_run_dims
from bayes_pips.experiments.records import mdp_of, mdp_variables, model_variables, recorded_statistics, stored
from bayes_pips.inference.model import Model, describe
from bayes_pips.inference.posterior import posterior_of
from bayes_pips.inference.priors import Prior
from bayes_pips.io.results import stamp
from bayes_pips.io.visited import DENSE_VARIABLES, RUN
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.solution import staged_solution
from bayes_pips.parallel import Advance, run_jobs
from bayes_pips.precision import in_float64

# What stands in for an estimate that was not asked for, or that Ctrl-C forestalled.
_UNASKED, _UNMADE = (Estimate(np.nan, np.nan, "", 0, np.nan, doubt=doubt) for doubt in ("", "interrupted"))
# One less the error probability stands for the probability of being right while its log has at most this error.
_RIGHT_STDERR = 0.25


def measured_epsilon(runs: xr.Dataset, epsilon: float | None) -> float:
    """By default `simulate`'s."""
    if epsilon is not None:
        return number("epsilon", epsilon)
    return float(stored(runs, "epsilon")) if "epsilon" in runs else 0.0


def records_of(runs: xr.Dataset, caller: str) -> xr.Dataset:
    """The statistics alone. Selecting from every variable would take a tenth of a small estimate's time."""
    if "transition_counts" not in runs:
        raise ValueError(f"{caller} takes the runs from simulate, with their transition_counts.")
    return runs[[name for name in map(str, runs) if name in DENSE_VARIABLES or name.startswith("visited_")]]


@in_float64
def contraction(
    runs: xr.Dataset,
    *,
    prior: Prior | Mapping[str, Prior] | None = None,
    priors: Mapping[str, Prior | None] | None = None,
    likelihood: str | None = None,
    epsilon: float | None = None,
    policy: ArrayLike | None = None,
    right: bool | None = None,
    target_stderr: float = 0.1,
    seed: int = 0,
    progress: bool = True,
    workers: int | None = None,
) -> xr.Dataset:
    """The posterior probability that `policy` is not ε-optimal, at each checkpoint of `simulate`'s runs.

    With ε = 0 the policy is tested wherever any policy can reach in the true MDP, visited or not. Where optimal actions
    tie, any of them counts as right, and it warns. After Ctrl-C it warns, and the estimates not yet made are NaN.

    Args:
        prior: By default each agent's own. It may be a dict by agent name.
        priors: A dict of named priors. The same runs are scored under each, along the dimension `prior`.
        likelihood: By default each agent's own.
        epsilon: By default `simulate`'s.
        policy: By default the true optimal one.
        right: Whether to estimate `log_prob_right` where the error probability is too near 1 to give it. That is
            slow, so by default it is left NaN under flat and hierarchical priors.
        target_stderr: The standard error to aim for in each log probability.
        workers: Threads. By default, one for each core.

    Returns:
        `log_prob`, its `stderr` and `rate` = −`log_prob` / t, over (agent, seed, episode). `doubt` says why an estimate
        is not `reliable`. `log_prob_right`, `stderr_right` and `doubt_right` are the same for the policy being right.
    """
    mdp, epsilon = mdp_of(runs), measured_epsilon(runs, epsilon)
    goal, seed = Goal(number("target_stderr", target_stderr, positive=True)), whole_number("seed", seed, 0)
    runs = with_run_dims(runs)
    records, coords = records_of(runs, "contraction"), {dim: runs[dim].to_numpy() for dim in RUN}
    if priors is None:
        models = agents_models(runs, mdp.problem, prior, likelihood)
    elif prior is None:
        named = named_models(runs, mdp.problem, priors, likelihood)
        models, coords = list(named.values()), {"prior": np.array(list(named))} | coords
    else:
        raise ValueError("Pass prior= or priors=, and not both.")
    for model in models:
        model.require_covering(mdp)
    truths = [truth_of(mdp, model, policy, epsilon) for model in models]
    if ties := max(truth.ties for truth in truths):
        warnings.warn(
            f"Optimal actions are tied at {ties:,} decisions, so any of them counts as right: this is the probability "
            "that the best action is, somewhere, none of the truly optimal ones.",
            stacklevel=3,
        )
    scores = _Scores(mdp, records, coords, models, truths, epsilon, goal, seed, right)
    interrupted = not scores.fill(progress, workers) or runs.attrs.get("interrupted")
    settings, dims = runs["agent_settings"], tuple(coords)
    described = (
        "several" if priors else "each agent's own" if prior is None or isinstance(prior, Mapping) else describe(prior)
    )
    return xr.Dataset(
        {name: (dims, column) for name, column in scores.columns().items()}
        | {
            "policy": mdp.problem.labelled_policy(truths[0].policy),
            "epsilon": epsilon,
            "ties": (dims[0], [truth.ties for truth in truths]),
            "agent_settings": settings.isel({dim: 0 for dim in RUN[1:] if dim in settings.dims}, drop=True),
        }
        | mdp_variables(mdp)
        | model_variables(models, dims[0]),
        coords | mdp.problem.coords,
        stamp("contraction")
        | ({"interrupted": 1} if interrupted else {})
        | {"prior": described, "seed": seed, "target_stderr": goal.stderr},
    )


class _Scores:
    """The estimates over `coords`. The `models` and their `truths` lie along the first of those."""

    def __init__(
        self,
        mdp: MDP,
        records: xr.Dataset,
        coords: dict[str, np.ndarray],
        models: list[Model],
        truths: list[Truth],
        epsilon: float,
        goal: Goal,
        seed: int,
        right: bool | None,
    ) -> None:
        self._mdp, self._records, self._coords, self._models, self._truths = mdp, records, coords, models, truths
        self._epsilon, self._goal, self._seed, self._estimates_right = epsilon, goal, seed, right
        self._reachable, shape = staged_solution(mdp).reachable, tuple(map(len, coords.values()))
        self._wrong, self._right = (np.full(shape, each, object) for each in (_UNMADE, _UNASKED))

    def _wants_right(self, model: Model) -> bool:
        informative = model.method == "nuts" or not model.cells.is_flat
        return informative if self._estimates_right is None else self._estimates_right

    def _work(self, indices: list[tuple[int, ...]], advance: Advance) -> None:
        previous, mdp = None, self._mdp
        for index in indices:
            generator = np.random.default_rng(
                [self._seed, self._coords["seed"][index[-2]], self._coords["episode"][index[-1]]]
            )
            statistics = recorded_statistics(self._records.isel(dict(zip(RUN, index[-3:], strict=True))), mdp.problem)
            posterior = posterior_of(statistics, self._models[index[0]], mdp.likelihood_std, seed=self._seed)
            truth = self._truths[index[0]]
            question = posterior, truth.policy, self._epsilon
            previous = estimate(
                *question, self._goal, generator, known=self._reachable, tied=truth.tied, previous=previous
            )[0]
            right = _by_subtraction(previous)
            if right is _UNASKED and self._wants_right(posterior.read) and not math.isnan(previous.log_prob):
                goal = Goal(max(self._goal.stderr, _RIGHT_STDERR))
                right = complement(*question, goal, generator, self._reachable, truth.tied)
                if not right.doubt and right.log_prob < -1:
                    # It says more exactly how far below 1 the error probability is.
                    log_prob = math.log1p(-math.exp(right.log_prob))
                    previous = replace(previous, log_prob=log_prob, stderr=right.stderr * math.expm1(-log_prob))
            self._wrong[index], self._right[index] = previous.without_draws(), right
            advance(1)

    def fill(self, progress: bool, workers: int | None) -> bool:
        """False if Ctrl-C cut it short."""
        *runs, checkpoints = self._wrong.shape
        jobs: list[list[tuple[int, ...]]] = []
        for run in reversed(list(np.ndindex(*runs))):
            indices = [(*run, checkpoint) for checkpoint in range(checkpoints)]
            # A sampled posterior starts from the one before. Otherwise the last checkpoints come first: they need the
            # slowest code, which then compiles beside the rest.
            jobs += [[index] for index in reversed(indices)] if self._models[run[0]].is_data else [indices]
        try:
            run_jobs(self._work, jobs, total=self._wrong.size, unit="estimates", progress=progress, workers=workers)
        except KeyboardInterrupt:
            if not (made := sum(each is not _UNMADE for each in self._wrong.flat)):
                raise
            warnings.warn(
                f"Interrupted after {made} of {self._wrong.size} estimates. The others are NaN.", stacklevel=4
            )
            return False
        return True

    def columns(self) -> dict[str, np.ndarray]:
        def column(estimates: np.ndarray, name: str) -> np.ndarray:
            return np.reshape([getattr(each, name) for each in estimates.flat], estimates.shape)

        columns = {
            name: column(self._wrong, name) for name in ("log_prob", "stderr", "ess", "pareto_k", "method", "doubt")
        }
        columns |= {"reliable": columns["doubt"] == "", "rate": (0 - columns["log_prob"]) / self._coords["episode"]}
        columns |= {f"{name}_right": column(self._right, name) for name in ("log_prob", "stderr", "doubt")}
        separate = column(self._right, "method") != "subtraction"
        for name, doubts in (("doubt", columns["doubt"]), ("doubt_right", columns["doubt_right"][separate])):
            if unreliable := int((~np.isin(doubts, ["", _UNMADE.doubt])).sum()):
                warnings.warn(
                    f"{unreliable} of {separate.size} estimates are not reliable. The variable '{name}' says why.",
                    stacklevel=4,
                )
        return columns


def _by_subtraction(wrong: Estimate) -> Estimate:
    rest = -math.expm1(wrong.log_prob)
    if not (rest > 0 and (stderr := wrong.stderr * (1 - rest) / rest) <= _RIGHT_STDERR):
        return _UNASKED
    return Estimate(math.log(rest), stderr, "subtraction", wrong.draws, wrong.ess, doubt=wrong.doubt)
