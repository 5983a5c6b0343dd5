"""The environment that lets a worker see only the GPUs that it is to use, in that order."""

from collections.abc import Sequence

from gpuwb.devices.amd import rocr_selector
from gpuwb.model.results.records import Gpu


def binding_variables(gpus: Sequence[Gpu]) -> dict[str, str]:
    # A pod's file system may be read-only, and these few kernels compile in a moment.
    variables = {"CUPY_CACHE_IN_MEMORY": "1"}
    if gpus[0].vendor != "amd":
        return variables | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid or "" for gpu in gpus)}
    # HIP applies its own two variables after ROCr's, so an inherited one must not stand.
    in_order = ",".join(map(str, range(len(gpus))))
    variables |= dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), in_order)
    # Sums made with atomic additions differ from run to run, and a healthy GPU's digests would not repeat.
    variables["ROCBLAS_DEFAULT_ATOMICS_MODE"] = "0"
    return variables | {"ROCR_VISIBLE_DEVICES": ",".join(map(rocr_selector, gpus))}
