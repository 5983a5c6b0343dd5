"""`make gpu-wheels`, and then `make gpu` with no index, on the fake GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices.fakes.build import package_folder

ROOT = Path(__file__).parents[2]
# What a machine that "has CuPy" has, and ml_dtypes for the fake.
_ON_THE_MACHINE = ("cupy", "cupyx", "cupy_backends", "numpy", "nvidia", "cuda", "ml_dtypes")


@pytest.mark.timeout(900)
def test_the_gathered_wheels_are_all_that_a_machine_with_cupy_needs(machine, tmp_path):
    machine.add_nvidia()
    checkout, bare = tmp_path / "checkout", tmp_path / "bare"
    for folder in ("gpuwb", "recipes", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    [site] = bare.glob("lib/python*/site-packages")
    for name in _ON_THE_MACHINE:
        for path in package_folder("numpy").parent.glob(f"{name}*"):
            (site / path.name).exists() or (site / path.name).symlink_to(path)

    gathered = subprocess.run(
        ["make", "gpu-wheels", "CUPY=installed", f"PYTHON={sys.executable}"], cwd=checkout, check=False
    )
    if gathered.returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs a package index")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTEST_"))}
    environment |= {"PYTHONPATH": os.environ["FAKE_LIBRARIES"], "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1"}
    environment |= {"PIP_COMPILE": "0"}
    command = ["make", "gpu", f"PYTHON={bare}/bin/python", "OPTIONS=--seconds 0.01 --size 64"]
    ran = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)

    assert "The tests passed" in ran.stderr, ran.stdout + ran.stderr
    assert set(json.loads((checkout / "reports/gpu.json").read_text())["missed"]) <= {"quick_s"}
