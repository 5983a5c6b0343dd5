"""What NVIDIA's and AMD's matrix libraries have in common.

Both are column-major, so row-major A @ B.T is asked for as B.T @ A. That is the one layout that fp8 and int8 take.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import numpy as np
from cupy.cuda import runtime

from gpuwb.devices.protocol import DeviceError, Dimensions
from gpuwb.model.recipes.actions import Precision
from gpuwb.model.results.records import StopReason

LT_WORKSPACE_BYTES = 32 << 20
# cudaDataType, whose numbers hipDataType shares. CuPy lacks names for several.
R_32F, R_64F, R_16F, R_8I, R_32I, R_16BF, R_8F_E4M3 = 0, 1, 2, 3, 10, 14, 28
# Every GPU has these, so a library that declines one does not work. `quick` must not pass on its memory test alone.
_UNIVERSAL = (Precision.FP64, Precision.FP32, Precision.FP16)
# The libraries read alpha and beta from the host, in the type of the computation.
_SCALARS = {kind: np.array([1, 0], kind) for kind in ("f8", "f4", "i4")}


class Blas(Protocol):
    @property
    def precisions(self) -> Collection[Precision]: ...

    def version(self, precision: Precision | None = None) -> str:
        """Of the library that multiplies this type."""

    def multiply(self, precision: Precision, shape: Dimensions, left: int, right: int, product: int) -> None: ...


class Call(NamedTuple):
    operand: int
    product: int
    compute: int
    scalar: str

    @property
    def alpha(self) -> int:
        return int(_SCALARS[self.scalar].ctypes.data)

    @property
    def beta(self) -> int:
        return self.alpha + _SCALARS[self.scalar].itemsize

    def gemm_arguments(self, shape: Dimensions, left: int, right: int, product: int) -> tuple[int, ...]:
        """Those of gemmEx, from its `m` to its compute type."""
        m, n, k = shape
        operands = right, self.operand, k, left, self.operand, k
        return n, m, k, self.alpha, *operands, self.beta, product, self.product, n, self.compute

    def layouts(self, shape: Dimensions) -> list[tuple[int, int, int, int]]:
        """For an Lt library: the type, rows, columns and leading dimension of the right, the left and the product."""
        m, n, k = shape
        return [(self.operand, k, n, k), (self.operand, k, m, k), (self.product, n, m, n)]


def refusal(library: str, cause: object, precision: Precision, stream: int, *, is_declined: bool) -> DeviceError:
    if is_declined and precision not in _UNIVERSAL:
        return DeviceError(
            StopReason.UNSUPPORTED, f"the BLAS library does not support {precision} on this GPU: {cause}"
        )
    # A GPU's fault shows in the library only as a failed launch. Synchronising raises the error behind it.
    runtime.streamSynchronize(stream)
    return DeviceError(StopReason.SET_UP, f"{library} failed: {cause}")
