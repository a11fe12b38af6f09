/* Grouped-query attention on the matrix units (FlashAttention-2's loop): `gqa` for prefill and verify steps,
 * and `block_attend` for draft models. Prefill is bound by the matrix units, and the rest by bandwidth. Its
 * speed has not been measured.
 *
 * A block takes up to 64 queries of one sequence that share a key head. Each warp keeps 16 of them in
 * registers, and keys and values come through two stages of shared memory, 32 at a time. Scores never leave
 * registers. The positions of a draft block are more keys after the cached ones, so the two operations differ
 * only in where a key is found and in how many each query may see. */
#include "ops/gpu/portable/attention_tile.cuh"
#include "ops/gpu/portable/gqa_head.cuh"
#include "ops/gpu/portable/gqa_splits.cuh"

namespace
{

constexpr int WARPS = 4, THREADS = WARPS * LANES;
constexpr int TILE_QUERIES = WARPS * TILE;
constexpr int KEYS = 32;

/* The queries that a block works on, and their keys. Query i is head i % n_heads of row i / n_heads. */
struct query_set {
    int first_row, row_step, n_rows;
    int kv_head, first_head, n_heads;

    /* Keys are numbered by position. Those from n_cached on are in `uncached`, row_step rows apart. */
    int first_key, n_cached, end_key;
    const int32_t *pages;
    const bf16 *uncached;
    /* The first row sees the keys before first_limit, and each later row limit_step more. */
    int first_limit, limit_step;

    DEVICE int n_queries() const
    {
        return n_rows * n_heads;
    }

    /* Among all heads of all rows. */
    DEVICE int64_t index_of(int query, const gqa_args &args) const
    {
        return (int64_t)(first_row + query / n_heads * row_step) * args.n_heads + first_head +
               query % n_heads;
    }

    DEVICE const bf16 *row_of_key(int key, const gqa_args &args) const
    {
        if (key >= n_cached)
            return uncached + (int64_t)(key - n_cached) * row_step * 2 * args.n_kv_heads * args.head_dim;
        return reinterpret_cast<const bf16 *>(args.cache.base +
                                              pages[key / PAGE_TOKENS] * args.cache.page_bytes +
                                              key % PAGE_TOKENS * args.cache.row_bytes);
    }
};

/* Along y of the grid are the tiles of each key head's group. */
DEVICE query_set heads_of_block(const gqa_pass &p)
{
    int group = p.args.n_heads / p.args.n_kv_heads, group_tiles = CEIL_DIV(group, p.tile_heads);
    int skipped = (int)blockIdx.y % group_tiles * p.tile_heads;
    query_set set = {};
    set.kv_head = (int)blockIdx.y / group_tiles;
    set.first_head = set.kv_head * group + skipped;
    set.n_heads = min(p.tile_heads, group - skipped);
    return set;
}

/* Keys from end_key on may never have been written, and become zeros. */
template <int WIDTH>
DEVICE void request_keys(key_stage<WIDTH, KEYS> &stage, const gqa_args &args, const query_set &set, int first)
{
    constexpr int VECTORS = WIDTH / 8;
#pragma unroll
    for (int done = 0; done < KEYS * VECTORS; done += THREADS) {
        int i = done + (int)threadIdx.x, row = i / VECTORS, channel = i % VECTORS * 8;
        const bf16 *key =
            set.row_of_key(min(first + row, set.end_key - 1), args) + set.kv_head * WIDTH + channel;
        cp_async(&stage.keys[row][channel], key, first + row < set.end_key);
        cp_async(&stage.values[row][channel], key + args.n_kv_heads * WIDTH, first + row < set.end_key);
    }
    cp_async_commit();
}

/* A warp's sixteen queries. */
template <int WIDTH>
struct warp_queries {
    static constexpr int CHANNEL_TILES = WIDTH / TILE, KEY_TILES = KEYS / TILE;

    int first; /* among the set's queries */
    int limit[LANE_ROWS];
    attention_tile<WIDTH, KEYS> held;

    /* Rows past the set's last query repeat it, and are not stored. */
    DEVICE void load(const gqa_args &args, const query_set &set)
    {
        first = (int)threadIdx.x / LANES * TILE;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            int query = min(first + tile_row(r), set.n_queries() - 1);
            const bf16 *head = static_cast<const bf16 *>(args.queries) + set.index_of(query, args) * WIDTH;
#pragma unroll
            for (int i = 0; i < 2 * CHANNEL_TILES; i++)
                held.channels[i / 2].pairs[r][i % 2] =
                    *reinterpret_cast<const uint32_t *>(head + i / 2 * TILE + tile_column(i % 2 * 2));
            limit[r] = set.first_limit + query / set.n_heads * set.limit_step;
            held.greatest[r] = NO_SCORE;
        }
    }

    /* Scores are scaled as they are masked, since merge_splits() compares the greatest of each split. */
    DEVICE void attend(const key_stage<WIDTH, KEYS> &stage, int first_key, float scale)
    {
        tile_sums scores[KEY_TILES] = {};
        held.score(scores, stage);
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float top = held.greatest[r];
#pragma unroll
            for (int i = 0; i < 4 * KEY_TILES; i++) {
                float &score = scores[i / 4].values[r][i % 4];
                score = first_key + i / 4 * TILE + tile_column(i % 4) < limit[r] ? score * scale : -INFINITY;
                top = fmaxf(top, score);
            }
            held.weigh(scores, r, top, 1.0F);
        }
        held.add_values(scores, stage);
    }

    DEVICE void store(const gqa_pass &p, const query_set &set, int split) const
    {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float total = tile_row_sum(held.mass[r]), factor = over_mass(1.0F, total);
            if (first + tile_row(r) >= set.n_queries())
                continue;
            int64_t index = set.index_of(first + tile_row(r), p.args);
#pragma unroll
            for (int i = 0; i < 4 * CHANNEL_TILES; i += 2) {
                const float *pair = &held.sums[i / 4].values[r][i % 4];
                int channel = i / 4 * TILE + tile_column(i % 4);
                if (p.n_splits > 1)
                    *reinterpret_cast<float2 *>(partials_of(p, index, split) + channel) =
                        make_float2(pair[0], pair[1]);
                else
                    *reinterpret_cast<uint32_t *>(static_cast<bf16 *>(p.args.out) + index * WIDTH + channel) =
                        pack_bf16(pair[0] * factor, pair[1] * factor);
            }
            if (p.n_splits > 1 && tile_quarter() == 0)
                *reinterpret_cast<float2 *>(partials_of(p, index, split) + WIDTH) =
                    make_float2(held.greatest[r], total);
        }
    }
};

template <int WIDTH>
DEVICE void attend_set(const gqa_pass &p, const query_set &set, int split)
{
    auto *stages = shared_memory<key_stage<WIDTH, KEYS>>();
    int n_steps = CEIL_DIV(set.end_key - set.first_key, KEYS);
    int step = n_steps * split / p.n_splits, end = n_steps * (split + 1) / p.n_splits;
    if (step < end)
        request_keys(stages[step % 2], p.args, set, set.first_key + step * KEYS);
    warp_queries<WIDTH> own = {};
    own.load(p.args, set);

    for (; step < end; step++) {
        int first_key = set.first_key + step * KEYS;
        cp_async_wait<0>();
        __syncthreads();
        if (step + 1 < end)
            request_keys(stages[(step + 1) % 2], p.args, set, first_key + KEYS);
        if (own.first < set.n_queries())
            own.attend(stages[step % 2], first_key, p.args.scale);
    }
    own.store(p, set, split);
}

/* ---- Causal attention over the cache ---- */

/* Along x are the tiles of rows, each with its splits. With no bound on the blocks (0), the compiler spills
 * wide heads on sm_120 to fit a third block, for which shared memory has no room. */
template <int WIDTH>
__global__ void __launch_bounds__(THREADS, WIDTH == 128 ? 2 : 0)
    attend_cached(const __grid_constant__ gqa_pass p)
{
    const batch_view &batch = p.args.batch;
    /* Later tokens of a prefill see more keys, so their blocks start first. */
    int block = (int)(gridDim.x - 1 - blockIdx.x);
    query_set set = heads_of_block(p);
    set.first_row = p.first_row + block / p.n_splits * p.tile_rows;
    set.row_step = 1;
    set.limit_step = 1;
    int end = min(set.first_row + p.tile_rows, p.first_row + p.n_tokens);
    pdl_wait();

    /* A tile that straddles sequences takes them in turn, so that none can spoil another's results. */
    for (; set.first_row < end; set.first_row += set.n_rows) {
        batch_token start = batch.token_info[set.first_row];
        bool is_padding = start.slot == NO_SLOT;
        batch_seq seq = is_padding ? batch_seq{set.first_row, 1, 0, NO_SLOT} : batch.seqs[start.seq];
        set.n_rows = min(end, seq.first_row + seq.n_tokens) - set.first_row;
        set.n_cached = is_padding ? 0 : start.position + set.n_rows;
        set.end_key = set.n_cached;
        set.pages = batch.pages + start.first_page;
        set.first_limit = start.position + 1;
        attend_set<WIDTH>(p, set, block % p.n_splits);
        __syncthreads();
    }
}

/* Covers n_tokens rows with tiles of at most max_tile_rows. */
gqa_pass plan_tiles(const gqa_args &args, int first_row, int n_tokens, int max_tile_rows,
                    const op_context *context)
{
    int tile_heads = MIN(args.n_heads / args.n_kv_heads, TILE_QUERIES);
    return {args,
            first_row,
            n_tokens,
            MIN(TILE_QUERIES / tile_heads, max_tile_rows),
            tile_heads,
            1,
            static_cast<float *>(context->scratch)};
}

/* Sets the number of splits, and returns the launch. */
launch_shape split_tiles(gqa_pass &p, int n_row_tiles, int max_keys, const op_context *context)
{
    int n_head_tiles = p.args.n_kv_heads * CEIL_DIV(p.args.n_heads / p.args.n_kv_heads, p.tile_heads);
    p.n_splits = count_splits(n_row_tiles, n_head_tiles, max_keys, context);
    return {dim3(n_row_tiles * p.n_splits, n_head_tiles), THREADS,
            2 * (p.args.head_dim == 64 ? sizeof(key_stage<64, KEYS>) : sizeof(key_stage<128, KEYS>))};
}

void merge(const gqa_pass &p, const op_context *context)
{
    if (p.n_splits > 1)
        launch(merge_splits, {dim3(p.n_tokens * p.args.n_heads), p.args.head_dim}, p, context);
}

void attend_rows(const gqa_args &args, int first_row, int n_tokens, int max_tile_rows,
                 const op_context *context)
{
    if (n_tokens == 0)
        return;
    gqa_pass p = plan_tiles(args, first_row, n_tokens, max_tile_rows, context);
    launch_shape shape = split_tiles(p, CEIL_DIV(n_tokens, p.tile_rows), args.batch.max_length, context);
    launch(args.head_dim == 64 ? attend_cached<64> : attend_cached<128>, shape, p, context);
    merge(p, context);
}

void run_gqa(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const gqa_args *>(untyped);
    int n_decode_tokens = args.batch.n_decode_tokens;
    attend_rows(args, 0, n_decode_tokens, MAX(args.batch.verify_width, 1), context);
    attend_rows(args, n_decode_tokens, args.batch.n_tokens - n_decode_tokens, TILE_QUERIES, context);
}

const char *unsupported_gqa(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const gqa_args *>(untyped);
    if (args.batch.n_decode_tokens == args.batch.n_tokens && !is_verify_step(&args.batch))
        return "a decode step has too few queries to fill its tiles";
    return unsupported_heads(args.head_dim, context);
}

size_t gqa_scratch_bytes(const void *untyped, const op_context *context)
{
    return partials_bytes(TILE_QUERIES, static_cast<const gqa_args *>(untyped)->head_dim, context);
}

/* ---- Draft blocks ---- */

/* A row's warps take its query heads, and then its key heads. */
__global__ void __launch_bounds__(THREADS) prepare_block(block_attend_args args)
{
    pdl_launch_dependents();
    int64_t row = blockIdx.x;
    int n_seqs = args.batch.n_tokens, head = (int)(blockIdx.y * WARPS + threadIdx.x / LANES);
    int position = args.batch.token_info[row % n_seqs].position + 1 + (int)(row / n_seqs);
    if (head >= args.n_heads + args.n_kv_heads) {
        pdl_wait();
        return;
    }
    bool is_query = head < args.n_heads;
    int64_t index = is_query ? row * args.n_heads + head : row * 2 * args.n_kv_heads + head - args.n_heads;
    bf16 *channels = static_cast<bf16 *>(is_query ? args.queries : args.kv) + index * args.rope.width;
    prepare_head(channels, channels, is_query ? args.q_norm : args.k_norm, args, position);
}

struct block_pass {
    gqa_pass pass;
    const bf16 *kv;
    int block_size, window;
    bool is_causal;
};

/* Along x are the sequences, each with its tiles of positions, each with its splits. */
template <int WIDTH>
__global__ void __launch_bounds__(THREADS, WIDTH == 128 ? 2 : 0)
    attend_blocks(const __grid_constant__ block_pass b)
{
    const gqa_pass &p = b.pass;
    int seq_tiles = CEIL_DIV(b.block_size, p.tile_rows), index = (int)blockIdx.x / p.n_splits;
    int seq = index / seq_tiles, skipped = index % seq_tiles * p.tile_rows;
    batch_token last = p.args.batch.token_info[seq];
    query_set set = heads_of_block(p);
    set.row_step = p.args.batch.n_tokens;
    set.first_row = skipped * set.row_step + seq;
    set.n_rows = min(p.tile_rows, b.block_size - skipped);
    if (last.slot != NO_SLOT) {
        set.n_cached = last.position + 1;
        set.first_key = b.window > 0 ? max(set.n_cached - b.window, 0) : 0;
        set.end_key = set.n_cached + b.block_size;
        set.pages = p.args.batch.pages + last.first_page;
        set.uncached = b.kv + (int64_t)seq * 2 * p.args.n_kv_heads * WIDTH;
        set.first_limit = b.is_causal ? set.n_cached + skipped + 1 : set.end_key;
        set.limit_step = b.is_causal;
    }
    pdl_wait();
    attend_set<WIDTH>(p, set, (int)blockIdx.x % p.n_splits);
}

void run_block(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const block_attend_args *>(untyped);
    int n_seqs = args.batch.n_tokens, n_rows = n_seqs * args.block_size;
    launch(prepare_block, {dim3(n_rows, CEIL_DIV(args.n_heads + args.n_kv_heads, WARPS)), THREADS}, args,
           context);

    block_pass b = {plan_tiles(block_gqa_args(&args), 0, n_rows, args.block_size, context),
                    static_cast<const bf16 *>(args.kv), args.block_size, args.window, args.is_causal};
    int max_keys = args.window > 0 ? MIN(args.window, args.batch.max_length) : args.batch.max_length;
    launch_shape shape =
        split_tiles(b.pass, n_seqs * CEIL_DIV(args.block_size, b.pass.tile_rows), max_keys, context);
    launch(args.rope.width == 64 ? attend_blocks<64> : attend_blocks<128>, shape, b, context);
    merge(b.pass, context);
}

const char *unsupported_block(const void *untyped, const op_context *context)
{
    return unsupported_heads(static_cast<const block_attend_args *>(untyped)->rope.width, context);
}

size_t block_scratch_bytes(const void *untyped, const op_context *context)
{
    return partials_bytes(TILE_QUERIES, static_cast<const block_attend_args *>(untyped)->rope.width, context);
}

} // namespace

extern const kernel portable_gqa_tiles = {OP_GQA,          "portable/tiles",  1,
                                          unsupported_gqa, gqa_scratch_bytes, run_gqa};
extern const kernel portable_block_attend = {OP_BLOCK_ATTEND,   "portable/tiles",    0,
                                             unsupported_block, block_scratch_bytes, run_block};
