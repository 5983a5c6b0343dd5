"""The library call and the papermill command that do what was chosen in the console."""

import contextlib
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.credentials import find_credentials
from gpuwb.config.settings import load_settings
from gpuwb.errors import GpuwbError
from gpuwb.files.places import home, shipped
from gpuwb.workbench.options.connection import Connection

# The command then fails, where without it a context of the same name might lead to another cluster.
_UNKNOWN_KUBECONFIG = "PATH/TO/KUBECONFIG"


def connection(connection: Connection) -> dict[str, Any] | None:
    """The arguments with which `gpuwb.connect` reaches this very cluster; None for this machine."""
    if connection.remote is None:
        return None
    settings = load_settings()
    given = _route(connection.remote) | {
        "namespace": connection.remote.namespace,
        "image": connection.image or settings.image,
        "pull_secrets": list(connection.pull_secrets or settings.pull_secrets),
        "runtime_class": connection.runtime_class or settings.runtime_class,
    }
    return {name: value for name, value in given.items() if value}


def library_call(connect: Mapping[str, Any] | None, options: Mapping[str, Any]) -> str:
    opening = "gpuwb.local()" if connect is None else f"gpuwb.connect({_keywords(connect)})"
    return f"import gpuwb\n\nwb = {opening}\nresult = wb.test({_keywords(options)}).wait()"


def papermill_command(connect: Mapping[str, Any] | None, options: Mapping[str, Any]) -> str:
    parameters = {**({"local": True} if connect is None else connect), **options}
    kubeconfig = parameters.pop("kubeconfig", None)
    # papermill reads braces in a path as a template.
    notebook = str(shipped("notebooks") / "manual_campaign.ipynb").replace("{", "{{").replace("}", "}}")
    lines = [f"KUBECONFIG={shlex.quote(kubeconfig)}"] if kubeconfig else []
    lines += [f"GPUWB_HOME={shlex.quote(str(home().absolute()))}"] if os.getenv("GPUWB_HOME") else []
    # By its full path, since a scheduler's shell has no environment active.
    lines.append(shlex.join([sys.executable, "-m", "papermill", notebook, "campaign.ipynb"]))
    flags = []
    for name, value in parameters.items():
        # -r keeps text as it is, where -p would make the number 1 of node 001.
        text = ",".join(value) if isinstance(value, list) else str(value)
        flags.append(shlex.join(["-r" if isinstance(value, str | list) else "-p", name, text]))
    return " \\\n  ".join([*lines, " ".join(flags)])


def _route(cluster: Cluster) -> dict[str, Any]:
    paths = [str(Path(path).expanduser().absolute()) for path in os.getenv("KUBECONFIG", "").split(os.pathsep) if path]
    # A pod's own credentials have a context's name that no kubeconfig knows.
    for context in (cluster.context, None):
        with contextlib.suppress(GpuwbError):
            found = find_credentials(context)
            if (found.context, found.server) == (cluster.context, cluster.api.credentials.server):
                return {"kubeconfig": os.pathsep.join(paths), "context": context}
    return {"kubeconfig": _UNKNOWN_KUBECONFIG, "context": cluster.context}


def _keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())
