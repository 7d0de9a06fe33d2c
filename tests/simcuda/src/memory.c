/* Device memory is zeroed host memory, which costs nothing until it is touched. Copies are real. */
#include "sim.h"

#include <sys/mman.h>

/* A page in front of each allocation holds its size. */
#define HEADER 4096
#define BYTES_PER_NS 16

static cudaError_t allocate(void **pointer, size_t size) {
    FAIL_IF(size > DEVICE_MEMORY, cudaErrorMemoryAllocation);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *pages = mmap(NULL, HEADER + size, PROT_READ | PROT_WRITE, flags, -1, 0);
    FAIL_IF(pages == MAP_FAILED, cudaErrorMemoryAllocation);
    *(size_t *)pages = HEADER + size;
    *pointer = pages + HEADER;
    return cudaSuccess;
}

static cudaError_t release(char *pointer) {
    if (pointer) munmap(pointer - HEADER, *(size_t *)(pointer - HEADER));
    return cudaSuccess;
}

static cudaError_t copy(void *to, const void *from, size_t size, cudaStream_t handle) {
    memmove(to, from, size);
    return enqueue(stream_of(handle), size / BYTES_PER_NS);
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    CONTEXT_CALL;
    FAIL_IF_BROKEN(current_device);
    FAIL_IF_UNSAFE;
    return allocate(pointer, size);
}

cudaError_t cudaFree(void *pointer) {
    CONTEXT_CALL;
    return release(pointer);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    CONTEXT_CALL;
    return allocate(pointer, size);
}

cudaError_t cudaFreeHost(void *pointer) {
    RUNTIME_CALL;
    return release(pointer);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    CONTEXT_CALL;
    *available = *total = DEVICE_MEMORY;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    RUNTIME_CALL;
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t handle) {
    RUNTIME_CALL;
    return copy(to, from, size, handle);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t handle) {
    RUNTIME_CALL;
    return copy(to, from, size, handle);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t handle) {
    RUNTIME_CALL;
    memset(to, value, size);
    return enqueue(stream_of(handle), sim_state.kernel_ns);
}
