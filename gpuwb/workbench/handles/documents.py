"""What a campaign's result and an analysis share: each is a page, a set of tables and a set of figures."""

import io
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal, NoReturn

import msgspec
import pandas as pd

from gpuwb.errors import GpuwbError, UsageError, suggestion
from gpuwb.files.fields import build
from gpuwb.files.writing import replace_file
from gpuwb.model.results.rows import write_csv, write_json
from gpuwb.model.results.verdicts import Verdict
from gpuwb.views.html.blocks import Chart, Panel
from gpuwb.views.html.page import write_page
from gpuwb.views.html.tables import Table
from gpuwb.views.html.text import Dashboard, Summary
from gpuwb.workbench.options.frames import frame, rows_of

OUTCOME_FILE_VARIABLE = "GPUWB_OUTCOME_FILE"
FailOn = Literal["fail", "timeout", "error", "interrupted", "skipped", "warn", "never"]


class CampaignFailedError(GpuwbError):
    """Raised only on request, by `raise_for`, so that papermill can exit non-zero."""


class Outcome(msgspec.Struct, frozen=True):
    """Why `raise_for` raised, for the command that runs the notebook: an exception cannot leave its kernel."""

    verdict: Verdict
    # Whether the campaign stopped on an error of gpuwb's or the cluster's.
    has_crashed: bool = False


def raise_failed(message: str, outcome: Outcome) -> NoReturn:
    if path := os.environ.get(OUTCOME_FILE_VARIABLE):
        Path(path).write_bytes(msgspec.json.encode(outcome))
    raise CampaignFailedError(message)


def is_as_bad_as(verdict: Verdict, fail_on: str) -> bool:
    level = build(FailOn, fail_on, "fail_on")  # type: ignore[arg-type,var-annotated]
    return level != "never" and (verdict.is_failure or verdict.rank <= Verdict(level).rank)


class Document(ABC):
    @abstractmethod
    def show(self) -> Panel:
        """The whole report, to be displayed in a notebook."""

    def report(self, path: str | Path) -> Path:
        """Write the whole report as one HTML file that opens offline."""
        return write_page(Path(path), "gpuwb report", [block.as_html() for block in self.show().blocks])

    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table of the report by its name, with all its rows and columns."""
        return {name: frame(table.rows, table.columns) for name, table in self._tables().items()}

    def figures(self) -> list[Any]:
        """Every figure of the report, as a plotly Figure to restyle or reuse."""
        from plotly.graph_objects import Figure

        return [Figure(block.figure) for block in self.show().blocks if isinstance(block, Chart)]

    def export(self, folder: str | Path) -> list[Path]:
        """Write every table as NAME.csv and NAME.json."""
        folder, written = Path(folder).expanduser(), []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, table in self.tables().items():
                rows = rows_of(table)
                for suffix, write in (("csv", write_csv), ("json", write_json)):
                    write(rows, list(table.columns), text := io.StringIO())
                    written.append(folder / f"{name}.{suffix}")
                    replace_file(written[-1], text.getvalue())
        except OSError as error:
            raise UsageError(f"cannot write the tables to {folder}: {error.strerror}") from error
        return written

    def _tables(self) -> dict[str, Table]:
        return {block.name: block for block in self.show().blocks if isinstance(block, Table)}


class Analysis(Document):
    """What the history says on one question. It displays itself in a notebook."""

    def __init__(self, dashboard: Dashboard, main_table: str) -> None:
        self._dashboard, self._main_table = dashboard, main_table

    @property
    def verdict(self) -> str:
        """`fail` for a finding, `skipped` where too little is known to say, else `warn` or `pass`."""
        return self._dashboard.verdict.value

    @property
    def exit_status(self) -> int:
        """0 for pass and warn, 1 for fail, 3 if too little is known."""
        return self._dashboard.verdict.exit_status

    @property
    def notices(self) -> tuple[str, ...]:
        """What limits the answer, such as results that were left out."""
        top = self.show().blocks[0]
        return tuple(top.notices) if isinstance(top, Summary) else ()

    def table(self, name: str | None = None) -> pd.DataFrame:
        """One of `tables()`; by default the main one."""
        tables = self._tables()
        if (table := tables.get(name or self._main_table)) is None:
            hint = suggestion(str(name), tables) or f" There are {', '.join(tables)}."
            raise UsageError(f"there is no table {name!r}.{hint}")
        return frame(table.rows, table.columns)

    def show(self) -> Panel:
        return self._dashboard.panel

    def raise_for(self, fail_on: str = "skipped") -> None:
        """Raise CampaignFailedError if the verdict is `fail_on` or worse."""
        if is_as_bad_as(self._dashboard.verdict, fail_on):
            raise_failed(repr(self), Outcome(self._dashboard.verdict))

    def __repr__(self) -> str:
        return self._dashboard.sentence

    def _ipython_display_(self) -> None:
        self.show()._ipython_display_()
