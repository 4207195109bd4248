// Device memory, as memory files that other processes can open, and pinned host memory.
#include "sim.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, IS_LEGACY_CUDA_IPC_CAPABLE = 10, MEMORYTYPE_DEVICE = 2 };

typedef struct Allocation {
    uint64_t base;
    size_t size;
    int file;  // -1 where there is no IPC handle
    struct Allocation *next;
} Allocation;

typedef struct {
    int process, file;
    size_t size;
    char unused[48];
} Handle;

static Allocation *allocations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// With `take`, also forgets it. The size is 0 where there is none.
static Allocation find(uint64_t address, int take) {
    Allocation found = {0};
    pthread_mutex_lock(&lock);
    Allocation **link = &allocations;
    while (*link && address - (*link)->base >= (*link)->size) link = &(*link)->next;
    if (*link) found = **link;
    if (*link && take) {
        free(*link);
        *link = found.next;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static int map(uint64_t *address, size_t size, int file, int shareable) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!shareable || start == MAP_FAILED) close(file);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    Allocation *added = malloc(sizeof *added);
    pthread_mutex_lock(&lock);
    *added = (Allocation){*address = (uint64_t)start | DEVICE_BIT, size, shareable ? file : -1, allocations};
    allocations = added;
    pthread_mutex_unlock(&lock);
    return OK;
}

static int allocate(uint64_t *address, size_t size, int shareable) {
    NEED_CONTEXT;
    int file = memfd_create("cuda-sim", MFD_CLOEXEC);
    return ftruncate(file, size) ? OUT_OF_MEMORY : map(address, size, file, shareable);
}

int cuMemAlloc_v2(uint64_t *address, size_t size) { return allocate(address, size, 1); }
int cuMemAllocAsync(uint64_t *address, size_t size, Stream *stream) { return allocate(address, size, 0); }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = *total = 8ull << 30, OK; }

int cuMemFree_v2(uint64_t address) {
    NEED_CONTEXT;
    Allocation found = find(address, 1);
    if (found.base != address) return INVALID_VALUE;
    if (found.file >= 0) close(found.file);
    return munmap(behind(address, 1), found.size), OK;
}

int cuMemGetAddressRange_v2(uint64_t *base, size_t *size, uint64_t address) {
    NEED_CONTEXT;
    Allocation found = find(address, 0);
    return *base = found.base, *size = found.size, found.size ? OK : INVALID_VALUE;
}

int cuPointerGetAttribute(int *value, int which, uint64_t address) {
    Allocation found = find(address, 0);
    if (found.size && which == MEMORY_TYPE) return *value = MEMORYTYPE_DEVICE, OK;
    if (found.size && which == DEVICE_ORDINAL) return *value = 0, OK;
    if (found.size && which == IS_LEGACY_CUDA_IPC_CAPABLE) return *value = found.file >= 0, OK;
    return INVALID_VALUE;
}

int cuIpcGetMemHandle(Handle *handle, uint64_t base) {
    NEED_CONTEXT;
    Allocation found = find(base, 0);
    *handle = (Handle){getpid(), found.file, found.size, {0}};
    return found.base == base && found.file >= 0 ? OK : INVALID_VALUE;
}

int cuIpcOpenMemHandle_v2(uint64_t *address, Handle handle, unsigned flags) {
    if (!has_context() || handle.process == getpid()) return INVALID_CONTEXT;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    return file < 0 || flags != 1 ? INVALID_VALUE : map(address, handle.size, file, 0);
}

int cuPointerSetAttribute(const void *value, int which, uint64_t address) { return find(address, 0).size ? OK : INVALID_VALUE; }

// A dma-buf is the allocation's file, at the position where the range starts.
int cuMemGetHandleForAddressRange(int *file, uint64_t address, size_t size, int kind, unsigned long long flags) {
    NEED_CONTEXT;
    Allocation found = find(address, 0);
    size_t page = getpagesize();
    if (!found.size || found.file < 0 || (address | size) % page || address + size >= found.base + found.size + page)
        return INVALID_VALUE;
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", found.file);
    *file = open(path, O_RDWR | O_CLOEXEC);
    return lseek(*file, address - found.base, SEEK_SET) < 0 ? OUT_OF_MEMORY : OK;
}

int cuIpcCloseMemHandle(uint64_t address) { return cuMemFree_v2(address); }

int cuMemHostAlloc(void **start, size_t size, unsigned flags) { return (*start = malloc(size)) ? OK : OUT_OF_MEMORY; }
int cuMemFreeHost(void *start) { return free(start), OK; }
int cuMemHostRegister_v2(void *start, size_t size, unsigned flags) { return has_context() ? OK : INVALID_CONTEXT; }
int cuMemHostUnregister(void *start) { return OK; }
int cuMemHostGetDevicePointer_v2(uint64_t *address, void *start, unsigned flags) { return *address = (uint64_t)start | DEVICE_BIT, OK; }

typedef struct {
    void *to;
    const void *from;
    size_t size;
} Copy;

static void run_copy(void *argument) {
    Copy *copy = argument;
    memcpy(copy->to, copy->from, copy->size);
}

static int copy_now(void *to, const void *from, size_t size) {
    NEED_CONTEXT;
    return memcpy(to, from, size), OK;
}

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) { return copy_now(behind(to, 1), from, size); }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) { return copy_now(to, behind(from, 1), size); }
int cuMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t size) { return copy_now(behind(to, 1), behind(from, 1), size); }

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t size, Stream *stream) {
    NEED_CONTEXT;
    return enqueue(stream, run_copy, &(Copy){behind(to, 1), from, size}, sizeof(Copy)), OK;
}
