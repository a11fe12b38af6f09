/* Sparse latent attention. Limit: gathering rows through L2, then tensor cores; for one row, latency.
 *
 * All heads read the same cache rows, so a block takes 64 heads of one query as the rows of its products.
 * One warpgroup gathers 64 listed cache rows at a time into one of two buffers. The first multiplying
 * warpgroup scores them and publishes the probabilities; then it and the second each weigh half of the
 * latent's columns. With too few queries to fill the GPU, each list is split over several blocks, whose
 * results a second launch merges. */
#include "ops/gpu/hopper/wgmma.cuh"
#include "ops/gpu/scratch.cuh"

#include <cfloat>

namespace
{

constexpr int THREADS = 3 * WARPGROUP;
constexpr int HEADS = 64, KEYS = 64, RANK = 512, ROPE = 64;
constexpr int PANEL_COLUMNS = SWIZZLE_BYTES / sizeof(bf16), LATENT_PANELS = RANK / PANEL_COLUMNS;
constexpr int MAX_SPLITS = 64, MAX_SPLIT_WAVES = 4;
constexpr int MERGE_THREADS = RANK / 4;

typedef uint8_t panel[64 * SWIZZLE_BYTES];

template <int N_PANELS>
struct attend_shared {
    union {
        panel queries[N_PANELS];
        store_buffer buffers[8];
    };
    panel keys[2][N_PANELS];
    panel probabilities;
    float factors[HEADS]; /* what the sums so far must be multiplied by */
    async_barrier filled[2], emptied[2];
};

struct attend_params {
    attend_args args;
    int n_splits;
    bf16 *results;     /* [n_rows, n_splits, n_heads, RANK] */
    float *log_totals; /* [n_rows, n_splits, n_heads], base 2; null without splits */
};

/* A block's part of one row's list. */
struct key_range {
    int first, count;

    DEVICE int n_tiles() const
    {
        return CEIL_DIV(count, KEYS);
    }
};

DEVICE key_range find_range(const attend_params &p)
{
    int n_listed = p.args.counts[blockIdx.x];
    int each = CEIL_DIV(CEIL_DIV(n_listed, KEYS), p.n_splits) * KEYS, first = blockIdx.y * each;
    return {first, max(min(each, n_listed - first), 0)};
}

/* Eight threads copy each 128 bytes, and a thread serves four rows of a tile. */
struct tile_rows {
    const uint8_t *start[4];
    int n_present; /* of the tile; later ones become zeros */

    static DEVICE int place(int i)
    {
        return threadIdx.x % WARPGROUP / 8 + 16 * i;
    }

    DEVICE void copy(uint8_t *to_panel, int to_piece, int i, int from_byte) const
    {
        copy_async(to_panel + swizzled_offset(place(i), to_piece),
                   start[i] + from_byte + threadIdx.x % 8 * 16, place(i) < n_present);
    }
};

template <int N_PANELS>
DEVICE void fill_from_bf16(panel (&keys)[N_PANELS], const tile_rows &rows, async_barrier &filled)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
        for (int j = 0; j < N_PANELS; j++)
            rows.copy(keys[j], threadIdx.x % 8, i, j * SWIZZLE_BYTES);
    filled.arrive_after_copies();
}

/* Exact, since a code and a scale have four significant bits each. */
DEVICE uint4 widen_and_scale(uint32_t first, uint32_t second, uint32_t scale)
{
    auto pair = [&](uint32_t codes, int bytes) {
        return multiply_bf16x2(widen_fp8x2(__byte_perm(codes, 0, bytes)), scale);
    };
    return make_uint4(pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342));
}

/* Sixteen codes land in one of the two pieces that they will fill, and the same thread widens them
 * there. Threads that work on odd panels start with the odd piece, which keeps banks apart. */
template <int N_PANELS>
DEVICE void fill_from_fp8(panel (&keys)[N_PANELS], const tile_rows &rows, async_barrier &filled)
{
    constexpr int N_SCALES = RANK / FP8_BLOCK;
    int odd = threadIdx.x % 8 / 4, landing = threadIdx.x % 4 * 2 + odd;
    uint2 scales[4]; /* in BF16 */
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
        for (int j = 0; j < N_SCALES; j++)
            rows.copy(keys[2 * j + odd], landing, i, j * FP8_BLOCK);
        if constexpr (N_PANELS > LATENT_PANELS)
            rows.copy(keys[LATENT_PANELS], threadIdx.x % 8, i, fp8_latent_rope_at(RANK));
    }
    commit_copies();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float4 of_row = *reinterpret_cast<const float4 *>(rows.start[i] + fp8_latent_scales_at(RANK));
        scales[i] = make_uint2(pack_bf16(of_row.x, of_row.y), pack_bf16(of_row.z, of_row.w));
    }
    await_copies<0>();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        auto piece = [&](int j, int index) -> uint4 & {
            return *reinterpret_cast<uint4 *>(keys[2 * j + odd] +
                                              swizzled_offset(tile_rows::place(i), index));
        };
        uint4 codes[N_SCALES];
#pragma unroll
        for (int j = 0; j < N_SCALES; j++)
            codes[j] = piece(j, landing);
#pragma unroll
        for (int j = 0; j < N_SCALES; j++) {
            uint32_t scale = __byte_perm(j < 2 ? scales[i].x : scales[i].y, 0, j % 2 ? 0x3232 : 0x1010);
            const uint4 &c = codes[j];
            piece(j, landing) = widen_and_scale(odd ? c.z : c.x, odd ? c.w : c.y, scale);
            piece(j, landing ^ 1) = widen_and_scale(odd ? c.x : c.z, odd ? c.y : c.w, scale);
        }
    }
    fence_async_reads();
    filled.arrive();
}

template <int N_PANELS>
DEVICE void gather(const attend_args &args, attend_shared<N_PANELS> &shared, key_range range)
{
    const int32_t *pages = args.batch.pages + args.batch.rows[blockIdx.x].first_page;
    const int32_t *positions = args.positions + (int64_t)blockIdx.x * args.max_selected + range.first;
    for (int tile = 0; tile < range.n_tiles(); tile++) {
        tile_rows rows = {.n_present = range.count - tile * KEYS};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int position = positions[tile * KEYS + min(tile_rows::place(i), rows.n_present - 1)];
            rows.start[i] = static_cast<const uint8_t *>(paged_row(args.cache, pages, position));
        }
        shared.emptied[tile % 2].await_round(tile / 2 - 1);
        if (args.cache.is_fp8)
            fill_from_fp8(shared.keys[tile % 2], rows, shared.filled[tile % 2]);
        else
            fill_from_bf16(shared.keys[tile % 2], rows, shared.filled[tile % 2]);
    }
    commit_copies();
    await_copies<0>();
}

template <int N_PANELS>
DEVICE void load_queries(const attend_args &args, attend_shared<N_PANELS> &shared)
{
    int piece = threadIdx.x % 8;
    for (int i = threadIdx.x / 8; i < HEADS; i += 2 * WARPGROUP / 8) {
        int head = blockIdx.z * HEADS + i;
        int64_t index = (int64_t)blockIdx.x * args.n_heads + min(head, args.n_heads - 1);
#pragma unroll
        for (int j = 0; j < N_PANELS; j++) {
            const bf16 *from =
                j < LATENT_PANELS
                    ? static_cast<const bf16 *>(args.q_latent) + index * RANK + j * PANEL_COLUMNS
                    : static_cast<const bf16 *>(args.q_rope) + index * args.q_rope_stride;
            copy_async(shared.queries[j] + swizzled_offset(i, piece), from + 8 * piece, head < args.n_heads);
        }
    }
    commit_copies();
    await_copies<0>();
    fence_async_reads();
    partial_barrier<2 * WARPGROUP>();
}

/* exp2f() without its care for subnormal results. */
DEVICE float fast_exp2(float x)
{
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* The running softmax of a thread's two heads, in base 2. */
struct softmax_state {
    float peak[2] = {-INFINITY, -INFINITY};
    float total[2] = {}; /* over this thread's keys only */
};

template <int N_PANELS>
DEVICE void score_tile(attend_shared<N_PANELS> &shared, softmax_state &state, int tile, int n_keys,
                       float scale)
{
    float scores[KEYS / 2];
    uint64_t queries = describe_operand(shared.queries), keys = describe_operand(shared.keys[tile % 2]);
    begin_products(scores);
#pragma unroll
    for (int k = 0; k < 4 * N_PANELS; k++) {
        int offset = k / 4 * (sizeof(panel) / 16) + k % 4 * 2;
        product_bf16(scores, queries + offset, keys + offset, k > 0);
    }
    commit_products();
    await_products<0>(scores);
    if (n_keys < KEYS)
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            if (i / 4 * 8 + sums_column() + i % 2 >= n_keys)
                scores[i] = -INFINITY;

    /* The other warpgroup must be done with the last tile's probabilities. */
    if (tile > 0)
        shared.emptied[(tile - 1) % 2].await_round((tile - 1) / 2);
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float peak = -INFINITY, total = 0;
#pragma unroll
        for (int j = 0; j < KEYS / 8; j++)
            peak = fmaxf(peak, fmaxf(scores[4 * j + 2 * h], scores[4 * j + 2 * h + 1]));
        peak = fmaxf(state.peak[h], lanes_max<4>(peak) * scale);
#pragma unroll
        for (int j = 0; j < KEYS / 8; j++) {
            float low = fast_exp2(scores[4 * j + 2 * h] * scale - peak);
            float high = fast_exp2(scores[4 * j + 2 * h + 1] * scale - peak);
            total += low + high;
            *reinterpret_cast<uint32_t *>(shared.probabilities + swizzled_offset(sums_row(h), j) +
                                          2 * sums_column()) = pack_bf16(low, high);
        }
        float factor = fast_exp2(state.peak[h] - peak);
        state.total[h] = state.total[h] * factor + total;
        state.peak[h] = peak;
        if (sums_column() == 0)
            shared.factors[sums_row(h)] = factor;
    }
}

DEVICE void apply_factors(float (&sums)[RANK / 4], const float *factors)
{
    float upper = factors[sums_row(0)], lower = factors[sums_row(1)];
#pragma unroll
    for (int i = 0; i < RANK / 4; i++)
        sums[i] *= i % 4 < 2 ? upper : lower;
}

template <int N_PANELS>
DEVICE void attend(const attend_params &p, attend_shared<N_PANELS> &shared, key_range range, int warpgroup)
{
    const attend_args &args = p.args;
    float sums[RANK / 4] = {};
    softmax_state state;
    load_queries(args, shared);
    for (int tile = 0; tile < range.n_tiles(); tile++) {
        shared.filled[tile % 2].await_round(tile / 2);
        fence_async_reads();
        if (warpgroup == 0) {
            score_tile(shared, state, tile, range.count - tile * KEYS, args.scale * (float)M_LOG2E);
            fence_async_reads();
        }
        partial_barrier<2 * WARPGROUP>();
        apply_factors(sums, shared.factors);
        uint64_t weights = describe_operand(shared.probabilities);
        uint64_t values =
            describe_operand(shared.keys[tile % 2][warpgroup * LATENT_PANELS / 2], sizeof(panel));
        begin_products(sums);
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
            product_bf16_transposed(sums, weights + 2 * k, values + k * SWIZZLE_BYTES, true);
        commit_products();
        await_products<0>(sums);
        if (threadIdx.x % LANES == 0)
            shared.emptied[tile % 2].arrive();
    }

    int first_head = blockIdx.z * HEADS;
    int64_t start = ((int64_t)blockIdx.x * p.n_splits + blockIdx.y) * args.n_heads + first_head;
    partial_barrier<2 * WARPGROUP>();
    if (warpgroup == 0)
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float total = lanes_sum<4>(state.total[h]);
            if (sums_column() > 0)
                continue;
            shared.factors[sums_row(h)] = range.count ? 1 / total : 0;
            if (p.log_totals && first_head + sums_row(h) < args.n_heads)
                p.log_totals[start + sums_row(h)] = state.peak[h] + __log2f(total);
        }
    partial_barrier<2 * WARPGROUP>();
    apply_factors(sums, shared.factors);
    shared.buffers[threadIdx.x / LANES].template store_bf16<RANK / 2>(
        p.results + start * RANK + warpgroup * RANK / 2, RANK, sums, args.n_heads - first_head, RANK / 2);
}

template <int N_PANELS>
__global__ void __launch_bounds__(THREADS, 1) attend_listed(const __grid_constant__ attend_params p)
{
    auto &shared = aligned_shared<attend_shared<N_PANELS>>();
    if (threadIdx.x < 2) {
        shared.filled[threadIdx.x].init(WARPGROUP);
        shared.emptied[threadIdx.x].init(2 * WARPGROUP / LANES);
    }
    __syncthreads();
    release_next();
    await_inputs();
    key_range range = find_range(p);
    int warpgroup = shuffle((int)threadIdx.x / WARPGROUP, 0);
    if (warpgroup == 2) {
        become_loader();
        gather(p.args, shared, range);
    } else {
        become_multiplier();
        attend(p, shared, range, warpgroup);
    }
}

/* A block for each row and head. A split without keys has a total of zero, and zeros as its result. */
__global__ void __launch_bounds__(MERGE_THREADS) merge_splits(const __grid_constant__ attend_params p)
{
    __shared__ float log_totals[MAX_SPLITS];
    int64_t n_heads = p.args.n_heads, first = blockIdx.x * p.n_splits * n_heads + blockIdx.y;
    release_next();
    await_inputs();
    if ((int)threadIdx.x < p.n_splits)
        log_totals[threadIdx.x] = p.log_totals[first + threadIdx.x * n_heads];
    __syncthreads();
    float peak = -FLT_MAX, total = 0, sums[4] = {};
    for (int split = 0; split < p.n_splits; split++)
        peak = fmaxf(peak, log_totals[split]);
#pragma unroll 16
    for (int split = 0; split < p.n_splits; split++) {
        uint2 values =
            reinterpret_cast<const uint2 *>(p.results + (first + split * n_heads) * RANK)[threadIdx.x];
        float weight = fast_exp2(log_totals[split] - peak);
        total += weight;
        sums[0] += weight * low_bf16(values.x), sums[1] += weight * high_bf16(values.x);
        sums[2] += weight * low_bf16(values.y), sums[3] += weight * high_bf16(values.y);
    }
    float factor = total == 0 ? 0 : 1 / total;
    bf16 *out = static_cast<bf16 *>(p.args.out) + (blockIdx.x * n_heads + blockIdx.y) * RANK;
    reinterpret_cast<uint2 *>(out)[threadIdx.x] = make_uint2(pack_bf16(sums[0] * factor, sums[1] * factor),
                                                             pack_bf16(sums[2] * factor, sums[3] * factor));
}

/* The split that finishes first, when starting and ending a block cost about two tiles. */
int choose_splits(const attend_args &args, int n_sms)
{
    int n_tiles = CEIL_DIV(MIN(args.max_selected, args.batch.max_length), KEYS);
    int n_lists = args.batch.n_rows * CEIL_DIV(args.n_heads, HEADS), best = 1;
    auto cost = [&](int n) { return CEIL_DIV(n_lists * n, n_sms) * (CEIL_DIV(n_tiles, n) + 2); };
    for (int n = 2; n <= MAX_SPLITS && n_lists * n <= MAX_SPLIT_WAVES * n_sms; n++)
        if (cost(n) < cost(best))
            best = n;
    return best;
}

attend_params carve(scratch_carver &scratch, const attend_args &args, const op_context *context)
{
    size_t most_heads = (size_t)MAX_SPLIT_WAVES * context->device->n_cores * MIN(args.n_heads, HEADS);
    return {args, choose_splits(args, context->device->n_cores), scratch.take<bf16>(most_heads * RANK),
            scratch.take<float>(most_heads)};
}

size_t scratch_bytes(const void *args, const op_context *context)
{
    scratch_carver scratch;
    carve(scratch, *static_cast<const attend_args *>(args), context);
    return scratch.n_bytes;
}

template <int N_PANELS>
void launch_attention(const attend_params &p, const op_context *context)
{
    dim3 grid(p.args.batch.n_rows, p.n_splits, CEIL_DIV(p.args.n_heads, HEADS));
    launch(attend_listed<N_PANELS>, {grid, THREADS, sizeof(attend_shared<N_PANELS>) + SWIZZLE_ALIGNMENT}, p,
           context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    attend_params p = carve(scratch, args, context);
    if (p.n_splits == 1)
        p.results = static_cast<bf16 *>(args.out), p.log_totals = nullptr;
    if (args.rope_width)
        launch_attention<LATENT_PANELS + 1>(p, context);
    else
        launch_attention<LATENT_PANELS>(p, context);
    if (p.n_splits > 1)
        launch(merge_splits, {dim3(args.batch.n_rows, args.n_heads), MERGE_THREADS}, p, context);
}

const char *unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    if (args.kv_rank != RANK || (args.rope_width != 0 && args.rope_width != ROPE))
        return "it takes a latent of 512 with a rotary part of 0 or 64";
    if (args.rope_width && args.q_rope_stride % 8)
        return "query heads must start on 16 bytes";
    return unless_hopper(context);
}

} // namespace

extern const kernel hopper_attend_wgmma = {OP_ATTEND, "hopper/wgmma", 10, unfit, scratch_bytes, run};
