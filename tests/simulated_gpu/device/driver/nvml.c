/* NVML, through which Ray, PyTorch and vLLM find the cards. pynvml reports any other function as missing. */
#include "card.h"

size_t bytes_in_use(int card);

#define CARD(handle) ((int)(intptr_t)(handle) - 1)

int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int error) { return "an error of the simulated GPU"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = CARDS_PER_NODE;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned card, void **handle) {
    *handle = (void *)(intptr_t)(card + 1);
    return 0;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    snprintf(name, size, "%s", CARD_NAME);
    return 0;
}

int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%02x000000-0000-0000-0000-000000000000", CARD(handle));
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
    *major = CARD_MAJOR;
    *minor = 0;
    return 0;
}

int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long total_free_used[3]) {
    total_free_used[0] = CARD_BYTES;
    total_free_used[2] = bytes_in_use(CARD(handle));
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return 0;
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "580.00");
    return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = 13000;
    return 0;
}

/* The cards cannot reach each other's memory, so vLLM leaves its sums to NCCL. */
int nvmlDeviceGetP2PStatus(void *handle, void *peer, int kind, int *status) {
    *status = 5; /* not supported */
    return 0;
}

/* PyTorch needs these to exist before it can report that it is out of memory. */
#define NOT_SUPPORTED(function) \
    int function() { return 3; }

NOT_SUPPORTED(nvmlDeviceGetComputeRunningProcesses)
NOT_SUPPORTED(nvmlDeviceGetHandleByPciBusId_v2)
NOT_SUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
NOT_SUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
