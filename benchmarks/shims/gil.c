// Splits the CPU time of Python's threads by whether they hold the GIL.
//
// CPython signals one condition variable whenever a thread takes the GIL, and another whenever it
// drops it. A process's first signal is the first take, and in `_gil_runtime_state` the other
// variable lies one mutex before it. The benchmark first proves this on known mixes.
// counters[0..2] are the main thread's nanoseconds with the GIL, those on a core, and its holds;
// counters[3..5] are the same for all other threads. The GIL's own mutex guards them.
// Only the children of the process SHIM_PARENT count: their own children have other GILs.
#include "counters.h"
#include <pthread.h>

static int (*real)(pthread_cond_t *);
static char *taken, *dropped;
static int is_counted;
static __thread int64_t taken_at, cpu_at_take, cpu_at_drop, *mine;

static void stop_counting(void) { is_counted = 0; }

__attribute__((constructor)) static void start_counting(void) {
    is_counted = getppid() == atoi(getenv("SHIM_PARENT"));
    pthread_atfork(0, 0, stop_counting);
}

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

// A hold is the shorter of two times. The wall clock's leaves out the slow readings of the CPU
// clock. The CPU clock's leaves out any time for which the thread lost its core.
static void start_hold(void) {
    cpu_at_take = now(CLOCK_THREAD_CPUTIME_ID);
    taken_at = now(CLOCK_MONOTONIC);
}

static void count_hold(void) {
    int64_t wall = now(CLOCK_MONOTONIC) - taken_at;
    int64_t cpu = now(CLOCK_THREAD_CPUTIME_ID);
    if (!mine) mine = counters + (syscall(SYS_gettid) == getpid() ? 0 : 3);
    mine[0] += wall < cpu - cpu_at_take ? wall : cpu - cpu_at_take;
    mine[1] += cpu - cpu_at_drop;
    cpu_at_drop = cpu;
    mine[2] += 1;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    if (!real) {
        real = dlsym(RTLD_NEXT, "pthread_cond_signal");
        taken = (char *)condition;
        dropped = taken - sizeof(pthread_mutex_t) - sizeof(pthread_cond_t);
    }
    if ((char *)condition == taken && is_counted) start_hold();
    if ((char *)condition == dropped && is_counted) count_hold();
    return real(condition);
}
