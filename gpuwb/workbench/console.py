"""The workbench's way to the console, which imports the workbench in turn. It loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from gpuwb.console.shell import Console, open_console
    from gpuwb.workbench.facade import Workbench

__all__ = ["Console", "Consoles", "open_console"]


class Consoles:
    def console(self) -> "Console":
        """A console for JupyterLab: pick nodes, test them, and browse results, health and Events."""
        from gpuwb.console.shell import Console

        return Console(cast("Workbench", self))


def __getattr__(name: str) -> Any:
    """Users' copies of workbench.ipynb import open_console from here."""
    if name not in ("Console", "open_console"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("gpuwb.console.shell"), name)
