import secrets

import pytest

import gpuwb
from tests.clusters import View
from tests.hardware import fakes, machine  # noqa: F401


@pytest.fixture
def own(sandbox, wb, monkeypatch):
    """A second installation in the shared sandbox, which commands use, and a view of its namespace."""
    namespace = f"own-{secrets.token_hex(3)}"
    monkeypatch.setenv("GPUWB_NAMESPACE", namespace)
    workbench = gpuwb.connect()
    workbench.install("gpu-operator")
    view = View(sandbox, namespace)
    view.wb = workbench
    yield view
    workbench.uninstall(volumes=True)
    sandbox.api.delete(f"/api/v1/namespaces/{namespace}")
