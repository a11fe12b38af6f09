/* Normalises and rotates queries and keys, and caches keys and values. Bound by latency: every head of a
 * row has a warp, whose lanes hold whole rotary pairs, and have their angles before the inputs exist. */
#include "ops/gpu/portable/rope.cuh"

namespace
{

constexpr int MAX_WIDTH = 128;
constexpr int PAIRS = MAX_WIDTH / 2 / LANES; /* in a lane */
constexpr int WARPS = 4;

/* Also awaits the inputs. `to` may be `from`. */
DEVICE void prepare_head(bf16 *to, const bf16 *from, const float *norm, const store_kv_args &args,
                         int position)
{
    static_assert(PAIRS <= 2, "a lane's pairs are written out below");
    int lane = (int)threadIdx.x % LANES, n_pairs = args.rope.width / 2;
    const rotary_pair pairs[] = {{args.rope, min(lane, n_pairs - 1), position},
                                 {args.rope, min(LANES + lane, n_pairs - 1), position}};
    await_inputs();

    float2 values[PAIRS];
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        values[i] = i * LANES + lane < n_pairs ? pairs[i].load(from) : make_float2(0.0F, 0.0F);
        squares += values[i].x * values[i].x + values[i].y * values[i].y;
    }
    float scale = rsqrtf(lanes_sum(squares) / (float)args.rope.width + args.norm_eps);
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        if (norm)
            values[i] = make_float2(values[i].x * scale * norm[pairs[i].first],
                                    values[i].y * scale * norm[pairs[i].second]);
        if (i * LANES + lane < n_pairs)
            pairs[i].store_turned(to, values[i]);
    }
}

/* A row's warps take its query heads, and then its key heads, each with its value head. */
__global__ void __launch_bounds__(WARPS *LANES) store_heads(store_kv_args args)
{
    release_next();
    int64_t index = blockIdx.x;
    int head = (int)(blockIdx.y * WARPS + threadIdx.x / LANES), width = args.rope.width;
    batch_row row = args.batch.rows[index];
    if (head < args.n_heads) {
        bf16 *query = static_cast<bf16 *>(args.queries) + (index * args.n_heads + head) * width;
        prepare_head(query, query, args.q_norm, args, row.position);
        return;
    }
    if (head >= args.n_heads + args.n_kv_heads || row.slot == NO_SLOT) {
        await_inputs();
        return;
    }

    int key_at = (head - args.n_heads) * width, value_at = key_at + args.n_kv_heads * width;
    const bf16 *kv = static_cast<const bf16 *>(args.kv) + index * 2 * args.n_kv_heads * width;
    auto *cached =
        static_cast<bf16 *>(paged_row(args.cache, args.batch.pages + row.first_page, row.position));
    prepare_head(cached + key_at, kv + key_at, args.k_norm, args, row.position);
    for (int i = (int)threadIdx.x % LANES; i < width; i += LANES)
        cached[value_at + i] = kv[value_at + i];
}

const char *unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const store_kv_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    return args.rope.width <= MAX_WIDTH ? nullptr : "it needs heads at most 128 wide";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const store_kv_args *>(untyped);
    launch(store_heads,
           {dim3(args.batch.n_rows, CEIL_DIV(args.n_heads + args.n_kv_heads, WARPS)), WARPS * LANES}, args,
           context);
}

} // namespace

extern const kernel portable_store_kv = {OP_STORE_KV, "portable/store_kv", 0, unfit, nullptr, run};
