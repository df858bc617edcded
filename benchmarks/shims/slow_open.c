// Delays each open of an audio file by counters[0] nanoseconds, and counts them in counters[1].
#include "counters.h"
#include <stdarg.h>
#include <string.h>

static void delay(const char *path) {
    const char *suffix = path ? strrchr(path, '.') : 0;
    if (!counters || !counters[0] || !suffix) return;
    if (strcmp(suffix, ".wav") && strcmp(suffix, ".flac")) return;
    struct timespec left = {counters[0] / 1000000000, counters[0] % 1000000000};
    while (nanosleep(&left, &left)) {}
    __atomic_add_fetch(&counters[1], 1, __ATOMIC_RELAXED);
}

#define FORWARD(name, ...)                          \
    static __typeof__(name) *real;                  \
    if (!real) real = dlsym(RTLD_NEXT, #name);      \
    delay(path);                                    \
    return real(__VA_ARGS__)

#define MODE                                                             \
    va_list rest;                                                        \
    va_start(rest, flags);                                               \
    int has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;  \
    mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                   \
    va_end(rest)

#define OPEN(name) \
    int name(const char *path, int flags, ...) { MODE; FORWARD(name, path, flags, mode); }
#define OPENAT(name) \
    int name(int at, const char *path, int flags, ...) { MODE; FORWARD(name, at, path, flags, mode); }
#define FORTIFIED(name) int name(const char *path, int flags) { FORWARD(name, path, flags); }
#define FOPEN(name) void *name(const char *path, const char *how) { FORWARD(name, path, how); }

OPEN(open) OPEN(open64) OPENAT(openat) OPENAT(openat64)
FORTIFIED(__open_2) FORTIFIED(__open64_2) FOPEN(fopen) FOPEN(fopen64)
