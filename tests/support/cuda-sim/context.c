// The device, its primary context and each thread's stack of contexts.
#include "sim.h"

enum { MULTIPROCESSOR_COUNT = 16, RDMA_FLUSH_WRITES_OPTIONS = 117, DEPTH = 16 };

static char primary;
static __thread void *stack[DEPTH];
static __thread int top;

int has_context(void) { return stack[top] == &primary; }

int cuInit(unsigned flags) { return OK; }
int cuDriverGetVersion(int *version) { return *version = 12080, OK; }
int cuGetErrorString(int code, const char **text) { return *text = "refused by the simulated driver", OK; }
int cuDeviceGetCount(int *count) { return *count = 1, OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = 0, ordinal ? INVALID_DEVICE : OK; }

// An adapter's writes are not ordered, and can be flushed.
int cuDeviceGetAttribute(int *value, int which, int device) {
    return *value = which == MULTIPROCESSOR_COUNT ? 12 : which == RDMA_FLUSH_WRITES_OPTIONS, OK;
}

int cuDeviceGetPCIBusId(char *text, int size, int device) {
    return snprintf(text, size, "%s", getenv("CUDA_SIM_PCI") ?: "0000:53:00.0"), OK;
}

// For tests to read.
_Atomic unsigned cuda_sim_flushes;

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    NEED_CONTEXT;
    cuda_sim_flushes++;
    return OK;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &primary, device ? INVALID_DEVICE : OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { return OK; }
int cuCtxGetCurrent(void **context) { return *context = stack[top], OK; }
int cuCtxSetCurrent(void *context) { return stack[top] = context, OK; }
int cuCtxPushCurrent_v2(void *context) { return top + 1 < DEPTH ? stack[++top] = context, OK : INVALID_VALUE; }
int cuCtxPopCurrent_v2(void **context) { return top ? top--, OK : INVALID_CONTEXT; }

int cuCtxGetDevice(int *device) {
    NEED_CONTEXT;
    return *device = 0, OK;
}

// There is no other GPU.
int cuCtxEnablePeerAccess(void *peer, unsigned flags) { return INVALID_CONTEXT; }
