"""Whether this machine can test its GPUs, and whether kind can pass them into a cluster."""

import importlib.metadata
import re
import shutil
import subprocess
import tomllib
from collections.abc import Iterator

from gpuwb.files.places import pod_path
from gpuwb.model.gpus.flavours import flavour_for
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.checkups import Checkup
from gpuwb.model.results.records import Gpu
from gpuwb.runner.engine.discovery import NoGpuError, discover_gpus

_CUPY_BUILDS = {"cupy-cuda12x": "cuda12", "cupy-cuda13x": "cuda13", "cupy-rocm-7-0": "rocm"}
_LEAST_DRIVER = 525
_BEFORE_TURING = re.compile(r"\b(G?[KMPV]\d+S?|GTX (9|10)\d\d|TITAN (V|Xp?))\b")
_INSTALL_DRIVER = "sudo ubuntu-drivers install --gpgpu"
_TOOLKIT_CONFIG = "/etc/nvidia-container-runtime/config.toml"
_VOLUME_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"
_RESTART_DOCKER = "sudo systemctl restart docker"


def check_host() -> Iterator[Checkup]:
    try:
        discovered = discover_gpus(Backend.CUDA)
    except NoGpuError as error:
        if pod_path("/proc/driver/nvidia/version").exists():
            yield Checkup("driver", "ok", "NVIDIA's kernel module is loaded")
            # Most often the libraries were upgraded, and the old module is still loaded.
            yield Checkup("NVML", "fail", error.cause, "nvidia-smi || sudo reboot")
        else:
            yield Checkup("driver", "fail", error.cause, _INSTALL_DRIVER)
        yield _cupy([])
        return
    gpus = [seen.gpu for seen in discovered]
    is_nvidia, driver = gpus[0].vendor != "amd", gpus[0].driver
    branch = (driver or "").partition(".")[0]
    if is_nvidia and branch.isdecimal() and int(branch) < _LEAST_DRIVER:
        yield Checkup("driver", "fail", f"{driver} is older than {_LEAST_DRIVER}, which CUDA 12 needs", _INSTALL_DRIVER)
    else:
        yield Checkup("driver", "ok", driver or "loaded, of an unknown version")
    reader, models = "NVML" if is_nvidia else "sysfs", ", ".join(sorted({gpu.model or "unknown" for gpu in gpus}))
    if lost := [seen.counters.lost for seen in discovered if seen.counters.lost]:
        yield Checkup(
            reader, "fail", f"{len(lost)} of {len(gpus)} GPUs do not answer: {lost[0]}", "gpuwb triage --local"
        )
    else:
        yield Checkup(reader, "ok", f"it lists {len(gpus)} of {models}")
    yield _cupy(gpus)


def check_kind() -> Iterator[Checkup]:
    yield _docker_runtime()
    try:
        is_set = tomllib.loads(pod_path(_TOOLKIT_CONFIG).read_text()).get(_VOLUME_MOUNTS) is True
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        fix = "sudo apt-get install --reinstall nvidia-container-toolkit"
        yield Checkup("volume mounts", "fail", f"{_TOOLKIT_CONFIG} cannot be read: {cause}", fix)
        return
    if is_set:
        yield Checkup("volume mounts", "ok", f"{_VOLUME_MOUNTS} is true")
    else:
        fix = f"sudo nvidia-ctk config --in-place --set {_VOLUME_MOUNTS}=true && {_RESTART_DOCKER}"
        yield Checkup("volume mounts", "fail", f"{_VOLUME_MOUNTS} is not true, so kind's node gets no GPU", fix)


def _cupy(gpus: list[Gpu]) -> Checkup:
    """Going by what is installed: only a test's worker imports CuPy."""
    best = min((flavour_for(gpu.vendor, _capability(gpu), gpu.driver) for gpu in gpus), default="cuda12")
    install = f"pip install '.[{best}]'"
    builds = [name for name in (*_CUPY_BUILDS, "cupy") if any(importlib.metadata.distributions(name=name))]
    if not builds:
        return Checkup("CuPy", "fail", "it is not installed", install)
    replace = f"pip uninstall -y {' '.join(builds)} && {install}"
    if builds[1:]:
        return Checkup("CuPy", "fail", f"{' and '.join(builds)} overwrite each other's files", replace)
    flavour, found = _CUPY_BUILDS.get(builds[0]), f"{builds[0]} {importlib.metadata.version(builds[0])}"
    # CUDA 12 serves whatever CUDA 13 does.
    if gpus and (flavour == best or (flavour, best) == ("cuda12", "cuda13")):
        return Checkup("CuPy", "ok", f"{found} suits these GPUs and their driver")
    if not gpus or flavour is None:
        return Checkup("CuPy", "unknown", f"whether {found} suits this machine is not known", "gpuwb check quick")
    return Checkup("CuPy", "fail", f"{found} cannot serve these GPUs with driver {gpus[0].driver}; {best} can", replace)


def _capability(gpu: Gpu) -> float:
    """Enough to tell the cards that CUDA 13 has dropped, which are known by name, from all later ones."""
    return 7.0 if _BEFORE_TURING.search(gpu.model or "") else 7.5


def _docker_runtime() -> Checkup:
    name = "Docker's runtime"
    if (docker := shutil.which("docker")) is None:
        return Checkup(name, "fail", "docker is not on PATH", "sudo apt-get install docker.io")
    start = "sudo systemctl start docker && sudo usermod -aG docker $USER"
    try:
        command = [docker, "info", "--format", "{{.DefaultRuntime}}"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Checkup(name, "fail", f"docker does not answer: {error}", start)
    if done.returncode or not (runtime := done.stdout.strip()):
        return Checkup(name, "fail", f"docker does not answer: {' '.join(done.stderr.split())[:300]}", start)
    if runtime != "nvidia":
        fix = f"sudo nvidia-ctk runtime configure --runtime=docker --set-as-default && {_RESTART_DOCKER}"
        return Checkup(name, "fail", f"the default is {runtime}, not nvidia", fix)
    return Checkup(name, "ok", "the default is nvidia")
