#include "base/common.h"

#include "base/error.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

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

void free_large(void *block)
{
    const size_t MIN_BYTES = 32 << 10, SLICE_BYTES = 2 << 20;
    size_t n_bytes = malloc_usable_size(block), page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    if (n_bytes >= MAX(MIN_BYTES, page_bytes)) {
        size_t first = (page_bytes - (uintptr_t)block % page_bytes) % page_bytes;
        size_t end = first + (n_bytes - first) / page_bytes * page_bytes;
        for (size_t at = first; at < end; at += SLICE_BYTES)
            madvise((char *)block + at, MIN(end - at, SLICE_BYTES), MADV_DONTNEED);
    }
    free(block);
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
