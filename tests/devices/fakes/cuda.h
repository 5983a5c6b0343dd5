// What both kernel sources need of CUDA to compile under g++.
#include <cstdint>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline

using Word = unsigned long long;
// 32 bits wide, as on a GPU, so that a missing cast overflows here too.
static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

template <class... Parameters, size_t... Places>
static void call(void (*kernel)(Parameters...), const Word *arguments, std::index_sequence<Places...>) {
    static_assert(((sizeof(Parameters) == 8) && ...), "the launcher passes only 64-bit arguments");
    kernel(Parameters(arguments[Places])...);
}
