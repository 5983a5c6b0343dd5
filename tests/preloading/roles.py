"""The program of each fork server: what it imports, and what its children then run."""

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.preloading import KERNEL, SUPERVISOR, WORKER, Forked, forking_workers, server_of, turn_on, with_popen
from tests.preloading.server import serve

_OF_WORKERS = (WORKER, "gpuwb.devices.sim", "gpuwb.devices.sim_machine")
_OF_RUNNERS = ("gpuwb.cli.main", "gpuwb.runner.modes.job", "gpuwb.runner.modes.pre_start", "gpuwb.sandbox.reaper")
_OF_COMMANDS = (
    *("gpuwb.cli.main", "gpuwb.workbench.facade", "gpuwb.automation.notebooks", "gpuwb.views.html.export"),
    *("kubernetes.config", "papermill.cli", "nbconvert", "ipykernel.kernelapp", "ipykernel.debugger"),
    *("psutil", "narwhals.stable.v1", "plotly.subplots", "plotly.basedatatypes"),
)
_ending = SimpleNamespace(status=1)


def _work(requests):
    serve(requests)
    sys.modules[WORKER].main()
    os._exit(0)


def _reap_a_runner(requests):
    """As `python reaper.py PARENT PIPE python ... -c SCRIPT ARGUMENTS` would."""
    reaper, arguments = sys.modules["gpuwb.sandbox.reaper"], serve(requests)
    pipe, *command = arguments[arguments.index(sys.executable, 1) - 1 :]

    def fork(*_, setsigmask, **__):
        if pid := os.fork():
            return pid
        os.close(int(pipe))
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, setsigmask)
        raise _IsRunner

    reaper.os = SimpleNamespace(**vars(os) | {"posix_spawn": fork})
    with contextlib.suppress(_IsRunner):
        os._exit(reaper.main(os.getppid(), int(pipe), command))
    _run(command[command.index("-c") + 1 :])


class _IsRunner(Exception):
    pass


def _run(script_and_arguments):
    # Now, since a process may not fork once it has threads.
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        _work(theirs)
    theirs.close()
    sys.modules["gpuwb.runner.engine.child"].subprocess = forking_workers(lambda _: ours.dup())
    sys.argv = script_and_arguments
    exec(script_and_arguments[0], {})


def _supervise():
    from gpuwb.sandbox import process

    def popen(arguments, **options):
        module_path = options["env"].get("PYTHONPATH", "") if options["env"] else ""
        is_customized = any(Path(folder, "sitecustomize.py").exists() for folder in module_path.split(os.pathsep))
        if "absent-modules" in module_path and "check" in arguments and "-c" in arguments and not is_customized:
            environment = tuple((os.environ | {"PYTHONPATH": module_path}).items())
            return Forked(server_of("runner", environment), arguments, **options)
        return subprocess.Popen(arguments, **options)

    process.subprocess = with_popen(popen)
    runpy.run_module(SUPERVISOR, run_name="__main__")


def _command(requests):
    """An installed command, or a kernel."""
    turn_on(setattr)
    arguments = serve(requests)
    # As a new interpreter would have them.
    for number, (name, buffering) in enumerate((("stdin", -1), ("stdout", -1), ("stderr", 1))):
        old = getattr(sys, name)
        stream = open(number, old.mode, buffering, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        vars(sys).update({name: stream, f"__{name}__": stream})
    try:
        if KERNEL in arguments:
            sys.argv = arguments[arguments.index(KERNEL) :]
            sys.path.insert(0, "")
            runpy.run_module(KERNEL, run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
        sys.exit()
    except SystemExit as ending:
        _ending.status = 1 if isinstance(ending.code, str) else ending.code or 0
        raise


def _end_at_once():
    """After the other exit handlers. Taking the modules apart would copy every page that the server shares."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(_ending.status)


def _prepare(modules):
    # As the command does.
    sys.modules["rfc3987_syntax"] = None
    for name in modules:
        importlib.import_module(name)
    # What each process would otherwise load at its first use: the GPU models' figures, and Typer's validators.
    importlib.import_module("gpuwb.model.recipes.limits").model_from_label("any")
    if cli := sys.modules.get("gpuwb.cli.main"):
        group = sys.modules["typer"].main.get_command(cli.app)
        group.commands["check"].make_context("check", ["quick"])
    gc.freeze()


_ROLES = {
    "worker": (_OF_WORKERS, _work),
    "runner": (_OF_WORKERS + _OF_RUNNERS, _reap_a_runner),
    "command": (_OF_COMMANDS, _command),
}

if __name__ == "__main__":
    if (role := sys.argv.pop(1)) == "supervisor":
        _supervise()
    else:
        modules, run = _ROLES[role]
        if role == "command":
            atexit.register(_end_at_once)
        _prepare(modules)
        run(socket.socket(fileno=os.dup(0)))
