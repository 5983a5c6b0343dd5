"""An option that is declared is a parameter of its notebook, and a flag of its command."""

import pytest
import typer

from gpuwb.cli.main import app
from gpuwb.config.options import Options, WatchOptions, declared
from tests.commands import ROOT
from tests.product.surface import notebook


@pytest.mark.parametrize(
    ("kind", "name", "command"), [(Options, "manual_campaign", "run"), (WatchOptions, "auto_campaign", "watch")]
)
def test_every_option_reaches_its_notebook_and_its_command(kind, name, command):
    options, parameters = declared(kind), notebook(ROOT / f"notebooks/{name}.ipynb")
    assert not [key for key, option in options.items() if parameters.get(key) not in ("None", repr(option.default))]
    flags = {flag.name for flag in typer.main.get_command(app).commands[command].params}
    assert {key for key, option in options.items() if option.about.flags != ()} <= flags
