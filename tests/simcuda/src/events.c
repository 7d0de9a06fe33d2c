/* Recording an event copies its stream's time; a query compares that with the clock. */
#include "sim.h"

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned flags) {
    LOCKING_CALL;
    FAIL_IF_BROKEN(current_device);
    Event *event = *handle = malloc(sizeof *event);
    *event = (Event){.device = current_device, .flags = flags};
    sim_state.live_events++;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    RUNTIME_CALL;
    FAIL_IF_BROKEN(event->device);
    sim_state.live_events--;
    sim_state.destroyed_events++;
    if (!event->in_graph) free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
    LOCKING_CALL;
    Stream *stream = stream_of(handle);
    FAIL_IF_BROKEN(stream->device);
    FAIL_IF(event->device != stream->device, cudaErrorInvalidResourceHandle);
    Capture *capture = capture_of(stream);
    FAIL_IF(capture && capture->invalid, cudaErrorStreamCaptureInvalidated);
    event->recorded = true;
    sim_state.records++;
    if (capture && !(event->flags & cudaEventDisableTiming)) sim_state.captured_records++;
    if (capture && (flags & cudaEventRecordExternal)) {
        event->in_graph = true;
        add_node(capture, 0, event);
    } else {
        event->capture = capture;
        event->time = capture ? 0 : add_to_queue(stream, 0);
    }
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    return cudaEventRecordWithFlags(event, handle, cudaEventRecordDefault);
}

/* An event last recorded inside a capture has no time. Asking for it spoils the capture in every mode. */
static cudaError_t unreadable(Event *event) {
    FAIL_IF_BROKEN(event->device);
    if (!event->capture) return cudaSuccess;
    event->capture->invalid = true;
    FAIL(event->capture->ended ? cudaErrorInvalidValue : cudaErrorCapturedEvent);
}

/* That a query makes a context is the worst case; torchcomms PR 777 reports it. */
cudaError_t cudaEventQuery(cudaEvent_t event) {
    LOCKING_CALL;
    if (unreadable(event)) return last_error;
    FAIL_IF_UNSAFE;
    return now() >= event->time ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    RUNTIME_CALL;
    if (unreadable(event)) return last_error;
    FAIL_IF_UNSAFE;
    synchronize(event->time);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    LOCKING_CALL;
    if (unreadable(start) || unreadable(end)) return last_error;
    FAIL_IF(!start->recorded || !end->recorded || start->device != end->device, cudaErrorInvalidResourceHandle);
    FAIL_IF((start->flags | end->flags) & cudaEventDisableTiming, cudaErrorInvalidResourceHandle);
    if (now() < later(start->time, end->time)) return cudaErrorNotReady;
    *milliseconds = (device_clock(end->time) - device_clock(start->time)) / 1e6;
    return cudaSuccess;
}
