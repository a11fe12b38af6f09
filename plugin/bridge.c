/* Top-k selection (the indexer) and sparse attention for glim_vllm/kernels.py, on the caller's stream and
 * scratch memory. Only opening allocates, so a graph can capture the rest. */
#include "ops/dispatch.h"

typedef struct {
    device *dev;
    dispatcher *ops;
    int32_t *counters;
} bridge;

/* It lasts as long as the process. */
bridge *bridge_open(bool is_gpu, error *err)
{
    device *dev = device_open(is_gpu ? DEVICE_CUDA : DEVICE_CPU, err);
    if (!dev)
        return NULL;
    int32_t *counters = device_alloc(dev, N_OP_COUNTERS * sizeof *counters, err);
    if (counters)
        device_set_bytes(dev, counters, 0, N_OP_COUNTERS * sizeof *counters);
    if (!counters || !device_wait(dev, err)) {
        device_free(dev, counters);
        device_close(dev);
        return NULL;
    }
    bridge *b = xcalloc(1, sizeof *b);
    *b = (bridge){dev, dispatcher_create(dev, DTYPE_BF16), counters};
    return b;
}

static op_context context_of(const bridge *b, void *stream, void *scratch)
{
    return (op_context){.device = device_describe(b->dev),
                        .stream = stream,
                        .activations = DTYPE_BF16,
                        .scratch = scratch,
                        .counters = b->counters};
}

const kernel *bridge_choose_select(const bridge *b, const select_args *args, error *err)
{
    return dispatcher_choose(b->ops, OP_SELECT, args, err);
}

const kernel *bridge_choose_attend(const bridge *b, const attend_args *args, error *err)
{
    return dispatcher_choose(b->ops, OP_ATTEND, args, err);
}

size_t bridge_scratch_bytes(const bridge *b, const kernel *k, const void *args)
{
    op_context context = context_of(b, NULL, NULL);
    return k->scratch_bytes ? k->scratch_bytes(args, &context) : 0;
}

void bridge_run(const bridge *b, const kernel *k, const void *args, void *stream, void *scratch)
{
    op_context context = context_of(b, stream, scratch);
    k->run(args, &context);
}

/* Whether every launch so far was accepted. The stream that this waits for is the device's own, which is
 * idle, but CUDA forbids even that while a graph is being captured. */
bool bridge_is_healthy(const bridge *b, error *err)
{
    return device_wait(b->dev, err);
}
