#define _GNU_SOURCE
#include "affinity.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char paths[8][1024];
    int count;
} Libraries;

static int note_openmp(struct dl_phdr_info *library, size_t size, void *argument) {
    Libraries *found = argument;
    const char *path = library->dlpi_name, *name = strrchr(path, '/');
    if (name && strstr(name, "omp") && strlen(path) < sizeof found->paths[0])
        strcpy(found->paths[found->count++], path);
    return found->count == sizeof found->paths / sizeof found->paths[0];
}

// If `cpus` is the first of this library's places, it becomes all of them.
static bool widen(void *library, cpu_set_t *cpus) {
    int (*count_places)(void) = dlsym(library, "omp_get_num_places");
    int (*count_cpus)(int) = dlsym(library, "omp_get_place_num_procs");
    void (*list_cpus)(int, int *) = dlsym(library, "omp_get_place_proc_ids");
    int places = count_places && count_cpus && list_cpus ? count_places() : 0;
    cpu_set_t all;
    CPU_ZERO(&all);
    for (int place = 0; place < places; place++) {
        int count = count_cpus(place), numbers[CPU_SETSIZE];
        if (count > CPU_SETSIZE) return false;
        list_cpus(place, numbers);
        for (int i = 0; i < count; i++) CPU_SET(numbers[i], &all);
        if (place == 0 && !CPU_EQUAL(&all, cpus)) return false;
    }
    if (places) *cpus = all;
    return places;
}

bool unbound_cpus(cpu_set_t *cpus) {
    if (!getenv("OMP_PROC_BIND") && !getenv("OMP_PLACES") && !getenv("GOMP_CPU_AFFINITY") &&
        !getenv("KMP_AFFINITY"))
        return false;
    if (sched_getaffinity(0, sizeof *cpus, cpus)) return false;
    // Wheels bring copies of their own, which need not be in the global scope.
    Libraries found = {.count = 0};
    dl_iterate_phdr(note_openmp, &found);
    bool widened = false;
    for (int i = 0; i < found.count && !widened; i++) {
        void *library = dlopen(found.paths[i], RTLD_LAZY | RTLD_NOLOAD);
        widened = library && widen(library, cpus);
        if (library) dlclose(library);
    }
    return widened;
}
