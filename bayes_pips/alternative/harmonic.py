"""The best allocation if each alternative's cost is what a normal posterior would make it.

There 1/cost = Σ a/w over the visits w, and one cut fixes a. Where that is nearly true, a few of these steps do
the work of a hundred cutting planes.
"""

import numpy as np
from jaxtyping import Float

_GAP = 1e-5
_GROWTH = 12
_MAX_STEPS = 400


def harmonic_step(
    cuts: Float[np.ndarray, "cut cell"], visits: Float[np.ndarray, "cell"], flows: Float[np.ndarray, "place cell"]
) -> Float[np.ndarray, "cell"]:
    """From cuts that are tight at `visits`, by a barrier method that leaves flows·visits unchanged."""
    costs = cuts @ visits
    coefficients = cuts * visits**2 / costs[:, None] ** 2 * costs.min()
    flows = flows[flows.any(-1)]
    level, count = 2.0, len(cuts) + len(visits)
    sharpness = float(count)

    def barrier(visits: np.ndarray, level: float) -> float:
        if (visits <= 0).any() or ((slack := level - coefficients @ (1 / visits)) <= 0).any():
            return np.inf
        return sharpness * level - np.log(slack).sum() - np.log(visits).sum()

    for _ in range(_MAX_STEPS):
        # Steps are relative to the current point, as visits differ by many orders of magnitude.
        shares = coefficients / visits
        slopes = np.c_[shares, np.full(len(cuts), level)] / (level - shares.sum(-1, keepdims=True))
        pulls = slopes.sum(0)
        gradient = np.r_[-1 - pulls[:-1], sharpness * level - pulls[-1]]
        hessian = slopes.T @ slopes + np.diag(np.r_[1 + 2 * pulls[:-1], 0])
        balance = np.c_[flows * visits, np.zeros(len(flows))]
        balance /= np.abs(balance).max(-1, keepdims=True)
        system = np.block([[hessian, balance.T], [balance, np.zeros((len(flows), len(flows)))]])
        step = np.linalg.solve(system, np.r_[-gradient, np.zeros(len(flows))])[: len(gradient)]
        decrement, size, before = -gradient @ step, 1.0, barrier(visits, level)
        while size > 1e-9 and not barrier(visits * (1 + size * step[:-1]), level * (1 + size * step[-1])) < before:
            size /= 2
        if size > 1e-9:
            visits, level = visits * (1 + size * step[:-1]), level * (1 + size * step[-1])
        if decrement < 0.5 or size <= 1e-9:
            if count < _GAP * sharpness * level:
                break
            sharpness *= _GROWTH
    return visits
