// Lets the reference's many arrays bypass the sanitizer's allocator, which is slow for large ones.
#include "runtime.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void __libc_free(void *);

static void *take(void *context, size_t bytes) { return __libc_malloc(bytes); }
static void *zeroed(void *context, size_t n, size_t size) { return __libc_calloc(n, size); }
static void *resize(void *context, void *old, size_t bytes) { return __libc_realloc(old, bytes); }
static void give(void *context, void *data, size_t bytes) { __libc_free(data); }

// Whether NumPy's new arrays come from libc. Gives the handler that was in use.
__attribute__((visibility("default"))) PyObject *use_plain_arrays(int plain) {
    static PyDataMem_Handler handler = {"plain", 1, {NULL, take, zeroed, resize, give}};
    static PyObject *capsule;
    if (!capsule) capsule = PyCapsule_New(&handler, "mem_handler", NULL);
    return PyDataMem_SetHandler(plain ? capsule : NULL);
}
