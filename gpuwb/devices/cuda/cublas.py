"""Matrix products on NVIDIA: cuBLAS gemmEx, and cuBLASLt for fp8."""

import numpy as np
from cupy.cuda import cublas, runtime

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

_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32I, _COMPUTE_32F_FAST_TF32 = 68, 70, 72, 77
_OP_N, _OP_T, _DEFAULT_ALGORITHM = 0, 1, -1
# Without it, split sums may be rounded to the output's type, which hides small errors from the digests.
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
# CUBLAS_STATUS_ARCH_MISMATCH and CUBLAS_STATUS_NOT_SUPPORTED.
_DECLINED = (8, 15)

_CALLS = {
    Precision.FP64: Call(R_64F, R_64F, _COMPUTE_64F, "f8"),
    Precision.FP32: Call(R_32F, R_32F, _COMPUTE_32F, "f4"),
    Precision.TF32: Call(R_32F, R_32F, _COMPUTE_32F_FAST_TF32, "f4"),
    Precision.FP16: Call(R_16F, R_16F, _COMPUTE_32F, "f4"),
    Precision.BF16: Call(R_16BF, R_16BF, _COMPUTE_32F, "f4"),
    Precision.INT8: Call(R_8I, R_32I, _COMPUTE_32I, "i4"),
    Precision.FP8: Call(R_8F_E4M3, R_16BF, _COMPUTE_32F, "f4"),
}
_LEAST_CAPABILITY = {Precision.TF32: 80, Precision.BF16: 80, Precision.INT8: 61, Precision.FP8: 89}


class Cublas:
    def __init__(self, stream: int, capability: int) -> None:
        self.precisions = [precision for precision in _CALLS if capability >= _LEAST_CAPABILITY.get(precision, 0)]
        self._stream = stream
        self._fp8: _Fp8Products | None = None
        try:
            self._handle = cublas.create()
            cublas.setMathMode(self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
            self._version = str(cublas.getVersion(self._handle))
        except cublas.CUBLASError as error:
            raise DeviceError(StopReason.SET_UP, f"cuBLAS could not start: {error}") from error

    def version(self, precision: Precision | None = None) -> str:
        """cuBLASLt is part of cuBLAS."""
        return self._version

    def multiply(self, precision: Precision, shape: Dimensions, left: int, right: int, product: int) -> None:
        if precision is Precision.FP8:
            self._fp8 = self._fp8 or _Fp8Products(self._stream)
            self._fp8.multiply(shape, left, right, product)
            return
        arguments = _CALLS[precision].gemm_arguments(shape, left, right, product)
        try:
            cublas.gemmEx(self._handle, _OP_T, _OP_N, *arguments, _DEFAULT_ALGORITHM)
        except cublas.CUBLASError as error:
            raise refusal("cuBLAS", error, precision, self._stream, is_declined=error.status in _DECLINED) from error


class _Fp8Products:
    def __init__(self, stream: int) -> None:
        self._call, self._stream = _CALLS[Precision.FP8], stream
        self._layouts: dict[Dimensions, list[int]] = {}
        try:
            from nvmath.bindings import cublasLt

            self._lt = cublasLt
            self._handle = cublasLt.create()
            # FAST_ACCUM stays off: with it, sums lose bits.
            self._description = cublasLt.matmul_desc_create(self._call.compute, R_32F)
            transposed = np.array(_OP_T, np.int32)
            cublasLt.matmul_desc_set_attribute(
                self._description, cublasLt.MatmulDescAttribute.TRANSA, transposed.ctypes.data, transposed.nbytes
            )
        except Exception as error:
            # nvmath's errors for a missing driver, library or symbol share no root.
            raise DeviceError(StopReason.SET_UP, f"cuBLASLt could not start: {error}") from error
        self._workspace = runtime.malloc(LT_WORKSPACE_BYTES)

    def multiply(self, shape: Dimensions, left: int, right: int, product: int) -> None:
        lt, call = self._lt, self._call
        try:
            if shape not in self._layouts:
                self._layouts[shape] = [lt.matrix_layout_create(*layout) for layout in call.layouts(shape)]
            of_right, of_left, output = self._layouts[shape]
            # With no algorithm named, the library chooses one and remembers it.
            lt.matmul(
                self._handle, self._description, call.alpha, right, of_right, left, of_left,
                call.beta, product, output, product, output, 0, self._workspace, LT_WORKSPACE_BYTES, self._stream,
            )  # fmt: skip
        except lt.cuBLASLtError as error:
            raise refusal(
                "cuBLAS", error, Precision.FP8, self._stream, is_declined=error.status in _DECLINED
            ) from error
