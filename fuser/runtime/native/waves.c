// Tiling across the steps of a loop.
//
// A loop of stencils on large arrays would pass over memory once for each launch. So its launches
// wait until there are several. Each thread then has a region of the arrays, and each of its waves
// takes all the launches a little further. A launch stays clear of the bytes that an earlier one has
// yet to write, and writes none that an earlier one has yet to read, so every task sees the values
// that it would have seen in order. That leaves wedges between the regions, which come last.
#include "waves.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "threads.h"

#define MOST_LAUNCHES 32
#define MOST_OPERANDS 64
#define MOST_REACHES 24
#define MOST_REGIONS 64
// What one launch touches in a wave, and the cache that a thread has however many there are.
#define WAVE_BYTES (1 << 20)
#define OWN_CACHE (1 << 20)

// Band n of a launch's tasks touches [start, stop) + n * step.
typedef struct {
    const char *memory;  // NULL for the arguments, which may overlap
    int64_t start, stop, step;
    bool is_written;
} Reach;

typedef struct {
    Launch launch;
    int64_t band_tasks, bands;
    // What it touches in all, and how far it may be ahead of the next launch.
    int64_t bytes, lead;
    int reach_count;
    Reach reaches[MOST_REACHES];
    Value operands[MOST_OPERANDS];
} Held;

typedef struct {
    int64_t from, to;
} Bands;

struct Waves {
    Runner *runner;
    int count, regions;
    // The sum of the launches' leads, and the most bytes of one.
    int64_t lead, bytes;
    Watch *watch;
    Held launches[MOST_LAUNCHES];
    Bands within[MOST_REGIONS][MOST_LAUNCHES];
};

int64_t cache_bytes;

void init_waves(void) {
    // A virtual machine reports a cache that it shares with many others.
    const int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
    cache_bytes = reported > 0 ? smaller(reported, 32 << 20) : 8 << 20;
}

static const char *memory_of(const Run *run, int buffer) {
    const int owner = owner_of(run->plan, buffer);
    return run->plan->buffers[owner].storage == ARGUMENT ? NULL : run->memory[owner];
}

// False if it does not move forward through all its arrays.
static bool describe(Held *held, Run *run, const Step *step) {
    const int32_t *row = step->itinerary.items;
    const int operands = step->operands.count / 2;
    held->reach_count = step->itinerary.count / 5;
    if (!held->reach_count || held->reach_count > MOST_REACHES || operands > MOST_OPERANDS)
        return false;
    held->launch = launch_of(run, step);
    held->band_tasks = integer_in(run, *row++);
    held->bands = held->launch.tasks / held->band_tasks;
    held->bytes = held->lead = 0;
    for (Reach *reach = held->reaches; reach < held->reaches + held->reach_count; row += 5, reach++) {
        const int64_t address = (intptr_t)run->operands[row[0]].pointer;
        *reach = (Reach){memory_of(run, step->operands.items[2 * row[0] + 1]),
                         address + integer_in(run, row[2]), address + integer_in(run, row[3]),
                         integer_in(run, row[4]), row[1]};
        if (reach->step < 0) return false;
        held->bytes += held->bands * reach->step;
        if (reach->step && held->bands > 1) held->lead += (reach->stop - reach->start) / 2;
    }
    memcpy(held->operands, run->operands, operands * sizeof(Value));
    return true;
}

// Of `ours`, those that must wait for `theirs`. If there are none, it starts where `ours` ends.
static Bands waiting_for(const Held *held, const Held *earlier, Bands theirs, Bands ours) {
    Bands found = {ours.to, ours.from};
    for (int i = 0; theirs.from < theirs.to && i < earlier->reach_count; i++) {
        const Reach *a = &earlier->reaches[i];
        const int64_t start = a->start + theirs.from * a->step;
        const int64_t stop = a->stop + (theirs.to - 1) * a->step;
        for (const Reach *b = held->reaches; b < held->reaches + held->reach_count; b++) {
            if (a->memory != b->memory || !(a->is_written || b->is_written)) continue;
            if (b->start >= stop || (!b->step && b->stop <= start)) continue;
            const int64_t from = b->stop > start ? 0 : (start - b->stop) / b->step + 1;
            const int64_t to = b->step ? (stop - b->start - 1) / b->step + 1 : ours.to;
            if (from >= ours.to || to <= ours.from) continue;
            found = (Bands){smaller(found.from, from), larger(found.to, to)};
        }
    }
    return found;
}

// The longer side of `ours` that need not wait.
static Bands clear_of(const Held *held, const Held *earlier, Bands theirs, Bands ours) {
    const Bands waiting = waiting_for(held, earlier, theirs, ours);
    if (waiting.from >= waiting.to) return ours;
    if (ours.to - waiting.to > larger(waiting.from - ours.from, 0)) return (Bands){waiting.to, ours.to};
    return (Bands){ours.from, larger(ours.from, waiting.from)};
}

// For each launch, the bands that wait for nothing outside this region.
static void mark_region(const Waves *waves, int64_t region, Bands *within) {
    for (int n = 0; n < waves->count; n++) {
        const Held *held = &waves->launches[n];
        Bands ours = {held->bands * region / waves->regions, held->bands * (region + 1) / waves->regions};
        for (int k = 0; k < n; k++) {
            const Held *earlier = &waves->launches[k];
            ours = clear_of(held, earlier, (Bands){0, within[k].from}, ours);
            ours = clear_of(held, earlier, (Bands){within[k].to, earlier->bands}, ours);
        }
        within[n] = ours;
    }
}

static Outcome run_region(const Waves *waves, const Bands *within, void *scratch) {
    Bands left[MOST_LAUNCHES];
    memcpy(left, within, sizeof left);
    const int64_t count = waves->bytes / waves->regions / smaller(WAVE_BYTES, cache_bytes / 8 + 1) + 1;
    for (int64_t wave = 1; wave <= count; wave++) {
        for (int n = 0; n < waves->count; n++) {
            const Held *held = &waves->launches[n];
            const int64_t all = within[n].to - within[n].from;
            Bands next = {left[n].from, within[n].from + (all * wave + count - 1) / count};
            for (int k = n - 1; k >= 0 && next.from < next.to; k--)
                next.to = waiting_for(held, &waves->launches[k], left[k], next).from;
            if (next.from >= next.to) continue;
            const int64_t tasks = held->band_tasks;
            held->launch.routine(held->operands, next.from * tasks, next.to * tasks, scratch);
            left[n].from = next.to;
        }
        if (waves->watch->is_stopped(waves->watch)) return REPORTED;
    }
    return DONE;
}

static int32_t run_regions(const Value *arguments, int64_t begin, int64_t end, void *scratch) {
    Waves *waves = arguments->pointer;
    Outcome outcome = DONE;
    for (int64_t region = begin; region < end && !outcome; region++) {
        mark_region(waves, region, waves->within[region]);
        outcome = run_region(waves, waves->within[region], scratch);
    }
    return outcome;
}

static Outcome run_wedge(const Waves *waves, const Held *held, Bands bands, Run *run) {
    if (bands.from >= bands.to) return DONE;
    Launch part = held->launch;
    part.arguments = held->operands;
    part.first = bands.from * held->band_tasks;
    part.tasks = (bands.to - bands.from) * held->band_tasks;
    part.work = (double)part.work * part.tasks / held->launch.tasks;
    return waves->runner(run, &part);
}

Outcome run_held(Waves *waves, Run *run) {
    if (!waves || !waves->count) return DONE;
    Launch all = {run_regions, &(Value){waves}, .tasks = waves->regions, .watch = &run->watch};
    for (const Held *held = waves->launches; held < waves->launches + waves->count; held++) {
        all.scratch = larger(all.scratch, held->launch.scratch);
        all.work += held->launch.work;
    }
    const int regions = waves->count > 1 ? waves->regions : 0;
    Outcome outcome = regions ? waves->runner(run, &all) : DONE;
    for (int n = 0; n < waves->count && !outcome; n++) {
        const Held *held = &waves->launches[n];
        int64_t from = 0;
        for (int region = 0; region < regions && !outcome; region++) {
            const Bands done = waves->within[region][n];
            if (done.from == done.to) continue;
            outcome = run_wedge(waves, held, (Bands){from, done.from}, run);
            from = done.to;
        }
        if (!outcome) outcome = run_wedge(waves, held, (Bands){from, held->bands}, run);
    }
    waves->count = waves->lead = waves->bytes = 0;
    return outcome;
}

bool will_write(const Waves *waves, const Run *run, int buffer) {
    for (int n = 0; waves && n < waves->count; n++) {
        const Held *held = &waves->launches[n];
        for (const Reach *reach = held->reaches; reach < held->reaches + held->reach_count; reach++)
            if (reach->is_written && reach->memory == memory_of(run, buffer)) return true;
    }
    return false;
}

static bool outgrows_cache(const Run *run, const Step *step) {
    if (!step->itinerary.count) return false;
    int64_t band_bytes = 0;
    for (int32_t i = 5; i < step->itinerary.count; i += 5) band_bytes += integer_in(run, step->itinerary.items[i]);
    return (double)band_bytes * integer_in(run, step->tasks) >
           (double)cache_bytes * integer_in(run, step->itinerary.items[0]);
}

// Further launches would push the first out of the cache, or leave more wedge than region.
static bool is_full(const Waves *waves) {
    const int64_t cache = larger(cache_bytes / 2 / waves->regions, smaller(OWN_CACHE, cache_bytes));
    return waves->count == MOST_LAUNCHES ||
           waves->lead >= smaller(cache, waves->bytes / waves->regions / 2);
}

Outcome run_or_hold(Waves **place, Run *run, const Step *step, Runner *runner, int torch_threads) {
    Waves *waves = *place;
    if ((waves && waves->count) || outgrows_cache(run, step)) {
        if (!waves && !(waves = *place = calloc(1, sizeof(Waves)))) return OUT_OF_MEMORY;
        waves->runner = runner;
        waves->watch = &run->watch;
        waves->regions = smaller(thread_limit(torch_threads), MOST_REGIONS);
        Held *const held = &waves->launches[waves->count];
        if (describe(held, run, step)) {
            waves->count++;
            waves->lead += held->lead;
            waves->bytes = larger(waves->bytes, held->bytes);
            return is_full(waves) ? run_held(waves, run) : DONE;
        }
        const Outcome outcome = run_held(waves, run);
        if (outcome) return outcome;
    }
    const Launch launch = launch_of(run, step);
    return runner(run, &launch);
}
