/* `sum` (all-reduce or reduce-scatter), `gather` (all-gather) and `all_to_all`. NCCL does all three, apart
 * from putting gathered rows side by side. `copy_blocks` arranges rows for an all-to-all, and is bound by
 * bandwidth. */
#include "ops/collectives.h"
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 256, THREAD_WORDS = 4, BLOCK_WORDS = THREADS * THREAD_WORDS;

/* AMD's compiler keeps an array of structs on the stack if they are only ever copied whole. */
DEVICE uint4 in_registers(const uint4 &word)
{
    return make_uint4(word.x, word.y, word.z, word.w);
}

template <typename Word>
DEVICE Word in_registers(Word word)
{
    return word;
}

/* Copies this block's share of n_words, with all of a thread's loads in flight at once. */
template <typename Word, typename From, typename To>
DEVICE void copy_words(uint32_t n_words, From from, To to)
{
    uint32_t first = blockIdx.x * BLOCK_WORDS + threadIdx.x;
    if (first >= n_words)
        return;
    Word words[THREAD_WORDS];
#pragma unroll
    for (int i = 0; i < THREAD_WORDS; i++)
        words[i] = in_registers(*from(min(first + i * THREADS, n_words - 1)));
#pragma unroll
    for (int i = 0; i < THREAD_WORDS; i++)
        if (first + i * THREADS < n_words)
            *to(first + i * THREADS) = words[i];
}

template <typename Word>
__global__ void __launch_bounds__(THREADS) interleave_runs(interleaving copy)
{
    pdl_launch_dependents();
    pdl_wait();
    int64_t run = blockIdx.y / copy.n_ranks, rank = blockIdx.y % copy.n_ranks;
    auto from = reinterpret_cast<const Word *>(copy.from + rank * copy.part_stride + run * copy.run_bytes);
    auto to = reinterpret_cast<Word *>(copy.to + blockIdx.y * copy.run_bytes);
    copy_words<Word>((uint32_t)(copy.run_bytes / sizeof(Word)), [&](uint32_t i) { return from + i; },
                     [&](uint32_t i) { return to + i; });
}

void interleave(interleaving copy, const op_context *context)
{
    bool is_aligned =
        ((uintptr_t)copy.from | (uintptr_t)copy.to | copy.part_stride | copy.run_bytes) % sizeof(uint4) == 0;
    int64_t n_words = copy.run_bytes / (int64_t)(is_aligned ? sizeof(uint4) : sizeof(uint32_t));
    launch(is_aligned ? interleave_runs<uint4> : interleave_runs<uint32_t>,
           {dim3(CEIL_DIV(n_words, BLOCK_WORDS), copy.n_runs * copy.n_ranks), THREADS}, copy, context);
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

/* Row y of the grid takes part y. */
template <typename Word>
__global__ void __launch_bounds__(THREADS) copy_strided_blocks(const __grid_constant__ copy_blocks_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    const block_copy &part = args.parts[blockIdx.y];
    uint32_t block_words = part.block_bytes / sizeof(Word), n_blocks = part.n_blocks;
    auto word_of = [&](const strided_blocks &blocks, uint32_t i) {
        uint32_t block = i / block_words;
        return reinterpret_cast<Word *>(strided_block(blocks, block / n_blocks, block % n_blocks)) +
               i % block_words;
    };
    copy_words<Word>(
        args.n_tokens * n_blocks * block_words, [&](uint32_t i) { return word_of(part.from, i); },
        [&](uint32_t i) { return word_of(part.to, i); });
}

int64_t largest_part_bytes(const copy_blocks_args &args)
{
    int64_t n_bytes = 0;
    for (const block_copy *part = args.parts; part < args.parts + args.n_parts; part++)
        n_bytes = MAX(n_bytes, (int64_t)args.n_tokens * part->n_blocks * part->block_bytes);
    return n_bytes;
}

const char *unsupported_copy_blocks(const void *args, const op_context *)
{
    return largest_part_bytes(*static_cast<const copy_blocks_args *>(args)) > UINT32_MAX
               ? "a tensor must be under 4 GiB"
               : nullptr;
}

void run_copy_blocks(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const copy_blocks_args *>(untyped);
    auto bits_of = [](const strided_blocks &blocks) {
        return (uintptr_t)blocks.base | blocks.token_stride | blocks.block_stride;
    };
    uintptr_t bits = 0;
    for (const block_copy *part = args.parts; part < args.parts + args.n_parts; part++)
        bits |= bits_of(part->from) | bits_of(part->to) | part->block_bytes;
    bool is_aligned = bits % sizeof(uint4) == 0;
    int64_t n_words = largest_part_bytes(args) / (int64_t)(is_aligned ? sizeof(uint4) : sizeof(bf16));
    launch(is_aligned ? copy_strided_blocks<uint4> : copy_strided_blocks<bf16>,
           {dim3(MAX(CEIL_DIV(n_words, BLOCK_WORDS), 1), args.n_parts), THREADS}, args, context);
}

} // namespace

extern const kernel portable_all_to_all = {OP_ALL_TO_ALL, "portable/nccl", 0,
                                           nullptr,       nullptr,         run_all_to_all};
extern const kernel portable_copy_blocks = {
    OP_COPY_BLOCKS, "portable/copy_blocks", 0, unsupported_copy_blocks, nullptr, run_copy_blocks};
extern const kernel portable_sum = {OP_SUM, "portable/nccl", 0, nullptr, nullptr, run_sum};
extern const kernel portable_gather = {OP_GATHER,          "portable/nccl",      0,
                                       unsupported_gather, gather_scratch_bytes, run_gather};
