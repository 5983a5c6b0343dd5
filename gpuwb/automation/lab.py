"""Opening JupyterLab on the workbench notebook."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gpuwb.config.settings import FILE_VARIABLE, Settings, variable_for
from gpuwb.errors import UsageError
from gpuwb.files.places import shipped

_FOLDER_OPTIONS = ("--notebook-dir", "--ServerApp.root_dir")
# `-m jupyterlab`, less jsonschema's optional grammar of IRIs, which would add a second to its start.
_JUPYTERLAB = (
    "import runpy, sys; sys.modules['rfc3987_syntax'] = None; "
    "runpy.run_module('jupyterlab', run_name='__main__', alter_sys=True)"
)


def copy_notebooks() -> Path:
    """To ./notebooks, as in a checkout, and never over one that is there."""
    folder = Path("notebooks").absolute()
    try:
        folder.mkdir(exist_ok=True)
        for notebook in shipped("notebooks").glob("*.ipynb"):
            if not os.path.lexists(folder / notebook.name):
                shutil.copyfile(notebook, folder / notebook.name)
    except OSError as error:
        raise UsageError(f"cannot copy the notebooks to {folder}: {error.strerror}") from error
    return folder


def open_lab(arguments: Sequence[str]) -> NoReturn:
    """This process becomes JupyterLab."""
    os.execve(sys.executable, _command(copy_notebooks(), arguments), _environment())


def run_lab(folder: Path, arguments: Sequence[str], kubeconfig: Path) -> int:
    """Run JupyterLab with its kernels on a sandbox, until it ends. Returns its exit status."""
    # The user's settings describe another cluster, and may name a bucket that simulated results must not reach.
    unset = dict.fromkeys([FILE_VARIABLE, *map(variable_for, Settings.__struct_fields__)], "")
    environment = {**_environment(), **unset, "KUBECONFIG": str(kubeconfig)}
    with subprocess.Popen(_command(folder, arguments), env=environment) as lab:

        def pass_on(number: int, _: object) -> None:
            # A terminal has sent its Ctrl-C to JupyterLab too, which asks before it stops.
            if number != signal.SIGINT or not os.isatty(0):
                lab.terminate()

        before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            status = lab.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _environment() -> dict[str, str]:
    """With defaults that turn off the prompt about Jupyter's news. The user's own settings still come first."""
    paths = (os.environ.get("JUPYTER_CONFIG_PATH"), str(Path(__file__).with_name("jupyter")))
    return {**os.environ, "JUPYTER_CONFIG_PATH": os.pathsep.join(filter(None, paths))}


def _command(folder: Path, arguments: Sequence[str]) -> list[str]:
    # Each value, with the options that displace it: Jupyter refuses one that is given twice.
    defaults = [
        (folder, _FOLDER_OPTIONS),
        ("/lab/tree/workbench.ipynb", ("--LabApp.default_url", *_FOLDER_OPTIONS)),
        ("127.0.0.1", ("--ip", "--ServerApp.ip", "--sock")),
        # An administrator's tool has no business calling out for news, updates or extensions.
        (None, ("--LabApp.news_url",)),
        ("jupyterlab.NeverCheckForUpdate", ("--LabApp.check_for_updates_class",)),
        ("readonly", ("--LabApp.extension_manager",)),
    ]
    given = {argument.partition("=")[0] for argument in arguments}
    ours = [f"{names[0]}={value}" for value, names in defaults if given.isdisjoint(names)]
    # Jupyter refuses root unless told, and containers and CI machines often have no other user.
    as_root = ["--allow-root"] if os.geteuid() == 0 else []
    return [sys.executable, "-c", _JUPYTERLAB, *ours, *as_root, *arguments]
