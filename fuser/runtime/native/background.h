// Threads of the extension's own, which nothing joins. Safe without the GIL.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

// The caller detaches it. It takes no signals, which are for Python's threads.
static inline bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    bool started = pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}
