/* The tiled matrix product. Limit: tensor cores, fed from L2.
 *
 * One block stays on each SM and walks over tiles of 128 rows. One thread keeps a ring of stages filled
 * by tensor copies, across tile boundaries; two warpgroups each multiply 64 rows. A tile's weights are
 * two halves: neighbouring rows of one matrix, or the same rows of gate and up, which puts both inputs of
 * the activation in one thread. FP8 sums are scaled and added in F32 after every 128 inputs, while the
 * other warpgroup has the tensor cores.
 *
 * With enough rows, two blocks form a cluster that takes 256: each fetches one half of the weights for
 * both, which saves a third of the traffic from L2. With few tiles, a cluster's blocks may instead each take
 * half of one tile's inputs. */
#include "ops/gpu/hopper/gemm_wgmma.cuh"

#include "ops/gpu/hopper/wgmma.cuh"

namespace
{

constexpr int THREADS = 3 * WARPGROUP;
constexpr int MULTIPLYING_WARPS = 8;
/* Row tiles that run together, so that they stay in L2 while the weights pass by. */
constexpr int BAND_TILES = 16;

struct gemm_params {
    struct {
        CUtensorMap x, weight, up;
    } maps[MAX_PROJECTIONS];
    gemm product;
    int end_columns[MAX_PROJECTIONS]; /* in tiles */
    int team;                         /* blocks in a cluster: 1 or 2 */
    int n_splits;
    bool joins_splits; /* a cluster is one tile's two splits, and `team` is 1 */
    int box_rows;      /* of x. Later rows of a stage hold anything, and their sums are not stored */
    bool reads_weights_once;
};

template <int HALF>
struct gemm_shared {
    static constexpr int N_STAGES = (200 << 10) / ((GEMM_TILE_ROWS + 2 * HALF) * SWIZZLE_BYTES);
    struct stage {
        uint8_t x[GEMM_TILE_ROWS][SWIZZLE_BYTES];
        uint8_t weights[2][HALF][SWIZZLE_BYTES];
    } stages[N_STAGES];
    store_buffer buffers[MULTIPLYING_WARPS];
    async_barrier filled[N_STAGES], emptied[N_STAGES];
};

/* One block's part of a team's tile. It may have no rows. */
struct tile {
    int part, group, column; /* the column counts within the group */
    int expert, first_row, n_rows;
    int split, first_step, n_steps;
};

template <int HALF>
struct tile_walk {
    const gemm_params &p;
    int n_row_tiles, n_column_tiles, index;

    DEVICE explicit tile_walk(const gemm_params &params)
        : p(params), n_row_tiles(p.product.n_experts ? *p.product.groups.n_tiles
                                                     : CEIL_DIV(p.product.n_rows, p.team * GEMM_TILE_ROWS)),
          n_column_tiles(p.end_columns[p.product.n_parts - 1]), index(blockIdx.x / p.team)
    {
    }

    DEVICE bool next(tile &t)
    {
        if (index >= n_row_tiles * n_column_tiles * p.n_splits)
            return false;
        t.split = index % p.n_splits;
        int full_height = BAND_TILES / p.team, whole = index / p.n_splits;
        int band = whole / (full_height * n_column_tiles), in_band = whole % (full_height * n_column_tiles);
        int height = min(full_height, n_row_tiles - band * full_height);
        int row_tile = band * full_height + in_band % height, column_tile = in_band / height;
        index += gridDim.x / p.team;

        for (t.part = 0; column_tile >= p.end_columns[t.part];)
            t.part++;
        column_tile -= t.part ? p.end_columns[t.part - 1] : 0;
        const gemm_part &part = p.product.parts[t.part];
        int width = tile_columns(p.product, HALF), group_tiles = CEIL_DIV(group_columns(part), width);
        t.group = column_tile / group_tiles;
        t.column = column_tile % group_tiles * width;
        t.first_step = count_steps(part) * t.split / p.n_splits;
        t.n_steps = count_steps(part) * (t.split + 1) / p.n_splits - t.first_step;

        int first_row = row_tile * p.team * GEMM_TILE_ROWS, skipped = blockIdx.x % p.team * GEMM_TILE_ROWS;
        expert_tile rows = {0, first_row, p.product.n_rows - first_row};
        if (p.product.n_experts)
            rows = p.product.groups.tiles[row_tile];
        t.expert = rows.expert, t.first_row = rows.first_place + skipped, t.n_rows = rows.n_places - skipped;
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

template <int HALF>
DEVICE void load_tiles(const gemm_params &p, gemm_shared<HALF> &shared)
{
    constexpr int N_STAGES = gemm_shared<HALF>::N_STAGES;
    bool is_gated = p.product.is_gated;
    tile_walk<HALF> walk(p);
    int count = 0;
    for (tile t; walk.next(t);) {
        const auto &maps = p.maps[t.part];
        const gemm_part &part = p.product.parts[t.part];
        int plane = weight_plane(part.weight, t), second_plane = is_gated ? weight_plane(part.up, t) : plane;
        const CUtensorMap &second_map = is_gated ? maps.up : maps.weight;
        int second_row = is_gated ? t.column : t.column + HALF;
        for (int step = 0; step < t.n_steps; step++, count++) {
            auto &stage = shared.stages[count % N_STAGES];
            async_barrier &filled = shared.filled[count % N_STAGES];
            int byte = (t.first_step + step) * SWIZZLE_BYTES;
            shared.emptied[count % N_STAGES].await_round(count / N_STAGES - 1);
            filled.arrive_expecting(sizeof stage.weights + p.box_rows * SWIZZLE_BYTES);
            copy_box(stage.x, maps.x, {byte, t.group, t.first_row}, filled);
            int3 first = {byte, t.column, plane}, second = {byte, second_row, second_plane};
            if (p.reads_weights_once) {
                copy_box_once(stage.weights[0], maps.weight, first, filled);
                copy_box_once(stage.weights[1], second_map, second, filled);
            } else if (p.team == 1) {
                copy_box(stage.weights[0], maps.weight, first, filled);
                copy_box(stage.weights[1], second_map, second, filled);
            } else if (blockIdx.x % 2 == 0) {
                copy_box_to_pair(stage.weights[0], maps.weight, first, filled);
            } else {
                copy_box_to_pair(stage.weights[1], second_map, second, filled);
            }
        }
    }
    /* A block must outlive its partner's last arrivals. */
    for (int end = count + N_STAGES; p.team > 1 && count < end; count++)
        shared.emptied[count % N_STAGES].await_round(count / N_STAGES - 1);
}

/* A multiplying warpgroup's view of the ring. */
template <int HALF>
struct ring_reader {
    static constexpr int N_STAGES = gemm_shared<HALF>::N_STAGES;
    gemm_shared<HALF> &shared;
    int first_row, team, own_rank;
    unsigned count = 0;

    DEVICE const typename gemm_shared<HALF>::stage &take()
    {
        shared.filled[count % N_STAGES].await_round(count / N_STAGES);
        return shared.stages[count++ % N_STAGES];
    }

    DEVICE void give_back(int n_takes_ago)
    {
        if (int lane = threadIdx.x % LANES; lane < team)
            shared.emptied[(count - n_takes_ago) % N_STAGES].arrive_in_block(own_rank ^ lane);
    }

    DEVICE void skip(int n_steps)
    {
        for (int step = 0; step < n_steps; step++) {
            take();
            warp_barrier();
            give_back(1);
        }
    }
};

template <int HALF>
DEVICE void multiply_bf16(float (&sums)[HALF], ring_reader<HALF> &ring, int n_steps)
{
    for (int step = 0; step < n_steps; step++) {
        const auto &stage = ring.take();
        uint64_t x = describe_operand(stage.x[ring.first_row]), weights = describe_operand(stage.weights);
        begin_products(sums);
#pragma unroll
        for (int k = 0; k < 4; k++)
            product_bf16(sums, x + 2 * k, weights + 2 * k, true);
        commit_products();
        await_products<1>(sums);
        if (step > 0)
            ring.give_back(2);
    }
    await_products<0>(sums);
    ring.give_back(1);
}

DEVICE const float *weight_scales(const expert_matrices &weight, const tile &t, int row)
{
    return scales_of_row(weight.table ? expert_matrix(weight, t.expert) : weight.arena,
                         min(row, weight.arena.n_out - 1)) +
           t.first_step;
}

template <int HALF>
DEVICE void multiply_fp8(float (&sums)[HALF], ring_reader<HALF> &ring, const gemm &product, const tile &t)
{
    const gemm_part &part = product.parts[t.part];
    /* Odd lanes fetch the second half's scale. Were the address the same in all lanes, the compiler would
     * move the value to a uniform register at once, and wait for it there. */
    const float *of_weights = threadIdx.x % 2 == 0 ? weight_scales(part.weight, t, t.column)
                              : product.is_gated   ? weight_scales(part.up, t, t.column)
                                                   : weight_scales(part.weight, t, t.column + HALF);
    const float *of_x = part.x.scales + (int64_t)t.first_step * product.n_rows + t.first_row;
    int rows[2] = {min(ring.first_row + sums_row(0), t.n_rows - 1),
                   min(ring.first_row + sums_row(1), t.n_rows - 1)};
    /* Scales are loaded a step ahead, since a trip to memory takes about as long as a step. */
    float3 next = {of_x[rows[0]], of_x[rows[1]], __ldg(of_weights)};
    /* Registers hold only half of a wide tile twice. */
    constexpr int PASS_SUMS = HALF == WIDE_HALF ? HALF / 2 : HALF;
    float unscaled[PASS_SUMS];
    for (int step = 0; step < t.n_steps; step++) {
        float4 scales = {next.x, next.y, shuffle(next.z, 0), shuffle(next.z, 1)};
        of_x += product.n_rows;
        if (step + 1 < t.n_steps)
            next = {of_x[rows[0]], of_x[rows[1]], __ldg(of_weights + step + 1)};
        const auto &stage = ring.take();
        uint64_t x = describe_operand(stage.x[ring.first_row]);
#pragma unroll
        for (int first = 0; first < HALF; first += PASS_SUMS) {
            uint64_t weights = describe_operand(stage.weights[first / PASS_SUMS]);
            begin_products(unscaled);
#pragma unroll
            for (int k = 0; k < 4; k++)
                product_fp8(unscaled, x + 2 * k, weights + 2 * k, k > 0);
            commit_products();
            await_products<0>(unscaled);
            if (first + PASS_SUMS == HALF)
                ring.give_back(1);
#pragma unroll
            for (int i = first; i < first + PASS_SUMS; i++)
                sums[i] += unscaled[i - first] *
                           ((i % 4 < 2 ? scales.x : scales.y) * (i < HALF / 2 ? scales.z : scales.w));
        }
    }
}

/* Where a warpgroup's share of a tile goes. */
struct destination {
    int64_t row, start;
    int n_rows, n_columns;
};

/* The first FP8_BLOCK columns, each row with its own scale. */
DEVICE void store_fp8(store_buffer &buffer, const float (&sums)[WIDE_HALF], const gemm_part &part,
                      float *scales, const destination &to)
{
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float largest = 0;
#pragma unroll
        for (int j = 0; j < FP8_BLOCK / 8; j++)
            largest = fmaxf(largest, fmaxf(fabsf(sums[4 * j + 2 * h]), fabsf(sums[4 * j + 2 * h + 1])));
        float scale = fp8_scale(lanes_max<4>(largest)), factor = 1 / scale;
        if (sums_column() == 0 && sums_row(h) < to.n_rows)
            scales[to.row + sums_row(h)] = scale;
#pragma unroll
        for (int j = 0; j < FP8_BLOCK / 8; j++)
            *reinterpret_cast<uint16_t *>(&buffer.rows[sums_row(h) % 16][8 * j + sums_column()]) =
                pack_fp8(sums[4 * j + 2 * h] * factor, sums[4 * j + 2 * h + 1] * factor);
    }
    buffer.flush<FP8_BLOCK>((uint8_t *)part.out + to.start, part.out_stride, to.n_rows, to.n_columns);
}

/* For F32 results, and rows that do not start and end on 16 bytes. */
template <int N>
DEVICE void store_unbuffered(const float (&sums)[N], const gemm_part &part, const destination &to)
{
    bool has_whole_pairs = part.out_is_f32 && (to.start | part.out_stride | to.n_columns) % 2 == 0;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        int64_t start = to.start + sums_row(h) * part.out_stride + sums_column();
        int n_columns = sums_row(h) < to.n_rows ? to.n_columns - sums_column() : 0;
        if (has_whole_pairs) {
#pragma unroll
            for (int j = 0; j < N / 4; j++)
                if (8 * j < n_columns)
                    *reinterpret_cast<float2 *>(static_cast<float *>(part.out) + start + 8 * j) =
                        make_float2(sums[4 * j + 2 * h], sums[4 * j + 2 * h + 1]);
            continue;
        }
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            int column = i / 2 * 8 + i % 2;
            float value = sums[i / 2 * 4 + 2 * h + i % 2];
            if (column < n_columns && part.out_is_f32)
                static_cast<float *>(part.out)[start + column] = value;
            else if (column < n_columns)
                static_cast<bf16 *>(part.out)[start + column] = to_bf16(value);
        }
    }
}

template <int HALF>
DEVICE void store_tile(store_buffer &buffer, float (&sums)[HALF], const gemm &product, const tile &t,
                       int first_row)
{
    const gemm_part &part = product.parts[t.part];
    int64_t row = t.first_row + first_row;
    int column = t.split * part.weight.arena.n_out + t.group * group_columns(part) + t.column;
    destination to = {row, row * part.out_stride + column, t.n_rows - first_row,
                      group_columns(part) - t.column};
    bf16 *out = static_cast<bf16 *>(part.out) + to.start;
    if (product.is_gated) {
#pragma unroll
        for (int i = 0; i < HALF / 2; i++)
            sums[i] = swiglu(sums[i], sums[HALF / 2 + i], product.limit);
        if constexpr (HALF == WIDE_HALF)
            if (part.out_scales)
                return store_fp8(buffer, sums, part,
                                 part.out_scales + (int64_t)(t.column / FP8_BLOCK) * product.n_rows, to);
        if constexpr (HALF != UNEVEN_HALF)
            buffer.store_bf16<HALF>(out, part.out_stride, sums, to.n_rows, to.n_columns);
    } else if (part.out_is_f32 || part.out_stride % 8 || group_columns(part) % 8) {
        store_unbuffered(sums, part, to);
    } else {
        buffer.store_bf16<2 * HALF>(out, part.out_stride, sums, to.n_rows, to.n_columns);
    }
}

/* Block i of the cluster ends up with the totals of warpgroup i. They pass through the ring, which has no
 * further tile. Every thread of both blocks passes two cluster barriers. */
template <int HALF>
DEVICE bool join_splits(float (&sums)[HALF], gemm_shared<HALF> &shared, int warpgroup, bool has_rows)
{
    float4 *vectors = reinterpret_cast<float4 *>(shared.stages) + threadIdx.x % WARPGROUP;
    bool keeps = warpgroup == (int)blockIdx.x % 2;
    partial_barrier<1, 2 * WARPGROUP>();
    if (has_rows && !keeps)
#pragma unroll
        for (int i = 0; i < HALF; i += 4)
            vectors[i / 4 * WARPGROUP] = make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
    cluster_barrier();
    if (has_rows && keeps) {
        const float4 *theirs = in_block(vectors, 1 - warpgroup);
#pragma unroll
        for (int i = 0; i < HALF; i += 4) {
            float4 v = theirs[i / 4 * WARPGROUP];
            sums[i] += v.x, sums[i + 1] += v.y, sums[i + 2] += v.z, sums[i + 3] += v.w;
        }
    }
    return keeps;
}

template <bool IS_FP8, int HALF>
DEVICE void multiply_tiles(const gemm_params &p, gemm_shared<HALF> &shared, int warpgroup)
{
    ring_reader<HALF> ring = {shared, 64 * warpgroup, p.team,
                              p.team > 1 || p.joins_splits ? (int)blockIdx.x % 2 : 0};
    tile_walk<HALF> walk(p);
    for (tile t; walk.next(t);) {
        float sums[HALF] = {};
        bool stores = ring.first_row < t.n_rows;
        if (!stores)
            ring.skip(t.n_steps);
        else if constexpr (IS_FP8)
            multiply_fp8(sums, ring, p.product, t);
        else
            multiply_bf16(sums, ring, t.n_steps);
        if (p.joins_splits)
            stores &= join_splits(sums, shared, warpgroup, stores), t.split = 0;
        if (stores)
            store_tile(shared.buffers[threadIdx.x / LANES], sums, p.product, t, ring.first_row);
    }
}

template <bool IS_FP8, int HALF>
__global__ void __launch_bounds__(THREADS, 1) tiled_product(const __grid_constant__ gemm_params p)
{
    auto &shared = aligned_shared<gemm_shared<HALF>>();
    if (threadIdx.x < gemm_shared<HALF>::N_STAGES) {
        shared.filled[threadIdx.x].init(1);
        shared.emptied[threadIdx.x].init(p.team * MULTIPLYING_WARPS);
        fence_async_reads();
    }
    if (p.team > 1)
        cluster_barrier();
    else
        __syncthreads();
    await_inputs();
    release_next();
    /* The shuffle tells the compiler that a warp agrees, so that descriptors stay in uniform registers. */
    int warpgroup = shuffle((int)threadIdx.x / WARPGROUP, 0);
    if (warpgroup == 2) {
        hold_registers<56>();
        if (threadIdx.x == 2 * WARPGROUP)
            load_tiles(p, shared);
        warp_barrier();
        if (p.joins_splits)
            cluster_barrier();
    } else {
        hold_registers<224>();
        multiply_tiles<IS_FP8>(p, shared, warpgroup);
    }
    if (p.joins_splits)
        cluster_barrier();
}

/* Bytes along the first axis, in boxes of one swizzled row. */
CUtensorMap map_tensor(const void *data, const cuuint64_t (&sizes)[3], const cuuint64_t (&strides)[2],
                       cuuint32_t box_y, cuuint32_t box_z)
{
    static const auto encode = [] {
        void *function = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
        INVARIANT(function);
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint32_t box[3] = {SWIZZLE_BYTES, box_y, box_z}, steps[3] = {1, 1, 1};
    CUtensorMap map;
    CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void *>(data), sizes, strides,
                             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    INVARIANT(result == CUDA_SUCCESS);
    return map;
}

CUtensorMap map_weight(const gemm &product, const gemm_part &part, const matrix &weight, int half)
{
    cuuint64_t row_bytes = matrix_row_bytes(weight), n_rows = group_columns(part);
    cuuint64_t n_planes = product.n_experts ? product.n_experts : part.n_groups;
    return map_tensor(weight.data, {row_bytes, n_rows, n_planes}, {row_bytes, n_rows * row_bytes}, half, 1);
}

CUtensorMap map_input(const gemm &product, const gemm_part &part, int box_rows)
{
    cuuint64_t value_bytes = format_value_bytes(part.weight.arena.format);
    cuuint64_t stride = part.x.stride * value_bytes, row_bytes = matrix_row_bytes(part.weight.arena);
    return map_tensor(part.x.data, {row_bytes, (cuuint64_t)part.n_groups, (cuuint64_t)product.n_rows},
                      {part.n_groups > 1 ? part.x_group_stride * value_bytes : stride, stride}, 1, box_rows);
}

template <int HALF>
void launch_product(const gemm &product, gemm_shape shape, const op_context *context)
{
    gemm_params p = {.product = product, .n_splits = shape.n_splits, .joins_splits = shape.joins_splits()};
    p.team = p.joins_splits ? 1 : CEIL_DIV(team_rows(product), GEMM_TILE_ROWS);
    p.box_rows = MIN(MIN(product.n_rows, team_rows(product)), GEMM_TILE_ROWS);
    p.reads_weights_once =
        team_rows(product) <= GEMM_TILE_ROWS && (product.n_experts || product.n_rows <= GEMM_TILE_ROWS);
    for (int i = 0; i < product.n_parts; i++) {
        const gemm_part &part = product.parts[i];
        p.maps[i].x = map_input(product, part, p.box_rows);
        p.maps[i].weight = map_weight(product, part, part.weight.arena, HALF);
        if (product.is_gated)
            p.maps[i].up = map_weight(product, part, part.up.arena, HALF);
        p.end_columns[i] = count_column_tiles(product, i + 1, HALF);
    }
    int n_tiles = p.joins_splits
                      ? CEIL_DIV(product.n_rows, GEMM_TILE_ROWS) * p.end_columns[product.n_parts - 1]
                      : count_tiles(product, HALF);
    int n_blocks = MIN(p.n_splits * n_tiles, context->device->n_cores / p.team * p.team);
    launch_shape blocks = {dim3(n_blocks), THREADS, sizeof(gemm_shared<HALF>), p.joins_splits ? 2 : p.team};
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
