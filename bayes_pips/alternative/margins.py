"""The event's margins in a model's own coordinates, with their gradients by automatic differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_pips.alternative.event import Deviation, Event
from bayes_pips.inference.density import Density, Points
from bayes_pips.inference.program import Position
from bayes_pips.inference.targets import Target
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled

# With ε > 0, this in place of a deviation leaves the rival policy free.
ANY_POLICY = -1


def linearised(target: Target, event: Event, position: Position, deviation: Deviation) -> tuple[Array, Position]:
    parameters, pull_back = jax.vjp(target.parameters, position)
    margin, gradient = event.linearise(parameters, deviation)
    return margin, pull_back(gradient)[0]


def leads(event: Event, parameters: Parameters) -> Float[Array, "stage state action"]:
    """Each deviation's advantage. An exact tie says nothing of where Alt lies, and gets −∞."""
    advantages = event.advantages(parameters)
    tied = (advantages <= 0) & (advantages >= -2 * event.threshold)
    return jnp.where(event.deviations & ~tied, advantages, -jnp.inf)


@compiled()
def _linearised(target: Target, event: Event, positions: Array, deviations: Array) -> tuple[Array, Array]:
    return jax.vmap(linearised, (None, None, 0, 0))(target, event, positions, deviations)


@compiled()
def _leading(target: Target, event: Event, widths: Array, positions: Array) -> tuple[Array, Array]:
    def one(position: Position) -> tuple[Array, Array]:
        parameters = target.parameters(position)
        if not event.exact:
            return event.leading_deviation(parameters), event.margin(parameters)
        scaled = leads(event, parameters).ravel() / widths
        anywhere = event.deviations.argmax()
        return jnp.where(scaled.max() > -jnp.inf, scaled.argmax(), anywhere).astype(jnp.int32), scaled.max()

    return jax.vmap(one)(positions)


class Margins:
    """`deviations` are the flat indices of the event's."""

    def __init__(self, density: Density, event: Event) -> None:
        self.density, self.event, on_host = density, event, jax.device_get(event)
        self.cells, self.threshold = on_host.structure.available.size, float(on_host.threshold)
        self.deviations = np.flatnonzero(on_host.deviations)

    def __call__(self, points: Points, deviations: np.ndarray) -> tuple[np.ndarray, Points]:
        """The margin of each point's deviation, and its gradient."""
        margins, gradients = self.density.map(_linearised, (self.event,), points, deviations.astype(np.int32))
        return margins, self.density.slopes(gradients)

    def leading(self, points: Points, widths: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each point's best deviation, and a margin that is positive in Alt. With ε = 0, both go by advantage/width."""
        return self.density.map(_leading, (self.event, np.ones(self.cells) if widths is None else widths), points)
