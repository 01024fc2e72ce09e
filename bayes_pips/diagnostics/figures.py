"""What the plots share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes


def panels(count: int, size: tuple[float, float], given: Sequence[Axes] | None, **options: Any) -> list[Axes]:
    """The caller's axes, or a new row of them."""
    if given is None:
        import matplotlib.pyplot as plt

        return list(plt.subplots(1, count, figsize=size, layout="constrained", squeeze=False, **options)[1][0])
    axes = list(np.ravel(np.asarray(given, dtype=object)))
    if len(axes) != count:
        raise ValueError(f"This plot needs {count} axes, not {len(axes)}.")
    return axes


def literal(text: object) -> str:
    """A legend would read text between dollars as mathematics, and leave out any that starts with an underscore."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" * escaped.startswith("_") + escaped


def label_rows(ax: Axes, labels: Sequence[object]) -> None:
    """Name the rows from the top down. Users' text is never read as mathematics."""
    ax.set_yticks(range(len(labels)), [str(label) for label in labels], parse_math=False)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def event_name(epsilon: float) -> str:
    return f"loss > {epsilon:g}" if epsilon else "not optimal"
