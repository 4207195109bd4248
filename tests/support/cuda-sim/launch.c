// Runs the library's own kernel source on the host, one thread of the launch after another. The PTX is not looked at.
#include "sim.h"

typedef struct { unsigned x, y, z, w; } uint4;
static __thread struct { unsigned x; } blockIdx, threadIdx, gridDim;

#define KERNEL static
#define INLINE static inline
#define UNROLL
#define AT(type, address) ((type *)behind(address, sizeof(type)))
#define __umulhi(a, b) ((unsigned)((uint64_t)(a) * (b) >> 32))
#include "../../../src/copy/cuda/kernel.cu"

typedef struct {
    uint64_t table;
    u32 segments, tiles, blocks;
} Launch;

static void run(void *argument) {
    const Launch *launch = argument;
    gridDim.x = launch->blocks;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++)
            copy_segments(behind(launch->table, 8), launch->segments, launch->tiles);
}

int cuModuleLoadData(void **module, const char *ptx) { return *module = run, strstr(ptx, ".entry") ? OK : INVALID_VALUE; }
int cuModuleUnload(void *module) { return OK; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return *function = run, strcmp(name, "copy_segments") ? INVALID_VALUE : OK; }

int cuLaunchKernel(void *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared, Stream *stream, void **arguments, void **extra) {
    NEED_CONTEXT;
    if (!blocks || threads != THREADS || grid_y * grid_z * block_y * block_z != 1) return INVALID_VALUE;
    Launch launch = {*(uint64_t *)arguments[0], *(u32 *)arguments[1], *(u32 *)arguments[2], blocks};
    return enqueue(stream, run, &launch, sizeof launch), OK;
}
