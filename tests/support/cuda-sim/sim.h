// A stand-in for the CUDA driver with one GPU: the calls that kvferry and its tests make, and no others.
//
// It models our reading of cuda.h and says nothing about speed. It is strict where a GPU is: host code cannot follow a
// device address, a kernel cannot follow a host address or a misaligned one, calls need a current context, streams run
// apart from their callers, and a process cannot open its own IPC handle.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_READY = 600 };

// A device address is that of the host memory behind it, with a bit that no host address has.
#define DEVICE_BIT (1ull << 62)

static inline void *behind(uint64_t address, size_t alignment) {
    if (!(address & DEVICE_BIT) || address % alignment) {
        fprintf(stderr, "cuda-sim: %#lx is not a device address aligned to %zu\n", address, alignment);
        abort();
    }
    return (void *)(address & ~DEVICE_BIT);
}

int has_context(void);
#define NEED_CONTEXT if (!has_context()) return INVALID_CONTEXT

typedef struct Stream Stream;
// Runs `work` on a copy of `argument`, after the stream's earlier work. A null stream is the default one.
void enqueue(Stream *stream, void (*work)(void *), const void *argument, size_t size);
int cuStreamSynchronize(Stream *stream);
