/* Stream capture and graphs. A graph is a list of durations and external events, replayed in a row. */
#include "sim.h"

typedef struct Node {
    struct Node *next;
    ns_t duration;
    Event *event;
} Node;

struct CUgraph_st {
    Node *first, *last;
    size_t size;
};

static Capture *under_way;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Capture *capture_of(Stream *stream) {
    return stream->capture && !stream->capture->ended ? stream->capture : NULL;
}

void add_node(Capture *capture, ns_t duration, Event *event) {
    Graph *graph = capture->graph;
    Node *node = malloc(sizeof *node);
    *node = (Node){.duration = duration, .event = event};
    *(graph->last ? &graph->last->next : &graph->first) = node;
    graph->last = node;
    graph->size++;
}

/* The rule in the manual's entry for cudaThreadExchangeStreamCaptureMode, applied to an unsafe call. */
bool breaks_a_capture(void) {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
    bool broke = false;
    for (Capture *capture = under_way; capture; capture = capture->next) {
        bool own = pthread_equal(capture->owner, pthread_self());
        bool both_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == capture->mode;
        if (own ? capture->mode != cudaStreamCaptureModeRelaxed : both_global) broke = capture->invalid = true;
    }
    return broke;
}

/* That this makes a context is the worst case; PyTorch PR 148594 reports it. */
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    CONTEXT_CALL;
    enum cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

static enum cudaStreamCaptureStatus status_of(Capture *capture) {
    if (!capture) return cudaStreamCaptureStatusNone;
    return capture->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, enum cudaStreamCaptureStatus *status) {
    LOCKING_CALL;
    *status = status_of(capture_of(stream_of(handle)));
    return cudaSuccess;
}

#if CUDART_VERSION < 13000
#define EDGES
#else
#define EDGES const cudaGraphEdgeData **edges,
#endif

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, EDGES size_t *count) {
    RUNTIME_CALL;
    Capture *capture = capture_of(stream_of(handle));
    *status = status_of(capture);
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = capture ? capture->graph : NULL;
    if (dependencies) *dependencies = NULL;
#if CUDART_VERSION >= 13000
    if (edges) *edges = NULL;
#endif
    if (count) *count = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, enum cudaStreamCaptureMode mode) {
    static unsigned long long last_id;
    RUNTIME_CALL;
    FAIL_IF(handle <= cudaStreamLegacy, cudaErrorStreamCaptureUnsupported);
    Stream *stream = stream_of(handle);
    FAIL_IF(capture_of(stream), cudaErrorIllegalState);
    Capture *capture = malloc(sizeof *capture);
    *capture = (Capture){
        .next = under_way,
        .id = ++last_id,
        .mode = mode,
        .owner = pthread_self(),
        .origin = stream,
        .graph = calloc(1, sizeof(Graph)),
    };
    stream->capture = under_way = capture;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
    RUNTIME_CALL;
    Capture *capture = capture_of(stream_of(handle));
    FAIL_IF(!capture, cudaErrorIllegalState);
    FAIL_IF(capture->origin != stream_of(handle), cudaErrorStreamCaptureUnmatched);
    Capture **link = &under_way;
    while (*link != capture) link = &(*link)->next;
    *link = capture->next;
    capture->ended = true;
    *graph = capture->invalid ? NULL : capture->graph;
    FAIL_IF(capture->invalid, cudaErrorStreamCaptureInvalidated);
    return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    RUNTIME_CALL;
    *count = graph->size;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    RUNTIME_CALL;
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
    RUNTIME_CALL;
    Stream *stream = stream_of(handle);
    FAIL_IF_BROKEN(stream->device);
    stream->tail = next_start(stream);
    for (Node *node = ((Graph *)executable)->first; node; node = node->next) {
        stream->tail += node->duration;
        if (node->event) node->event->time = stream->tail;
    }
    return cudaSuccess;
}

/* A graph and its executable are one object, which is never freed. */
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    RUNTIME_CALL;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    RUNTIME_CALL;
    return cudaSuccess;
}

/* A user object is destroyed with the last graph that holds it, and graphs here are never freed. */
cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *pointer, cudaHostFn_t destroy, unsigned references,
                                 unsigned flags) {
    RUNTIME_CALL;
    *object = pointer;
    return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags) {
    RUNTIME_CALL;
    return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
    RUNTIME_CALL;
    return cudaSuccess;
}
