"""`gpuwb sandbox`: a local cluster with simulated GPUs."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="A real local control plane with simulated GPU nodes.", no_args_is_help=True)

Node = Annotated[str, typer.Argument(metavar="NODE", help="A node of the sandbox.")]
Gpu = Annotated[int, typer.Argument(metavar="GPU", help="The GPU's index on that node.")]


class _Health(StrEnum):
    HEALTHY = "healthy"
    UNHEALTHY = "unhealthy"


@app.command()
def up(
    fleet: Annotated[Path | None, typer.Option(help="A YAML file of nodes, in place of the built-in fleet.")] = None,
) -> None:
    """Start the sandbox, and leave it running. Prints the line that points kubectl and gpuwb at it."""
    from gpuwb.errors import UsageError
    from gpuwb.sandbox.control import AlreadyRunningError, Sandbox
    from gpuwb.sandbox.fleet import DEFAULT_FLEET, read_fleet

    nodes = read_fleet(fleet) if fleet else DEFAULT_FLEET
    try:
        sandbox = Sandbox.start(nodes, detach=True)
    except AlreadyRunningError as error:
        if fleet:
            raise UsageError(f"{error}: to change its fleet, run `gpuwb sandbox down` first") from error
        sandbox = Sandbox.find()
        typer.echo("The sandbox is running already. To use it:", err=True)
    else:
        gpus = sum(node.gpus for node in nodes)
        typer.echo(f"The sandbox is up (nodes: {len(nodes)}, simulated GPUs: {gpus}). To use it:", err=True)
    typer.echo(f"export KUBECONFIG={shlex.quote(str(sandbox.kubeconfig))}")


@app.command()
def down() -> None:
    """Stop the sandbox and discard its cluster."""
    from gpuwb.sandbox.control import NotRunningError, Sandbox

    try:
        Sandbox.find().stop()
    except NotRunningError:
        typer.echo("No sandbox is running.", err=True)
    else:
        typer.echo("The sandbox is stopped.", err=True)


@app.command()
def kubeconfig() -> None:
    """Print the path of the sandbox's kubeconfig."""
    from gpuwb.sandbox.control import Sandbox

    typer.echo(Sandbox.find().kubeconfig)


@app.command()
def fault(
    node: Node,
    gpu: Gpu,
    kind: Annotated[str, typer.Argument(metavar="KIND", help="A fault, such as stuck-bit or hang; or none.")],
) -> None:
    """Plant a fault in a GPU, or remove it. It applies to tests that start afterwards."""
    from gpuwb.files.fields import build
    from gpuwb.model.gpus.simulated import Fault
    from gpuwb.sandbox.control import Sandbox

    planted = None if kind.casefold() == "none" else build(Fault, kind, "KIND (a fault, or none)")
    Sandbox.find().set_fault(node, gpu, planted)
    typer.echo(f"GPU {gpu} of {node} now has {f'the fault {planted}' if planted else 'no fault'}.", err=True)


@app.command()
def health(
    node: Node,
    gpu: Gpu,
    state: Annotated[str, typer.Argument(metavar="STATE", help="unhealthy or healthy.")],
) -> None:
    """Set what the node's exporter says of a GPU, and withdraw it from allocatable or return it."""
    from gpuwb.files.fields import build
    from gpuwb.sandbox.control import Sandbox

    chosen = build(_Health, state, "STATE")
    Sandbox.find().set_health(node, gpu, chosen is _Health.HEALTHY)
    typer.echo(f"GPU {gpu} of {node} is now {chosen}.", err=True)


@app.command()
def rejoin(node: Node) -> None:
    """Delete a Node object, and let it register again with the same GPUs, as after a reimage."""
    from gpuwb.sandbox.control import Sandbox

    Sandbox.find().rejoin(node)
    typer.echo(f"Node {node} has registered again.", err=True)


@app.command()
def reboot(node: Node) -> None:
    """Reboot a node. Its GPUs are reported healthy again, and keep their faults."""
    from gpuwb.sandbox.control import Sandbox

    Sandbox.find().reboot(node)
    typer.echo(f"Node {node} has rebooted.", err=True)


@app.command()
def swap(node: Node, gpu: Gpu, other_node: Node, other_gpu: Gpu) -> None:
    """Swap two GPUs of one model, and reboot their nodes. A fault moves with its GPU."""
    from gpuwb.sandbox.control import Sandbox

    Sandbox.find().swap(node, gpu, other_node, other_gpu)
    typer.echo(f"GPU {gpu} of {node} and GPU {other_gpu} of {other_node} have changed places.", err=True)


@app.command()
def replace(node: Node, gpu: Gpu) -> None:
    """Replace a GPU with a new one that has no fault, and reboot its node."""
    from gpuwb.sandbox.control import Sandbox

    Sandbox.find().replace(node, gpu)
    typer.echo(f"GPU {gpu} of {node} is a new one.", err=True)
