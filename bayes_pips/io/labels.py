"""States and actions as files and command lines spell them."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

Start = ArrayLike | Hashable | Mapping[Any, float]

# Programs write 1.2e5 or 12e+04. With neither the point nor the sign, as in 12E4, it is a code.
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d{0,99})([eE][+-]\d\d?)?|((0|[1-9]\d{0,99})\.\d*|\.\d+)([eE][+-]?\d\d?)?)")
_ZERO_PADDED = re.compile(r"0\d+")


@lru_cache(4096)
def parse_label(text: str) -> int | float | str:
    """The number that `text` spells, so that 1, +1 and 1.0 are one label, or else the text itself."""
    plain = text.replace("−", "-")
    if not _NUMBER.fullmatch(plain):
        return unicodedata.normalize("NFC", text)
    value = Decimal(plain)
    return int(value) if value == int(value) else float(value)


def are_codes(column: Sequence[str]) -> bool:
    """Whether a column's distinct texts hold one number in two forms that no program mixes, such as 1.1 and 1.10."""
    parsed = (parse_label(text) for text in column if not text.lstrip("+-−").isdigit())
    numbers = [label for label in parsed if not isinstance(label, str)]
    return len(set(numbers)) < len(numbers)


def index_labels(texts: Sequence[str], codes: bool = False) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    """Each text's index among the distinct labels, and those labels: numbers in order, then text."""
    parsed = [parse_label(text) for text in texts]
    fractions = [label for label in parsed if isinstance(label, float)]
    if codes or len(set(fractions)) < len(fractions):
        parsed = [label if isinstance(label, str) else text for text, label in zip(texts, parsed, strict=True)]
    elif any(_ZERO_PADDED.fullmatch(text) for text in texts):
        # Among codes such as 00 and 01, 10 is a code too.
        parsed = [str(label) for label in parsed]
    labels = tuple(sorted(set(parsed), key=lambda label: (isinstance(label, str), label)))
    position = {label: index for index, label in enumerate(labels)}
    return np.array([position[label] for label in parsed], int), labels


def match_labels(
    texts: Sequence[str], labels: Sequence[Hashable], codes: bool = False
) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    """Each text's index among the given labels, or -1, and those labels. Codes must be spelled exactly."""
    exact, parsed = _lookups(tuple(map(str, labels)))
    parsed = {} if codes else parsed
    indices = [exact[text] if text in exact else parsed.get(parse_label(text), -1) for text in texts]
    return np.array(indices, int), tuple(labels)


@lru_cache(8)
def _lookups(spellings: tuple[str, ...]) -> tuple[dict[str, int], dict[Hashable, int]]:
    exact = {spelling.strip(): index for index, spelling in enumerate(spellings)}
    if len(exact) < len(spellings):
        raise ValueError(
            f"Two of the labels {listing(spellings)} are spelled alike, so a table cannot tell them apart."
        )
    return exact, {} if are_codes(list(exact)) else {parse_label(spelling): index for spelling, index in exact.items()}


def label_finder(labels: Sequence[Hashable]) -> Callable[[Any], int]:
    """A function that gives the index of a label or of its text, or -1."""
    position, spellings = {label: index for index, label in enumerate(labels)}, tuple(map(str, labels))
    by_text = cache(lambda: _lookups(spellings))

    def find(label: Any) -> int:
        if label in position:
            return position[label]
        (exact, parsed), text = by_text(), str(label).strip()
        return exact[text] if text in exact else parsed.get(parse_label(text), -1)

    return lambda label: find(label) if pd.api.types.is_hashable(label) else -1


def lookalikes(labels: Sequence[Hashable]) -> list[Hashable]:
    """The first two labels that differ only in case, spacing, width or a final stop, if there are any."""
    seen: dict[str, Hashable] = {}
    for label in labels:
        if isinstance(label, str):
            plain = "".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
            if seen.setdefault(plain, label) != label:
                return [seen[plain], label]
    return []


def find_state(keyword: str, state: Any, labels: Sequence[Hashable]) -> int:
    """The index of a state that is given as its label or as the text of its label."""
    for spelling in (state, parse_label(str(state).strip()), str(state)):
        if spelling in labels:
            return labels.index(spelling)
    raise ValueError(f"{keyword} names {state!r}, which is not a state. The states are {listing(labels)}.")


def state_mask(keyword: str, states: Iterable[Hashable] | Hashable, labels: Sequence[Hashable]) -> np.ndarray:
    """True for the named states, or for the one named state."""
    if states is None:
        states = []
    named = states if isinstance(states, Iterable) and not isinstance(states, str) else [states]
    mask = np.zeros(len(labels), bool)
    for state in named:
        if isinstance(state, bool | np.bool_):
            raise ValueError(f"{keyword} must list states by their labels, not as true and false.")
        mask[find_state(keyword, state, labels)] = True
    return mask


def start_weights(initial: Start | None, labels: Sequence[Hashable]) -> np.ndarray:
    """Start probabilities from a label, a mapping from labels or a vector. None is the state labelled 0."""
    if initial is None:
        if 0 not in labels:
            raise ValueError(
                f"No state is labelled 0, so say where episodes start: set initial to one of "
                f"{listing(labels)}, or to a distribution."
            )
        initial = 0
    if isinstance(initial, Mapping | pd.Series):
        chances = list(initial.items())
    elif np.ndim(initial) == 0:  # type: ignore[arg-type]
        chances = [(np.asarray(initial).item(), 1.0)]
    else:
        return np.asarray(initial, dtype=float)
    weights = np.zeros(len(labels))
    for state, chance in chances:
        weights[find_state("initial", state, labels)] += chance
    return weights


def listing(names: Sequence[Hashable], limit: int = 12) -> str:
    return ", ".join(map(repr, names[:limit])) + ", ..." * (len(names) > limit)
