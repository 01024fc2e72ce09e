"""Pr(Alt) by sequential Monte Carlo: particles stay inside Alt while η rises from where Alt is common.

It needs no search and no conjugacy, so it serves any prior, and checks the tilted mixture independently. Raising η
scales every mode's cost alike, so the mode that dominates at the end is not lost on the way.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.special import logsumexp, softmax

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.importance import Goal, by_counting
from bayes_pips.alternative.weights import Estimate
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.distributions import break_sticks, stick_logits
from bayes_pips.inference.ensemble import PARTICLES, Ensemble
from bayes_pips.inference.program import Position
from bayes_pips.inference.resampling import effective_size
from bayes_pips.inference.sampled import SampledPosterior, spread_over
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import Target
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled

# Tempering starts from the largest η at which this share of draws is in Alt.
_COMMON = 0.1
# Counting moves every particle at most this many times. Tempering takes over if that would give too few hits.
_MAX_SWEEPS, _FEWEST_HITS = 400, 400
# Tempering is repeated, up to this many runs, until its error is this share of the log probability.
_MAX_RUNS, _RELATIVE_ERROR = 4, 0.007
_TOO_RARE = "the alternative set is too rare under the prior to start from"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ConjugateTarget:
    """Coordinates are the rows' stick-breaking logits, then the logits of the unit rewards."""

    prior: Belief
    posterior: Belief

    def log_densities(self, position: Position) -> tuple[Array, Array]:
        sticks, logits = self.prior.split(position)
        possible, units = self.prior.concentration > 0, jax.nn.sigmoid(logits)
        logs, jacobian = break_sticks(sticks, possible)
        before, after = (
            ((belief.concentration - 1) * jnp.where(possible, logs, 0)).sum() + belief.rewards.log_kernel(units).sum()
            for belief in (self.prior, self.posterior)
        )
        return before + jacobian.sum() + (
            jax.nn.log_sigmoid(logits) + jax.nn.log_sigmoid(-logits)
        ).sum(), after - before

    def parameters(self, position: Position) -> Parameters:
        sticks, logits = self.prior.split(position)
        return self.prior.assemble(
            jnp.exp(break_sticks(sticks, self.prior.concentration > 0)[0]), jax.nn.sigmoid(logits)
        )

    def position(self, key: PRNGKeyArray, point: Array) -> Position:
        gammas, units = self.prior.split(point)
        sticks = stick_logits(gammas, self.prior.concentration > 0, jax.random.normal(key, gammas.shape))
        return self.prior.join(sticks, jax.scipy.special.logit(jnp.clip(units, 1e-15, 1 - 1e-15)))

    def log_normaliser(self, belief: Belief, eta: float) -> Array:
        """log ∫ prior × likelihood^η, for the belief at that η, up to a constant."""
        peak = belief.rewards.peak
        lift = (1 - eta) * self.prior.rewards.log_kernel(peak) + eta * self.posterior.rewards.log_kernel(peak)
        return belief.log_mass() + lift.sum()


def _finished(ensemble: Ensemble, start_stderr: float = 0.0) -> Estimate:
    log_prob, stderr, doubt = ensemble.pooled()
    count = len(ensemble.positions)
    ess = effective_size(ensemble.log_ratios) * ensemble.islands.shape[1]
    weights = np.repeat(ensemble.log_ratios, ensemble.islands.shape[1])
    stderr = float(np.hypot(stderr, start_stderr))
    return Estimate(
        min(log_prob, 0.0),
        stderr,
        "tempering",
        count * ensemble.stages,
        ess,
        np.nan,
        doubt,
        ensemble.positions,
        weights,
    )


def by_conjugate_tempering(posterior: Posterior, event: Event, generator: np.random.Generator) -> Estimate:
    """The closed form gives the first particles and the unconstrained normalisers."""
    knowledge, eta = posterior.knowledge, posterior.eta
    if knowledge.layout.owners is not None:
        raise ValueError("This posterior is too large for tempering. Use method='auto' or 'splitting'.")
    for start_eta in eta * 3.0 ** -np.arange(60):
        belief, flat = knowledge.belief(start_eta), start_eta * posterior.sharpness < 1
        if (start := by_counting(belief, event, Goal(0.05, PARTICLES), generator, insist=flat)) is not None:
            break
    if start is None or start.doubt or start.points is None:
        return Estimate(np.nan, np.nan, "tempering", 0, 0.0, doubt=_TOO_RARE)
    if start_eta == eta:
        return start
    target = _ConjugateTarget(knowledge.belief(0.0), knowledge.belief(1.0))
    points: Any = generator.permutation(np.resize(start.points, (PARTICLES, belief.size)))
    positions = jax.vmap(target.position)(jax.random.split(random_key(generator), PARTICLES), points)
    ensemble = Ensemble(target, np.asarray(positions), start_eta, generator, event)
    ensemble.run_to(eta)
    unconstrained = target.log_normaliser(knowledge.belief(eta), eta) - target.log_normaliser(belief, start_eta)
    ensemble.log_ratios += start.log_prob - float(unconstrained)
    return _finished(ensemble, start.stderr).without_draws()


@compiled()
def _inside(target: Target, event: Event, positions: Array) -> Array:
    return jax.lax.map(lambda position: event.contains(target.parameters(position)), positions, batch_size=128)


def by_sampled_tempering(
    posterior: SampledPosterior, event: Event, goal: Goal, generator: np.random.Generator
) -> Estimate:
    """Count draws if enough are in Alt. Otherwise lower η until Alt is common, and raise it again inside."""
    full = posterior.on_every_site()
    count = PARTICLES * max(-(-goal.keep // PARTICLES), 1)

    def start() -> Ensemble:
        return Ensemble(full.target, generator.permutation(spread_over(full.chains, count)), full.eta, generator)

    if goal.keep:
        result = _lower_then_raise_eta(start(), event, full.sharpness, final_mixes=3)
        result = replace(result, decode=lambda positions: full.sites_at(positions, generator))
    elif counted := _count(start(), event, goal):
        result = counted
    else:
        runs = [result := _lower_then_raise_eta(start(), event, full.sharpness)]
        while (
            not result.doubt
            and len(runs) < _MAX_RUNS
            and result.stderr > max(goal.stderr, -_RELATIVE_ERROR * result.log_prob)
        ):
            runs.append(_lower_then_raise_eta(start(), event, full.sharpness))
            result = _averaged(runs)
    return replace(result, doubt=full.doubt or result.doubt)


def _count(ensemble: Ensemble, event: Event, goal: Goal) -> Estimate | None:
    """Each particle is a chain of its own, so the spread of their shares in Alt gives the error."""
    hits = np.zeros(len(ensemble.positions))
    for sweeps in range(1, _MAX_SWEEPS + 1):
        ensemble.move()
        hits += _inside(ensemble.target, event, ensemble.positions)
        if sweeps >= 8 and hits.sum() / sweeps * _MAX_SWEEPS < _FEWEST_HITS:
            return None
        if sweeps >= 8 and (stderr := np.sqrt(hits.var() * len(hits) + hits.max() ** 2) / hits.sum()) < goal.stderr:
            break
    log_prob = float(np.log(hits.mean() / sweeps))
    return Estimate(log_prob, float(stderr), "counting", len(hits) * sweeps, float(hits.sum() ** 2 / (hits**2).sum()))


def _lower_then_raise_eta(ensemble: Ensemble, event: Event, sharpness: float, final_mixes: int = 0) -> Estimate:
    eta = ensemble.eta
    for _ in ensemble.toward(min(0.01 / sharpness, eta)):
        inside = np.asarray(_inside(ensemble.target, event, ensemble.positions)).reshape(ensemble.islands.shape[:2])
        if inside.mean() >= _COMMON:
            break
    if not inside.any(-1).all():
        return Estimate(np.nan, np.nan, "tempering", inside.size * ensemble.stages, 0.0, doubt=_TOO_RARE)
    ensemble.resample(np.where(inside, 0, -np.inf))
    ensemble.region = event
    ensemble.run_to(eta)
    for _ in range(final_mixes):
        ensemble.mix()
    return _finished(ensemble)


def _averaged(runs: list[Estimate]) -> Estimate:
    log_probs = np.array([run.log_prob for run in runs])
    stderr = float(np.linalg.norm(softmax(log_probs) * [run.stderr for run in runs]))
    totals = (sum(run.draws for run in runs), sum(run.ess for run in runs))
    return Estimate(float(logsumexp(log_probs) - np.log(len(runs))), stderr, "tempering", *totals, doubt=runs[-1].doubt)
