"""Matching the names in a file to the roles that a reader needs."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from bayes_pips.io.labels import listing

COSTS = "cost costs"


@lru_cache(1024)
def plain(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", re.sub("['’′]", "prime", name.casefold()))


def part_role(role: str, position: int) -> str:
    """The key for one of several columns that share a role. The first has the role's own."""
    return f"{role}\0{position}" if position else role


def costs_as_rewards(columns: Mapping[str, Any] | None, role: str = "reward") -> dict[str, Any]:
    """The user's names, with that of the costs under the rewards' `role`."""
    renamed = {role if key in COSTS.split() else key: names for key, names in (columns or {}).items()}
    if len(renamed) < len(columns or {}):
        raise ValueError("columns names both a reward and a cost. Give one.")
    return renamed


def holds_costs(columns: Mapping[str, Any] | None, name: str, role: str = "reward") -> bool:
    """Whether the column that was found for the rewards' `role` is to be minimised."""
    given, named_cost = (columns or {}).keys(), plain(name) in COSTS.split()
    if named_cost and role in given:
        warnings.warn(f"{name!r} is maximised, as a reward. To minimise it, leave it out of columns.", stacklevel=4)
    return not given.isdisjoint(COSTS.split()) or (named_cost and given.isdisjoint((role, "successes")))


class MissingColumnError(ValueError):
    """The table has no column for these `roles`."""

    def __init__(self, message: str, roles: Collection[str] = ()) -> None:
        super().__init__(message)
        self.roles = roles


@dataclass(frozen=True)
class Schema:
    """The roles that a reader fills, each with its other spellings, separated by spaces.

    Names match whatever their case, spaces and punctuation. `columns` maps a role to the user's own name
    for it, and the names in `ignore` fill no role. A role whose spellings are None is filled only by `columns`.
    The roles in `several` may have a tuple of names. Spellings after a | count only if none before it is found.
    """

    required: Mapping[str, str]
    optional: Mapping[str, str | None]
    columns: Mapping[str, Any]
    ignore: Collection[str] = ()
    noun: str = "column"
    several: Collection[str] = ()
    _matches: dict[tuple[str, ...], dict[str, int]] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        roles = [*self.required, *self.optional]
        if not set(self.columns) <= set(roles):
            raise ValueError(
                f"The keys of columns must be among {listing(roles)}, and its values the names in the file, "
                f"not {dict(self.columns)}."
            )
        for role, names in self.columns.items():
            several = role in self.several and isinstance(names, tuple) and len(names) > 0
            if not all(isinstance(name, str) for name in (names if several else [names])):
                wide = " For one row for each subject, give action a list too." * bool(self.several)
                raise ValueError(f"columns must give {role} the name of a {self.noun}, not {names!r}.{wide}")
        if isinstance(self.ignore, str):
            object.__setattr__(self, "ignore", [self.ignore])

    @cached_property
    def _named(self) -> dict[str, str]:
        return {
            part_role(role, position): name
            for role, names in self.columns.items()
            for position, name in enumerate([names] if isinstance(names, str) else names)
        }

    def candidates(self, names: Sequence[str]) -> dict[str, list[int]]:
        """For each role, the positions of the names that could fill it."""
        taken = {plain(name) for name in (*self._named.values(), *self.ignore)}
        found = {}
        for role, spellings in {**dict.fromkeys(self._named), **self.required, **self.optional}.items():
            own, usual = self._named.get(role), "" if spellings is None else f"{role} {spellings}"
            found[role] = [position for position, name in enumerate(names) if name == own]
            for wanted in (
                [{plain(own)}] if own else (set(map(plain, part.split())) - taken for part in usual.split("|"))
            ):
                found[role] = found[role] or [position for position, name in enumerate(names) if plain(name) in wanted]
        return found

    def match(self, names: Sequence[str]) -> dict[str, int]:
        """The position of the one name that fills each role."""
        if (header := tuple(names)) not in self._matches:
            self._matches[header] = self._match(names)
        return self._matches[header]

    def _match(self, names: Sequence[str]) -> dict[str, int]:
        found = self.candidates(names)
        missing = [key for key in dict.fromkeys([*self.required, *self._named]) if not found[key]]
        if missing:
            roles = list(dict.fromkeys(key.partition("\0")[0] for key in missing))
            own = [self._named[key] for key in missing if self._named.get(key, key) != key]
            example = ", ".join(f"{role!r}: ..." for role in roles)
            raise MissingColumnError(
                f"Found no {self.noun} for {', '.join(roles)}{f', called {listing(own)},' * bool(own)} among "
                f"{listing(names)}. Add what is missing, or give its name with columns={{{example}}}."
                + " For costs to minimise, write 'cost' there."
                * any(COSTS in self.required.get(role, "") for role in roles),
                roles,
            )
        for role, positions in found.items():
            if len(positions) > 1:
                raise ValueError(
                    f"The {self.noun}s {listing([names[position] for position in positions])} could each be "
                    f"{role}. Choose one with columns={{{role!r}: ...}}, or rename the others."
                )
        matched = {role: positions[0] for role, positions in found.items() if positions}
        if len(set(matched.values())) < len(matched):
            raise ValueError(f"columns gives two roles to one {self.noun}: {dict(self.columns)}.")
        return matched

    def unused(self, names: Sequence[str]) -> list[int]:
        """The positions of the names that fill no role and that the user has not set aside."""
        used, ignored = self.match(names).values(), {"", *map(plain, self.ignore)}
        return [at for at, name in enumerate(names) if at not in used and plain(name) not in ignored]

    def warn_unused(self, names: Sequence[str], hint: str = "") -> None:
        """Say what was left out, since a discount or a start distribution would change the answer."""
        if names:
            warnings.warn(
                f"These {self.noun}s are not used: {listing(names)}. Give one a role with columns=, "
                f"or confirm with ignore={list(names)}.{hint}",
                stacklevel=3,
            )
