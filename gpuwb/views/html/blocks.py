"""The pieces of a report. Each shows itself in a notebook, and gives the HTML for a page."""

from dataclasses import dataclass
from typing import Any, Protocol

PLOTLY_TYPE = "application/vnd.plotly.v1+json"
# Plotly's own toolbar offers to upload a chart to its cloud.
PLOTLY_CONFIG = {"showSendToCloud": False, "displaylogo": False, "displayModeBar": False}


class Block(Protocol):
    def as_html(self) -> str: ...

    def bundle(self) -> dict[str, Any]: ...


@dataclass(frozen=True, repr=False)
class Html:
    html: str

    def as_html(self) -> str:
        return self.html

    def bundle(self) -> dict[str, Any]:
        return {"text/html": self.html}


@dataclass(frozen=True, repr=False)
class Chart:
    """A plotly figure as plain data. Its layout's `meta` may hold `least_width` in pixels, and `half`."""

    figure: dict[str, Any]

    def as_html(self) -> str:
        import plotly.io

        layout = self.figure.get("layout", {})
        meta = layout["meta"] if isinstance(layout.get("meta"), dict) else {}
        drawn = plotly.io.to_html(
            {"data": self.figure.get("data", []), "layout": layout},
            config=PLOTLY_CONFIG | {"responsive": True},
            include_plotlyjs=False,
            full_html=False,
            validate=False,
            default_height=layout.get("height", 420),
        )
        width = int(meta.get("least_width", 0))
        return f'<div class="chart{" half" if meta.get("half") else ""}" style="--least:{width}px">{drawn}</div>'

    def bundle(self) -> dict[str, Any]:
        # Not responsive: JupyterLab resizes it, and a responsive chart that is out of view would lose its height.
        return {PLOTLY_TYPE: {**self.figure, "config": PLOTLY_CONFIG}}


class Panel:
    """Blocks that belong together. It may be empty."""

    def __init__(self, *blocks: Block) -> None:
        self.blocks = blocks

    def _ipython_display_(self) -> None:
        from IPython.display import display

        for block in self.blocks:
            display(block.bundle(), raw=True)  # type: ignore[no-untyped-call]
