/* A collective takes `collective_ns` on its stream. Ranks neither exchange data nor wait for each other:
 * each behaves as if the others held the same values, and reduces nothing. */
#include "sim.h"

#define UNHANDLED_CUDA_ERROR 1
#define NO_COLOR (-1)
#define MAX_GROUP_STREAMS 64

typedef struct {
    char bytes[128];
} UniqueId;

typedef struct {
    int size, rank;
    ns_t tail; /* when its latest kernel ends */
} Comm;

typedef struct {
    Comm *comm;
    Stream *stream;
} Launch;

/* NCCL launches the calls of a group at its end, as one kernel on each stream. */
static __thread struct {
    int depth, count;
    Launch launches[MAX_GROUP_STREAMS];
} group;

/* A communicator's kernels run in the order of their launch, whatever their streams. */
static int launch(Launch call) {
    ENTER;
    Stream *stream = call.stream;
    sim_state.last_nccl_stream = stream == &devices[stream->device].default_stream ? NULL : stream;
    bool runs_now = !capture_of(stream);
    if (runs_now) stream->tail = later(stream->tail, call.comm->tail);
    if (enqueue(stream, sim_state.collective_ns)) return UNHANDLED_CUDA_ERROR;
    if (runs_now) call.comm->tail = stream->tail;
    return 0;
}

static int collective(Comm *comm, cudaStream_t handle) {
    Launch call = {comm, stream_of(handle)};
    if (!group.depth || group.count == MAX_GROUP_STREAMS) return launch(call);
    for (int index = 0; index < group.count; index++)
        if (group.launches[index].stream == call.stream) return 0;
    group.launches[group.count++] = call;
    return 0;
}

int ncclGroupStart(void) {
    group.depth++;
    return 0;
}

int ncclGroupEnd(void) {
    int result = 0;
    if (--group.depth == 0)
        while (group.count) result |= launch(group.launches[--group.count]);
    return result;
}

int ncclGetUniqueId(UniqueId *id) {
    memset(id, 1, sizeof *id);
    return 0;
}

static int make_comm(Comm **comm, int size, int rank) {
    *comm = malloc(sizeof(Comm));
    **comm = (Comm){size, rank};
    return 0;
}

int ncclCommInitRank(Comm **comm, int size, UniqueId id, int rank) { return make_comm(comm, size, rank); }

int ncclCommInitRankConfig(Comm **comm, int size, UniqueId id, int rank) { return make_comm(comm, size, rank); }

int ncclCommInitRankScalable(Comm **comm, int size, int rank) { return make_comm(comm, size, rank); }

/* torch passes the new rank as the key. The size is unknown without the other ranks; the least it can be
 * keeps a gather within its buffer. */
int ncclCommSplit(Comm *parent, int color, int key, Comm **comm) {
    *comm = NULL;
    return color == NO_COLOR ? 0 : make_comm(comm, key + 1, key);
}

int ncclCommCount(Comm *comm, int *size) {
    *size = comm->size;
    return 0;
}

int ncclCommUserRank(Comm *comm, int *rank) {
    *rank = comm->rank;
    return 0;
}

int ncclCommGetAsyncError(Comm *comm, int *error) { return *error = 0; }

int ncclRedOpCreatePreMulSum(int *operation) { return *operation = 0; }

SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommRegister)
SUCCEEDS(ncclRedOpDestroy)

static size_t bytes(size_t count, int type) {
    /* In the order of ncclDataType_t. Later types are 8-bit floats. */
    static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return count * (type < (int)(sizeof widths / sizeof *widths) ? widths[type] : 1);
}

int ncclAllReduce(void *in, void *out, size_t count, int type, int operation, Comm *comm, cudaStream_t stream) {
    memmove(out, in, bytes(count, type));
    return collective(comm, stream);
}

int ncclAllGather(void *in, char *out, size_t count, int type, Comm *comm, cudaStream_t stream) {
    for (int rank = 0; rank < comm->size; rank++)
        memmove(out + rank * bytes(count, type), in, bytes(count, type));
    return collective(comm, stream);
}

#define COLLECTIVE(name, ...) \
    int name(__VA_ARGS__, Comm *comm, cudaStream_t stream) { return collective(comm, stream); }

COLLECTIVE(ncclAlltoAll, void *in, void *out, size_t count, int type)
COLLECTIVE(ncclBcast, void *buffer, size_t count, int type, int root)
COLLECTIVE(ncclBroadcast, void *in, void *out, size_t count, int type, int root)
COLLECTIVE(ncclGather, void *in, void *out, size_t count, int type, int root)
COLLECTIVE(ncclRecv, void *out, size_t count, int type, int peer)
COLLECTIVE(ncclReduce, void *in, void *out, size_t count, int type, int operation, int root)
COLLECTIVE(ncclReduceScatter, void *in, void *out, size_t count, int type, int operation)
COLLECTIVE(ncclScatter, void *in, void *out, size_t count, int type, int root)
COLLECTIVE(ncclSend, void *in, size_t count, int type, int peer)
