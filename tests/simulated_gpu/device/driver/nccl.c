/* NCCL with imagined peers, which hold what this rank holds and add nothing to a sum.
 *
 * The first rank of each engine is real. A broadcast between two of those goes through a file.
 */
#include "card.h"

#include <nccl.h>
#include <unistd.h>

struct ncclComm {
    ncclUniqueId id;
    int size;
    int rank;
    int broadcasts;
};

static size_t bytes(size_t count, ncclDataType_t type) {
    switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * count;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * count;
    case ncclFloat16: case ncclBfloat16: return 2 * count;
    default: return count;
    }
}

static ncclResult_t move(void *to, const void *from, size_t size) {
    return (ncclResult_t)(to == from ? cudaSuccess : cudaMemcpy(to, from, size, cudaMemcpyDefault));
}

const char *ncclGetErrorString(ncclResult_t error) { return "an error of the simulated NCCL"; }
const char *ncclGetLastError(ncclComm_t group) { return ""; }

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    static int count;
    snprintf(id->internal, sizeof id->internal, "%d-%d", getpid(), count++);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *group, int size, ncclUniqueId id, int rank) {
    *group = malloc(sizeof **group);
    **group = (struct ncclComm){id, size, rank, 0};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *group, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return ncclCommInitRank(group, size, id, rank);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t group, ncclResult_t *error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(ncclComm_t group, int *size) {
    *size = group->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t group, int *rank) {
    *rank = group->rank;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t group, cudaStream_t stream) {
    return move(to, from, bytes(count, type));
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t group, cudaStream_t stream) {
    return move(to, from + group->rank * bytes(count, type), bytes(count, type));
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t group,
                           cudaStream_t stream) {
    for (int rank = 0; rank < group->size; rank++) move(to + rank * bytes(count, type), from, bytes(count, type));
    return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t group,
                           cudaStream_t stream) {
    char path[4096], draft[4200];
    size_t size = bytes(count, type);
    int stride = REAL_EVERY;
    snprintf(path, sizeof path, "%s/%s-%d", NETWORK_FOLDER, group->id.internal, group->broadcasts++);
    if (group->size <= stride || root % stride) return root == group->rank ? move(to, from, size) : ncclSuccess;
    if (root == group->rank) {
        snprintf(draft, sizeof draft, "%s.draft", path);
        FILE *file = fopen(draft, "w");
        fwrite(from, 1, size, file);
        fclose(file);
        rename(draft, path);
        return move(to, from, size);
    }
    FILE *file;
    while (!(file = fopen(path, "r"))) usleep(2000);
    int whole = fread(to, 1, size, file) == size && fgetc(file) == EOF;
    fclose(file);
    unlink(path);
    return whole ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclBcast(void *values, size_t count, ncclDataType_t type, int root, ncclComm_t group,
                       cudaStream_t stream) {
    return ncclBroadcast(values, values, count, type, root, group, stream);
}
