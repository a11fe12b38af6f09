/* The emulator as the GPU back end: a Hopper GPU or an MI300X, whose work is done before a call returns. */
#include "ops/backend.h"
#include "ops/emulator/threads.h"
#include "ops/gpu/limits.h"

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
#ifdef GLIM_AMD
constexpr device_info DESCRIPTION = {DEVICE_CUDA, "an emulated AMD GPU", 942, 304, TOTAL_BYTES, true};
#else
constexpr device_info DESCRIPTION = {DEVICE_CUDA, "an emulated GPU", 90, 132, TOTAL_BYTES, true};
#endif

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

/* An operation's CPU kernel, as the last resort where only a real GPU could run the proper one. It lets a
 * whole forward pass run; the twin suite names its kernels, and so never gets one. */
template <op_id OP, typename Args>
struct stand_in {
    static op_context on_one_thread(const op_context *context)
    {
        static const device_info cpu = {.kind = DEVICE_CPU, .n_cores = 1};
        op_context changed = *context;
        changed.device = &cpu;
        return changed;
    }

    static size_t scratch_bytes(const void *args, const op_context *context)
    {
        op_context on_cpu = on_one_thread(context);
        return cpu_kernels[OP]->scratch_bytes(args, &on_cpu);
    }

    static void run(const void *untyped, const op_context *context)
    {
        queue([args = *static_cast<const Args *>(untyped), on_cpu = on_one_thread(context)] {
            cpu_kernels[OP]->run(&args, &on_cpu);
        });
    }

    static constexpr kernel entry = {OP, "emulator/cpu", INT32_MIN, nullptr, scratch_bytes, run};
};

const kernel *const *list_kernels()
{
    static std::vector<const kernel *> kernels = {
        &stand_in<OP_LINEAR, linear_args>::entry, &stand_in<OP_MLP, mlp_args>::entry,
        &stand_in<OP_EXPERTS, experts_args>::entry, &stand_in<OP_ATTEND, attend_args>::entry};
    for (const kernel *const *k = gpu_kernels; *k; k++)
        kernels.push_back(*k);
    kernels.push_back(nullptr);
    return kernels.data();
}

const device_backend emulated_backend = {
    .kernels = list_kernels(),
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

void emulate_launch(dim3 grid, int n_threads, size_t shared_bytes, int cluster_blocks,
                    const std::function<void()> &kernel)
{
    queue([=] { emulator::run_grid(grid, n_threads, shared_bytes, cluster_blocks, kernel); });
}

device *gpu_device_open(bool *saw_gpu, error *)
{
    *saw_gpu = true;
    return new device{&emulated_backend, DESCRIPTION, nullptr};
}

bool gpu_measure_limits(device *, gpu_limits *, error *err)
{
    return fail(err, "an emulated GPU has no limits worth measuring");
}
