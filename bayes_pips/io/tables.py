"""Delimited text and data frames as named columns, with faults reported by row."""

import csv
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_pips.checks import require_memory
from bayes_pips.io.columns import Schema
from bayes_pips.io.labels import index_labels, parse_label
from bayes_pips.io.numbers import evident_decimal_mark, is_ambiguous, parse_number

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_FLAG_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}


class Column(NamedTuple):
    """Row i holds `texts[codes[i]]`, so each distinct text is parsed once however long the table is."""

    name: str
    codes: np.ndarray
    texts: list[str]

    @classmethod
    def of(cls, name: str, values: pd.Series) -> "Column":
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        texts = distinct.astype(object).where(distinct.notna(), "").tolist()
        return cls(name, codes, [str(text).strip() for text in texts])

    def select(self, rows: np.ndarray) -> "Column":
        codes, kept = pd.factorize(self.codes[rows])
        return Column(self.name, codes, [self.texts[code] for code in kept.tolist()])

    @property
    def empty(self) -> np.ndarray:
        return np.array([not text for text in self.texts], bool)[self.codes]

    @property
    def truth(self) -> np.ndarray:
        """1 for true, 0 for false and -1 for anything else."""
        values = (_FLAG_WORDS.get(text.casefold(), parse_label(text)) for text in self.texts)
        return np.array([value if value in (0, 1) else -1 for value in values], np.int8)[self.codes]


@dataclass(frozen=True, eq=False)
class Table:
    """Columns by role. `rows` numbers each row as a spreadsheet would, and `unused` holds the other columns.

    `decimal` is the user's decimal mark. `usual_decimal` applies if neither they nor the numbers settle it.
    """

    columns: dict[str, Column]
    unused: list[Column]
    rows: np.ndarray
    decimal: str | None
    usual_decimal: str | None

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def refuse(self, role: str, faulty: np.ndarray, fault: str) -> None:
        """Raise for the first faulty row, if there is one."""
        if faulty.any():
            _refuse(self.columns[role], self.rows, faulty, fault)

    def labels(self, *roles: str) -> tuple[list[np.ndarray], tuple[Hashable, ...]]:
        """Indices for columns that share their labels, and those labels."""
        columns = [self.columns[role] for role in roles]
        for role, column in zip(roles, columns, strict=True):
            self.refuse(role, column.empty, "Every row needs a label there.")
        indices, labels = index_labels([text for column in columns for text in column.texts])
        parts = np.split(indices, np.cumsum([len(column.texts) for column in columns[:-1]], dtype=int))
        return [part[column.codes] for part, column in zip(parts, columns, strict=True)], labels

    def numbers(self, *roles: str, finite: bool = True) -> list[np.ndarray]:
        """Numbers. Columns read together settle each other's decimal mark."""
        texts = chain.from_iterable(self.columns[role].texts for role in roles)
        decimal = self.decimal or evident_decimal_mark(texts)
        return [self._numbers(role, decimal, finite) for role in roles]

    def _numbers(self, role: str, decimal: str | None, finite: bool) -> np.ndarray:
        _, codes, texts = self.columns[role]
        if decimal is None:
            usual = self.usual_decimal
            unclear = np.array([is_ambiguous(text) and not (usual and usual in text) for text in texts])
            fault = "Its mark could be decimal or could group thousands. Pass decimal='.' or decimal=','."
            self.refuse(role, unclear[codes], fault)
        mark = decimal or "."
        values = _parse_numbers(texts, mark)
        faulty = ~np.isfinite(values)
        if not finite:
            faulty &= np.array([text.casefold().lstrip("+-") not in ("nan", "inf") for text in texts])
        self.refuse(role, faulty[codes], f"It must be a finite number, with {mark!r} as decimal mark.")
        return values[codes]

    def whole_numbers(self, role: str) -> np.ndarray:
        (values,) = self.numbers(role)
        self.refuse(role, (values % 1 != 0) | (np.abs(values) > 2**53), "It must be a whole number.")
        return values.astype(np.int64)

    def flags(self, role: str) -> np.ndarray:
        truth = self.columns[role].truth
        self.refuse(role, truth < 0, "It must be true or false, or 1 or 0.")
        return truth == 1


def _parse_numbers(texts: list[str], decimal: str) -> np.ndarray:
    if decimal == ".":
        try:
            return np.array(texts, dtype=float)
        except ValueError:
            pass  # Some are not plain decimals, so each is parsed by itself.
    return np.array([parse_number(text, decimal) for text in texts])


def _refuse(column: Column, rows: np.ndarray, faulty: np.ndarray, fault: str) -> None:
    first = faulty.argmax()
    text = column.texts[column.codes[first]]
    place = f"column {column.name!r}" if column.name else "a column without a name"
    raise ValueError(f"In row {rows[first]}, {place} {f'holds {text!r}' if text else 'is empty'}. {fault}")


def read_table(
    source: str | PathLike[str] | pd.DataFrame,
    schema: Schema,
    *,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Table:
    """Read a delimited text file or a data frame, leaving out titles and empty rows."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    if isinstance(source, pd.DataFrame):
        frame, names, first_row, delimiter = source, [str(name) for name in source.columns], 1, ","
    else:
        frame, names, first_row, delimiter = _read_text(Path(source), schema, encoding)
    columns = [Column.of(name, frame.iloc[:, position]) for position, name in enumerate(names)]
    roles = schema.match(names)
    filled = ~np.logical_and.reduce([column.empty for column in columns])
    if not filled.any():
        raise ValueError("The table has a header but no rows.")
    if not filled.all():
        columns = [column.select(filled) for column in columns]
    rows = first_row + np.flatnonzero(filled)
    last_named = max(position for position, name in enumerate(names) if name)
    for column in columns[last_named + 1 :]:
        if not column.empty.all():
            _refuse(column, rows, ~column.empty, _TOO_WIDE)
    return Table(
        {role: columns[position] for role, position in roles.items()},
        [columns[position] for position in schema.unused(names) if any(columns[position].texts)],
        rows,
        decimal,
        # Semicolons are the delimiter of the locales in which 1.234 is above a thousand.
        None if delimiter == ";" else ".",
    )


_TOO_WIDE = "Name every column in the header, and put quotes around values that hold the delimiter."


def _read_text(path: Path, schema: Schema, encoding: str) -> tuple[pd.DataFrame, list[str], int, str]:
    """The rows below the header, the header's names, the number of the first row, and the delimiter."""
    require_memory(20.0 * path.stat().st_size, f"Reading {path.name}", "Use a smaller table.")
    try:
        with path.open(encoding=encoding) as file:
            header, delimiter, names = _find_header(list(islice(file, _HEADER_SEARCH_LINES)), schema)
            # A spare column takes a trailing delimiter, and shows rows that are wider than the header.
            names.append("")
            file.seek(0)
            frame = pd.read_csv(
                file,
                sep=delimiter,
                names=range(len(names)),
                skiprows=header,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} has another encoding than {encoding}. Save it as CSV UTF-8, or pass encoding=."
        ) from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path.name} is not a regular table ({str(error).strip()}). {_TOO_WIDE}") from error
    return frame.iloc[1:], names, header + 2, delimiter


def _find_header(lines: Sequence[str], schema: Schema) -> tuple[int, str, list[str]]:
    """The index, delimiter and names of the first row that fills the most required roles."""
    records = [
        (index, delimiter, [field.strip() for field in fields])
        for delimiter in _DELIMITERS
        for index, fields in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if sum(map(bool, fields)) > 1
    ]
    if not records:
        raise ValueError("Found no header row with names separated by commas, semicolons, tabs or bars.")

    def merit(record: tuple[int, str, list[str]]) -> tuple[int, int]:
        found = schema.candidates(record[2])
        # A single match may be chance: a data row with an action called "a".
        roles = sum(bool(found[role]) for role in schema.required)
        return roles if roles > 1 else 0, len(record[2]) if roles <= 1 else 0

    header, delimiter, names = max(records, key=merit)
    schema.match(names)
    for index, separator, fields in records:
        as_wide = separator == delimiter and sum(map(bool, fields)) >= sum(map(bool, names))
        if index < header and as_wide and any(not isinstance(parse_label(field), str) for field in fields):
            raise ValueError(f"Row {index + 1} looks like data. Move the header (row {header + 1}) above it.")
    return header, delimiter, names
