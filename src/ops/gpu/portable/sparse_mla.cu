/* Sparse MLA (the operation `attend`), with an online softmax.
 *
 * Bound by shared memory's bandwidth and the matrix units, and for a lone query by latency. A block takes
 * some heads of one query, and gathers its listed rows 16 at a time, a tile ahead of the arithmetic. The
 * queries and the sums of 64 heads would not fit in shared memory, so both stay in registers: a warp has 16
 * heads and a part of the channels, and the warps of the same heads add up their parts of each score.
 *
 * When blocks are too few to fill the GPU, several split each list, and a second kernel merges them. */
#include "ops/gpu/portable/fp8.cuh"
#include "ops/gpu/scratch.cuh"
#include "ops/gpu/tile.cuh"

namespace
{

/* Narrower rows are padded to these with zeros. */
constexpr int RANK = 512, ROPE = 64;
constexpr int PITCH = RANK + ROPE + TILE_PADDING;
constexpr int MIN_SPLIT_ROWS = 4 * TILE, MAX_SPLITS = 32;
constexpr int MERGE_THREADS = RANK / 4;
constexpr float LOG2_E = 1.4426950408889634F;

/* Finite, so that a head that has met no row yet rescales by exp(0). */
constexpr float NO_SCORE = -1e30F;

template <int N_HEAD_TILES, int N_PARTS, int N_RESIDENT>
struct block_shape {
    static constexpr int HEAD_TILES = N_HEAD_TILES, PARTS = N_PARTS;
    static constexpr int RESIDENT = N_RESIDENT; /* on a SM at once */
    static constexpr int HEADS = HEAD_TILES * TILE, THREADS = HEAD_TILES * PARTS * LANES;
    static constexpr int RANK_TILES = RANK / TILE / PARTS, ROPE_TILES = ROPE / TILE / PARTS; /* of a warp */
};

/* The first gathers each row once for all of a real model's heads, and the second makes more blocks. */
using wide_block = block_shape<4, 2, 1>;
using narrow_block = block_shape<1, 4, 2>;

struct attend_params {
    attend_args args;
    int32_t n_splits;
    float *sums;     /* [n_tokens, n_heads, n_splits, kv_rank] */
    float2 *weights; /* [n_tokens, n_heads, n_splits]: the greatest score, in bits, and the mass */
};

template <typename Shape>
struct attend_memory {
    bf16 rows[2][TILE][PITCH];
    float4 scores[Shape::HEAD_TILES][Shape::PARTS][LANE_ROWS][LANES];
};

/* Brings a run of a list into shared memory, a tile at a time. Threads share a row of each tile. Finding
 * it takes two dependent loads, which therefore start one and two tiles early. */
template <int THREADS, bool IS_FP8>
struct gatherer {
    static constexpr int ROW_THREADS = THREADS / TILE;
    static constexpr int CODE_VECTORS = RANK / 16 / ROW_THREADS;
    static constexpr int ABSENT = -1;

    const attend_args &args;
    const int32_t *list, *pages;
    int next, end; /* in the list */
    int position = ABSENT, page = 0, later_position = ABSENT;
    uint4 codes[CODE_VECTORS];
    float scales[CODE_VECTORS];

    DEVICE gatherer(const attend_args &of, int64_t row, int first, int last)
        : args(of), list(of.positions + row * of.max_selected),
          pages(of.batch.pages + of.batch.token_info[row].first_page), next(first + own_row()), end(last)
    {
        look_ahead();
        look_ahead();
    }

    static DEVICE int own_row()
    {
        return (int)threadIdx.x / ROW_THREADS;
    }

    static DEVICE int own_vector(int i)
    {
        return i * ROW_THREADS + (int)threadIdx.x % ROW_THREADS;
    }

    DEVICE void look_ahead()
    {
        position = later_position;
        page = position != ABSENT ? pages[position / PAGE_TOKENS] : 0;
        later_position = next < end ? list[next] : ABSENT;
        next += TILE;
    }

    DEVICE void start(bf16 (&to)[TILE][PITCH])
    {
        bool is_listed = position != ABSENT;
        const uint8_t *row = args.cache.base + page * args.cache.page_bytes +
                             (position & (PAGE_TOKENS - 1)) * args.cache.row_bytes;
        if constexpr (IS_FP8) {
            const auto *row_scales =
                reinterpret_cast<const float *>(row + fp8_latent_scales_at(args.kv_rank));
#pragma unroll
            for (int i = 0; i < CODE_VECTORS; i++) {
                int channel = 16 * own_vector(i);
                bool is_present = is_listed && channel < args.kv_rank;
                codes[i] = load_16_bytes_if(is_present, row + channel);
                scales[i] = is_present ? row_scales[channel / FP8_BLOCK] : 0.0F;
            }
        } else {
#pragma unroll
            for (int i = 0; i < RANK / 8 / ROW_THREADS; i++) {
                int channel = 8 * own_vector(i);
                cp_async(&to[own_row()][channel], row + channel * sizeof(bf16),
                         is_listed && channel < args.kv_rank);
            }
        }
        int channel = 8 * own_vector(0);
        const uint8_t *rope = row + (IS_FP8 ? fp8_latent_rope_at(args.kv_rank) : args.kv_rank * sizeof(bf16));
        if (args.rope_width > 0 && channel < ROPE)
            cp_async(&to[own_row()][RANK + channel], rope + channel * sizeof(bf16),
                     is_listed && channel < args.rope_width);
        cp_async_commit();
        look_ahead();
    }

    /* A barrier must follow. */
    DEVICE void finish(bf16 (&to)[TILE][PITCH]) const
    {
        if constexpr (IS_FP8) {
#pragma unroll
            for (int i = 0; i < CODE_VECTORS; i++) {
                auto *values = reinterpret_cast<uint4 *>(&to[own_row()][16 * own_vector(i)]);
                values[0] = widen_fp8(codes[i].x, codes[i].y, scales[i]);
                values[1] = widen_fp8(codes[i].z, codes[i].w, scales[i]);
            }
        }
        cp_async_wait<0>();
    }
};

/* From global memory, with zeros beyond so many rows and columns. */
DEVICE tile load_queries(const bf16 *corner, int stride, int n_tokens, int n_columns)
{
    tile queries;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
        for (int p = 0; p < 2; p++)
            queries.pairs[r][p] =
                tile_row(r) < n_tokens && tile_column(2 * p) < n_columns
                    ? *reinterpret_cast<const uint32_t *>(corner + tile_row(r) * stride + tile_column(2 * p))
                    : 0;
    return queries;
}

/* What a warp holds of its heads. */
template <typename Shape>
struct warp_heads {
    static constexpr int RANK_TILES = Shape::RANK_TILES, ROPE_TILES = Shape::ROPE_TILES;

    int part, n_heads;
    int64_t first_head; /* counted through all rows */
    tile latent[RANK_TILES], rope[ROPE_TILES];
    tile_sums sums[RANK_TILES];
    float greatest[LANE_ROWS];
    float mass[LANE_ROWS]; /* of this lane's columns */

    DEVICE int rank_column(int i) const
    {
        return (part * RANK_TILES + i) * TILE;
    }

    DEVICE int rope_column(int i) const
    {
        return (part * ROPE_TILES + i) * TILE;
    }

    DEVICE void begin(const attend_args &args)
    {
        const bf16 *q_latent = static_cast<const bf16 *>(args.q_latent) + first_head * args.kv_rank;
#pragma unroll
        for (int i = 0; i < RANK_TILES; i++) {
            latent[i] =
                load_queries(q_latent + rank_column(i), args.kv_rank, n_heads, args.kv_rank - rank_column(i));
            sums[i] = {};
        }
        if (args.rope_width > 0) {
            const bf16 *q_rope = static_cast<const bf16 *>(args.q_rope) + first_head * args.q_rope_stride;
#pragma unroll
            for (int i = 0; i < ROPE_TILES; i++)
                rope[i] = load_queries(q_rope + rope_column(i), args.q_rope_stride, n_heads,
                                       args.rope_width - rope_column(i));
        }
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            greatest[r] = NO_SCORE;
            mass[r] = 0.0F;
        }
    }

    DEVICE void score_part(float4 (&scores)[LANE_ROWS][LANES], const bf16 *rows, bool has_rope) const
    {
        tile_sums chains[2] = {}; /* so that a product need not wait for the one before */
#pragma unroll
        for (int i = 0; i < RANK_TILES; i++)
            multiply_tiles(chains[i % 2], latent[i], load_tile(rows + rank_column(i), PITCH));
        if (has_rope) {
#pragma unroll
            for (int i = 0; i < ROPE_TILES; i++)
                multiply_tiles(chains[i % 2], rope[i], load_tile(rows + RANK + rope_column(i), PITCH));
        }
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const float *a = chains[0].values[r], *b = chains[1].values[r];
            scores[r][threadIdx.x % LANES] = make_float4(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]);
        }
    }

    DEVICE tile weigh(const float4 (&parts)[Shape::PARTS][LANE_ROWS][LANES], float scale, int n_listed)
    {
        tile_sums weights;
        float kept[LANE_ROWS];
        bool has_risen = false;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float scores[4] = {}, top = greatest[r];
#pragma unroll
            for (int p = 0; p < Shape::PARTS; p++) {
                float4 term = parts[p][r][threadIdx.x % LANES];
                scores[0] += term.x, scores[1] += term.y, scores[2] += term.z, scores[3] += term.w;
            }
#pragma unroll
            for (int c = 0; c < 4; c++) {
                scores[c] = tile_column(c) < n_listed ? scores[c] * scale : -INFINITY;
                top = fmaxf(top, scores[c]);
            }
            top = tile_row_max(top);
            has_risen |= top > greatest[r];
            kept[r] = exp2f(greatest[r] - top);
            greatest[r] = top;
            mass[r] *= kept[r];
#pragma unroll
            for (int c = 0; c < 4; c++)
                mass[r] += weights.values[r][c] = exp2f(scores[c] - top);
        }
        if (ballot(has_risen) != 0)
#pragma unroll
            for (int i = 0; i < RANK_TILES * LANE_ROWS * 4; i++)
                sums[i / 4 / LANE_ROWS].values[i / 4 % LANE_ROWS][i % 4] *= kept[i / 4 % LANE_ROWS];
        return round_to_tile(weights);
    }

    DEVICE void add_rows(const tile &weights, const bf16 *rows)
    {
#pragma unroll
        for (int i = 0; i < RANK_TILES; i++)
            multiply_tiles(sums[i], weights, load_tile_transposed(rows + rank_column(i), PITCH));
    }

    /* Calls store(column, its sum, the next one's) for a row's pairs of channels. */
    template <typename Store>
    DEVICE void for_each_pair(int r, int kv_rank, Store store) const
    {
#pragma unroll
        for (int i = 0; i < RANK_TILES; i++)
#pragma unroll
            for (int c = 0; c < 4; c += 2)
                if (int column = rank_column(i) + tile_column(c); column < kv_rank)
                    store(column, sums[i].values[r][c], sums[i].values[r][c + 1]);
    }

    DEVICE void end(const attend_params &p, int split) const
    {
        int kv_rank = p.args.kv_rank;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float total = tile_row_sum(mass[r]);
            int64_t at = (first_head + tile_row(r)) * p.n_splits + split;
            if (tile_row(r) >= n_heads)
                continue;
            if (p.n_splits == 1) {
                if (p.args.has_lse && part == 0 && tile_quarter() == 0)
                    p.args.lse[at] = greatest[r] + log2f(total);
                bf16 *out = static_cast<bf16 *>(p.args.out) + at * kv_rank;
                float inverse = total == 0.0F ? 0.0F : 1.0F / total;
                for_each_pair(r, kv_rank, [&](int column, float first, float second) {
                    *reinterpret_cast<uint32_t *>(out + column) =
                        pack_bf16(first * inverse, second * inverse);
                });
                continue;
            }
            for_each_pair(r, kv_rank, [&](int column, float first, float second) {
                *reinterpret_cast<float2 *>(p.sums + at * kv_rank + column) = make_float2(first, second);
            });
            if (part == 0 && tile_quarter() == 0)
                p.weights[at] = make_float2(greatest[r], total);
        }
    }
};

template <typename Shape, bool IS_FP8>
__global__ void __launch_bounds__(Shape::THREADS, Shape::RESIDENT) attend_listed(attend_params p)
{
    const attend_args &args = p.args;
    auto &shared = *shared_memory<attend_memory<Shape>>();
    int n_groups = CEIL_DIV(args.n_heads, Shape::HEADS), warp = (int)threadIdx.x / LANES;
    int group = (int)blockIdx.x % n_groups, split = (int)blockIdx.x / n_groups % p.n_splits;
    int64_t row = (int)blockIdx.x / n_groups / p.n_splits;
    int head_tile = warp / Shape::PARTS, skipped_heads = group * Shape::HEADS + head_tile * TILE;
    warp_heads<Shape> heads;
    heads.part = warp % Shape::PARTS;
    heads.n_heads = args.n_heads - skipped_heads;
    heads.first_head = row * args.n_heads + skipped_heads;
    pdl_wait();

    int count = args.counts[row], share = ROUND_UP(CEIL_DIV(count, p.n_splits), TILE);
    int begin = split * share, end = min(begin + share, count);
    gatherer<Shape::THREADS, IS_FP8> gather(args, row, begin, end);
    gather.start(shared.rows[0]);
    heads.begin(args);
    gather.finish(shared.rows[0]);
#pragma unroll 1
    for (int first = begin, side = 0; first < end; first += TILE, side ^= 1) {
        __syncthreads();
        gather.start(shared.rows[side ^ 1]);
        heads.score_part(shared.scores[head_tile][heads.part], shared.rows[side][0], args.rope_width > 0);
        __syncthreads();
        tile weights = heads.weigh(shared.scores[head_tile], args.scale * LOG2_E, end - first);
        heads.add_rows(weights, shared.rows[side][0]);
        gather.finish(shared.rows[side ^ 1]);
    }
    pdl_launch_dependents();
    heads.end(p, split);
}

/* A block takes one head of one query. */
__global__ void __launch_bounds__(MERGE_THREADS) merge_splits(attend_params p)
{
    pdl_launch_dependents();
    pdl_wait();
    int kv_rank = p.args.kv_rank, column = 4 * (int)threadIdx.x, lane = (int)threadIdx.x % LANES;
    int64_t first = (int64_t)blockIdx.x * p.n_splits;
    float2 own = lane < p.n_splits ? p.weights[first + lane] : make_float2(NO_SCORE, 0.0F);
    float greatest = lanes_max(own.x);
    float factor = exp2f(own.x - greatest), total = lanes_sum(factor * own.y);
    if (p.args.has_lse && threadIdx.x == 0)
        p.args.lse[blockIdx.x] = greatest + log2f(total);
    factor = total == 0.0F ? 0.0F : factor / total;

    const float *sums = p.sums + first * kv_rank + min(column, kv_rank - 4);
    float4 sum = make_float4(0.0F, 0.0F, 0.0F, 0.0F);
    for (int split = 0; split < p.n_splits; split++) {
        float4 term = *reinterpret_cast<const float4 *>(sums + split * kv_rank);
        float f = shuffle(factor, split);
        sum = make_float4(sum.x + f * term.x, sum.y + f * term.y, sum.z + f * term.z, sum.w + f * term.w);
    }
    if (column < kv_rank)
        *reinterpret_cast<uint2 *>(static_cast<bf16 *>(p.args.out) + (int64_t)blockIdx.x * kv_rank + column) =
            make_uint2(pack_bf16(sum.x, sum.y), pack_bf16(sum.z, sum.w));
}

int splits_limit(const attend_args &args)
{
    static_assert(MAX_SPLITS <= LANES);
    int longest = MIN(args.max_selected, args.batch.max_length);
    return MAX(MIN(longest / MIN_SPLIT_ROWS, MAX_SPLITS), 1);
}

int splits_for(token_role role)
{
    return role == ROLE_PREFILL ? 1 : 4;
}

/* Outside deterministic mode, splitting stops when the GPU is full, which bounds the partial sums. */
attend_params lay_out(const attend_args &args, const op_context *context, scratch_carver &scratch)
{
    static_assert(wide_block::HEADS * wide_block::RESIDENT >= narrow_block::HEADS * narrow_block::RESIDENT);
    int64_t n_partials = MIN((int64_t)args.batch.n_tokens * args.n_heads * splits_limit(args),
                             (int64_t)context->device->n_sms * wide_block::RESIDENT * wide_block::HEADS);
    if (context->role == ROLE_DECODE)
        n_partials = (int64_t)args.batch.n_tokens * args.n_heads * splits_for(context->role);
    return {args, 1, scratch.take<float>(n_partials * args.kv_rank), scratch.take<float2>(n_partials)};
}

template <typename Shape>
void launch_blocks(attend_params p, const op_context *context)
{
    static_assert(sizeof(attend_memory<Shape>) <= PORTABLE_SHARED_BYTES);
    const attend_args &args = p.args;
    int n_unsplit = args.batch.n_tokens * CEIL_DIV(args.n_heads, Shape::HEADS);
    p.n_splits = MAX(MIN(context->device->n_sms * Shape::RESIDENT / n_unsplit, splits_limit(args)), 1);
    p.n_splits = context->role == NO_ROLE ? p.n_splits : splits_for(context->role);
    launch(args.cache.is_fp8 ? attend_listed<Shape, true> : attend_listed<Shape, false>,
           {dim3(n_unsplit * p.n_splits), Shape::THREADS, sizeof(attend_memory<Shape>)}, p, context);
    if (p.n_splits > 1)
        launch(merge_splits, {dim3(args.batch.n_tokens * args.n_heads), MERGE_THREADS}, p, context);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.kv_rank > RANK || args.kv_rank % (args.cache.is_fp8 ? 16 : 8) != 0)
        return "it needs a rank up to 512 that is a multiple of 8, or of 16 in an FP8 cache";
    if (args.rope_width > ROPE || args.rope_width % 8 != 0 ||
        (args.rope_width > 0 && args.q_rope_stride % 2 != 0))
        return "it needs up to 64 rotary channels, a multiple of 8, in heads of an even width";
    return nullptr;
}

size_t scratch_bytes(const void *untyped, const op_context *context)
{
    scratch_carver scratch;
    lay_out(*static_cast<const attend_args *>(untyped), context, scratch);
    return scratch.n_bytes;
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    attend_params p = lay_out(args, context, scratch);
    bool fills_the_gpu = (int64_t)args.batch.n_tokens * splits_limit(args) >= context->device->n_sms;
    if (args.n_heads > wide_block::HEADS / 2 && is_large_m(fills_the_gpu, context))
        launch_blocks<wide_block>(p, context);
    else
        launch_blocks<narrow_block>(p, context);
}

} // namespace

extern const kernel portable_attend = {OP_ATTEND,          "portable/tiles", 0,
                                       unsupported_reason, scratch_bytes,    run};
