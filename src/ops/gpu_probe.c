#include "ops/gpu_probe.h"

#include "base/buffer.h"
#include "base/common.h"
#include "base/shared_library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_AMD_NODES = 256, MAX_PROPERTIES_BYTES = 1 << 16 };

/* The driver applies CUDA_VISIBLE_DEVICES itself. It stays loaded, since it may have started threads. */
static bool probe_nvidia(detected_gpu *detected)
{
    int (*init)(unsigned flags) = NULL;
    int (*get_device)(int *handle, int ordinal) = NULL;
    int (*get_name)(char *name, int n_bytes, int handle) = NULL;
    const library_function functions[] = {{"cuInit", (void *)&init},
                                          {"cuDeviceGet", (void *)&get_device},
                                          {"cuDeviceGetName", (void *)&get_name},
                                          {0}};
    shared_library driver = {.name = "NVIDIA's driver", .files = {"libcuda.so.1"}, .functions = functions};
    error absent;
    int handle = 0;
    return shared_library_load(&driver, &absent) && init(0) == 0 && get_device(&handle, 0) == 0 &&
           get_name(detected->name, sizeof detected->name, handle) == 0;
}

static bool amd_is_hidden(void)
{
    static const char *const variables[] = {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
                                            "ROCR_VISIBLE_DEVICES"};
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *visible = getenv(variables[i]);
        if (visible && (visible[0] == '\0' || visible[0] == '-'))
            return true;
    }
    return false;
}

/* Returns, for example, 90402 for gfx942. It returns 0 if the node is a CPU or does not exist. */
static long amd_node_version(const char *nodes_folder, int node)
{
    static const char key[] = "gfx_target_version ";
    buffer path = {0}, properties = {0};
    error unreadable;
    buffer_printf(&path, "%s/%d/properties", nodes_folder, node);
    bool is_read = buffer_read_file(&properties, path.data, MAX_PROPERTIES_BYTES, &unreadable);
    const char *line = is_read ? strstr(buffer_span(&properties).data, key) : NULL;
    long version = line ? strtol(line + strlen(key), NULL, 10) : 0;
    buffer_free(&path);
    buffer_free(&properties);
    return version;
}

bool gpu_probe_amd(const char *nodes_folder, detected_gpu *detected)
{
    if (amd_is_hidden())
        return false;
    for (int node = 0; node < MAX_AMD_NODES; node++) {
        long version = amd_node_version(nodes_folder, node);
        if (version > 0) {
            snprintf(detected->name, sizeof detected->name, "AMD gfx%ld%lx%lx", version / 10000,
                     version / 100 % 100, version % 100);
            return true;
        }
    }
    return false;
}

bool gpu_probe(detected_gpu *detected)
{
    /* A container sees its host's nodes whether or not it was given the device. */
    return probe_nvidia(detected) ||
           (access("/dev/kfd", F_OK) == 0 && gpu_probe_amd("/sys/class/kfd/kfd/topology/nodes", detected));
}
