// Runs calls from stdin against a library of kernels, and writes what they leave to stdout.
// Each call runs twice, with its arrays just after and then just before a page that faults.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef int32_t routine(const int64_t *arguments, int64_t begin, int64_t end, void *scratch);

struct call { char name[96]; int64_t arrays, arguments, tasks, scratch; };
// With no array, `value` is the argument itself; with one, an offset in bytes.
struct argument { int64_t array, value; };

static void take(void *memory, size_t size) {
    if (fread(memory, 1, size, stdin) != size) exit(2);
}

static char *fenced(size_t size, int at_end) {
    const size_t page = sysconf(_SC_PAGESIZE), room = (size / page + 1) * page;
    char *start = mmap(0, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page, room, PROT_READ | PROT_WRITE)) exit(3);
    return start + page + (at_end ? room - size : 0);
}

int main(int count, char **words) {
    void *library = count == 2 ? dlopen(words[1], RTLD_NOW) : 0;
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    struct call call;
    while (fread(&call, sizeof call, 1, stdin) == 1) {
        int64_t sizes[call.arrays + 1], values[call.arguments + 1], status = 0;
        char *arrays[2][call.arrays + 1];
        struct argument arguments[call.arguments + 1];
        for (int a = 0; a < call.arrays; a++) {
            take(&sizes[a], 8);
            take(arrays[0][a] = fenced(sizes[a], 0), sizes[a]);
            memcpy(arrays[1][a] = fenced(sizes[a], 1), arrays[0][a], sizes[a]);
        }
        take(arguments, call.arguments * sizeof *arguments);
        for (int at_end = 0; at_end < 2; at_end++) {
            for (int a = 0; a < call.arguments; a++) {
                const int64_t array = arguments[a].array;
                values[a] = arguments[a].value + (array < 0 ? 0 : (int64_t)arrays[at_end][array]);
            }
            char *scratch = fenced((call.scratch + 63) / 64 * 64, at_end);
            status = ((routine *)dlsym(library, call.name))(values, 0, call.tasks, scratch);
        }
        fwrite(&status, 8, 1, stdout);
        for (int a = 0; a < call.arrays; a++) fwrite(arrays[1][a], 1, sizes[a], stdout);
    }
    return 0;
}
