"""An exporter's page in a file. Unlike one that was just served, it may be cut off, wrapped or pasted among others."""

import re

from gpuwb.errors import GpuwbError
from gpuwb.health.readers.exposition import Series, parse_page, series_name
from gpuwb.health.readers.metrics import DCGM, is_used, read_series
from gpuwb.health.rules.findings import silence
from gpuwb.health.rules.observations import Observation

MARK = re.compile(
    r"^[ \t]*+(?:#[ \t]+(?:HELP|TYPE)[ \t]+\w|(?:DCGM_|nvidia_smi_|\w{0,40}gpu_)\w{1,80}[ \t]?\{)",
    re.MULTILINE | re.IGNORECASE,
)
_TYPE = re.compile(r"#\s+TYPE\s+(\w*)", re.IGNORECASE)
# What is left of a series that has been broken in two, or has something before it.
_PIECE = re.compile(r'\A(?:D|DC|DCG|DCGM(?:_\w*)?|\w{0,40}gpu_\w*|(?:\w{0,40}_)?g(?:pu?)?)\Z|="[^"]*+"\s*\}\s+[\d<N+-]')
_UNLABELLED = re.compile(r"(\w+)\s+[\d+-]")
_LAST_HEADING = re.compile(r"#\s+(HELP|TYPE)\b.*", re.IGNORECASE)
_LAST_WORD = re.compile(r"#\s?[A-Z]{0,3}|[A-Za-z]\w*")


def read_saved_page(page: str) -> list[Observation]:
    _refuse_damage(page)
    series = list(parse_page(page))
    cards = read_series(series)
    if name := _unfinished_family(page, series):
        doubt = silence(DCGM, f"the page seems cut off: it ends within {name}", "Save the whole page again.")
        for card in cards:
            card.doubt(doubt)
    return cards


def _refuse_damage(page: str) -> None:
    lines = [line.strip() for line in page.rstrip().split("\n")]
    if _LAST_HEADING.fullmatch(lines[-1]) or (_LAST_WORD.fullmatch(lines[-1]) and not page.endswith("\n")):
        raise GpuwbError(f"line {len(lines)}: the page is cut off")
    heading = None
    for number, line in enumerate(lines, start=1):
        name, promised, heading = series_name(line), heading, _TYPE.match(line)
        is_comment = line.startswith("#") and not heading
        if not is_comment and not name and _PIECE.search(line):
            raise GpuwbError(f"line {number} is cut off, or not in Prometheus' text format")
        if (bare := _UNLABELLED.match(line)) and is_used(bare[1]):
            raise GpuwbError(f"line {number}: {bare[1][:80]} has lost its labels, and so names no GPU")
        if name and promised and is_used(promised[1]) and not is_used(name):
            raise GpuwbError(f"line {number} is damaged: found {name[:80]} where {promised[1][:80]} was expected")


def _unfinished_family(page: str, series: list[Series]) -> str | None:
    """dcgm-exporter lists each family for one GPU after another, so a cut between two lines mostly shows.

    XID series are only for the GPUs that had one, and a card with MIG lacks several families.
    """
    headings = _TYPE.findall(page[-(1 << 20) :])
    name = headings[-1].lower() if headings else ""
    if not name.startswith("dcgm_") or "xid" in name or not series or series[-1].name != name:
        return None
    host = series[-1].labels.get("hostname")
    ours = [one for one in series if one.labels.get("hostname") == host and "uuid" in one.labels]
    everyone = list(dict.fromkeys(one.labels["uuid"] for one in ours))
    listed = list(dict.fromkeys(one.labels["uuid"] for one in ours if one.name == name))
    stops_early = len(listed) < len(everyone) and listed == everyone[: len(listed)]
    return headings[-1] if stops_early and not any("gpu_i_id" in one.labels for one in ours) else None
