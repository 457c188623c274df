// Lets Ctrl-C end a long call. Python's own handler has only set a flag, so the call must look.
#include "runtime.h"

#include <sys/syscall.h>

#include "workers.h"

// Taking the GIL may mean waiting 5 ms for another thread.
#define NANOSECONDS_BETWEEN_LOOKS 100000000

bool is_main_thread(void) { return syscall(SYS_gettid) == getpid(); }

bool is_stopped(Watch *watch) {
    Call *call = (Call *)watch;
    if (call->stopped || __atomic_load_n(&watch->code, __ATOMIC_RELAXED)) return true;
    if (!is_caller(call)) return false;
    int64_t now = nanoseconds();
    if (!call->next_look) call->next_look = now + NANOSECONDS_BETWEEN_LOOKS;
    if (now < call->next_look) return false;
    // No other thread runs handlers, and one that took the GIL at exit would end in mid-launch.
    call->next_look = is_main_thread() ? now + NANOSECONDS_BETWEEN_LOOKS : INT64_MAX;
    if (call->next_look == INT64_MAX) return false;
    if (call->saved) PyEval_RestoreThread(call->saved);
    call->stopped = PyErr_CheckSignals() < 0;
    if (call->saved) PyEval_SaveThread();
    return call->stopped;
}
