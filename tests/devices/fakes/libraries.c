/* The C face of cuBLAS, hipBLAS, their Lt libraries and libcuda. The real bindings call it, and it calls gpu.py. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int (*answer)(const char *call, const int64_t *arguments, int count);

#define ASK(call, ...) answer(call, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))
typedef int64_t address;

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetUuid_v2(address uuid, int device) { return ASK("uuid", uuid, device); }

int cublasCreate_v2(address *handle) { return *handle = 1, ASK("create", 0); }
int cublasGetVersion_v2(address handle, int *version) { return *version = 130000, 0; }
int cublasSetStream_v2(address handle, address stream) { return ASK("set_stream", stream); }
int cublasSetMathMode(address handle, int mode) { return ASK("set_math_mode", mode); }
int cublasGemmEx(address handle, int transa, int transb, int m, int n, int k, address alpha, address a, int a_type,
                 int lda, address b, int b_type, int ldb, address beta, address c, int c_type, int ldc, int compute,
                 int algorithm) {
    return ASK("gemm_ex", transa, transb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc,
               compute, algorithm);
}

typedef struct { int compute, scale, transa; } Description;
typedef struct { int64_t type, rows, columns, leading; } Layout;
enum { INVALID_VALUE = 7, TRANSA = 3 };

int cublasLtCreate(address *handle) { return *handle = 2, 0; }
const char *cublasLtGetStatusName(int status) { return "CUBLAS_STATUS"; }
const char *cublasLtGetStatusString(int status) { return "refused"; }
int cublasLtMatmulDescCreate(Description **made, int compute, int scale) {
    **(*made = malloc(sizeof **made), made) = (Description){compute, scale, 0};
    return 0;
}
int cublasLtMatmulDescSetAttribute(Description *description, int attribute, const int *value, size_t size) {
    if (attribute != TRANSA || size != sizeof *value) return INVALID_VALUE;
    return description->transa = *value, 0;
}
int cublasLtMatrixLayoutCreate(Layout **made, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    **(*made = malloc(sizeof **made), made) = (Layout){type, rows, columns, leading};
    return 0;
}
int cublasLtMatmul(address handle, Description *description, address alpha, address a, Layout *a_layout, address b,
                   Layout *b_layout, address beta, address c, Layout *c_layout, address d, Layout *d_layout,
                   address algorithm, address workspace, size_t workspace_size, address stream) {
    if (a_layout->rows != b_layout->rows || a_layout->columns != d_layout->rows) return INVALID_VALUE;
    if (b_layout->columns != d_layout->columns) return INVALID_VALUE;
    if (algorithm || !workspace || description->scale != 0 || c != d) return INVALID_VALUE;
    return ASK("lt_matmul", stream, description->transa, 0, d_layout->rows, d_layout->columns, b_layout->rows, alpha,
               a, a_layout->type, a_layout->leading, b, b_layout->type, b_layout->leading, beta, d, d_layout->type,
               d_layout->leading, description->compute);
}

enum { HIP_INVALID_VALUE = 3, HIP_TRANSA = 0, HIP_OP_N = 111, HIP_MAX_WORKSPACE = 1, ALGORITHM = 0xA160 };

int hipblasCreate(address *handle) { return *handle = 3LL << 40, 0; }
int hipblasSetStream(address handle, address stream) { return ASK("set_stream", stream); }
int hipblasSetAtomicsMode(address handle, int mode) { return ASK("set_atomics_mode", mode); }
int rocblas_get_version_string(char *version, size_t size) { return snprintf(version, size, "5.0.0.fake") < 0; }
int hipblasGemmEx(address handle, int transa, int transb, int m, int n, int k, address alpha, address a, int a_type,
                  int lda, address b, int b_type, int ldb, address beta, address c, int c_type, int ldc, int compute,
                  int algorithm) {
    if (handle != 3LL << 40) return HIP_INVALID_VALUE;
    return ASK("hip_gemm_ex", transa - HIP_OP_N, transb - HIP_OP_N, m, n, k, alpha, a, a_type, lda, b, b_type, ldb,
               beta, c, c_type, ldc, compute, algorithm);
}

int hipblasLtCreate(address *handle) { return cublasLtCreate(handle); }
int hipblasLtGetVersion(address handle, int *version) { return *version = 100000, 0; }
int hipblasLtMatmulDescCreate(Description **made, int compute, int scale) {
    return cublasLtMatmulDescCreate(made, compute, scale);
}
int hipblasLtMatmulDescSetAttribute(Description *description, int attribute, const int *value, size_t size) {
    if (attribute != HIP_TRANSA || size != sizeof *value) return HIP_INVALID_VALUE;
    return description->transa = *value - HIP_OP_N, 0;
}
int hipblasLtMatrixLayoutCreate(Layout **made, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    return cublasLtMatrixLayoutCreate(made, type, rows, columns, leading);
}
int hipblasLtMatmulPreferenceCreate(uint64_t **made) { return *made = calloc(1, sizeof **made), 0; }
int hipblasLtMatmulPreferenceSetAttribute(uint64_t *preference, int attribute, const uint64_t *value, size_t size) {
    return attribute == HIP_MAX_WORKSPACE && size == sizeof *value ? (*preference = *value, 0) : HIP_INVALID_VALUE;
}
int hipblasLtMatmulAlgoGetHeuristic(address handle, Description *description, Layout *a, Layout *b, Layout *c,
                                    Layout *d, uint64_t *preference, int wanted, uint64_t *algorithm, int *found) {
    *found = *preference && wanted == 1 && ASK("hip_algorithms", a->type);
    return *algorithm = ALGORITHM, 0;
}
int hipblasLtMatmul(address handle, Description *description, address alpha, address a, Layout *a_layout, address b,
                    Layout *b_layout, address beta, address c, Layout *c_layout, address d, Layout *d_layout,
                    uint64_t *algorithm, address workspace, size_t workspace_size, address stream) {
    if (*algorithm != ALGORITHM) return HIP_INVALID_VALUE;
    return cublasLtMatmul(handle, description, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, 0,
                          workspace, workspace_size, stream);
}
