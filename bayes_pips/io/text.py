"""Keeping users' labels as text in terminals, notebooks and spreadsheets."""

import csv
from pathlib import Path

import pandas as pd

from bayes_pips.io.files import FilePath, replacing

EXPORTS = (".csv", ".tsv", ".json", ".parquet")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def printable(label: object) -> str:
    """A label with its control characters spelled out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(label))


def without_mathematics(html: str) -> str:
    """Notebooks typeset what lies between dollars or after a backslash, unless the marks are in separate elements."""
    for mark in "$\\":
        html = html.replace(mark, f"<span>{mark}</span>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


class TextFrame(pd.DataFrame):
    """A data frame whose labels a notebook does not typeset."""

    @property
    def _constructor(self) -> type["TextFrame"]:
        return TextFrame

    def _repr_html_(self) -> str | None:
        html = super()._repr_html_()
        return html and without_mathematics(html)


def require_exportable(path: Path) -> str:
    if path.suffix.lower() not in EXPORTS:
        raise ValueError(f"An export's name must end in {', '.join(EXPORTS)}, which {path.name} does not.")
    return path.suffix.lower()


def export(table: pd.DataFrame, path: FilePath) -> None:
    """In CSV and TSV, text that a spreadsheet would run as a formula gets a leading apostrophe."""
    suffix = require_exportable(Path(path))
    with replacing(path) as file:
        if suffix == ".json":
            file.write(table.to_json(orient="records", indent=2, force_ascii=False, double_precision=15).encode())
        elif suffix == ".parquet":
            # A Parquet column has one type, and labels may mix numbers with text.
            typed = table.astype({name: str for name in table if table[name].dtype == object})
            file.write(typed.to_parquet(index=False))
        else:
            file.write(_delimited(table, "," if suffix == ".csv" else "\t"))


def unprotected(text: str) -> str:
    """A cell's text without the apostrophe that `export` gives it."""
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_STARTS) else text


def _delimited(table: pd.DataFrame, separator: str) -> bytes:
    inert = table.astype(object).map(
        lambda cell: f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
    )
    # Quotes keep a label whole where another delimiter is assumed, and the mark makes Excel read UTF-8.
    text = inert.to_csv(sep=separator, index=False, quoting=csv.QUOTE_NONNUMERIC)
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")
