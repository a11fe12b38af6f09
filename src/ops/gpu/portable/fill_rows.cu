/* Makes synthetic weights in F16 and the quantised formats. Bound by the arithmetic of its random numbers. */
#include "ops/gpu/math.cuh"
#include "ops/random_rows.h"

namespace
{

constexpr int THREADS = 256, WORDS_PER_THREAD = 16, MAX_BLOCKS = 1 << 20;

__global__ void __launch_bounds__(THREADS) fill_words(fill_args args)
{
    pdl_wait();
    row_layout layout = row_layout_of(args.format, args.n_in);
    int64_t n_threads = (int64_t)gridDim.x * THREADS, n_words = random_word_count(&args);
    for (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < n_words; i += n_threads)
        store_random_word(&args, &layout, i);
}

const char *unsupported_reason(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const fill_args *>(untyped);
    return args.format >= FORMAT_F16 ? nullptr : "it makes F16 and the quantised formats";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const fill_args *>(untyped);
    unsigned n_blocks = MIN(1 + random_word_count(&args) / (THREADS * WORDS_PER_THREAD), MAX_BLOCKS);
    launch(fill_words, {n_blocks, THREADS}, args, context);
}

} // namespace

extern const kernel portable_fill_rows = {OP_FILL, "portable/fill_rows", 0, unsupported_reason, nullptr, run};
