/* Scores keys: the sum over heads of weight * relu(query . key).
 *
 * A warp keeps a row's 32 heads in registers as the wide side of the tensor cores' product, takes keys
 * 32 at a time, and sums over heads without leaving registers. Further heads take further launches.
 *
 * Generating rows are bound by key bandwidth. Their chunks of keys are dealt evenly to a fixed number of
 * warps, whatever the rows' lengths, and go from memory straight to registers.
 *
 * Prompt rows are bound by the tensor cores. A block takes 16 rows, two to a warp, which share tiles of
 * keys in shared memory, up to the last key that one of them sees.
 *
 * FP8 keys are widened to BF16, exactly, on their way to registers or to shared memory. */
#include "ops/gpu/hopper/select.cuh"
#include "ops/gpu/hopper/stream.cuh"

namespace
{

constexpr int HEADS = 32; /* in a launch */
constexpr int HEAD_TILES = HEADS / 16;
constexpr int GROUPS = CHUNK_KEYS / 8; /* of 8 keys, the narrow side of a product */
constexpr int KEY_VECTORS = KEY_WIDTH * sizeof(bf16) / sizeof(uint4);

/* A dot product may take channels in any order. So, in place of the fragments' own order, lane l holds
 * the 16-byte vectors l % 4, l % 4 + 4, ... of a key or a head, and each vector feeds two products. */
constexpr int LANE_VECTORS = KEY_VECTORS / 4;

/* FP8 codes are dealt out in the same way, and a vector of them widens to two of a lane's vectors. */
constexpr int CODE_VECTORS = KEY_VECTORS / 2;

DEVICE uint4 widen_half(uint4 codes, int half)
{
    uint32_t low = half ? codes.z : codes.x, high = half ? codes.w : codes.y;
    return make_uint4(widen_fp8x2(__byte_perm(low, 0, 0x4140)), widen_fp8x2(__byte_perm(low, 0, 0x4342)),
                      widen_fp8x2(__byte_perm(high, 0, 0x4140)), widen_fp8x2(__byte_perm(high, 0, 0x4342)));
}

struct score_params {
    select_pass pass;
    int32_t first_head;
    int32_t n_splits; /* prompts: blocks that divide a tile of rows' keys */
};

DEVICE int lane_index()
{
    return (int)threadIdx.x % LANES;
}

/* ---- One chunk of keys ---- */

struct query {
    uint32_t fragments[HEAD_TILES][2 * LANE_VECTORS][4];
    float weights[HEAD_TILES][2];
};

/* Heads that the model lacks are zeros, as is all of a row that is not wanted. Masking also puts the
 * values in their fragments' registers once, where plain copies would be repeated for every product. */
template <bool FP8>
DEVICE void load_query(query &q, const score_params &p, int index, bool is_wanted)
{
    const select_args &args = p.pass.args;
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int head = p.first_head + 16 * tile + 8 * half + lane_index() / 4;
            bool is_present = is_wanted && head < args.n_heads;
            int64_t at = is_present ? (int64_t)(p.pass.first_row + index) * args.n_heads + head : 0;
            uint32_t mask = is_present ? ~0U : 0;
            q.weights[tile][half] = is_present ? args.weights[at] : 0.0F;
            const uint4 *vectors = static_cast<const uint4 *>(args.queries) + at * KEY_VECTORS;
#pragma unroll
            for (int v = 0; v < LANE_VECTORS; v++) {
                int place = lane_index() % 4;
                uint4 vector = vectors[FP8 ? 8 * (v / 2) + 2 * place + v % 2 : 4 * v + place];
                q.fragments[tile][2 * v][half] = vector.x & mask;
                q.fragments[tile][2 * v][half + 2] = vector.y & mask;
                q.fragments[tile][2 * v + 1][half] = vector.z & mask;
                q.fragments[tile][2 * v + 1][half + 2] = vector.w & mask;
            }
        }
    }
}

/* Adds up the first 2 N sums of the lanes 4 N apart. Each lane is left with half of them. */
template <int N>
DEVICE void fold_sums(float (&sums)[2 * GROUPS])
{
    bool keeps_upper = (lane_index() & 4 * N) != 0;
#pragma unroll
    for (int i = 0; i < N; i++) {
        float kept = keeps_upper ? sums[N + i] : sums[i];
        float given = keeps_upper ? sums[i] : sums[N + i];
        sums[i] = kept + shuffle_xor(given, 4 * N);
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
template <int ROWS, typename Keys>
DEVICE void score_chunk(const query (&q)[ROWS], Keys key_vector, float (&scores)[ROWS])
{
    float sums[ROWS][2 * GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        float dots[ROWS][HEAD_TILES][4] = {};
#pragma unroll
        for (int v = 0; v < LANE_VECTORS; v++) {
            uint4 key = key_vector(group, v);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
#pragma unroll
                for (int tile = 0; tile < HEAD_TILES; tile++) {
                    mma_bf16(dots[r][tile], q[r].fragments[tile][2 * v], key.x, key.y);
                    mma_bf16(dots[r][tile], q[r].fragments[tile][2 * v + 1], key.z, key.w);
                }
            }
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
#pragma unroll
            for (int column = 0; column < 2; column++) {
                float sum = 0.0F;
#pragma unroll
                for (int tile = 0; tile < HEAD_TILES; tile++) {
                    sum += q[r].weights[tile][0] * fmaxf(dots[r][tile][column], 0.0F);
                    sum += q[r].weights[tile][1] * fmaxf(dots[r][tile][2 + column], 0.0F);
                }
                sums[r][2 * group + column] = sum;
            }
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        fold_sums<4>(sums[r]);
        fold_sums<2>(sums[r]);
        fold_sums<1>(sums[r]);
        scores[r] = sums[r][0];
    }
}

/* Between launches for the same rows, the workspace holds the sum so far in place of a merit. */
DEVICE void store_score(const score_params &p, uint32_t *merits, int key, int n_keys, float score)
{
    if (p.first_head > 0)
        score += __uint_as_float(merits[key]);
    uint32_t merit = key < n_keys ? ordered_key(score) : NO_MERIT;
    merits[key] = p.first_head + HEADS < p.pass.args.n_heads ? __float_as_uint(score) : merit;
}

/* Finding a key takes two steps, so that the first can run a chunk or a tile ahead. */
DEVICE int page_of(const select_pass &pass, int first_page, int key)
{
    return pass.args.batch.pages[first_page + ((unsigned)key << pass.pool_shift) / PAGE_TOKENS];
}

DEVICE const uint4 *key_in_page(const select_pass &pass, int page, int key)
{
    const paged_view &cache = pass.args.cache;
    int offset = (key & (cache.rows_per_page - 1)) * cache.row_bytes;
    return reinterpret_cast<const uint4 *>(cache.base + page * cache.page_bytes + offset);
}

DEVICE const float *scale_in_page(const select_pass &pass, int page, int key)
{
    return fp8_page_scales(pass.args.cache, page) + (key & (pass.args.cache.rows_per_page - 1));
}

/* ---- Generating rows ---- */

/* One block on each multiprocessor, with up to 64 KB of keys in flight. */
constexpr int GENERATING_WARPS = 8;

/* Keys [begin, end) of a row. The last key stands in for those that its chunk lacks. */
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
    await_inputs();

    query q[1];
    load_query<FP8>(q[0], p, index, true);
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
        /* A scale is positive, so it passes through relu. */
        float scale =
            FP8 ? *scale_in_page(pass, shuffle(page, own_key()), min(chunk + own_key(), end - 1)) : 1.0F;
        key = min(chunk + CHUNK_KEYS + lane, end - 1);
        page = page_of(pass, first_page, key);
        if (FP8) /* which keeps as many bytes in flight as BF16 does */
            prefetch_line(key_in_page(pass, page, key));

        float score[1];
        score_chunk(
            q, [&](int group, int v) { return FP8 ? widen_half(keys[group][v / 2], v % 2) : keys[group][v]; },
            score);
        store_score(p, pass.row_merits(index), chunk + own_key(), end, score[0] * scale);
    }
}

DEVICE int keys_of_row(const select_pass &pass, int index)
{
    return index < pass.n_rows ? pass.keys_to_score(pass.row(index)) : 0;
}

template <bool FP8>
__global__ void __launch_bounds__(GENERATING_WARPS *LANES, 1) score_generating(score_params p)
{
    release_next();
    const select_pass &pass = p.pass;
    int lane = lane_index();

    /* With all rows' chunks laid end to end, this warp takes [begin, end). Neighbouring shares go to
     * different blocks, so that few chunks still spread over the multiprocessors. */
    int n_chunks = 0;
#pragma unroll 1
    for (int index = lane; index < pass.n_rows; index += LANES)
        n_chunks += CEIL_DIV(keys_of_row(pass, index), CHUNK_KEYS);
    n_chunks = shuffle(lanes_running_sum(n_chunks), LANES - 1);
    int share = CEIL_DIV(n_chunks, (int)gridDim.x * GENERATING_WARPS);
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
    await_inputs();
}

/* ---- Prompt rows ---- */

constexpr int PROMPT_WARPS = 8;
constexpr int PROMPT_THREADS = PROMPT_WARPS * LANES;
constexpr int WARP_ROWS = 2;
constexpr int TILE_ROWS = PROMPT_WARPS * WARP_ROWS;
constexpr int TILE_KEYS = 128;

/* Eight lanes read 64 bytes from each of two keys, which the padding puts in different banks. */
typedef uint4 key_tile[TILE_KEYS][KEY_VECTORS + 4];

/* Copies a sequence's keys to shared memory a tile at a time. Those from `end` on become zeros. */
template <bool FP8>
struct tile_copier {
    /* A thread copies one vector of each key in a run, which lies within a page whatever the pool size. */
    static constexpr int VECTORS = FP8 ? CODE_VECTORS : KEY_VECTORS;
    static constexpr int RUN_KEYS = 4;
    static constexpr int RUN_STRIDE = PROMPT_THREADS / VECTORS * RUN_KEYS;
    static constexpr int RUNS = TILE_KEYS / RUN_STRIDE;

    int first_page, next, end;
    int pages[RUNS]; /* of the next tile */
    /* FP8 keys wait here until the copy is finished. */
    uint4 codes[RUNS][RUN_KEYS];
    float scales[RUNS][RUN_KEYS];

    static DEVICE int run_start(int run)
    {
        return run * RUN_STRIDE + (int)threadIdx.x / VECTORS * RUN_KEYS;
    }

    DEVICE void find_pages(const select_pass &pass)
    {
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            pages[run] = page_of(pass, first_page, min(next + run_start(run), end - 1));
    }

    DEVICE void start_copy(const select_pass &pass, key_tile &tile)
    {
        int vector = (int)threadIdx.x % VECTORS;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
#pragma unroll
            for (int i = 0; i < RUN_KEYS; i++) {
                int place = run_start(run) + i, key = next + place;
                const uint4 *from = key_in_page(pass, pages[run], key) + vector;
                if (FP8) {
                    codes[run][i] = load_16_bytes_if(key < end, from);
                    scales[run][i] = key < end ? *scale_in_page(pass, pages[run], key) : 0.0F;
                } else {
                    copy_async(&tile[place][vector], from, key < end);
                }
            }
        }
        commit_copies();
        next += TILE_KEYS;
        find_pages(pass);
    }

    /* Every warp reads every key, so widening them here does an eighth of the work. */
    DEVICE void finish_copy(key_tile &tile) const
    {
        await_copies<0>();
        int vector = (int)threadIdx.x % VECTORS;
#pragma unroll
        for (int run = 0; FP8 && run < RUNS; run++) {
#pragma unroll
            for (int i = 0; i < RUN_KEYS; i++) {
                uint32_t scale = pack_bf16(scales[run][i], scales[run][i]);
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    uint4 v = widen_half(codes[run][i], half);
                    tile[run_start(run) + i][vector / 4 * 8 + 4 * half + vector % 4] =
                        make_uint4(multiply_bf16x2(v.x, scale), multiply_bf16x2(v.y, scale),
                                   multiply_bf16x2(v.z, scale), multiply_bf16x2(v.w, scale));
                }
            }
        }
    }
};

/* Scores keys [begin, end) of one sequence, as far as each of this warp's rows, from `index`, wants. */
template <bool FP8>
DEVICE void score_tiles(const score_params &p, const query (&q)[WARP_ROWS], int index,
                        const int (&n_keys)[WARP_ROWS], int first_page, int begin, int end)
{
    key_tile *tiles = shared_memory<key_tile>();
    int lane = lane_index();
    int warp_end = 0;
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++)
        warp_end = max(warp_end, n_keys[r]);

    tile_copier<FP8> copier = {first_page, begin, end, {}, {}, {}};
    copier.find_pages(p.pass);
    copier.start_copy(p.pass, tiles[0]);
    for (int start = begin, stage = 0; start < end; start += TILE_KEYS, stage ^= 1) {
        copier.finish_copy(tiles[stage]);
        __syncthreads();
        if (copier.next < end)
            copier.start_copy(p.pass, tiles[stage ^ 1]);

#pragma unroll 1
        for (int chunk = start; chunk < min(start + TILE_KEYS, warp_end); chunk += CHUNK_KEYS) {
            const auto *keys = tiles[stage] + (chunk - start + lane / 4);
            float scores[WARP_ROWS];
            score_chunk(
                q, [&](int group, int v) { return keys[8 * group][4 * v + lane % 4]; }, scores);
#pragma unroll
            for (int r = 0; r < WARP_ROWS; r++)
                if (chunk < n_keys[r])
                    store_score(p, p.pass.row_merits(index + r), chunk + own_key(), n_keys[r], scores[r]);
        }
    }
    __syncthreads();
}

template <bool FP8>
__global__ void __launch_bounds__(PROMPT_THREADS, 1) score_prompts(score_params p)
{
    release_next();
    const select_pass &pass = p.pass;
    /* Later rows see more keys, so they start first. */
    int block = (int)(gridDim.x - 1 - blockIdx.x);
    int first = block / p.n_splits * TILE_ROWS;
    int split = block % p.n_splits;
    int warp_first = (int)threadIdx.x / LANES * WARP_ROWS;

    /* In every warp, lane l describes the tile's row l. */
    int lane = lane_index();
    batch_row row = pass.row(min(first + lane, pass.n_rows - 1));
    int row_keys = lane < TILE_ROWS && first + lane < pass.n_rows ? pass.keys_to_score(row) : 0;
    await_inputs();

    query q[WARP_ROWS];
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++)
        load_query<FP8>(q[r], p, first + warp_first + r, shuffle(row_keys, warp_first + r) > 0);

    /* A tile that straddles sequences takes them in turn. */
    for (auto pending = (uint32_t)ballot(row_keys > 0); pending != 0;) {
        int last = LANES - 1 - __clz((int)pending);
        bool is_member = row.seq == shuffle(row.seq, last);
        pending &= ~(uint32_t)ballot(is_member);

        int n_keys[WARP_ROWS];
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++)
            n_keys[r] = shuffle(is_member ? row_keys : 0, warp_first + r);
        int most_keys = shuffle(row_keys, last);
        int n_tiles = CEIL_DIV(most_keys, TILE_KEYS);
        int begin = n_tiles * split / p.n_splits * TILE_KEYS;
        int end = min(n_tiles * (split + 1) / p.n_splits * TILE_KEYS, most_keys);
        if (begin < end)
            score_tiles<FP8>(p, q, first + warp_first, n_keys, shuffle(row.first_page, last), begin, end);
    }
}

/* Every split loads its rows' queries again. That is always worth it to fill an idle multiprocessor, and
 * worth it to even out the last wave of blocks while each has many keys. */
int choose_splits(int n_row_tiles, int max_keys, int n_cores)
{
    constexpr int WAVES = 8, MANY_KEYS = 2048;
    int to_fill = MIN(n_cores / n_row_tiles, CEIL_DIV(max_keys, TILE_KEYS));
    int to_even_out = MIN(WAVES * n_cores / n_row_tiles, max_keys / MANY_KEYS);
    return MAX(1, MAX(to_fill, to_even_out));
}

} // namespace

void score_generating_rows(const select_pass &pass, const op_context *context)
{
    int n_blocks = MIN(context->device->n_cores, pass.n_rows * (pass.max_keys / CHUNK_KEYS));
    for (int head = 0; head < pass.args.n_heads; head += HEADS)
        launch(pass.args.cache.is_fp8 ? score_generating<true> : score_generating<false>,
               {dim3(n_blocks), GENERATING_WARPS * LANES}, score_params{pass, head, 1}, context);
}

void score_prompt_rows(const select_pass &pass, const op_context *context)
{
    int n_row_tiles = CEIL_DIV(pass.n_rows, TILE_ROWS);
    int n_splits = choose_splits(n_row_tiles, pass.max_keys, context->device->n_cores);
    for (int head = 0; head < pass.args.n_heads; head += HEADS)
        launch(pass.args.cache.is_fp8 ? score_prompts<true> : score_prompts<false>,
               {dim3(n_row_tiles * n_splits), PROMPT_THREADS, 2 * sizeof(key_tile)},
               score_params{pass, head, n_splits}, context);
}
