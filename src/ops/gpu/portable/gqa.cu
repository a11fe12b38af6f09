/* Grouped-query attention with an online softmax, without tensor cores.
 *
 * A block takes a tile of queries that share a key head, and brings that head's keys and values through
 * shared memory a page at a time. Its threads form teams of 16. A team owns a few queries: its lanes divide
 * the page's keys to score them, and then the channels to add up the values.
 *
 * Decode tokens are bound by bandwidth, and have a tile each. Prefill tokens are bound by arithmetic, so they
 * share tiles, and a team takes four queries to use each key that it unpacks four times. When tiles are too
 * few to fill the GPU, several blocks split each one's pages, and a second kernel merges them. */
#include "ops/gpu/portable/gqa_splits.cuh"

namespace
{

constexpr int TEAM = 16, TEAMS = 8, THREADS = TEAMS * TEAM;
constexpr int LANE_KEYS = PAGE_TOKENS / TEAM;
constexpr int PREFILL_DEPTH = 4; /* queries of a team */

/* Padding keeps the lanes of a team, and the teams of a warp, in different banks. */
template <int WIDTH, int DEPTH>
struct tile_memory {
    uint4 keys[PAGE_TOKENS][WIDTH / 8 + 1];
    uint4 values[PAGE_TOKENS][WIDTH / 8];
    float queries[TEAMS * DEPTH][WIDTH + 4];
    float weights[TEAMS * DEPTH][PAGE_TOKENS + 4];
};

/* What a lane holds of its team's queries. Its channels are the pairs lane, lane + TEAM, ... */
template <int WIDTH, int DEPTH>
struct team_queries {
    using memory = tile_memory<WIDTH, DEPTH>;
    static constexpr int PAIRS = WIDTH / 2 / TEAM;

    int first, lane;   /* the team's first query of the tile, and this thread's place in the team */
    int length[DEPTH]; /* how many keys each may see */
    float greatest[DEPTH];
    float mass[DEPTH]; /* of this lane's keys */
    float2 sums[DEPTH][PAIRS];

    DEVICE void score(const memory &m, float (&scores)[DEPTH][LANE_KEYS]) const
    {
#pragma unroll 2
        for (int vector = 0; vector < WIDTH / 8; vector++) {
            float query[DEPTH][8];
#pragma unroll
            for (int q = 0; q < DEPTH; q++)
                load_f32x8(&m.queries[first + q][8 * vector], query[q]);
#pragma unroll
            for (int k = 0; k < LANE_KEYS; k++) {
                float key[8];
                unpack_bf16x8(m.keys[k * TEAM + lane][vector], key);
#pragma unroll
                for (int i = 0; i < 8 * DEPTH; i++)
                    scores[i / 8][k] += query[i / 8][i % 8] * key[i % 8];
            }
        }
    }

    /* Leaves the weights of the page that starts at `position`, and rescales what earlier pages added. */
    DEVICE void weigh(memory &m, int position)
    {
        float scores[DEPTH][LANE_KEYS] = {};
        score(m, scores);
#pragma unroll
        for (int q = 0; q < DEPTH; q++) {
            float top = greatest[q];
#pragma unroll
            for (int k = 0; k < LANE_KEYS; k++) {
                scores[q][k] = position + k * TEAM + lane < length[q] ? scores[q][k] : -INFINITY;
                top = fmaxf(top, scores[q][k]);
            }
            top = lanes_max<TEAM>(top);
            float kept = __expf(greatest[q] - top);
            greatest[q] = top;
            mass[q] *= kept;
#pragma unroll
            for (int i = 0; i < PAIRS; i++)
                sums[q][i] = make_float2(sums[q][i].x * kept, sums[q][i].y * kept);
#pragma unroll
            for (int k = 0; k < LANE_KEYS; k++) {
                float weight = __expf(scores[q][k] - top);
                mass[q] += weight;
                m.weights[first + q][k * TEAM + lane] = weight;
            }
        }
    }

    DEVICE void add_values(const memory &m, int n_keys)
    {
#pragma unroll 4
        for (int key = 0; key < n_keys; key++) {
#pragma unroll
            for (int i = 0; i < PAIRS; i++) {
                uint32_t pair = reinterpret_cast<const uint32_t *>(m.values[key])[i * TEAM + lane];
#pragma unroll
                for (int q = 0; q < DEPTH; q++) {
                    sums[q][i].x += m.weights[first + q][key] * low_bf16(pair);
                    sums[q][i].y += m.weights[first + q][key] * high_bf16(pair);
                }
            }
        }
    }
};

/* The rows of a tile that belong to one sequence, and the tile's heads. Query i of the tile is head
 * i % n_heads of row i / n_heads. */
struct tile_piece {
    batch_token start;
    int first_row, n_tokens;
    int kv_head, first_head, n_heads;

    DEVICE int n_queries() const
    {
        return n_tokens * n_heads;
    }

    DEVICE int length_of(int query) const
    {
        return start.slot != NO_SLOT && query < n_queries() ? start.position + query / n_heads + 1 : 0;
    }

    /* Among all heads of all rows. */
    DEVICE int64_t index_of(int query, const gqa_args &args) const
    {
        return (int64_t)(first_row + query / n_heads) * args.n_heads + first_head + query % n_heads;
    }
};

template <int WIDTH, int DEPTH>
DEVICE void load_queries(tile_memory<WIDTH, DEPTH> &m, const gqa_args &args, const tile_piece &piece)
{
    const auto *queries = static_cast<const bf16 *>(args.queries);
    for (int i = (int)threadIdx.x; i < TEAMS * DEPTH * WIDTH / 8; i += THREADS) {
        int query = i / (WIDTH / 8), channel = i % (WIDTH / 8) * 8;
        float values[8] = {};
        if (query < piece.n_queries())
            load_bf16x8(queries + piece.index_of(query, args) * WIDTH + channel, values);
#pragma unroll
        for (int j = 0; j < 8; j++)
            m.queries[query][channel + j] = values[j] * args.scale;
    }
}

/* Rows from n_keys on may never have been written, and become zeros. */
template <int WIDTH, int DEPTH>
DEVICE void load_page(tile_memory<WIDTH, DEPTH> &m, const gqa_args &args, const tile_piece &piece,
                      int position, int n_keys)
{
    constexpr int VECTORS = WIDTH / 8, STRIDE = THREADS / VECTORS, LOADS = PAGE_TOKENS / STRIDE;
    int first = (int)threadIdx.x / VECTORS, vector = (int)threadIdx.x % VECTORS;
    const auto *page = static_cast<const uint4 *>(
        paged_row(args.cache, args.batch.pages + piece.start.first_page, position));
    uint4 keys[LOADS], values[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        int row = first + i * STRIDE;
        const uint4 *key = page + row * (args.cache.row_bytes / 16) + piece.kv_head * VECTORS + vector;
        keys[i] = load_16_bytes_if(row < n_keys, key);
        values[i] = load_16_bytes_if(row < n_keys, key + args.n_kv_heads * VECTORS);
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        m.keys[first + i * STRIDE][vector] = keys[i];
        m.values[first + i * STRIDE][vector] = values[i];
    }
}

template <int WIDTH, int DEPTH>
DEVICE void store_results(const team_queries<WIDTH, DEPTH> &own, const gqa_pass &p, const tile_piece &piece,
                          int split)
{
#pragma unroll
    for (int q = 0; q < DEPTH; q++) {
        float mass = lanes_sum<TEAM>(own.mass[q]);
        if (own.first + q >= piece.n_queries())
            continue;
        int64_t index = piece.index_of(own.first + q, p.args);
#pragma unroll
        for (int i = 0; i < own.PAIRS; i++) {
            float2 sum = own.sums[q][i];
            if (p.n_splits > 1)
                reinterpret_cast<float2 *>(partials_of(p, index, split))[i * TEAM + own.lane] = sum;
            else
                static_cast<uint32_t *>(p.args.out)[index * (WIDTH / 2) + i * TEAM + own.lane] =
                    pack_bf16(over_mass(sum.x, mass), over_mass(sum.y, mass));
        }
        if (p.n_splits > 1 && own.lane == 0)
            *reinterpret_cast<float2 *>(partials_of(p, index, split) + WIDTH) =
                make_float2(own.greatest[q], mass);
    }
}

template <int WIDTH, int DEPTH>
DEVICE void attend_piece(const gqa_pass &p, const tile_piece &piece, int split)
{
    auto &m = *shared_memory<tile_memory<WIDTH, DEPTH>>();
    team_queries<WIDTH, DEPTH> own = {};
    own.first = (int)threadIdx.x / TEAM * DEPTH;
    own.lane = (int)threadIdx.x % TEAM;
#pragma unroll
    for (int q = 0; q < DEPTH; q++) {
        own.length[q] = piece.length_of(own.first + q);
        own.greatest[q] = NO_SCORE;
    }
    bool warp_has_queries = (int)threadIdx.x / LANES * (LANES / TEAM) * DEPTH < piece.n_queries();
    int length = piece.length_of(piece.n_queries() - 1), n_pages = CEIL_DIV(length, PAGE_TOKENS);

    load_queries(m, p.args, piece);
    for (int page = n_pages * split / p.n_splits; page < n_pages * (split + 1) / p.n_splits; page++) {
        int position = page * PAGE_TOKENS, n_keys = min(length - position, (int)PAGE_TOKENS);
        load_page(m, p.args, piece, position, n_keys);
        __syncthreads();
        if (warp_has_queries) {
            own.weigh(m, position);
            warp_barrier();
            own.add_values(m, n_keys);
        }
        __syncthreads();
    }
    store_results(own, p, piece, split);
}

/* Along x are the tiles of rows, each with its splits, and along y the tiles of each key head's group. */
template <int WIDTH, int DEPTH>
__global__ void __launch_bounds__(THREADS) attend_tiles(gqa_pass p)
{
    const batch_view &batch = p.args.batch;
    /* Later tokens of a prefill see more keys, so their blocks start first. */
    int block = (int)(gridDim.x - 1 - blockIdx.x);
    int group = p.args.n_heads / p.args.n_kv_heads, group_tiles = CEIL_DIV(group, p.tile_heads);
    int skipped = (int)blockIdx.y % group_tiles * p.tile_heads;
    tile_piece piece = {};
    piece.first_row = p.first_row + block / p.n_splits * p.tile_rows;
    piece.kv_head = (int)blockIdx.y / group_tiles;
    piece.first_head = piece.kv_head * group + skipped;
    piece.n_heads = min(p.tile_heads, group - skipped);
    int end = min(piece.first_row + p.tile_rows, p.first_row + p.n_tokens);
    pdl_wait();

    /* A tile that straddles sequences takes them in turn, so that none can spoil another's results. */
    for (; piece.first_row < end; piece.first_row += piece.n_tokens) {
        piece.start = batch.token_info[piece.first_row];
        batch_seq seq = piece.start.slot == NO_SLOT ? batch_seq{piece.first_row, 1, 0, NO_SLOT}
                                                    : batch.seqs[piece.start.seq];
        piece.n_tokens = min(end, seq.first_row + seq.n_tokens) - piece.first_row;
        attend_piece<WIDTH, DEPTH>(p, piece, block % p.n_splits);
    }
}

template <int WIDTH, int DEPTH>
void attend_rows(const gqa_args &args, int first_row, int n_tokens, const op_context *context)
{
    static_assert(sizeof(tile_memory<WIDTH, DEPTH>) <= 64 << 10, "a portable kernel has 64 KB");
    if (n_tokens == 0)
        return;
    int group = args.n_heads / args.n_kv_heads, tile_heads = MIN(group, TEAMS * DEPTH);
    int tile_rows = DEPTH == 1 ? 1 : TEAMS * DEPTH / tile_heads;
    int n_row_tiles = CEIL_DIV(n_tokens, tile_rows),
        n_head_tiles = args.n_kv_heads * CEIL_DIV(group, tile_heads);
    int n_splits = count_splits(n_row_tiles, n_head_tiles, args.batch.max_length, context);

    const gqa_pass pass = {
        args, first_row, n_tokens, tile_rows, tile_heads, n_splits, static_cast<float *>(context->scratch)};
    launch(attend_tiles<WIDTH, DEPTH>,
           {dim3(n_row_tiles * n_splits, n_head_tiles), THREADS, sizeof(tile_memory<WIDTH, DEPTH>)}, pass,
           context);
    if (n_splits > 1)
        launch(merge_splits, {dim3(n_tokens * args.n_heads), WIDTH}, pass, context);
}

template <int WIDTH>
void attend_batch(const gqa_args &args, const op_context *context)
{
    int n_decode_tokens = args.batch.n_decode_tokens;
    attend_rows<WIDTH, 1>(args, 0, n_decode_tokens, context);
    attend_rows<WIDTH, PREFILL_DEPTH>(args, n_decode_tokens, args.batch.n_tokens - n_decode_tokens, context);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    return unsupported_heads(static_cast<const gqa_args *>(untyped)->head_dim, context);
}

size_t scratch_bytes(const void *untyped, const op_context *context)
{
    return partials_bytes(TEAMS * PREFILL_DEPTH, static_cast<const gqa_args *>(untyped)->head_dim, context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const gqa_args *>(untyped);
    (args.head_dim == 64 ? attend_batch<64> : attend_batch<128>)(args, context);
}

} // namespace

extern const kernel portable_gqa = {OP_GQA, "portable/gqa", 0, unsupported_reason, scratch_bytes, run};
