"""A report as one HTML file that asks for nothing outside itself, and the index of a folder of them."""

import contextlib
import html
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from plotly.offline import get_plotlyjs

from gpuwb.errors import GpuwbError
from gpuwb.files.writing import replace_file
from gpuwb.views.html.rendering import minute, render
from gpuwb.views.html.style import WORDS, look_of

BANNER = re.compile(r'<div class="banner"((?: data-\w+="[^"]*")+)')
HEAD_BYTES = 8192
_ATTRIBUTE = re.compile(r'data-(\w+)="([^"]*)"')
_SIMULATED = '<p class="notice" data-simulated'
_OURS = re.compile(r'"generator" content="gpuwb">\n<title>(.*)</title>')
_META = re.compile(r'<meta name="(?:gpuwb-)?(\w+)" content="([^"]*)">')
INDEX, _INDEXED_FOLDER = "index.html", "reports"


def write_page(path: Path, title: str, parts: Sequence[str]) -> Path:
    """`parts` are HTML already. `title` serves where they hold no banner."""
    path, page = path.expanduser(), page_text(title, parts)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, page)
    except OSError as error:
        raise GpuwbError(f"cannot write the report {path}: {error.strerror}") from error
    if path.absolute().parent.name == _INDEXED_FOLDER and path.name != INDEX:
        # The report is written, which is what was asked for.
        with contextlib.suppress(OSError):
            _write_index(path.parent)
    return path


def page_text(title: str, parts: Sequence[str]) -> str:
    banner = next(filter(None, map(BANNER.search, parts)), None)
    said = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(banner[1] if banner else "")}
    simulated = any(_SIMULATED in part for part in parts)
    return render(
        "page.html",
        title=said.get("title", title),
        summary=" ".join(["Simulated."] * simulated + said.get("summary", "").split())[:500],
        verdict=said.get("verdict", ""),
        about={name: said.get(name, "")[:400] for name in ("recipes", "nodes", "time")},
        simulated=simulated,
        parts=parts,
        looks={word: (*look_of(word)[:2], verdict.rank) for word, verdict in WORDS.items()},
        plotly=get_plotlyjs() if any("Plotly.newPlot(" in part for part in parts) else "",
    )


def index_text(heads: Mapping[str, tuple[bytes, datetime]]) -> str | None:
    """Takes each page's first bytes and when it was written, by its name. None if the index is someone else's."""
    pages = []
    for name, (head, written) in sorted(heads.items(), key=lambda item: item[1][1], reverse=True):
        text = head.decode(errors="replace")
        ours = _OURS.search(text)
        if name == INDEX and not ours:
            return None
        if ours and name != INDEX:
            said = {key: html.unescape(value) for key, value in _META.findall(text)}
            named = {"title": html.unescape(ours[1]), "file": name, "time": said.get("time") or minute(written)}
            pages.append(dict.fromkeys(("description", "verdict", "recipes", "nodes"), "") | said | named)
    return page_text("gpuwb reports", [render("index.html", pages=pages)])


def _write_index(folder: Path) -> None:
    if text := index_text({path.name: _head(path) for path in folder.glob("*.html")}):
        replace_file(folder / INDEX, text)


def _head(path: Path) -> tuple[bytes, datetime]:
    with path.open("rb") as page:
        return page.read(HEAD_BYTES), datetime.fromtimestamp(path.stat().st_mtime, UTC)
