// Delays each open of an audio file by counters[0] nanoseconds, and counts them in counters[1].
// Of the files whose name ends in 0, each open fails with the errno in counters[2], and hangs for
// as long as counters[3] is set.
#include "counters.h"
#include <errno.h>
#include <stdarg.h>
#include <string.h>

static void pause_for(long long nanoseconds) {
    struct timespec left = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    while (nanosleep(&left, &left)) {}
}

// Returns the errno with which the open is to fail, or 0.
static int delay(const char *path) {
    const char *suffix = path ? strrchr(path, '.') : 0;
    if (!counters || !suffix || suffix == path) return 0;
    if (strcmp(suffix, ".wav") && strcmp(suffix, ".flac")) return 0;
    if (counters[0]) {
        pause_for(counters[0]);
        __atomic_add_fetch(&counters[1], 1, __ATOMIC_RELAXED);
    }
    if (suffix[-1] != '0') return 0;
    while (__atomic_load_n(&counters[3], __ATOMIC_RELAXED)) pause_for(50000000);
    return counters[2];
}

#define FORWARD(name, failure, ...)                 \
    static __typeof__(name) *real;                  \
    if (!real) real = dlsym(RTLD_NEXT, #name);      \
    int error = delay(path);                        \
    if (error) { errno = error; return failure; }   \
    return real(__VA_ARGS__)

#define MODE                                                             \
    va_list rest;                                                        \
    va_start(rest, flags);                                               \
    int has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;  \
    mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                   \
    va_end(rest)

#define OPEN(name) \
    int name(const char *path, int flags, ...) { MODE; FORWARD(name, -1, path, flags, mode); }
#define OPENAT(name) \
    int name(int at, const char *path, int flags, ...) { MODE; FORWARD(name, -1, at, path, flags, mode); }
#define FORTIFIED(name) int name(const char *path, int flags) { FORWARD(name, -1, path, flags); }
#define FOPEN(name) void *name(const char *path, const char *how) { FORWARD(name, 0, path, how); }

OPEN(open) OPEN(open64) OPENAT(openat) OPENAT(openat64)
FORTIFIED(__open_2) FORTIFIED(__open64_2) FOPEN(fopen) FOPEN(fopen64)
