/* How much of the host this process may use. A container, a Slurm job or a systemd unit sees all of the
 * host's memory and cores, but is held to the limits of its control group (cgroup) and of every ancestor. */
#pragma once

#include "base/common.h"

#include <sys/resource.h>

typedef struct {
    size_t memory_bytes;           /* SIZE_MAX if there is no limit */
    size_t available_memory_bytes; /* what is left of that; page cache counts as available */
    int32_t n_cpus;                /* the CPU quota, rounded up; INT32_MAX if there is none */
} host_limits;

/* The smaller of the machine's memory and the cgroup's limits. Each call reads the kernel's files again. */
host_limits host_limits_read(void);

/* The processors that the calling thread may use, by its affinity mask and the CPU quota. */
int32_t host_usable_cpus(void);

/* Raises the soft limit of a resource, such as RLIMIT_NOFILE, to its hard limit. */
void host_raise_soft_limit(int resource);
