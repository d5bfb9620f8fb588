/* Preloaded, this moves the wall clock by the number of days in the first byte of /etc/days.
 * The file is mapped at the start, so the clock can still be moved once a process is confined. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int (*real)(clockid_t, struct timespec *);
static const volatile unsigned char *days;

__attribute__((constructor)) static void start(void) {
    int file = open("/etc/days", O_RDONLY | O_CLOEXEC);
    days = mmap(NULL, 1, PROT_READ, MAP_SHARED, file, 0);
    real = dlsym(RTLD_NEXT, "clock_gettime");
    if (days == MAP_FAILED || !real)
        abort();
    close(file);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!real)
        start();
    int status = real(clock, now);
    if (status == 0 && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        now->tv_sec += *days * 86400;
    return status;
}
