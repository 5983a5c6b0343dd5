"""The flags that several commands share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuwb.cli.printing import Format, say
from gpuwb.errors import UsageError
from gpuwb.model.results import verdicts

if TYPE_CHECKING:
    from gpuwb.workbench.facade import Workbench


def _set_publish(url: str | None) -> str | None:
    # Through the environment, which a notebook's kernel inherits.
    if url:
        os.environ["GPUWB_PUBLISH"] = url
    return url


def _not_blank(option: typer.CallbackParam, value: str | None) -> str | None:
    """An unset shell variable must not widen a command to the whole fleet, or move it to another cluster."""
    if value is not None and not value.strip():
        raise UsageError(f"{option.opts[0]} is empty: give a value, or leave it out")
    return value


Publish = Annotated[
    str | None, typer.Option(callback=_set_publish, help="Copy reports and records to a folder, gs://, s3:// or az://.")
]
Output = Annotated[Format, typer.Option("--output", "-o", case_sensitive=False, help="How to print the rows.")]
Context = Annotated[str | None, typer.Option("--context", callback=_not_blank, help="The kubeconfig context.")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", callback=_not_blank, help="gpuwb's namespace: gpuwb by default.")
]
Selector = Annotated[
    str | None, typer.Option("--selector", "-l", callback=_not_blank, help="Choose nodes by label, as in kubectl.")
]
Nodes = Annotated[list[str] | None, typer.Option("--node", help="A node by name. Repeat it, or use commas.")]
Local = Annotated[bool, typer.Option("--local", help="This machine, with no cluster.")]
From = Annotated[Path | None, typer.Option("--from", help="Read kubectl's saved output, with no cluster.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")]
Report = Annotated[str | None, typer.Option("--report", help="The HTML file to write, or a folder for it.")]

Recipe = Annotated[str | None, typer.Argument(help="A name from `gpuwb recipes`, or a YAML file. Default: gst_single.")]
Device = Annotated[str | None, typer.Option(help="cuda (NVIDIA or AMD GPUs; the default), cpu or sim.")]
Gpus = Annotated[str | None, typer.Option(help="Only these GPUs, by host index or UUID: 0,2.")]
Config = Annotated[str | None, typer.Option(help="AMD's config.json, a manifest of it, or configmap/NAME.")]
Iterations = Annotated[int | None, typer.Option(help="How many times to run the recipe.")]
Timeout = Annotated[int | None, typer.Option(help="Seconds for each iteration. By default it follows from the recipe.")]
StopOnFailure = Annotated[
    bool | None, typer.Option("--stop-on-failure/--keep-going", help="Whether a failed iteration is the last.")
]
FailOn = Annotated[
    verdicts.FailOn, typer.Option(case_sensitive=False, help="With warn, a warning exits 1, as a failure does.")
]
ExpectGpus = Annotated[int | None, typer.Option(help="Fail a node that has fewer GPUs.")]
Dialect = Annotated[str | None, typer.Option(help="Names of labels and Events: gpuwb, amd or amd-1.4.")]
Tolerate = Annotated[list[str] | None, typer.Option(help="Test despite the taint KEY[=VALUE][:EFFECT].")]
Quarantine = Annotated[bool, typer.Option("--quarantine", help="Keep new pods off each node that fails.")]
MaxQuarantined = Annotated[int | None, typer.Option(help="Quarantine no more once so many nodes are: 3 by default.")]

Image = Annotated[str | None, typer.Option(help="The node image. {flavour} in it becomes cuda12, cuda13 or rocm.")]
PullSecrets = Annotated[list[str] | None, typer.Option("--pull-secret", help="A Secret with which to pull the image.")]
RuntimeClass = Annotated[str | None, typer.Option(help="The pods' RuntimeClass, where GPUs need one.")]
Campaign = Annotated[
    str | None, typer.Argument(callback=_not_blank, help="Its name. By default, the one that is unfinished.")
]

Notebook = Annotated[str, typer.Argument(help="One of gpuwb's notebooks, such as fleet_report, or an .ipynb file.")]
Assignments = Annotated[list[str] | None, typer.Option("--parameter", "-p", help="A parameter: KEY=VALUE.")]


def refuse_blank(values: Mapping[str, object]) -> None:
    """For the commands that change most, the same holds of every flag."""
    if blank := next((name for name, value in values.items() if value == ""), None):
        raise UsageError(f"--{blank.replace('_', '-')} is empty")


def notebook_fail_on(fail_on: verdicts.FailOn) -> str | None:
    """A notebook's own default is stricter than `fail`: it also stops on an error."""
    return fail_on.value if fail_on is verdicts.FailOn.WARN else None


def workbench(context: str | None, namespace: str | None, local: bool = False) -> "Workbench":
    import gpuwb

    if local and context:
        raise UsageError("--local tests this machine, and takes no --context")
    return gpuwb.local() if local else gpuwb.connect(context, namespace)


def reader(context: str | None, namespace: str | None, local: bool) -> "Workbench":
    """For a command that only reads the history."""
    from gpuwb.cluster.client.credentials import NoClusterError

    try:
        return workbench(context, namespace, local)
    except NoClusterError:
        if context:
            raise
        say("No cluster is configured, so this is from the history of this machine's own runs.")
        return workbench(None, None, local=True)
