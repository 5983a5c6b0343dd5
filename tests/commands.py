"""Running the installed commands, as a user does."""

import json
import subprocess
import sys
from pathlib import Path

from tests import preloading

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent


def program(name):
    """For a run to its end. A test that signals or kills the process takes `command`."""
    return (preloading.wrappers() or BIN) / name


def gpuwb(*arguments, status=0, **options):
    done = subprocess.run(
        [program("gpuwb"), *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def command(*arguments):
    return [str(BIN / "gpuwb"), *map(str, arguments)]


def rows(*arguments, status=0, **options):
    return json.loads(gpuwb(*arguments, "-o", "json", status=status, **options).stdout)


def refusal(*arguments):
    """The one message of a command that must exit 2."""
    done = gpuwb(*arguments, status=2)
    assert done.stdout == ""
    return done.stderr
