"""Settings as JSON: to tell how two of them differ, and to make the package's own objects again without pickles."""

from dataclasses import fields, is_dataclass
from hashlib import sha256
from typing import Any

import jax
import numpy as np

from bayes_pips.experiments.records import mdp_arrays, rebuilt_mdp
from bayes_pips.experiments.schema import SETTINGS
from bayes_pips.io.archives import Arrays
from bayes_pips.io.results import FORMAT_VERSION
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.sparse import as_array

_STORED_AS = {setting.kind: name for name, setting in SETTINGS.items()}


def recipe(value: Any, arrays: Arrays | None = None, *, version: int = FORMAT_VERSION) -> Any:
    """An array is named by its digest, and put in `arrays`. The user's own code is named, and marked as "code".

    Format 1 held every table in full, so `version` says which files the digests are to be compared with.
    """
    if version == 1:
        value = as_array(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | range):
        return [recipe(entry, arrays, version=version) for entry in value]
    if isinstance(value, np.ndarray | jax.Array):
        array = np.asarray(value)
        digest = sha256(f"{array.dtype.str}{array.shape}".encode() + array.tobytes()).hexdigest()[:24]
        if arrays is not None:
            arrays[digest] = array
        return {"array": digest}
    if isinstance(value, MDP):
        parts = {"horizon": value.horizon, "states": value.labels.states, "actions": value.labels.actions}
        parts |= mdp_arrays(value, padded=version == 1)
        made = {"class": "MDP"}
    elif type(value) in _STORED_AS:
        made = {"class": _STORED_AS[type(value)]}
        parts = {stored: getattr(value, name) for name, stored in SETTINGS[made["class"]].fields.items()}
    elif is_dataclass(value) and not isinstance(value, type):
        parts = {part.name: getattr(value, part.name) for part in fields(value)}
        made = {"code": type(value).__name__}
    else:
        # The leaves of a dict or another pytree are arguments of compiled code, so its digest does not cover them.
        parts = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(value) if path}
        made = {"code": getattr(value, "__name__", type(value).__name__)}
    return made | {"fields": {name: recipe(part, arrays, version=version) for name, part in parts.items()}}


def code_in(made: Any) -> list[str]:
    """The names of the user's own classes and functions in a recipe."""
    if isinstance(made, dict):
        return [*([made["code"]] if "code" in made else []), *code_in(list(made.get("fields", {}).values()))]
    return [name for entry in made for name in code_in(entry)] if isinstance(made, list) else []


def rebuilt(made: Any, arrays: Arrays) -> Any:
    """The object that a recipe without code describes. Sequences come back as tuples.

    A setting that its class has gained since takes its default.
    """
    if not isinstance(made, dict):
        return tuple(rebuilt(entry, arrays) for entry in made) if isinstance(made, list) else made
    if "array" in made:
        return arrays[made["array"]]
    parts = {name: rebuilt(part, arrays) for name, part in made["fields"].items()}
    if made["class"] == "MDP":
        return rebuilt_mdp(**parts)
    if made["class"] not in SETTINGS:
        raise ValueError(f"This release of bayes-pips has no {made['class']}.")
    kind, names = SETTINGS[made["class"]]
    return kind(**{name: parts[stored] for name, stored in names.items() if stored in parts})


def differences(saved: Any, given: Any, name: str) -> list[str]:
    """A clause for each setting that differs. One that a user's class has gained since does not count."""
    if isinstance(saved, dict) and isinstance(given, dict) and "fields" in saved and _shown(saved) == _shown(given):
        old, new = saved["fields"], given.get("fields", {})
        return [clause for part in old if part in new for clause in differences(old[part], new[part], f"{name}.{part}")]
    if saved == given or repr(saved) == repr(given):
        return []
    before, now = _shown(saved), _shown(given)
    return [f"{name} has other values" if before == now else f"{name} was {before} and is now {now}"]


def _shown(made: Any) -> str:
    if isinstance(made, dict):
        return (made.get("class") or made.get("code") or "an array").lstrip("_")
    return "a long list" if len(repr(made)) > 60 else repr(made)
