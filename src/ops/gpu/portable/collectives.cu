/* `sum` (all-reduce or reduce-scatter), `gather` (all-gather) and `all_to_all`. NCCL does all three, apart
 * from putting gathered rows side by side. `copy_blocks` arranges rows for an all-to-all, and is bound by
 * bandwidth. */
#include "ops/collectives.h"
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 256, PIECE_BYTES = 8192;

__global__ void __launch_bounds__(THREADS) interleave_runs(interleaving copy)
{
    pdl_launch_dependents();
    pdl_wait();
    int64_t run = blockIdx.y / copy.n_ranks, rank = blockIdx.y % copy.n_ranks;
    auto from =
        reinterpret_cast<const uint32_t *>(copy.from + rank * copy.part_stride + run * copy.run_bytes);
    auto to = reinterpret_cast<uint32_t *>(copy.to + blockIdx.y * copy.run_bytes);
    if (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < copy.run_bytes / 4)
        to[i] = from[i];
}

void interleave(interleaving copy, const op_context *context)
{
    launch(interleave_runs,
           {dim3(CEIL_DIV(copy.run_bytes / 4, THREADS), copy.n_runs * copy.n_ranks), THREADS}, copy, context);
}

void run_sum(const void *args, const op_context *context)
{
    queue_sum(static_cast<const sum_args *>(args), interleave, context);
}

const char *unsupported_gather(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const gather_args *>(untyped);
    return args.is_side_by_side && args.n_tokens * args.ranks.n_ranks > UINT16_MAX
               ? "the batch has too many tokens"
               : nullptr;
}

void run_gather(const void *args, const op_context *context)
{
    queue_gather(static_cast<const gather_args *>(args), interleave, context);
}

void run_all_to_all(const void *args, const op_context *context)
{
    queue_all_to_all(static_cast<const all_to_all_args *>(args), interleave, context);
}

template <typename Word>
DEVICE void copy_words(uint8_t *to, const uint8_t *from, int n_bytes)
{
    for (int i = (int)threadIdx.x; i < n_bytes / (int)sizeof(Word); i += THREADS)
        reinterpret_cast<Word *>(to)[i] = reinterpret_cast<const Word *>(from)[i];
}

DEVICE void copy_piece(const block_copy &part)
{
    int first = (int)blockIdx.z * PIECE_BYTES, n_bytes = min(part.block_bytes - first, PIECE_BYTES);
    if ((int)blockIdx.y >= part.n_blocks || n_bytes <= 0)
        return;
    uint8_t *to = strided_block(part.to, blockIdx.x, blockIdx.y) + first;
    const uint8_t *from = strided_block(part.from, blockIdx.x, blockIdx.y) + first;
    if (((uintptr_t)to | (uintptr_t)from | (uintptr_t)n_bytes) % sizeof(uint4) == 0)
        copy_words<uint4>(to, from, n_bytes);
    else
        copy_words<bf16>(to, from, n_bytes);
}

/* The grid is [token, block, piece]. Long blocks are cut into pieces, so that a few of them still fill the
 * GPU. */
__global__ void __launch_bounds__(THREADS) copy_strided_blocks(copy_blocks_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    copy_piece(args.parts[0]);
    if (args.n_parts > 1)
        copy_piece(args.parts[1]);
}

void run_copy_blocks(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const copy_blocks_args *>(untyped);
    const block_copy &first = args.parts[0], &last = args.parts[args.n_parts - 1];
    int n_blocks = MAX(first.n_blocks, last.n_blocks);
    int n_pieces = CEIL_DIV(MAX(first.block_bytes, last.block_bytes), PIECE_BYTES);
    launch(copy_strided_blocks, {dim3(args.n_tokens, n_blocks, n_pieces), THREADS}, args, context);
}

} // namespace

extern const kernel portable_all_to_all = {OP_ALL_TO_ALL, "portable/nccl", 0,
                                           nullptr,       nullptr,         run_all_to_all};
extern const kernel portable_copy_blocks = {OP_COPY_BLOCKS, "portable/copy_blocks", 0, nullptr,
                                            nullptr,        run_copy_blocks};
extern const kernel portable_sum = {OP_SUM, "portable/nccl", 0, nullptr, nullptr, run_sum};
extern const kernel portable_gather = {OP_GATHER,          "portable/nccl",      0,
                                       unsupported_gather, gather_scratch_bytes, run_gather};
