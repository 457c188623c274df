// The loop that streaming.py times.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#if defined __AVX512F__
#include <immintrin.h>
typedef __m512i vector;
#define store_past_caches _mm512_stream_si512
#elif defined __AVX__
#include <immintrin.h>
typedef __m256i vector;
#define store_past_caches _mm256_stream_si256
#else
typedef uint64_t vector __attribute__((vector_size(16)));
#define store_past_caches(address, value) (*(address) = (value))
#endif

enum { BLOCK = 256, VECTORS = BLOCK / sizeof(vector) };
typedef struct { vector v[VECTORS]; } block;

typedef struct {
    const block *in;
    block *out;
    int64_t reads, writes, threads, ways, bypass, pieces, passes, repeats;
    double *seconds;
    atomic_long arrived;
} job;

typedef struct { job *job; int64_t thread; vector sink; } share;

// Each step reads a block from each of `fan` streams and, given `out`, writes one. Several
// distant places (`ways`) advance together, to keep more prefetchers busy.
static vector move(const block *in, block *out, int64_t steps, int64_t fan, const job *j) {
    const int64_t ways = j->ways, bypass = j->bypass, span = (steps + ways - 1) / ways;
    block mix = {0};
    for (int64_t first = 0; first < span; first++)
        for (int64_t i = first; i < steps; i += span) {
            for (int64_t k = 0; k < fan; k++)
                for (int v = 0; v < VECTORS; v++) mix.v[v] ^= in[k * steps + i].v[v];
            if (out && bypass)
                for (int v = 0; v < VECTORS; v++) store_past_caches(&out[i].v[v], mix.v[v]);
            else if (out)
                for (int v = 0; v < VECTORS; v++) out[i].v[v] = mix.v[v];
        }
    for (int v = 1; v < VECTORS; v++) mix.v[0] ^= mix.v[v];
    return mix.v[0];
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

static void meet(job *j, int64_t meeting) {
    atomic_fetch_add(&j->arrived, 1);
    for (int64_t spins = 0; atomic_load(&j->arrived) < meeting * j->threads; spins++)
        if (spins > 100000) sched_yield();
}

// One of `count` equal parts of the bytes.
static vector move_part(const job *j, int64_t part, int64_t count) {
    const block *in = j->in + j->reads * part / count;
    block *out = j->out + j->writes * part / count;
    const int64_t reads = j->in + j->reads * (part + 1) / count - in;
    const int64_t writes = j->out + j->writes * (part + 1) / count - out;
    // Reads and writes are interleaved as far as they pair up; the rest of either follows.
    const int64_t ratio = writes ? reads / writes : 1, fan = ratio < 1 ? 1 : ratio < 4 ? ratio : 4;
    const int64_t paired = reads < writes ? reads : writes;
    return move(in, out, paired, fan, j) ^ move(in + fan * paired, 0, reads - fan * paired, 1, j) ^
           move(in, out + paired, writes - paired, 0, j);
}

static void *work(void *argument) {
    share *s = argument;
    job *j = s->job;
    int64_t meeting = 0;
    meet(j, ++meeting);
    for (int64_t pass = 0; pass < j->passes; pass++) {
        const double start = now();
        for (int64_t repeat = 0; repeat < j->repeats; repeat++) {
            // As fuser's threads do, begin with the pieces that a cache may still hold.
            for (int64_t k = 0; k < j->pieces; k++) {
                const int64_t piece = meeting % 2 ? k : j->pieces - 1 - k;
                s->sink ^= move_part(j, s->thread * j->pieces + piece, j->threads * j->pieces);
            }
            meet(j, ++meeting);
        }
        if (s->thread == 0) j->seconds[pass] = (now() - start) / j->repeats;
    }
    return 0;
}

void stream(const block *in, block *out, double *seconds, int64_t read, int64_t written,
            int64_t threads, int64_t ways, int64_t bypass, int64_t pieces, int64_t passes,
            int64_t repeats) {
    job j = {in, out, read / BLOCK, written / BLOCK, threads, ways, bypass, pieces,
             passes, repeats, seconds};
    share shares[threads];
    pthread_t ids[threads];
    for (int64_t t = 0; t < threads; t++) shares[t] = (share){&j, t};
    for (int64_t t = 1; t < threads; t++) pthread_create(&ids[t], 0, work, &shares[t]);
    work(&shares[0]);
    for (int64_t t = 1; t < threads; t++) pthread_join(ids[t], 0);
}
