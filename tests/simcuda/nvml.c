// A stand-in for libnvidia-ml.so.1, with the signatures and codes of nvml.h.
// It numbers the simulator's two devices the other way round, as NVML may.
// SIMNVML_HOT=1 throttles the second of them. The first has no ECC, like a consumer's card.

#include <stdlib.h>
#include <string.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6 };
enum { CLOCK_SM = 1, TEMPERATURE_GPU = 0, ERROR_UNCORRECTED = 1, VOLATILE_ECC = 0 };
enum { REASON_IDLE = 0x1, REASON_SW_THERMAL = 0x20, REASON_HW_THERMAL = 0x40 };

typedef struct {
    const char *uuid;
    int is_second;
} Device;

static Device devices[] = {
    {"GPU-00000000-0000-0000-0000-000000000002", 1},
    {"GPU-00000000-0000-0000-0000-000000000001", 0},
};
static int is_initialized;

static int is_hot(const Device *device) { return device->is_second && getenv("SIMNVML_HOT"); }

int nvmlInitWithFlags(unsigned flags) {
    is_initialized = 1;
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
    if (!is_initialized) return UNINITIALIZED;
    for (*device = devices; *device < devices + 2; ++*device)
        if (!strcmp((*device)->uuid, uuid)) return SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetClockInfo(Device *device, int type, unsigned *megahertz) {
    *megahertz = type != CLOCK_SM ? 1 : is_hot(device) ? 600 : 1900;
    return SUCCESS;
}

int nvmlDeviceGetMaxClockInfo(Device *device, int type, unsigned *megahertz) {
    *megahertz = type != CLOCK_SM ? 1 : 1980;
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, unsigned long long *reasons) {
    *reasons = is_hot(device) ? REASON_SW_THERMAL | REASON_HW_THERMAL : REASON_IDLE;
    return SUCCESS;
}

int nvmlDeviceGetTemperature(Device *device, int sensor, unsigned *celsius) {
    *celsius = is_hot(device) ? 92 : 55;
    return sensor == TEMPERATURE_GPU ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
    *milliwatts = 350000;
    return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(Device *device, int type, int counter, unsigned long long *count) {
    *count = counter != VOLATILE_ECC ? 99 : type == ERROR_UNCORRECTED ? 0 : 7;
    return device->is_second ? SUCCESS : NOT_SUPPORTED;
}

// nvmlDeviceGetPcieReplayCounter is left out, as an older driver leaves out newer calls.
