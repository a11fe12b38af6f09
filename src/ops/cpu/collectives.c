/* The CPU's all-reduce and reduce-scatter (`sum`), all-gather (`gather`), all-to-all with the copies around
 * it, and one-shot all-reduce (`sum_mix`). */
#include "ops/collectives.h"
#include "base/backoff.h"
#include "ops/cpu/rows.h"
#include "ops/lamport.h"

#include <stdatomic.h>

extern const kernel cpu_mix;

static void interleave(interleaving copy, const op_context *context)
{
    (void)context;
    for (int64_t run = 0; run < copy.n_runs; run++)
        for (int64_t rank = 0; rank < copy.n_ranks; rank++)
            memmove(copy.to + (run * copy.n_ranks + rank) * copy.run_bytes,
                    copy.from + rank * copy.part_stride + run * copy.run_bytes, (size_t)copy.run_bytes);
}

static void run_sum(const void *args, const op_context *context)
{
    queue_sum(args, interleave, context);
}

static void run_gather(const void *args, const op_context *context)
{
    queue_gather(args, interleave, context);
}

static void run_all_to_all(const void *args, const op_context *context)
{
    queue_all_to_all(args, interleave, context);
}

static void run_copy_blocks(const void *args, const op_context *context)
{
    (void)context;
    const copy_blocks_args *a = args;
    for (const block_copy *part = a->parts; part < a->parts + a->n_parts; part++)
        for (int32_t token = 0; token < a->n_tokens; token++)
            for (int32_t block = 0; block < part->n_blocks; block++)
                memcpy(strided_block(part->to, token, block), strided_block(part->from, token, block),
                       (size_t)part->block_bytes);
}

const kernel cpu_all_to_all = {OP_ALL_TO_ALL, "cpu/reference", 0, NULL, NULL, run_all_to_all};
const kernel cpu_copy_blocks = {OP_COPY_BLOCKS, "cpu/reference", 0, NULL, NULL, run_copy_blocks};
const kernel cpu_sum = {OP_SUM, "cpu/reference", 0, NULL, NULL, run_sum};
const kernel cpu_gather = {OP_GATHER, "cpu/reference", 0, NULL, gather_scratch_bytes, run_gather};

static void take_sum(const lamport_view *v, int32_t index, lamport_vector *own, dtype type)
{
    uint8_t turn = *lamport_phase(v, index);
    lamport_vector terms[MAX_LAMPORT_RANKS];
    for (double start = 0; !lamport_poll(v, index, turn, *own, terms) && !lamport_is_aborted(v);) {
        start = start > 0 ? start : monotonic_seconds();
        backoff_pause(monotonic_seconds() - start);
    }
    lamport_clear(v, index, turn);
    *lamport_phase(v, index) = turn ^ 1;

    int64_t count = (int64_t)sizeof *own / dtype_bytes(type);
    float sum[8] = {0}, values[MAX_LAMPORT_RANKS * 8];
    load_floats(values, terms, 0, v->n_ranks * count, type);
    for (int64_t i = 0; i < v->n_ranks * count; i++)
        sum[i % count] += values[i];
    store_floats(own, 0, sum, count, type);
}

static void run_sum_mix(const void *args, const op_context *context)
{
    const sum_mix_args *a = args;
    const lamport_view *v = &a->ranks;
    lamport_vector *output = (lamport_vector *)a->mix.residual.output;
    int32_t n_vectors = a->mix.n_tokens * a->mix.residual.width * dtype_bytes(context->activations) / 16;
    atomic_thread_fence(memory_order_seq_cst); /* on a GPU, the end of a kernel is such a fence */
    lamport_send_all(v, output, 0, 1, n_vectors);
    for (int32_t i = 0; i < n_vectors; i++)
        take_sum(v, i, &output[i], context->activations);
    cpu_mix.run(&a->mix, context);
}

static const char *sum_mix_unsupported_reason(const void *args, const op_context *context)
{
    return require_lamport_room(args, context->activations);
}

static size_t sum_mix_scratch_bytes(const void *args, const op_context *context)
{
    return cpu_mix.scratch_bytes(&((const sum_mix_args *)args)->mix, context);
}

const kernel cpu_sum_mix = {OP_SUM_MIX, "cpu/one_shot", 0, sum_mix_unsupported_reason, sum_mix_scratch_bytes,
                            run_sum_mix};
