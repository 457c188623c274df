// Runs a CUDA kernel on the CPU: one block at a time, with a fiber for each of its threads.
//
// Kernels are compiled with -fsanitize=thread and parts of -fsanitize=undefined, but are linked
// against this file in place of those runtimes. So every load and store comes through `access`.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <vector>

using std::to_string;

constexpr int MAX_THREADS = 1024, WARP = 32, NOBODY = -1, SEVERAL = -2;
constexpr size_t STACK_BYTES = 1 << 18, SHARED_BYTES = 227 << 10;

struct dim3 { unsigned x, y, z; };
struct Place { dim3 thread, block, threads, blocks; };
struct Region { char *start; size_t bytes; };
struct Launch {
    void (*kernel)(const int64_t *);
    const int64_t *arguments;
    const Region *regions;
    int64_t argument_count, region_count, blocks, x, y, shared_bytes;
    int64_t bank_conflicts;  // the most words of one bank that a warp asked for at once
    int64_t asserted;
};

enum State { NEW, READY, AT_BARRIER, AT_SHUFFLE, DONE };
struct Thread {
    jmp_buf start, resume;
    char *stack;
    State state;
    int line, source;
    unsigned mask;
    uint64_t offered, received;
    std::vector<int> shared_words;
};
// Who last touched a byte of shared memory, and between which barriers.
struct Touch { int64_t written = -1, read = -1; int writer = NOBODY, reader = NOBODY; };

alignas(16) char scratch[SHARED_BYTES];
static Touch touches[SHARED_BYTES];
static Thread threads[MAX_THREADS];
static Launch *launch;
static jmp_buf scheduler, failure;
static int current, block;
static int64_t epoch;
static std::string message;

[[noreturn]] static void fail(const std::string &what) {
    message = what + " (block " + to_string(block) + ", thread " + to_string(current) + ")";
    _longjmp(failure, 1);
}

// Memory

static bool within(const char *p, size_t bytes, const char *start, size_t size) {
    return p >= start && p + bytes <= start + size;
}

static void access_shared(size_t offset, size_t bytes, bool writes) {
    for (Touch *touch = touches + offset; touch < touches + offset + bytes; touch++) {
        if ((touch->written == epoch && touch->writer != current) ||
            (writes && touch->read == epoch && touch->reader != current))
            fail("missing barrier: two threads race on shared memory");
        if (!writes && touch->writer == NOBODY) fail("read of shared memory that nobody wrote");
        if (writes) {
            touch->written = epoch, touch->writer = current;
        } else {
            touch->reader = touch->read == epoch && touch->reader != current ? SEVERAL : current;
            touch->read = epoch;
        }
    }
    threads[current].shared_words.push_back(offset / 4);
}

static void access(const char *p, size_t bytes, bool writes) {
    if (within(p, bytes, threads[current].stack, STACK_BYTES)) return;
    if (within(p, bytes, scratch, launch->shared_bytes))
        return access_shared(p - scratch, bytes, writes);
    for (int n = 0; n < launch->region_count; n++)
        if (within(p, bytes, launch->regions[n].start, launch->regions[n].bytes)) return;
    fail(std::string("out-of-bounds ") + (writes ? "store" : "load") + " of " + to_string(bytes) +
         " bytes");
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
    int64_t arguments[4096];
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

static void run_block(bool backwards) {
    const int count = launch->x * launch->y, warps = (count + WARP - 1) / WARP;
    std::fill_n(touches, launch->shared_bytes, Touch());
    for (int t = 0; t < count; t++) threads[t].state = NEW, threads[t].shared_words.clear();
    for (epoch = 0;; epoch++) {
        for (int n = 0; n < warps; n++)
            run_warp((backwards ? warps - 1 - n : n) * WARP, count, backwards);
        for (current = 0; current < count; current++) {
            const Thread &thread = threads[current];
            if (thread.state == AT_SHUFFLE)
                fail("divergent shuffle on line " + to_string(thread.line));
            if (thread.state != threads[0].state || thread.line != threads[0].line)
                fail("divergent barrier on line " + to_string(std::max(thread.line, threads[0].line)));
        }
        if (threads[0].state == DONE) break;
        for (int t = 0; t < count; t++) threads[t].state = READY;
    }
    if (block == 0) count_bank_conflicts(0, std::min(WARP, count));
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
    for (block = 0; block < launch->blocks; block++) run_block(false);
    forwards = contents();
    for (int n = 0; n < launch->region_count; n++)
        if (before[n] != forwards[n]) before[n].copy(launch->regions[n].start, before[n].size());
    for (block = launch->blocks - 1; block >= 0; block--) run_block(true);
    return contents() == forwards ? nullptr : "missing barrier: results depend on the threads' order";
}

Place emulated_place() {
    const unsigned x = launch->x, y = launch->y;
    return {{current % x, current / x, 0}, {unsigned(block), 0, 0}, {x, y, 1},
            {unsigned(launch->blocks), 1, 1}};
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
