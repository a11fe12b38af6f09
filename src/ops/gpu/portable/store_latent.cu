/* Normalises the latents and caches the key's. Bound by latency: a row has one block for the query and
 * one for the key, in which a thread holds eight channels, and has its weights and addresses before the
 * inputs exist. */
#include "ops/gpu/portable/rope.cuh"

namespace
{

constexpr int MAX_THREADS = 1024;

/* It calls pdl_wait() itself. Threads beyond the width get zeros. */
DEVICE void load_normalised(float (&values)[8], const bf16 *from, const float *norm, int width, float eps)
{
    __shared__ float partials[MAX_THREADS / LANES];
    int column = 8 * (int)threadIdx.x;
    float weights[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        weights[i] = column < width ? norm[column + i] : 0.0F;
    pdl_wait();

    unpack_bf16x8(load_16_bytes_if(column < width, from + column), values);
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < 8; i++)
        squares += values[i] * values[i];
    float scale = rsqrtf(block_sum(squares, partials) / (float)width + eps);
#pragma unroll
    for (int i = 0; i < 8; i++)
        values[i] = values[i] * scale * weights[i];
}

DEVICE void store_bf16(void *row, const float (&values)[8], int width)
{
    int column = 8 * (int)threadIdx.x;
    if (column < width)
        store_bf16x8(static_cast<bf16 *>(row) + column, values);
}

DEVICE float fine_scale(const float (&values)[8])
{
    constexpr int BLOCK_LANES = FP8_BLOCK / 8;
    float coarse = lanes_fp8_scale<BLOCK_LANES>(values), inverse = 1.0F / coarse, least = INFINITY,
          best = coarse;
#pragma unroll
    for (int step = 0; step < FP8_FINE_STEPS; step++) {
        float squares = 0.0F;
#pragma unroll
        for (int i = 0; i < 8; i++)
            squares += fp8_squared_error(values[i] * inverse, step);
        squares = lanes_sum<BLOCK_LANES>(squares);
        if (squares < least) {
            least = squares;
            best = coarse * fp8_fine_factor(step);
        }
    }
    return best;
}

DEVICE void store_fp8(uint8_t *row, const float (&values)[8], int width)
{
    int column = 8 * (int)threadIdx.x;
    float scale = fine_scale(values), inverse = 1.0F / scale;
    if (column >= width)
        return;
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        codes |= (uint64_t)fp8_from_float(values[i] * inverse) << 8 * i;
    *reinterpret_cast<uint64_t *>(row + column) = codes;
    if (column % FP8_BLOCK == 0)
        reinterpret_cast<float *>(row + fp8_latent_scales_at(width))[column / FP8_BLOCK] = scale;
}

DEVICE void cache_key(const store_latent_args &args, int64_t index)
{
    batch_token row = args.batch.token_info[index];
    if (row.slot == NO_SLOT || !shard_holds(args.shard, args.cache.rows_per_page, row.position)) {
        pdl_wait();
        return;
    }
    const bf16 *kv = static_cast<const bf16 *>(args.kv) + index * (args.kv_rank + args.rope.width);
    int own_row = shard_rows_before(args.shard, args.cache.rows_per_page, row.position);
    auto *cached = static_cast<uint8_t *>(paged_row(args.cache, args.batch.pages + row.first_page, own_row));
    int rope_at = args.cache.is_fp8 ? fp8_latent_rope_at(args.kv_rank) : args.kv_rank * (int)sizeof(bf16);
    float values[8];
    load_normalised(values, kv, args.kv_norm, args.kv_rank, args.norm_eps);
    if (args.cache.is_fp8)
        store_fp8(cached, values, args.kv_rank);
    else
        store_bf16(cached, values, args.kv_rank);
    for (int i = (int)threadIdx.x; i < args.rope.width / 2; i += (int)blockDim.x) {
        rotary_pair pair(args.rope, i, row.position);
        pair.store_turned(reinterpret_cast<bf16 *>(cached + rope_at), pair.load(kv + args.kv_rank));
    }
}

__global__ void __launch_bounds__(MAX_THREADS) store_latents(store_latent_args args)
{
    pdl_launch_dependents();
    if (blockIdx.y == 0) {
        cache_key(args, blockIdx.x);
    } else {
        bf16 *query = static_cast<bf16 *>(args.q_latent) + (int64_t)blockIdx.x * args.q_rank;
        float values[8];
        load_normalised(values, query, args.q_norm, args.q_rank, args.norm_eps);
        store_bf16(query, values, args.q_rank);
    }
}

const char *unsupported_reason(const void *untyped, const op_context *context)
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
    launch(store_latents, {dim3(args.batch.n_tokens, 2), n_threads}, args, context);
}

} // namespace

extern const kernel portable_store_latent = {
    OP_STORE_LATENT, "portable/store_latent", 0, unsupported_reason, nullptr, run};
