"""No Docker engine is needed: the Dockerfile's own pip steps are carried out in a new virtual environment."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.commands import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
_, *_PARTS = re.split(r"^FROM (\S+) AS (\S+)$", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
STAGES = {name: (base, body.splitlines()) for base, name, body in zip(*[iter(_PARTS)] * 3, strict=True)}


def steps(stage):
    base, lines = STAGES[stage]
    return [*(steps(base) if base in STAGES else ()), *lines]


def carry_out(lines, folder, environment):
    for word, _, rest in (line.partition(" ") for line in lines):
        # The other steps would change this machine's own packages.
        if word == "RUN" and rest.startswith("python -m pip"):
            subprocess.run(rest, shell=True, check=True, cwd=folder, env=environment)
        elif word == "COPY" and "--from" not in rest:
            for source in shlex.split(rest)[:-1]:
                if (ROOT / source).is_dir():
                    shutil.copytree(ROOT / source, folder / source, ignore=shutil.ignore_patterns("__pycache__"))
                else:
                    shutil.copy(ROOT / source, folder)


@pytest.mark.timeout(900)
def test_the_node_image_installs_the_runner_alone_with_its_recipes_and_kernels(tmp_path):
    source, programs = tmp_path / "src", tmp_path / "venv" / "bin"
    source.mkdir()
    # Far quicker than ensurepip, whose pip the first step would replace anyway.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", programs.parent], check=True)
    environment = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"PIP_QUIET": "1", "PIP_COMPILE": "0"}
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", programs / "python", "install", "pip"], check=True, env=environment
    )
    # CuPy and cuBLAS are a gigabyte, and the kernels' own tests install CuPy.
    node_steps = [line for line in steps("cuda12") if "--group cuda12" not in line and line not in steps("base")]
    carry_out([*steps("wheel"), *node_steps], source, environment)

    def inside(*words):
        return subprocess.run([programs / words[0], *words[1:]], capture_output=True, text=True, check=True).stdout

    assert {
        row["verdict"] for row in json.loads(inside("gpuwb", "check", "quick", "--device", "sim", "-o", "json"))
    } == {"pass"}
    installed = {item["name"].lower() for item in json.loads(inside("pip", "list", "--format", "json"))}
    assert not installed & {"pandas", "plotly", "jupyterlab", "ipython", "kubernetes"}
    (wheel,) = (source / "dist").iterdir()
    shipped = set(zipfile.ZipFile(wheel).namelist())
    for folder, pattern in (("", "gpuwb/**/*.cu"), ("", "gpuwb/views/templates/*"), ("gpuwb/", "notebooks/*.ipynb")):
        files = {f"{folder}{path.relative_to(ROOT)}" for path in ROOT.glob(pattern)}
        assert files
        assert files <= shipped


def test_the_images_groups_agree_with_the_packages_own_requirements():
    groups, project = PROJECT["dependency-groups"], PROJECT["project"]
    assert set(groups["node"]) < set(project["dependencies"])
    for flavour in ("cuda12", "cuda13", "rocm"):
        assert groups[flavour] == project["optional-dependencies"][flavour]
        assert any(f"--group {flavour}" in line for line in steps(flavour))


def test_every_base_is_pinned_and_only_rocm_is_root():
    assert all(re.search(r":\d+\.\d+\.\d+", base) for base, _ in STAGES.values() if base not in STAGES)
    assert [name for name in ("cuda12", "cuda13", "rocm", "workbench") if "USER 10001" not in steps(name)] == ["rocm"]
