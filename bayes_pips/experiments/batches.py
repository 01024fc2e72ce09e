"""Seeds as an array axis: how many go through the compiled loop together. A batch of one has no such axis."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.agents.psrl import PSRL
from bayes_pips.agents.ssr import SSR
from bayes_pips.agents.ucbvi import UCBVI
from bayes_pips.agents.uniform import Uniform
from bayes_pips.experiments.runs import bytes_of
from bayes_pips.inference.knowledge import Knowledge

# In a batch every seed pays for the branches that any takes, so only agents without branches gain from one. On a CPU
# each gains up to so many entries in a seed's counts. Past that, the arithmetic outweighs starting each operation.
_CPU_ENTRIES: dict[type[Agent], int] = {PSRL: 2**12, UCBVI: 2**17, SSR: 2**17, Uniform: 2**17}
# Twice as many gain under a tenth more, and leave cores idle sooner.
_CPU_BATCH = 8
# Along a longer or a shorter axis, XLA orders the arithmetic by the batch's size, which changes the last digit.
_AXIS_LENGTHS = range(2, 33)
_ACCELERATOR_BATCH, _ACCELERATOR_BYTES = 1024, 2**29


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def batch_of_seeds(agent: Agent, knowledge: Knowledge, seeds_a_thread: int | None) -> int:
    """The quickest size on this device. Without `seeds_a_thread`, seeds run alone."""
    # Data that are learnt beside the tally are a sampler's.
    if seeds_a_thread is None or type(agent) not in _CPU_ENTRIES or knowledge.learnt is not knowledge.tally:
        return 1
    if knowledge.structure.criterion.infinite:
        # A batch would wait for its longest episode.
        return 1
    if not _on_cpu():
        # Spare seeds cost little here, and one size for any number of them gives each the same arithmetic.
        return int(np.clip(_ACCELERATOR_BYTES // bytes_of(knowledge.tally), 1, _ACCELERATOR_BATCH))
    counts = knowledge.tally.counts
    gains = counts.size <= _CPU_ENTRIES[type(agent)] and all(length in _AXIS_LENGTHS for length in counts.shape)
    return _CPU_BATCH if gains and seeds_a_thread >= _CPU_BATCH else 1


def stacked(by_seed: Sequence[Any]) -> Any:
    return by_seed[0] if len(by_seed) == 1 else jax.tree.map(lambda *leaves: np.stack(leaves), *by_seed)


def unstacked(tree: Any, size: int) -> list[Any]:
    if size == 1:
        return [tree]
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, own) for own in zip(*map(np.asarray, leaves), strict=True)] or [tree] * size
