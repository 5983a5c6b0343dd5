"""What the health sources say, and what to do about one node."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gpuwb.cli import flags
from gpuwb.cli.flags import workbench
from gpuwb.cli.printing import Format, print_frame
from gpuwb.config.options import WatchOptions
from gpuwb.errors import UsageError

app = typer.Typer()

Prometheus = Annotated[str | None, typer.Option(help=flags.help_of(WatchOptions, "prometheus"))]
ExporterSelector = Annotated[str | None, typer.Option(help=flags.help_of(WatchOptions, "exporter_selector"))]
ExporterPort = Annotated[int | None, typer.Option(help=flags.help_of(WatchOptions, "exporter_port"))]
RequestsPerSecond = Annotated[float | None, typer.Option(help=flags.help_of(WatchOptions, "requests_per_second"))]

_BRIEF = ("node", "gpu", "uuid", "pci", "state", "xids", "workload", "findings", "next_step")


@app.command()
def health(
    saved: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            help="A saved log, report or metrics page, a folder of them, or - for standard input. May be repeated.",
        ),
    ] = None,
    node: flags.Nodes = None,
    selector: flags.Selector = None,
    prometheus: Prometheus = None,
    exporter_selector: ExporterSelector = None,
    exporter_port: ExporterPort = None,
    requests_per_second: RequestsPerSecond = None,
    local: flags.Local = False,
    device: flags.Device = None,
    context: flags.Context = None,
    namespace: flags.Namespace = None,
    output: flags.Output = Format.TABLE,
) -> None:
    """List the health of each GPU, with its open failures."""
    from gpuwb.workbench.offline import read_health

    sources = _sources(prometheus, exporter_selector, exporter_port, requests_per_second)
    if saved and (node or selector or local or sources):
        raise UsageError("--from reads files alone: it takes no node, selector, exporter, --prometheus or --local")
    if saved:
        table = read_health(*saved)
    else:
        chosen = workbench(context, namespace, local)
        table = chosen.health(selector, nodes=node or None, device=device or "cuda", **sources)
    if output is Format.TABLE:
        table["findings"] = table["findings"].map(_headline)
    print_frame(table, output, _BRIEF)


@app.command()
def triage(
    node: Annotated[str | None, typer.Argument(help="The node's name. Leave it out with --local.")] = None,
    prometheus: Prometheus = None,
    exporter_selector: ExporterSelector = None,
    exporter_port: ExporterPort = None,
    local: flags.Local = False,
    device: flags.Device = None,
    context: flags.Context = None,
    namespace: flags.Namespace = None,
    output: flags.Output = Format.TABLE,
) -> None:
    """Show which of a node's GPUs is faulty, and what to do. It changes nothing."""
    sources = _sources(prometheus, exporter_selector, exporter_port)
    found = workbench(context, namespace, local).triage(node, device=device or "cuda", **sources)
    if output is Format.TABLE:
        print(found)
    else:
        print_frame(found.gpus, output)


def _sources(prometheus: str | None, selector: str | None, port: int | None, rate: float | None = None) -> Any:
    given = {"prometheus": prometheus, "exporter_selector": selector, "exporter_port": port}
    return {name: value for name, value in (given | {"requests_per_second": rate}).items() if value is not None}


def _headline(findings: list[str]) -> str:
    """A terminal has room for the worst finding, without the driver's own line."""
    worst = "".join(findings[:1])
    return (worst if len(worst) <= 90 else f"{worst[:87]}...") + (f" (+{len(findings) - 1})" if findings[1:] else "")
