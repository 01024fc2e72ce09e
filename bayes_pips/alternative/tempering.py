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

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.importance import Goal, by_counting
from bayes_pips.alternative.weights import Estimate
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.distributions import break_sticks, stick_logits
from bayes_pips.inference.ensemble import PARTICLES, Ensemble
from bayes_pips.inference.nuts import CHAINS
from bayes_pips.inference.posterior import Posterior, spread_over
from bayes_pips.inference.program import Position
from bayes_pips.inference.resampling import effective_size
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import FullTarget, Target
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled

# Tempering starts from the largest η at which this share of draws is in Alt.
_COMMON = 0.1
# Enough of NUTS's draws are in Alt to count them when they are worth this many independent ones.
_COUNTABLE = 60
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


def by_sampled_tempering(posterior: Posterior, event: Event, goal: Goal, generator: np.random.Generator) -> Estimate:
    """Count NUTS's draws if enough are in Alt. Otherwise lower η until Alt is common, and raise it again inside."""
    from arviz_stats.base import array_stats

    full = posterior.without_shortcuts()
    target, chains = FullTarget(full.knowledge, full.read.program), full.chains
    if not goal.keep:
        inside = np.asarray(_inside(target, event, chains.positions.reshape(-1, target.program.size)))
        # An indicator that never changes says nothing about its own autocorrelation.
        share, mixed = inside.mean(), 0 < inside.sum() < inside.size
        ess = (
            min(float(array_stats.ess(1.0 * inside.reshape(CHAINS, -1), method="mean")), inside.size)
            if mixed
            else chains.ess
        )
        if share * ess >= _COUNTABLE:
            stderr = float(np.sqrt((1 - share + 1 / ess) / (share * ess)))
            return Estimate(float(np.log(share)), stderr, "counting", inside.size, share * ess, doubt=chains.doubt)

    count = PARTICLES * max(-(-goal.keep // PARTICLES), 1)
    ensemble = Ensemble(target, generator.permutation(spread_over(chains, count)), full.eta, generator)
    for _ in ensemble.toward(min(0.01 / full.sharpness, full.eta)):
        inside = np.asarray(_inside(target, event, ensemble.positions)).reshape(ensemble.islands.shape[:2])
        if inside.mean() >= _COMMON:
            break
    if not inside.any(-1).all():
        return Estimate(np.nan, np.nan, "tempering", count * ensemble.stages, 0.0, doubt=_TOO_RARE)
    ensemble.resample(np.where(inside, 0, -np.inf))
    ensemble.wall = event
    ensemble.run_to(full.eta)
    for _ in range(3 if goal.keep else 0):
        ensemble.mix()
    result = _finished(ensemble)
    return replace(
        result, doubt=chains.doubt or result.doubt, decode=lambda positions: full.sites_at(positions, generator)
    )
