/* The indexer's logits in prefill, where runs of tokens are from one sequence. Limit: tensor cores.
 *
 * A block keeps the heads of 16 tokens in shared memory. Each warpgroup takes 64 keys at a time, from memory
 * straight to registers, and multiplies them by four tokens' heads at a time. While one warpgroup sums over
 * heads, another multiplies. */
#include "ops/gpu/hopper/indexer_logits.cuh"
#include "ops/gpu/hopper/wgmma.cuh"

namespace
{

constexpr int WARPGROUPS = 3, THREADS = WARPGROUPS * WARPGROUP;
constexpr int TILE_ROWS = 16, PRODUCT_ROWS = 4, TILE_KEYS = 64;
constexpr int STEPS = KEY_WIDTH / 16;

struct score_memory {
    uint8_t heads[2][TILE_ROWS * HEADS * SWIZZLE_BYTES]; /* each half of the channels */
    float weights[TILE_ROWS][4][HEADS / 4]; /* ordered by the lane, among four, that applies them */
};

/* Puts channels in the order that lanes hold a key's. Absent heads and rows are zeros. */
template <bool FP8>
DEVICE void load_heads(score_memory &shared, const score_params &p, int first)
{
    const select_args &args = p.pass.args;
#pragma unroll 2
    for (int i = threadIdx.x; i < TILE_ROWS * HEADS * LANE_VECTORS; i += THREADS) {
        int v = i % LANE_VECTORS, line = i / LANE_VECTORS, row = line / HEADS, head = line % HEADS;
        bool is_present = first + row < p.pass.n_tokens && p.first_head + head < args.n_heads;
        int64_t at = (int64_t)(p.pass.first_row + first + row) * args.n_heads + p.first_head + head;
        uint4 of[4];
#pragma unroll
        for (int place = 0; place < 4; place++)
            of[place] = load_16_bytes_if(is_present, static_cast<const uint4 *>(args.queries) +
                                                         at * KEY_VECTORS + head_vector<FP8>(v, place));
        auto piece = [&](int word) -> uint4 & {
            return *reinterpret_cast<uint4 *>(shared.heads[v / 2] + swizzled_offset(line, v % 2 * 4 + word));
        };
        piece(0) = make_uint4(of[0].x, of[1].x, of[2].x, of[3].x);
        piece(1) = make_uint4(of[0].y, of[1].y, of[2].y, of[3].y);
        piece(2) = make_uint4(of[0].z, of[1].z, of[2].z, of[3].z);
        piece(3) = make_uint4(of[0].w, of[1].w, of[2].w, of[3].w);
        if (v == 0)
            shared.weights[row][head % 8 / 2][head / 8 * 2 + head % 2] = is_present ? args.weights[at] : 0.0F;
    }
    fence_proxy_async();
    __syncthreads();
}

/* A lane's part of keys sums_row(0) and sums_row(1) of a tile. The last key stands in for those beyond it. */
template <bool FP8>
struct held_keys {
    static constexpr int LOADS = (FP8 ? CODE_VECTORS : KEY_VECTORS) / 4;
    uint4 vectors[2][LOADS];
    float scales[2];

    DEVICE void load(const select_pass &pass, int first_page, int start, int end)
    {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            int key = min(start + sums_row(h), end - 1), page = page_of(pass, first_page, key);
#pragma unroll
            for (int v = 0; v < LOADS; v++)
                vectors[h][v] = key_in_page(pass, page, key)[4 * v + threadIdx.x % 4];
            scales[h] = FP8 ? *scale_in_page(pass, page, key) : 1.0F;
        }
    }

    DEVICE void spread(uint32_t (&steps)[STEPS][4]) const
    {
#pragma unroll
        for (int i = 0; i < 2 * LANE_VECTORS; i++) {
            int h = i % 2, v = i / 2;
            uint4 vector = FP8 ? widen_half(vectors[h][v / 2], v % 2) : vectors[h][v % LOADS];
            steps[2 * v][h] = vector.x, steps[2 * v][h + 2] = vector.y;
            steps[2 * v + 1][h] = vector.z, steps[2 * v + 1][h + 2] = vector.w;
        }
    }
};

/* Scores four tokens, from `first` on. Each of four neighbouring lanes gets its two keys' logits for one of
 * them. */
DEVICE float2 score_rows(const score_memory &shared, const uint32_t (&keys)[STEPS][4], int first)
{
    float dots[PRODUCT_ROWS * HEADS / 2];
    uint64_t heads = wgmma_descriptor(&shared.heads[0][first * HEADS * SWIZZLE_BYTES]);
    wgmma_fence(dots);
#pragma unroll
    for (int k = 0; k < STEPS; k++)
        wgmma_bf16(dots, keys[k], heads + k / 4 * (sizeof shared.heads[0] / 16) + k % 4 * 2, k > 0);
    wgmma_commit();
    wgmma_wait<0>(dots);

    float sums[2 * PRODUCT_ROWS] = {};
#pragma unroll
    for (int row = 0; row < PRODUCT_ROWS; row++) {
        float weights[HEADS / 4];
        load_f32x8(shared.weights[first + row][threadIdx.x % 4], weights);
#pragma unroll
        for (int i = 0; i < HEADS / 2; i++)
            sums[2 * row + i / 2 % 2] += weights[i / 4 * 2 + i % 2] * fmaxf(dots[row * HEADS / 2 + i], 0.0F);
    }
    fold_sums<4, 2>(sums);
    fold_sums<2, 1>(sums);
    return make_float2(sums[0], sums[1]);
}

/* Scores keys [begin, end) of one sequence. Lane l holds the number of keys that token first + l needs. */
template <bool FP8>
DEVICE void score_tiles(const score_params &p, const score_memory &shared, int first, int row_keys,
                        int first_page, int begin, int end)
{
    held_keys<FP8> next;
    next.load(p.pass, first_page, begin, end);
    for (int start = begin; start < end; start += WARPGROUPS * TILE_KEYS) {
        uint32_t keys[STEPS][4];
        next.spread(keys);
        /* A scale is positive, so it can be applied after the ReLU. */
        const float scales[2] = {next.scales[0], next.scales[1]};
        next.load(p.pass, first_page, start + WARPGROUPS * TILE_KEYS, end);
#pragma unroll 1
        for (int rows = 0; rows < min(TILE_ROWS, p.pass.n_tokens - first); rows += PRODUCT_ROWS) {
            float2 scores = score_rows(shared, keys, rows);
            int row = rows + threadIdx.x % 4, n_keys = shuffle(row_keys, row);
#pragma unroll
            for (int h = 0; h < 2; h++)
                if (int key = start + sums_row(h); key < ROUND_UP(n_keys, CHUNK_KEYS))
                    store_score(p, p.pass.row_sort_keys(first + row), key, n_keys,
                                (h ? scores.y : scores.x) * scales[h]);
        }
    }
}

template <bool FP8>
__global__ void __launch_bounds__(THREADS, 1) indexer_logits_prefill(const __grid_constant__ score_params p)
{
    pdl_launch_dependents();
    const select_pass &pass = p.pass;
    /* Later tokens see more keys, so their blocks start first. */
    int block = (int)(gridDim.x - 1 - blockIdx.x);
    int first = block / p.n_splits * TILE_ROWS, split = block % p.n_splits;
    int warpgroup = uniform((int)threadIdx.x / WARPGROUP);

    /* In every warp, lane l describes the tile's row l. */
    int lane = lane_index();
    batch_token row = pass.row(min(first + lane, pass.n_tokens - 1));
    int row_keys = lane < TILE_ROWS && first + lane < pass.n_tokens ? pass.keys_to_score(row) : 0;
    auto pending = (uint32_t)ballot(row_keys > 0);
    pdl_wait();
    if (pending == 0)
        return;
    auto &shared = aligned_shared<score_memory>();
    load_heads<FP8>(shared, p, first);

    /* A tile that straddles sequences takes them in turn. */
    while (pending != 0) {
        int last = LANES - 1 - __clz((int)pending);
        bool is_member = row.seq == shuffle(row.seq, last);
        pending &= ~(uint32_t)ballot(is_member);
        int keys_limit = shuffle(row_keys, last), n_tiles = CEIL_DIV(keys_limit, TILE_KEYS);
        int begin = (n_tiles * split / p.n_splits + warpgroup) * TILE_KEYS;
        int end = min(n_tiles * (split + 1) / p.n_splits * TILE_KEYS, keys_limit);
        if (begin < end)
            score_tiles<FP8>(p, shared, first, is_member ? row_keys : 0, shuffle(row.first_page, last), begin,
                             end);
    }
}

/* Every split loads its tokens' queries again. That always pays if it fills an idle SM, and it pays for
 * evening out the last wave of blocks while each has many keys. */
int choose_splits(int n_row_tiles, int max_keys, int n_sms)
{
    constexpr int WAVES = 4, MANY_KEYS = 4096;
    int to_fill = MIN(n_sms / n_row_tiles, CEIL_DIV(max_keys, WARPGROUPS * TILE_KEYS));
    int to_even_out = MIN(WAVES * n_sms / n_row_tiles, max_keys / MANY_KEYS);
    return MAX(1, MAX(to_fill, to_even_out));
}

} // namespace

void launch_prefill_logits(const select_pass &pass, const op_context *context)
{
    int n_row_tiles = CEIL_DIV(pass.n_tokens, TILE_ROWS);
    int n_splits = choose_splits(n_row_tiles, pass.max_keys, context->device->n_sms);
    for (int head = 0; head < pass.args.n_heads; head += HEADS)
        launch(pass.args.cache.is_fp8 ? indexer_logits_prefill<true> : indexer_logits_prefill<false>,
               {dim3(n_row_tiles * n_splits), THREADS, sizeof(score_memory)},
               score_params{pass, head, n_splits}, context);
}
