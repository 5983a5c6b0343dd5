"""Where gpuwb's files lie."""

import os
from pathlib import Path

import platformdirs

# The sandbox runs a pod as a plain process, and lays what the pod would mount under this folder.
POD_ROOT_VARIABLE = "GPUWB_POD_ROOT"

_PACKAGE = Path(__file__).resolve().parent.parent


def home() -> Path:
    """Holds the histories and the sandbox's state."""
    chosen = os.environ.get("GPUWB_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("gpuwb")


def shipped(folder: str) -> Path:
    """`notebooks` or `recipes`: inside the package when installed from a wheel, beside it in a checkout."""
    inside = _PACKAGE / folder
    return inside if inside.is_dir() else _PACKAGE.parent / folder


def pod_path(absolute: str) -> Path:
    """A path of the container's file system."""
    return Path(os.environ.get(POD_ROOT_VARIABLE, "/")) / absolute.lstrip("/")
