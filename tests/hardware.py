"""Fixtures for the hardware's edge: a fake GPU beneath real CuPy, and simulated GPUs."""

import fcntl
import importlib.metadata
import os
import shutil

import msgspec
import pytest

from gpuwb.model.gpus.simulated import SIMULATED_GPUS_VARIABLE, simulated_gpu
from tests.devices.fakes.build import build
from tests.devices.fakes.machine import FakeMachine
from tests.run_specs import H100

_PROGRAMS = ("gcc", "g++", "nm")
_PACKAGES = ("cupy-cuda13x", "ml-dtypes", "nvidia-cuda-nvrtc", "nvidia-nvml-dev", "nvmath-python")


@pytest.fixture(scope="session")
def fakes(tmp_path_factory):
    """The folder of the built fakes."""
    missing = [program for program in _PROGRAMS if not shutil.which(program)]
    missing += [name for name in _PACKAGES if not list(importlib.metadata.distributions(name=name))]
    if missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {', '.join(missing)}")
    # One for all of pytest's workers, which then share the kernels that NVRTC has compiled.
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "fakes"
    folder.mkdir(exist_ok=True)
    with (folder / "built").open("a+") as built:
        fcntl.flock(built, fcntl.LOCK_EX)
        if not os.fstat(built.fileno()).st_size:
            build(folder)
            built.write("yes")
    return folder


@pytest.fixture
def machine(fakes, tmp_path, monkeypatch):
    return FakeMachine(fakes, tmp_path, monkeypatch)


@pytest.fixture
def simulate(monkeypatch):
    """Gives this process a simulated GPU for each fault, or for each None."""

    def plant(*faults, model=H100, node="node"):
        gpus = [simulated_gpu(node, index, model, fault) for index, fault in enumerate(faults)]
        monkeypatch.setenv(SIMULATED_GPUS_VARIABLE, msgspec.json.encode(gpus).decode())
        return gpus

    return plant
