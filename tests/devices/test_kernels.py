"""The CUDA source itself: compiled by NVRTC and hipRTC, and executed under g++ against the NumPy back end."""

import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import platformdirs
import pytest

from gpuwb.devices.formats import FNUZ_FORMATS, FORMATS
from gpuwb.devices.host import HostDevice
from gpuwb.devices.protocol import ALL_ONES, DIGEST_LANES, DIGEST_WORDS, TALLY_WORDS, Buffer, Pattern, Shape
from gpuwb.model.recipes.actions import Precision
from gpuwb.sandbox.control_plane.programs import install_once
from gpuwb.stress.known_answers import exact_rows
from tests.devices.fakes.build import KERNELS
from tests.devices.fakes.gpu import DATA_TYPES, GEMM_EX

WORDS = 40_002
PATTERNS = [Pattern(shape, seed=0x1234_5678_9ABC, keep=ALL_ONES - 0xF0, flip=0xFF << 20) for shape in Shape]
HOST = HostDevice(1 << 20)


@pytest.fixture
def launch(fakes):
    library = ctypes.CDLL(str(fakes / "kernels.so"))

    def launch(kernel, *arguments, blocks=7, first_block=0):
        values = [argument.ctypes.data if isinstance(argument, np.ndarray) else argument for argument in arguments]
        packed = (ctypes.c_uint64 * len(values))(*values)
        assert getattr(library, f"launch_{kernel}")(first_block, blocks, 256, packed) == len(values)

    return launch


def words(count=WORDS):
    return np.zeros(count, np.uint64)


def buffer(array):
    return Buffer(array, array.nbytes)


def compile_with_nvrtc(source, architecture):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram((KERNELS / source).read_bytes(), source.encode(), 0, [], [])
    [status] = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{architecture}".encode()])
    log, ptx = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1], b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log.strip(b"\0 ")) == (0, b"")
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
    nvrtc.nvrtcGetPTX(program, ptx)
    return dict(re.findall(r"\.entry (\w+)\((.*?)\n}", ptx.decode(), re.DOTALL))


@pytest.mark.usefixtures("fakes")
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_every_kernel_compiles_cleanly_to_wide_loads_and_stores(architecture):
    kernels = compile_with_nvrtc("stress.cu", architecture)
    wide = r"\.global(\.nc)?\.(v2\.[ub]64|v4\.[ub]32)"
    assert {name for name, ptx in kernels.items() if re.search(f"ld{wide}", ptx)} == {"verify", "digest", "compare"}
    assert {name for name, ptx in kernels.items() if re.search(f"st{wide}", ptx)} >= {"fill", "verify"}
    assert not [name for name, ptx in kernels.items() if ".local" in ptx]
    before_a_store = kernels["verify"][: re.search(f"st{wide}", kernels["verify"]).start()]
    assert len(re.findall(f"ld{wide}", before_a_store)) >= 4


@pytest.mark.usefixtures("fakes")
@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_the_units_kernel_compiles_to_the_instructions_that_it_is_to_test(architecture):
    [ptx] = compile_with_nvrtc("units.cu", architecture).values()
    special = [f"{name}.approx" for name in ("ex2", "lg2", "sin", "rcp", "rsqrt")]
    atomics = [f"{space}.{name}" for space in ("shared", "global") for name in ("add", "max", "exch")]
    others = ["fma.rn.f32", "fma.rn.f64", "ld.volatile.shared", "shfl.sync", "vote.sync.ballot", "%smid"]
    assert not [name for name in (*special, *atomics, *others) if name not in ptx]
    assert (ptx.count("%smid"), ".local" in ptx) == (2, False)


_COMPILE_WITH_HIPRTC = """
import ctypes, pathlib, sys
library, source, architecture = ctypes.CDLL(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]
program, size = ctypes.c_void_p(), ctypes.c_size_t()
library.hiprtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
status = library.hiprtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(f"--offload-arch={architecture}".encode()))
what = "ProgramLog" if status else "Code"
getattr(library, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
made = ctypes.create_string_buffer(size.value)
getattr(library, f"hiprtcGet{what}")(program, made)
sys.stdout.buffer.write(made.raw)
"""


@pytest.fixture(scope="module")
def hiprtc():
    prefix = platformdirs.user_cache_path("gpuwb") / "hiprtc"
    try:
        install_once(prefix, (), ("hip-runtime-amd ==6.3.3",), "hipRTC (450 MB)")
    except Exception as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs hipRTC: {error}")
    return prefix / "lib/libhiprtc.so"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("architecture", ["gfx942", "gfx90a", "gfx1100"])
@pytest.mark.parametrize("source", sorted(KERNELS.glob("*.cu")), ids=lambda path: path.name)
def test_every_kernel_compiles_for_amd(hiprtc, source, architecture):
    made = subprocess.check_output([sys.executable, "-c", _COMPILE_WITH_HIPRTC, hiprtc, source, architecture])
    assert made.startswith(b"\x7fELF"), made.decode(errors="replace")
    kernels = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(\w+\)\s)?(\w+)\(', source.read_text())
    assert kernels
    assert not [name for name in kernels if f"{name}.kd".encode() not in made]


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.shape.name)
def test_patterns_and_tallies_are_the_same_as_the_processors(launch, pattern):
    guarded, on_host, first_word = words(WORDS + 4), words(), 5 << 33
    memory = guarded[2:-2]
    launch("fill", memory, WORDS // 2, first_word, *pattern)
    HOST.fill(buffer(on_host), pattern, first_word)
    assert (memory == on_host).all()

    tallies = words(TALLY_WORDS), words(TALLY_WORDS)
    for spoilt in (memory, on_host):
        spoilt[[3, 100, WORDS - 1]] ^= np.array([1, 1 << 63, 6], np.uint64)
    launch("verify", memory, WORDS // 2, first_word, *pattern, 1, tallies[0])
    HOST.verify(buffer(on_host), pattern, buffer(tallies[1]), first_word, invert=True)

    assert tallies[0].tolist() == tallies[1].tolist()
    assert tallies[0][:3].tolist() == [3, 1 << 63 | 7, first_word + 3 ^ ALL_ONES]
    assert (memory == on_host).all()
    assert not guarded[[0, 1, -2, -1]].any()


def test_indexes_past_32_bits_reach_the_right_words(launch):
    blocks = 2**24 + 3
    skipped_pairs, memory = (blocks - 1) * 256, words(512)
    # Only the last block runs, as if the 64 GiB before it were there.
    base = memory.ctypes.data - 16 * skipped_pairs
    launch("fill", base, blocks * 256, 0, *Pattern(Shape.OWN_ADDRESS), blocks=blocks, first_block=blocks - 1)
    assert memory.tolist() == [16 * skipped_pairs + 8 * place for place in range(512)]


def test_an_error_count_does_not_overflow_32_bits(launch):
    tally = words(TALLY_WORDS)
    tally[0] = 2**32 - 1
    launch("verify", words(), WORDS // 2, 0, *Pattern(Shape.CONSTANT, 1), 0, tally)
    assert tally[0] == 2**32 - 1 + WORDS


def digests(launch, product, precision):
    """The digest and the not-finite flag, once the kernel and the processor have agreed on them."""
    element, slots = FORMATS[precision].product, (words(DIGEST_WORDS), words(DIGEST_WORDS))
    masks = element.exponent_bits, element.lowest_exponent_bits, element.sign_bits
    launch("digest", product, len(product) // 2, *masks, slots[0])
    HOST.digest(buffer(product), precision, buffer(slots[1]))
    [agreed] = {(int(slot[:DIGEST_LANES].sum()), bool(slot[DIGEST_LANES])) for slot in slots}
    return agreed


def test_the_digest_changes_with_any_bit_and_with_two_sign_bits(launch):
    product = words()
    HOST.fill(buffer(product), Pattern(Shape.RANDOM))
    seen = {digests(launch, product, Precision.INT8)}
    for places, bit in [*(([30_001], bit) for bit in range(64)), ([7, 30_001], 63)]:
        spoilt = product.copy()
        spoilt[places] ^= np.uint64(1 << bit)
        seen.add(digests(launch, spoilt, Precision.INT8))
    assert len(seen) == 66


@pytest.mark.parametrize("precision", [Precision.FP64, Precision.FP32, Precision.FP16, Precision.BF16])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("number", "flagged"), [(np.nan, True), (np.inf, True), (65504, False)])
def test_the_digest_flags_what_is_not_finite(launch, precision, sign, number, flagged):
    numbers = np.ones(64)
    numbers[37] = np.copysign(number, sign)
    assert digests(launch, FORMATS[precision].product.encode(numbers).view(np.uint64), precision)[1] is flagged


@pytest.mark.parametrize("precision", [Precision.FP64, Precision.FP32, Precision.BF16, Precision.INT8])
def test_compare_names_the_element_and_forgives_only_the_sign_of_a_zero(launch, precision):
    element, answers = FORMATS[precision].product, np.arange(8.0 * 17) - 5
    numbers = np.resize(answers, 50_000)
    numbers[5], numbers[49_001] = -0.0, -numbers[49_001]
    product, expected = (element.encode(array).view(np.uint64) for array in (numbers, answers))
    tallies = words(TALLY_WORDS), words(TALLY_WORDS)

    layout = 8 * element.size, element.sign_bits
    launch("compare", product, len(product) // 2, expected, len(expected) // 2, *layout, tallies[0])
    HOST.compare(buffer(product), precision, buffer(expected), buffer(tallies[1]))

    assert tallies[0].tolist() == tallies[1].tolist()
    assert (tallies[0][0], tallies[0][4]) == (1, 49_001)


@pytest.mark.parametrize("precision", [precision for precision in Precision if precision is not Precision.INT8])
def test_random_operands_are_of_both_signs_between_an_eighth_and_two(precision):
    element, operand = FORMATS[precision].operand, words()
    HOST.fill(buffer(operand), Pattern(Shape.RANDOM, 1, *element.random_masks()))
    numbers = element.decode(operand)
    assert 0.125 <= abs(numbers).min() < 0.13
    assert 1.8 < abs(numbers).max() < 2
    assert 0.48 < (numbers < 0).mean() < 0.52


@pytest.mark.parametrize("layout", [*FORMATS.values(), FNUZ_FORMATS[Precision.FP8]])
def test_every_band_holds_its_random_operands_and_its_known_answers_exactly(layout):
    left, right = (rows.astype(np.float64) for rows in exact_rows(layout, 1024))
    for left_shift, right_shift in layout.bands:
        operand = words()
        HOST.fill(buffer(operand), Pattern(Shape.RANDOM, 1, *layout.operand.random_masks(left_shift)))
        assert np.isfinite(layout.operand.decode(operand)).all()
        operands = [(layout.operand, rows * 2.0**shift) for rows, shift in ((left, left_shift), (right, right_shift))]
        for element, numbers in (*operands, (layout.product, operands[0][1] @ operands[1][1].T)):
            assert (element.decode(element.encode(numbers)) == numbers).all()


@pytest.mark.usefixtures("fakes")
def test_our_bf16_and_fp8_agree_with_ml_dtypes():
    import ml_dtypes

    bf16, fp8 = FORMATS[Precision.BF16].operand, FORMATS[Precision.FP8].operand
    sums, codes, small = np.arange(-70_000, 70_000.0), np.arange(256, dtype=np.uint8), np.arange(-16, 17.0)
    assert (bf16.decode(bf16.encode(sums)) == sums.astype("f4").astype(ml_dtypes.bfloat16).astype("f4")).all()
    np.testing.assert_array_equal(fp8.decode(codes), codes.view(ml_dtypes.float8_e4m3fn).astype("f4"))
    assert (fp8.encode(small) == small.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)).all()
    fnuz = FNUZ_FORMATS[Precision.FP8].operand
    np.testing.assert_array_equal(fnuz.decode(codes), codes.view(ml_dtypes.float8_e4m3fnuz).astype("f4"))
    assert (fnuz.encode(small) == small.astype(ml_dtypes.float8_e4m3fnuz).view(np.uint8)).all()


@pytest.mark.usefixtures("fakes")
def test_the_fake_librarys_constants_are_nvidias():
    from nvmath import CudaDataType
    from nvmath.bindings.cublas import ComputeType

    kinds = {CudaDataType(code).name.removeprefix("CUDA_R_"): kind for code, kind in DATA_TYPES.items()}
    floats = {"64F": "f8", "32F": "f4", "16F": "f2", "16BF": "bfloat16", "8F_E4M3": "float8_e4m3fn"}
    assert kinds == floats | {"8I": "i1", "32I": "i4"}
    computes = {ComputeType(compute).name.removeprefix("COMPUTE_") for _, _, compute in GEMM_EX}
    assert computes == {"64F", "32F", "32F_FAST_TF32", "32I"}
