"""One column of a table, held as numbers or as text."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_pips.io.labels import parse_label

_FLAG_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
# A live study sends one episode at a time, and on so few rows plain Python beats the libraries' set-up.
_SHORT = 64
_EXACT_FLOATS = 2**53


class Column:
    """`values` are a NumPy array of numbers, with NaN for an empty cell, or an Arrow array of trimmed text.

    Row i holds `texts[codes[i]]`, so each distinct text is parsed once however long the table is.
    """

    def __init__(self, name: str, values: np.ndarray | pa.ChunkedArray) -> None:
        self.name, self.values = name, values
        self.numeric = isinstance(values, np.ndarray)

    @classmethod
    def of(cls, name: str, values: Any) -> "Column":
        """From a Series, an array, a list or an Arrow column."""
        if isinstance(values, pa.ChunkedArray):
            if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
                return cls(name, pc.utf8_trim_whitespace(values.fill_null("")))
            values = values.to_pandas(integer_object_nulls=True)
        elif not isinstance(values, pd.Series) and not _holds_numbers(values):
            numbers = all(isinstance(value, int | float | np.number | np.bool_) for value in values)
            array = np.asarray(values) if numbers else None
            # NumPy holds whole numbers as floats if they are of mixed types, and large ones then merge.
            exact = array is not None and (array.dtype.kind in "biu" or not (abs(array) >= _EXACT_FLOATS).any())
            values = array if exact else pd.Series(list(values), dtype=object)
        if _holds_numbers(values):
            return cls(name, values if isinstance(values, np.ndarray) else values.to_numpy())
        if isinstance(values.dtype, pd.StringDtype):
            return cls.of(name, pa.chunked_array(pa.table({name: values})[0]))
        if pd.api.types.is_float_dtype(values.dtype):
            return cls(name, values.to_numpy(float, na_value=np.nan))
        try:
            codes, distinct = pd.factorize(values)
        except TypeError:  # Lists and arrays cannot be hashed.
            codes, distinct = pd.factorize(values.map(_spelled, na_action="ignore"))
        return cls.coded(name, [_spelled(value).strip() for value in distinct.tolist()], codes)

    @classmethod
    def coded(cls, name: str, texts: Sequence[str], codes: np.ndarray) -> "Column":
        """Row i holds `texts[codes[i]]`, or is empty if its code is -1."""
        return cls(name, pa.chunked_array([[*texts, ""]], pa.string()).take(np.where(codes < 0, len(texts), codes)))

    @classmethod
    def stacked(cls, name: str, columns: Sequence["Column"]) -> "Column":
        """The columns' rows, one column after another."""
        if all(column.numeric and column.values.dtype == columns[0].values.dtype for column in columns):
            return cls(name, np.concatenate([column.values for column in columns]))
        return cls(name, pa.chunked_array([chunk for column in columns for chunk in column.as_text().chunks]))

    def as_text(self) -> pa.ChunkedArray:
        return pa.chunked_array([self.texts], pa.string()).take(self.codes)

    def select(self, rows: np.ndarray) -> "Column":
        """The rows that a mask marks."""
        return self.take(np.flatnonzero(rows))

    def take(self, rows: np.ndarray) -> "Column":
        return Column(self.name, self.values.take(rows))

    def holds(self, texts: Collection[str]) -> np.ndarray:
        """True for the rows with one of these texts."""
        if not texts:
            return np.zeros(len(self.values), bool)
        return np.array([text in texts for text in self.texts], bool)[self.codes]

    def blanked(self, rows: np.ndarray) -> "Column":
        """With the cells that a mask marks made empty."""
        return Column(self.name, pc.if_else(rows, "", self.as_text()))

    def text(self, row: int) -> str:
        return _number_text(self.values[row].item()) if self.numeric else self.values[int(row)].as_py()

    @cached_property
    def _encoded(self) -> tuple[np.ndarray, Any]:
        if len(self.values) <= _SHORT:
            cells = map(_number_text, self.values.tolist()) if self.numeric else self.values.to_pylist()  # type: ignore[union-attr]
            seen: dict[str, int] = {}
            return np.array([seen.setdefault(cell, len(seen)) for cell in cells], int), list(seen)
        if self.numeric:
            return pd.factorize(self.values, use_na_sentinel=False)
        encoded = self.values.dictionary_encode().combine_chunks()  # type: ignore[union-attr]
        return encoded.indices.to_numpy(), encoded.dictionary

    @property
    def codes(self) -> np.ndarray:
        """Numbers the distinct cells in order of appearance."""
        return self._encoded[0]

    @cached_property
    def texts(self) -> list[str]:
        distinct = self._encoded[1]
        if isinstance(distinct, list):
            return distinct
        return list(map(_number_text, distinct.tolist())) if self.numeric else distinct.to_pylist()

    @cached_property
    def empty(self) -> np.ndarray:
        return self.values != self.values if self.numeric else pc.equal(self.values, "").to_numpy()

    @property
    def truth(self) -> np.ndarray:
        """1 for true, 0 for false and -1 for anything else."""
        if self.numeric:
            return np.where(self.values == 0, 0, np.where(self.values == 1, 1, -1))
        values = (_FLAG_WORDS.get(text.casefold(), parse_label(text.replace(",", "."))) for text in self.texts)
        return np.array([value if value in (0, 1) else -1 for value in values], np.int8)[self.codes]

    def plain_numbers(self, decimal: str) -> np.ndarray | None:
        """The values, or None unless every one is a plain decimal."""
        if self.numeric:
            return self.values.astype(float)
        values = self.values
        if decimal == ",":
            if pc.any(pc.match_substring(values, ".")).as_py():
                return None
            values = pc.replace_substring(values, ",", ".")
        try:
            return pc.cast(values, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            return None


def _holds_numbers(values: Any) -> bool:
    kind = getattr(values, "dtype", None)
    return isinstance(kind, np.dtype) and kind.kind in "biuf" and values.ndim == 1


def _number_text(value: float) -> str:
    return str(value) if value == value else ""


def _spelled(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
