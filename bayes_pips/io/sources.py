"""Named columns from delimited text, Parquet, NumPy archives, data frames and plain Python."""

import codecs
import csv
import io
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from bayes_pips.io.cells import Column
from bayes_pips.io.columns import Schema
from bayes_pips.io.labels import parse_label
from bayes_pips.io.npz import read_arrays
from bayes_pips.memory import require_memory

Source: TypeAlias = str | PathLike[str] | pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]

TOO_WIDE = "Name every column in the header, and put quotes around values that hold the delimiter."
_DELIMITERS = ",;\t|"
# What reading a log takes at its peak, as benchmarks/memory_limits.py measures it.
_BYTES_A_CELL = 36
_HEADER_SEARCH_LINES = 100
_OTHER_TEXT = (".json", ".jsonl", ".ndjson", ".xml", ".html", ".yaml", ".yml", ".pdf")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CONTROL_BYTES = re.compile(rb"[\x01-\x08\x0e-\x19]")


class Sheet(NamedTuple):
    """Every column, the number that a spreadsheet would give the first row, and the delimiter.

    An array with several columns has its first among the `columns`, and all of them in `arrays`, under its name.
    """

    columns: list[Column]
    first_row: int = 1
    delimiter: str = ","
    arrays: Mapping[str, list[Column]] = {}


def read_sheet(source: Source, schema: Schema, encoding: str) -> Sheet:
    if isinstance(source, str | PathLike):
        path = Path(source)
        if path.suffix.lower() == ".npz":
            source = _read_archive(path, schema)
        elif path.suffix.lower() in (".parquet", ".pq") or _begins_as_parquet(path):
            source = _read_parquet(path)
        else:
            try:
                return _read_text(path, schema, encoding)
            except ValueError:
                _refuse_other_formats(path, encoding)
                raise
    elif hasattr(source, "__arrow_c_stream__") and not isinstance(source, pd.DataFrame | pd.Series):
        source = pa.table(source).to_pandas(integer_object_nulls=True)
    elif isinstance(source, Sequence) and all(isinstance(record, Mapping) for record in source):
        records: Sequence[Any] = source
        names = dict.fromkeys(name for record in records for name in record)
        source = {name: [record.get(name) for record in records] for name in names}
    if isinstance(source, pd.DataFrame):
        # A named index, such as (episode, step), holds columns too.
        if levels := [name for name in source.index.names if name is not None and name not in source.columns]:
            source = source.reset_index(levels)
    elif not isinstance(source, Mapping):
        raise ValueError(
            "A table must be a file's path, a data frame, a dict of columns or a list of dicts, "
            f"not {type(source).__name__}."
        )
    elif len(lengths := set(map(_length, source.values()))) > 1 or None in lengths:
        raise ValueError("The columns of a table must be lists or arrays, all of one length.")
    columns, arrays = [], {}
    for name, cells in source.items():
        if getattr(cells, "ndim", 1) == 2 and cells.shape[1]:
            cells, *others = parts = np.asarray(cells).T
            if others:
                arrays[str(name)] = [Column.of(f"{name}[{position}]", part) for position, part in enumerate(parts)]
        columns.append(Column.of(str(name), cells))
    return Sheet(columns, arrays=arrays)


def _length(cells: Any) -> int | None:
    sized = hasattr(cells, "__len__") and getattr(cells, "ndim", 1) > 0
    return len(cells) if sized and not isinstance(cells, str | Mapping) else None


def _read_archive(path: Path, schema: Schema) -> dict[str, np.ndarray]:
    """The arrays without a role may have any shape, so zeros stand in for them."""
    arrays, unused = read_arrays(path, schema, by_name=True)
    return arrays | dict.fromkeys(unused, np.zeros(_length(next(iter(arrays.values()))) or 0, bool))


def _begins_as_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"


def _refuse_other_formats(path: Path, encoding: str) -> None:
    """Why a file that could not be read is no delimited text at all, if it is not."""
    with pa.input_stream(path) as file:
        start = file.read(4096)
    # Text in these encodings is full of control bytes.
    wide = start.startswith(_BYTE_ORDER_MARKS) or codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    if path.suffix.lower() in _OTHER_TEXT or (not wide and _CONTROL_BYTES.search(start)):
        raise ValueError(
            f"{path.name} is in a format that is not supported here. Save it as CSV or Parquet, or read it with "
            "pandas and pass the data frame."
        ) from None


def _require_room(path: Path, cells: float) -> None:
    require_memory(_BYTES_A_CELL * cells, f"Reading {path.name}", "Use a smaller table.")


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        dataset = pyarrow.parquet.ParquetDataset(path)
        cells = sum(fragment.count_rows() for fragment in dataset.fragments) * len(dataset.schema)
        _require_room(path, cells)
        return dataset.read_pandas().to_pandas(integer_object_nulls=True)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path.name} is not a whole Parquet file: {error}") from error


def _read_text(path: Path, schema: Schema, encoding: str) -> Sheet:
    def opened() -> io.TextIOWrapper:
        return io.TextIOWrapper(pa.input_stream(path), encoding)

    try:
        with opened() as file:
            header, delimiter, names = _find_header(head := list(islice(file, _HEADER_SEARCH_LINES)), schema)
        _require_room(path, len(names) * len(head) * path.stat().st_size / sum(map(len, head)))
        cells = _parse_regular(path, delimiter, len(names), encoding) if header == 0 else None
        if cells is None:
            # A spare column takes a trailing delimiter, and shows rows that are wider than the header.
            names.append("")
            with opened() as file:
                frame = pd.read_csv(
                    file,
                    sep=delimiter,
                    names=range(len(names)),
                    skiprows=header,
                    dtype="string[pyarrow]",
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                )
            cells = pa.Table.from_pandas(frame, preserve_index=False)
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} has another encoding than {encoding}. Save it as CSV UTF-8, or pass encoding=."
        ) from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path.name} is not a regular table ({str(error).strip()}). {TOO_WIDE}") from error
    return Sheet([Column.of(name, cells[at][1:]) for at, name in enumerate(names)], header + 2, delimiter)


def _parse_regular(path: Path, delimiter: str, width: int, encoding: str) -> pa.Table | None:
    """Arrow's parser is several times faster than pandas's, but takes no ragged rows and no space before a quote."""
    names = list(map(str, range(width)))
    try:
        cells = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=names, encoding="utf8" if encoding == "utf-8-sig" else encoding),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    # An unclosed quote swallows the lines after it, which only pandas reports.
    doubtful = any(pc.any(pc.starts_with(column, " ")).as_py() for column in cells) or "\n" in cells[-1][-1].as_py()
    return None if doubtful else cells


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
