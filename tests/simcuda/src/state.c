/* The lock, forks, contexts, and the controls that are more than a field of `sim_state`. */
#include "sim.h"

#include <stdio.h>
#include <unistd.h>

State sim_state = {.kernel_ns = 10000, .gemm_ns = 100000, .collective_ns = 1000000, .tick_ns = 1};
Device devices[MAX_DEVICES];
__thread int current_device;
__thread bool has_context;
__thread cudaError_t last_error;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static bool used, forked_after_use, tracing;

int enter(const char *call) {
    pthread_mutex_lock(&lock);
    if (tracing) fprintf(stderr, "[simcuda thread=%d device=%d] %s\n", gettid(), current_device, call);
    return 0;
}

void leave(int *unused) { pthread_mutex_unlock(&lock); }

bool runtime_usable(void) {
    used = true;
    sim_state.calls++;
    sim_state.calls_after_fork += forked_after_use;
    return !forked_after_use;
}

/* Read at first use, as the real runtime reads CUDA_VISIBLE_DEVICES. */
int device_count(void) {
    static int count = -1;
    if (count < 0) {
        const char *given = getenv("SIMCUDA_DEVICES");
        count = given ? atoi(given) : 2;
    }
    return count < MAX_DEVICES ? count : MAX_DEVICES;
}

void need_context(const char *call) {
    has_context = true;
    if (!devices[current_device].context_creator) devices[current_device].context_creator = call;
}

static void before_fork(void) { pthread_mutex_lock(&lock); }

static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    forked_after_use = used;
}

__attribute__((constructor)) static void start(void) {
    for (int index = 0; index < MAX_DEVICES; index++) devices[index].default_stream.device = index;
    pthread_atfork(before_fork, in_parent, in_child);
}

void sim_trace(int on) { tracing = on; }

void sim_break_device(int device, int error) { devices[device].sticky_error = error; }

const char *sim_context_creator(int device) { return devices[device].context_creator; }
