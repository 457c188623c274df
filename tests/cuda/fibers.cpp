// Runs a CUDA kernel on the CPU: one cluster of blocks at a time, with a fiber for each of its threads.
//
// Kernels are compiled with -fsanitize=thread and parts of -fsanitize=undefined, but are linked
// against this file in place of those runtimes. So every load and store comes through `access`.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <vector>

using std::to_string;

constexpr int MAX_THREADS = 1024, MAX_CLUSTER = 16, WARP = 32, SEVERAL = -1;
constexpr size_t STACK_BYTES = 1 << 18, SHARED_BYTES = 227 << 10;

struct dim3 { unsigned x, y, z; };
struct Place { dim3 thread, block, threads, blocks; unsigned cluster; };
struct Region { char *start; size_t bytes; };
struct Launch {
    void (*kernel)(const int64_t *);
    const int64_t *arguments;
    const Region *regions;
    int64_t argument_count, region_count, blocks, x, y, shared_bytes, cluster;
    int64_t bank_conflicts;  // the most words of one bank that a warp asked for at once
    int64_t asserted;
};

enum State { NEW, READY, AT_BARRIER, AT_CLUSTER_BARRIER, AT_SHUFFLE, DONE };
// A cp.async that has not been waited for, and the number of its group.
struct Copy { size_t place; const char *source; int bytes, group; };
struct Thread {
    jmp_buf start, resume;
    char *stack;
    State state;
    bool arrived;
    int line, source, groups;
    unsigned mask;
    uint64_t offered, received;
    std::vector<int> shared_words;
    std::vector<Copy> copies;
};
// Who last touched a byte of shared memory, and between which barriers. Barriers count from 1.
struct Touch { int64_t written, read; int writer, reader; };
struct Byte { Touch by_thread, by_block; bool awaited; };
struct Block {
    alignas(16) char scratch[SHARED_BYTES];
    Byte bytes[SHARED_BYTES];
    Thread threads[MAX_THREADS];
    int64_t epoch;
};

static Block *cluster[MAX_CLUSTER];
// Those of the block that is running, which has this rank in its cluster.
static Thread *threads;
static Launch *launch;
static jmp_buf scheduler, failure;
static int current, rank, first_block;
static int64_t epochs, cluster_epoch, last_remote_access;
static std::string message;

[[noreturn]] static void fail(const std::string &what) {
    message = what + " (block " + to_string(first_block + rank) + ", thread " + to_string(current) + ")";
    _longjmp(failure, 1);
}

// Memory

static bool within(const char *p, size_t bytes, const char *start, size_t size) {
    return p >= start && p + bytes <= start + size;
}

// Notes an access, and says whether somebody else's since the last barrier conflicts with it.
static bool races(Touch &touch, int64_t epoch, int who, bool writes) {
    if ((touch.written == epoch && touch.writer != who) ||
        (writes && touch.read == epoch && touch.reader != who))
        return true;
    if (writes) {
        touch.written = epoch, touch.writer = who;
    } else {
        touch.reader = touch.read == epoch && touch.reader != who ? SEVERAL : who;
        touch.read = epoch;
    }
    return false;
}

static void access_shared(int owner, size_t offset, size_t bytes, bool writes) {
    if (owner != rank) {
        if (cluster_epoch == 1) fail("access to a block that may not have started");
        last_remote_access = cluster_epoch;
    }
    Byte *const first = cluster[owner]->bytes + offset;
    for (Byte *byte = first; byte < first + bytes; byte++) {
        if (byte->awaited) fail("missing wait: shared memory is used while a copy is under way");
        if (races(byte->by_thread, cluster[rank]->epoch, current, writes))
            fail("missing barrier: two threads race on shared memory");
        if (races(byte->by_block, cluster_epoch, rank, writes))
            fail("missing cluster barrier: two blocks race on shared memory");
        if (!byte->by_thread.written) fail("read of shared memory that nobody wrote");
    }
    threads[current].shared_words.push_back(offset / 4);
}

static void access_global(const char *p, size_t bytes, bool writes) {
    for (int n = 0; n < launch->region_count; n++)
        if (within(p, bytes, launch->regions[n].start, launch->regions[n].bytes)) return;
    fail(std::string("out-of-bounds ") + (writes ? "store" : "load") + " of " + to_string(bytes) +
         " bytes");
}

static void access(const char *p, size_t bytes, bool writes) {
    if (within(p, bytes, threads[current].stack, STACK_BYTES)) return;
    for (int owner = 0; owner < launch->cluster; owner++)
        if (within(p, bytes, cluster[owner]->scratch, launch->shared_bytes))
            return access_shared(owner, p - cluster[owner]->scratch, bytes, writes);
    access_global(p, bytes, writes);
}

static void mark_awaited(const Copy &copy, bool awaited) {
    for (int n = 0; n < copy.bytes; n++) cluster[rank]->bytes[copy.place + n].awaited = awaited;
}

// The n-th shared access of each thread of a warp is taken to be one instruction.
static void count_bank_conflicts(int first, int last) {
    for (size_t n = 0; n < threads[first].shared_words.size(); n++) {
        std::map<int, std::set<int>> banks;
        for (int t = first; t < last; t++) {
            if (n >= threads[t].shared_words.size()) continue;
            std::set<int> &words = banks[threads[t].shared_words[n] % 32];
            words.insert(threads[t].shared_words[n]);
            launch->bank_conflicts = std::max<int64_t>(launch->bank_conflicts, words.size());
        }
    }
}

// Fibers

static void wait_as(State state, int line) {
    threads[current].state = state, threads[current].line = line;
    if (!_setjmp(threads[current].resume)) _longjmp(scheduler, 1);
}

static void fiber() {
    if (!_setjmp(threads[current].start)) _longjmp(scheduler, 1);
    int64_t arguments[launch->argument_count + 1];
    std::copy_n(launch->arguments, launch->argument_count, arguments);
    launch->kernel(arguments);
    wait_as(DONE, 0);
}

static void run_thread(int number) {
    Thread &thread = threads[current = number];
    if (!thread.stack && !_setjmp(scheduler)) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {thread.stack = (char *)malloc(STACK_BYTES), 0, STACK_BYTES};
        makecontext(&context, fiber, 0);
        setcontext(&context);
    }
    if (!_setjmp(scheduler)) _longjmp(thread.state == NEW ? thread.start : thread.resume, 1);
}

// Completes the shuffle that this thread waits at, if every thread in its mask is there too.
static bool exchange(int number, int count) {
    const int first = number - number % WARP, line = threads[number].line;
    const unsigned mask = threads[number].mask;
    Thread *warp = threads + first;
    for (int lane = 0; lane < WARP; lane++) {
        if (mask >> lane & 1 && (first + lane >= count || warp[lane].state != AT_SHUFFLE ||
                                 warp[lane].mask != mask || warp[lane].line != line))
            return false;
    }
    for (int lane = 0; lane < WARP; lane++)
        if (mask >> lane & 1)
            warp[lane].received = warp[warp[lane].source].offered, warp[lane].state = READY;
    return true;
}

// A warp runs as far as it can before the next starts, which is the worst case for a race.
static void run_warp(int first, int count, bool backwards) {
    const int size = std::min(WARP, count - first);
    for (bool moved = true; moved;) {
        moved = false;
        for (int n = 0; n < size; n++) {
            const int number = first + (backwards ? size - 1 - n : n);
            if (threads[number].state == NEW || threads[number].state == READY) run_thread(number);
        }
        for (int number = first; number < first + size; number++)
            if (threads[number].state == AT_SHUFFLE && exchange(number, count)) moved = true;
    }
}

// Until all its threads are done, or wait for the rest of the cluster.
static State run_block(bool backwards) {
    const int count = launch->x * launch->y, warps = (count + WARP - 1) / WARP;
    threads = cluster[rank]->threads;
    do {
        cluster[rank]->epoch = ++epochs;
        for (int t = 0; t < count; t++) threads[t].state = threads[t].state == NEW ? NEW : READY;
        for (int n = 0; n < warps; n++)
            run_warp((backwards ? warps - 1 - n : n) * WARP, count, backwards);
        for (current = 0; current < count; current++) {
            const Thread &thread = threads[current];
            if (thread.state == AT_SHUFFLE)
                fail("divergent shuffle on line " + to_string(thread.line));
            if (thread.state != threads[0].state || thread.line != threads[0].line)
                fail("divergent barrier on line " + to_string(std::max(thread.line, threads[0].line)));
        }
    } while (threads[0].state == AT_BARRIER);
    return threads[0].state;
}

static void run_cluster(bool backwards) {
    const int count = launch->x * launch->y, size = launch->cluster;
    for (rank = 0; rank < size; rank++) {
        if (!cluster[rank]) cluster[rank] = (Block *)calloc(1, sizeof(Block));
        std::fill_n(cluster[rank]->bytes, launch->shared_bytes, Byte());
        for (Thread *thread = cluster[rank]->threads; thread < cluster[rank]->threads + count; thread++) {
            thread->state = NEW, thread->arrived = false, thread->groups = 0;
            thread->shared_words.clear(), thread->copies.clear();
        }
    }
    last_remote_access = 0;
    for (cluster_epoch = 1;; cluster_epoch++) {
        int done = 0;
        for (int n = 0; n < size; n++) {
            rank = backwards ? size - 1 - n : n;
            done += run_block(backwards) == DONE;
        }
        if (done == size) break;
        if (done) fail("divergent cluster barrier: a block ends while another waits");
    }
    if (last_remote_access == cluster_epoch) fail("access to a block that may have ended");
    threads = cluster[0]->threads;
    if (first_block == 0) count_bank_conflicts(0, std::min(WARP, count));
}

static std::vector<std::string> contents() {
    std::vector<std::string> all;
    for (int n = 0; n < launch->region_count; n++)
        all.emplace_back(launch->regions[n].start, launch->regions[n].bytes);
    return all;
}

extern "C" {

// Runs the launch forwards and then backwards. Gives what went wrong, or NULL.
const char *emulate(Launch *given) {
    static std::vector<std::string> before, forwards;
    launch = given;
    if (_setjmp(failure)) return message.c_str();
    before = contents();
    for (first_block = 0; first_block < launch->blocks; first_block += launch->cluster)
        run_cluster(false);
    forwards = contents();
    for (int n = 0; n < launch->region_count; n++)
        if (before[n] != forwards[n]) before[n].copy(launch->regions[n].start, before[n].size());
    while ((first_block -= launch->cluster) >= 0) run_cluster(true);
    return contents() == forwards ? nullptr : "missing barrier: results depend on the threads' order";
}

Place emulated_place() {
    const unsigned x = launch->x, y = launch->y;
    return {{current % x, current / x, 0}, {unsigned(first_block + rank), 0, 0}, {x, y, 1},
            {unsigned(launch->blocks), 1, 1}, unsigned(launch->cluster)};
}

char *emulated_scratch() { return cluster[rank]->scratch; }

void emulated_cluster_barrier(bool waits, int line) {
    if (threads[current].arrived != waits)
        fail("a cluster barrier's arrivals and waits do not alternate, on line " + to_string(line));
    threads[current].arrived = !waits;
    if (waits) wait_as(AT_CLUSTER_BARRIER, line);
}

void *__cluster_map_shared_rank(const char *p, unsigned owner) {
    if (owner >= launch->cluster) fail("no block of the cluster has rank " + to_string(owner));
    return cluster[owner]->scratch + (p - cluster[rank]->scratch);
}

void emulated_copy(unsigned place, const char *source, int bytes) {
    if (bytes != 4 && bytes != 8 && bytes != 16) fail("cp.async has no such size");
    if (place % bytes || uintptr_t(source) % bytes) fail("misaligned cp.async");
    if (place + int64_t(bytes) > launch->shared_bytes) fail("out-of-bounds cp.async");
    access_global(source, bytes, false);
    access_shared(rank, place, bytes, true);
    threads[current].copies.push_back({place, source, bytes, threads[current].groups});
    mark_awaited(threads[current].copies.back(), true);
}

void emulated_commit() { threads[current].groups++; }

// A copy lands as late as it may. Other threads can rely on it only after a further barrier.
void emulated_wait(int groups_left) {
    std::vector<Copy> &copies = threads[current].copies;
    auto copy = copies.begin();
    for (; copy < copies.end() && copy->group < threads[current].groups - groups_left; copy++) {
        mark_awaited(*copy, false);
        access_shared(rank, copy->place, copy->bytes, true);
        memcpy(cluster[rank]->scratch + copy->place, copy->source, copy->bytes);
    }
    copies.erase(copies.begin(), copy);
}

// The farthest float within `bound` ULP, on a side that the value picks. Powers of two stay exact.
float emulated_error(double exact, float bound) {
    float result = exact;
    const uint32_t bits = __builtin_bit_cast(uint32_t, result);
    if (!std::isnormal(result) || bits << 9 == 0) return result;
    const double reach = std::ldexp(bound, std::ilogb(result) - 23);
    const float side = bits * 0x9e3779b1u >> 31 ? INFINITY : -INFINITY;
    for (float next; std::fabs((next = std::nextafter(result, side)) - exact) <= reach;) {
        result = next;
        if (__builtin_bit_cast(uint32_t, result) << 9 == 0) break;
    }
    return result;
}

void emulated_barrier(int line) { wait_as(AT_BARRIER, line); }

uint64_t emulated_shuffle(unsigned mask, uint64_t bits, int source, int line) {
    if (!(mask >> current % WARP & 1) || source >= WARP || !(mask >> source & 1))
        fail("a shuffle's mask leaves out its caller or its source, on line " + to_string(line));
    Thread &thread = threads[current];
    thread.mask = mask, thread.offered = bits, thread.source = source;
    wait_as(AT_SHUFFLE, line);
    return thread.received;
}

void __assertfail(const char *what, const char *file, unsigned line, const char *, size_t) {
    launch->asserted = true;
    message = file + (":" + to_string(line)) + ": " + what;
    _longjmp(failure, 1);
}

float __nv_half2float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
uint16_t __nv_float2half_rn(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }

#define ACCESSES(bytes)                                                    \
    void __tsan_read##bytes(char *p) { access(p, bytes, false); }          \
    void __tsan_write##bytes(char *p) { access(p, bytes, true); }          \
    void __tsan_unaligned_read##bytes(char *p) { access(p, bytes, false); } \
    void __tsan_unaligned_write##bytes(char *p) { access(p, bytes, true); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
void __tsan_read_range(char *p, size_t bytes) { access(p, bytes, false); }
void __tsan_write_range(char *p, size_t bytes) { access(p, bytes, true); }
void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}

struct Site { const char *file; unsigned line; };
#define UNDEFINED(kind, what) \
    void __ubsan_handle_##kind(Site *site) { fail(what " on line " + to_string(site->line)); }
UNDEFINED(type_mismatch_v1, "misaligned access")
UNDEFINED(add_overflow, "signed overflow")
UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow")
UNDEFINED(negate_overflow, "signed overflow")
UNDEFINED(divrem_overflow, "division by zero")
UNDEFINED(shift_out_of_bounds, "shift out of range")
UNDEFINED(out_of_bounds, "out-of-bounds register")
}
