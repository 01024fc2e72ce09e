"""A table's columns by role, as labels, numbers and flags, with faults reported by row."""

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, count, takewhile

import numpy as np

from bayes_pips.io.cells import Column
from bayes_pips.io.columns import Schema, part_role
from bayes_pips.io.labels import are_codes, index_labels, listing, match_labels
from bayes_pips.io.numbers import evident_decimal_mark, is_ambiguous, parse_number
from bayes_pips.io.sources import TOO_WIDE, Source, read_sheet

_WHOLE_WITH_COMMA = re.compile(r"[+−-]?\d+,0+")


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

    def parts(self, role: str) -> list[str]:
        """The keys of the columns that share a role."""
        return list(takewhile(self.__contains__, (part_role(role, position) for position in count())))

    @property
    def counts(self) -> np.ndarray:
        """How many rows each stands for, once `counts.counted` has checked them."""
        return self.columns["count"].values if "count" in self else np.broadcast_to(1.0, len(self.rows))

    def refuse(self, role: str, faulty: np.ndarray, fault: str) -> None:
        """Raise for the first faulty row, if there is one."""
        if faulty.any():
            _refuse(self.columns[role], self.rows, faulty, fault)

    def select(self, rows: np.ndarray) -> "Table":
        """The rows that a mask marks."""
        return self.take(np.flatnonzero(rows))

    def take(self, rows: np.ndarray) -> "Table":
        columns = {role: column.take(rows) for role, column in self.columns.items()}
        return replace(
            self, columns=columns, unused=[column.take(rows) for column in self.unused], rows=self.rows[rows]
        )

    def labels(
        self, *roles: str, among: Sequence[Hashable] | None = None, optional: Collection[str] = ()
    ) -> tuple[list[np.ndarray], tuple[Hashable, ...]]:
        """Indices for columns that share their labels, and those labels, which may be given as `among`.

        An empty cell of an `optional` role has the index -1.
        """
        texts = list(dict.fromkeys(text for role in roles for text in self.columns[role].texts if text))
        spellings = _without_decimal_commas(texts)
        spelled = dict(zip(texts, spellings, strict=True))
        codes = any(are_codes([spelled[text] for text in self.columns[role].texts if text]) for role in roles)
        indices, labels = index_labels(spellings, codes) if among is None else match_labels(spellings, among, codes)
        position = {"": -1, **dict(zip(texts, indices.tolist(), strict=True))}
        found = []
        for role in roles:
            column = self.columns[role]
            distinct = [position[text] for text in column.texts]
            found.append(np.array(distinct, np.int32)[column.codes])
            if -1 in distinct:
                self.refuse(role, column.empty & (role not in optional), "Every row needs a label there.")
                self.refuse(role, (found[-1] < 0) & ~column.empty, f"It must be one of {listing(labels)}.")
        return found, labels

    def numbers(self, *roles: str, finite: bool = True) -> list[np.ndarray]:
        """Numbers. Columns read together settle each other's decimal mark."""
        texts = chain.from_iterable(_texts_from_the_top(self.columns[role]) for role in roles)
        decimal = self.decimal or evident_decimal_mark(texts)
        return [self._numbers(role, decimal, finite) for role in roles]

    def _numbers(self, role: str, decimal: str | None, finite: bool) -> np.ndarray:
        column, mark = self.columns[role], decimal or "."
        if decimal is None and not column.numeric:
            usual = self.usual_decimal
            unclear = np.array([is_ambiguous(text) and not (usual and usual in text) for text in column.texts], bool)
            fault = "Its mark could be decimal or could group thousands. Pass decimal='.' or decimal=','."
            self.refuse(role, unclear[column.codes], fault)
        values = column.plain_numbers(mark)
        if values is None:
            values = np.array([parse_number(text, mark) for text in column.texts])[column.codes]
        faulty = ~np.isfinite(values)
        if not finite and faulty.any():
            spelled = np.array([text.casefold().lstrip("+-−") in ("nan", "inf", "infinity") for text in column.texts])
            faulty &= ~spelled[column.codes]
        self.refuse(role, faulty, f"It must be a finite number, with {mark!r} as decimal mark.")
        return values

    def whole_numbers(self, role: str) -> np.ndarray:
        column = self.columns[role]
        if column.numeric and column.values.dtype.kind == "i":
            return column.values.astype(np.int64)
        (values,) = self.numbers(role)
        self.refuse(role, (values != np.floor(values)) | (np.abs(values) > 2**53), "It must be a whole number.")
        return values.astype(np.int64)

    def flags(self, role: str) -> np.ndarray:
        column = self.columns[role]
        if column.numeric and column.values.dtype == bool:
            return column.values.copy()
        truth = column.truth
        self.refuse(role, truth < 0, "It must be true or false, or 1 or 0.")
        return truth == 1


def _texts_from_the_top(column: Column) -> Iterator[str]:
    """The first rows usually settle the decimal mark, which saves listing a million distinct rewards."""
    if not column.numeric:
        yield from column.values[:100].to_pylist()  # type: ignore[union-attr]
        yield from column.texts


def _without_decimal_commas(texts: list[str]) -> list[str]:
    """A column of whole numbers with a gap is saved as decimals, so 3 in one column may be 3,0 in another."""
    if all(_WHOLE_WITH_COMMA.fullmatch(text) and not is_ambiguous(text) for text in texts if "," in text):
        return [text.replace(",", ".") for text in texts]
    return texts


def _refuse(column: Column, rows: np.ndarray, faulty: np.ndarray, fault: str) -> None:
    first = int(faulty.argmax())
    text = column.text(first)
    place = f"column {column.name!r}" if column.name else "a column without a name"
    raise ValueError(f"In row {rows[first]}, {place} {f'holds {text!r}' if text else 'is empty'}. {fault}")


def read_table(source: Source, schema: Schema, *, decimal: str | None = None, encoding: str = "utf-8-sig") -> Table:
    """Read delimited text, Parquet, .npz, a data frame, or dicts of columns or rows, less titles and empty rows."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    columns, first_row, delimiter, arrays = read_sheet(source, schema, encoding)
    names = [column.name for column in columns]
    roles = schema.match(names)
    parts: dict[str, Column] = {}
    for role, name in ((role, names[position]) for role, position in roles.items() if names[position] in arrays):
        if role not in schema.several or part_role(role, 1) in roles:
            raise ValueError(f"The array {name!r} has {len(arrays[name])} columns, where one is needed.")
        parts |= {part_role(role, position): column for position, column in enumerate(arrays[name])}
    blank = columns[0].empty
    if blank.any():
        blank = reduce(np.logical_and, (column.empty for column in (*columns, *parts.values())))
        parts = {role: column.select(~blank) for role, column in parts.items()}
        columns = [column.select(~blank) for column in columns]
    rows = first_row + np.flatnonzero(~blank)
    if not len(rows):
        raise ValueError("The table has a header but no rows.")
    last_named = max(position for position, name in enumerate(names) if name)
    for column in columns[last_named + 1 :]:
        if not column.empty.all():
            _refuse(column, rows, ~column.empty, TOO_WIDE)
    others = schema.unused(names) if len(roles) < len(names) else []
    return Table(
        {role: columns[position] for role, position in roles.items()} | parts,
        [columns[position] for position in others if not columns[position].empty.all()],
        rows,
        decimal,
        # Semicolons are the delimiter of the locales in which 1.234 is above a thousand.
        None if delimiter == ";" else ".",
    )
