"""The posterior probability that a policy is not good enough."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from numpy.typing import ArrayLike

from bayes_pips.alternative.annealing import SEARCH_SHARE, by_annealing
from bayes_pips.alternative.collapsed import by_conditioning
from bayes_pips.alternative.counting import COMMON, Pilot, by_counting, plain_points
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.importance import by_tilting
from bayes_pips.alternative.mean_field import deviation_tilts, mean_field_tilts
from bayes_pips.alternative.modes import Search, find_modes
from bayes_pips.alternative.pruning import Pruned
from bayes_pips.alternative.splitting import by_splitting
from bayes_pips.alternative.tempering import by_tempering
from bayes_pips.alternative.unvisited import Unvisited
from bayes_pips.alternative.weights import Estimate
from bayes_pips.checks import number
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.closed_form import ConjugatePosterior
from bayes_pips.inference.draws import Draws
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.posterior import on_every_site
from bayes_pips.inference.sampled import CollapsedPosterior, SampledPosterior
from bayes_pips.inference.samplers import seeded
from bayes_pips.mdp.planning import Parameters, reachable
from bayes_pips.precision import compiled, in_float64
from bayes_pips.progress import counting_steps

Method = Literal["auto", "counting", "tilting", "annealing", "splitting", "tempering"]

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

    An estimate is not reliable if the search was still finding modes, or found more than the mixture holds. Nor is it
    if the weights' effective size is below 50 or 2.5% of the draws, if Pareto k is above 0.7 and one draw has 2% of the
    weight, or if annealing's particles descend from fewer than 8 draws. Under tempering, R-hat must be at most 1.2, the
    particles must move, over a quarter of the chains must carry the probability, and the likeliest alternative must not
    be in the neck of a funnel. If no draw fell in Alt, `log_prob` is NaN.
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
    knowledge: Knowledge, eta: Any, policy: Any, epsilon: Any, exact: bool, known: Any, tied: Any = None
) -> tuple[Belief, Event, Any, Any]:
    """The belief, the event, whether it is provably empty, and how many (stage, state) it leaves out."""
    structure = knowledge.structure
    event = Event.of(knowledge, policy, epsilon, exact, knowledge.visited if known is None else known, tied)
    reached = reachable(structure, knowledge.concentration > 0, event.accepted)
    left_out = reached & ~event.scope & (structure.available.sum(-1) > 1)
    return knowledge.belief(eta), event, event.is_empty(knowledge), left_out.sum()


def pruned_question(
    posterior: Posterior, policy: np.ndarray, epsilon: float, known: Any, tied: Any
) -> tuple[Pruned, tuple[Any, ...]]:
    """The part of the posterior that matters, and the last arguments of `prepare` for that part."""
    pruned = (Pruned.of if isinstance(posterior, ConjugatePosterior) else Pruned)(posterior.knowledge)
    policy, known, tied = jax.tree.map(lambda table: table[:, pruned.states], (policy, known, tied))
    return pruned, (policy, epsilon, epsilon == 0, known, tied)


def estimate(
    posterior: Posterior,
    policy: np.ndarray,
    epsilon: float,
    goal: Goal,
    generator: np.random.Generator,
    *,
    known: np.ndarray | None = None,
    tied: np.ndarray | None = None,
    method: Method = "auto",
    previous: Estimate | None = None,
) -> tuple[Estimate, int]:
    """Pr(Alt), and the number of (stage, state) left out. `known` replaces the visited ones as the scope's limit.

    A search may start where that of the `previous` estimate, under the same model, ended.
    """
    posterior = on_every_site(posterior) if method == "tempering" else posterior
    pruned, question = pruned_question(posterior, policy, epsilon, known, tied)
    belief, event, empty, left_out = prepare(pruned.knowledge, float(posterior.eta), *question)
    if empty and (posterior.read.full_support or not jax.device_get(event).deviations.any()):
        return Estimate(-np.inf, 0.0, "bounds", 0, np.nan), int(left_out)

    def unvisited() -> Unvisited:
        return Unvisited.of(pruned.knowledge, belief, prepare(pruned.knowledge, 0.0, *question)[0])

    result = _estimate(posterior, _Task(belief, event, goal, generator, method, previous, unvisited))
    if goal.keep and result.decode is None:
        result = replace(result, decode=partial(_conjugate_sites, posterior, pruned, belief, generator))
    return result, int(left_out)


def _conjugate_sites(
    posterior: Any, pruned: Pruned, belief: Belief, generator: np.random.Generator, points: np.ndarray
) -> Draws:
    # What cannot affect a return is independent of Alt, so plain draws supply it.
    sites = posterior.exact_draws(len(points), generator)
    pruned.restore(jax.vmap(belief.parameters)(jax.device_put(points)), Parameters(**sites))
    return sites


class _Task(NamedTuple):
    belief: Belief
    event: Event
    goal: Goal
    generator: np.random.Generator
    method: Method
    previous: Estimate | None
    unvisited: Callable[[], Unvisited]


@singledispatch
def _estimate(posterior: Posterior, task: _Task) -> Estimate:
    """Each kind of posterior has its estimators. For a conjugate one, a pilot chooses before any is tried."""
    belief, event, goal, generator, method, *_ = task
    if method == "splitting":
        return _split(belief, event, goal, generator)
    pilot = Pilot(belief, event, generator)
    if method == "counting" or (method == "auto" and pilot.share >= COMMON):
        return by_counting(belief, event, pilot, goal, generator)
    unvisited = task.unvisited()

    def annealed(found: Search | None = None) -> Estimate:
        if event.exact:
            fitted = deviation_tilts(event, unvisited, found or find_modes(belief, event, generator))
        else:
            budget = SEARCH_SHARE * goal.gradients(belief, event)
            fitted = mean_field_tilts(belief, event, unvisited, pilot.crowd_loss, budget, generator)
        return by_annealing(belief, event, fitted, goal, generator)

    if method == "annealing" or (method == "auto" and pilot.favours_annealing()):
        return annealed()
    found = find_modes(belief, event, generator)
    if (has_twins := unvisited.matter(found.modes)) and method == "auto":
        return annealed(found)
    tilted = by_tilting(belief, event, found, goal, generator)
    if method == "tilting":
        return replace(tilted, doubt=tilted.doubt or has_twins * "it cannot cover every path through unvisited states")
    # Ties narrow Alt to a ridge, which annealing follows at any depth.
    splits = event.exact and event.tied is None
    beyond_splitting = tilted.log_prob < _SPLITTING_DEPTH or belief.size > _SPLITTING_SIZE
    if not tilted.doubt or tilted.log_prob < goal.give_up or (splits and beyond_splitting):
        return tilted
    second = _split(belief, event, goal, generator) if splits else annealed(found)
    # Every method fails by missing part of Alt, so an estimate that is clearly the lower one is wrong.
    if second.doubt or second.log_prob < tilted.log_prob - 3 * np.hypot(second.stderr, tilted.stderr):
        return tilted
    return second


@_estimate.register
def _sampled(posterior: SampledPosterior, task: _Task) -> Estimate:
    if task.method not in ("auto", "tempering", "counting"):
        raise ValueError(f"method={task.method!r} needs a conjugate posterior. Use 'auto', 'tempering' or 'counting'.")
    _, event, goal, generator, method, previous, _ = task
    return by_tempering(on_every_site(posterior), event, goal, generator, previous, only_counting=method == "counting")


@_estimate.register
def _collapsed(posterior: CollapsedPosterior, task: _Task) -> Estimate:
    if task.method != "auto":
        return _sampled(posterior, task)
    conditioned = by_conditioning(posterior, task.event, task.goal, task.generator, task.previous)
    if not conditioned.doubt or posterior.read.program.size > _TEMPERING_SIZE:
        return conditioned
    tempered = _sampled(posterior, task)
    return conditioned if tempered.doubt else tempered


def _split(belief: Belief, event: Event, goal: Goal, generator: np.random.Generator) -> Estimate:
    particles = 1024 * int(max(min(0.1 / goal.stderr, 4), goal.keep / 512, 1))
    return by_splitting(belief, event, plain_points(belief, event, particles, generator), goal.keep > 0, generator)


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
    "auto" counts draws where that suffices. Otherwise it samples from tilted posteriors. It anneals from those if
    the alternatives run through unvisited states, or with ε > 0 if the MDP is large or many decisions are close.
    "tempering" is thermodynamic integration: the method for any other prior. It and "splitting" are independent checks.
    The work is limited, so `stderr` can be above its target.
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
