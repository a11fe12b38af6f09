/* Normalises the latents and caches the key's. Bound by latency: a row has one block for the query and
 * one for the key, in which a thread holds eight channels, and has its weights and addresses before the
 * inputs exist. */
#include "ops/gpu/portable/rope.cuh"

namespace
{

constexpr int MAX_THREADS = 1024;

/* Also awaits the inputs. `to` may be `from`. */
DEVICE void normalise(bf16 *to, const bf16 *from, const float *norm, int width, float eps)
{
    __shared__ float partials[MAX_THREADS / LANES];
    int column = 8 * (int)threadIdx.x;
    float weights[8], values[8] = {};
#pragma unroll
    for (int i = 0; i < 8; i++)
        weights[i] = column < width ? norm[column + i] : 0.0F;
    await_inputs();

    if (column < width)
        load_bf16x8(from + column, values);
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < 8; i++)
        squares += values[i] * values[i];
    float scale = rsqrtf(block_sum(squares, partials) / (float)width + eps);
#pragma unroll
    for (int i = 0; i < 8; i++)
        values[i] = values[i] * scale * weights[i];
    if (column < width)
        store_bf16x8(to + column, values);
}

DEVICE void cache_key(const store_latent_args &args, int64_t index)
{
    batch_row row = args.batch.rows[index];
    if (row.slot == NO_SLOT) {
        await_inputs();
        return;
    }
    const bf16 *kv = static_cast<const bf16 *>(args.kv) + index * (args.kv_rank + args.rope.width);
    auto *cached =
        static_cast<bf16 *>(paged_row(args.cache, args.batch.pages + row.first_page, row.position));
    normalise(cached, kv, args.kv_norm, args.kv_rank, args.norm_eps);
    for (int i = (int)threadIdx.x; i < args.rope.width / 2; i += (int)blockDim.x) {
        rotary_pair pair(args.rope, i, row.position);
        pair.store_turned(cached + args.kv_rank, pair.load(kv + args.kv_rank));
    }
}

__global__ void __launch_bounds__(MAX_THREADS) store_latents(store_latent_args args)
{
    release_next();
    if (blockIdx.y == 0) {
        cache_key(args, blockIdx.x);
    } else {
        bf16 *query = static_cast<bf16 *>(args.q_latent) + (int64_t)blockIdx.x * args.q_rank;
        normalise(query, query, args.q_norm, args.q_rank, args.norm_eps);
    }
}

const char *unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const store_latent_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.q_rank % 8 != 0 || args.kv_rank % 8 != 0 || args.rope.width % 8 != 0)
        return "it needs ranks and a rotary width that are multiples of 8";
    return MAX(args.q_rank, args.kv_rank) <= 8 * MAX_THREADS ? nullptr : "it needs ranks of at most 8,192";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const store_latent_args *>(untyped);
    int n_threads = ROUND_UP(MAX(args.q_rank, args.kv_rank) / 8, LANES);
    launch(store_latents, {dim3(args.batch.n_rows, 2), n_threads}, args, context);
}

} // namespace

extern const kernel portable_store_latent = {
    OP_STORE_LATENT, "portable/store_latent", 0, unfit, nullptr, run};
