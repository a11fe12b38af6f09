/* Small arithmetic, and host allocation that ends the process when memory runs out.
 * Bound any size that comes from outside before asking for it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* For inline functions that the CPU and GPU back ends share. */
#if defined(__CUDACC__) || defined(__HIP__)
#define HOST_DEVICE static __host__ __device__ __forceinline__
#else
#define HOST_DEVICE static inline
#endif

void *xmalloc(size_t n_bytes);
void *xcalloc(size_t count, size_t item_bytes);
void *xrealloc(void *old, size_t count, size_t item_bytes);
char *xstrdup(const char *text);
/* free() for a block that may be large. It first returns the block's pages to the system, a few at a time.
 * free() would keep them, or return hundreds of megabytes at once while it holds the locks of its arena and
 * of the address space, which other threads need. */
void free_large(void *block);

/* Writes up to 256 cryptographically secure random bytes. */
void os_random_bytes(void *to, size_t n_bytes);

/* Seconds on a clock that never steps back. */
double monotonic_seconds(void);

#ifdef __cplusplus
}
#endif
