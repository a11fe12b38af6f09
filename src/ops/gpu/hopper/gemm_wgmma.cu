/* The large-M GEMM for BF16 and FP8 weights. Limit: tensor cores, fed from L2.
 *
 * One persistent block on each SM walks over tiles of 128 tokens. Producer warps keep a ring of stages filled
 * by TMA, across tile boundaries, and two consumer warpgroups each multiply 64 tokens. A tile's weights are
 * two halves: neighbouring rows of one matrix, or the same rows of gate and up, which puts both inputs of the
 * activation function in one thread. FP8 sums are scaled and added in F32 after every 128 inputs, while the
 * other warpgroup has the tensor cores. A separate warp fetches the scales, so that the consumers never wait
 * for global memory.
 *
 * With enough tokens, two blocks form a cluster that takes 256. Each fetches one half of the weights and
 * multicasts it, which saves a third of the traffic from L2. With few tiles, a cluster's blocks may instead
 * each take half of one tile's inputs (split-K). */
#include "ops/gpu/hopper/gemm_epilogue_wgmma.cuh"

namespace
{

constexpr int THREADS = 3 * WARPGROUP, MAX_STAGES = 12;
/* So many tiles of tokens run together, so that they stay in L2 while the weights pass by. */
constexpr int BAND_TILES = 16;

/* The barriers, scales and tile description that go with a stage. */
struct stage_notes {
    mbarrier filled, emptied;
    float weight_scales[2], x_scales[GEMM_TILE_ROWS];
    tile starting; /* This is set in a tile's first stage. */
};

/* A block's first instructions wait for each cache line of these parameters, so the fields that they read
 * come first. */
struct gemm_params {
    int cluster_size; /* blocks in a cluster: 1 or 2 */
    int n_splits;
    bool joins_splits; /* a cluster is one tile's two splits, and `cluster_size` is 1 */
    bool reads_weights_once;
    int box_weights; /* rows of weights in one TMA copy */

    /* Shared memory holds the stages, the epilogue's panels, any split-K sums, and the stages' notes. A stage
     * is box_rows of x and then the weights, so a GEMM with few tokens gets a longer ring. The tensor cores
     * then read past x into the weights, which only affects sums that are not stored. */
    int box_rows, x_bytes, stage_bytes, n_stages, notes_at;

    int n_column_tiles;
    struct {
        int end, in_group, n_steps;
    } column_tiles[MAX_PROJECTIONS];
    gemm product;
    struct {
        CUtensorMap x, weight, up, out;
    } maps[MAX_PROJECTIONS];

    DEVICE uint8_t *stage(ring_cursor at) const
    {
        return shared_memory<uint8_t>() + at.stage * stage_bytes;
    }

    DEVICE stage_notes &notes(ring_cursor at) const
    {
        return reinterpret_cast<stage_notes *>(shared_memory<uint8_t>() + notes_at)[at.stage];
    }

    DEVICE uint64_t *mailbox() const
    {
        return reinterpret_cast<uint64_t *>(&notes({n_stages}));
    }
};

/* A fast division, which is exact for counts under 2^22. A block's first copy waits for several divisions,
 * and this cuts that wait to a third. */
DEVICE int quotient(int count, int divisor)
{
    int guess = (int)__fdividef((float)count, (float)divisor), rest = count - guess * divisor;
    return guess + (rest >= divisor) - (rest < 0);
}

template <int HALF>
struct tile_walk {
    const gemm_params &p;
    int cluster_shift = p.cluster_size - 1;
    int n_row_tiles = p.product.n_experts ? uniform(*p.product.groups.n_tiles)
                                          : ((p.product.n_tokens - 1) / GEMM_TILE_ROWS >> cluster_shift) + 1;
    int index = blockIdx.x >> cluster_shift;

    DEVICE bool has_next() const
    {
        return index < n_row_tiles * p.n_column_tiles * p.n_splits;
    }

    DEVICE void skip()
    {
        index += gridDim.x >> cluster_shift;
    }

    DEVICE bool next(tile &t)
    {
        if (!has_next())
            return false;
        int whole = quotient(index, p.n_splits), full_height = BAND_TILES >> cluster_shift;
        t.split = index - whole * p.n_splits;
        skip();
        int band = quotient(whole, full_height * p.n_column_tiles),
            in_band = whole - band * full_height * p.n_column_tiles;
        int height = min(full_height, n_row_tiles - band * full_height),
            column_tile = quotient(in_band, height);
        int row_tile = band * full_height + in_band - column_tile * height;

        for (t.part = 0; column_tile >= p.column_tiles[t.part].end;)
            t.part++;
        column_tile -= t.part ? p.column_tiles[t.part - 1].end : 0;
        auto [end, group_tiles, n_steps] = p.column_tiles[t.part];
        t.group = quotient(column_tile, group_tiles);
        t.column = (column_tile - t.group * group_tiles) * tile_columns(p.product, HALF);
        t.first_step = quotient(n_steps * t.split, p.n_splits);
        t.n_steps = quotient(n_steps * (t.split + 1), p.n_splits) - t.first_step;

        int first_row = row_tile * p.cluster_size * GEMM_TILE_ROWS,
            skipped = (blockIdx.x & cluster_shift) * GEMM_TILE_ROWS;
        expert_tile rows = {0, first_row, p.product.n_tokens - first_row};
        if (p.product.n_experts)
            rows = p.product.groups.tiles[row_tile];
        t.expert = rows.expert, t.first_row = rows.first_place + skipped,
        t.n_tokens = rows.n_places - skipped;
        return true;
    }
};

/* The third coordinate of a weight's tensor map: the expert's place in the arena, or the head. */
DEVICE int weight_plane(const expert_matrices &weight, const tile &t)
{
    if (!weight.table)
        return t.group;
    int64_t offset = (const uint8_t *)weight.table[t.expert].data - (const uint8_t *)weight.arena.data;
    return (int)(offset / (weight.arena.n_out * matrix_row_bytes(weight.arena)));
}

/* ---- Loading ---- */

/* Each of the following producers is a whole warp, since one thread could not issue all of a short step's
 * copies in time. */

/* Unless the weights depend on the routing, this starts before the previous kernel has finished. */
template <int HALF>
DEVICE void load_weights(const gemm_params &p, int half)
{
    int first = half * HALF, n_bytes = p.box_weights * SWIZZLE_BYTES;
    bool copies = p.cluster_size > 1 ? (int)blockIdx.x % 2 == half : first + p.box_weights <= 2 * HALF;
    n_bytes *= copies || p.cluster_size > 1;
    tile_walk<HALF> walk = {p};
    ring_cursor at;
    for (tile t; walk.next(t);) {
        const gemm_part &part = p.product.parts[t.part];
        bool is_up = half && p.product.is_gated;
        const CUtensorMap &map = (&p.maps[uniform(t.part)].weight)[is_up];
        int3 from = {uniform(t.first_step) * SWIZZLE_BYTES,
                     uniform(t.column + (p.product.is_gated ? 0 : first)),
                     uniform(weight_plane(is_up ? part.up : part.weight, t))};
#pragma unroll 1
        for (int n_left = uniform(t.n_steps); n_left > 0;
             n_left--, from.x += SWIZZLE_BYTES, at.advance(p.n_stages)) {
            stage_notes &notes = p.notes(at);
            uint8_t *to = p.stage(at) + p.x_bytes + first * SWIZZLE_BYTES;
            notes.emptied.wait_phase(at.round - 1);
            if (!elect_one())
                continue;
            notes.filled.arrive_expect_tx(n_bytes);
            if (copies && p.cluster_size > 1)
                tma_load_multicast(to, map, from, notes.filled);
            else if (copies && p.reads_weights_once)
                tma_load_evict_first(to, map, from, notes.filled);
            else if (copies)
                tma_load(to, map, from, notes.filled);
        }
    }
    /* A block must outlive its partner's last arrivals. */
    for (int i = 0; p.cluster_size > 1 && i < p.n_stages; i++, at.advance(p.n_stages))
        p.notes(at).emptied.wait_phase(at.round - 1);
}

template <int HALF>
DEVICE void load_x(const gemm_params &p)
{
    tile_walk<HALF> walk = {p};
    ring_cursor at;
    for (tile t; walk.next(t);) {
        const CUtensorMap &map = p.maps[uniform(t.part)].x;
        int3 from = {uniform(t.first_step) * SWIZZLE_BYTES, uniform(t.group), uniform(t.first_row)};
        p.notes(at).emptied.wait_phase(at.round - 1);
        if (elect_one())
            p.notes(at).starting = t;
#pragma unroll 1
        for (int n_left = uniform(t.n_steps); n_left > 0;
             n_left--, from.x += SWIZZLE_BYTES, at.advance(p.n_stages)) {
            stage_notes &notes = p.notes(at);
            notes.emptied.wait_phase(at.round - 1);
            if (elect_one()) {
                notes.filled.arrive_expect_tx(p.box_rows * SWIZZLE_BYTES);
                tma_load(p.stage(at), map, from, notes.filled);
            }
        }
    }
}

template <int HALF>
DEVICE void load_scales(const gemm_params &p)
{
    tile_walk<HALF> walk = {p};
    ring_cursor at;
    int lane = threadIdx.x % LANES;
    for (tile t; walk.next(t);) {
        const gemm_part &part = p.product.parts[t.part];
        const expert_matrices &weight = lane % 2 && p.product.is_gated ? part.up : part.weight;
        int row = min(t.column + (p.product.is_gated ? 0 : lane % 2 * HALF), weight.arena.n_out - 1);
        const float *of_weights =
            scales_of_row(weight.table ? expert_matrix(weight, t.expert) : weight.arena, row) + t.first_step;
        const float *of_x = part.x.scales + (int64_t)t.first_step * p.product.n_tokens + t.first_row;
        int64_t stride = p.product.n_tokens;
#pragma unroll 1
        for (int step = 0, n_steps = uniform(t.n_steps); step < n_steps;
             step++, of_x += stride, at.advance(p.n_stages)) {
            stage_notes &notes = p.notes(at);
            notes.emptied.wait_phase(at.round - 1);
#pragma unroll
            for (int first = 0; first < GEMM_TILE_ROWS; first += LANES)
                if (first + lane < t.n_tokens)
                    cp_async_float(&notes.x_scales[first + lane], of_x + first + lane);
            if (lane < 2)
                cp_async_float(&notes.weight_scales[lane], of_weights + step);
            notes.filled.arrive_after_copies();
        }
    }
}

/* ---- Multiplying ---- */

/* A consumer warpgroup's view of the ring. The tensor cores idle during every instruction between two steps,
 * so it only increments addresses, which the compiler keeps in uniform registers. */
struct ring_reader {
    const gemm_params &p;
    uint32_t x_low;       /* the low word of the descriptor of the warpgroup's x */
    uint32_t lanes_notes; /* the first stage's `emptied`, in the block that this lane signals */
    int to_weights, x_step = p.stage_bytes / 16, notes_end = p.n_stages * sizeof(stage_notes);
    int notes_offset = 0, round = 0;
    bool has_stage = false;

    /* Moves the addresses to uniform registers, which also stops the compiler from deriving them again in
     * every step. */
    DEVICE void make_uniform()
    {
        x_low = uniform(x_low), to_weights = uniform(to_weights), x_step = uniform(x_step);
        notes_end = uniform(notes_end), notes_offset = uniform(notes_offset), round = uniform(round);
    }

    DEVICE stage_notes &notes() const
    {
        return *reinterpret_cast<stage_notes *>(shared_memory<uint8_t>() + p.notes_at + notes_offset);
    }

    /* The descriptor of the operand that starts 16 * offset bytes after x. */
    DEVICE uint64_t operand(int offset) const
    {
        return wgmma_descriptor(p.stage({0})) >> 32 << 32 | (x_low + offset);
    }

    DEVICE void await_stage()
    {
        if (!has_stage)
            notes().filled.wait_phase(round);
    }

    /* Moves to the next stage, and returns the argument for give_back(). It tests that stage's barrier now,
     * while wgmmas are running. */
    DEVICE int advance()
    {
        int left = notes_offset;
        x_low += x_step, notes_offset += sizeof(stage_notes);
        if (notes_offset == notes_end)
            x_low -= p.n_stages * x_step, notes_offset = 0, round ^= 1;
        has_stage = notes().filled.test_phase(round);
        return left;
    }

    DEVICE void give_back(int left) const
    {
        if ((int)threadIdx.x % LANES < p.cluster_size)
            arrive_in_cluster(lanes_notes + left);
    }

    DEVICE void skip(int n_steps)
    {
#pragma unroll 1
        for (int step = 0; step < n_steps; step++) {
            await_stage();
            warp_barrier();
            give_back(advance());
        }
    }
};

template <int HALF>
DEVICE void multiply_bf16(float (&sums)[HALF], ring_reader &ring, int n_steps)
{
    int earlier = 0;
#pragma unroll 1
    for (int step = 0; step < n_steps; step++) {
        ring.await_stage();
        wgmma_fence(sums);
#pragma unroll
        for (int k = 0; k < 4; k++)
            wgmma_bf16(sums, ring.operand(2 * k), ring.operand(ring.to_weights + 2 * k), k > 0 || step > 0);
        wgmma_commit();
        int left = ring.advance();
        wgmma_wait<1>(sums);
        if (step > 0)
            ring.give_back(earlier);
        earlier = left;
    }
    wgmma_wait<0>(sums);
    ring.give_back(earlier);
}

template <int HALF>
DEVICE void multiply_fp8(float (&sums)[HALF], ring_reader &ring, int n_steps, int row)
{
    /* There are registers for two copies of only half of a wide tile, so it is multiplied in two passes. */
    constexpr int PASS_SUMS = HALF == WIDE_HALF ? HALF / 2 : HALF;
    float unscaled[PASS_SUMS];
#pragma unroll
    for (float &sum : sums)
        sum = 0;
#pragma unroll 1
    for (int step = 0; step < n_steps; step++) {
        ring.await_stage();
        float scales[2][2]; /* by half, and row */
#pragma unroll
        for (int first = 0; first < HALF; first += PASS_SUMS) {
            int weights = ring.to_weights + 2 * first * SWIZZLE_BYTES / 16;
            wgmma_fence(unscaled);
#pragma unroll
            for (int k = 0; k < 4; k++)
                wgmma_fp8(unscaled, ring.operand(2 * k), ring.operand(weights + 2 * k), k > 0);
            wgmma_commit();
            if (first == 0) {
                /* This is volatile, since the compiler would otherwise load the scales between two wgmmas. */
                const volatile stage_notes &notes = ring.notes();
                float of_weights[2] = {notes.weight_scales[0], notes.weight_scales[1]};
                float of_x[2] = {notes.x_scales[row], notes.x_scales[row + 8]};
#pragma unroll
                for (int i = 0; i < 4; i++)
                    scales[i / 2][i % 2] = of_weights[i / 2] * of_x[i % 2];
            }
            bool is_last = first + PASS_SUMS == HALF;
            int left = is_last ? ring.advance() : 0;
            wgmma_wait<0>(unscaled);
            if (is_last)
                ring.give_back(left);
#pragma unroll
            for (int i = first; i < first + PASS_SUMS; i++)
                sums[i] += unscaled[i - first] * scales[i / (HALF / 2)][i / 2 % 2];
        }
    }
}

/* Adds up a cluster's two splits. Block i ends up with the totals of warpgroup i, and only that warpgroup
 * gets true. */
template <int HALF>
DEVICE bool join_splits(float (&sums)[HALF], const gemm_params &p, int warpgroup)
{
    auto vectors =
        reinterpret_cast<float4 *>(p.stage({p.n_stages}) + OUTGOING_BYTES) + threadIdx.x % WARPGROUP;
    bool keeps = warpgroup == (int)blockIdx.x % 2;
    if (keeps)
        wait_cluster_mbarrier(p.mailbox());
#pragma unroll
    for (int i = 0; i < HALF; i += 4) {
        float4 *place = vectors + i / 4 * WARPGROUP;
        if (keeps)
            sums[i] += place->x, sums[i + 1] += place->y, sums[i + 2] += place->z, sums[i + 3] += place->w;
        else
            send_to_block(warpgroup, place, make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]),
                          p.mailbox());
    }
    return keeps;
}

template <bool IS_FP8, int HALF>
DEVICE void multiply_tiles(const gemm_params &p, int warp)
{
    int warpgroup = warp / 4, first_row = 64 * warpgroup,
        own_rank = p.cluster_size > 1 || p.joins_splits ? blockIdx.x % 2 : 0;
    ring_reader ring = {
        p, (uint32_t)wgmma_descriptor(p.stage({0}) + first_row * SWIZZLE_BYTES),
        address_in_block(&p.notes({0}).emptied, own_rank ^ (threadIdx.x & (p.cluster_size - 1))),
        (p.x_bytes - first_row * SWIZZLE_BYTES) / 16};
    uint8_t *panels = p.stage({p.n_stages}) + warp * (OUTGOING_BYTES / MULTIPLYING_WARPS);
    for (tile_walk<HALF> walk = {p}; walk.has_next(); walk.skip()) {
        ring.make_uniform();
        ring.await_stage();
        ring.has_stage = true;
        tile t = ring.notes().starting;
        t.part = uniform(t.part), t.n_tokens = uniform(t.n_tokens), t.n_steps = uniform(t.n_steps);
        if (first_row >= t.n_tokens) {
            ring.skip(t.n_steps);
            continue;
        }
        float sums[HALF];
        if constexpr (IS_FP8)
            multiply_fp8(sums, ring, t.n_steps, shuffle(first_row + sums_row(0), threadIdx.x));
        else
            multiply_bf16(sums, ring, t.n_steps);
        if constexpr (HALF <= MIDDLE_HALF)
            if (p.joins_splits && (t.split = 0, !join_splits(sums, p, warpgroup)))
                return;
        store_tile({panels, p.maps[t.part].out, p.product, t, warp}, sums);
        warp_barrier();
    }
    tma_store_wait();
}

template <bool IS_FP8, int HALF>
__global__ void __launch_bounds__(THREADS, 1) tiled_product(const __grid_constant__ gemm_params p)
{
    enum { FIRST_HALF = MULTIPLYING_WARPS, SECOND_HALF, X, SCALES };
    aligned_shared<uint8_t>();
    int warp = uniform(threadIdx.x / LANES);
    if ((warp == FIRST_HALF || warp == X) && elect_one())
        prefetch_tensor_map(warp == X ? p.maps[0].x : p.maps[0].weight);
    if ((int)threadIdx.x < p.n_stages) {
        p.notes({(int)threadIdx.x}).filled.init(3 + IS_FP8 * LANES);
        p.notes({(int)threadIdx.x}).emptied.init(p.cluster_size * MULTIPLYING_WARPS);
        if (threadIdx.x == 0)
            init_cluster_mbarrier(p.mailbox(), HALF * WARPGROUP * sizeof(float));
        fence_mbarrier_init();
    }
    /* With joined splits, only the sums wait for the other block. */
    bool is_cluster = p.cluster_size > 1 || p.joins_splits;
    if (is_cluster)
        cluster_arrive();
    __syncthreads();
    if (warp >= FIRST_HALF) {
        give_up_registers<56>();
        if (p.cluster_size > 1)
            cluster_wait();
        if (warp > SECOND_HALF || p.product.n_experts) {
            pdl_wait();
            pdl_launch_dependents();
        }
        if (warp == SCALES && p.product.parts[0].has_whole_vectors && elect_one())
            prefetch_tensor_map(p.maps[0].out);
        if (warp <= SECOND_HALF)
            load_weights<HALF>(p, warp - FIRST_HALF);
        else if (warp == X)
            load_x<HALF>(p);
        else if (IS_FP8)
            load_scales<HALF>(p);
    } else {
        take_registers<224>();
        if (is_cluster)
            cluster_wait();
        pdl_wait();
        pdl_launch_dependents();
        multiply_tiles<IS_FP8, HALF>(p, warp);
    }
}

CUtensorMap map_weight(const gemm &product, const gemm_part &part, const matrix &weight, int half)
{
    cuuint64_t row_bytes = matrix_row_bytes(weight), n_rows = group_columns(part);
    cuuint64_t n_planes = product.n_experts ? product.n_experts : part.n_groups;
    return make_tensor_map(weight.data, {row_bytes, n_rows, n_planes}, {row_bytes, n_rows * row_bytes}, half,
                           1, product.n_experts > 0);
}

CUtensorMap map_input(const gemm &product, const gemm_part &part, int box_rows)
{
    cuuint64_t value_bytes = format_value_bytes(part.weight.arena.format);
    cuuint64_t stride = part.x.stride * value_bytes, row_bytes = matrix_row_bytes(part.weight.arena);
    return make_tensor_map(part.x.data, {row_bytes, (cuuint64_t)part.n_groups, (cuuint64_t)product.n_tokens},
                           {part.n_groups > 1 ? part.x_group_stride * value_bytes : stride, stride}, 1,
                           box_rows);
}

CUtensorMap map_output(const gemm &product, const gemm_part &part)
{
    cuuint64_t value_bytes = part.out_scales ? 1 : 2, group_bytes = group_columns(part) * value_bytes;
    return make_tensor_map(part.out, {group_bytes, (cuuint64_t)part.n_groups, (cuuint64_t)product.n_tokens},
                           {group_bytes, part.out_stride * value_bytes}, 1, WARP_ROWS);
}

/* Returns the bytes that a block needs. */
size_t lay_out_shared_memory(gemm_params &p, int half)
{
    int outgoing_bytes = OUTGOING_BYTES + (p.joins_splits ? half * WARPGROUP * sizeof(float) : 0);
    p.x_bytes = ROUND_UP(p.box_rows * SWIZZLE_BYTES, SWIZZLE_ALIGNMENT);
    p.stage_bytes = p.x_bytes + 2 * half * SWIZZLE_BYTES;
    p.n_stages = MIN((MAX_SHARED_BYTES - outgoing_bytes - (int)sizeof(uint64_t)) /
                         (p.stage_bytes + (int)sizeof(stage_notes)),
                     MAX_STAGES);
    p.notes_at = p.n_stages * p.stage_bytes + outgoing_bytes;
    return p.notes_at + p.n_stages * sizeof(stage_notes) + sizeof(uint64_t);
}

template <int HALF>
void launch_product(const gemm &product, gemm_shape shape, const op_context *context)
{
    gemm_params p = {.n_splits = shape.n_splits, .joins_splits = shape.joins_splits(), .product = product};
    p.cluster_size = p.joins_splits ? 1 : CEIL_DIV(cluster_tile_rows(product), GEMM_TILE_ROWS);
    p.box_rows = MIN(MIN(product.n_tokens, cluster_tile_rows(product)), GEMM_TILE_ROWS);
    p.reads_weights_once = cluster_tile_rows(product) <= GEMM_TILE_ROWS &&
                           (product.n_experts || product.n_tokens <= GEMM_TILE_ROWS);
    p.box_weights = p.cluster_size > 1 || product.is_gated ? HALF : 2 * HALF;
    for (int i = 0; i < product.n_parts; i++) {
        const gemm_part &part = product.parts[i];
        p.maps[i].x = map_input(product, part, p.box_rows);
        p.maps[i].weight = map_weight(product, part, part.weight.arena, p.box_weights);
        if (has_whole_vectors(part))
            p.maps[i].out = map_output(product, part);
        if (product.is_gated)
            p.maps[i].up = map_weight(product, part, part.up.arena, HALF);
        p.n_column_tiles = count_column_tiles(product, i + 1, HALF);
        p.column_tiles[i] = {p.n_column_tiles, CEIL_DIV(group_columns(part), tile_columns(product, HALF)),
                             count_steps(part)};
        p.product.parts[i].has_whole_vectors = has_whole_vectors(part);
    }
    int n_tiles = p.joins_splits ? CEIL_DIV(product.n_tokens, GEMM_TILE_ROWS) * p.n_column_tiles
                                 : count_tiles(product, HALF);
    int n_blocks = MIN(p.n_splits * n_tiles, context->device->n_sms / p.cluster_size * p.cluster_size);
    launch_shape blocks = {dim3(n_blocks), THREADS, lay_out_shared_memory(p, HALF),
                           p.joins_splits ? 2 : p.cluster_size};
    bool is_fp8 = product.parts[0].weight.arena.format == FORMAT_FP8_BLOCK;
    launch(is_fp8 ? tiled_product<HALF != UNEVEN_HALF, HALF> : tiled_product<false, HALF>, blocks, p,
           context);
}

} // namespace

void run_gemm(const gemm &product, gemm_shape shape, const op_context *context)
{
    auto launch_tiles = shape.half == WIDE_HALF     ? launch_product<WIDE_HALF>
                        : shape.half == UNEVEN_HALF ? launch_product<UNEVEN_HALF>
                        : shape.half == MIDDLE_HALF ? launch_product<MIDDLE_HALF>
                                                    : launch_product<NARROW_HALF>;
    launch_tiles(product, shape, context);
}
