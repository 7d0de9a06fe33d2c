/* A stream is the time at which its queued work ends. Work moves that time on. */
#include "sim.h"

static Stream *created;

/* 0, cudaStreamLegacy and cudaStreamPerThread all stand for the current device's default stream. */
Stream *stream_of(cudaStream_t handle) {
    return handle <= cudaStreamPerThread ? &devices[current_device].default_stream : handle;
}

static ns_t device_tail(int device) {
    ns_t tail = devices[device].default_stream.tail;
    for (Stream *stream = created; stream; stream = stream->next)
        if (stream->device == device) tail = later(tail, stream->tail);
    return tail;
}

/* When the device would come to whatever is queued next. */
ns_t next_start(Stream *stream) {
    return later(sim_state.one_queue ? device_tail(stream->device) : stream->tail, now());
}

/* Returns when the new entry ends. A full queue blocks the caller until there is room. */
ns_t add_to_queue(Stream *stream, ns_t duration) {
    int64_t depth = sim_state.queue_depth;
    if (depth && stream->queued >= depth) block_until(stream->ends[(stream->queued - depth) % MAX_QUEUE_DEPTH]);
    return stream->ends[stream->queued++ % MAX_QUEUE_DEPTH] = next_start(stream) + duration;
}

cudaError_t enqueue(Stream *stream, ns_t duration) {
    FAIL_IF_BROKEN(stream->device);
    Capture *capture = capture_of(stream);
    FAIL_IF(capture && capture->invalid, cudaErrorStreamCaptureInvalidated);
    if (capture)
        add_node(capture, duration, NULL);
    else
        stream->tail = add_to_queue(stream, duration);
    return cudaSuccess;
}

ns_t sim_next_start(cudaStream_t handle, int device) {
    ENTER;
    return next_start(handle ? handle : &devices[device].default_stream);
}

/* Asking after a stream that is being captured is an error in every mode, and spoils the capture. */
static bool spoils_capture(Stream *stream) {
    Capture *capture = capture_of(stream);
    if (capture) capture->invalid = true;
    return capture != NULL;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    RUNTIME_CALL;
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned flags, int priority) {
    CONTEXT_CALL;
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){.next = created, .device = current_device, .priority = priority};
    *handle = created = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
    RUNTIME_CALL;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int *priority) {
    RUNTIME_CALL;
    *priority = stream_of(handle)->priority;
    return cudaSuccess;
}

static cudaError_t unreadable(Stream *stream) {
    FAIL_IF_BROKEN(stream->device);
    FAIL_IF(spoils_capture(stream), cudaErrorStreamCaptureUnsupported);
    FAIL_IF_UNSAFE;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    RUNTIME_CALL;
    wait_for_context_lock();
    if (unreadable(stream_of(handle))) return last_error;
    return now() >= stream_of(handle)->tail ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    RUNTIME_CALL;
    if (unreadable(stream_of(handle))) return last_error;
    synchronize(stream_of(handle)->tail);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    CONTEXT_CALL;
    FAIL_IF_BROKEN(current_device);
    for (Stream *stream = created; stream; stream = stream->next)
        FAIL_IF(stream->device == current_device && spoils_capture(stream), cudaErrorStreamCaptureUnsupported);
    synchronize(device_tail(current_device));
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
    RUNTIME_CALL;
    Stream *stream = stream_of(handle);
    FAIL_IF_BROKEN(stream->device);
    if (event->capture && !event->capture->ended)
        stream->capture = event->capture; /* the stream joins the capture */
    else if (!capture_of(stream))
        stream->tail = later(stream->tail, event->time);
    return cudaSuccess;
}
