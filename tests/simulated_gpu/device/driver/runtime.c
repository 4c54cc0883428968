/* The card's description, streams, events and graphs. All work is done at once, and a launch is only counted. */
#include "card.h"

#include <cublasLt.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#define SHARED_BYTES (48 << 10)
#define MOST_SHARED_BYTES (227 << 10)

__thread int current_device;
int simulated_capturing;
long simulated_launches;
static __thread int last_error;

static void *new_handle(void) {
    static uintptr_t count;
    return (void *)(__atomic_add_fetch(&count, 1, __ATOMIC_SEQ_CST) << 8);
}

/* Errors */

int fail(int error) { return last_error = error; }

int not_simulated(const char *function, int error) {
    fprintf(stderr, "The simulated GPU lacks %s.\n", function);
    return error;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    int error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "an error of the simulated GPU";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}

/* Devices */

/* The card that CUDA_VISIBLE_DEVICES gives this number, or -1. */
int physical_device(int device) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return device < CARDS_PER_NODE ? device : -1;
    for (; device > 0; device--)
        if (!(visible = strchr(visible, ',')) || !*++visible) return -1;
    return *visible ? atoi(visible) : -1;
}

cudaError_t cudaGetDeviceCount(int *count) {
    for (*count = 0; physical_device(*count) >= 0;) ++*count;
    return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
    if (physical_device(device) < 0) return fail(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){
        .major = CARD_MAJOR,
        .totalGlobalMem = CARD_BYTES,
        .multiProcessorCount = CARD_MULTIPROCESSORS,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = SHARED_BYTES,
        .sharedMemPerBlockOptin = MOST_SHARED_BYTES,
        .sharedMemPerMultiprocessor = MOST_SHARED_BYTES + 1024,
        .l2CacheSize = 50 << 20,
        .unifiedAddressing = 1,
        .canMapHostMemory = 1,
        .pciBusID = physical_device(device),
        .uuid = {{physical_device(device)}},
    };
    strcpy(card->name, CARD_NAME);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch ((int)attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = CARD_MAJOR; break;
    case cudaDevAttrMultiProcessorCount: *value = CARD_MULTIPROCESSORS; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = SHARED_BYTES; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = MOST_SHARED_BYTES; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = MOST_SHARED_BYTES + 1024; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 2048; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: *value = 1; break;
    default: *value = 0;
    }
    return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

#define ANSWER(result, function, parameters, ...) \
    result function parameters {                  \
        __VA_ARGS__;                              \
        return 0;                                 \
    }

ANSWER(cudaError_t, cudaGetDevice, (int *device), *device = current_device)
ANSWER(cudaError_t, cudaDriverGetVersion, (int *version), *version = CUDA_VERSION)
ANSWER(cudaError_t, cudaRuntimeGetVersion, (int *version), *version = CUDA_VERSION)
ANSWER(cudaError_t, cudaDeviceCanAccessPeer, (int *can, int device, int peer), *can = 0)
ANSWER(CUresult, cuDriverGetVersion, (int *version), *version = CUDA_VERSION)
ANSWER(CUresult, cuDeviceGet, (CUdevice *device, int number), *device = number)
ANSWER(CUresult, cuCtxGetDevice, (CUdevice *device), *device = current_device)
ANSWER(CUresult, cuCtxGetCurrent, (CUcontext *context), *context = (CUcontext)1)
ANSWER(CUresult, cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), *context = (CUcontext)1)
ANSWER(CUresult, cuDevicePrimaryCtxGetState, (CUdevice device, unsigned *flags, int *on), *on = device == current_device)

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char newer[256];
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, strcmp(name, "cuGetProcAddress") ? name : newer);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    return (cudaError_t)cuGetProcAddress(name, function, version, flags, (CUdriverProcAddressQueryResult *)status);
}

/* Streams and events */

ANSWER(cudaError_t, cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), *least = 0, *greatest = -5)
ANSWER(cudaError_t, cudaStreamCreate, (cudaStream_t *stream), *stream = new_handle())
ANSWER(cudaError_t, cudaStreamCreateWithFlags, (cudaStream_t *stream, unsigned flags), *stream = new_handle())
ANSWER(cudaError_t, cudaStreamCreateWithPriority, (cudaStream_t *stream, unsigned flags, int priority),
       *stream = new_handle())
ANSWER(cudaError_t, cudaEventCreate, (cudaEvent_t *event), *event = new_handle())
ANSWER(cudaError_t, cudaEventCreateWithFlags, (cudaEvent_t *event, unsigned flags), *event = new_handle())
ANSWER(cudaError_t, cudaEventElapsedTime, (float *milliseconds, cudaEvent_t from, cudaEvent_t to), *milliseconds = 1)
ANSWER(cudaError_t, cudaIpcOpenEventHandle, (cudaEvent_t *event, cudaIpcEventHandle_t handle), *event = new_handle())

cudaError_t cudaDeviceSynchronize(void) {
    return simulated_capturing ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaDeviceSynchronize(); }

/* Graphs. `simulated_capturing` numbers the captures. */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    static int captures;
    simulated_capturing = ++captures;
    return cudaSuccess;
}

ANSWER(cudaError_t, cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *graph), *graph = new_handle(),
       simulated_capturing = 0)
ANSWER(cudaError_t, cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count), *count = 1)
ANSWER(cudaError_t, cudaGraphInstantiateWithFlags,
       (cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags), *runnable = new_handle())

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = simulated_capturing && stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    if (id) *id = simulated_capturing;
    if (graph) *graph = (cudaGraph_t)1;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* Kernels. A launch outside the card's limits fails, as it would on one. */

static int launch(dim3 grid, dim3 block, size_t shared_bytes) {
    size_t threads = (size_t)block.x * block.y * block.z;
    int fits = grid.y < 65536 && grid.z < 65536 && threads <= 1024 && shared_bytes <= MOST_SHARED_BYTES;
    simulated_launches++;
    return fits && grid.x && grid.y && grid.z && threads ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return launch(grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *kernel, void **arguments) {
    return launch(how->gridDim, how->blockDim, how->dynamicSmemBytes);
}

/* What nvcc turns `kernel<<<grid, block, shared_bytes, stream>>>(...)` into. A nonzero result skips the rest. */
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
    launch(grid, block, shared_bytes);
    return 1;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *kernel, const void *function) {
    *kernel = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
        .ptxVersion = 10 * CARD_MAJOR,
        .binaryVersion = 10 * CARD_MAJOR,
        .maxDynamicSharedSizeBytes = SHARED_BYTES,
    };
    return cudaSuccess;
}

ANSWER(cudaError_t, cudaOccupancyMaxActiveBlocksPerMultiprocessor,
       (int *blocks, const void *kernel, int threads, size_t shared_bytes), *blocks = 2)
ANSWER(cudaError_t, cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
       (int *blocks, const void *kernel, int threads, size_t shared_bytes, unsigned flags), *blocks = 2)
ANSWER(cudaError_t, cudaOccupancyMaxActiveClusters, (int *clusters, const void *kernel, const cudaLaunchConfig_t *how),
       *clusters = CARD_MULTIPROCESSORS / 16)
ANSWER(cublasStatus_t, cublasCreate_v2, (cublasHandle_t *handle), *handle = new_handle())
ANSWER(cublasStatus_t, cublasLtMatmulAlgoGetHeuristic,
       (cublasLtHandle_t handle, cublasLtMatmulDesc_t product, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
        cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t preference, int wanted,
        cublasLtMatmulHeuristicResult_t *results, int *found),
       memset(results, 0, sizeof *results), *found = 1)
