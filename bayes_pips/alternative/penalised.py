"""The mass outside Alt under any prior, by integrating the penalised posterior from its modes."""

import math
from functools import partial

import jax
import numpy as np
from jaxtyping import Array

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.moves import Position
from bayes_pips.alternative.penalty import OUTSIDE, UNREACHED, weights_of
from bayes_pips.alternative.weights import Estimate
from bayes_pips.inference.density import Density, Points
from bayes_pips.inference.integration import Mass, Particles, integrate
from bayes_pips.inference.laplace import find_modes, normal_at, polished
from bayes_pips.inference.reference import Reference
from bayes_pips.inference.targets import Target
from bayes_pips.precision import compiled


@compiled()
def _margins(target: Target, event: Event, positions: Array) -> Array:
    return jax.vmap(lambda position: event.margins(target.parameters(position)))(positions)


@compiled()
def _violations(target: Target, event: Event, weights: Array, positions: Array) -> tuple[Array, Array]:
    def one(position: Position) -> tuple[Array, Array]:
        parameters, pull_back = jax.vjp(target.parameters, position)
        violation, gradient = event.violation(parameters, weights, 2)
        return violation, pull_back(gradient)[0]

    return jax.vmap(one)(positions)


class _Penalised(Density):
    """A density less its violation, in squares so that its modes have a curvature."""

    def __init__(self, density: Density, event: Event, weights: np.ndarray) -> None:
        super().__init__(density.target, density.eta)
        self.violations = partial(self.map, _violations, (event, weights))

    def __call__(self, points: Points) -> tuple[np.ndarray, Points]:
        (values, slopes), (violations, gradients) = super().__call__(points), self.violations(points)
        return values - np.nan_to_num(violations, nan=np.inf), slopes - self.slopes(gradients)


def by_penalised_modes(density: Density, event: Event, generator: np.random.Generator) -> Estimate:
    """The policy may be right in a far mode, so the penalised modes are searched for."""
    landscape = find_modes(density, generator)
    whole = [integrate(density, Reference.at_modes(landscape), generator) for _ in range(2)]
    weights, centre = weights_of(density.map(_margins, (event,), whole[0].points)), landscape.modes[0].centre
    for _ in range(40):
        penalised = _Penalised(density, event, weights)
        centre = polished(penalised, centre).centre
        # A mode whose violation is small has much of its mass outside Alt.
        if (violation := penalised.violations(centre[None])[0][0]) < OUTSIDE:
            break
        weights = weights * min(1.7 * (violation / OUTSIDE) ** 0.25, 4)
    for _ in range(8):
        edge = find_modes(penalised, generator, centre)
        # On the penalty's ridges, differences would give a spike. The posterior's own shape is safely wide.
        wide = [normal_at(density, mode.centre, mode.log_density, landscape.modes[0]) for mode in edge.modes]
        runs = [integrate(penalised, Reference.at_modes(edge._replace(modes=wide)), generator) for _ in range(2)]
        part, centre = Mass.of([_outside_alt(run, penalised) for run in runs]), edge.modes[0].centre
        if part.log > Mass.of(runs).log + math.log(OUTSIDE / 10):
            total = Mass.of(whole)
            doubt = landscape.doubt or edge.doubt or total.doubt or part.doubt
            return Estimate(
                min(part.log - total.log, 0), math.hypot(part.stderr, total.stderr), "penalty", 0, np.nan, doubt=doubt
            )
        penalised = _Penalised(density, event, weights := 3 * weights)
    return UNREACHED


def _outside_alt(run: Particles, penalised: _Penalised) -> Particles:
    outside = penalised.violations(run.points)[0].reshape(run.log_weights.shape) == 0
    return run._replace(log_weights=np.where(outside, run.log_weights, -np.inf))
