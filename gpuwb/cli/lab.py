"""`gpuwb lab`: JupyterLab on the workbench notebook."""

import contextlib
import signal
from typing import Annotated

import typer

from gpuwb.cli.printing import say

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    arguments: typer.Context,
    sandbox: Annotated[
        bool, typer.Option("--sandbox", help="Work on a simulated fleet that has a few weeks of history.")
    ] = False,
) -> None:
    """Open the console in JupyterLab. Further arguments go to JupyterLab."""
    from gpuwb.automation.lab import copy_notebooks, open_lab, run_lab

    if not sandbox:
        open_lab(arguments.args)
    from gpuwb.sandbox.control import AlreadyRunningError, Sandbox
    from gpuwb.sandbox.demo.past import give_past

    folder = copy_notebooks()
    # So that the block below unwinds.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        say("Preparing the sandbox and its simulated history.")
        try:
            running = stack.enter_context(Sandbox.start())
            say("The sandbox is up, and stops when JupyterLab does.")
        except AlreadyRunningError:
            running = Sandbox.find()
            say("Using the sandbox that is running already. It stays up afterwards.")
        give_past(running)
        status = run_lab(folder, arguments.args, running.kubeconfig)
    raise typer.Exit(status)
