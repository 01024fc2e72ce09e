"""Bringing a checkpoint or a study up to the current format."""

from typing import Any

import numpy as np

from bayes_pips.io.archives import Arrays, read_archive
from bayes_pips.io.files import FilePath

# The settings that format 2 added, with the values that say what format 1 did.
_ADDED_IN_2: dict[str, dict[str, Any]] = {
    "AdaHedge": {"bonus": "literal"},
    "Hedge": {"bonus": "literal"},
    "MDP": dict.fromkeys(["discount", "costs", "terminal_values"]),
    "Declarations": {"reward_bounds": None, "std_known": False},
}
_RENAMED_IN_2 = {"state/knowledge.coins": "state/knowledge.reward_prior"}


def read_current(path: FilePath, kind: str, *, header_only: bool = False) -> tuple[dict[str, Any], Arrays]:
    header, arrays = read_archive(path, kind, header_only=header_only)
    return _from_format_1(header, arrays, kind) if header["format_version"] == 1 else (header, arrays)


def _from_format_1(header: dict[str, Any], arrays: Arrays, kind: str) -> tuple[dict[str, Any], Arrays]:
    header = _with_added_settings(header)
    arrays = {_RENAMED_IN_2.get(name, name): array for name, array in arrays.items()}
    if kind == "study":
        return header | {"blocks": False}, arrays | dict.fromkeys(["tables", "saves"], np.zeros(0, np.int64))
    settings = header["settings"]
    if settings["prior"].get("fields", {}).get("reward_precision"):
        settings["prior"] = without_reward_range(settings["prior"])
    settings["code"] = settings["code"] and {"digest": settings["code"], "software": "format 1"}
    return header | {"began_in_format_1": True}, arrays


def without_reward_range(prior: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held where it cut the tails of a normal or a sampled prior, which is no setting of the user's."""
    kept = {name: part for name, part in prior["fields"].items() if name not in ("reward_low", "reward_high")}
    return prior | {"fields": kept}


def _with_added_settings(value: Any) -> Any:
    if not isinstance(value, dict):
        return [_with_added_settings(entry) for entry in value] if isinstance(value, list) else value
    value = {name: _with_added_settings(part) for name, part in value.items()}
    if "fields" in value:
        value["fields"] |= _ADDED_IN_2.get(value.get("class", ""), {})
    return value
