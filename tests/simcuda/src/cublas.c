/* cuBLAS links a runtime of its own, so it is replaced at its API. cuBLASLt's descriptors need no device,
 * and are left to the real library. */
#include "sim.h"

#define EXECUTION_FAILED 13

typedef struct {
    cudaStream_t stream;
} Handle;

static int multiply(cudaStream_t stream) {
    ENTER;
    return enqueue(stream_of(stream), sim_state.gemm_ns) ? EXECUTION_FAILED : 0;
}

int cublasCreate_v2(Handle **handle) {
    *handle = calloc(1, sizeof(Handle));
    return 0;
}

int cublasSetStream_v2(Handle *handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

int cublasGetMathMode(Handle *handle, int *mode) { return *mode = 0; }

int cublasGetPointerMode_v2(Handle *handle, int *mode) { return *mode = 0; }

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetWorkspace_v2)

#define MULTIPLIES(name) \
    int name(Handle *handle) { return multiply(handle->stream); }

MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemv_v2)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t workspace_size, cudaStream_t stream) {
    return multiply(stream);
}
