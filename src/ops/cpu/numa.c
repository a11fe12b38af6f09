#include "ops/cpu/numa.h"

#include "base/log.h"

#include <errno.h>
#include <glob.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_mutex_t maps_lock = PTHREAD_MUTEX_INITIALIZER;
static numa_map *maps;

/* A mask of the nodes that have a CPU on which this process may run. */
static uint64_t usable_nodes(void)
{
    uint64_t nodes = 0;
    cpu_set_t allowed;
    glob_t links;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 ||
        glob("/sys/devices/system/node/node[0-9]*/cpu[0-9]*", GLOB_NOSORT, NULL, &links) != 0)
        return 0;
    for (size_t i = 0; i < links.gl_pathc; i++) {
        char *rest = NULL;
        unsigned long node = strtoul(links.gl_pathv[i] + strlen("/sys/devices/system/node/node"), &rest, 10);
        unsigned long cpu = strtoul(rest + strlen("/cpu"), NULL, 10);
        if (node < MAX_NUMA_NODES && CPU_ISSET(cpu, &allowed))
            nodes |= (uint64_t)1 << node;
    }
    globfree(&links);
    return nodes;
}

void numa_interleave(void *memory, size_t n_bytes)
{
    uint64_t nodes = usable_nodes();
    int policy = MPOL_DEFAULT, n_nodes = __builtin_popcountll(nodes);
    if (n_nodes < 2 ||
        (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) == 0 && policy != MPOL_DEFAULT))
        return;
    /* The kernel reads one bit fewer than it is told. */
    if (syscall(SYS_mbind, memory, n_bytes, (unsigned long)MPOL_INTERLEAVE, &nodes, MAX_NUMA_NODES + 1UL,
                0UL) == 0)
        log_info("interleaving %.1f GB of host memory over %d NUMA nodes", (double)n_bytes / 1e9, n_nodes);
    else
        log_warning(
            "cannot interleave host memory over %d NUMA nodes (%s), so offloaded experts may be slower; "
            "a container needs the capability SYS_NICE for it",
            n_nodes, strerror(errno));
}

void numa_record(const void *memory, size_t n_bytes)
{
    uintptr_t start = (uintptr_t)memory, first_page = start / NUMA_PAGE_BYTES;
    size_t n_pages = (start + n_bytes - 1) / NUMA_PAGE_BYTES - first_page + 1;
    numa_map map = {.start = start, .end = start + n_bytes, .nodes = xcalloc(n_pages, 1)};
    uint64_t seen = 0;
    for (size_t i = 0; i < n_pages; i++) {
        int node = 0;
        uintptr_t address = MAX(start, (first_page + i) * NUMA_PAGE_BYTES);
        if (syscall(SYS_get_mempolicy, &node, NULL, 0UL, address,
                    (unsigned long)(MPOL_F_NODE | MPOL_F_ADDR)) != 0)
            break;
        map.nodes[i] = (uint8_t)(node % MAX_NUMA_NODES);
        map.n_nodes = MAX(map.n_nodes, map.nodes[i] + 1);
        seen |= (uint64_t)1 << map.nodes[i];
    }
    if (__builtin_popcountll(seen) < 2) {
        free(map.nodes);
        return;
    }
    pthread_mutex_lock(&maps_lock);
    map.next = maps;
    maps = memcpy(xmalloc(sizeof map), &map, sizeof map);
    pthread_mutex_unlock(&maps_lock);
}

/* Returns the link to the map that holds the address, or the null link at the end of the list. */
static numa_map **find_map(const void *address)
{
    numa_map **link = &maps;
    while (*link && ((uintptr_t)address < (*link)->start || (uintptr_t)address >= (*link)->end))
        link = &(*link)->next;
    return link;
}

void numa_forget(const void *memory)
{
    pthread_mutex_lock(&maps_lock);
    numa_map **link = find_map(memory), *map = *link;
    if (map) {
        *link = map->next;
        free(map->nodes);
        free(map);
    }
    pthread_mutex_unlock(&maps_lock);
}

const numa_map *numa_map_of(const void *address)
{
    pthread_mutex_lock(&maps_lock);
    const numa_map *map = *find_map(address);
    pthread_mutex_unlock(&maps_lock);
    return map;
}

int32_t numa_current_node(void)
{
    unsigned node = 0;
    getcpu(NULL, &node);
    return (int32_t)(node % MAX_NUMA_NODES);
}
