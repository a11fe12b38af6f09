/* The indexer's logits in decode, where tokens are of different sequences. Limit: the keys' bandwidth.
 *
 * A warp keeps a token's 32 heads in registers as the wide side of the tensor cores' product, takes keys 32
 * at a time, and sums over heads without leaving registers. Chunks of keys are dealt evenly to a fixed number
 * of warps, whatever the contexts' lengths, and go from memory straight to registers. */
#include "ops/gpu/hopper/indexer_logits.cuh"

namespace
{

constexpr int HEAD_TILES = HEADS / 16;
constexpr int GROUPS = CHUNK_KEYS / 8; /* of 8 keys, the narrow side of a product */

/* ---- One chunk of keys ---- */

struct query {
    uint32_t fragments[HEAD_TILES][2 * LANE_VECTORS][4];
    float weights[HEAD_TILES][2];
};

/* Heads that the model lacks are zeros. Masking also puts the
 * values in their fragments' registers once, where plain copies would be repeated for every product. */
template <bool FP8>
DEVICE void load_query(query &q, const score_params &p, int index)
{
    const select_args &args = p.pass.args;
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int head = p.first_head + 16 * tile + 8 * half + lane_index() / 4;
            bool is_present = head < args.n_heads;
            int64_t at = is_present ? (int64_t)(p.pass.first_row + index) * args.n_heads + head : 0;
            uint32_t mask = is_present ? ~0U : 0;
            q.weights[tile][half] = is_present ? args.weights[at] : 0.0F;
            const uint4 *vectors = static_cast<const uint4 *>(args.queries) + at * KEY_VECTORS;
#pragma unroll
            for (int v = 0; v < LANE_VECTORS; v++) {
                uint4 vector = vectors[head_vector<FP8>(v, lane_index() % 4)];
                q.fragments[tile][2 * v][half] = vector.x & mask;
                q.fragments[tile][2 * v][half + 2] = vector.y & mask;
                q.fragments[tile][2 * v + 1][half] = vector.z & mask;
                q.fragments[tile][2 * v + 1][half + 2] = vector.w & mask;
            }
        }
    }
}

/* The key of a chunk whose score this lane gets. */
DEVICE int own_key()
{
    int lane = lane_index();
    return lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
}

/* key_vector(group, v) is this lane's v-th vector of key 8 group + lane / 4. A key affects no score but
 * its own. */
template <typename Keys>
DEVICE float score_chunk(const query &q, Keys key_vector)
{
    float sums[2 * GROUPS] = {};
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        float dots[HEAD_TILES][4] = {};
#pragma unroll
        for (int v = 0; v < LANE_VECTORS; v++) {
            uint4 key = key_vector(group, v);
#pragma unroll
            for (int tile = 0; tile < HEAD_TILES; tile++) {
                mma_bf16(dots[tile], q.fragments[tile][2 * v], key.x, key.y);
                mma_bf16(dots[tile], q.fragments[tile][2 * v + 1], key.z, key.w);
            }
        }
#pragma unroll
        for (int i = 0; i < 4 * HEAD_TILES; i++)
            sums[2 * group + i % 2] += q.weights[i / 4][i / 2 % 2] * fmaxf(dots[i / 4][i % 4], 0.0F);
    }
    fold_sums<4, 16>(sums);
    fold_sums<2, 8>(sums);
    fold_sums<1, 4>(sums);
    return sums[0];
}

/* ---- Generating rows ---- */

/* One block on each SM, with up to 64 KB of keys in flight. */
constexpr int DECODE_WARPS = 8;

/* Scores keys [begin, end) for one token. A chunk that is not full repeats its last key. */
template <bool FP8>
DEVICE void score_span(const score_params &p, int index, int begin, int end)
{
    constexpr int LOADS = (FP8 ? CODE_VECTORS : KEY_VECTORS) / 4;
    const select_pass &pass = p.pass;
    int first_page = pass.row(index).first_page;
    int lane = lane_index();
    int key = min(begin + lane, end - 1);
    int page = page_of(pass, first_page, key);
    prefetch_line(key_in_page(pass, page, key));
    if (FP8)
        prefetch_line(scale_in_page(pass, page, key));
    else
        prefetch_line(key_in_page(pass, page, key) + KEY_VECTORS / 2);
    pdl_wait();

    query q;
    load_query<FP8>(q, p, index);
    for (int chunk = begin; chunk < end; chunk += CHUNK_KEYS) {
        uint4 keys[GROUPS][LOADS];
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            int holder = 8 * group + lane / 4;
            const uint4 *vectors = key_in_page(pass, shuffle(page, holder), min(chunk + holder, end - 1));
#pragma unroll
            for (int v = 0; v < LOADS; v++)
                keys[group][v] = load_once(vectors + 4 * v + lane % 4);
        }
        /* A scale is positive, so it can be applied after the ReLU. */
        float scale =
            FP8 ? *scale_in_page(pass, shuffle(page, own_key()), min(chunk + own_key(), end - 1)) : 1.0F;
        key = min(chunk + CHUNK_KEYS + lane, end - 1);
        page = page_of(pass, first_page, key);
        if (FP8) /* Two chunks at a time keep as many bytes in flight as one does in BF16. */
            prefetch_line(key_in_page(pass, page, key));

        float score = score_chunk(q, [&](int group, int v) {
            return FP8 ? widen_half(keys[group][v / 2], v % 2) : keys[group][v];
        });
        store_score(p, pass.row_sort_keys(index), chunk + own_key(), end, score * scale);
    }
}

DEVICE int keys_of_row(const select_pass &pass, int index)
{
    return index < pass.n_tokens ? pass.keys_to_score(pass.row(index)) : 0;
}

template <bool FP8>
__global__ void __launch_bounds__(DECODE_WARPS *LANES, 1) indexer_logits_decode(score_params p)
{
    pdl_launch_dependents();
    const select_pass &pass = p.pass;
    int lane = lane_index();

    /* With all rows' chunks laid end to end, this warp takes [begin, end). Neighbouring shares go to
     * different blocks, so that few chunks still spread over the SMs. */
    int n_chunks = 0;
#pragma unroll 1
    for (int index = lane; index < pass.n_tokens; index += LANES)
        n_chunks += CEIL_DIV(keys_of_row(pass, index), CHUNK_KEYS);
    n_chunks = shuffle(lanes_running_sum(n_chunks), LANES - 1);
    int share = CEIL_DIV(n_chunks, (int)gridDim.x * DECODE_WARPS);
    int begin = share * (int)(threadIdx.x / LANES * gridDim.x + blockIdx.x);
    int end = min(begin + share, n_chunks);

    for (int first = 0, passed = 0; begin < end && passed < end; first += LANES) {
        int n_keys = keys_of_row(pass, first + lane);
        int row_chunks = CEIL_DIV(n_keys, CHUNK_KEYS);
        int row_end = passed + lanes_running_sum(row_chunks);
        int row_begin = row_end - row_chunks;
        int from = max(begin - row_begin, 0) * CHUNK_KEYS;
        int to = min((end - row_begin) * CHUNK_KEYS, n_keys);
        for (auto rows = (uint32_t)ballot(from < to); rows != 0; rows &= rows - 1) {
            int holder = __ffs((int)rows) - 1;
            score_span<FP8>(p, first + holder, shuffle(from, holder), shuffle(to, holder));
        }
        passed = shuffle(row_end, LANES - 1);
    }
    pdl_wait();
}

} // namespace

void launch_decode_logits(const select_pass &pass, const op_context *context)
{
    int n_blocks = MIN(context->device->n_sms, pass.n_tokens * (pass.max_keys / CHUNK_KEYS));
    for (int head = 0; head < pass.args.n_heads; head += HEADS)
        launch(pass.args.cache.is_fp8 ? indexer_logits_decode<true> : indexer_logits_decode<false>,
               {dim3(n_blocks), DECODE_WARPS * LANES}, score_params{pass, head, 1}, context);
}
