// The kernels behind the Device protocol, for NVRTC and hipRTC. devices/host.py does the same in NumPy.
//
// They use no header, shared memory or warp intrinsic, so that the tests can run this very source under g++.
// Every parameter is 64 bits wide, because CuPy checks neither the number nor the types of a launch's arguments.
// `count` is always in pairs of words: 16 bytes, the widest load.

typedef unsigned long long u64;

// The tests put faulty memory behind these.
#ifndef LOAD
#define LOAD(address) (*(address))
#define STORE(address, value) (*(address) = (value))
#endif

#define FIRST ((u64)blockIdx.x * blockDim.x + threadIdx.x)
#define STRIDE ((u64)gridDim.x * blockDim.x)

enum { CONSTANT, OWN_ADDRESS, WALKING_BIT, RANDOM };
enum { TALLY_EXAMPLES = 4, DIGEST_LANES = 256, LOADS_IN_FLIGHT = 4 };

static __device__ __forceinline__ u64 shaped(u64 word, u64 shape, u64 seed) {
    u64 value = word + seed;
    if (shape == CONSTANT) return seed;
    if (shape == OWN_ADDRESS) return value * 8;
    if (shape == WALKING_BIT) return 1ull << (value & 63);
    value *= 0x9E3779B97F4A7C15ull;
    value ^= value >> 32;
    value *= 0xBF58476D1CE4E5B9ull;
    return value ^ value >> 29;
}

// One thread's wrong values. It touches the shared tally once, so that wholly bad memory is still tested at speed.
struct Errors {
    u64 count, bits, place, got, expected;
};

static __device__ __forceinline__ void note(Errors &errors, u64 place, u64 got, u64 expected) {
    if (errors.count++ == 0) {
        errors.place = place;
        errors.got = got;
        errors.expected = expected;
    }
    errors.bits |= got ^ expected;
}

static __device__ __forceinline__ void report(const Errors &errors, u64 *tally) {
    if (errors.count == 0) return;
    atomicAdd(tally, errors.count);
    atomicOr(tally + 1, errors.bits);
    atomicMax(tally + 2, ~errors.place);
    u64 example = atomicAdd(tally + 3, 1ull);
    if (example < TALLY_EXAMPLES) {
        tally[4 + 3 * example] = errors.place;
        tally[5 + 3 * example] = errors.got;
        tally[6 + 3 * example] = errors.expected;
    }
}

extern "C" __global__ void fill(ulonglong2 *memory, u64 count, u64 first_word, u64 shape, u64 seed, u64 keep,
                                u64 flip) {
    for (u64 i = FIRST; i < count; i += STRIDE) {
        u64 word = first_word + 2 * i;
        STORE(memory + i, make_ulonglong2((shaped(word, shape, seed) & keep) ^ flip,
                                          (shaped(word + 1, shape, seed) & keep) ^ flip));
    }
}

// A value is never read back by the kernel that stored it: the compiler would drop that read.
// Each thread issues several loads before it uses any, or too few bytes would be in flight to fill the memory's bus.
extern "C" __global__ void verify(ulonglong2 *memory, u64 count, u64 first_word, u64 shape, u64 seed, u64 keep,
                                  u64 flip, u64 invert, u64 *tally) {
    Errors errors = {};
    for (u64 first = FIRST; first < count; first += LOADS_IN_FLIGHT * STRIDE) {
        ulonglong2 loaded[LOADS_IN_FLIGHT] = {};
#pragma unroll
        for (int n = 0; n < LOADS_IN_FLIGHT; n++)
            if (first + n * STRIDE < count) loaded[n] = LOAD(memory + first + n * STRIDE);
#pragma unroll
        for (int n = 0; n < LOADS_IN_FLIGHT; n++) {
            u64 i = first + n * STRIDE, word = first_word + 2 * i;
            if (i >= count) break;
            ulonglong2 got = loaded[n];
            u64 x = (shaped(word, shape, seed) & keep) ^ flip, y = (shaped(word + 1, shape, seed) & keep) ^ flip;
            if ((got.x ^ x) | (got.y ^ y)) {
                if (got.x != x) note(errors, word, got.x, x);
                if (got.y != y) note(errors, word + 1, got.y, y);
            }
            if (invert) STORE(memory + i, make_ulonglong2(~x, ~y));
        }
    }
    report(errors, tally);
}

// The sum of each word times an odd weight: any order gives the same, and any change to one word changes it.
// Folding a word first keeps two flipped sign bits from cancelling.
extern "C" __global__ void digest(const ulonglong2 *product, u64 count, u64 exponents, u64 lowest_exponents,
                                  u64 signs, u64 *slot) {
    u64 sum = 0, carries = 0;
#pragma unroll 4
    for (u64 i = FIRST; i < count; i += STRIDE) {
        ulonglong2 got = LOAD(product + i);
        sum += (got.x ^ got.x >> 32) * (4 * i + 1) + (got.y ^ got.y >> 32) * (4 * i + 3);
        // Adding one to an exponent of all ones carries into the sign.
        carries |= ((got.x & exponents) + lowest_exponents) | ((got.y & exponents) + lowest_exponents);
    }
    atomicAdd(slot + threadIdx.x % DIGEST_LANES, sum);
    if (carries & signs) slot[DIGEST_LANES] = 1;
}

static __device__ __forceinline__ void compare_elements(Errors &errors, u64 word, u64 got, u64 expected, u64 width,
                                                        u64 signs) {
    u64 mask = ~0ull >> (64 - width);
    for (u64 shift = 0; shift < 64; shift += width) {
        u64 one = got >> shift & mask, other = expected >> shift & mask;
        if (one != other && ((one | other) & ~signs)) note(errors, (64 * word + shift) / width, one, other);
    }
}

extern "C" __global__ void compare(const ulonglong2 *product, u64 count, const ulonglong2 *answers, u64 period,
                                   u64 width, u64 signs, u64 *tally) {
    Errors errors = {};
    u64 j = FIRST % period, step = STRIDE % period;
    for (u64 i = FIRST; i < count; i += STRIDE) {
        ulonglong2 got = LOAD(product + i), expected = LOAD(answers + j);
        if ((got.x ^ expected.x) | (got.y ^ expected.y)) {
            compare_elements(errors, 2 * i, got.x, expected.x, width, signs);
            compare_elements(errors, 2 * i + 1, got.y, expected.y, width, signs);
        }
        j += step;
        if (j >= period) j -= period;
    }
    report(errors, tally);
}
