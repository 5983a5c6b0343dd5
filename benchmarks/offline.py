"""The GPU tests and the GPU benchmark, for a machine that may have no network. It needs only Python.

    python3 benchmarks/offline.py gather [--python-version 3.12] [--cupy cuda13|cuda12|rocm|installed]
    python3 benchmarks/offline.py run [options of gpu.py]

`gather` downloads wheels into .wheels, to be carried with the checkout. `run` installs from there, with no index.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_TOOLS = ("pip", "pytest", "pytest-timeout", "hypothesis")
# nvmath's other needs come with CuPy's toolkit. Without this list it would bring a second CUDA.
_BESIDE_INSTALLED_CUPY = ("nvmath-python>=1.1", "cuda-pathfinder")
_GLIBC_MINORS = range(17, 29)


def gather(wheels: Path, cupy: str, python_version: str, machine: str) -> None:
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    # Into a new folder, so that a failure leaves the old wheels, and a success no stale one.
    with tempfile.TemporaryDirectory(dir=wheels.parent) as folder:
        download = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--quiet",
            "--only-binary=:all:",
            "--dest",
            f"{folder}/new",
        ]
        download += ["--python-version", python_version, "--platform", f"manylinux2014_{machine}"]
        download += [f"--platform=manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS]
        if cupy == "installed":
            wanted = [name for name in groups["node"] if not name.startswith("numpy")]
            subprocess.run([*download, "--no-deps", *_BESIDE_INSTALLED_CUPY], check=True)
        else:
            wanted = [*groups["node"], *groups[cupy]]
        subprocess.run([*download, *wanted, *_TOOLS], check=True)
        shutil.rmtree(wheels, ignore_errors=True)
        Path(folder, "new").rename(wheels)
    sizes = [wheel.stat().st_size for wheel in wheels.glob("*.whl")]
    print(f"{wheels} holds {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB, for Python {python_version} on {machine}.")
    print("Carry it with the checkout, and run `make gpu` there.")


def run(wheels: Path, options: list[str]) -> int:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpuwb-gpu-") as folder:
        python, site = _install(wheels, Path(folder))
        paths = [ROOT, *site, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"E2E_DEVICE": "cuda", "PYTHONPATH": os.pathsep.join(map(str, paths))}
        # Or each worker would compile its imports anew, and `quick` would be timed with that.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        tests = [python, "-m", "pytest", "-p", "no:cacheprovider", "tests/devices/test_real_gpu.py"]
        benchmark = [python, "benchmarks/gpu.py", "--output", "reports/gpu.json", *options]
        # The benchmark runs after a failed test too: a GPU may not be had again soon.
        statuses = [
            subprocess.run(one, cwd=ROOT, env=environment, check=False).returncode for one in (tests, benchmark)
        ]
    tested, measured = ("passed" if status == 0 else "FAILED" for status in statuses)
    print(f"The tests {tested} and the benchmark {measured}, in {time.monotonic() - started:.0f} s.", file=sys.stderr)
    return int(any(statuses))


def _install(wheels: Path, folder: Path) -> tuple[str, list[Path]]:
    """Gives the Python to run, and what to add to its path. The machine's own packages are left as they are."""
    [pip] = wheels.glob("pip-*.whl")
    files = [wheel for wheel in wheels.glob("*.whl") if wheel != pip]
    install = [pip / "pip", "install", "--quiet", "--no-index", "--no-deps", "--root-user-action=ignore", *files]
    if not any(wheel.name.startswith("cupy") for wheel in files):
        subprocess.run([sys.executable, *install, "--target", folder], check=True)
        return sys.executable, [folder]
    # NVIDIA's libraries are looked for in site-packages only.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    subprocess.run([folder / "bin/python", *install], check=True)
    return str(folder / "bin/python"), []


def main() -> int:
    parser = argparse.ArgumentParser(description="The GPU tests and the GPU benchmark, with no network.")
    parser.add_argument("command", choices=("gather", "run"))
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels")
    parser.add_argument("--cupy", choices=("cuda13", "cuda12", "rocm", "installed"), default="cuda13")
    parser.add_argument("--python-version", default=".".join(platform.python_version_tuple()[:2]))
    parser.add_argument("--machine", default=platform.machine(), help="x86_64 or aarch64")
    options, for_benchmark = parser.parse_known_args()
    wheels = options.wheels.resolve()
    if wheels.exists() and any(path.suffix != ".whl" for path in wheels.iterdir()):
        parser.error(f"{wheels} holds other files than wheels. Name a folder that is only for them.")
    if options.command == "gather" and for_benchmark:
        parser.error(f"unrecognized arguments: {' '.join(for_benchmark)}")
    try:
        if options.command == "gather" or not any(wheels.glob("pip-*.whl")):
            gather(wheels, options.cupy, options.python_version, options.machine)
        return run(wheels, for_benchmark) if options.command == "run" else 0
    except subprocess.CalledProcessError:
        sys.exit(
            "The packages could not be had. On a machine with a network, run `make gpu-wheels PYTHON_VERSION=X.Y` "
            "with the GPU machine's Python version, and carry .wheels with the checkout."
        )


if __name__ == "__main__":
    raise SystemExit(main())
