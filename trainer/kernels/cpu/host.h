/* What a kernel gets from Python: torch's threads, and memory to work in.
   The libraries link against nothing, not even the C library, so the same build works on every system. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")

typedef void (*Worker)(int64_t first_seat, int64_t end_seat, void *context);

/* `Host` in native.py has the same fields. */
typedef struct {
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Worker worker, void *context);
    int64_t threads;
    char *memory;
    int64_t capacity, needed, bytes_per_thread;
} Host;

/* Defines a function for `native.call`. Each field of its `Task` is a pointer, a double or an int64_t. */
#ifdef _WIN32
#define KERNEL(name, Task) __declspec(dllexport) double name(Host *host, const Task *task)
#else
#define KERNEL(name, Task) __attribute__((visibility("default"))) double name(Host *host, const Task *task)
#endif

INLINE int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }
INLINE int64_t most(int64_t x, int64_t y) { return x > y ? x : y; }
INLINE int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }
INLINE int64_t rounded_up(int64_t size, int64_t part) { return parts_of(size, part) * part; }

/* The length of the fewest equal parts of at most `limit`, as a multiple of `unit`. */
INLINE int64_t even_part(int64_t size, int64_t limit, int64_t unit) {
    return rounded_up(parts_of(size, parts_of(size, limit)), unit);
}

/* Sets memory aside for each thread, and returns `shared` more bytes for all of them. Both hold old values.
   If it returns null, the kernel must return at once: Python then finds more memory and calls it again. */
static inline void *reserve(Host *host, int64_t per_thread, int64_t shared) {
    host->bytes_per_thread = rounded_up(per_thread, 128);
    host->needed = host->threads * host->bytes_per_thread + shared;
    return host->needed <= host->capacity ? host->memory + host->threads * host->bytes_per_thread : NULL;
}

typedef void (*Job)(const void *plan, int64_t index, void *own_memory);
typedef struct { const Host *host; Job job; const void *plan; int64_t count, next; } Queue;

static void take_jobs(int64_t seat, int64_t end_seat, void *context) {
    Queue *queue = context;
    void *own_memory = queue->host->memory + seat * queue->host->bytes_per_thread;
    for (int64_t index; (index = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->count;)
        queue->job(queue->plan, index, own_memory);
}

/* Runs `count` jobs. A thread takes the next one when it is free, so no result may depend on which thread that is. */
static inline void in_parallel(const Host *host, Job job, const void *plan, int64_t count) {
    Queue queue = {host, job, plan, count, 0};
    if (count > 1 && host->threads > 1) host->parallel_for(0, least(count, host->threads), 1, take_jobs, &queue);
    else take_jobs(0, 1, &queue);
}

/* The compiler calls these by itself, to copy and to clear structures. */
void *memcpy(void *restrict target, const void *restrict source, size_t size) {
    for (size_t i = 0; i < size; i++) ((char *)target)[i] = ((const char *)source)[i];
    return target;
}

void *memmove(void *target, const void *source, size_t size) {
    if (target < source) for (size_t i = 0; i < size; i++) ((char *)target)[i] = ((const char *)source)[i];
    else while (size--) ((char *)target)[size] = ((const char *)source)[size];
    return target;
}

void *memset(void *target, int value, size_t size) {
    for (size_t i = 0; i < size; i++) ((char *)target)[i] = value;
    return target;
}

#if defined(_WIN32) && defined(__x86_64__)
/* Windows grows a stack one page at a time, so a function with a large frame first has this touch each page of it.
   The size of the frame is in rax, and no register may change. */
__attribute__((naked)) void ___chkstk_ms(void) {
    __asm__("push %rcx; mov %rax, %rcx; neg %rcx; push %rdx; xor %edx, %edx\n"
            "1: sub $4096, %rdx; cmp %rcx, %rdx; cmovl %rcx, %rdx; testb $0, 24(%rsp, %rdx); cmp %rcx, %rdx; jg 1b\n"
            "pop %rdx; pop %rcx; ret");
}
#endif
