/* A library for LD_PRELOAD. It adds up the bytes that the HTTP thread and the engine's thread free, in two
 * 64-bit counters in the file that GLIM_FREED_BYTES_FILE names. */
#include <fcntl.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

void __libc_free(void *block); /* NOLINT: glibc's own name */

enum { HTTP_THREAD, ENGINE_THREAD, N_COUNTERS };
static uint64_t *counters;

__attribute__((constructor)) static void map_counters(void)
{
    const char *path = getenv("GLIM_FREED_BYTES_FILE");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    counters = mmap(NULL, N_COUNTERS * sizeof *counters, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (counters == MAP_FAILED)
        abort();
}

__attribute__((visibility("default"))) void free(void *block) /* NOLINT: the parameter's name is reserved */
{
    static _Thread_local int counter = -1;
    if (counters && counter < 0) {
        char name[16] = "";
        prctl(PR_GET_NAME, name);
        counter = gettid() == getpid()               ? HTTP_THREAD
                  : strcmp(name, "glim-engine") == 0 ? ENGINE_THREAD
                                                     : N_COUNTERS;
    }
    if (counters && counter < N_COUNTERS)
        counters[counter] += malloc_usable_size(block);
    __libc_free(block);
}
