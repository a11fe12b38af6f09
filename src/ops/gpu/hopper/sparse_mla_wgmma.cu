/* Sparse MLA, the operation `attend`. Limit: gathering the KV cache through L2, then tensor cores; for one
 * token, latency.
 *
 * All heads read the same cache rows, so a block takes 64 heads of one query as the rows of its GEMMs, and 64
 * cache rows at a time as a tile. The QK warpgroup scores a tile, while two PV warpgroups each accumulate
 * half of the latent's columns for the tile before, and gather the tile after. The QK warpgroup keeps the
 * query in registers, which leaves shared memory for a third tile and halves its reads from shared memory.
 *
 * While a query selects every token, a tile is simply a page, and the list of positions is not read. */
#include "ops/gpu/hopper/sparse_mla.cuh"
#include "ops/gpu/hopper/wgmma.cuh"

namespace
{

constexpr int THREADS = 3 * WARPGROUP, PV_THREADS = 2 * WARPGROUP;
constexpr int HEADS = MAX_BLOCK_HEADS, KEYS = PAGE_TOKENS;
constexpr int PANEL_COLUMNS = SWIZZLE_BYTES / sizeof(bf16), LATENT_PANELS = RANK / PANEL_COLUMNS;
constexpr int N_STAGES = 3;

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
    attend_params p = plan_splits(args, HEADS, context);
    if (args.rope_width)
        launch_attention<true>(p, context);
    else
        launch_attention<false>(p, context);
    merge_splits(p, context);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    const char *reason = unsupported_latents(args);
    return reason ? reason : require_wgmma(context);
}

} // namespace

extern const kernel hopper_attend_wgmma = {OP_ATTEND,          "hopper/wgmma",       10,
                                           unsupported_reason, splits_scratch_bytes, run};
