"""The control plane's programs: from PATH, or else installed once from conda-forge into the user's cache."""

import asyncio
import fcntl
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
from msgspec import Struct

from gpuwb.errors import GpuwbError

_SERVERS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager")
# kubernetes-server brings a kubelet with it, which is never started.
_PACKAGES = ("etcd", "kubernetes-server >=1.30", "kubernetes-client >=1.30")
_INSTALL_TIMEOUT_S = 600


class ProgramsUnavailableError(GpuwbError):
    """The control plane's programs are not on this machine, and could not be fetched."""


class Programs(Struct, frozen=True):
    etcd: str
    api_server: str
    scheduler: str
    controller_manager: str

    @property
    def kubectl(self) -> str:
        """Looked for only when wanted: the sandbox itself runs without it."""
        return _locate(("kubectl",))[0]


def find_programs() -> Programs:
    if sys.platform != "linux":
        raise ProgramsUnavailableError(f"the sandbox needs Linux, and this is {sys.platform}")
    return Programs(*_locate(_SERVERS))


def _locate(names: tuple[str, ...]) -> list[str]:
    """All from one place, so that their versions match."""
    on_path = [str(Path(found).absolute()) for name in names if (found := shutil.which(name))]
    if len(on_path) == len(names):
        return on_path
    prefix = platformdirs.user_cache_path("gpuwb") / "control-plane"
    try:
        install_once(prefix, names, _PACKAGES, "etcd and Kubernetes (160 MB)")
    except Exception as error:  # rattler's errors share no root.
        cause = " ".join(str(error).split()) or type(error).__name__
        missing = ", ".join(name for name in names if not shutil.which(name))
        raise ProgramsUnavailableError(
            f"the sandbox needs {missing}: not on PATH, and the install from conda-forge failed ({cause}). "
            "The conda environment in environment.yml brings them."
        ) from error
    return [str(prefix / "bin" / name) for name in names]


def install_once(prefix: Path, names: tuple[str, ...], packages: tuple[str, ...], what: str) -> None:
    """Install conda-forge's packages, unless the prefix has the programs `names` already."""
    finished = prefix / ".installed"

    def is_whole() -> bool:
        return finished.exists() and all((prefix / "bin" / name).exists() for name in names)

    if is_whole():
        return
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_whole():
            return
        print(f"Installing {what} from conda-forge into {prefix}, once", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        # A notebook's thread has an event loop already.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, asyncio.wait_for(_install(prefix, packages), _INSTALL_TIMEOUT_S)).result()
        finished.touch()


async def _install(prefix: Path, packages: tuple[str, ...]) -> None:
    import rattler

    downloads = prefix.with_suffix(".downloads")
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    shutil.rmtree(downloads, ignore_errors=True)
