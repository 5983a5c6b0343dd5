// Checks each kind of execution unit on whichever SM a block lands. devices/units.py does the same in NumPy.
//
// Every block works on the same inputs, and every thread leaves a row with a digest for each unit. The rows are
// compared on the host, so that a fault in one unit cannot hide itself, or be laid on another.
// Every parameter is 64 bits wide, because CuPy checks neither the number nor the types of a launch's arguments.

typedef unsigned long long u64;
typedef unsigned int u32;

// The tests put faulty hardware behind these.
#if defined(SM_ID)
#elif defined(__HIP__)
#define SM_ID() __smid()
#define SHUFFLE(value, lane) __shfl(value, lane)
#define BALLOT(vote) __ballot(vote)
#define EXP2(x) __builtin_amdgcn_exp2f(x)
#define LOG2(x) __builtin_amdgcn_logf(x)
// AMD's instruction takes turns, not radians.
#define SIN(x) __builtin_amdgcn_sinf((x) * 0.15915494f)
#define RCP(x) __builtin_amdgcn_rcpf(x)
#define RSQRT(x) __builtin_amdgcn_rsqf(x)
#else
static __device__ __forceinline__ u32 sm_id() {
    u32 id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    return id;
}
#define APPROXIMATION(name, instruction)                                  \
    static __device__ __forceinline__ float name(float x) {               \
        float y;                                                          \
        asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));    \
        return y;                                                         \
    }
APPROXIMATION(EXP2, "ex2")
APPROXIMATION(LOG2, "lg2")
APPROXIMATION(SIN, "sin")
APPROXIMATION(RCP, "rcp")
APPROXIMATION(RSQRT, "rsqrt")
#define SM_ID() sm_id()
#define SHUFFLE(value, lane) __shfl_sync(~0u, value, lane)
#define BALLOT(vote) __ballot_sync(~0u, vote)
#endif
#ifndef LOAD_SHARED
#define LOAD_SHARED(address) (*(address))
#endif

extern __shared__ u32 shared[];

// A row, in words. SAMPLES holds five raw results of the special functions, and SCRATCH three global counters.
enum { INTEGER, FP32, FP64, SHARED, SHUFFLES, ATOMICS, SPECIAL, SOFTMAX, SAMPLES, SM = SAMPLES + 3, SCRATCH, ROW = SCRATCH + 2 };
enum { THREADS = 256, STEPS = 16 };

static __device__ __forceinline__ u64 input(u64 seed, u32 unit, u32 step) {
    u64 value = (seed + ((u64)unit << 32 | step << 16 | threadIdx.x)) * 0x9E3779B97F4A7C15ull;
    value = (value ^ value >> 32) * 0xBF58476D1CE4E5B9ull;
    return value ^ value >> 29;
}

// An odd multiplier loses no bit, so any change to one value changes the digest.
static __device__ __forceinline__ u64 chain(u64 digest, u64 value) { return digest * 0x2545F4914F6CDD1Dull + value; }

static __device__ __forceinline__ u64 integers(u64 seed) {
    u64 x = seed, digest = 0;
    for (u32 step = 0; step < STEPS; step++) {
        u64 r = input(seed, INTEGER, step);
        x = x * r + (x >> (r & 63));
        x ^= x % (r >> 33 | 1);
        x += x << (r >> 6 & 63);
        digest = chain(digest, x);
    }
    return digest;
}

// Each factor is between 1/2 and 1, of either sign. A chain's terms share an exponent, which differs by thread.
static __device__ __forceinline__ u64 fma32(u64 seed) {
    u32 exponent = (u32)(63 + (input(seed, FP32, STEPS) & 127)) << 23;
    u64 digest = 0;
    float x = 0;
    for (u32 step = 0; step < STEPS; step++) {
        u64 r = input(seed, FP32, step);
        float factor = __uint_as_float(((u32)r & 0x807FFFFFu) | 0x3F000000u);
        x = fmaf(x, factor, __uint_as_float(((u32)(r >> 32) & 0x807FFFFFu) | exponent));
        digest = chain(digest, __float_as_uint(x));
    }
    return digest;
}

static __device__ __forceinline__ u64 fma64(u64 seed) {
    const u64 sign_and_mantissa = 0x800FFFFFFFFFFFFFull;
    u64 exponent = (511 + (input(seed, FP64, 2 * STEPS) & 1023)) << 52, digest = 0;
    double x = 0;
    for (u32 step = 0; step < STEPS; step++) {
        double factor = __longlong_as_double((input(seed, FP64, step) & sign_and_mantissa) | 0x3FE0000000000000ull);
        x = fma(x, factor, __longlong_as_double((input(seed, FP64, STEPS + step) & sign_and_mantissa) | exponent));
        digest = chain(digest, __double_as_longlong(x));
    }
    return digest;
}

// Each word is read by another warp than wrote it, as a pattern and then as its inverse. Sound memory gives the count
// of words read, and wrong bits show above that.
static __device__ __forceinline__ u64 shared_memory(u64 seed, u32 words) {
    volatile u32 *memory = shared;
    u64 digest = 0;
    for (u32 inverse = 0; inverse < 2; inverse++) {
        __syncthreads();
        for (u32 i = threadIdx.x; i < words; i += THREADS) memory[i] = ((u32)seed + i) * 0x9E3779B1u ^ (0 - inverse);
        __syncthreads();
        for (u32 i = (threadIdx.x + warpSize) % THREADS; i < words; i += THREADS)
            digest += 1 + ((u64)(LOAD_SHARED(memory + i) ^ ((u32)seed + i) * 0x9E3779B1u ^ (0 - inverse)) << 24);
    }
    return digest;
}

// Every lane reads every lane.
static __device__ __forceinline__ u64 shuffles(u64 seed) {
    u32 value = (u32)input(seed, SHUFFLES, 0);
    u64 digest = 0;
    for (int offset = 0; offset < warpSize; offset++) {
        digest = chain(digest, SHUFFLE(value + offset, (threadIdx.x + offset) % warpSize));
        digest = chain(digest, BALLOT(value >> offset % 32 & 1));
    }
    return digest;
}

// Threads scatter into each other's counters. What an exchange displaces is added to the sum, so that no order of
// the threads changes a total.
static __device__ __forceinline__ u64 scatter(u64 seed, u32 *counters, u32 stride) {
    volatile u32 *own = counters + threadIdx.x * stride;
    __syncthreads();
    own[0] = own[1] = own[2] = 0;
    __threadfence();
    __syncthreads();
    for (u32 step = 0; step < STEPS; step++) {
        u64 r = input(seed, ATOMICS, step);
        u32 *target = counters + (u32)r % THREADS * stride, value = (u32)(r >> 32);
        atomicAdd(target, atomicExch(target + 1, value));
        atomicMax(target + 2, value);
    }
    __threadfence();
    __syncthreads();
    return (u64)(u32)(own[0] + own[1]) << 32 | own[2];
}

// From 1 to 2. The arguments that are made from it are exact.
static __device__ __forceinline__ float fraction(u64 r) { return __uint_as_float(((u32)r & 0x7FFFFFu) | 0x3F800000u); }

static __device__ __forceinline__ u64 special_functions(u64 seed, u32 *samples) {
    u64 digest = 0;
    for (u32 step = 0; step < STEPS; step++) {
        float x = fraction(input(seed, SPECIAL, step));
        float results[] = {EXP2((x - 1.5f) * 16), LOG2(x), SIN((x - 1.5f) * 4), RCP(x), RSQRT(x)};
#pragma unroll
        for (int function = 0; function < 5; function++) {
            digest = chain(digest, __float_as_uint(results[function]));
            if (step == 0) samples[function] = __float_as_uint(results[function]);
        }
    }
    return digest;
}

static __device__ __forceinline__ float from_lane(float value, int flip) {
    return __uint_as_float(SHUFFLE(__float_as_uint(value), (threadIdx.x ^ flip) % warpSize));
}

// A softmax and an RMS normalisation over each warp, which chain the units as a model's kernels do.
static __device__ __forceinline__ u64 softmax(u64 seed) {
    float x = (fraction(input(seed, SOFTMAX, 0)) - 1.5f) * 16, most = x;
    for (int flip = 1; flip < warpSize; flip *= 2) most = fmaxf(most, from_lane(most, flip));
    float power = EXP2(x - most), powers = power, squares = x * x;
    for (int flip = 1; flip < warpSize; flip *= 2) {
        powers += from_lane(powers, flip);
        squares += from_lane(squares, flip);
    }
    return chain(__float_as_uint(power * RCP(powers)), __float_as_uint(x * RSQRT(squares)));
}

// `count` is in pairs of words. `zero` keeps the compiler from seeing that each repeat has the same inputs.
extern "C" __global__ void __launch_bounds__(THREADS)
units(u64 *rows, u64 count, u64 first_seed, u64 repeats, u64 zero, u64 shared_words) {
    if (((u64)blockIdx.x + 1) * THREADS * ROW > 2 * count) return;
    u64 *block = rows + (u64)blockIdx.x * THREADS * ROW, *row = block + threadIdx.x * ROW;
    u64 began_on = SM_ID(), sums[SAMPLES] = {};
    u32 samples[6] = {};
    for (u64 repeat = 0; repeat < repeats; repeat++) {
        u64 seed = first_seed + zero * repeat;
        sums[INTEGER] += integers(seed);
        sums[FP32] += fma32(seed);
        sums[FP64] += fma64(seed);
        sums[SHARED] += shared_memory(seed, (u32)shared_words);
        sums[SHUFFLES] += shuffles(seed);
        u64 in_shared_memory = scatter(seed, shared, 3);
        sums[ATOMICS] += chain(in_shared_memory, scatter(seed + 1, (u32 *)(block + SCRATCH), 2 * ROW));
        sums[SPECIAL] += special_functions(seed, samples);
        sums[SOFTMAX] += softmax(seed);
    }
#pragma unroll
    for (int unit = 0; unit < SAMPLES; unit++) row[unit] = sums[unit];
#pragma unroll
    for (int pair = 0; pair < 3; pair++) row[SAMPLES + pair] = (u64)samples[2 * pair + 1] << 32 | samples[2 * pair];
    // A block that was preempted may have ended on another SM.
    row[SM] = began_on << 32 | SM_ID();
}
