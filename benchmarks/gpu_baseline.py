"""Bare rates of the vendor's matrix library and of the runtime's copies, for benchmarks/gpu.py.

It imports nothing from gpuwb, so that a slow call of ours cannot cancel out. It reads its order as JSON, and runs on
the first visible GPU with each library's default settings.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

# By type: its operands' and products' data types and sizes, NVIDIA's and AMD's compute types, and the type of alpha.
_TYPES = {
    "fp64": (1, 8, 1, 8, 70, 7, "f8"),
    "fp32": (0, 4, 0, 4, 68, 2, "f4"),
    "tf32": (0, 4, 0, 4, 77, None, "f4"),
    "fp16": (2, 2, 2, 2, 68, 2, "f4"),
    "bf16": (14, 2, 14, 2, 68, 2, "f4"),
    "int8": (3, 1, 10, 4, 72, 9, "i4"),
    "fp8": (28, 1, 14, 2, 68, 2, "f4"),
}
_SINCE_CAPABILITY = {"tf32": 80, "bf16": 80, "int8": 61, "fp8": 89}
_FNUZ = 1000
_WORKSPACE_BYTES = 32 << 20
_CALLS_IN_BATCH = 16


class RefusedError(Exception):
    pass


class Bench:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._allocations = seconds, []
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self.is_hip = runtime.is_hip
        self.architecture = runtime.getDeviceProperties(0).get("gcnArchName", b"").decode()
        self._prefix, self._transposed, self._plain = ("hipblas", 112, 111) if self.is_hip else ("cublas", 1, 0)
        if self.is_hip:
            self._files = "libhipblas.so.3", "libhipblaslt.so.1"
        else:
            # This finds cuBLAS wherever it is installed, and loads it.
            cupy.cuda.cublas.create()
            self._files = [f"lib{name}.so.{runtime.runtimeGetVersion() // 1000}" for name in ("cublas", "cublasLt")]

    def has(self, kind: str) -> bool:
        if not self.is_hip:
            return int(cupy.cuda.Device(0).compute_capability) >= _SINCE_CAPABILITY.get(kind, 0)
        return kind != "tf32" and (kind != "fp8" or self.architecture.startswith(("gfx94", "gfx95", "gfx12")))

    def product_rate(self, kind: str, side: int) -> float:
        operand, _, product, product_size, *computes, scalar = _TYPES[kind]
        operand = _FNUZ if kind == "fp8" and self.architecture.startswith("gfx94") else operand
        scalars = np.array([1, 0], scalar)
        alpha, beta = (c_void_p(scalars.ctypes.data + offset) for offset in (0, scalars.itemsize))
        a, b = (c_void_p(self._upload(_random_operand(kind, side, seed))) for seed in (1, 2))
        c, compute = c_void_p(self._allocate(side**2 * product_size)), computes[self.is_hip]
        if kind == "fp8":
            multiply = self._lt_matmul(side, (operand, product, compute), (alpha, a, b, beta, c))
        else:
            v2 = "" if self.is_hip else "_v2"
            handle = self._create(0, f"Create{v2}")
            self._function(0, f"SetStream{v2}")(handle, c_void_p(self._stream.ptr))
            matrices = alpha, a, operand, side, b, operand, side, beta, c, product, side
            arguments = handle, self._transposed, self._plain, side, side, side, *matrices, compute
            multiply = _bound(self._function(0, "GemmEx"), *arguments, 160 if self.is_hip else -1)
        return self._rate(multiply, 2 * side**3 / 1e12, self._seconds)

    def copy_rate(self, size: int, route: str) -> float:
        source, target = (self._allocate(size, place) for place in route.split(" to "))
        # Zeros would draw less power than data does.
        noise = np.random.default_rng(0).integers(0, 256, min(size, 64 << 20), np.uint8)
        for offset in range(0, size, noise.size):
            self._copy(source + offset, noise.ctypes.data, min(noise.size, size - offset))
        if route != "device to peer":
            return self._rate(lambda: self._copy(target, source, size), size / 1e9, self._seconds / 2)
        for one, other in ((0, 1), (1, 0)):
            with cupy.cuda.Device(one):
                if runtime.deviceCanAccessPeer(one, other):
                    runtime.deviceEnablePeerAccess(other)
        copy = _bound(runtime.memcpyPeerAsync, target, 1, source, 0, size, self._stream.ptr)
        return self._rate(copy, size / 1e9, self._seconds / 2)

    def _lt_matmul(self, side: int, types: tuple[int, int, int], pointers: tuple[c_void_p, ...]) -> Callable[[], Any]:
        (operand, product, compute), (alpha, a, b, beta, c) = types, pointers
        handle, description = self._create(1, "LtCreate"), self._create(1, "LtMatmulDescCreate", compute, 0)
        transa, transposed = 0 if self.is_hip else 3, c_int(self._transposed)
        self._function(1, "LtMatmulDescSetAttribute")(description, transa, byref(transposed), c_size_t(4))
        shape = c_uint64(side), c_uint64(side), c_int64(side)
        of_operand, of_product = (self._create(1, "LtMatrixLayoutCreate", kind, *shape) for kind in (operand, product))
        workspace, algorithm = c_void_p(self._allocate(_WORKSPACE_BYTES)), None
        if self.is_hip:
            preference, algorithm = self._create(1, "LtMatmulPreferenceCreate"), (c_uint64 * 32)()
            room = byref(c_uint64(_WORKSPACE_BYTES))
            self._function(1, "LtMatmulPreferenceSetAttribute")(preference, 1, room, c_size_t(8))
            layouts = of_operand, of_operand, of_product, of_product
            choose = self._function(1, "LtMatmulAlgoGetHeuristic")
            choose(handle, description, *layouts, preference, 1, algorithm, byref(c_int()))
        matrices = alpha, a, of_operand, b, of_operand, beta, c, of_product, c, of_product
        rest = algorithm, workspace, c_size_t(_WORKSPACE_BYTES), c_void_p(self._stream.ptr)
        return _bound(self._function(1, "LtMatmul"), handle, description, *matrices, *rest)

    def _rate(self, queue: Callable[[], Any], work: float, seconds: float) -> float:
        """Work a second, by the device's own timer, with the queue never empty and the first batch left out."""
        marks, started = [self._mark()], time.monotonic()
        while len(marks) < 4 or time.monotonic() - started < seconds:
            for _ in range(_CALLS_IN_BATCH):
                queue()
            marks.append(self._mark())
            marks[-2].synchronize()
        self._stream.synchronize()
        while self._allocations:
            self._allocations.pop()()
        return _CALLS_IN_BATCH * work * (len(marks) - 2) / (cupy.cuda.get_elapsed_time(marks[1], marks[-1]) / 1000)

    def _mark(self) -> Any:
        event = cupy.cuda.Event(block=True)
        event.record(self._stream)
        return event

    def _allocate(self, size: int, place: str = "device") -> int:
        with cupy.cuda.Device(int(place == "peer")):
            address = runtime.hostAlloc(size, 0) if place == "host" else runtime.malloc(size)
        self._allocations.append(_bound(runtime.freeHost if place == "host" else runtime.free, address))
        return address

    def _upload(self, array: np.ndarray) -> int:
        address = self._allocate(array.nbytes)
        self._copy(address, array.ctypes.data, array.nbytes)
        self._stream.synchronize()
        return address

    def _copy(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)

    def _function(self, library: int, name: str) -> Callable[..., Any]:
        def check(status: int, *_: object) -> None:
            if status:
                raise RefusedError(f"{self._prefix}{name} gave status {status}")

        function = getattr(ctypes.CDLL(self._files[library]), self._prefix + name)
        function.errcheck = check
        return function

    def _create(self, library: int, name: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self._function(library, name)(byref(made), *arguments)
        return made


def _bound(function: Callable[..., Any], *arguments: object) -> Callable[[], Any]:
    return lambda: function(*arguments)


def _random_operand(kind: str, side: int, seed: int) -> np.ndarray:
    """Of either sign from 1/8 to 2, with every mantissa bit random: the power that a GPU draws depends on the data."""
    chance = np.random.default_rng(seed)
    if kind in ("int8", "fp8"):
        codes = chance.integers(0, 256, side**2, np.uint8)
        return codes if kind == "int8" else codes & 0x9F | 0x20
    if kind == "fp64":
        return chance.integers(0, 2**64, side**2, np.uint64) & 0x803FFFFFFFFFFFFF | 0x3FC0000000000000
    if kind in ("fp32", "tf32"):
        return chance.integers(0, 2**32, side**2, np.uint32) & 0x81FFFFFF | 0x3E000000
    halves = chance.integers(0, 2**16, side**2, np.uint16)
    return halves & 0x8FFF | 0x3000 if kind == "fp16" else halves & 0x81FF | 0x3E00


def main() -> None:
    """A type that the GPU should have gets a rate, or None where its library refuses."""
    order = json.load(sys.stdin)
    bench, rates = Bench(order["seconds"]), {}
    for kind in filter(bench.has, _TYPES):
        try:
            rates[f"{kind}_rate"] = bench.product_rate(kind, order["sides"][kind])
        except (RefusedError, OSError) as error:
            rates[f"{kind}_rate"] = None
            print(f"no baseline for {kind}: {error}", file=sys.stderr)
    free = runtime.memGetInfo()[0]
    block, transfer = min(4 << 30, free // 3) & -16, min(256 << 20, free // 8) & -16
    # A copy within the device reads and writes each byte.
    rates["copy_rate"] = rates["memory_rate"] = 2 * bench.copy_rate(block, "device to device")
    rates["device_to_host_rate"] = bench.copy_rate(transfer, "device to host")
    rates["host_to_device_rate"] = bench.copy_rate(transfer, "host to device")
    if runtime.getDeviceCount() > 1:
        rates["peer_rate"] = bench.copy_rate(transfer, "device to peer")
    json.dump(rates, sys.stdout)


if __name__ == "__main__":
    main()
