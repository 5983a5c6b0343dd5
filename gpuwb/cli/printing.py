"""Rows on standard output, and everything else on standard error."""

import sys
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING

from gpuwb.files.text import printable
from gpuwb.model.results.rows import Row, cell_text, write_csv, write_json

if TYPE_CHECKING:
    import pandas as pd

# What a terminal shows of a result's row. JSON and CSV always have every column.
RESULT_BRIEF = ("node", "gpu", "uuid", "recipe", "device", "verdict", "reason")
_HEADINGS = {"cannot_return": "blocked_daemonsets", "cleared": "failed_runs"}


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def say(text: object) -> None:
    print(printable(str(text)), file=sys.stderr, flush=True)


def print_frame(table: "pd.DataFrame", output: Format, brief: Sequence[str] | None = None) -> None:
    from gpuwb.workbench.options.frames import rows_of

    print_rows(rows_of(table), list(table.columns), output, brief)


def print_rows(rows: Sequence[Row], columns: Sequence[str], output: Format, brief: Sequence[str] | None = None) -> None:
    if output is Format.JSON:
        write_json(rows, columns, sys.stdout)
    elif output is Format.CSV:
        write_csv(rows, columns, sys.stdout)
    elif rows:
        _print_table(rows, brief or columns)
    else:
        say("Nothing to list.")


def _print_table(rows: Sequence[Row], columns: Sequence[str]) -> None:
    lines = [[_HEADINGS.get(name, name).upper() for name in columns]]
    lines += [[printable(cell_text(row.get(name))) or "-" for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
