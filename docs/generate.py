"""Writes the reference pages for the commands and the Python API from the code: `make docs`."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import gpuwb
from gpuwb.cli.main import app

FOLDER = Path(__file__).with_name("reference")
_NOTICE = "<!-- Written by `make docs`. Edit the help texts and docstrings in the code. -->"
_COMMON_FLAGS = ("context", "namespace", "output", "help")
_COMMANDS = """\
# Commands

```sh
gpuwb --help
gpuwb nodes -l rack=r17 -o json
```

As in kubectl, `--context`, `-n` and `-o table|json|csv` may come before or after the command. They are left out below.
Rows go to standard output, and everything else to standard error. An empty `--context`, `-n`, `-l` or campaign name is
refused, so that an unset shell variable cannot change what a command acts on.
`gpuwb --install-completion` sets up your shell.

| Exit status | Means |
|---|---|
| 0 | Passed, perhaps with a warning. A listing exits 0 whatever it lists. |
| 1 | A GPU failed or timed out; or had a warning, with `--fail-on warn`. |
| 2 | A bad argument, file or configuration. Nothing was changed. |
| 3 | Something was left untested, too little is known, or the cluster could not be reached. |"""
_PYTHON = """\
# Python API

```python
import gpuwb

wb = gpuwb.connect()  # or gpuwb.local(), for this machine
wb.nodes(selector="rack=r17")
```

Most [commands](commands.md) are a method of the same name. Listings are pandas DataFrames, and results display
themselves in Jupyter. Every error is a `gpuwb.GpuwbError`: a `UsageError`, a `ClusterError`, or the
`CampaignFailedError` of `raise_for`. Each notebook explains its parameters in its first code cell."""


def pages() -> dict[Path, str]:
    commands = _commands(typer.main.get_command(app), "gpuwb")
    return {
        FOLDER / "commands.md": "\n\n".join([_NOTICE, _COMMANDS, *commands]) + "\n",
        FOLDER / "python.md": "\n\n".join([_NOTICE, _PYTHON, *_classes()]) + "\n",
    }


def _commands(group: Any, path: str) -> Iterator[str]:
    for name, command in sorted(group.commands.items()):
        if hasattr(command, "commands"):
            yield from _commands(command, f"{path} {name}")
            continue
        yield f"## {path} {name}\n\n{_line(command.help)}"
        rows = [(_spelling(one), one.help) for one in command.params if one.name not in _COMMON_FLAGS]
        if rows:
            yield _table("Argument or flag", rows)


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.name).upper()
    has_default = parameter.default not in (None, False, "")
    default = f" {getattr(parameter.default, 'value', parameter.default)}" if has_default else ""
    return ", ".join([*parameter.opts, *parameter.secondary_opts]) + default


def _classes() -> Iterator[str]:
    public = {name: getattr(gpuwb, name) for name in gpuwb.__all__}
    yield "## Functions"
    yield _table("Function", [_member(name, item) for name, item in public.items() if inspect.isfunction(item)])
    for name in ("Workbench", "Plan", "Campaign", "Result", "Analysis"):
        members = [_member(*member) for member in inspect.getmembers(public[name]) if not member[0].startswith("_")]
        yield f"## {name}\n\n{_table('Member', members)}"


def _member(name: str, item: Any) -> tuple[str, str | None]:
    if inspect.isfunction(item):
        parameters = [one for one in inspect.signature(item).parameters.values() if one.name != "self"]
        name += str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))
    return name, inspect.getdoc(item)


def _table(heading: str, rows: list[tuple[str, str | None]]) -> str:
    lines = [f"| `{name}` | {_line(text)} |" for name, text in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


def _line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
