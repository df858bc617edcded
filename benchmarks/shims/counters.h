// Numbers that a shim shares with the benchmark, in the file that SHIM_COUNTERS names.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int64_t *counters;

__attribute__((constructor)) static void map_counters(void) {
    int file = syscall(SYS_openat, AT_FDCWD, getenv("SHIM_COUNTERS"), O_RDWR);
    counters = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (counters == MAP_FAILED) abort();
    close(file);
}
