"""A report as one HTML file that asks for nothing outside itself, and the index of a folder of them."""

import contextlib
import html
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from plotly.offline import get_plotlyjs

from gpuwb.errors import GpuwbError
from gpuwb.files.writing import replace_file
from gpuwb.views.html.rendering import minute, render
from gpuwb.views.html.style import WORDS, look_of

BANNER = re.compile(r'<div class="banner" data-title="([^"]*)"(?: data-verdict="(\w*)" data-summary="([^"]*)")?')
_SIMULATED = '<p class="notice" data-simulated'
_HEAD = re.compile(r'"generator" content="gpuwb">\n<title>(.*)</title>\n.*content="(.*)">\n.*content="(\w*)">')
_INDEX, _INDEXED_FOLDER = "index.html", "reports"


def write_page(path: Path, title: str, parts: Sequence[str]) -> Path:
    """`parts` are HTML already. `title` serves where they hold no banner."""
    path, page = path.expanduser(), page_text(title, parts)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, page)
    except OSError as error:
        raise GpuwbError(f"cannot write the report {path}: {error.strerror}") from error
    if path.absolute().parent.name == _INDEXED_FOLDER and path.name != _INDEX:
        # The report is written, which is what was asked for.
        with contextlib.suppress(OSError):
            _write_index(path.parent)
    return path


def page_text(title: str, parts: Sequence[str]) -> str:
    banner = next(filter(None, map(BANNER.search, parts)), None)
    title, verdict, summary = map(html.unescape, banner.groups("")) if banner else (title, "", "")
    simulated = any(_SIMULATED in part for part in parts)
    return render(
        "page.html",
        title=title,
        summary=" ".join(["Simulated."] * simulated + summary.split())[:500],
        verdict=verdict,
        simulated=simulated,
        parts=parts,
        looks={word: look_of(word)[:2] for word in WORDS},
        plotly=get_plotlyjs() if any("Plotly.newPlot(" in part for part in parts) else "",
    )


def _write_index(folder: Path) -> None:
    index = folder / _INDEX
    if index.exists() and _head(index) is None:
        # It is someone else's.
        return
    pages = []
    for path in sorted(folder.glob("*.html"), key=lambda path: path.stat().st_mtime, reverse=True):
        if path != index and (head := _head(path)):
            written = minute(datetime.fromtimestamp(path.stat().st_mtime, UTC))
            named = dict(zip(("title", "summary", "verdict"), map(html.unescape, head.groups()), strict=True))
            pages.append(named | {"file": path.name, "written": written})
    replace_file(index, page_text("gpuwb reports", [render("index.html", pages=pages)]))


def _head(path: Path) -> re.Match[str] | None:
    with path.open(encoding="utf-8", errors="replace") as page:
        return _HEAD.search(page.read(4096))
