// Graph capture: which calls it forbids, on which threads. Captured work is counted, and never runs.
#include "sim.h"

typedef enum { GLOBAL, THREAD_LOCAL, RELAXED } Mode;
enum { STATUS_NONE, STATUS_ACTIVE, STATUS_INVALIDATED };

// It is never freed, since events refer to it.
struct Capture {
    Stream *origin, *streams;
    pthread_t thread;
    Mode mode;
    bool invalidated, ended;
    Capture *next;
};

// Those that have not ended.
static Capture *captures;
static __thread Mode thread_mode = GLOBAL;

int invalidate(Capture *capture, int code) {
    capture->invalidated = true;
    return code;
}

int check_unsafe_call(void) {
    if (thread_mode == RELAXED) return OK;
    HOLD(streams_lock);
    int code = OK;
    for (Capture *capture = captures; capture; capture = capture->next) {
        const bool own = pthread_equal(capture->thread, pthread_self());
        if (own ? capture->mode != RELAXED : capture->mode == GLOBAL && thread_mode == GLOBAL)
            code = invalidate(capture, CAPTURE_UNSUPPORTED);
    }
    return code;
}

int check_context_synchronize(const Context *context) {
    int code = OK;
    for (Capture *capture = captures; capture; capture = capture->next)
        if (capture->origin->context == context) code = invalidate(capture, CAPTURE_UNSUPPORTED);
    return code;
}

// The default stream waits for every stream of its context that is not non-blocking.
static Capture *implicit_capture(const Stream *stream) {
    for (Capture *capture = captures; capture && is_default(stream); capture = capture->next)
        for (const Stream *member = capture->streams; member; member = member->next_in_capture)
            if (member->context == stream->context && !member->non_blocking) return capture;
    return NULL;
}

int check_stream_use(Stream *stream) {
    Capture *implicit = implicit_capture(stream);
    if (implicit) return invalidate(implicit, CAPTURE_IMPLICIT);
    return stream->capture && stream->capture->invalidated ? CAPTURE_INVALIDATED : OK;
}

static void add_stream(Capture *capture, Stream *stream) {
    stream->capture = capture;
    stream->nodes = stream->joined_nodes = 0;
    stream->next_in_capture = capture->streams;
    capture->streams = stream;
}

// The stream is capturing, or the event is captured, or both.
int wait_in_capture(Stream *stream, const Event *event) {
    if (!event->capture) return event->stream ? invalidate(stream->capture, CAPTURE_ISOLATION) : OK;
    if (event->capture->ended) return CAPTURED_EVENT;
    if (is_default(stream)) return invalidate(event->capture, CAPTURE_UNSUPPORTED);
    if (!stream->capture) add_stream(event->capture, stream);
    if (stream->capture != event->capture) return invalidate(stream->capture, CAPTURE_MERGE);
    if (stream != event->stream && event->stream->joined_nodes < event->position)
        event->stream->joined_nodes = event->position;
    return OK;
}

API int cuThreadExchangeStreamCaptureMode(Mode *mode) {
    if (*mode > RELAXED) return INVALID_VALUE;
    const Mode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return OK;
}

API int cuStreamBeginCapture_v2(Stream *stream, Mode mode) {
    ENTER(SAFE);
    HOLD(streams_lock);
    stream = named(stream);
    if (is_default(stream)) return CAPTURE_UNSUPPORTED;
    if (stream->capture) return ILLEGAL_STATE;
    Capture *capture = malloc(sizeof *capture);
    *capture = (Capture){.origin = stream, .thread = pthread_self(), .mode = mode, .next = captures};
    captures = capture;
    add_stream(capture, stream);
    return OK;
}

API int cuStreamIsCapturing(Stream *stream, int *status) {
    ENTER(SAFE);
    HOLD(streams_lock);
    stream = named(stream);
    if (implicit_capture(stream)) return CAPTURE_IMPLICIT;
    *status = !stream->capture ? STATUS_NONE : stream->capture->invalidated ? STATUS_INVALIDATED : STATUS_ACTIVE;
    return OK;
}

API int cuStreamEndCapture(Stream *stream, Capture **graph) {
    ENTER(SAFE);
    HOLD(streams_lock);
    Capture *capture = named(stream)->capture;
    *graph = NULL;
    if (!capture) return ILLEGAL_STATE;
    if (capture->origin != stream) return invalidate(capture, CAPTURE_UNMATCHED);
    if (capture->mode != RELAXED && !pthread_equal(capture->thread, pthread_self()))
        return invalidate(capture, CAPTURE_WRONG_THREAD);
    bool unjoined = false;
    for (Stream *member = capture->streams; member; member = member->next_in_capture) {
        unjoined |= member != stream && member->joined_nodes < member->nodes;
        member->capture = NULL;
    }
    Capture **link = &captures;
    while (*link != capture) link = &(*link)->next;
    *link = capture->next;
    capture->ended = true;
    if (capture->invalidated) return CAPTURE_INVALIDATED;
    if (unjoined) return CAPTURE_UNJOINED;
    *graph = capture;
    return OK;
}

API int cuGraphDestroy(Capture *graph) { return graph ? OK : INVALID_VALUE; }
