/* Device memory is host memory that nobody has touched, so 180 GB of zeros cost nothing.
 *
 * All processes of a node draw on the same cards. Each notes what it holds as the size of a file in NODE_FOLDER.
 */
#include "card.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE 4096
#define CHUNK (64 * PAGE)
#define HOST -1
#define FOREIGN -1
#define VIRTUAL -2
#define UNTOUCHED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

typedef struct {
    char *start;
    size_t size;
    int device;
    int file; /* once it is shared with another process; FOREIGN if its pages are someone else's; or VIRTUAL */
    int owner; /* the process whose block this one has opened */
} Block;

static Block blocks[1 << 16];
static int block_count;
static size_t held[8];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The ledger */

static size_t file_size(const char *path) {
    struct stat status;
    return stat(path, &status) ? 0 : status.st_size;
}

static void set_file_size(const char *path, size_t size) {
    int file = open(path, O_CREAT | O_WRONLY, 0600);
    if (ftruncate(file, size)) perror(path);
    close(file);
}

/* Not for a process that is gone, or a zombie: neither has an executable. */
static int is_running(int pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    return access(path, F_OK) == 0;
}

size_t bytes_in_use(int card) {
    size_t total = 0;
    DIR *folder = opendir(NODE_FOLDER);
    for (struct dirent *entry; (entry = readdir(folder));) {
        int its_card, pid, owner;
        char path[4096];
        snprintf(path, sizeof path, "%s/%s", NODE_FOLDER, entry->d_name);
        if (sscanf(entry->d_name, "held-%d-%d", &its_card, &pid) == 2 && its_card == card && is_running(pid))
            total += file_size(path);
        /* A block outlives its owner for as long as another process has it open. */
        if (sscanf(entry->d_name, "opened-%d-%d-%d", &its_card, &pid, &owner) == 3 && its_card == card &&
            is_running(pid) && !is_running(owner))
            total += file_size(path);
    }
    closedir(folder);
    return total;
}

/* Takes or returns bytes, and says whether the card had room. */
static int charge(int device, long bytes) {
    char path[4096];
    int card = physical_device(device);
    size_t in_use = bytes_in_use(card) + bytes;
    if (bytes > 0 && in_use > CARD_BYTES) return 0;
    snprintf(path, sizeof path, "%s/held-%d-%d", NODE_FOLDER, card, getpid());
    set_file_size(path, __atomic_add_fetch(&held[card], bytes, __ATOMIC_SEQ_CST));
    snprintf(path, sizeof path, "%s/peak-%d", NODE_FOLDER, card);
    if (bytes > 0 && in_use > file_size(path)) set_file_size(path, in_use);
    return 1;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    *total = CARD_BYTES;
    *free_bytes = CARD_BYTES - bytes_in_use(physical_device(current_device));
    return cudaSuccess;
}

/* The blocks that are mapped */

static void *remember(Block block) {
    pthread_mutex_lock(&lock);
    blocks[block_count++] = block;
    pthread_mutex_unlock(&lock);
    return block.start;
}

static Block *locate(const char *pointer) {
    for (Block *block = blocks + block_count; block-- > blocks;)
        if (block->start <= pointer && pointer < block->start + block->size) return block;
    return NULL;
}

/* The block around a pointer, or an empty one. */
static Block find(const void *pointer, int forget) {
    pthread_mutex_lock(&lock);
    Block *place = locate(pointer);
    Block block = place ? *place : (Block){0};
    if (place && forget) *place = blocks[--block_count];
    pthread_mutex_unlock(&lock);
    return block;
}

int simulated_is_mapped(const void *pointer) { return find(pointer, 0).size > 0; }

static void *allocate(size_t size, int device) {
    return size ? remember((Block){mmap(NULL, size, PROT_READ | PROT_WRITE, UNTOUCHED, -1, 0), size, device}) : NULL;
}

static Block release(void *pointer) {
    Block block = find(pointer, 1);
    if (block.size) munmap(block.start, block.size);
    if (block.file > 0) close(block.file);
    return block;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    if (!charge(current_device, size)) return fail(cudaErrorMemoryAllocation);
    *pointer = allocate(size, current_device);
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    Block block = release(pointer);
    if (block.size) charge(block.device, -block.size);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    *pointer = allocate(size, HOST);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
    release(pointer);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags) {
    remember((Block){pointer, size, HOST, FOREIGN});
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *pointer) {
    find(pointer, 1);
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
    *on_device = on_host;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    Block block = find(pointer, 0);
    enum cudaMemoryType type = block.device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->type = block.size ? type : cudaMemoryTypeUnregistered;
    attributes->device = block.device == HOST ? current_device : block.device;
    attributes->devicePointer = attributes->hostPointer = (void *)pointer;
    return cudaSuccess;
}

/* Virtual memory, with which vLLM sleeps. What is unmapped is really gone. */

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags option) {
    *size = 2 << 20;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    *pointer = (CUdeviceptr)mmap(NULL, size, PROT_NONE, UNTOUCHED, -1, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) { return munmap((void *)pointer, size); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *kind,
                     unsigned long long flags) {
    if (!charge(kind->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    Block *block = malloc(sizeof(Block));
    *block = (Block){NULL, size, kind->location.id, 0};
    *handle = (CUmemGenericAllocationHandle)block;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    Block *block = (Block *)handle;
    charge(block->device, -block->size);
    free(block);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    void *start = mmap((void *)pointer, size, PROT_READ | PROT_WRITE, UNTOUCHED | MAP_FIXED, -1, 0);
    remember((Block){start, size, ((Block *)handle)->device, VIRTUAL});
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) {
    for (size_t done = 0, step; done < size; done += step)
        if (!(step = find((char *)pointer + done, 1).size)) return CUDA_ERROR_INVALID_VALUE;
    mmap((void *)pointer, size, PROT_NONE, UNTOUCHED | MAP_FIXED, -1, 0);
    return CUDA_SUCCESS;
}

/* IPC. A block moves into a memory file, which the other process maps too. */

typedef struct {
    int pid;
    int file;
    size_t size;
} Handle;

static int is_untouched(int page_map, const void *start, size_t size);
static size_t at_most(size_t size, size_t limit) { return size < limit ? size : limit; }

/* Leaves a hole in the file for each chunk of zeros. */
static void write_to_file(const Block *block, char *shared) {
    int page_map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    for (size_t done = 0; done < block->size; done += CHUNK) {
        const char *chunk = block->start + done;
        size_t step = at_most(block->size - done, CHUNK);
        if (!is_untouched(page_map, chunk, step) && (*chunk || memcmp(chunk, chunk + 1, step - 1)))
            memcpy(shared + done, chunk, step);
    }
    close(page_map);
}

static void note_opened(Block block, long bytes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/opened-%d-%d-%d", NODE_FOLDER, physical_device(block.device), getpid(), block.owner);
    set_file_size(path, file_size(path) + bytes);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *result, void *pointer) {
    if (find(pointer, 0).file < 0) return fail(cudaErrorInvalidValue); /* it takes only what cudaMalloc gave */
    pthread_mutex_lock(&lock);
    Block *block = locate(pointer);
    if (!block->file) {
        block->file = memfd_create("device", MFD_CLOEXEC);
        if (ftruncate(block->file, block->size)) perror("ftruncate");
        void *shared = mmap(NULL, block->size, PROT_READ | PROT_WRITE, MAP_SHARED, block->file, 0);
        write_to_file(block, shared);
        mremap(shared, block->size, block->size, MREMAP_MAYMOVE | MREMAP_FIXED, block->start);
    }
    memset(result, 0, sizeof *result);
    *(Handle *)result = (Handle){getpid(), block->file, block->size};
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t given, unsigned flags) {
    char path[64];
    Handle handle;
    memcpy(&handle, &given, sizeof handle);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.file);
    int file = handle.pid == getpid() ? -1 : open(path, O_RDWR);
    if (file < 0) return fail(cudaErrorInvalidResourceHandle);
    void *start = mmap(NULL, handle.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    Block block = {start, handle.size, current_device, FOREIGN, handle.pid};
    *pointer = remember(block);
    note_opened(block, block.size);
    close(file);
    return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *pointer) {
    Block block = release(pointer);
    note_opened(block, -block.size);
    return cudaSuccess;
}

/* Copying and filling, which leave zeros untouched. Inside a graph they are launches, for Python to replay. */

/* Whether up to a CHUNK of private memory has no page, in RAM or in swap. To read it would cost a fault for each. */
static int is_untouched(int page_map, const void *start, size_t size) {
    uint64_t entries[CHUNK / PAGE + 1];
    uintptr_t first = (uintptr_t)start / PAGE, count = ((uintptr_t)start + size - 1) / PAGE - first + 1;
    if (page_map < 0 || pread(page_map, entries, 8 * count, 8 * first) != 8 * count) return 0;
    while (count--)
        if (entries[count] >> 62) return 0;
    return 1;
}

static int open_page_map(const void *start, size_t size) {
    Block block = size >= CHUNK ? find(start, 0) : (Block){0};
    return block.size && (!block.file || block.file == VIRTUAL) ? open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC) : -1;
}

void simulated_copy(void *to, const void *from, size_t size) {
    static const char zeros[PAGE];
    int to_map = open_page_map(to, size), from_map = open_page_map(from, size);
    for (size_t chunk = 0; chunk < size; chunk += CHUNK) {
        size_t end = at_most(size, chunk + CHUNK);
        int to_zeros = is_untouched(to_map, to + chunk, end - chunk);
        int from_zeros = is_untouched(from_map, from + chunk, end - chunk);
        for (size_t done = chunk; done < end && !(to_zeros && from_zeros); done += PAGE) {
            size_t step = at_most(end - done, PAGE);
            const void *source = from_zeros ? zeros : from + done;
            if (memcmp(to_zeros ? zeros : to + done, source, step)) memmove(to + done, source, step);
        }
    }
    close(to_map);
    close(from_map);
}

int simulated_is_clear(const char *start, size_t size) {
    int page_map = open_page_map(start, size), clear = 1;
    for (const char *chunk = start; clear && chunk < start + size; chunk += CHUNK) {
        size_t step = at_most(start + size - chunk, CHUNK);
        clear = is_untouched(page_map, chunk, step) || (!*chunk && !memcmp(chunk, chunk + 1, step - 1));
    }
    close(page_map);
    return clear;
}

void simulated_clear(char *start, size_t size) {
    size_t head = -(uintptr_t)start % PAGE;
    if (size < CHUNK) {
        memset(start, 0, size);
        return;
    }
    size_t whole = (size - head) / PAGE * PAGE;
    if (madvise(start + head, whole, MADV_REMOVE)) madvise(start + head, whole, MADV_DONTNEED);
    memset(start, 0, head);
    memset(start + head + whole, 0, size - head - whole);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (simulated_capturing)
        simulated_launches++;
    else
        simulated_copy(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, enum cudaMemcpyKind kind, cudaStream_t stream) {
    for (size_t row = 0; row < height; row++)
        cudaMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, kind, stream);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *start, int value, size_t size, cudaStream_t stream) {
    if (simulated_capturing)
        simulated_launches++;
    else if (value)
        memset(start, value, size);
    else
        simulated_clear(start, size);
    return cudaSuccess;
}

cudaError_t cudaMemset(void *start, int value, size_t size) { return cudaMemsetAsync(start, value, size, NULL); }
