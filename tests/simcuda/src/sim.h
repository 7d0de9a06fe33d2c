/* What the parts of the simulator share. README.md describes the model.
 *
 * One recursive lock guards all state. Every exported function takes it through ENTER or RUNTIME_CALL,
 * and gives it up on return.
 */
#pragma once

#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DEVICES 8
#define MAX_QUEUE_DEPTH 1024
#define DEVICE_MEMORY (16ULL << 30)

typedef int64_t ns_t;
typedef struct CUstream_st Stream;
typedef struct CUevent_st Event;
typedef struct CUgraph_st Graph;

typedef struct Capture {
    struct Capture *next;
    unsigned long long id;
    enum cudaStreamCaptureMode mode;
    bool invalid, ended;
    pthread_t owner;
    Stream *origin;
    Graph *graph;
} Capture;

struct CUstream_st {
    Stream *next;
    int device, priority;
    ns_t tail; /* when its queued work ends */
    Capture *capture;
    int64_t queued;             /* how many kernels and records it has been given */
    ns_t ends[MAX_QUEUE_DEPTH]; /* when the latest of them end */
};

struct CUevent_st {
    int device;
    unsigned flags;
    bool recorded, in_graph;
    ns_t time;
    Capture *capture; /* set if it was last recorded inside one */
};

typedef struct {
    const char *context_creator; /* the call that made the primary context; NULL without one */
    cudaError_t sticky_error;
    int blocked_threads; /* those that wait for it inside a call */
    Stream default_stream;
} Device;

/* What tests set and read. `State` in controls.py has the same fields in the same order. */
typedef struct {
    ns_t kernel_ns, gemm_ns, collective_ns;
    ns_t skipped_ns, tick_ns;
    double drift_ppm;
    int64_t one_queue, context_lock, queue_depth;
    int64_t calls, calls_after_fork, host_syncs, live_events, destroyed_events, records, captured_records;
    Stream *last_nccl_stream;
} State;

extern State sim_state;

#pragma GCC visibility push(hidden)

/* state.c */
extern Device devices[MAX_DEVICES];
extern __thread int current_device;
extern __thread bool has_context;
extern __thread cudaError_t last_error;
int enter(const char *call);
void leave(int *unused);
bool runtime_usable(void);
int device_count(void);
void need_context(const char *call);

/* clock.c */
ns_t now(void);
ns_t device_clock(ns_t time);
void block_until(ns_t time);
void synchronize(ns_t time);
void wait_for_context_lock(void);

/* streams.c */
Stream *stream_of(cudaStream_t handle);
ns_t next_start(Stream *stream);
ns_t add_to_queue(Stream *stream, ns_t duration);
cudaError_t enqueue(Stream *stream, ns_t duration);

/* graphs.c */
Capture *capture_of(Stream *stream);
void add_node(Capture *capture, ns_t duration, Event *event);
bool breaks_a_capture(void);

#pragma GCC visibility pop

static inline ns_t later(ns_t a, ns_t b) { return a > b ? a : b; }

#define ENTER __attribute__((cleanup(leave))) int entered_ = enter(__func__)
#define FAIL(error) return last_error = (error)
#define FAIL_IF(condition, error) \
    if (condition) FAIL(error)

/* A call of the runtime API, which a child forked from a process that had used it cannot make. */
#define RUNTIME_CALL \
    ENTER;           \
    FAIL_IF(!runtime_usable(), cudaErrorInitializationError)

/* One that also makes a context on the thread's current device, if that has none. */
#define CONTEXT_CALL \
    RUNTIME_CALL;    \
    need_context(__func__)

/* One that also needs the context's lock. */
#define LOCKING_CALL \
    CONTEXT_CALL;    \
    wait_for_context_lock()

#define FAIL_IF_BROKEN(device) FAIL_IF(devices[device].sticky_error, devices[device].sticky_error)

/* For the calls that the CUDA manual terms "potentially unsafe" during a capture. */
#define FAIL_IF_UNSAFE FAIL_IF(breaks_a_capture(), cudaErrorStreamCaptureUnsupported)

#define SUCCEEDS(name) \
    int name(void) {   \
        ENTER;         \
        return 0;      \
    }
