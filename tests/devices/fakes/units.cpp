// Runs the product's own units.cu on the processor, on SMs that can be faulty.
//
// Each thread is a fiber that runs until it must wait, so barriers and shuffles hold as on a GPU, and code that lacks
// one reads stale values. Block b runs on SM b % sms, and SM n has the id 2n: a GPU's ids need not be contiguous.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>

#include "cuda.h"

#define __shared__
#define __launch_bounds__(threads)

enum { SOUND, EXP2_BIT, SHARED_BIT, SWAPPED_LANE, LOST_ATOMIC, SILENT, FMA_BIT, EXP2_FAR_OFF, EXP2_BY_SM };
enum { MOST_THREADS = 256, STACK_BYTES = 64 << 10 };

extern "C" {
// `faulty_sms` is a mask. With `preempted`, each block on those SMs ends on the next one.
Word sms = 4, fault, faulty_sms, preempted, shared_bytes;
int warpSize = 32;
}
unsigned shared[64 << 10];

static unsigned sm() { return blockIdx.x % sms; }
static bool has(Word kind) { return fault == kind && faulty_sms >> sm() & 1; }

static struct {
    jmp_buf resume;
    bool has_begun, has_ended;
    char stack[STACK_BYTES];
} fibers[MOST_THREADS];
static jmp_buf scheduler;
static Word progress;

struct Barrier {
    unsigned waiting, generation;
    void pass(unsigned threads) {
        progress++;
        if (++waiting == threads) waiting = 0, generation++;
        else
            for (unsigned mine = generation; mine == generation;)
                if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
    }
};
static Barrier block_barrier, warp_barriers[MOST_THREADS];
static void __syncthreads() { block_barrier.pass(blockDim.x); }
static void __threadfence() {}

// Gives what each lane of the warp offered. Two sets take turns, so that a fast lane overwrites nothing unread.
static const unsigned *exchange(unsigned value) {
    static unsigned offers[2][MOST_THREADS];
    Barrier &warp = warp_barriers[threadIdx.x / warpSize];
    unsigned *offered = offers[warp.generation % 2];
    offered[threadIdx.x] = value;
    warp.pass(warpSize);
    return offered + threadIdx.x / warpSize * warpSize;
}
static unsigned shuffle(unsigned value, unsigned lane) {
    return exchange(value)[has(SWAPPED_LANE) && threadIdx.x % warpSize == 5 && lane == 20 ? 19 : lane];
}
static Word ballot(unsigned vote) {
    const unsigned *votes = exchange(vote);
    Word mask = 0;
    for (int lane = 0; lane < warpSize; lane++) mask |= Word(votes[lane] != 0) << lane;
    return mask;
}

template <class To, class From>
static To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
#define __uint_as_float bits_as<float, unsigned>
#define __float_as_uint bits_as<unsigned, float>
#define __longlong_as_double bits_as<double, Word>
#define __double_as_longlong bits_as<Word, double>

static unsigned atomicExch(unsigned *at, unsigned value) { return std::exchange(*at, value); }
static void atomicMax(unsigned *at, unsigned value) { *at = *at > value ? *at : value; }
static void atomicAdd(unsigned *at, unsigned value) { *at += has(LOST_ATOMIC) && threadIdx.x == 77 ? 0 : value; }

static float flipped(float value, unsigned bits) { return __uint_as_float(__float_as_uint(value) ^ bits); }
static float fused(float a, float b, float c) { return flipped(fmaf(a, b, c), has(FMA_BIT) && fabsf(c) < 1e-9f); }
static float exponential(float x) {
    return flipped(exp2f(x), has(EXP2_BIT) ? 1 : has(EXP2_FAR_OFF) ? 1 << 12 : has(EXP2_BY_SM) ? sm() : 0);
}
static unsigned load_shared(const volatile unsigned *at) {
    Word word = at - shared;
    if (4 * word >= shared_bytes) abort();
    return *at | (has(SHARED_BIT) && 4 * (word + 1) == shared_bytes) << 31;
}
static unsigned sm_id() {
    static bool is_ending[MOST_THREADS];
    bool has_moved = std::exchange(is_ending[threadIdx.x], !is_ending[threadIdx.x]) && preempted && faulty_sms >> sm() & 1;
    return 2 * ((sm() + has_moved) % sms);
}

#define SM_ID() sm_id()
#define SHUFFLE shuffle
#define BALLOT ballot
#define EXP2 exponential
#define LOG2 log2f
#define SIN sinf
#define RCP(x) (1 / (x))
#define RSQRT(x) (1 / sqrtf(x))
#define LOAD_SHARED load_shared
#define fmaf fused
#include "units.cu"

static const Word *launched_with;

static void run_thread() {
    call(units, launched_with, std::make_index_sequence<6>());
    fibers[threadIdx.x].has_ended = true;
    progress++;
    _longjmp(scheduler, 1);
}

static void resume() {
    static ucontext_t start;
    auto &fiber = fibers[threadIdx.x];
    if (fiber.has_ended || _setjmp(scheduler)) return;
    if (std::exchange(fiber.has_begun, true)) _longjmp(fiber.resume, 1);
    getcontext(&start);
    start.uc_stack = {fiber.stack, 0, STACK_BYTES};
    makecontext(&start, run_thread, 0);
    setcontext(&start);
}

// With no arguments it only gives their number.
extern "C" int launch_units(unsigned first, unsigned blocks, unsigned threads, const Word *arguments) {
    launched_with = arguments, gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = first; arguments && blockIdx.x < blocks; blockIdx.x++) {
        if (has(SILENT)) continue;
        memset(shared, 0xA5, sizeof shared);
        for (auto &fiber : fibers) fiber.has_begun = fiber.has_ended = false;
        for (Word before = ~progress; std::exchange(before, progress) != progress;)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) resume();
        // A barrier that some threads never reach hangs a GPU.
        for (unsigned thread = 0; thread < threads; thread++)
            if (!fibers[thread].has_ended) abort();
    }
    return 6;
}
