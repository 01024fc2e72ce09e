"""A report's sections as text for a terminal, or as HTML for a notebook."""

import html
import textwrap
from typing import Any, NamedTuple

import pandas as pd

from bayes_pips.io.text import printable, without_mathematics

_WIDTH = 100


class Section(NamedTuple):
    title: str
    sentences: list[str]
    table: pd.DataFrame | None = None


def _spelled(table: pd.DataFrame) -> pd.DataFrame:
    def spell(name: str, cell: Any) -> str:
        if name in ("state", "action", "rival", "usual_action", "policy") or isinstance(cell, str):
            return printable(cell)
        if isinstance(cell, bool):
            return "yes" if cell else "no"
        if name.startswith(("chance", "share", "logged_share", "probability")):
            return f"{cell:.1%}" if cell < 0.095 else f"{cell:.0%}"
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.0f}" if cell >= 100 else f"{cell:.2g}"

    return pd.DataFrame({name.replace("_", " "): [spell(name, cell) for cell in table[name]] for name in table})


def as_text(parts: list[Section]) -> str:
    blocks = []
    for title, sentences, table in parts:
        lines = [title]
        for sentence in sentences:
            lines += textwrap.wrap(printable(sentence), _WIDTH, initial_indent="  ", subsequent_indent="    ")
        if table is not None and len(table):
            columns = [[name, *cells] for name, cells in _spelled(table).items()]
            padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
            lines += ["    " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def as_html(sections: list[Section]) -> str:
    parts = []
    for title, sentences, table in sections:
        parts += [f"<h4>{title}</h4>", *(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)]
        if table is not None and len(table):
            parts.append(_spelled(table).to_html(index=False, border=0))
    return without_mathematics("\n".join(parts))
