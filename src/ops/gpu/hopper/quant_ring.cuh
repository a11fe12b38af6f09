/* Brings one warp's 16 rows of quantised weights into shared memory, for any format.
 *
 * A quantised row keeps its codes, high bits and scales in separate planes (weights/quantised.h). A stage
 * holds the same range of columns from every plane of each row, laid out as a short row that load_run() can
 * read. Each warp fills its own two stages with cp.async, so warps never wait for each other. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"
#include "weights/quantised.h"

constexpr int QUANT_TILE_ROWS = 16, RING_STAGES = 2;
/* The four lanes that share a row of the MMA's operand cover a span with two runs each. */
constexpr int SPAN_VALUES = 8 * RUN_VALUES;
/* Eight lanes copy a row, 16 bytes each. */
constexpr int COPY_BYTES = 16, ROW_COPIERS = 8;

/* How rows of one format and length are cut into stages. */
struct ring_plan {
    /* A plane other than the codes. Its slice for a stage may start at any byte, so the aligned 16-byte
     * chunks that cover the slice are copied. */
    struct plane {
        int start, end;  /* in a row in global memory */
        int stage_bytes; /* 0 if the format has no such plane */
        int staged_at;   /* where its chunks are in a staged row */
    };

    weight_format family;
    row_layout layout;
    int n_in, stage_values, n_stages, code_bits, code_bytes;
    int n_chunks, row_stride; /* of a staged row */
    plane planes[4];          /* high bits, fine scales, coarse scales and zero points */

    __host__ __device__ int ring_bytes() const
    {
        return RING_STAGES * QUANT_TILE_ROWS * row_stride;
    }
};

inline ring_plan plan_stages(weight_format format, int n_in, int stage_values)
{
    ring_plan plan = {.family = format_family(format),
                      .layout = row_layout_of(format, n_in),
                      .n_in = n_in,
                      .stage_values = stage_values,
                      .n_stages = CEIL_DIV(n_in, stage_values),
                      .code_bits = traits_of(format).code_bits,
                      .code_bytes = stage_values / 8 * traits_of(format).code_bits};
    const row_layout &row = plan.layout, stage = row_layout_of(format, plan.stage_values);
    const int row_starts[] = {row.high_at, row.fine_at, row.coarse_at, row.zeros_at,
                              (int)format_stored_bytes(format, n_in)};
    const int stage_starts[] = {stage.high_at, stage.fine_at, stage.coarse_at, stage.zeros_at,
                                (int)format_stored_bytes(format, plan.stage_values)};
    for (int i = 0; i < 4; i++) {
        int n_bytes = stage_starts[i + 1] - stage_starts[i], n_chunks = 0;
        for (int s = 0; n_bytes > 0 && s < MIN(plan.n_stages, COPY_BYTES); s++)
            n_chunks =
                MAX(n_chunks, CEIL_DIV((row_starts[i] + s * n_bytes) % COPY_BYTES + n_bytes, COPY_BYTES));
        plan.planes[i] = {.start = row_starts[i],
                          .end = row_starts[i + 1],
                          .stage_bytes = n_bytes,
                          .staged_at = plan.code_bytes + plan.n_chunks * COPY_BYTES};
        plan.n_chunks += n_chunks;
    }
    /* An odd number of chunks spreads eight rows over all banks. */
    plan.row_stride = ((plan.code_bytes / COPY_BYTES + plan.n_chunks) | 1) * COPY_BYTES;
    return plan;
}

/* A stage has at least 128 bytes of each row's codes where it can, which keeps DRAM efficient. At four bits
 * it has twice that if a ring then takes at most `spare_bytes`, which halves the work of copying the scales.
 * The ring can take the format only if n_chunks comes out no greater than ROW_COPIERS. */
inline ring_plan plan_ring(weight_format format, int n_in, int spare_bytes = 0)
{
    int code_bits = traits_of(format).code_bits;
    ring_plan longer = plan_stages(format, n_in, 2 * SPAN_VALUES);
    bool pays = code_bits == 4 && longer.n_stages > 2 && longer.n_chunks <= ROW_COPIERS &&
                longer.ring_bytes() <= spare_bytes;
    return code_bits < 4 || pays ? longer : plan_stages(format, n_in, SPAN_VALUES);
}

/* One lane's two rows in a stage that has landed: rows lane / 4 and lane / 4 + 8 of the tile. */
struct staged_rows {
    const uint8_t *rows[2];
    row_layout layout;

    /* Loads run first_run + own_run of the stage. first_run is the same in all lanes, and is a multiple of a
     * power of two above own_run. Keeping them apart lets the lane's share of each address be computed once.
     */
    template <weight_format FAMILY>
    DEVICE packed_run load(int row, uint32_t first_run, uint32_t own_run) const
    {
        format_traits t = traits_of(FAMILY);
        bool has_any_group_size = FAMILY == FORMAT_INT4_G32 || FAMILY == FORMAT_Q8_0;
        int block_shift = has_any_group_size ? layout.block_shift : t.block_values == 256 ? 3 : 0;
        int skipped = (int)first_run * 4 * t.code_bits;
        row_layout rest = layout;
        rest.high_at += (int)first_run * 4 * t.high_bits - skipped;
        rest.fine_at += (int)(first_run / 4 * (t.fine_bits / 2)) - skipped;
        rest.coarse_at += (int)((first_run >> block_shift) * (t.coarse_bits / 8)) - skipped;
        packed_run packed =
            load_run(FAMILY, &rest, __builtin_assume_aligned(rows[row] + skipped, 16), (int)(own_run & 7));
        if (FAMILY == FORMAT_INT4_G32 && layout.has_zeros) /* These do not start on a byte. */
            packed.fine =
                load_field(rows[row] + layout.zeros_at, (int)(first_run + own_run) >> block_shift, 4);
        return packed;
    }
};

/* After RING_STAGES calls of fetch(), calls of wait() and fetch() alternate. */
struct weight_ring {
    static constexpr int LANE_ROWS = QUANT_TILE_ROWS * ROW_COPIERS / LANES, ROW_STEP = LANES / ROW_COPIERS;

    const ring_plan &plan;
    /* The four lanes of a row read 2^spread_shift adjacent chunks at once. Rows are staged that many places
     * apart, so that those which are read together lie in different banks. */
    int spread_shift;
    uint8_t *copy_to, *read_from; /* this lane's places in the first slot */
    int slot_at = 0;
    const uint8_t *rows[LANE_ROWS] = {}; /* those that this lane copies from */
    int own_byte = (int)kept(threadIdx.x % ROW_COPIERS * COPY_BYTES);
    int chunk_at = 0, chunk_step = 0, plane_end = 0; /* of this lane's chunk of the smaller planes */
    int next_stage = 0;

    /* Each lane will read lane_runs adjacent runs. */
    DEVICE weight_ring(const ring_plan &plan, uint8_t *slots, int lane_runs) : plan(plan)
    {
        int lane = threadIdx.x % LANES, lane_bytes = lane_runs * RUN_VALUES / 8 * plan.code_bits;
        spread_shift = lane_bytes == 8 ? 1 : lane_bytes == 16 ? 2 : 0;
        copy_to = kept_shared(slots + lane / ROW_COPIERS * plan.row_stride + own_byte);
        read_from = kept_shared(slots + rotate_row(lane / 4, spread_shift) * plan.row_stride);
#pragma unroll
        for (const ring_plan::plane &plane : plan.planes) {
            int in_plane = plan.code_bytes + own_byte - plane.staged_at;
            if (in_plane >= 0 && own_byte < plan.n_chunks * COPY_BYTES) {
                chunk_at = plane.start + in_plane;
                chunk_step = plane.stage_bytes;
                plane_end = plane.end;
            }
        }
    }

    /* Rotates the three low bits of a row's number to the left. */
    static DEVICE int rotate_row(int row, int shift)
    {
        return (row & 8) | ((row & 7) * 9 << shift >> 3 & 7);
    }

    /* Later fetches read consecutive stages of the tile whose row i starts at row_start(i / 8, i % 8). */
    template <typename RowStart>
    DEVICE void seek(int stage, RowStart row_start)
    {
        next_stage = stage;
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            rows[i] =
                row_start(i * ROW_STEP / 8,
                          rotate_row(threadIdx.x % LANES / ROW_COPIERS + i * ROW_STEP % 8, 3 - spread_shift));
    }

    /* Later fetches read nothing. They still write zeros, so cp_async_wait<0>() must come before the block
     * ends. */
    DEVICE void seek_past_end()
    {
        next_stage = plan.n_stages + COPY_BYTES;
    }

    /* Starts copying the next stage. Whatever lies beyond the rows' end arrives as zeros, which dequantise to
     * zeros. `code_bits` is the plan's, and makes better code where it is a constant. */
    DEVICE void fetch(int code_bits)
    {
        constexpr int PASS_BYTES = ROW_COPIERS * COPY_BYTES;
        auto to = [&](int i) { return copy_to + slot_at + i * ROW_STEP * plan.row_stride; };
        warp_barrier();
        uint32_t from = next_stage * plan.code_bytes + own_byte;
        auto copy_codes = [&](int done) {
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++)
                cp_async_weights(to(i) + done, rows[i] + from + done,
                                 (int)from + done < plan.layout.high_at ? COPY_BYTES : 0);
        };
        if (code_bits > 1 || own_byte < plan.code_bytes)
            copy_codes(0);
        if (code_bits == 8 || (code_bits == 4 && plan.code_bytes > PASS_BYTES))
            copy_codes(PASS_BYTES);
        uint32_t chunk = (chunk_at + next_stage * chunk_step) & -COPY_BYTES;
        if (chunk_step > 0)
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++)
                cp_async_weights(to(i) + plan.code_bytes, rows[i] + chunk,
                                 max(min(plane_end - (int)chunk, COPY_BYTES), 0));
        cp_async_commit();
        next_stage++;
        slot_at = QUANT_TILE_ROWS * plan.row_stride - slot_at;
    }

    /* Waits for the older of the two fetches, which was of that stage. */
    DEVICE staged_rows wait(int stage) const
    {
        static_assert(RING_STAGES == 2);
        cp_async_wait<1>();
        warp_barrier();
        auto start_of = [&](const ring_plan::plane &plane) {
            return plane.staged_at + ((plane.start + stage * plane.stage_bytes) & (COPY_BYTES - 1));
        };
        const uint8_t *first = read_from + slot_at;
        staged_rows staged = {{first, first + QUANT_TILE_ROWS / 2 * plan.row_stride}, plan.layout};
        staged.layout.high_at = plan.code_bytes; /* The high bits' slices are always aligned. */
        staged.layout.fine_at = start_of(plan.planes[1]);
        staged.layout.coarse_at = start_of(plan.planes[2]);
        staged.layout.zeros_at = start_of(plan.planes[3]);
        return staged;
    }
};
