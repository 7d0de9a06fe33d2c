/* Kernels take time and compute nothing. `torch.cuda._sleep(n)` takes n nanoseconds. */
#include "sim.h"

static const void *sleep_kernel;

/* The compiler turns `kernel<<<...>>>()` into a push, a pop and a launch. */
static __thread struct {
    dim3 grid, block;
    size_t shared_memory;
    void *stream;
} pushed;

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd(void **handle) {}

void __cudaUnregisterFatBinary(void **handle) {}

void __cudaRegisterVar(void) {}

void __cudaRegisterFunction(void **handle, const char *function, char *on_device, const char *name) {
    if (strstr(name, "spin_kernel")) sleep_kernel = function;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, void *stream) {
    pushed = (typeof(pushed)){grid, block, shared_memory, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_memory, void **stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared_memory = pushed.shared_memory;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_memory, cudaStream_t handle) {
    CONTEXT_CALL;
    return enqueue(stream_of(handle), function == sleep_kernel ? *(ns_t *)arguments[0] : sim_state.kernel_ns);
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_memory, cudaStream_t handle) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_memory, handle);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *function, void **arguments) {
    return cudaLaunchKernel(function, launch->gridDim, launch->blockDim, arguments, 0, launch->stream);
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
    RUNTIME_CALL;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    RUNTIME_CALL;
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .ptxVersion = 80,
        .binaryVersion = 80,
        .numRegs = 32,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function,
                                                                   int block_size, size_t shared_memory,
                                                                   unsigned flags) {
    RUNTIME_CALL;
    *blocks = 2;
    return cudaSuccess;
}
