"""A mixture of Student t distributions at a density's modes: the reference from which its mass is integrated."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import gammaln, softmax

from bayes_pips.inference.density import Points
from bayes_pips.inference.laplace import Landscape, Normal
from bayes_pips.inference.optimisation import dots

# The share of draws that is spread more evenly than the masses say, in case those mislead.
_EVEN_SHARE = 0.2


class Component(NamedTuple):
    """It has the covariance of `shape`, which others may share, but is `squeeze` times as wide `across` one direction.

    That direction is a unit vector in the shape's whitened coordinates.
    """

    centre: Float[np.ndarray, "coordinate"]
    shape: Normal
    across: Float[np.ndarray, "coordinate"]
    squeeze: float
    log_mass: float

    @classmethod
    def of(cls, normal: Normal) -> "Component":
        return cls(normal.centre, normal, np.zeros(len(normal.centre)), 1.0, normal.log_mass)


class Reference:
    """Its degrees of freedom grow with the dimension, as heavy tails in every direction at once would waste draws."""

    def __init__(self, components: Sequence[Component]) -> None:
        centres, shapes, across, squeezes, log_masses = zip(*components, strict=True)
        self._centres, self._across, self._squeezes = map(np.array, (centres, across, squeezes))
        self.size, masses = self._centres.shape[1], np.array(log_masses)
        self._freedom = self.size + 4.0
        self._shares = (1 - _EVEN_SHARE) * softmax(masses) + _EVEN_SHARE * softmax(masses / 3)
        self._shapes = list({id(shape): shape for shape in shapes}.values())
        self._owners = np.array([[shape is other for other in self._shapes].index(True) for shape in shapes])
        half = (self._freedom + self.size) / 2
        constant = gammaln(half) - gammaln(self._freedom / 2) - self.size / 2 * np.log(np.pi * self._freedom)
        determinants = np.log(self._squeezes) + [shape.log_determinant for shape in shapes]
        self._offsets = np.log(self._shares) + constant - determinants
        self._whitened = np.array(
            [shape.inverse @ (at - shape.centre) for at, shape in zip(centres, shapes, strict=True)]
        )

    @classmethod
    def at_modes(cls, landscape: Landscape) -> "Reference":
        return cls(list(map(Component.of, landscape.modes)))

    def _by_shape(self, owners: np.ndarray) -> Iterator[tuple[Normal, np.ndarray]]:
        return ((self._shapes[owner], np.flatnonzero(owners == owner)) for owner in np.unique(owners))

    def scaled(self, vectors: Points, labels: Int[np.ndarray, "point"], transposed: bool = False) -> Points:
        """Each vector times the root of its component's covariance."""

        def squeezed(vectors: Points) -> Points:
            across = self._across[labels]
            return vectors + ((self._squeezes[labels] - 1) * dots(vectors, across))[:, None] * across

        vectors = vectors.copy() if transposed else squeezed(vectors)
        for shape, rows in self._by_shape(self._owners[labels]):
            vectors[rows] = vectors[rows] @ (shape.root if transposed else shape.root.T)
        return squeezed(vectors) if transposed else vectors

    def sample(self, count: int, generator: np.random.Generator) -> Points:
        labels = generator.choice(len(self._shares), count, p=self._shares)
        radii = np.sqrt(self._freedom / generator.chisquare(self._freedom, (count, 1)))
        return self._centres[labels] + self.scaled(radii * generator.standard_normal((count, self.size)), labels)

    def at(self, points: Points) -> "Terms":
        return Terms(self, points)


class Terms:
    """`logs` holds each component's share times its density, at some points."""

    def __init__(self, mixture: Reference, points: Points) -> None:
        self._mixture, self._whitened = mixture, []
        squares, self._along = np.empty((2, len(points), len(mixture._shares)))
        self._extra = mixture._squeezes**-2.0 - 1
        for shape, own in mixture._by_shape(mixture._owners):
            self._whitened.append(whitened := (points - shape.centre) @ shape.inverse.T)
            centres, across = mixture._whitened[own], mixture._across[own]
            squares[:, own] = dots(whitened, whitened)[:, None] - 2 * whitened @ centres.T + dots(centres, centres)
            self._along[:, own] = whitened @ across.T - dots(centres, across)
        self._spread = mixture._freedom + np.maximum(squares, 0) + self._extra * self._along**2
        self.logs = mixture._offsets - (mixture._freedom + mixture.size) / 2 * np.log(self._spread / mixture._freedom)

    def gradient(self, coefficients: Float[np.ndarray, "point component"]) -> Points:
        """Of the sum of `logs` with these coefficients."""
        mixture, total = self._mixture, np.zeros(self._whitened[0].shape)
        pulls = coefficients * (mixture._freedom + mixture.size) / self._spread
        for (shape, own), whitened in zip(mixture._by_shape(mixture._owners), self._whitened, strict=True):
            inward = pulls[:, own] @ mixture._whitened[own] - pulls[:, own].sum(-1, keepdims=True) * whitened
            total += (inward - (pulls * self._extra * self._along)[:, own] @ mixture._across[own]) @ shape.inverse
        return total
