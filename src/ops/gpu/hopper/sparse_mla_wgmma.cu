/* Sparse MLA, the operation `attend`. Limit: gathering the KV cache through L2, then tensor cores; for one
 * token, latency.
 *
 * All heads read the same cache rows, so a block takes 64 heads of one query as the rows of its GEMMs, and 64
 * cache rows at a time as a tile. The QK warpgroup scores a tile, while two PV warpgroups each accumulate
 * half of the latent's columns for the tile before, and gather the tile after. The QK warpgroup keeps the
 * query in registers, which leaves shared memory for a third tile and halves its reads from shared memory.
 *
 * While a query selects every token, a tile is simply a page, and the list of positions is not read. With too
 * few queries to fill the GPU, each list is split over several blocks, whose results a second launch merges
 * by their log-sum-exp. */
#include "ops/gpu/hopper/wgmma.cuh"
#include "ops/gpu/scratch.cuh"

#include <cfloat>

namespace
{

constexpr int THREADS = 3 * WARPGROUP, PV_THREADS = 2 * WARPGROUP;
constexpr int HEADS = 64, KEYS = PAGE_TOKENS, RANK = 512, ROPE = 64;
constexpr int PANEL_COLUMNS = SWIZZLE_BYTES / sizeof(bf16), LATENT_PANELS = RANK / PANEL_COLUMNS;
constexpr int N_STAGES = 3;
constexpr int FEW_SPLITS = 8, MAX_SPLITS = 36, MAX_SPLIT_WAVES = 4;
constexpr int MERGE_THREADS = RANK / 4;

enum { QK_PV_BARRIER = 1, QK_BARRIER, PV_BARRIER };

typedef uint8_t panel[64 * SWIZZLE_BYTES];

struct tile_memory {
    panel latents[LATENT_PANELS];
    union {
        panel rotary;
        panel probabilities; /* once the tile is scored */
    };
};

struct attend_shared {
    union {
        tile_memory stages[N_STAGES]; /* the query passes through the last on its way to registers */
        store_buffer buffers[PV_THREADS / LANES];
    };
    union {
        panel rotary_query;
        float inverse_totals[HEADS]; /* once every tile is scored */
    };
    thin_operand query_end;         /* the part of the query that the QK warpgroup's registers cannot hold */
    float factors[N_STAGES][HEADS]; /* what the sums before each tile must be multiplied by */
    mbarrier query_taken, filled[N_STAGES], scored[N_STAGES];
};

struct attend_params {
    attend_args args;
    int n_splits;
    bf16 *results;    /* [n_tokens, n_splits, n_heads, RANK] */
    float *split_lse; /* [n_tokens, n_splits, n_heads], base 2; null if nothing reads it */
};

/* A block's part of one token's list of positions. */
struct key_range {
    int first, count;
    bool is_dense; /* the list holds every position */

    DEVICE int n_tiles() const
    {
        return CEIL_DIV(count, KEYS);
    }
};

DEVICE key_range find_range(const attend_params &p)
{
    int n_listed = p.args.counts[blockIdx.x];
    int each = CEIL_DIV(CEIL_DIV(n_listed, KEYS), p.n_splits) * KEYS, first = blockIdx.y * each;
    return {first, max(min(each, n_listed - first), 0),
            n_listed == p.args.batch.token_info[blockIdx.x].position + 1};
}

/* ---- Gathering ---- */

/* Exact, since a code and a scale have four significant bits each. */
DEVICE uint4 widen_and_scale(uint32_t first, uint32_t second, uint32_t scale)
{
    auto pair = [&](uint32_t codes, int bytes) {
        return multiply_bf16x2(widen_fp8x2(__byte_perm(codes, 0, bytes)), scale);
    };
    return make_uint4(pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342));
}

/* A PV thread's share of filling the stages, for one tile after another. Eight threads copy each 128 bytes,
 * and a thread serves two rows of a tile.
 *
 * FP8 codes land in the odd panels and their scales in the first, and the same eight threads widen them in
 * place. Copies are several times slower unless each 128 bytes land together. */
template <bool HAS_ROPE, bool IS_FP8>
class gatherer
{
  public:
    DEVICE gatherer(const attend_args &args, attend_shared &shared, key_range range)
        : args(args), shared(shared), range(range), first_page(args.batch.token_info[blockIdx.x].first_page)
    {
        look_up(0);
    }

    DEVICE void request(int tile)
    {
        if (tile >= range.n_tiles())
            return cp_async_commit();
        const uint8_t *rows[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            unsigned position = positions[i];
            rows[i] = args.cache.base +
                      args.batch.pages[first_page + position / KEYS] * args.cache.page_bytes +
                      position % KEYS * args.cache.row_bytes;
        }
        look_up(tile + 1);
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            copy_row(shared.stages[tile % N_STAGES], i, rows[i], tile * KEYS + place(i) < range.count);
        if constexpr (IS_FP8)
            cp_async_commit();
        else
            shared.filled[tile % N_STAGES].arrive_after_copies();
    }

    /* Completes a tile. It is called after the next tile has been requested. */
    DEVICE void finish(int tile)
    {
        if (!IS_FP8 || tile >= range.n_tiles())
            return;
        cp_async_wait<1>();
        warp_barrier();
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            widen_row(shared.stages[tile % N_STAGES], i);
        shared.filled[tile % N_STAGES].arrive();
    }

  private:
    static constexpr int ROWS = KEYS * 8 / PV_THREADS, N_SCALES = RANK / FP8_BLOCK;
    const attend_args &args;
    attend_shared &shared;
    key_range range;
    int first_page;
    int positions[ROWS]; /* in the next tile */

    static DEVICE int place(int i)
    {
        return threadIdx.x / 8 + KEYS / ROWS * i;
    }

    static DEVICE uint4 &piece_of(tile_memory &stage, int i, int panel, int piece)
    {
        return *reinterpret_cast<uint4 *>(stage.latents[panel] + swizzled_offset(place(i), piece));
    }

    DEVICE void look_up(int tile)
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            positions[i] = range.first + min(tile * KEYS + place(i), range.count - 1);
            if (!range.is_dense && range.count > 0)
                positions[i] = args.positions[(int64_t)blockIdx.x * args.max_selected + positions[i]];
        }
    }

    /* An absent row becomes zeros. */
    static DEVICE void copy_row(tile_memory &stage, int i, const uint8_t *row, bool is_present)
    {
        const uint8_t *own = row + threadIdx.x % 8 * 16;
        int offset = swizzled_offset(place(i), threadIdx.x % 8);
        if constexpr (IS_FP8) {
#pragma unroll
            for (int j = 0; j < N_SCALES; j++)
                cp_async(stage.latents[2 * j + 1] + offset, own + j * FP8_BLOCK, is_present);
            if (threadIdx.x % 8 == 0)
                cp_async(stage.latents[0] + offset, row + fp8_latent_scales_at(RANK), is_present);
        } else {
#pragma unroll
            for (int j = 0; j < LATENT_PANELS; j++)
                cp_async(stage.latents[j] + offset, own + j * SWIZZLE_BYTES, is_present);
        }
        if constexpr (HAS_ROPE)
            cp_async(stage.rotary + offset, own + (IS_FP8 ? fp8_latent_rope_at(RANK) : RANK * sizeof(bf16)),
                     is_present);
    }

    static DEVICE void widen_row(tile_memory &stage, int i)
    {
        /* Scales are exact in BF16, their upper halves. */
        uint4 words = piece_of(stage, i, 0, 0);
        const uint32_t scales[2] = {__byte_perm(words.x, words.y, 0x7632),
                                    __byte_perm(words.z, words.w, 0x7632)};
        /* Threads that fill odd panels start with the odd piece, which keeps banks apart. */
        int own = threadIdx.x % 8, odd = own / 4, first = own % 4 * 2 + odd;
        uint4 next = piece_of(stage, i, 1, own);
#pragma unroll
        for (int j = 0; j < N_SCALES; j++) {
            uint32_t scale = __byte_perm(scales[j / 2], 0, j % 2 ? 0x3232 : 0x1010);
            uint4 c = next;
            warp_barrier();
            if (j + 1 < N_SCALES)
                next = piece_of(stage, i, 2 * j + 3, own);
            piece_of(stage, i, 2 * j + odd, first) = widen_and_scale(odd ? c.z : c.x, odd ? c.w : c.y, scale);
            piece_of(stage, i, 2 * j + odd, first ^ 1) =
                widen_and_scale(odd ? c.x : c.z, odd ? c.y : c.w, scale);
        }
    }
};

/* ---- Scoring ---- */

constexpr int HELD_STEPS = RANK / 16 - 1;
typedef uint32_t latent_query[HELD_STEPS][4];

template <bool HAS_ROPE>
DEVICE void load_query(latent_query &query, const attend_args &args, attend_shared &shared)
{
    tile_memory &stage = shared.stages[N_STAGES - 1];
    int thread = threadIdx.x % WARPGROUP, piece = thread % 8;
    for (int i = thread / 8; i < HEADS; i += WARPGROUP / 8) {
        int head = blockIdx.z * HEADS + i, offset = swizzled_offset(i, piece);
        int64_t index = (int64_t)blockIdx.x * args.n_heads + min(head, args.n_heads - 1);
        const bf16 *latent = static_cast<const bf16 *>(args.q_latent) + index * RANK + 8 * piece;
#pragma unroll
        for (int j = 0; j < LATENT_PANELS; j++)
            cp_async(stage.latents[j] + offset, latent + j * PANEL_COLUMNS, head < args.n_heads);
        if constexpr (HAS_ROPE)
            cp_async(shared.rotary_query + offset,
                     static_cast<const bf16 *>(args.q_rope) + index * args.q_rope_stride + 8 * piece,
                     head < args.n_heads);
        if (piece >= 6)
            cp_async(shared.query_end.piece(i, piece - 6), latent + RANK - PANEL_COLUMNS,
                     head < args.n_heads);
    }
    cp_async_commit();
    cp_async_wait<0>();
    fence_proxy_async();
    named_barrier<QK_BARRIER, WARPGROUP>();
    int row = thread / LANES * 16 + thread % 16;
#pragma unroll
    for (int k = 0; k < HELD_STEPS; k++)
        ldmatrix(query[k], stage.latents[k / 4] + swizzled_offset(row, k % 4 * 2 + thread % LANES / 16));
    shared.query_taken.arrive();
}

/* The running softmax of a thread's two heads, in base 2. */
struct softmax_state {
    float peak[2] = {-INFINITY, -INFINITY};
    float total[2] = {}; /* over this thread's keys only */
};

template <bool HAS_ROPE>
DEVICE void score_tile(float (&scores)[KEYS / 2], const latent_query &query, attend_shared &shared, int tile,
                       bool releases_last)
{
    int stage = tile % N_STAGES;
    uint64_t keys = wgmma_descriptor(&shared.stages[stage]);
    auto key_columns = [&](int k) { return keys + k / 4 * (sizeof(panel) / 16) + k % 4 * 2; };
    wgmma_fence(scores);
#pragma unroll
    for (int k = 0; k < HELD_STEPS; k++)
        wgmma_bf16(scores, query[k], key_columns(k), k > 0);
    if (releases_last)
        shared.scored[(tile - 1) % N_STAGES].arrive();
    wgmma_bf16(scores, shared.query_end.describe(), key_columns(HELD_STEPS), true);
#pragma unroll
    for (int k = 0; HAS_ROPE && k < ROPE / 16; k++)
        wgmma_bf16(scores, wgmma_descriptor(shared.rotary_query) + 2 * k, key_columns(RANK / 16 + k), true);
    wgmma_commit();
    wgmma_wait<0>(scores);
    if constexpr (HAS_ROPE)
        named_barrier<QK_BARRIER, WARPGROUP>(); /* before any warp overwrites the rotary part */
}

DEVICE void publish_probabilities(attend_shared &shared, int stage, softmax_state &state,
                                  float (&scores)[KEYS / 2], int n_keys, float scale)
{
    if (n_keys < KEYS)
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            if (i / 4 * 8 + sums_column() + i % 2 >= n_keys)
                scores[i] = -INFINITY;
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
            *reinterpret_cast<uint32_t *>(shared.stages[stage].probabilities +
                                          swizzled_offset(sums_row(h), j) + 2 * sums_column()) =
                pack_bf16(low, high);
        }
        float factor = fast_exp2(state.peak[h] - peak);
        state.total[h] = state.total[h] * factor + total;
        state.peak[h] = peak;
        if (sums_column() == 0)
            shared.factors[stage][sums_row(h)] = factor;
    }
    fence_proxy_async();
}

/* The block's first head among all results. */
DEVICE int64_t first_result(const attend_params &p)
{
    return ((int64_t)blockIdx.x * p.n_splits + blockIdx.y) * p.args.n_heads + blockIdx.z * HEADS;
}

DEVICE int heads_left(const attend_params &p)
{
    return p.args.n_heads - blockIdx.z * HEADS;
}

/* A tile is handed to the PV warpgroups when the next tile's QK is nearly done, so that PV runs during that
 * tile's softmax, when the tensor cores would idle. With an FP8 cache PV is the slower side, and gets the
 * tile at once. */
template <bool HAS_ROPE, bool IS_FP8>
DEVICE void score(const attend_params &p, attend_shared &shared)
{
    key_range range = find_range(p);
    latent_query query;
    pdl_wait();
    load_query<HAS_ROPE>(query, p.args, shared);
    softmax_state state;
    for (int tile = 0; tile < range.n_tiles(); tile++) {
        float scores[KEYS / 2];
        shared.filled[tile % N_STAGES].wait_phase(tile / N_STAGES);
        fence_proxy_async();
        score_tile<HAS_ROPE>(scores, query, shared, tile, !IS_FP8 && tile > 0);
        publish_probabilities(shared, tile % N_STAGES, state, scores, range.count - tile * KEYS,
                              p.args.scale * (float)M_LOG2E);
        if (IS_FP8 || tile + 1 == range.n_tiles())
            shared.scored[tile % N_STAGES].arrive();
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float total = lanes_sum<4>(state.total[h]);
        if (sums_column() > 0)
            continue;
        shared.inverse_totals[sums_row(h)] = range.count ? 1 / total : 0;
        if (p.split_lse && sums_row(h) < heads_left(p))
            p.split_lse[first_result(p) + sums_row(h)] = state.peak[h] + __log2f(total);
    }
    named_barrier<QK_PV_BARRIER, THREADS>();
}

/* ---- Weighing ---- */

DEVICE void apply_factors(float (&sums)[RANK / 4], const float *factors)
{
    float upper = factors[sums_row(0)], lower = factors[sums_row(1)];
#pragma unroll
    for (int i = 0; i < RANK / 4; i++)
        sums[i] *= i % 4 < 2 ? upper : lower;
}

template <bool HAS_ROPE, bool IS_FP8>
DEVICE void weigh(const attend_params &p, attend_shared &shared, int half)
{
    key_range range = find_range(p);
    gatherer<HAS_ROPE, IS_FP8> gather(p.args, shared, range);
    gather.request(0);
    gather.request(1);
    gather.finish(0);
    pdl_wait();
    shared.query_taken.wait_phase(0);
    gather.request(2);
    gather.finish(1);

    float sums[RANK / 4] = {};
    for (int tile = 0; tile < range.n_tiles(); tile++) {
        int stage = tile % N_STAGES;
        shared.scored[stage].wait_phase(tile / N_STAGES);
        apply_factors(sums, shared.factors[stage]);
        uint64_t weights = wgmma_descriptor(shared.stages[stage].probabilities);
        uint64_t values =
            wgmma_descriptor(shared.stages[stage].latents[half * LATENT_PANELS / 2], sizeof(panel));
        wgmma_fence(sums);
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
            wgmma_bf16_transposed(sums, weights + 2 * k, values + k * SWIZZLE_BYTES, true);
        wgmma_commit();
        wgmma_wait<0>(sums);
        named_barrier<PV_BARRIER, PV_THREADS>();
        gather.request(tile + N_STAGES);
        gather.finish(tile + N_STAGES - 1);
    }

    named_barrier<QK_PV_BARRIER, THREADS>();
    apply_factors(sums, shared.inverse_totals);
    shared.buffers[threadIdx.x / LANES].store_bf16<RANK / 2>(
        p.results + first_result(p) * RANK + half * RANK / 2, RANK, sums, heads_left(p), RANK / 2);
}

template <bool HAS_ROPE, bool IS_FP8>
__global__ void __launch_bounds__(THREADS, 1) attend_listed(const __grid_constant__ attend_params p)
{
    auto &shared = aligned_shared<attend_shared>();
    if (threadIdx.x == 0)
        shared.query_taken.init(WARPGROUP);
    if (threadIdx.x < N_STAGES) {
        shared.filled[threadIdx.x].init(PV_THREADS);
        shared.scored[threadIdx.x].init(WARPGROUP);
    }
    __syncthreads();
    pdl_launch_dependents();
    if (!p.args.has_old_keys)
        pdl_wait();
    int warpgroup = uniform((int)threadIdx.x / WARPGROUP);
    if (warpgroup == 2) {
        take_registers<184>();
        score<HAS_ROPE, IS_FP8>(p, shared);
    } else {
        give_up_registers<160>();
        weigh<HAS_ROPE, IS_FP8>(p, shared, warpgroup);
    }
}

/* ---- Splits ---- */

/* A block for each token and head. A split without keys has a total of zero, and zeros as its result. The
 * lanes share out the splits' weights, and all of a thread's loads are in flight at once. */
template <int N_SPLITS>
__global__ void __launch_bounds__(MERGE_THREADS) merge_splits(const __grid_constant__ attend_params p)
{
    int64_t n_heads = p.args.n_heads, first = blockIdx.x * p.n_splits * n_heads + blockIdx.y;
    int lane = threadIdx.x % LANES;
    pdl_launch_dependents();
    pdl_wait();
    auto lse = [&](int split) {
        return split < p.n_splits ? p.split_lse[first + split * n_heads] : -INFINITY;
    };
    float weights[] = {lse(lane), lse(LANES + lane)};
    uint2 values[N_SPLITS] = {};
#pragma unroll
    for (int split = 0; split < N_SPLITS; split++)
        if (split < p.n_splits)
            values[split] =
                reinterpret_cast<const uint2 *>(p.results + (first + split * n_heads) * RANK)[threadIdx.x];
    float peak = fmaxf(lanes_max(fmaxf(weights[0], weights[1])), -FLT_MAX);
    for (float &weight : weights)
        weight = fast_exp2(weight - peak);
    float total = lanes_sum(weights[0] + weights[1]), sums[4] = {};
#pragma unroll
    for (int split = 0; split < N_SPLITS; split++) {
        float weight = shuffle(weights[split / LANES], split % LANES);
        sums[0] += weight * low_bf16(values[split].x), sums[1] += weight * high_bf16(values[split].x);
        sums[2] += weight * low_bf16(values[split].y), sums[3] += weight * high_bf16(values[split].y);
    }
    float factor = total == 0 ? 0 : 1 / total;
    bf16 *out = static_cast<bf16 *>(p.args.out) + (blockIdx.x * n_heads + blockIdx.y) * RANK;
    reinterpret_cast<uint2 *>(out)[threadIdx.x] = make_uint2(pack_bf16(sums[0] * factor, sums[1] * factor),
                                                             pack_bf16(sums[2] * factor, sums[3] * factor));
}

/* Chooses the number of splits that finishes first, given that starting and ending a block cost about two
 * tiles. A list whose log-sum-exp is wanted stays whole, since merge_splits() does not report one. */
int choose_splits(const attend_args &args, const op_context *context)
{
    if (args.has_lse)
        return 1;
    if (context->role != NO_ROLE)
        return context->role == ROLE_PREFILL ? 1 : FEW_SPLITS;
    int n_sms = context->device->n_sms;
    int n_tiles = CEIL_DIV(MIN(args.max_selected, args.batch.max_length), KEYS);
    int n_lists = args.batch.n_tokens * CEIL_DIV(args.n_heads, HEADS), best = 1;
    auto cost = [&](int n) { return CEIL_DIV(n_lists * n, n_sms) * (CEIL_DIV(n_tiles, n) + 2); };
    for (int n = 2; n <= MAX_SPLITS && n_lists * n <= MAX_SPLIT_WAVES * n_sms; n++)
        if (cost(n) < cost(best))
            best = n;
    return best;
}

attend_params carve(scratch_carver &scratch, const attend_args &args, const op_context *context)
{
    size_t heads_limit = (size_t)MAX_SPLIT_WAVES * context->device->n_sms * MIN(args.n_heads, HEADS);
    if (context->role == ROLE_DECODE)
        heads_limit = (size_t)args.batch.n_tokens * FEW_SPLITS * args.n_heads;
    return {args, choose_splits(args, context), scratch.take<bf16>(heads_limit * RANK),
            scratch.take<float>(heads_limit)};
}

size_t scratch_bytes(const void *args, const op_context *context)
{
    scratch_carver scratch;
    carve(scratch, *static_cast<const attend_args *>(args), context);
    return scratch.n_bytes;
}

template <bool HAS_ROPE>
void launch_attention(const attend_params &p, const op_context *context)
{
    dim3 grid(p.args.batch.n_tokens, p.n_splits, CEIL_DIV(p.args.n_heads, HEADS));
    launch(p.args.cache.is_fp8 ? attend_listed<HAS_ROPE, true> : attend_listed<HAS_ROPE, false>,
           {grid, THREADS, sizeof(attend_shared)}, p, context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    attend_params p = carve(scratch, args, context);
    if (p.n_splits == 1)
        p.results = static_cast<bf16 *>(args.out), p.split_lse = args.has_lse ? args.lse : nullptr;
    if (args.rope_width)
        launch_attention<true>(p, context);
    else
        launch_attention<false>(p, context);
    if (p.n_splits > 1)
        launch(p.n_splits <= FEW_SPLITS ? merge_splits<FEW_SPLITS> : merge_splits<MAX_SPLITS>,
               {dim3(args.batch.n_tokens, args.n_heads), MERGE_THREADS}, p, context);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    if (args.kv_rank != RANK || (args.rope_width != 0 && args.rope_width != ROPE))
        return "it takes a latent of 512 with a rotary part of 0 or 64";
    if (args.rope_width && args.q_rope_stride % 8)
        return "query heads must start on 16 bytes";
    if (args.cache.rows_per_page != PAGE_TOKENS)
        return "it needs pages of 64 tokens";
    return require_wgmma(context);
}

} // namespace

extern const kernel hopper_attend_wgmma = {OP_ATTEND,          "hopper/wgmma", 10,
                                           unsupported_reason, scratch_bytes,  run};
