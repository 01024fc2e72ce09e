"""The posterior probability that a policy is not good enough."""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from numpy.typing import ArrayLike

from bayes_pips.alternative.collapsed import by_conditioning
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.importance import Goal, by_counting, by_tilting, plain_points
from bayes_pips.alternative.splitting import by_splitting
from bayes_pips.alternative.tempering import by_tempering
from bayes_pips.alternative.weights import Estimate
from bayes_pips.checks import number
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.posterior import on_every_site
from bayes_pips.inference.sampled import CollapsedPosterior, SampledPosterior
from bayes_pips.inference.samplers import seeded
from bayes_pips.mdp.planning import choices, reachable
from bayes_pips.precision import compiled, in_float64
from bayes_pips.progress import counting_steps

Method = Literal["auto", "counting", "tilting", "splitting", "tempering"]

# Splitting is tried down to this log probability and up to this many parameters. Beyond, it takes minutes.
_SPLITTING_DEPTH, _SPLITTING_SIZE = -60, 20_000
# Likewise tempering, as a second attempt for a hierarchical prior.
_TEMPERING_SIZE = 400


@dataclass(frozen=True)
class ErrorProbability:
    """The natural log of Pr(the policy is not ε-optimal), with the standard error of that log.

    `doubt` says why an estimate is not `reliable`. `ess` and `pareto_k` describe the weights of its `draws`.
    With ε = 0, `left_out` counts the unvisited (stage, state) that the policy might reach, about which the
    probability says nothing.
    """

    log_prob: float
    stderr: float
    reliable: bool
    doubt: str
    method: str
    draws: int
    ess: float
    pareto_k: float
    left_out: int

    @property
    def probability(self) -> float:
        """This underflows to 0 below log_prob = −745."""
        return float(np.exp(self.log_prob))


@compiled(static_argnums=4)
def prepare(
    knowledge: Knowledge, eta: Any, policy: Any, epsilon: Any, exact: bool, known: Any
) -> tuple[Belief, Event, Any, Any]:
    """The belief, the event, whether it is provably empty, and how many (stage, state) it leaves out."""
    structure = knowledge.structure
    event = Event.of(knowledge, policy, epsilon, exact, knowledge.visited if known is None else known)
    reached = reachable(structure, knowledge.concentration > 0, choices(structure, policy))
    left_out = reached & ~event.scope & (structure.available.sum(-1) > 1)
    return knowledge.belief(eta), event, event.is_empty(knowledge), left_out.sum()


def estimate(
    posterior: Posterior,
    policy: np.ndarray,
    epsilon: float,
    goal: Goal,
    generator: np.random.Generator,
    *,
    known: np.ndarray | None = None,
    method: Method = "auto",
    previous: Estimate | None = None,
) -> tuple[Estimate, int]:
    """Pr(Alt), and the number of (stage, state) left out. `known` replaces the visited ones as the scope's limit.

    A search may start where that of the `previous` estimate, under the same model, ended.
    """
    posterior = on_every_site(posterior) if method == "tempering" else posterior
    belief, event, empty, left_out = prepare(
        posterior.knowledge, float(posterior.eta), policy, epsilon, epsilon == 0, known
    )
    if empty and (posterior.read.full_support or not jax.device_get(event).deviations.any()):
        result = Estimate(-np.inf, 0.0, "bounds", 0, np.nan)
    else:
        result = _estimate(posterior, _Task(belief, event, goal, generator, method, previous))
    return result, int(left_out)


class _Task(NamedTuple):
    belief: Belief
    event: Event
    goal: Goal
    generator: np.random.Generator
    method: Method
    previous: Estimate | None


@singledispatch
def _estimate(posterior: Posterior, task: _Task) -> Estimate:
    """Each kind of posterior has its estimators."""
    if task.method == "splitting":
        return _split(*task[:4])
    if task.method == "tilting":
        return by_tilting(*task[:4])
    return by_counting(*task[:4], insist=task.method == "counting") or _tilt_or_split(*task[:4])


@_estimate.register
def _sampled(posterior: SampledPosterior, task: _Task) -> Estimate:
    if task.method not in ("auto", "tempering", "counting"):
        raise ValueError(f"method={task.method!r} needs a conjugate posterior. Use 'auto', 'tempering' or 'counting'.")
    return by_tempering(on_every_site(posterior), *task[1:4], task.previous, only_counting=task.method == "counting")


@_estimate.register
def _collapsed(posterior: CollapsedPosterior, task: _Task) -> Estimate:
    if task.method != "auto":
        return _sampled(posterior, task)
    conditioned = by_conditioning(posterior, *task[1:4], task.previous)
    if not conditioned.doubt or posterior.read.program.size > _TEMPERING_SIZE:
        return conditioned
    tempered = _sampled(posterior, task)
    return conditioned if tempered.doubt else tempered


def _split(belief: Belief, event: Event, goal: Goal, generator: np.random.Generator) -> Estimate:
    particles = 1024 * int(max(min(0.1 / goal.stderr, 4), goal.keep / 512, 1))
    return by_splitting(belief, event, plain_points(belief, event, particles, generator), goal.keep > 0, generator)


def _tilt_or_split(belief: Belief, event: Event, goal: Goal, generator: np.random.Generator) -> Estimate:
    tilted = by_tilting(belief, event, goal, generator)
    if not tilted.doubt or tilted.log_prob < _SPLITTING_DEPTH or belief.size > _SPLITTING_SIZE:
        return tilted
    split = _split(belief, event, goal, generator)
    # Both methods fail by missing part of Alt, so an estimate that is clearly the lower one is wrong.
    if split.doubt or split.log_prob < tilted.log_prob - 3 * np.hypot(split.stderr, tilted.stderr):
        return tilted
    return split


@in_float64
def error_probability(
    posterior: Posterior,
    policy: ArrayLike,
    *,
    epsilon: float = 0.0,
    seed: int = 0,
    target_stderr: float = 0.03,
    method: Method = "auto",
    progress: bool = True,
) -> ErrorProbability:
    """The posterior probability that `policy` is more than `epsilon` from optimal, however small.

    With ε = 0, the probability that its action is not optimal at some visited (stage, state) that it can reach.
    "auto" counts draws where that suffices, samples from tilted posteriors where it does not, and falls back on
    splitting. "tempering" is thermodynamic integration: the method for any other prior, and an independent check.
    """
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)}, not {method!r}.")
    goal = Goal(number("target_stderr", target_stderr, positive=True))
    actions, epsilon = posterior.problem.policy(policy), number("epsilon", epsilon)
    with counting_steps("Estimating", progress):
        found, left_out = estimate(posterior, actions, epsilon, goal, seeded(seed), method=method)
    return ErrorProbability(
        found.log_prob,
        found.stderr,
        not found.doubt,
        found.doubt,
        found.method,
        found.draws,
        found.ess,
        found.pareto_k,
        left_out,
    )
