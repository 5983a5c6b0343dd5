// Runs the product's own CUDA source on the processor, one thread after another, over memory that can be faulty.
#include "cuda.h"

struct alignas(16) ulonglong2 {
    Word x, y;
};

static ulonglong2 make_ulonglong2(Word x, Word y) { return {x, y}; }
static Word atomicAdd(Word *at, Word value) { return std::exchange(*at, *at + value); }
static Word atomicOr(Word *at, Word value) { return std::exchange(*at, *at | value); }
static Word atomicMax(Word *at, Word value) { return std::exchange(*at, *at > value ? *at : value); }

extern "C" {
Word stuck_address, stuck_high, stuck_low, alias_address, alias_target;
}

static ulonglong2 *cell(const ulonglong2 *address) {
    return reinterpret_cast<ulonglong2 *>(Word(address) == alias_address ? alias_target : Word(address));
}

static ulonglong2 load(const ulonglong2 *address) {
    ulonglong2 value = *cell(address);
    if (Word(address) == stuck_address) value.x = (value.x | stuck_high) & ~stuck_low;
    return value;
}

#define LOAD(address) load(address)
#define STORE(address, value) (*cell(address) = (value))
#include "stress.cu"

// With no arguments it only gives their number.
template <class... Parameters>
static int launch(void (*kernel)(Parameters...), unsigned first, unsigned blocks, unsigned threads,
                  const Word *arguments) {
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = first; arguments && blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            call(kernel, arguments, std::index_sequence_for<Parameters...>());
    return sizeof...(Parameters);
}

#define LAUNCHER(kernel)                                                                                       \
    extern "C" int launch_##kernel(unsigned first, unsigned blocks, unsigned threads, const Word *arguments) { \
        return launch(kernel, first, blocks, threads, arguments);                                              \
    }
LAUNCHER(fill)
LAUNCHER(verify)
LAUNCHER(digest)
LAUNCHER(compare)
