import contextlib
import gc
import os
import secrets
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import preloading

pytest_plugins = ["tests.hardware", "tests.buckets", "tests.claims"]

H100 = "NVIDIA H100 80GB HBM3"
MI300X = "AMD Instinct MI300X"

# The tests start hundreds of interpreters, each of which would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# And each would start BLAS threads, which spin while they wait for work.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# So do the threads of each sandbox's control plane, which also collects its garbage too eagerly for a small heap.
os.environ.setdefault("GOMAXPROCS", "1")
os.environ.setdefault("GOGC", "400")
# As the command does.
gc.set_threshold(50_000)
sys.modules.setdefault("rfc3987_syntax", None)

# The slowest folders go first, so that no worker is left alone with a long file at the end.
FIRST = (
    *("devices", "sandbox", "e2e", "runner"),
    *("product", "cli", "console", "campaign", "lifecycle", "watcher", "notifications", "deploy", "automation"),
    *("views", "health", "stress"),
)

# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=fuzz looks for new ones.
settings.register_profile(
    "quick", max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("fuzz", settings.get_profile("quick"), max_examples=5000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(FIRST)))


def unavailable(reason):
    """Skip a test whose tools cannot be had, except in CI, where that would hide it."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps every test away from the user's history, reports and cluster."""
    for name in [name for name in os.environ if name.startswith(("GPUWB_", "KUBERNETES_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GPUWB_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def fork_servers():
    """Gives a context within which processes are forked."""

    @contextlib.contextmanager
    def in_use():
        with pytest.MonkeyPatch.context() as patched:
            if address:
                patched.setenv(preloading.ADDRESS, address)
                preloading.turn_on(patched.setattr)
            yield

    with preloading.serving() if preloading.is_wanted() else contextlib.nullcontext() as address:
        yield in_use


@pytest.fixture(scope="module", autouse=True)
def preloaded(request, fork_servers):
    """But for the folders that test how processes are started and ended."""
    is_on = request.path.parent.name not in ("runner", "devices", "sandbox", "e2e")
    with fork_servers() if is_on else contextlib.nullcontext():
        yield is_on


@pytest.fixture
def samples():
    folder = Path(__file__).resolve().parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the folder of published samples is absent")
    return folder


@pytest.fixture(scope="session")
def programs():
    from gpuwb.sandbox.control_plane.programs import ProgramsUnavailableError, find_programs

    try:
        return find_programs()
    except ProgramsUnavailableError as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def sandboxes(programs, tmp_path_factory):
    from tests.sandboxes import Sandboxes

    with contextlib.closing(Sandboxes(lambda: tmp_path_factory.mktemp("sandbox"))) as lender:
        yield lender


@pytest.fixture(scope="module")
def sandbox(sandboxes, preloaded):
    """As new for each file, so that what a test meets does not depend on how the files fell among the workers."""
    with sandboxes.lent(preloaded) as lent:
        yield lent


@pytest.fixture
def node(sandbox):
    """Adds nodes to the shared sandbox for the length of one test."""
    from gpuwb.model.gpus.simulated import Fault
    from gpuwb.sandbox.fleet import FleetNode

    added = []

    def add(gpus=2, model=H100, faults=None, name=None, **more):
        name = name or f"node-{secrets.token_hex(3)}"
        faults = {index: Fault(fault) for index, fault in (faults or {}).items()}
        sandbox.add_node(FleetNode(name=name, model=model, gpus=gpus, faults=faults, **more))
        added.append(name)
        return name

    yield add
    for name in added:
        if sandbox.api.find(f"/api/v1/nodes/{name}", dict):
            sandbox.remove_node(name)
    # Or each later test of the file would take them into its new history.
    results = {"labelSelector": "gpuwb/kind in (record,campaign,entry,failure-log)"}
    sandbox.api.send("DELETE", "/api/v1/namespaces/gpuwb/configmaps", query=results)
    for namespace in ("gpuwb", "default"):
        sandbox.api.send("DELETE", f"/api/v1/namespaces/{namespace}/events")


@pytest.fixture
def wb(sandbox, monkeypatch):
    """A workbench on the shared sandbox, which commands started by the test reach too."""
    import gpuwb

    monkeypatch.setenv("KUBECONFIG", str(sandbox.kubeconfig))
    return gpuwb.connect()


@pytest.fixture
def browser():
    """For one test: while Playwright is open, its event loop keeps this thread from running another."""
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        unavailable("Chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    # Or each page would have Chromium draw its own toolbar and address bar too.
    quiet.append("--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def tenant(sandbox):
    """Makes other people's pods, for the length of one test."""
    from tests.sandbox.pods import Pod, tenant_container

    made = []

    def add(node, gpus=1, vendor="nvidia", **spec):
        made.append(Pod(sandbox, node, tenant_container(gpus=gpus, vendor=vendor), **spec))
        return made[-1]

    yield add
    for pod in made:
        sandbox.api.delete(pod.path, grace_s=0)


@pytest.fixture
def view(sandbox):
    from tests.clusters import View

    return View(sandbox)
