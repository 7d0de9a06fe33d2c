/* Devices and errors, in the runtime API and in the driver API. */
#include "sim.h"

#include <stdio.h>

/* The properties are roughly an A100's. */
#define MULTIPROCESSORS 108
#define COMPUTE_MAJOR 8

cudaError_t cudaGetDeviceCount(int *count) {
    RUNTIME_CALL;
    *count = device_count();
    FAIL_IF(*count == 0, cudaErrorNoDevice);
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    RUNTIME_CALL;
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    RUNTIME_CALL;
    FAIL_IF(device < 0 || device >= device_count(), cudaErrorInvalidDevice);
    current_device = device;
    need_context(__func__);
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    RUNTIME_CALL;
    *properties = (struct cudaDeviceProp){
        .uuid.bytes[15] = device + 1,
        .pciBusID = device + 1,
        .major = COMPUTE_MAJOR,
        .totalGlobalMem = DEVICE_MEMORY,
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxBlocksPerMultiProcessor = 32,
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = 163840,
        .sharedMemPerMultiprocessor = 163840,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .unifiedAddressing = 1,
    };
    sprintf(properties->name, "Simulated GPU %d", device);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    RUNTIME_CALL;
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = MULTIPROCESSORS; break;
    case cudaDevAttrComputeCapabilityMajor: *value = COMPUTE_MAJOR; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrClockRate: *value = 1000000; break; /* kHz: a cycle is a nanosecond */
    default: *value = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    RUNTIME_CALL;
    *can = 0;
    return cudaSuccess;
}

/* torch reaches the driver API through libcaffe2_nvrtc.so, which needs a library named libcuda.so.1.
 * A context is the address of its device. */

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER;
    *flags = 0;
    *active = devices[device].context_creator != NULL;
    return 0;
}

int cuDevicePrimaryCtxRetain(Device **context, int device) {
    ENTER;
    if (!devices[device].context_creator) devices[device].context_creator = __func__;
    *context = &devices[device];
    return 0;
}

int cuCtxGetCurrent(Device **context) {
    *context = has_context ? &devices[current_device] : NULL;
    return 0;
}

int cuCtxSetCurrent(Device *context) {
    has_context = context != NULL;
    if (context) current_device = context - devices;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuGetErrorString(int error, const char **text) {
    *text = "not supported by simcuda";
    return 0;
}

/* These only have to resolve when the library loads. */
#define UNSUPPORTED(name) \
    int name(void) { return cudaErrorNotSupported; }

UNSUPPORTED(cuDeviceGetAttribute)
UNSUPPORTED(cuFuncGetAttribute)
UNSUPPORTED(cuFuncSetAttribute)
UNSUPPORTED(cuFuncSetCacheConfig)
UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuLaunchKernelEx)
UNSUPPORTED(cuLinkAddData_v2)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2)
UNSUPPORTED(cuModuleGetFunction)
UNSUPPORTED(cuModuleLoad)
UNSUPPORTED(cuModuleLoadData)
UNSUPPORTED(cuModuleLoadDataEx)
UNSUPPORTED(cuModuleUnload)
UNSUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNSUPPORTED(cuPointerGetAttribute)
UNSUPPORTED(cuTensorMapEncodeTiled)
