"""NumPyro's `scan` as a plain loop, so that each of its steps has sites like any other."""

import re
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.primitives import Messenger

_STEP = re.compile(r"(.+)\[step (\d+)\]")


class _Step(Messenger):
    """Gives the sites of one step names of their own, and notes their values under the plain names."""

    def __init__(self, index: int, values: dict[str, dict[int, Any]]) -> None:
        super().__init__()
        self._index, self._values, self._names = index, values, dict[str, str]()

    def process_message(self, msg: Any) -> None:
        if msg["type"] in ("sample", "deterministic"):
            name, msg["name"] = msg["name"], f"{msg['name']}[step {self._index}]"
            self._names[msg["name"]] = name

    def postprocess_message(self, msg: Any) -> None:
        if msg["type"] in ("sample", "deterministic") and not msg.get("is_observed"):
            self._values[self._names[msg["name"]]][self._index] = msg["value"]


class Unrolled(Messenger):
    """Runs each `scan` step by step. Its sites also come stacked, under their own names, as deterministic ones."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)

    def process_message(self, msg: Any) -> None:
        if msg["type"] != "control_flow":
            return
        if msg["fn"].__name__ != "scan_wrapper":
            raise ValueError("The prior uses NumPyro's cond. Sample the sites of both branches, and use jnp.where.")
        body, carry, inputs, length, reverse = msg["args"]
        length = len(jax.tree.leaves(inputs)[0]) if length is None else length
        values: dict[str, dict[int, Any]] = defaultdict(dict)
        outputs = {}
        for index in range(length)[:: -1 if reverse else 1]:
            with _Step(index, values):
                carry, outputs[index] = body(carry, jax.tree.map(lambda each, at=index: jnp.asarray(each)[at], inputs))
        for name, by_step in values.items():
            numpyro.deterministic(name, _stacked(by_step))
        # This is the form in which `scan` expects its result, here with no sites left to replay.
        msg["value"], msg["stop"] = ((length, None, carry), (SimpleNamespace(trace={}), _stacked(outputs))), True


def _stacked(by_step: dict[int, Any], axis: int = 0, xp: Any = jnp) -> Any:
    return jax.tree.map(lambda *steps: xp.stack(steps, axis), *(by_step[index] for index in sorted(by_step)))


def with_steps_joined(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Draws of sites, with those of a `scan` under their own names, as NumPyro gives them."""
    joined, steps = {}, defaultdict[str, dict[int, Any]](dict)
    for name, values in draws.items():
        if step := _STEP.fullmatch(name):
            steps[step[1]][int(step[2])] = values
        else:
            joined[name] = values
    return (
        with_steps_joined({name: _stacked(each, 1, np) for name, each in steps.items()} | joined) if steps else joined
    )
