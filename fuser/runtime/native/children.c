// Starts programs that the host cannot mistake for its own children.
//
// `wait` passes over a child that ends with no signal, but `exec` gives every process SIGCHLD. So a
// keeper, which shares our memory and never calls `exec`, starts the program and ends as it does.
#include "runtime.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define STACK_BYTES (256 << 10)

typedef struct {
    char **words, **variables;
    const char *log;
    cpu_set_t cpus;
    bool widens;
    pid_t program;
    int error;
    sem_t started;
} Request;

// It leads a process group, and has none of the host's signal settings that Python makes.
static void spawn(Request *request) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, 1, request->log, O_WRONLY | O_APPEND, 0);
    posix_spawn_file_actions_adddup2(&files, 1, 2);
    posix_spawnattr_t options;
    posix_spawnattr_init(&options);
    sigset_t signals;
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&options, &signals);
    sigaddset(&signals, SIGPIPE);
    sigaddset(&signals, SIGXFSZ);
    posix_spawnattr_setsigdefault(&options, &signals);
    posix_spawnattr_setflags(&options,
                             POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    request->error = posix_spawnp(&request->program, request->words[0], &files, &options,
                                  request->words, request->variables);
    posix_spawnattr_destroy(&options);
    posix_spawn_file_actions_destroy(&files);
}

// It borrows the caller's thread-local storage, so once the caller goes on it may only make raw
// system calls that cannot fail.
__attribute__((no_sanitize("address", "thread"))) static int keep(void *argument) {
    Request *request = argument;
    // Its copies of the host's descriptors would hold pipes and sockets open.
    DIR *held = opendir("/proc/self/fd");
    for (struct dirent *each; held && (each = readdir(held));)
        if (atoi(each->d_name) != dirfd(held)) syscall(SYS_close, atoi(each->d_name));
    if (held) closedir(held);
    // If the host ignores SIGCHLD, there would be no status to wait for.
    syscall(SYS_rt_sigaction, SIGCHLD, (long[4]){0}, NULL, 8);
    if (request->widens) sched_setaffinity(0, sizeof request->cpus, &request->cpus);
    spawn(request);
    pid_t program = request->error ? 0 : request->program;
    sem_post(&request->started);
    int status = 1;
    if (program) syscall(SYS_wait4, program, &status, 0, NULL);
    return syscall(SYS_exit, status != 0);
}

// valgrind would abort at a keeper, and the thread sanitizer would take it for a fork.
static bool is_checked(void) {
    const char *preloaded = getenv("LD_PRELOAD");
    return (preloaded && strstr(preloaded, "vgpreload")) || dlsym(RTLD_DEFAULT, "__tsan_init");
}

static char **strings(PyObject *list) {
    char **found = PyMem_Calloc(PyList_GET_SIZE(list) + 1, sizeof *found);
    if (!found) return (char **)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        if (PyBytes_AsStringAndSize(PyList_GET_ITEM(list, i), &found[i], NULL) < 0) {
            PyMem_Free(found);
            return NULL;
        }
    }
    return found;
}

static PyObject *start(Request *request) {
    char *stack =
        mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    request->widens = unbound_cpus(&request->cpus);
    sem_init(&request->started, 0, 0);
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pid_t child = is_checked() ? -1 : clone(keep, stack + STACK_BYTES, CLONE_VM, request);
    if (child < 0) {
        // Checkers and emulators allow only the usual kinds of child.
        spawn(request);
        child = request->error ? -1 : request->program;
    } else {
        while (sem_wait(&request->started)) {}
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!request->error)
        return Py_BuildValue("iiN", child, request->program, PyLong_FromVoidPtr(stack));
    if (child > 0)
        while (waitpid(child, NULL, __WALL) < 0 && errno == EINTR) {}
    munmap(stack, STACK_BYTES);
    errno = request->error;
    return PyErr_SetFromErrnoWithFilename(PyExc_OSError, request->words[0]);
}

PyObject *start_child(PyObject *module, PyObject *args) {
    PyObject *words, *variables, *started = NULL;
    Request request = {0};
    if (!PyArg_ParseTuple(args, "O!O!y", &PyList_Type, &words, &PyList_Type, &variables,
                          &request.log))
        return NULL;
    if ((request.words = strings(words)) && (request.variables = strings(variables)))
        started = start(&request);
    PyMem_Free(request.words);
    PyMem_Free(request.variables);
    return started;
}

PyObject *free_child(PyObject *module, PyObject *stack) {
    munmap(PyLong_AsVoidPtr(stack), STACK_BYTES);
    Py_RETURN_NONE;
}
