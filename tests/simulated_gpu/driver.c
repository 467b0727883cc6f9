/* A fake libcuda.so.1 for the real cuda-bindings and pycuda.

   Stream operations are deferred until a synchronization, so a missing synchronization produces a wrong count. An
   invalid call returns CUDA's error code. Undefined behaviour, such as access to freed memory, terminates the process.
   __init__.py lists the environment variables that configure it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, ILLEGAL_STATE = 401,
       CONTEXT_IS_DESTROYED = 709, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };
enum { DEVICE = 1, PINNED = 2, MAPPED = 4 };

typedef struct Stream Stream;
typedef struct { Stream *stream; long position; } Event;
typedef struct { void (*call)(void *); char *to, *from; size_t size; Event after; } Work;
struct Stream { Work *work; long enqueued_count, completed_count; Stream *capture; int invalidated, destroyed; };
typedef struct { char *start; size_t size; int kind; } Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block blocks[1024];
static __thread int depth;
static __thread Stream *capturing;
static struct { long allocations, bytes, peak_bytes, handles, retained, destroyed, copies, waits, graph_launches; } counts;
#define ADD(name, step) __atomic_add_fetch(&counts.name, step, __ATOMIC_SEQ_CST)
#define REQUIRE_CONTEXT if (!depth) return INVALID_CONTEXT; if (!counts.retained) return CONTEXT_IS_DESTROYED
#define REQUIRE_STREAM(s) REQUIRE_CONTEXT; if (!s || s->destroyed) return INVALID_HANDLE
#define REQUIRE_NO_CAPTURE if (capturing) { capturing->invalidated = 1; return CAPTURE_UNSUPPORTED; }

static long get_env_long(const char *name, long default_value) { return getenv(name) ? atol(getenv(name)) : default_value; }

void simulated_abort(const char *message) { fprintf(stderr, "undefined on a GPU: %s\n", message); _exit(70); }
long simulated_get_counter(const char *name) {
#define COUNT(field) if (!strcmp(name, #field)) return counts.field
    COUNT(allocations); COUNT(bytes); COUNT(peak_bytes); COUNT(handles); COUNT(retained); COUNT(destroyed);
    COUNT(copies); COUNT(waits); COUNT(graph_launches);
    return strcmp(name, "depth") ? -1 : depth;
}
int simulated_is_capturing(Stream *s) { return s->capture != NULL; }

/* Return the memory kind of the block that contains the `size` bytes at `start`, or 0 if there is none. */
static int get_memory_kind(char *start, size_t size) {
    int kind = 0;
    pthread_mutex_lock(&lock);
    for (Block *b = blocks; b < blocks + 1024; b++)
        if (b->kind && b->start <= start && start + size <= b->start + b->size) kind = b->kind;
    pthread_mutex_unlock(&lock);
    return kind;
}
int simulated_is_gpu_accessible(char *start, size_t size) { return (get_memory_kind(start, size) & (DEVICE | MAPPED)) != 0; }

/* Pinned memory counts against the memory limit only on an integrated GPU. */
static long get_charged_bytes(Block b) { return b.kind == DEVICE || get_env_long("SIMULATED_JETSON", 0) ? b.size : 0; }
static int allocate_block(void **out, size_t size, int kind) {
    REQUIRE_CONTEXT; REQUIRE_NO_CAPTURE;
    if (!size) return INVALID_VALUE;
    Block block = {NULL, size, kind}, *free_slot = blocks;
    if (counts.bytes + get_charged_bytes(block) > get_env_long("SIMULATED_MEMORY_MB", 4000) * 1000000) return OUT_OF_MEMORY;
    *out = block.start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    pthread_mutex_lock(&lock);
    while (free_slot->kind) if (++free_slot == blocks + 1024) simulated_abort("memory is leaking");
    *free_slot = block;
    counts.allocations++;
    counts.bytes += get_charged_bytes(block);
    if (counts.bytes > counts.peak_bytes) counts.peak_bytes = counts.bytes;
    pthread_mutex_unlock(&lock);
    return 0;
}
static int free_block(char *start, int kind) {
    REQUIRE_CONTEXT; REQUIRE_NO_CAPTURE;
    int status = INVALID_VALUE;
    pthread_mutex_lock(&lock);
    for (Block *b = blocks; b < blocks + 1024; b++)
        if (b->start == start && b->kind & kind) {
            counts.allocations--;
            counts.bytes -= get_charged_bytes(*b);
            mprotect(start, b->size, PROT_NONE);  /* the range is never reused, so any later access crashes */
            madvise(start, b->size, MADV_DONTNEED);
            b->kind = status = 0;
        }
    pthread_mutex_unlock(&lock);
    return status;
}

static void execute_stream(Stream *stream, long until) {
    while (stream->completed_count < until) {
        Work work = stream->work[stream->completed_count++];
        if (work.after.stream) execute_stream(work.after.stream, work.after.position);
        if (work.call) work.call(work.to);
        if (work.size) memcpy(work.to, work.from, work.size);
    }
}
static int enqueue_work(Stream *stream, Work work) {
    REQUIRE_STREAM(stream);
    if (stream->invalidated) return CAPTURE_INVALIDATED;
    if (stream->capture) stream = stream->capture;
    stream->work = realloc(stream->work, (stream->enqueued_count + 1) * sizeof work);
    stream->work[stream->enqueued_count++] = work;
    return 0;
}
static int enqueue_copy(char *to, int to_kind, char *from, int from_kind, size_t size, Stream *s) {
    if (!(get_memory_kind(to, size) & to_kind) || !(get_memory_kind(from, size) & from_kind)) return INVALID_VALUE;
    ADD(copies, 1);
    return enqueue_work(s, (Work){0, to, from, size});
}
static int create_handle(void *out, size_t size) { REQUIRE_CONTEXT; ADD(handles, 1); *(void **)out = calloc(1, size); return 0; }
static int destroy_handle(Stream *s) {
    REQUIRE_STREAM(s);
    s->destroyed = 1;
    ADD(handles, -1);
    return 0;
}

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = get_env_long("SIMULATED_CUDA", 13) * 1000; return 0; }
int cuGetErrorString(int status, const char **text) { *text = status == OUT_OF_MEMORY ? "out of memory" : "error"; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 0; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Simulated GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 18 ? get_env_long("SIMULATED_JETSON", 0) : 8;
    return 0;
}
int cuDevicePrimaryCtxRetain(void **out, int device) { ADD(retained, 1); *out = &counts; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) {
    if (!counts.retained) return INVALID_CONTEXT;
    if (!ADD(retained, -1)) ADD(destroyed, 1);
    return 0;
}
int cuCtxDetach(void *context) { simulated_abort("the primary context was detached"); }
int cuCtxPushCurrent_v2(void *pushed) { if (pushed != &counts) return INVALID_CONTEXT; depth++; return 0; }
int cuCtxPopCurrent_v2(void **out) { if (!depth) return INVALID_CONTEXT; depth--; if (out) *out = &counts; return 0; }

int cuMemAlloc_v2(void **out, size_t size) { return allocate_block(out, size, DEVICE); }
int cuMemHostAlloc(void **out, size_t size, unsigned flags) { return allocate_block(out, size, flags & 2 ? PINNED | MAPPED : PINNED); }
int cuMemHostGetDevicePointer_v2(void **out, char *host, unsigned flags) {
    REQUIRE_CONTEXT;
    *out = host;
    return get_memory_kind(host, 1) & MAPPED && !flags ? 0 : INVALID_VALUE;
}
int cuMemFree_v2(char *memory) { return free_block(memory, DEVICE); }
int cuMemFreeHost(char *memory) { return free_block(memory, PINNED); }
int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t size, Stream *s) { return enqueue_copy(to, DEVICE, from, PINNED, size, s); }
int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t size, Stream *s) { return enqueue_copy(to, PINNED, from, DEVICE, size, s); }
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t size, Stream *s) { return enqueue_copy(to, DEVICE, from, DEVICE, size, s); }
int cuLaunchHostFunc(Stream *s, void (*call)(void *), void *data) { return enqueue_work(s, (Work){call, data}); }

int cuStreamCreate(Stream **out, unsigned flags) { return create_handle(out, sizeof **out); }
int cuStreamDestroy_v2(Stream *s) { execute_stream(s, s->enqueued_count); return destroy_handle(s); }
int cuStreamSynchronize(Stream *s) { REQUIRE_STREAM(s); REQUIRE_NO_CAPTURE; ADD(waits, 1); execute_stream(s, s->enqueued_count); return 0; }
int cuStreamWaitEvent(Stream *s, Event *event, unsigned flags) { REQUIRE_NO_CAPTURE; return enqueue_work(s, (Work){.after = *event}); }
int cuEventCreate(Event **out, unsigned flags) { return create_handle(out, sizeof **out); }
int cuEventDestroy_v2(Event *event) { REQUIRE_CONTEXT; ADD(handles, -1); return 0; }
int cuEventRecord(Event *event, Stream *s) { REQUIRE_STREAM(s); *event = (Event){s, s->enqueued_count}; return 0; }

int cuStreamBeginCapture_v2(Stream *s, int mode) {
    REQUIRE_STREAM(s);
    if (s->capture) return ILLEGAL_STATE;
    capturing = s;
    return create_handle(&s->capture, sizeof *s);
}
int cuStreamEndCapture(Stream *s, Stream **graph) {
    REQUIRE_STREAM(s);
    if (capturing != s) return ILLEGAL_STATE;
    int invalidated = s->invalidated;
    *graph = invalidated ? NULL : s->capture;
    s->capture = capturing = NULL;
    s->invalidated = 0;
    if (invalidated) ADD(handles, -1);
    return invalidated ? CAPTURE_INVALIDATED : 0;
}
int cuGraphInstantiateWithFlags(Stream **out, Stream *graph, unsigned long long flags) {
    REQUIRE_STREAM(graph);
    create_handle(out, sizeof **out);
    **out = *graph;
    return 0;
}
int cuGraphDestroy(Stream *graph) { return destroy_handle(graph); }
int cuGraphExecDestroy(Stream *graph) { return destroy_handle(graph); }
int cuGraphLaunch(Stream *graph, Stream *s) {
    REQUIRE_STREAM(graph); REQUIRE_STREAM(s);
    ADD(graph_launches, 1);
    for (long index = 0; index < graph->enqueued_count; index++) enqueue_work(s, graph->work[index]);
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **out, int version, unsigned long long flags, int *status) {
    char versioned_name[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    snprintf(versioned_name, sizeof versioned_name, "%s_v2", name);
    *out = dlsym(self, versioned_name) ?: dlsym(self, name);
    return 0;
}
