"""The commands, called in this process, for tests that need no signal, kernel or interpreter of their own."""

import contextlib
import io
import json
from unittest.mock import patch

import pytest

from gpuwb.cli.main import main


def called(*arguments, status=0):
    """What it wrote to standard output, and to standard error."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["gpuwb", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert ending.value.code == status, out.getvalue() + err.getvalue()
    assert "Traceback" not in err.getvalue(), err.getvalue()
    return out.getvalue(), err.getvalue()


def listed(*arguments, status=0):
    return json.loads(called(*arguments, "-o", "json", status=status)[0])


def refused(*arguments):
    out, err = called(*arguments, status=2)
    assert out == ""
    return err
