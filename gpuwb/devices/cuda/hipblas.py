"""Matrix products on AMD: hipBLAS gemmEx, and hipBLASLt for fp8.

They are called through ctypes, because CuPy's ROCm build refuses bf16 and int32 matrices, and has no hipBLASLt.
"""

import contextlib
import ctypes
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from cupy.cuda import runtime

from gpuwb.devices.cuda.blas import (
    LT_WORKSPACE_BYTES,
    R_8F_E4M3,
    R_8I,
    R_16BF,
    R_16F,
    R_32F,
    R_32I,
    R_64F,
    Call,
    refusal,
)
from gpuwb.devices.protocol import DeviceError, Dimensions
from gpuwb.model.recipes.actions import Precision
from gpuwb.model.results.records import StopReason

_R_8F_E4M3_FNUZ = 1000
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32I = 2, 7, 9
_OP_N, _OP_T, _DEFAULT_ALGORITHM = 111, 112, 160
_ATOMICS_NOT_ALLOWED, _TRANSA, _MAX_WORKSPACE_BYTES = 0, 0, 1
_NOT_SUPPORTED, _ARCH_MISMATCH = 7, 8
# Room for a hipblasLtMatmulHeuristicResult_t, which begins with the algorithm.
_HEURISTIC_WORDS = 32
_MATRIX = (c_void_p, c_int, c_int)
_GEMM_EX = (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int)

_CALLS = {
    Precision.FP64: Call(R_64F, R_64F, _COMPUTE_64F, "f8"),
    Precision.FP32: Call(R_32F, R_32F, _COMPUTE_32F, "f4"),
    Precision.FP16: Call(R_16F, R_16F, _COMPUTE_32F, "f4"),
    Precision.BF16: Call(R_16BF, R_16BF, _COMPUTE_32F, "f4"),
    Precision.INT8: Call(R_8I, R_32I, _COMPUTE_32I, "i4"),
}


def has_fnuz(architecture: str) -> bool:
    return architecture.startswith("gfx94")


class Hipblas:
    def __init__(self, stream: int, architecture: str) -> None:
        self._stream, self._calls = stream, dict(_CALLS)
        if architecture.startswith(("gfx94", "gfx95", "gfx12")):
            operand = _R_8F_E4M3_FNUZ if has_fnuz(architecture) else R_8F_E4M3
            self._calls[Precision.FP8] = Call(operand, R_16BF, _COMPUTE_32F, "f4")
        self.precisions = list(self._calls)
        self._fp8: _Fp8Products | None = None
        library = _Library("hipBLAS", "libhipblas.so.3", "libhipblas.so.2")
        self._handle = library.create("hipblasCreate")
        library.call("hipblasSetStream", self._handle, c_void_p(stream))
        # Sums made with atomic additions differ from run to run.
        library.call("hipblasSetAtomicsMode", self._handle, _ATOMICS_NOT_ALLOWED)
        # rocBLAS, beneath it, chooses the kernels.
        version = ctypes.create_string_buffer(128)
        library.call("rocblas_get_version_string", version, c_size_t(len(version)))
        self._version = f"rocBLAS {version.value.decode()}"
        # ROCm 6 has these types under the _v2 name, and ROCm 7 has only them.
        self._gemm_ex = getattr(library.symbols, "hipblasGemmEx_v2", None) or library.symbols.hipblasGemmEx
        self._gemm_ex.argtypes = _GEMM_EX

    def version(self, precision: Precision | None = None) -> str:
        return self._fp8.version if precision is Precision.FP8 and self._fp8 else self._version

    def multiply(self, precision: Precision, shape: Dimensions, left: int, right: int, product: int) -> None:
        call = self._calls[precision]
        if precision is Precision.FP8:
            self._fp8 = self._fp8 or _Fp8Products(call, self._stream)
            status = self._fp8.multiply(shape, left, right, product)
        else:
            arguments = call.gemm_arguments(shape, left, right, product)
            status = self._gemm_ex(self._handle, _OP_T, _OP_N, *arguments, _DEFAULT_ALGORITHM)
        if status:
            is_declined = status in (_NOT_SUPPORTED, _ARCH_MISMATCH)
            raise refusal("hipBLAS", f"hipblasStatus_t {status}", precision, self._stream, is_declined=is_declined)


class _Fp8Products:
    def __init__(self, call: Call, stream: int) -> None:
        self._call, self._stream = call, stream
        self._library = library = _Library("hipBLASLt", "libhipblaslt.so.1", "libhipblaslt.so.0")
        self._handle, version = library.create("hipblasLtCreate"), c_int()
        library.call("hipblasLtGetVersion", self._handle, byref(version))
        self.version = f"hipBLASLt {version.value}"
        self._description = library.create("hipblasLtMatmulDescCreate", call.compute, R_32F)
        library.call("hipblasLtMatmulDescSetAttribute", self._description, _TRANSA, byref(c_int(_OP_T)), c_size_t(4))
        self._preference, room = library.create("hipblasLtMatmulPreferenceCreate"), c_uint64(LT_WORKSPACE_BYTES)
        library.call(
            "hipblasLtMatmulPreferenceSetAttribute", self._preference, _MAX_WORKSPACE_BYTES, byref(room), c_size_t(8)
        )
        self._workspace = c_void_p(runtime.malloc(LT_WORKSPACE_BYTES))
        self._plans: dict[Dimensions, tuple[list[c_void_p], Any]] = {}

    def multiply(self, shape: Dimensions, left: int, right: int, product: int) -> int:
        """Gives the library's status."""
        if shape not in self._plans and (status := self._plan(shape)):
            return status
        (of_right, of_left, output), algorithm = self._plans[shape]
        alpha, beta, result = map(c_void_p, (self._call.alpha, self._call.beta, product))
        return int(
            self._library.symbols.hipblasLtMatmul(
                self._handle, self._description, alpha, c_void_p(right), of_right, c_void_p(left), of_left,
                beta, result, output, result, output, algorithm,
                self._workspace, c_size_t(LT_WORKSPACE_BYTES), c_void_p(self._stream),
            )
        )  # fmt: skip

    def _plan(self, shape: Dimensions) -> int:
        layouts = [
            self._library.create("hipblasLtMatrixLayoutCreate", kind, c_uint64(rows), c_uint64(columns), c_int64(ld))
            for kind, rows, columns, ld in self._call.layouts(shape)
        ]
        algorithm, found = (c_uint64 * _HEURISTIC_WORDS)(), c_int()
        status: int = self._library.symbols.hipblasLtMatmulAlgoGetHeuristic(
            self._handle, self._description, *layouts, layouts[-1], self._preference, 1, algorithm, byref(found)
        )
        if status or not found.value:
            return status or _NOT_SUPPORTED
        self._plans[shape] = layouts, algorithm
        return 0


class _Library:
    def __init__(self, name: str, *files: str) -> None:
        """`files` are its names in ROCm 7 and 6."""
        self._name = name
        for file in files:
            with contextlib.suppress(OSError):
                self.symbols = ctypes.CDLL(file)
                return
        raise DeviceError(StopReason.SET_UP, f"{name} could not start: neither {' nor '.join(files)} can be loaded")

    def call(self, function: str, *arguments: object) -> None:
        """For set-up, in which no status is the GPU's fault."""
        if status := getattr(self.symbols, function)(*arguments):
            raise DeviceError(StopReason.SET_UP, f"{self._name} could not start: {function} gave status {status}")

    def create(self, function: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self.call(function, byref(made), *arguments)
        return made
