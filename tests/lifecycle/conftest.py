import contextlib

import pytest


@pytest.fixture
def colleague(monkeypatch, tmp_path):
    """Within it, commands are those of a second administrator, who has a history of their own."""

    @contextlib.contextmanager
    def as_colleague():
        with monkeypatch.context() as patched:
            patched.setenv("GPUWB_HOME", str(tmp_path / "colleague"))
            yield

    return as_colleague


@pytest.fixture(autouse=True)
def no_quarantine_is_left(wb, node):
    """The cap counts the whole cluster's."""
    yield
    if names := list(wb.nodes("gpuwb/quarantined")["node"]):
        wb.release(names)
