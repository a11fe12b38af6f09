#include "base/common.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

static void *checked(void *memory)
{
    if (!memory)
        die("out of host memory");
    return memory;
}

void *xmalloc(size_t n_bytes)
{
    return checked(malloc(MAX(n_bytes, 1)));
}

void *xcalloc(size_t count, size_t item_bytes)
{
    return checked(calloc(MAX(count, 1), MAX(item_bytes, 1)));
}

void *xrealloc(void *old, size_t count, size_t item_bytes)
{
    return checked(reallocarray(old, MAX(count, 1), MAX(item_bytes, 1)));
}

char *xstrdup(const char *text)
{
    return checked(strdup(text));
}

double monotonic_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void os_random_bytes(void *to, size_t n_bytes)
{
    if (getentropy(to, n_bytes) != 0)
        die("the system gives no random bytes");
}
