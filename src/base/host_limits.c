#include "base/host_limits.h"

#include "base/buffer.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_FILE_BYTES = 16 << 20 }; /* a Kubernetes node lists thousands of mounts */

/* Returns an empty text if the file cannot be read, since each version of cgroups lacks the other's files. */
static buffer read_text(const char *folder, const char *name)
{
    buffer path = {0}, text = {0};
    error unreadable;
    buffer_printf(&path, "%s/%s", folder, name);
    buffer_extend(&text, 0);
    buffer_read_file(&text, path.data, MAX_FILE_BYTES, &unreadable);
    buffer_free(&path);
    return text;
}

/* The number that follows `label`, or `otherwise` if there is none, or if it is "max" or negative. */
static size_t read_number(const char *folder, const char *name, const char *label, size_t otherwise)
{
    buffer text = read_text(folder, name);
    const char *found = strstr(text.data, label), *digits = found ? found + strlen(label) : "";
    char *end = NULL;
    long long number = strtoll(digits, &end, 10);
    bool is_number = end > digits && number >= 0;
    buffer_free(&text);
    return is_number ? (size_t)number : otherwise;
}

/* ---- One cgroup's own limits ---- */

static void limit_memory(host_limits *limits, size_t limit, size_t used)
{
    /* Version 1 spells "no limit" as 2^63 rounded down to a page. */
    if (limit >= (size_t)1 << 62)
        return;
    limits->memory_bytes = MIN(limits->memory_bytes, limit);
    limits->available_memory_bytes = MIN(limits->available_memory_bytes, limit - MIN(used, limit));
}

static void limit_cpus(host_limits *limits, size_t quota, size_t period)
{
    if (quota > 0 && period > 0)
        limits->n_cpus = (int32_t)MIN((size_t)limits->n_cpus, CEIL_DIV(quota, period));
}

/* Above memory.high a process is not killed, but it is throttled until it is of no use. */
static void read_v2(host_limits *limits, const char *folder)
{
    size_t hard = read_number(folder, "memory.max", "", SIZE_MAX);
    size_t soft = read_number(folder, "memory.high", "", SIZE_MAX);
    size_t used =
        read_number(folder, "memory.stat", "anon ", 0) + read_number(folder, "memory.stat", "\nshmem ", 0);
    limit_memory(limits, MIN(hard, soft), used);
    limit_cpus(limits, read_number(folder, "cpu.max", "", 0), read_number(folder, "cpu.max", " ", 0));
}

/* The hierarchical limit includes those of ancestors that a container cannot see. */
static void read_v1_memory(host_limits *limits, const char *folder)
{
    size_t own = read_number(folder, "memory.limit_in_bytes", "", SIZE_MAX);
    size_t inherited = read_number(folder, "memory.stat", "\nhierarchical_memory_limit ", SIZE_MAX);
    size_t used = read_number(folder, "memory.stat", "\ntotal_rss ", 0) +
                  read_number(folder, "memory.stat", "\ntotal_shmem ", 0);
    limit_memory(limits, MIN(own, inherited), used);
}

static void read_v1_cpu(host_limits *limits, const char *folder)
{
    limit_cpus(limits, read_number(folder, "cpu.cfs_quota_us", "", 0),
               read_number(folder, "cpu.cfs_period_us", "", 0));
}

/* ---- Finding the process's cgroups ---- */

typedef struct {
    const char *file_system;
    const char *controller; /* empty for version 2, which has one hierarchy for all controllers */
    void (*read)(host_limits *limits, const char *folder);
} hierarchy;

static bool lists_controller(char *names, const char *controller)
{
    for (const char *name; (name = strsep(&names, ","));)
        if (strcmp(name, controller) == 0)
            return true;
    return false;
}

/* Each line of /proc/self/cgroup reads ID:CONTROLLERS:PATH. The caller frees the path, which may be null. */
static char *find_cgroup(const hierarchy *h)
{
    buffer text = read_text("/proc/self", "cgroup");
    char *path = NULL;
    for (char *rest = text.data, *line; !path && (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (line && lists_controller(controllers, h->controller))
            path = xstrdup(line);
    }
    buffer_free(&text);
    return path;
}

/* In mountinfo, a space or a backslash is written as a backslash and three octal digits. */
static void unescape(char *text)
{
    char *out = text;
    for (const char *in = text; *in; in++) {
        bool is_escape = *in == '\\' && strspn(in + 1, "01234567") >= 3;
        *out++ = (char)(is_escape ? (in[1] - '0') << 6 | (in[2] - '0') << 3 | (in[3] - '0') : *in);
        in += is_escape ? 3 : 0;
    }
    *out = '\0';
}

/* If this line of mountinfo mounts a part of the hierarchy that contains the cgroup, this reads the cgroup
 * and each ancestor within the mount. A line reads ID PARENT DEVICE ROOT FOLDER ... - TYPE SOURCE OPTIONS. */
static void read_mount(host_limits *limits, char *line, const hierarchy *h, const char *cgroup)
{
    char *tail = strstr(line, " - "), *fields[5];
    if (!tail)
        return;
    *tail = '\0';
    tail += strlen(" - ");
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        fields[i] = strsep(&line, " ");
    char *root = fields[3], *mount_point = fields[4], *type = strsep(&tail, " ");
    strsep(&tail, " ");
    if (!mount_point || strcmp(type, h->file_system) != 0 ||
        (*h->controller && !lists_controller(tail, h->controller)))
        return;
    unescape(root);
    unescape(mount_point);
    size_t root_length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(cgroup, root, root_length) != 0 || (cgroup[root_length] && cgroup[root_length] != '/'))
        return;
    buffer folder = {0};
    buffer_printf(&folder, "%s%s/", mount_point, cgroup + root_length);
    for (char *slash; (slash = strrchr(folder.data + strlen(mount_point), '/'));) {
        *slash = '\0';
        h->read(limits, folder.data);
    }
    buffer_free(&folder);
}

static host_limits read_cgroups(void)
{
    static const hierarchy hierarchies[] = {
        {"cgroup2", "", read_v2}, {"cgroup", "memory", read_v1_memory}, {"cgroup", "cpu", read_v1_cpu}};
    host_limits limits = {.memory_bytes = SIZE_MAX, .available_memory_bytes = SIZE_MAX, .n_cpus = INT32_MAX};
    for (const hierarchy *h = hierarchies; h < hierarchies + COUNT_OF(hierarchies); h++) {
        char *cgroup = find_cgroup(h);
        if (!cgroup)
            continue;
        buffer mounts = read_text("/proc/self", "mountinfo");
        for (char *rest = mounts.data, *line; (line = strsep(&rest, "\n"));)
            read_mount(&limits, line, h, cgroup);
        buffer_free(&mounts);
        free(cgroup);
    }
    return limits;
}

host_limits host_limits_read(void)
{
    host_limits limits = read_cgroups();
    size_t installed = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t available = read_number("/proc", "meminfo", "MemAvailable:", installed / 1024) * 1024;
    limits.memory_bytes = MIN(limits.memory_bytes, installed);
    limits.available_memory_bytes = MIN(limits.available_memory_bytes, available);
    return limits;
}

void host_raise_soft_limit(int resource)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0)
        setrlimit(resource, &(struct rlimit){.rlim_cur = limit.rlim_max, .rlim_max = limit.rlim_max});
}

int32_t host_usable_cpus(void)
{
    cpu_set_t allowed;
    int32_t n_cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
    int32_t quota = read_cgroups().n_cpus;
    return MIN(n_cpus, quota);
}
