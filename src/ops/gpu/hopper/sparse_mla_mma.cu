/* Sparse MLA, the operation `attend`, on GPUs without wgmma. Limit: the bandwidth of shared memory, and
 * tensor cores; with few heads, gathering the KV cache; for one token, latency.
 *
 * A block takes up to 64 heads of one query, and gathers 16 cache rows at a time as a tile. The query and the
 * sums stay in registers, which leaves 99 KB of shared memory room for five tiles. For QK, a warp has 16
 * heads and a part of the channels. For PV it has all the heads and fewer channels, and so loads less.
 *
 * Between two barriers, every warp runs PV for one tile, the softmax for the next, and QK for the one after
 * that. None of the three waits for another, so the tensor cores stay busy during the softmax. Two more tiles
 * are being gathered meanwhile. */
#include "ops/gpu/hopper/mbarrier.cuh"
#include "ops/gpu/hopper/sparse_mla.cuh"

namespace
{

constexpr int KEYS = 16, N_STAGES = 5;
constexpr int SEGMENT_BYTES = 128, LATENT_SEGMENTS = RANK * sizeof(bf16) / SEGMENT_BYTES;
constexpr int LATENT_PIECES = RANK / 8; /* of 16 bytes */
/* A row's last segment has its rotary part. Once a tile is scored, its probabilities replace those,
 * with one of ldmatrix's 8 x 8 matrices in each row. */
constexpr int ROPE_AT = LATENT_SEGMENTS * SEGMENT_BYTES, ROW_BYTES = ROPE_AT + SEGMENT_BYTES;
constexpr int STAGE_BYTES = KEYS * ROW_BYTES;

/* Scores are in bits, and are measured from a reference that moves only when one exceeds it by this much.
 * That is rare after the first tile, and so is rescaling the sums. */
constexpr float MAX_EXCESS = 8;
/* Finite, so that a head that has met no row yet rescales by exp(0). */
constexpr float NO_SCORE = -1e30F;

/* The warps of a tile of 16 heads split the channels of QK into PARTS. The first two of them each run the
 * softmax of 8 heads. */
template <int N_HEAD_TILES, int N_PARTS>
struct block_shape {
    static constexpr int HEAD_TILES = N_HEAD_TILES, PARTS = N_PARTS;
    static constexpr int HEADS = 16 * HEAD_TILES, WARPS = HEAD_TILES * PARTS, THREADS = WARPS * LANES;
    static constexpr int PV_PIECES = LATENT_PIECES / WARPS;
    static constexpr int QK_STEPS = 2 * LATENT_SEGMENTS / PARTS; /* of 32 channels */
};

/* A block's part of its token's list. */
struct key_list {
    const int32_t *positions, *pages;
    int32_t n_keys;
};

/* What passes from one phase of a tile to the next has a copy for even tiles and one for odd. */
template <typename Shape>
struct attend_shared {
    uint8_t stages[N_STAGES * STAGE_BYTES];
    float4 scores[2][Shape::HEAD_TILES][2][Shape::PARTS - 1]
                 [LANES]; /* for each softmax warp, from the others */
    float factors[2][Shape::HEADS];
    key_list list; /* for which the main loop has no registers */
};

/* The same value, kept in a register. The assembler would otherwise derive whatever depends on the thread's
 * index again in each turn of a loop. The whole warp calls it. */
DEVICE int pinned(int value)
{
    return shuffle(value, (int)(threadIdx.x % LANES));
}

struct thread_place {
    unsigned lane = pinned((int)(threadIdx.x % LANES)), warp = uniform(threadIdx.x / LANES);
};

/* A 16-byte piece's place in a stage. */
DEVICE int offset_of(int row, int piece)
{
    return row * ROW_BYTES + (piece ^ bank_swizzle(row)) * 16;
}

/* The first of a piece's channels. FP8 codes are widened in place by the thread that copied them, which puts
 * the two halves of its 16 codes one segment apart. */
template <bool IS_FP8>
DEVICE int channel_of(int piece)
{
    return 8 * (IS_FP8 ? piece / 16 * 16 + piece % 8 * 2 + piece / 8 % 2 : piece);
}

/* A thread's share of filling the stages: a piece of some segments of one row.
 *
 * Finding a row takes two dependent loads, which together take longer than a tile does. So the threads of a
 * row each look it up for a different tile of a batch, and the positions load a batch ahead. */
template <int THREADS, bool HAS_ROPE, bool IS_FP8>
class gatherer : public thread_place
{
  public:
    static constexpr int ROW_THREADS = THREADS / KEYS, BATCH = ROW_THREADS;

    DEVICE gatherer(thread_place me, const paged_view &cache, const key_list &list)
        : thread_place(me), cache(cache)
    {
        load_position(list, 0);
        start_batch(list, 0);
    }

    /* Comes before the requests for a later batch's tiles. */
    DEVICE void start_batch(const key_list &list, int first_tile)
    {
        batch_row = position == ABSENT ? ABSENT
                                       : list.pages[(unsigned)position / PAGE_TOKENS] * PAGE_TOKENS +
                                             (position & (PAGE_TOKENS - 1));
        load_position(list, first_tile + BATCH);
    }

    /* An absent row becomes zeros. FP8 codes land in the odd segments, and their scales in the first. */
    DEVICE void request(uint8_t *stage, int tile) const
    {
        int row = shuffle(batch_row, lane / BATCH * BATCH + (tile & (BATCH - 1)));
        bool is_present = row != ABSENT;
        const uint8_t *own = cache.base + lane % ROW_THREADS * 16 +
                             (uint64_t)((unsigned)row / PAGE_TOKENS) * cache.page_bytes +
                             (uint64_t)((unsigned)row % PAGE_TOKENS) * (unsigned)cache.row_bytes;
#pragma unroll
        for (int i = 0; i < (IS_FP8 ? CODE_COPIES : 2 * CODE_COPIES); i++)
            cp_async(own_piece(stage, i) + IS_FP8 * SEGMENT_BYTES, own + i * SEGMENTS_AT_ONCE * SEGMENT_BYTES,
                     is_present);
        if (IS_FP8 && lane % ROW_THREADS == 0)
            cp_async(own_piece(stage, 0), own + fp8_latent_scales_at(RANK), is_present);
        if (HAS_ROPE && own_segment(0) == 0)
            cp_async(own_piece(stage, 0) + ROPE_AT, own + (IS_FP8 ? fp8_latent_rope_at(RANK) : ROPE_AT),
                     is_present);
        cp_async_commit();
    }

    /* Completes the tile after which so many have been requested. A barrier must follow. */
    template <int N_LATER>
    DEVICE void finish(uint8_t *stage) const
    {
        cp_async_wait<N_LATER>();
        if constexpr (IS_FP8) {
            warp_barrier();
            /* Scales are exact in BF16, their upper halves. */
            int row_start = (own_offset ^ lane % 8 * 16) - own_segment(0) * 2 * SEGMENT_BYTES;
            const auto *scales = reinterpret_cast<const uint32_t *>(stage + row_start) + own_segment(0);
            uint32_t own_scales[CODE_COPIES];
#pragma unroll
            for (int i = 0; i < CODE_COPIES; i++)
                own_scales[i] = __byte_perm(scales[i * SEGMENTS_AT_ONCE], 0, 0x3232);
            warp_barrier();
#pragma unroll
            for (int i = 0; i < CODE_COPIES; i++) {
                auto *values = reinterpret_cast<uint4 *>(own_piece(stage, i));
                uint4 codes = values[SEGMENT_BYTES / 16];
                values[0] = widen_and_scale(codes.x, codes.y, own_scales[i]);
                values[SEGMENT_BYTES / 16] = widen_and_scale(codes.z, codes.w, own_scales[i]);
            }
        }
    }

  private:
    static constexpr int SEGMENTS_AT_ONCE = ROW_THREADS / 8,
                         CODE_COPIES = RANK / FP8_BLOCK / SEGMENTS_AT_ONCE;
    static constexpr int ABSENT = -1;
    const paged_view &cache;
    /* In a stage, of the thread's first piece. */
    int own_offset =
        pinned(offset_of(own_row(), lane % 8) + own_segment(0) * (IS_FP8 ? 2 : 1) * SEGMENT_BYTES);
    int batch_row; /* in this thread's tile of the batch, counted through all pages */
    int position;  /* for the next batch */

    DEVICE int own_row() const
    {
        return (int)((warp * LANES + lane) / ROW_THREADS);
    }

    DEVICE int own_segment(int i) const
    {
        return i * SEGMENTS_AT_ONCE + (int)(lane % ROW_THREADS / 8);
    }

    DEVICE uint8_t *own_piece(uint8_t *stage, int i) const
    {
        return stage + own_offset + i * SEGMENTS_AT_ONCE * (IS_FP8 ? 2 : 1) * SEGMENT_BYTES;
    }

    DEVICE void load_position(const key_list &list, int first_tile)
    {
        int place = (first_tile + (int)(lane % BATCH)) * KEYS + own_row();
        position = place < list.n_keys ? list.positions[place] : ABSENT;
    }
};

/* QK and the softmax. A dot product does not depend on the order of its terms, so a lane takes eight
 * consecutive channels of both operands in one load. */
template <typename Shape, bool HAS_ROPE, bool IS_FP8>
class scorer : public thread_place
{
  public:
    float reference = NO_SCORE, total = 0; /* of this lane's head; the total is over this lane's keys */

    DEVICE bool has_softmax() const
    {
        return Shape::PARTS == 2 || part() < 2;
    }

    /* Among the block's heads. It is the upper row of the lane's operand, and the lower is 8 away. */
    DEVICE int own_head() const
    {
        return head_tile() * 16 + part() % 2 * 8 + lane / 4;
    }

    DEVICE scorer(thread_place me, const attend_args &args) : thread_place(me)
    {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            int head = min((int)blockIdx.z * Shape::HEADS + (own_head() ^ 8 * h), args.n_heads - 1);
            int64_t index = (int64_t)blockIdx.x * args.n_heads + head;
#pragma unroll
            for (int step = 0; step < N_STEPS; step++) {
                const bf16 *from = step < Shape::QK_STEPS
                                       ? static_cast<const bf16 *>(args.q_latent) + index * RANK +
                                             channel_of<IS_FP8>(8 * segment_of(step) + own_piece())
                                       : static_cast<const bf16 *>(args.q_rope) + index * args.q_rope_stride +
                                             8 * own_piece();
                /* Two parts cover the rotary channels. */
                uint4 values = load_16_bytes_if(step < Shape::QK_STEPS || has_softmax(), from);
                query[step][0][h] = values.x, query[step][0][h + 2] = values.y;
                query[step][1][h] = values.z, query[step][1][h + 2] = values.w;
            }
        }
    }

    /* Scores a tile, over the warp's channels. */
    DEVICE void score(float (&scores)[2][4], const uint8_t *stage) const
    {
#pragma unroll
        for (int i = 0; i < 2 * N_STEPS; i++) {
            int step = i / 2, half = i % 2;
            uint4 key = *reinterpret_cast<const uint4 *>(
                stage + keys_offset + segment_of(step) * SEGMENT_BYTES + half * 8 * ROW_BYTES);
            mma_bf16(scores[half], query[step][0], key.x, key.y);
            mma_bf16(scores[half], query[step][1], key.z, key.w);
        }
    }

    /* Keeps the scores of the warp's own heads, and sends the others to their warps. */
    DEVICE void share(const float (&scores)[2][4], attend_shared<Shape> &shared, int side)
    {
        auto &slots = shared.scores[side][head_tile()];
        int slot = Shape::PARTS == 2 ? 0 : max(part() - 1, 0);
        own_scores = make_float4(scores[0][0], scores[0][1], scores[1][0], scores[1][1]);
        slots[part() % 2 ^ 1][slot][lane] =
            make_float4(scores[0][2], scores[0][3], scores[1][2], scores[1][3]);
        if (!has_softmax())
            slots[part() % 2][slot][lane] = own_scores;
    }

    /* Drops the keys from n_keys on from the tile that was scored last. */
    DEVICE void mask(int n_keys)
    {
        int n_own = n_keys - (int)lane % 4 * 2;
        own_scores = make_float4(0 < n_own ? own_scores.x : -INFINITY, 1 < n_own ? own_scores.y : -INFINITY,
                                 8 < n_own ? own_scores.z : -INFINITY, 9 < n_own ? own_scores.w : -INFINITY);
    }

    /* Stores a tile's probabilities, and the factor for the sums before it. Returns whether that is not 1.
     * Warps without a softmax go through it too, since a branch would keep it from overlapping the MMAs. */
    DEVICE bool softmax(attend_shared<Shape> &shared, uint8_t *stage, int side, float scale)
    {
        float scores[4] = {own_scores.x, own_scores.y, own_scores.z, own_scores.w};
#pragma unroll
        for (int slot = 0; slot < Shape::PARTS - 1; slot++) {
            float4 term = shared.scores[side][head_tile()][part() % 2][slot][lane];
            scores[0] += term.x, scores[1] += term.y, scores[2] += term.z, scores[3] += term.w;
        }
        float top = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])) * scale;
        top = lanes_max<4>(top);
        bool has_moved = top > reference + MAX_EXCESS;
        float factor = has_moved ? fast_exp2(reference - top) : 1;
        reference = has_moved ? top : reference;
        total *= factor;
        if (has_softmax() && lane % 4 == 0)
            shared.factors[side][own_head()] = factor;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t pair = pack_bf16(fast_exp2(scores[2 * half] * scale - reference),
                                      fast_exp2(scores[2 * half + 1] * scale - reference));
            /* The total is of the rounded values, so the rounding of a dominant one cancels. */
            total += low_bf16(pair) + high_bf16(pair);
            if (has_softmax())
                reinterpret_cast<uint32_t *>(stage + ROPE_AT +
                                             (4 * head_tile() + 2 * half + part()) * ROW_BYTES)[lane] = pair;
        }
        return has_moved && has_softmax();
    }

  private:
    static constexpr int N_STEPS = Shape::QK_STEPS + HAS_ROPE;
    uint32_t query[N_STEPS][2][4];
    float4 own_scores;
    int keys_offset = pinned(offset_of(lane / 4, own_piece()));

    DEVICE int head_tile() const
    {
        return warp / Shape::PARTS;
    }

    DEVICE int part() const
    {
        return warp % Shape::PARTS;
    }

    /* A warp takes one half of each of its segments. */
    DEVICE int own_piece() const
    {
        return part() % 2 * 4 + lane % 4;
    }

    DEVICE int segment_of(int step) const
    {
        return step < Shape::QK_STEPS ? part() / 2 * Shape::QK_STEPS + step : LATENT_SEGMENTS;
    }
};

/* PV. The warps take turns along a row's pieces. */
template <typename Shape>
class accumulator : public thread_place
{
  public:
    typedef uint32_t probabilities[Shape::HEAD_TILES][4];

    DEVICE explicit accumulator(thread_place me) : thread_place(me)
    {
    }

    DEVICE void rescale(const float *factors)
    {
#pragma unroll
        for (int row = 0; row < 2 * Shape::HEAD_TILES; row++) {
            float factor = factors[head_of(row)];
#pragma unroll
            for (int i = 0; i < 2 * Shape::PV_PIECES; i++)
                sums[row / 2][i / 2][row % 2 * 2 + i % 2] *= factor;
        }
    }

    DEVICE void load(probabilities &to, const uint8_t *stage) const
    {
#pragma unroll
        for (int i = 0; i < Shape::HEAD_TILES; i++)
            ldmatrix(to[i], stage + ROPE_AT + (4 * i + lane / 8) * ROW_BYTES + lane % 8 * 16);
    }

    DEVICE void add(const probabilities &weights, const uint8_t *stage)
    {
#pragma unroll
        for (int piece = 0; piece < Shape::PV_PIECES; piece += 2) {
            uint32_t values[4];
            ldmatrix_transposed(values, stage + values_offset + piece * Shape::WARPS * 16);
#pragma unroll
            for (int i = 0; i < 2 * Shape::HEAD_TILES; i++)
                mma_bf16(sums[i / 2][piece + i % 2], weights[i / 2], values[i % 2 * 2],
                         values[i % 2 * 2 + 1]);
        }
    }

    /* Writes the sums in BF16, with a row of the stages for each head. */
    DEVICE void store(uint8_t *stages) const
    {
#pragma unroll
        for (int row = 0; row < 2 * Shape::HEAD_TILES; row++)
#pragma unroll
            for (int i = 0; i < Shape::PV_PIECES; i++) {
                const float *pair = sums[row / 2][i] + row % 2 * 2;
                reinterpret_cast<uint32_t *>(stages + offset_of(head_of(row), piece_of(i)))[lane % 4] =
                    pack_bf16(pair[0], pair[1]);
            }
    }

  private:
    float sums[Shape::HEAD_TILES][Shape::PV_PIECES][4] = {};
    int values_offset = pinned(offset_of(lane % 16, piece_of(lane / 16)));

    DEVICE int head_of(int row) const
    {
        return row * 8 + lane / 4;
    }

    DEVICE int piece_of(int i) const
    {
        return i * Shape::WARPS + warp;
    }
};

DEVICE key_list find_list(const attend_params &p)
{
    int n_listed = p.args.counts[blockIdx.x], each = ROUND_UP(CEIL_DIV(n_listed, p.n_splits), KEYS);
    int first = (int)blockIdx.y * each;
    return {.positions = p.args.positions + ((int64_t)blockIdx.x * p.args.max_selected + first),
            .pages = p.args.batch.pages + p.args.batch.token_info[blockIdx.x].first_page,
            .n_keys = min(each, n_listed - first)};
}

/* The block's first head among all results. */
template <typename Shape>
DEVICE int64_t first_result(const attend_params &p)
{
    return ((int64_t)blockIdx.x * p.n_splits + blockIdx.y) * p.args.n_heads + blockIdx.z * Shape::HEADS;
}

/* The results pass through the stages, so that they are stored in whole lines. */
template <typename Shape, bool HAS_ROPE, bool IS_FP8>
DEVICE void store_results(const attend_params &p, attend_shared<Shape> &shared,
                          const scorer<Shape, HAS_ROPE, IS_FP8> &qk, accumulator<Shape> &pv)
{
    int n_heads = min(p.args.n_heads - (int)blockIdx.z * Shape::HEADS, Shape::HEADS);
    float total = lanes_sum<4>(qk.total);
    if (qk.has_softmax() && threadIdx.x % 4 == 0) {
        shared.factors[0][qk.own_head()] = total == 0 ? 0 : __fdividef(1, total);
        if (p.split_lse && qk.own_head() < n_heads)
            p.split_lse[first_result<Shape>(p) + qk.own_head()] = qk.reference + log2f(total);
    }
    cp_async_wait<0>();
    __syncthreads();
    pv.rescale(shared.factors[0]);
    pv.store(shared.stages);
    __syncthreads();
    int piece = (int)(threadIdx.x % LATENT_PIECES);
    bf16 *out = p.results + first_result<Shape>(p) * RANK + channel_of<IS_FP8>(piece);
    for (int head = (int)(threadIdx.x / LATENT_PIECES); head < n_heads;
         head += Shape::THREADS / LATENT_PIECES)
        *reinterpret_cast<uint4 *>(out + head * RANK) =
            *reinterpret_cast<const uint4 *>(shared.stages + offset_of(head, piece));
}

template <typename Shape, bool HAS_ROPE, bool IS_FP8>
__global__ void __launch_bounds__(Shape::THREADS, 1) attend_listed(const __grid_constant__ attend_params p)
{
    auto &shared = *shared_memory<attend_shared<Shape>>();
    const float scale = p.args.scale * (float)M_LOG2E;
    pdl_launch_dependents();
    pdl_wait();
    const key_list list = find_list(p);
    const int n_keys = uniform(list.n_keys);
    if (threadIdx.x == 0)
        shared.list = list;
    thread_place me;
    scorer<Shape, HAS_ROPE, IS_FP8> qk(me, p.args);
    gatherer<Shape::THREADS, HAS_ROPE, IS_FP8> gather(me, p.args.cache, list);
#pragma unroll
    for (int tile = 0; tile < N_STAGES - 1; tile++)
        gather.request(shared.stages + tile * STAGE_BYTES, tile);
    accumulator<Shape> pv(me);

    int oldest = 0; /* the offset of PV's stage */
    auto stage = [&](int ahead) {
        int offset = oldest + ahead * STAGE_BYTES;
        return shared.stages + (offset < N_STAGES * STAGE_BYTES ? offset : offset - N_STAGES * STAGE_BYTES);
    };
    gather.template finish<3>(stage(0));
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < 2; tile++) {
        float scores[2][4] = {};
        qk.score(scores, stage(tile));
        if (tile == 1) {
            qk.mask(n_keys);
            qk.softmax(shared, stage(0), 0, scale);
        }
        qk.share(scores, shared, tile);
        if (tile == 0)
            gather.template finish<2>(stage(1));
        else
            gather.template finish<1>(stage(2));
        __syncthreads();
    }

    /* Tiles past the end hold zeros, and are masked. */
#pragma unroll 1
    for (int tile = 0, has_moved = 0; tile * KEYS < n_keys; tile++) {
        int side = tile & 1, n_later_keys = n_keys - (tile + 1) * KEYS;
        bool starts_batch = (tile + 4) % gather.BATCH == 0;
        /* The rare work is all behind one branch. */
        if (has_moved | starts_batch | (n_later_keys < KEYS)) {
            if (has_moved)
                pv.rescale(shared.factors[side]);
            if (starts_batch)
                gather.start_batch(shared.list, tile + 4);
            qk.mask(n_later_keys);
        }
        /* In this order, PV's last MMAs can run while the warps meet at the barrier. */
        float scores[2][4] = {};
        qk.score(scores, stage(2));
        /* Each type of cache has the order in which no architecture that runs it spills registers. */
        typename accumulator<Shape>::probabilities weights;
        if (IS_FP8)
            pv.load(weights, stage(0));
        has_moved = qk.softmax(shared, stage(1), side ^ 1, scale);
        if (!IS_FP8)
            pv.load(weights, stage(0));
        qk.share(scores, shared, side);
        gather.request(stage(4), tile + 4);
        pv.add(weights, stage(0));
        gather.template finish<1>(stage(3));
        oldest = (int)(stage(1) - shared.stages);
        /* This leaves the lane's number as it is. The compiler would otherwise compute all that depends on it
         * before the loop, and spill some of it. */
        gather.lane = qk.lane = pv.lane = shuffle(qk.lane, qk.lane);
        has_moved = __syncthreads_or(has_moved);
    }
    store_results(p, shared, qk, pv);
}

template <typename Shape>
void launch_blocks(const attend_args &args, const op_context *context)
{
    static_assert(sizeof(attend_shared<Shape>) <= 99 << 10);
    void (*const kernels[2][2])(attend_params) = {
        {attend_listed<Shape, false, false>, attend_listed<Shape, false, true>},
        {attend_listed<Shape, true, false>, attend_listed<Shape, true, true>}};
    attend_params p = plan_splits(args, Shape::HEADS, context);
    dim3 grid(args.batch.n_tokens, p.n_splits, CEIL_DIV(args.n_heads, Shape::HEADS));
    launch(kernels[args.rope_width > 0][args.cache.is_fp8],
           {grid, Shape::THREADS, sizeof(attend_shared<Shape>)}, p, context);
    merge_splits(p, context);
}

/* A few queries get more blocks of fewer heads, which finish sooner. */
void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    int n_pages = CEIL_DIV(MIN(args.max_selected, args.batch.max_length), PAGE_TOKENS);
    bool fills_the_gpu = (int64_t)args.batch.n_tokens * n_pages >= context->device->n_sms;
    if (args.n_heads <= 16 || !is_large_m(fills_the_gpu, context))
        launch_blocks<block_shape<1, 4>>(args, context);
    else
        launch_blocks<block_shape<4, 2>>(args, context);
}

/* A long prefill with few heads is bound by gathering. The portable kernel has two blocks on each SM, and is
 * up to a tenth faster there. */
const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const attend_args *>(untyped);
    if (context->role == NO_ROLE && args.n_heads <= 16 && args.batch.n_tokens > 1024)
        return "the batch has too many tokens for so few heads";
    const char *reason = unsupported_latents(args);
    return reason ? reason : require_mma_sync(context);
}

} // namespace

extern const kernel hopper_attend_mma = {OP_ATTEND,          "hopper/mma",         5,
                                         unsupported_reason, splits_scratch_bytes, run};
