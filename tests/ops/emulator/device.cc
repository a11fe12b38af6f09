/* The emulator as the GPU back end: a Hopper GPU or an MI300X, whose work is done before a call returns. */
#include "ops/backend.h"
#include "ops/emulator/threads.h"
#include "ops/gpu/limits.h"

#include <functional>
#include <map>
#include <sys/mman.h>
#include <utility>
#include <vector>

struct device_event {
    double seconds;
};

struct device_graph {
    std::vector<std::function<void()>> work;
};

namespace
{

constexpr size_t TOTAL_BYTES = 1 << 30;

device_info describe()
{
#ifdef GLIM_AMD
    device_info info = {.kind = DEVICE_ROCM, .name = "an emulated AMD GPU", .arch = 942, .n_sms = 304};
#else
    device_info info = {.kind = DEVICE_CUDA, .name = "an emulated GPU", .arch = 90, .n_sms = 132};
    constexpr char ARCH[] = "sm_90";
    error unused;
    info.capabilities = gpu_architecture_find({ARCH, sizeof ARCH - 1}, &unused)->capabilities;
    info.capabilities.has_wgmma = false;
#endif
    info.total_bytes = TOTAL_BYTES;
    info.is_emulated = true;
    return info;
}

device_graph *capture;
std::map<void *, size_t> allocations;

void queue(std::function<void()> work)
{
    if (capture)
        capture->work.push_back(std::move(work));
    else
        work();
}

/* Mapped without reserving, so that a test can spread a little state over many gigabytes. */
void *alloc(device *, size_t n_bytes, error *err)
{
    INVARIANT(!capture);
    void *memory =
        mmap(nullptr, n_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
        fail(err, "cannot allocate %zu bytes in the emulator", n_bytes);
        return nullptr;
    }
    allocations[memory] = n_bytes;
    return memory;
}

void release(device *, void *memory)
{
    munmap(memory, allocations.at(memory));
    allocations.erase(memory);
}

size_t free_bytes(device *)
{
    size_t n_used = 0;
    for (auto [memory, n_bytes] : allocations)
        n_used += n_bytes;
    return TOTAL_BYTES - MIN(n_used, TOTAL_BYTES);
}

void copy(device *, void *to, const void *from, size_t n_bytes)
{
    queue([=] { memcpy(to, from, n_bytes); });
}

void set_bytes(device *, void *to, uint8_t value, size_t n_bytes)
{
    queue([=] { memset(to, value, n_bytes); });
}

bool wait(device *, error *)
{
    INVARIANT(!capture);
    return true;
}

void graph_launch(device *, device_graph *graph)
{
    for (const auto &work : graph->work)
        queue(work);
}

const device_backend emulated_backend = {
    .kernels = gpu_kernels,
    .close = [](device *d) { delete d; },
    .free_bytes = free_bytes,
    .alloc = alloc,
    .free = release,
    .alloc_host = alloc,
    .free_host = release,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .set_bytes = set_bytes,
    .wait = wait,
    .event_create = [](device *) { return new device_event(); },
    .event_free = [](device *, device_event *event) { delete event; },
    .event_record = [](device *, device_event *event) { event->seconds = monotonic_seconds(); },
    .event_wait = [](device *d, device_event *, error *err) { return wait(d, err); },
    .event_seconds = [](device *, device_event *a, device_event *b) { return b->seconds - a->seconds; },
    .graph_begin = [](device *) { capture = new device_graph(); },
    .graph_end = [](device *, error *) { return std::exchange(capture, nullptr); },
    .graph_launch = graph_launch,
    .graph_free = [](device *, device_graph *graph) { delete graph; },
};

} // namespace

void emulator::queue_grid(grid_launch launch, size_t closure_bytes)
{
    struct alignas(CLOSURE_ALIGNMENT) piece {
        unsigned char bytes[CLOSURE_ALIGNMENT];
    };
    std::vector<piece> closure(CEIL_DIV(closure_bytes, sizeof(piece)));
    memcpy(closure.data(), launch.closure, closure_bytes);
    queue([=]() mutable {
        launch.closure = closure.data();
        run_grid(launch);
    });
}

const device_kind gpu_kind = describe().kind;

device *gpu_device_open(bool *saw_gpu, error *)
{
    *saw_gpu = true;
    return new device{&emulated_backend, describe(), nullptr};
}

bool gpu_measure_limits(device *, gpu_limits *, error *err)
{
    return fail(err, "an emulated GPU has no limits worth measuring");
}
