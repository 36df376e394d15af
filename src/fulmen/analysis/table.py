"""A table of a report, as terminal text, HTML and CSV."""

import csv
import html
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fulmen.runtime.files import open_atomic

type Cell = str | int | float | None


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def format_text(self) -> str:
        lines = [list(self.columns), *self._format_cells()]
        format_specs = []
        for index, is_numeric in enumerate(self._find_numeric_columns()):
            width = max(len(line[index]) for line in lines)
            format_specs.append(f">{width}" if is_numeric else f"<{width}")
        return "\n".join("  " + "  ".join(map(format, line, format_specs)).rstrip() for line in lines)

    def format_html(self) -> str:
        attributes = [" class=number" if is_numeric else "" for is_numeric in self._find_numeric_columns()]

        def format_row(tag: str, cells: Sequence[str]) -> str:
            pairs = zip(cells, attributes, strict=True)
            return "<tr>" + "".join(f"<{tag}{attribute}>{html.escape(cell)}</{tag}>" for cell, attribute in pairs)

        body = [format_row("td", cells) for cells in self._format_cells()]
        return "\n".join(["<table>", format_row("th", self.columns), *body, "</table>"])

    def write_csv(self, path: Path) -> None:
        text = io.StringIO()
        csv.writer(text).writerows([self.columns, *(map(_escape_formula, row) for row in self.rows)])
        with open_atomic(path) as file:
            file.write(text.getvalue().encode(errors="backslashreplace"))

    def _format_cells(self) -> list[list[str]]:
        return [[_format_cell(cell) for cell in row] for row in self.rows]

    def _find_numeric_columns(self) -> list[bool]:
        return [not any(isinstance(row[index], str) for row in self.rows) for index in range(len(self.columns))]


def replace_unprintable(text: str) -> str:
    """Replace control characters, which a terminal would interpret, and the undecodable bytes of file names."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.5g}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return "-" if cell is None else replace_unprintable(cell)


def _escape_formula(cell: Cell) -> Cell:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell
