/* The vision encoder's attention among an image's patches, with an online softmax. Limit: the matrix units.
 *
 * A block takes one head of 128 queries, which its warps keep in registers, and brings keys and values
 * through shared memory 64 at a time. Scores never leave registers. A first launch prepares the heads in
 * place. */
#include "ops/gpu/portable/vision_attention.cuh"

#include "ops/gpu/portable/attention_tile.cuh"

namespace
{

constexpr int HEAD_DIM = PATCH_HEAD_DIM, PAIRS = HEAD_DIM / 2, AXIS_PAIRS = PAIRS / 2;
constexpr int THREADS = 256, BLOCK_QUERIES = 128, KEYS = 64;
constexpr int QUERY_TILES = BLOCK_QUERIES / TILE / (THREADS / LANES); /* of a warp */
constexpr int CHANNEL_TILES = HEAD_DIM / TILE;
constexpr int STRIDE = HEAD_DIM + TILE_PADDING;

struct attend_params {
    patch_attend_args args;
    float frequencies[AXIS_PAIRS];
};

/* A block takes a row, and a thread the same pair of channels in several heads. */
__global__ void __launch_bounds__(THREADS) prepare_heads(const __grid_constant__ attend_params p)
{
    pdl_launch_dependents();
    pdl_wait();
    const patch_attend_args &args = p.args;
    patch_place place = place_of_patch(args.order, (int32_t)blockIdx.x);
    int pair = threadIdx.x % PAIRS, n_heads = N_PATCH_PARTS * args.n_heads;
    bf16 *row = static_cast<bf16 *>(args.qkv) + (int64_t)blockIdx.x * n_heads * HEAD_DIM;
    float sine, cosine;
    sincosf((float)(pair < AXIS_PAIRS ? place.y : place.x) * p.frequencies[pair % AXIS_PAIRS], &sine,
            &cosine);
    for (int first_head = 0; first_head < n_heads; first_head += THREADS / PAIRS) {
        int head = first_head + threadIdx.x / PAIRS, at = head * HEAD_DIM + pair;
        auto load = [&](int i) {
            return head < n_heads ? bf16_to_float(row[i]) + (args.bias ? args.bias[i] : 0.0F) : 0.0F;
        };
        float2 x = make_float2(load(at), load(at + PAIRS));
        float scale = rsqrtf(lanes_sum<PAIRS>(x.x * x.x + x.y * x.y) / HEAD_DIM + args.norm_eps);
        if (head < PATCH_VALUE * args.n_heads) {
            const float *norm = head < args.n_heads ? args.q_norm : args.k_norm;
            float first = x.x * scale * norm[pair], second = x.y * scale * norm[PAIRS + pair];
            x = make_float2(first * cosine - second * sine, second * cosine + first * sine);
        }
        if (head < n_heads)
            row[at] = to_bf16(x.x), row[at + PAIRS] = to_bf16(x.y);
    }
}

using key_memory = key_stage<HEAD_DIM, KEYS>;

/* Rows past the last become zeros. */
template <int N_ROWS>
DEVICE void copy_head(bf16 (*to)[STRIDE], const patch_attend_args &args, int first_row, int part)
{
    constexpr int VECTORS = HEAD_DIM / 8;
#pragma unroll
    for (int i = threadIdx.x; i < N_ROWS * VECTORS; i += THREADS) {
        int64_t row = min(first_row + i / VECTORS, args.n_tokens - 1);
        const bf16 *head = static_cast<const bf16 *>(args.qkv) +
                           ((row * N_PATCH_PARTS + part) * args.n_heads + blockIdx.y) * HEAD_DIM;
        cp_async(&to[i / VECTORS][i % VECTORS * 8], head + i % VECTORS * 8,
                 first_row + i / VECTORS < args.n_tokens);
    }
}

struct query_tile : attention_tile<HEAD_DIM, KEYS> {
    DEVICE void mask_and_weigh(key_scores &scores, int n_keys)
    {
        const float SCALE = 0.125F; /* 1 / sqrt(HEAD_DIM) */
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float top = greatest[r];
#pragma unroll
            for (int i = 0; i < 4 * KEY_TILES; i++) {
                float &score = scores[i / 4].values[r][i % 4];
                if (n_keys < KEYS && i / 4 * TILE + tile_column(i % 4) >= n_keys)
                    score = -INFINITY;
                top = fmaxf(top, score);
            }
            weigh(scores, r, top, SCALE);
        }
    }

    DEVICE void attend(const key_memory &stage, int n_keys)
    {
        key_scores scores = {};
        score(scores, stage);
        mask_and_weigh(scores, n_keys);
        add_values(scores, stage);
    }

    DEVICE void store(const patch_attend_args &args, int first_row) const
    {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            int64_t row = first_row + tile_row(r);
            float factor = 1.0F / tile_row_sum(mass[r]);
            bf16 *out = static_cast<bf16 *>(args.out) + (row * args.n_heads + blockIdx.y) * HEAD_DIM;
#pragma unroll
            for (int i = 0; i < 4 * CHANNEL_TILES && row < args.n_tokens; i += 2) {
                const float *pair = &sums[i / 4].values[r][i % 4];
                *reinterpret_cast<uint32_t *>(out + i / 4 * TILE + tile_column(i % 4)) =
                    pack_bf16(pair[0] * factor, pair[1] * factor);
            }
        }
    }
};

__global__ void __launch_bounds__(THREADS) attend_patches(patch_attend_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    key_memory *stages = shared_memory<key_memory>();
    auto request = [&](int index) {
        copy_head<KEYS>(stages[index % 2].keys, args, index * KEYS, PATCH_KEY);
        copy_head<KEYS>(stages[index % 2].values, args, index * KEYS, PATCH_VALUE);
        cp_async_commit();
    };
    /* The queries pass through the second stage. */
    auto staged = reinterpret_cast<bf16(*)[STRIDE]>(&stages[1]);
    copy_head<BLOCK_QUERIES>(staged, args, blockIdx.x * BLOCK_QUERIES, PATCH_QUERY);
    request(0);
    cp_async_wait<0>();
    __syncthreads();

    int own_row = threadIdx.x / LANES * QUERY_TILES * TILE;
    query_tile queries[QUERY_TILES] = {};
#pragma unroll
    for (int q = 0; q < QUERY_TILES; q++) {
#pragma unroll
        for (int c = 0; c < CHANNEL_TILES; c++)
            queries[q].channels[c] = load_tile(&staged[own_row + q * TILE][c * TILE], STRIDE);
#pragma unroll
        for (float &greatest : queries[q].greatest)
            greatest = -INFINITY;
    }

    for (int index = 0; index * KEYS < args.n_tokens; index++) {
        cp_async_wait<0>();
        __syncthreads();
        if ((index + 1) * KEYS < args.n_tokens)
            request(index + 1);
#pragma unroll
        for (query_tile &tile_of_queries : queries)
            tile_of_queries.attend(stages[index % 2], args.n_tokens - index * KEYS);
    }
#pragma unroll
    for (int q = 0; q < QUERY_TILES; q++)
        queries[q].store(args, blockIdx.x * BLOCK_QUERIES + own_row + q * TILE);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const patch_attend_args *>(untyped);
    prepare_patch_heads(args, context);
    launch(attend_patches,
           {dim3(CEIL_DIV(args.n_tokens, BLOCK_QUERIES), args.n_heads), THREADS, 2 * sizeof(key_memory)},
           args, context);
}

} // namespace

const char *unsupported_patch_heads(const void *args, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    return static_cast<const patch_attend_args *>(args)->head_dim == HEAD_DIM
               ? nullptr
               : "it needs heads of 64 channels";
}

void prepare_patch_heads(const patch_attend_args &args, const op_context *context)
{
    attend_params p = {args};
    for (int i = 0; i < AXIS_PAIRS; i++)
        p.frequencies[i] = 1.0F / __builtin_powf(args.theta, (float)i / AXIS_PAIRS);
    launch(prepare_heads, {dim3(args.n_tokens), THREADS}, p, context);
}

extern const kernel portable_patch_attend = {OP_PATCH_ATTEND,         "portable/tiles", 0,
                                             unsupported_patch_heads, nullptr,          run};
