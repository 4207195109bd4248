// Streams, each a queue with a thread, and events. A stream is never freed, so its work may outlive its handle.
#include "sim.h"

typedef struct Work {
    void (*run)(void *);
    struct Work *next;
    _Alignas(16) char argument[];
} Work;

struct Stream {
    Work *first, *last;
    uint64_t queued, finished;
    int running;
};

// The work that a stream had queued when this was recorded. One that was never recorded has no stream.
typedef struct {
    Stream *stream;
    uint64_t queued;
} Event;

static Stream default_stream;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

static Stream *named(Stream *stream) { return stream ? stream : &default_stream; }

static void *serve(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    for (Work *work; (work = stream->first); free(work)) {
        pthread_mutex_unlock(&lock);
        work->run(work->argument);
        pthread_mutex_lock(&lock);
        stream->first = work->next;
        stream->finished++;
        pthread_cond_broadcast(&progress);
    }
    stream->running = 0;
    pthread_mutex_unlock(&lock);
    return NULL;
}

void enqueue(Stream *stream, void (*run)(void *), const void *argument, size_t size) {
    Work *work = calloc(1, sizeof *work + size);
    work->run = run;
    memcpy(work->argument, argument, size);
    stream = named(stream);
    pthread_mutex_lock(&lock);
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    pthread_t thread;
    if (!stream->running && (pthread_create(&thread, NULL, serve, stream) || pthread_detach(thread))) abort();
    stream->running = 1;
    pthread_mutex_unlock(&lock);
}

static int is_finished(const Event *event) { return !event->stream || event->stream->finished >= event->queued; }

static void wait_for(void *event) {
    pthread_mutex_lock(&lock);
    while (!is_finished(event)) pthread_cond_wait(&progress, &lock);
    pthread_mutex_unlock(&lock);
}

int cuEventCreate(Event **event, unsigned flags) { return *event = calloc(1, sizeof **event), has_context() ? OK : INVALID_CONTEXT; }
int cuEventDestroy_v2(Event *event) { return free(event), OK; }

int cuEventRecord(Event *event, Stream *stream) {
    NEED_CONTEXT;
    pthread_mutex_lock(&lock);
    *event = (Event){named(stream), named(stream)->queued};
    return pthread_mutex_unlock(&lock), OK;
}

int cuEventQuery(Event *event) {
    pthread_mutex_lock(&lock);
    int code = is_finished(event) ? OK : NOT_READY;
    return pthread_mutex_unlock(&lock), code;
}

int cuStreamCreate(Stream **stream, unsigned flags) { return *stream = calloc(1, sizeof **stream), has_context() ? OK : INVALID_CONTEXT; }
int cuStreamDestroy_v2(Stream *stream) { return OK; }
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) { return enqueue(stream, wait_for, event, sizeof *event), OK; }

int cuStreamSynchronize(Stream *stream) {
    Event now;
    int code = cuEventRecord(&now, stream);
    if (code == OK) wait_for(&now);
    return code;
}

int cuCtxSynchronize(void) { return cuStreamSynchronize(NULL); }

typedef struct {
    void (*function)(void *);
    void *argument;
} Call;

static void run_call(void *call) { ((Call *)call)->function(((Call *)call)->argument); }

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    return enqueue(stream, run_call, &(Call){function, argument}, sizeof(Call)), OK;
}

int cuStreamQuery(Stream *stream) {
    Event now;
    return cuEventRecord(&now, stream) ?: cuEventQuery(&now);
}

// No stream can capture.
int cuStreamIsCapturing(Stream *stream, int *status) { return *status = 0, OK; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    static __thread int current;
    int previous = current;
    current = *mode;
    *mode = previous;
    return OK;
}
