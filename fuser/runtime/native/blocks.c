#define _GNU_SOURCE
#include "blocks.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "background.h"

#define ALIGNMENT 64
#define HUGE_PAGE ((size_t)2 << 20)
#define MOST_BLOCKS 256

static struct {
    pthread_mutex_t lock;
    struct { void *data; size_t capacity; } blocks[MOST_BLOCKS];  // oldest first
    int count;
    size_t bytes, limit, brief_limit;
    // Whether a thread waits to give back what is past the limit, and whether more came meanwhile.
    bool has_trimmer, has_overflowed;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

static size_t page;

static void lock_pool(void) { pthread_mutex_lock(&pool.lock); }
static void unlock_pool(void) { pthread_mutex_unlock(&pool.lock); }

static size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

// A block's capacity is stored just before it.
size_t block_capacity(const void *data) { return ((const size_t *)data)[-1]; }

static char *map_huge(size_t capacity) {
    size_t length = capacity + HUGE_PAGE;
    char *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    char *data = (char *)round_up((uintptr_t)start + page, HUGE_PAGE);
    char *first = data - page, *end = data + capacity;
    if (first > start) munmap(start, first - start);
    if (end < start + length) munmap(end, start + length - end);
    madvise(data, capacity, MADV_HUGEPAGE);
    return data;
}

static void *take_from_system(size_t capacity) {
    char *data;
    if (capacity >= HUGE_PAGE) {
        data = map_huge(capacity);
    } else {
        // Quicker than aligned_alloc, which bypasses malloc's per-thread cache.
        char *start = malloc(capacity + 2 * ALIGNMENT);
        if (!start) return NULL;
        data = (char *)round_up((uintptr_t)start + 2 * sizeof(void *), ALIGNMENT);
        ((void **)data)[-2] = start;
    }
    if (data) ((size_t *)data)[-1] = capacity;
    return data;
}

static void return_to_system(void *data) {
    size_t capacity = block_capacity(data);
    if (capacity >= HUGE_PAGE) munmap((char *)data - page, capacity + page);
    else free(((void **)data)[-2]);
}

static void *remove_block(int index) {
    void *data = pool.blocks[index].data;
    pool.bytes -= pool.blocks[index].capacity;
    pool.count--;
    memmove(&pool.blocks[index], &pool.blocks[index + 1],
            (pool.count - index) * sizeof pool.blocks[0]);
    return data;
}

static void shrink_pool(size_t bytes, int blocks) {
    for (int i = pool.count - 1; i >= 0; i--)
        if (pool.blocks[i].capacity > bytes) return_to_system(remove_block(i));
    while (pool.bytes > bytes || pool.count > blocks) return_to_system(remove_block(0));
}

static void stop_trimming(void) {
    shrink_pool(pool.limit, MOST_BLOCKS);
    pool.has_trimmer = false;
    unlock_pool();
}

static void *trim(void *unused) {
    lock_pool();
    while (pool.has_overflowed) {
        pool.has_overflowed = false;
        unlock_pool();
        sleep(1);
        lock_pool();
    }
    stop_trimming();
    return NULL;
}

// A loop of calls will want the block again at once. Until then the system may take its pages.
static void overflow(void *data, size_t capacity) {
    if (capacity >= HUGE_PAGE) madvise(data, capacity, MADV_FREE);
    pool.has_overflowed = true;
    if (pool.has_trimmer) return;
    pthread_t thread;
    pool.has_trimmer = start_thread(&thread, trim, NULL);
    if (pool.has_trimmer) pthread_detach(thread);
    else shrink_pool(pool.limit, MOST_BLOCKS);
}

void init_memory(void) {
    page = sysconf(_SC_PAGESIZE);
    pthread_atfork(lock_pool, unlock_pool, stop_trimming);
}

void *allocate_block(size_t bytes) {
    if (bytes > PTRDIFF_MAX / 2) return NULL;
    if (bytes < ALIGNMENT) bytes = ALIGNMENT;
    // Eight capacities for each power of two, so that sizes that creep up still find a block.
    size_t capacity = round_up(bytes, (size_t)1 << (60 - __builtin_clzll(bytes)));

    void *data = NULL;
    lock_pool();
    // The block freed last is the likeliest to be in cache.
    for (int i = pool.count - 1; i >= 0 && !data; i--) {
        size_t found = pool.blocks[i].capacity;
        if (found >= capacity && found <= capacity + capacity / 4) data = remove_block(i);
    }
    if (!data && capacity >= HUGE_PAGE) shrink_pool(pool.limit, MOST_BLOCKS);
    unlock_pool();

    if (!data) data = take_from_system(capacity);
    if (!data) {
        empty_pool();
        data = take_from_system(capacity);
    }
    return data;
}

void free_block(void *data) {
    if (!data) return;
    size_t capacity = block_capacity(data);
    lock_pool();
    bool kept = capacity <= pool.brief_limit;
    if (kept) {
        shrink_pool(pool.brief_limit - capacity, MOST_BLOCKS - 1);
        pool.blocks[pool.count].data = data;
        pool.blocks[pool.count++].capacity = capacity;
        pool.bytes += capacity;
        if (pool.bytes > pool.limit) overflow(data, capacity);
    }
    unlock_pool();
    if (!kept) return_to_system(data);
}

void set_pool_limits(size_t bytes, size_t briefly) {
    lock_pool();
    pool.brief_limit = briefly;
    pool.limit = bytes;
    shrink_pool(bytes, MOST_BLOCKS);
    unlock_pool();
}

void empty_pool(void) {
    lock_pool();
    shrink_pool(0, 0);
    unlock_pool();
}

size_t pooled_bytes(void) {
    lock_pool();
    size_t bytes = pool.bytes;
    unlock_pool();
    return bytes;
}
