/* True time, which is the host's monotonic clock plus what tests skipped, and the device's idea of it. */
#include "sim.h"

#include <time.h>

/* A blocked thread looks this often whether another has skipped time. */
#define NAP_NS 1000000

static ns_t epoch;

ns_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec + sim_state.skipped_ns;
}

__attribute__((constructor)) static void start(void) { epoch = now(); }

ns_t device_clock(ns_t time) {
    ns_t age = time - epoch;
    age += (ns_t)(age * sim_state.drift_ppm * 1e-6);
    return age / sim_state.tick_ns * sim_state.tick_ns;
}

/* The caller holds the simulator's lock once. Other threads may go on meanwhile. */
static void nap(ns_t duration) {
    leave(NULL);
    nanosleep(&(struct timespec){.tv_nsec = duration < NAP_NS ? duration : NAP_NS}, NULL);
    enter(__func__);
}

void block_until(ns_t time) {
    devices[current_device].blocked_threads++;
    for (ns_t left; (left = time - now()) > 0;) nap(left);
    devices[current_device].blocked_threads--;
}

void synchronize(ns_t time) {
    sim_state.host_syncs++;
    block_until(time);
}

/* That a blocked thread holds this lock is the worst case. torch reports that cudaEventQuery can hang on
 * it: see finishedGPUExecutionInternal in ProcessGroupNCCL.cpp. */
void wait_for_context_lock(void) {
    while (sim_state.context_lock && devices[current_device].blocked_threads) nap(NAP_NS);
}
