"""The posterior stopping rule (Kone and Jamieson, 2026, Equation 5): by resampling, and through Pr(Alt)."""

import math
from functools import singledispatch

import jax
import numpy as np

from bayes_pips.agents.guards import likelihood_objection
from bayes_pips.agents.stopping import Question, StoppingRule, Verdict
from bayes_pips.alternative.budget import is_large
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.margins import Margins
from bayes_pips.alternative.probability import estimate
from bayes_pips.alternative.rough import rough_log_prob
from bayes_pips.alternative.tempering import laplace_log_prob
from bayes_pips.checks import whole_number
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.density import Density
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.laplace import polished
from bayes_pips.inference.model import Model
from bayes_pips.inference.online import SampledKnowledge
from bayes_pips.inference.posterior import posterior_of
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled

_THRESHOLDS = ("recommended", "lemma")
_STDERR, _ALLOWANCE = 0.1, 3
# A rough estimate this far above the limit shows that it is too early. Its errors can only delay a stop.
_ROUGH_ERROR = 0.3
_DATA_SHARES = tuple(4.0**-power for power in range(10))
# A quarter of the data is still well past the limit if all of it is this many times past.
_FAR_BEYOND = 8
_TOO_LIKELY = "the log of the error probability is about {:.1f}, and must be clearly below {:.1f}"


@singledispatch
def _rough_log_prob(
    knowledge: Knowledge, question: Question, eta: float, limit: float, generator: np.random.Generator
) -> float:
    """Each kind of posterior has a quick estimate, which errs low if anything."""
    belief, event, empty, _ = question.prepared(eta)
    return -math.inf if empty else rough_log_prob(belief, event, limit, generator)


@_rough_log_prob.register
def _(
    knowledge: SampledKnowledge, question: Question, eta: float, limit: float, generator: np.random.Generator
) -> float:
    density = Density(knowledge.target, eta)
    if knowledge.joint is None:
        mode = polished(density, density.points([knowledge.chain_state.position])[0])
    else:
        mode = knowledge.joint.mode_of(density)
    return laplace_log_prob(Margins(density, question.prepared()[1]), mode, generator)


class _PosteriorRule(StoppingRule):
    threshold: str = "recommended"

    def __post_init__(self) -> None:
        if self.threshold not in _THRESHOLDS:
            raise ValueError(f"threshold must be one of {_THRESHOLDS}, not {self.threshold!r}.")

    def eta(self, episodes: int) -> float:
        return (episodes + 1.0) ** -0.25 if self.threshold == "lemma" else 1.0

    def log_draws(self, cells: int, episodes: int, delta: float) -> float:
        """log B(t, δ)."""
        confidence = -math.log(delta)
        if self.threshold == "lemma":
            beta = confidence + math.log(episodes + 1)
            return self.eta(episodes) * beta + math.log(max(math.log(episodes) + confidence, 1))
        return math.log(cells) + confidence + math.log(max(math.log(episodes * cells) + confidence, 1))

    def _posterior(self, question: Question, share: float = 1.0) -> Posterior:
        eta = share * self.eta(question.episodes)
        return posterior_of(
            question.knowledge, question.model, float(question.knowledge.reward_std), eta, question.seed
        )

    def basis(self) -> str:
        if self.threshold == "lemma":
            return "That rests on the paper's Lemma 5, which holds only as δ → 0."
        return "That rests on the paper's posterior test, which is correct by experiment and not by proof."


class PosteriorStopping(_PosteriorRule):
    """Stops when Pr(Alt) < 1/B(t, δ), by a reliable estimate and three of its standard errors. For any δ.

    Args:
        threshold: "recommended" is B = (SAH/δ) log(tSAH/δ) with η = 1. "lemma" is Lemma 5's, with inflation.
        guarded: Also require the data to be SAH/δ times likelier without an alternative than with any. This stops
            a prior that thinks little of a rare, large reward from certifying too soon. A prior that rules some MDPs
            out must also fit the data, and a gross loss must be ruled out without it.

    Note:
        Lemma 5 has η = (t + 1)^−1/4 and B = exp(ηβ) log(t/δ), and holds only as δ → 0. Our β is log((t + 1)/δ). Checks
        come after every episode at first, and then every 5% more. With ε > 0 the empirical MDP's best policy is tested
        if the agent's answer fails. An estimate that is unreliable for its depth alone is made again on a quarter of
        the data.

        The posterior takes a reward and its next state as independent. So a cell's data count with the weight 1/(1 +
        ρ), where ρ bounds their correlation: the MDP's own, or in a study the one seen, or with only `reward_bounds` 1.

        Under a prior that ties cells together, the best fit must pass a test of deviance at the 0.01 level, over all
        cells and in the worst. At 0.001 the data are said to contradict the model. Among all MDPs with the same
        support, the likelihood ratio must rule out a loss of ε + H × the reward range / 8, at δ = 0.05 or more.
    """

    guarded: bool = True

    def check(self, question: Question) -> Verdict:
        limit = -self.log_draws(question.knowledge.structure.available.size, question.episodes, question.delta)
        question, generator = question.decorrelated(), question.generator()
        if objection := self._rough_objection(question, limit, generator):
            return Verdict(False, objection)
        tests = [lambda: self._posterior_objection(question, limit, generator)]
        if self.guarded:
            # The guard's search is the quicker test on a small MDP, and the slower on a large one.
            tests.insert(is_large(*question.prepared()[:2]), lambda: likelihood_objection(question, generator))
        objection = next(filter(None, (test() for test in tests)), "")
        return Verdict(not objection, objection or f"the log of the error probability is below {limit:.1f}")

    def _rough_objection(self, question: Question, limit: float, generator: np.random.Generator) -> str:
        rough = _rough_log_prob(question.knowledge, question, self.eta(question.episodes), limit, generator)
        return _TOO_LIKELY.format(rough, limit) if rough > limit + _ROUGH_ERROR else ""

    def _posterior_objection(self, question: Question, limit: float, generator: np.random.Generator) -> str:
        # Far beyond the limit an estimate can be hard to make. Part of the data is then evidence enough.
        for share in _DATA_SHARES:
            posterior, goal = self._posterior(question, share), Goal(_STDERR, limit=limit, give_up=_FAR_BEYOND * limit)
            found, _ = estimate(posterior, question.policy, question.epsilon, goal, generator, known=question.scope)
            if not (found.doubt and found.log_prob < goal.give_up):
                break
        if found.log_prob + _ALLOWANCE * found.stderr >= limit:
            return _TOO_LIKELY.format(found.log_prob, limit)
        return found.doubt and f"the estimate of the error probability is not reliable, as {found.doubt}"

    def basis(self) -> str:
        if not self.guarded:
            return super().basis()
        return (
            "That rests on a posterior test and a likelihood ratio, which are correct by experiment and not by proof."
        )


class ResamplingStopping(_PosteriorRule):
    """The paper's: stops when B(t, δ) posterior draws in a row contain no alternative. For moderate δ.

    Args:
        threshold: As in `PosteriorStopping`.
        max_draws: A δ that needs more draws than this at one check is refused.
    """

    max_draws: int = 10**7

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("max_draws", whole_number)

    def require_feasible(self, model: Model, delta: float, max_episodes: int) -> None:
        log_draws = max(self.log_draws(model.problem.available.size, t, delta) for t in (1, max_episodes))
        if log_draws > math.log(self.max_draws):
            raise ValueError(
                f"With delta = {delta:g}, one check by resampling would take about 10^{log_draws / math.log(10):.1f} "
                "draws. Use the default rule, PosteriorStopping, or raise max_draws."
            )

    def check(self, question: Question) -> Verdict:
        question, cells = question.decorrelated(), question.knowledge.structure.available.size
        needed = math.ceil(math.exp(self.log_draws(cells, question.episodes, question.delta)))
        event, posterior, drawn = question.prepared()[1], self._posterior(question), 0
        if posterior.doubt:
            return Verdict(False, f"the posterior's draws are not reliable, as {posterior.doubt}")
        batches = posterior.plain_draws(question.generator())
        while drawn < needed:
            in_alt = np.asarray(_contains(event, next(batches)))
            if in_alt[: needed - drawn].any():
                return Verdict(False, f"draw {drawn + in_alt.argmax() + 1:,} of {needed:,} was an alternative")
            drawn += len(in_alt)
        return Verdict(True, f"{needed:,} posterior draws in a row held no alternative")


@compiled()
def _contains(event: Event, draws: Parameters) -> jax.Array:
    return jax.vmap(event.contains)(draws)
