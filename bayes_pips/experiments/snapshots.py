"""The state of a run as plain arrays. Checkpoints, jobs on other machines and studies all travel this way.

A snapshot has no structure of its own. It is poured back into the state of a new run with the same settings.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bayes_pips.experiments.schema import STATES
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.io.archives import Arrays
from bayes_pips.tracing import is_key, plain_array


def _named_leaves(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    """The package's containers give their children the schema's names, and the user's give their own."""
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node):
        if not path:
            yield name, node
        elif type(node) in STATES:
            yield from _named_leaves(f"{name}.{STATES[type(node)][path[0].name]}", child)
        else:
            yield from _named_leaves(name + jax.tree_util.keystr(path), child)


def _arrays(root: str, tree: Any) -> Arrays:
    return {name: plain_array(leaf) for name, leaf in _named_leaves(root, tree)}


def snapshot(state: Any, knowledge: Knowledge, start: Knowledge) -> Arrays:
    """The agent's state, and the parts of its knowledge that have changed since the `start`."""
    before, now = _arrays("knowledge", start), _arrays("knowledge", knowledge)
    changed = {name: array for name, array in now.items() if not np.array_equal(array, before[name])}
    return _arrays("agent", state) | changed


def restored(arrays: Arrays, state: Any, start: Knowledge) -> tuple[Any, Knowledge]:
    """The state and the knowledge in a snapshot, given those of a new run."""
    own = _arrays("agent", state)
    blank = own | _arrays("knowledge", start)
    for name in sorted(own.keys() | arrays.keys()):
        saved, new = (name in side and (side[name].shape, side[name].dtype) for side in (arrays, blank))
        if saved != new:
            raise ValueError(f"The saved state does not fit the agent as it is now written: '{name}' differs.")
    leaves, layout = jax.tree.flatten((state, start))
    filled = [
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if is_key(leaf) else array  # type: ignore[arg-type]
        for leaf, array in zip(leaves, (blank | arrays).values(), strict=True)
    ]
    return jax.device_put(jax.tree.unflatten(layout, filled))
