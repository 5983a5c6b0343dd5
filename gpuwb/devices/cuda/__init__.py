"""The `cuda` back end, for CuPy's CUDA and ROCm builds. Only a worker process imports it."""

import os
import sys
from collections.abc import Mapping, Sequence

from gpuwb.devices.protocol import Device, DeviceError
from gpuwb.model.results.records import Gpu, StopReason

# A user's own settings that would run a type on other units than those under test, choose other kernels than
# same-model GPUs run, drain the stream, or load all of cuBLAS at the start.
_DISTORTING_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "CUBLAS_EMULATE_DOUBLE_PRECISION",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLAS_EMULATION_STRATEGY",
    "ROCBLAS_USE_HIPBLASLT",
    "HIPBLASLT_TUNING_OVERRIDE_FILE",
    "CUDA_MODULE_LOADING",
    "CUDA_LAUNCH_BLOCKING",
    "HIP_LAUNCH_BLOCKING",
)


def open_device(gpu: Gpu, peers: Sequence[Gpu], figures: Mapping[str, float]) -> Device:
    """The GPU that this process is bound to. Its peers follow it among the visible devices."""
    for variable in _DISTORTING_VARIABLES:
        os.environ.pop(variable, None)
    # CuPy imports ml_dtypes wherever it is installed, which takes a second, and gpuwb needs none of it.
    hiding = _Hiding()
    sys.meta_path.insert(0, hiding)
    try:
        from gpuwb.devices.cuda.device import CudaDevice

        return CudaDevice(gpu, peers, figures)
    except DeviceError:
        raise
    except Exception as error:
        # A broken installation raises ImportError, OSError, RuntimeError or one of the compiler's own.
        cause = " ".join(str(error).split())[:300]
        raise DeviceError(StopReason.SET_UP, f"CuPy could not start: {type(error).__name__}: {cause}") from error
    finally:
        sys.meta_path.remove(hiding)


class _Hiding:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "ml_dtypes":
            raise ModuleNotFoundError(name)
