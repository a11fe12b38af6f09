/* The indexer's logits: the sum over heads of weight * relu(query . key).
 *
 * A warp keeps 32 heads of a token in registers, and reads keys straight into registers too, a tile ahead of
 * the one that it multiplies. It needs no shared memory and no barrier.
 *
 * Decode tokens are bound by key bandwidth. Their tiles are dealt evenly to a fixed number of warps, whatever
 * the rows' lengths. Prefill tokens are bound by the matrix units and by L1, through which the warps of a
 * block, on neighbouring tokens, share the same keys. */
#include "ops/gpu/portable/fp8.cuh"
#include "ops/gpu/portable/indexer.cuh"

namespace portable
{
namespace
{

constexpr int WARPS = 8, THREADS = WARPS * LANES;
constexpr int HEAD_TILES = 2;
constexpr int LANE_VECTORS = MAX_KEY_WIDTH / 8 / 4; /* of 8 channels, in a lane's quarter of a row */
constexpr int MIN_SPLIT_KEYS = 256;                 /* to pay for loading a row's queries */
constexpr int PREFILL_BLOCKS_PER_SM = 4;

/* Queries and keys agree on which channels a lane takes: those of whole 16-byte loads of keys. */
template <bool IS_FP8>
DEVICE int channel_of(int vector)
{
    return IS_FP8 ? (vector / 2 * 4 + tile_quarter()) * 16 + vector % 2 * 8
                  : (vector * 4 + tile_quarter()) * 8;
}

/* 16 rows of MAX_KEY_WIDTH channels. */
struct row_tiles {
    tile tiles[2 * LANE_VECTORS];

    DEVICE void set(int r, int vector, uint4 values)
    {
        tiles[2 * vector].pairs[r][0] = values.x, tiles[2 * vector].pairs[r][1] = values.y;
        tiles[2 * vector + 1].pairs[r][0] = values.z, tiles[2 * vector + 1].pairs[r][1] = values.w;
    }
};

/* A tile of keys, as the cache holds them. */
template <bool IS_FP8>
struct cached_keys {
    static constexpr int LOADS = IS_FP8 ? LANE_VECTORS / 2 : LANE_VECTORS;

    uint4 loaded[LANE_ROWS][LOADS];
    float scales[LANE_ROWS];

    /* Keys from `end` on repeat the one before it. */
    DEVICE void load(const select_pass &pass, const int32_t *pages, int first, int end)
    {
        const paged_view &cache = pass.args.cache;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            int key = min(first + tile_row(r), end - 1), in_page = key & (cache.rows_per_page - 1);
            int page = pages[key >> pass.page_shift];
            const uint8_t *row = cache.base + page * cache.page_bytes + in_page * cache.row_bytes;
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                int channel = channel_of<IS_FP8>(IS_FP8 ? 2 * i : i);
                loaded[r][i] = load_16_bytes_if(channel < pass.args.width, row + channel * (IS_FP8 ? 1 : 2));
            }
            scales[r] = IS_FP8 ? fp8_page_scales(cache, page)[in_page] : 1.0F;
        }
    }

    /* The keys in BF16, without their scales. */
    DEVICE row_tiles widened() const
    {
        row_tiles keys;
#pragma unroll
        for (int i = 0; i < LANE_ROWS * LANE_VECTORS; i++) {
            int r = i / LANE_VECTORS, vector = i % LANE_VECTORS;
            const uint4 &v = loaded[r][IS_FP8 ? vector / 2 : vector];
            keys.set(r, vector,
                     !IS_FP8      ? v
                     : vector % 2 ? widen_fp8(v.z, v.w, 1.0F)
                                  : widen_fp8(v.x, v.y, 1.0F));
        }
        return keys;
    }
};

/* Heads beyond the last are zeros. */
template <bool IS_FP8>
struct head_group {
    row_tiles queries[HEAD_TILES];
    float weights[HEAD_TILES][4]; /* of the lane's columns of a product */

    DEVICE head_group(const select_args &args, int64_t row, int first_head)
    {
        const bf16 *of_row = static_cast<const bf16 *>(args.queries) + row * args.n_heads * args.width;
#pragma unroll
        for (int h = 0; h < HEAD_TILES; h++) {
#pragma unroll
            for (int i = 0; i < LANE_ROWS * LANE_VECTORS; i++) {
                int r = i / LANE_VECTORS, vector = i % LANE_VECTORS;
                int head = first_head + h * TILE + tile_row(r), channel = channel_of<IS_FP8>(vector);
                queries[h].set(r, vector,
                               load_16_bytes_if(head < args.n_heads && channel < args.width,
                                                of_row + head * args.width + channel));
            }
#pragma unroll
            for (int c = 0; c < 4; c++) {
                int head = first_head + h * TILE + tile_column(c);
                weights[h][c] = head < args.n_heads ? args.weights[row * args.n_heads + head] : 0.0F;
            }
        }
    }

    DEVICE void score(float (&scores)[LANE_ROWS], const cached_keys<IS_FP8> &cached) const
    {
        row_tiles keys = cached.widened();
        tile_sums products[HEAD_TILES] = {};
#pragma unroll
        for (int i = 0; i < 2 * LANE_VECTORS; i++)
#pragma unroll
            for (int h = 0; h < HEAD_TILES; h++)
                multiply_tiles(products[h], keys.tiles[i], queries[h].tiles[i]);
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float sum = 0.0F;
#pragma unroll
            for (int i = 0; i < HEAD_TILES * 4; i++)
                sum += weights[i / 4][i % 4] * fmaxf(products[i / 4].values[r][i % 4], 0.0F);
            scores[r] = tile_row_sum(sum) * cached.scales[r];
        }
    }
};

/* One warp runs it. `begin` is a multiple of TILE, and below `end`. */
template <bool IS_FP8>
DEVICE void score_keys(const select_pass &pass, int index, int begin, int end)
{
    const select_args &args = pass.args;
    const int32_t *pages = args.batch.pages + args.batch.token_info[pass.first_row + index].first_page;
    float *out = pass.row_scores(index);
#pragma unroll 1
    for (int first_head = 0; first_head < args.n_heads; first_head += HEAD_TILES * TILE) {
        cached_keys<IS_FP8> next;
        next.load(pass, pages, begin, end);
        head_group<IS_FP8> heads(args, pass.first_row + index, first_head);
        for (int first = begin; first < end; first += TILE) {
            cached_keys<IS_FP8> keys = next;
            next.load(pass, pages, first + TILE, end);
            float scores[LANE_ROWS];
            heads.score(scores, keys);
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
                if (int key = first + tile_row(r); tile_quarter() == 0)
                    out[key] = first_head > 0 ? out[key] + scores[r] : scores[r];
        }
    }
}

template <bool IS_FP8>
__global__ void __launch_bounds__(THREADS) score_dealt_tiles(select_pass pass)
{
    int lane = (int)threadIdx.x % LANES, n_tiles = 0;
    auto tiles_of = [&](int index) {
        return index < pass.n_tokens ? CEIL_DIV(pass.keys_to_score(index), TILE) : 0;
    };
    for (int index = lane; index < pass.n_tokens; index += LANES)
        n_tiles += tiles_of(index);
    n_tiles = shuffle(lanes_running_sum(n_tiles), LANES - 1);
    int share = CEIL_DIV(n_tiles, (int)gridDim.x * WARPS);
    int begin = (int)(threadIdx.x / LANES * gridDim.x + blockIdx.x) * share,
        end = min(begin + share, n_tiles);
    pdl_wait();

    for (int skipped = 0, n_before = 0; begin < end && n_before < end; skipped += LANES) {
        int own = tiles_of(skipped + lane), through = n_before + lanes_running_sum(own);
        uint64_t dealt = ballot(own > 0 && through > begin && through - own < end);
        for (; dealt != 0; dealt &= dealt - 1) {
            int holder = __ffsll(dealt) - 1, index = skipped + holder, first = shuffle(through - own, holder);
            score_keys<IS_FP8>(pass, index, max(begin - first, 0) * TILE,
                               min((end - first) * TILE, pass.keys_to_score(index)));
        }
        n_before = shuffle(through, LANES - 1);
    }
}

/* A block takes WARPS rows, and one of gridDim.y stretches of keys. */
template <bool IS_FP8>
__global__ void __launch_bounds__(THREADS) score_neighbouring_rows(select_pass pass)
{
    int index = (int)(blockIdx.x * WARPS + threadIdx.x / LANES);
    int share = ROUND_UP(CEIL_DIV(pass.max_keys, (int)gridDim.y), TILE), begin = (int)blockIdx.y * share;
    int end = index < pass.n_tokens ? min(begin + share, pass.keys_to_score(index)) : 0;
    pdl_wait();
    if (begin < end)
        score_keys<IS_FP8>(pass, index, begin, end);
}

} // namespace

void launch_decode_logits(const select_pass &pass, const op_context *context)
{
    int64_t tiles_limit = (int64_t)pass.n_tokens * pass.max_keys / TILE;
    int n_blocks = (int)MIN(CEIL_DIV(tiles_limit, WARPS), context->device->n_sms);
    launch(pass.args.cache.is_fp8 ? score_dealt_tiles<true> : score_dealt_tiles<false>,
           {dim3(n_blocks), THREADS}, pass, context);
}

void launch_prefill_logits(const select_pass &pass, const op_context *context)
{
    int n_groups = CEIL_DIV(pass.n_tokens, WARPS);
    int n_splits = MIN(CEIL_DIV(PREFILL_BLOCKS_PER_SM * context->device->n_sms, n_groups),
                       CEIL_DIV(pass.max_keys, MIN_SPLIT_KEYS));
    launch(pass.args.cache.is_fp8 ? score_neighbouring_rows<true> : score_neighbouring_rows<false>,
           {dim3(n_groups, n_splits), THREADS}, pass, context);
}

} // namespace portable
