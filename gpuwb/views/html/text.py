"""The blocks of text that every report shares."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from gpuwb.model.results.cases import Backend
from gpuwb.model.results.verdicts import Verdict
from gpuwb.views.html.blocks import Html, Panel
from gpuwb.views.html.rendering import minute, render, some_of


class Tile(NamedTuple):
    figure: str
    label: str
    verdict: Verdict | None = None


class About(NamedTuple):
    """What an index of reports says of a page."""

    recipes: str = ""
    nodes: str = ""
    time: str = ""


def about(recipes: Iterable[str], nodes: Iterable[str], time: datetime | None = None) -> About:
    return About(some_of(recipes, 5), some_of(nodes, 5), minute(time or datetime.now(UTC)))


class Dashboard(NamedTuple):
    verdict: Verdict
    # All that it comes to, for a terminal.
    sentence: str
    panel: Panel


class Caveat(NamedTuple):
    """What limits an analysis. The page then says no better than `at_best`, under the heading `word`."""

    text: str
    at_best: Verdict = Verdict.PASS
    word: str = ""


@dataclass(frozen=True, repr=False)
class Summary(Html):
    notices: Sequence[str] = ()


def tempered(verdict: Verdict, word: str, caveats: Sequence[Caveat]) -> tuple[Verdict, str, list[str]]:
    """The verdict and its word once the caveats have had their say, and their notices."""
    verdict, word = min([(verdict, word), *(caveat[1:] for caveat in caveats)], key=lambda pair: pair[0].rank)
    return verdict, word, [caveat.text for caveat in caveats]


def summary(
    subject: str,
    word: str,
    verdict: Verdict,
    sentence: str,
    *,
    device: Backend | None,
    facts: Sequence[str | None] = (),
    notices: Sequence[str] = (),
    tiles: Sequence[Tile] = (),
    covers: About | None = None,
) -> Summary:
    """The top of a page: its verdict in a word, then in a sentence."""
    said: dict[str, object] = {"subject": subject, "word": word, "verdict": verdict, "sentence": sentence}
    said |= {"about": covers or about((), ())}
    return Summary(render("summary.html", **said, device=device, facts=facts, notices=notices, tiles=tiles), notices)


def heading(text: str, *, level: int = 2, word: str | None = None, simulated: bool = False) -> Html:
    return Html(render("heading.html", text=text, level=level, word=word, simulated=simulated))


def caption(text: str) -> Html:
    return Html(render("caption.html", text=text))


def facts(named: Mapping[str, object]) -> Html:
    return Html(render("facts.html", facts=named))


def tile(how_many: int, label: str, verdict: Verdict | None = None) -> Tile:
    """A count of none wears no colour."""
    return Tile(f"{how_many:,}", label, verdict if how_many else None)


def noun_for(device: Backend) -> str:
    return {Backend.CPU: "processor", Backend.SIM: "simulated GPU"}.get(device, "GPU")
