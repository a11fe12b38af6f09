/* The main loop of the large-M GEMM for BF16 and FP8 weights on GPUs without wgmma. Limit: tensor cores, and
 * for few tokens, memory bandwidth.
 *
 * A block multiplies a tile of tokens by a tile of weight rows with mma.sync, through a cp.async pipeline
 * that fits in 99 KB. The weights are the MMA's 16-row operand, and the tokens its 8-column one. BF16
 * operands load with ldmatrix. With FP8 weights, each lane takes eight consecutive inputs of both operands
 * instead, since a dot product does not depend on the order of its terms.
 *
 * FP8 weights are widened to BF16 with integer instructions, which every GPU has. Neither they nor the
 * activations are rounded. Every shape of tile adds up the same terms in the same order. */
#pragma once

#include "ops/gpu/hopper/gemm_support.cuh"

constexpr int PANEL_INPUTS = 32; /* two MMAs deep */
constexpr int MIN_STAGES = 3, MAX_STAGES = 6;

/* Where a block's results go. */
struct tile_destination {
    void *out;
    int32_t stride, n_tokens, n_outputs;
    bool is_f32, is_gated;
};

/* An FP8 block scale as the product of two factors. The weights are multiplied by a power of two, which is
 * exact. The sums are kept in units of the rest, which is near 1, so that changing units cannot overflow. */
struct split_scale {
    uint32_t power; /* twice, in BF16, and times the 2^120 that fp8x4_to_scaled_bf16() needs */
    float rest;

    DEVICE explicit split_scale(float scale)
    {
        uint32_t exponent = min((__float_as_uint(scale) >> 23 & 255) + 120, 254U);
        power = scale == 0 ? 0 : exponent * 0x00800080U;
        rest = scale == 0 ? 1 : scale * __uint_as_float((2 * 127 + 120 - exponent) << 23);
    }
};

/* What the main loop does on entering a block of scales. */
struct __align__(8) scale_change
{
    uint32_t power;
    float ratio; /* converts the sums from the previous block's units */
};

/* A tile meets two rows of scales: those of its two halves, or of the gate and of `up`. Their changes are
 * worked out for many blocks at a time, into one half of a ring. */
struct scale_table {
    static constexpr int BATCH = 32;
    scale_change changes[2 * BATCH][2];
    const float *sources[2];
    int32_t n_blocks;
    float last_units[2];

    /* The whole block calls it, and a barrier must follow. Blocks past the end repeat the last. */
    DEVICE void fill(int first_block, const float *const (&rows)[2], int n_row_blocks)
    {
        int block = first_block + (int)(threadIdx.x / 2), h = (int)(threadIdx.x % 2);
        if (threadIdx.x >= 2 * BATCH)
            return;
        const float *row = h ? rows[1] : rows[0];
        split_scale own(row[min(block, n_row_blocks - 1)]),
            earlier(row[max(min(block, n_row_blocks) - 1, 0)]);
        changes[block % (2 * BATCH)][h] = {own.power, __fdividef(earlier.rest, own.rest)};
        if (block == n_row_blocks - 1)
            last_units[h] = own.rest;
    }
};

/* The start of a block's shared memory, which the stages follow. It has what the main loop has no registers
 * for. */
struct tile_header {
    scale_table scales;
    tile_destination destination;
};

constexpr int TILE_HEADER_BYTES = ROUND_UP(sizeof(tile_header), 128);

DEVICE tile_header &header_of_tile()
{
    return *shared_memory<tile_header>();
}

/* A warp has TOKEN_TILES tiles of 8 tokens, and ROW_TILES tiles of 16 weight rows. */
template <int N_TOKEN_WARPS, int N_ROW_WARPS, int N_TOKEN_TILES, int N_ROW_TILES, int N_RESIDENT = 1>
struct tile_shape {
    static constexpr int TOKEN_WARPS = N_TOKEN_WARPS, TOKEN_TILES = N_TOKEN_TILES, ROW_TILES = N_ROW_TILES;
    static constexpr int WARP_TOKENS = 8 * TOKEN_TILES, WARP_ROWS = 16 * ROW_TILES;
    static constexpr int TOKENS = TOKEN_WARPS * WARP_TOKENS, ROWS = N_ROW_WARPS * WARP_ROWS;
    static constexpr int THREADS = TOKEN_WARPS * N_ROW_WARPS * LANES;
    static constexpr int LANE_ROWS = 2 * ROW_TILES;
    static constexpr int RESIDENT =
        N_RESIDENT; /* blocks on an SM with 100 KB, of which each costs the driver 1 */
    static constexpr int SHARED_BYTES = (100 / RESIDENT - 1) << 10,
                         PIPELINE_BYTES = SHARED_BYTES - TILE_HEADER_BYTES;
    /* How many tiles of tokens a warp loads ahead of its MMAs. */
    static constexpr int AHEAD = TOKEN_TILES >= 8 ? TOKEN_TILES / 2 : TOKEN_TILES;

    /* The rows in shared memory are ordered so that each lane's results are consecutive. */
    static DEVICE int result_of(int row)
    {
        return row / WARP_ROWS * WARP_ROWS + row % 8 * LANE_ROWS + row % WARP_ROWS / 8;
    }
};

/* One operand's part of a stage, and a thread's share of copying it. */
template <int N_ROWS, int VALUE_BYTES, int STAGE_INPUTS, int THREADS>
struct staged_operand {
    static constexpr int ROW_BYTES = STAGE_INPUTS * VALUE_BYTES, BYTES = N_ROWS * ROW_BYTES;
    static constexpr int ROW_THREADS = ROW_BYTES / 16, ROWS_AT_ONCE = THREADS / ROW_THREADS;
    static constexpr int COPIES = CEIL_DIV(N_ROWS, ROWS_AT_ONCE);

    const uint8_t *source;
    int own_offset = offset_of(own_row(0), own_byte());
    int32_t distances[COPIES]; /* of each copy's row from the first one's, in units of 16 bytes */

    static DEVICE int offset_of(int row, int byte)
    {
        return row * ROW_BYTES + (byte ^ bank_swizzle(row) % ROW_THREADS * 16);
    }

    static DEVICE int own_row(int copy)
    {
        return copy * ROWS_AT_ONCE + (int)(threadIdx.x / ROW_THREADS);
    }

    static DEVICE int own_byte()
    {
        return (int)(threadIdx.x % ROW_THREADS) * 16;
    }

    template <typename RowStart>
    DEVICE staged_operand(int first_input, RowStart row_start)
    {
        auto start = [&](int copy) { return reinterpret_cast<const uint8_t *>(row_start(own_row(copy))); };
        source = start(0) + (first_input * VALUE_BYTES + own_byte());
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            distances[i] = (int32_t)((start(i) - start(0)) >> 4);
    }

    /* Copies the stage that is so many inputs ahead. Inputs from n_left on become zeros. */
    DEVICE void start_copies(uint8_t *stage, int ahead, int n_left) const
    {
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            if ((i + 1) * ROWS_AT_ONCE <= N_ROWS || own_row(i) < N_ROWS) {
                uint8_t *to = stage + own_offset + i * ROWS_AT_ONCE * ROW_BYTES;
                const uint8_t *from = (i ? pieces_after(source, distances[i]) : source) + ahead * VALUE_BYTES;
                int n_bytes = own_byte() / VALUE_BYTES < n_left - ahead ? 16 : 0;
                cp_async_long_row(to, from, n_bytes);
            }
    }

    DEVICE void advance(int n_inputs)
    {
        source += n_inputs * VALUE_BYTES;
    }
};

/* What a block multiplies. */
struct tile_range {
    int first_input, n_inputs;
    const float *scales[2]; /* for FP8: as in scale_table */
    bool is_gated;          /* If set, even results are of the gate, and odd ones of `up`. */
    bool loads_early;       /* If set, the first weights load while the previous kernel still runs. */
};

template <typename Shape, int WEIGHT_BYTES>
class tile_multiplier
{
    static constexpr bool IS_FP8 = WEIGHT_BYTES == 1;
    static constexpr int TOKEN_TILES = Shape::TOKEN_TILES, ROW_TILES = Shape::ROW_TILES, AHEAD = Shape::AHEAD;
    static constexpr int PANEL_BYTES = PANEL_INPUTS * (2 * Shape::TOKENS + WEIGHT_BYTES * Shape::ROWS);
    static constexpr int FITTING_PANELS = Shape::PIPELINE_BYTES / MIN_STAGES / PANEL_BYTES;
    static constexpr int PANELS = FITTING_PANELS >= 4 ? 4 : FITTING_PANELS >= 2 ? 2 : 1;
    static constexpr int STAGE_INPUTS = PANELS * PANEL_INPUTS, STAGE_BYTES = PANELS * PANEL_BYTES;
    static constexpr int STAGES = MIN(Shape::PIPELINE_BYTES / STAGE_BYTES, MAX_STAGES);
    static_assert(STAGES >= MIN_STAGES);
    /* A turn of the loop covers one block of scales. */
    static constexpr int TURN_INPUTS = IS_FP8 ? FP8_BLOCK : MAX(STAGE_INPUTS, 2 * PANEL_INPUTS);
    using staged_inputs = staged_operand<Shape::TOKENS, 2, STAGE_INPUTS, Shape::THREADS>;
    using staged_weights = staged_operand<Shape::ROWS, WEIGHT_BYTES, STAGE_INPUTS, Shape::THREADS>;

  public:
    static DEVICE int first_token()
    {
        return (int)(threadIdx.x / LANES % Shape::TOKEN_WARPS) * Shape::WARP_TOKENS;
    }

    static DEVICE int first_row()
    {
        return (int)(threadIdx.x / LANES / Shape::TOKEN_WARPS) * Shape::WARP_ROWS;
    }

    /* The first of this lane's consecutive results. */
    static DEVICE int first_result()
    {
        return first_row() + lane() / 4 * Shape::LANE_ROWS;
    }

    /* input_row(token) and weight_row(result) give the starts of the operands' rows. */
    template <typename InputRow, typename WeightRow>
    DEVICE tile_multiplier(const tile_range &range, InputRow input_row, WeightRow weight_row)
        : inputs(range.first_input, input_row),
          weights(range.first_input, [&](int row) { return weight_row(Shape::result_of(row)); }),
          n_left(range.n_inputs)
    {
        fill_pipeline(range.loads_early);
        if constexpr (IS_FP8) {
            const float *const rows[2] = {range.scales[0] + range.first_input / FP8_BLOCK,
                                          range.scales[1] + range.first_input / FP8_BLOCK};
            scale_table &table = header_of_tile().scales;
            table.fill(0, rows, CEIL_DIV(n_left, FP8_BLOCK));
            if (threadIdx.x == 0) {
                table.sources[0] = rows[0], table.sources[1] = rows[1];
                table.n_blocks = CEIL_DIV(n_left, FP8_BLOCK);
            }
            scale_rows[0] = range.is_gated ? 0 : first_row() / FP8_BLOCK;
            scale_rows[1] = range.is_gated ? 1 : scale_rows[0];
        }
    }

    DEVICE void multiply()
    {
        cp_async_wait<STAGES - 1>();
        __syncthreads();
        load_weights(0);
#pragma unroll
        for (int t = 0; t < AHEAD; t++)
            load_tokens(t, 0);
        change_scales();
        widen_weights();
#pragma unroll 1
        do {
            scale_table &table = header_of_tile().scales;
            if (IS_FP8 && ++scale_block % scale_table::BATCH == 0)
                table.fill(scale_block, table.sources, table.n_blocks);
#pragma unroll
            for (int panel = 0; panel < TURN_INPUTS / PANEL_INPUTS; panel++)
                multiply_panel(panel);
            inputs.advance(TURN_INPUTS);
            weights.advance(TURN_INPUTS);
            n_left -= TURN_INPUTS;
        } while (n_left > 0);
        cp_async_wait<0>();
    }

    /* Calls visit(token, its LANE_ROWS results) for each of this lane's tokens. */
    template <typename Visit>
    DEVICE void for_each_token(int n_tokens, Visit visit) const
    {
        const float *last_units = header_of_tile().scales.last_units;
        const float units[2] = {IS_FP8 ? last_units[scale_rows[0]] : 1,
                                IS_FP8 ? last_units[scale_rows[1]] : 1};
#pragma unroll
        for (int t = 0; t < 2 * TOKEN_TILES; t++) {
            float values[Shape::LANE_ROWS];
#pragma unroll
            for (int i = 0; i < Shape::LANE_ROWS; i++)
                values[i] = sums[t / 2][i / 2][i % 2 * 2 + t % 2] * units[i % 2];
            if (int token = first_token() + t / 2 * 8 + lane() % 4 * 2 + t % 2; token < n_tokens)
                visit(token, values);
        }
    }

  private:
    staged_inputs inputs;
    staged_weights weights;
    int n_left;             /* inputs, from the start of this turn */
    int stage = 0;          /* the offset of the one that is being read */
    int scale_block = 0;    /* the next one to enter */
    int scale_rows[2] = {}; /* of even and odd results */
    scale_change scales[2];
    /* Where the lane's loads from a stage's first panel start. */
    int tokens_offset = IS_FP8 ? staged_inputs::offset_of(first_token() + lane() / 4, lane() % 4 * 16)
                               : staged_inputs::offset_of(first_token() + lane() % 8, lane() / 8 * 16);
    int weights_offset = IS_FP8 ? staged_weights::offset_of(first_row() + lane() / 4, lane() % 4 * 8)
                                : staged_weights::offset_of(first_row() + lane() % 16, lane() / 16 * 16);

    float sums[TOKEN_TILES][ROW_TILES][4] = {};
    uint32_t tokens[AHEAD][4];
    uint32_t loaded[ROW_TILES][2][IS_FP8 ? 2 : 4]; /* the next panel's weights */
    uint32_t operands[ROW_TILES][2][4];            /* this panel's, for each of its two MMAs */

    static DEVICE int lane()
    {
        return (int)(threadIdx.x % LANES);
    }

    static DEVICE uint8_t *shared_at(int offset)
    {
        return shared_memory<uint8_t>() + TILE_HEADER_BYTES + offset;
    }

    DEVICE void fill_pipeline(bool loads_early)
    {
        auto copy_weights = [&](int i) {
            weights.start_copies(shared_at(i * STAGE_BYTES + staged_inputs::BYTES), i * STAGE_INPUTS, n_left);
        };
#pragma unroll 1
        for (int i = 0; loads_early && i < STAGES; i++)
            copy_weights(i);
        pdl_wait();
        pdl_launch_dependents();
#pragma unroll 1
        for (int i = 0; i < STAGES; i++) {
            if (!loads_early)
                copy_weights(i);
            inputs.start_copies(shared_at(i * STAGE_BYTES), i * STAGE_INPUTS, n_left);
            cp_async_commit();
        }
    }

    DEVICE void change_scales()
    {
#pragma unroll
        for (int h = 0; IS_FP8 && h < 2; h++)
            scales[h] = header_of_tile()
                            .scales.changes[(unsigned)scale_block % (2 * scale_table::BATCH)][scale_rows[h]];
    }

    DEVICE void load_tokens(int tile, int panel)
    {
        int own = tokens_offset ^ panel * PANEL_INPUTS * 2;
        const uint8_t *from = shared_at(stage + own) + tile * 8 * staged_inputs::ROW_BYTES;
        uint32_t(&to)[4] = tokens[tile % AHEAD];
        if constexpr (IS_FP8) {
            uint4 values = *reinterpret_cast<const uint4 *>(from);
            to[0] = values.x, to[1] = values.y, to[2] = values.z, to[3] = values.w;
        } else {
            ldmatrix(to, from);
        }
    }

    /* In FP8, loaded[i][h] is rows 8 h on of tile i. In BF16 it is already an operand. */
    DEVICE void load_weights(int panel)
    {
        const uint8_t *start = shared_at(stage + staged_inputs::BYTES);
#pragma unroll
        for (int j = 0; j < 2 * ROW_TILES; j++) {
            if constexpr (IS_FP8) {
                int own = weights_offset ^ panel * PANEL_INPUTS;
                uint2 codes =
                    *reinterpret_cast<const uint2 *>(start + own + j * 8 * staged_weights::ROW_BYTES);
                loaded[j / 2][j % 2][0] = codes.x;
                loaded[j / 2][j % 2][1] = codes.y;
            } else {
                int own = weights_offset ^ (2 * panel + j % 2) * PANEL_INPUTS;
                ldmatrix(loaded[j / 2][j % 2], start + own + j / 2 * 16 * staged_weights::ROW_BYTES);
            }
        }
    }

    DEVICE void widen_weights()
    {
#pragma unroll
        for (int j = 0; j < 4 * ROW_TILES; j++) {
            int i = j / 4, step = j / 2 % 2, h = j % 2;
            uint32_t(&to)[4] = operands[i][step];
            if constexpr (IS_FP8) {
                uint2 pairs = fp8x4_to_scaled_bf16(loaded[i][h][step]);
                to[h] = multiply_bf16x2(pairs.x, scales[h].power);
                to[h + 2] = multiply_bf16x2(pairs.y, scales[h].power);
            } else {
                to[h] = loaded[i][step][h];
                to[h + 2] = loaded[i][step][h + 2];
            }
        }
    }

    DEVICE void refill(int free_stage, int ahead)
    {
        weights.start_copies(shared_at(free_stage + staged_inputs::BYTES), ahead, n_left);
        inputs.start_copies(shared_at(free_stage), ahead, n_left);
        cp_async_commit();
    }

    /* A stage's one barrier comes when its last operands have been loaded. The next stage has then landed, so
     * its first operands load behind the remaining MMAs, and this stage is free to be filled again. The
     * change of units is spread among the MMAs. The copies are not, since each one that follows a load from
     * shared memory costs three more instructions. */
    DEVICE void multiply_panel(int panel_in_turn)
    {
        const int panel = panel_in_turn % PANELS, next_panel = (panel + 1) % PANELS, own_stage = stage;
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; t++) {
            int in_next_panel = t + AHEAD - TOKEN_TILES;
            if (in_next_panel == 0 && next_panel == 0) {
                cp_async_wait<STAGES - 2>();
                __syncthreads();
                stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
            }
            if (in_next_panel == 0)
                load_weights(next_panel);
#pragma unroll
            for (int i = 0; IS_FP8 && panel_in_turn == 0 && i < 4 * ROW_TILES; i++)
                sums[t][i / 4][i % 4] *= scales[i / 2 % 2].ratio;
            const uint32_t(&x)[4] = tokens[t % AHEAD];
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; i++)
                mma_bf16(sums[t][i % ROW_TILES], operands[i % ROW_TILES][i / ROW_TILES], x[i / ROW_TILES * 2],
                         x[i / ROW_TILES * 2 + 1]);
            load_tokens((t + AHEAD) % TOKEN_TILES, in_next_panel >= 0 ? next_panel : panel);
            if (in_next_panel == AHEAD / 2 && next_panel == 0)
                refill(own_stage, (panel_in_turn / PANELS + STAGES) * STAGE_INPUTS);
        }
        if (panel_in_turn == TURN_INPUTS / PANEL_INPUTS - 1)
            change_scales();
        widen_weights();
    }
};
