"""Rows to DataFrames and back. A column has one type whether it is full, empty or has gaps."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from gpuwb.model.results.rows import Row

_TYPES: dict[str, Any] = {
    **dict.fromkeys(("gpu", "gpus", "capacity", "allocatable", "in_use", "count"), "Int64"),
    **dict.fromkeys(("iteration", "iterations", "timeout_s", "done", "running", "waiting"), "Int64"),
    **dict.fromkeys(("time", "created", "last_tested", "ends", "quarantined_at", "last_failed"), "datetime64[us, UTC]"),
    **dict.fromkeys(("ready", "cordoned", "simulated", "stop_on_failure", "confirmed"), "boolean"),
    **dict.fromkeys(("gpu_hours", "value", "at_least", "at_most", "seconds"), "float64"),
    **dict.fromkeys(("peers", "failures", "episodes", "faults", "incidents", "days_since"), "Int64"),
    **dict.fromkeys(("opened", "closed", "since", "until"), "datetime64[us, UTC]"),
    **dict.fromkeys(("median", "floor", "before", "after", "power_limit_w", "hours", "percent_of_first"), "float64"),
    **dict.fromkeys(("shortfall_percent", "change_percent", "threshold_percent", "noise_percent"), "float64"),
    "last_against_first": "float64",
}


class _Frame(pd.DataFrame):
    def _repr_html_(self) -> str | None:
        """JupyterLab would break a node's name at each hyphen."""
        html = super()._repr_html_()  # type: ignore[misc]
        return str(html).replace("<td>", '<td style="white-space:nowrap">') if html else None


def frame(rows: Iterable[Row], columns: Sequence[str]) -> pd.DataFrame:
    rows = list(rows)
    return _Frame(
        {name: pd.Series([row.get(name) for row in rows], dtype=_TYPES.get(name, object)) for name in columns}
    )


def rows_of(table: pd.DataFrame) -> list[Row]:
    """In plain Python values, with None for whatever is missing."""
    names, rows = list(table.columns), table.to_numpy(dtype=object, na_value=None).tolist()  # type: ignore[arg-type]
    return [dict(zip(names, values, strict=True)) for values in rows]
