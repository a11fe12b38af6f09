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

/* A stage has 128 bytes of each row's codes where it can, which keeps DRAM efficient. */
HOST_DEVICE int stage_values(weight_format family)
{
    return traits_of(family).code_bits < 4 ? 2 * SPAN_VALUES : SPAN_VALUES;
}

HOST_DEVICE int stage_code_bytes(weight_format family)
{
    return stage_values(family) / 8 * traits_of(family).code_bits;
}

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
    int n_in, stage_values, n_stages, code_bytes;
    int n_chunks, row_stride; /* of a staged row */
    plane planes[4];          /* high bits, fine scales, coarse scales and zero points */

    __host__ __device__ int ring_bytes() const
    {
        return RING_STAGES * QUANT_TILE_ROWS * row_stride;
    }
};

/* The ring can take the format only if n_chunks comes out no greater than ROW_COPIERS. */
inline ring_plan plan_ring(weight_format format, int n_in)
{
    ring_plan plan = {.family = format_family(format),
                      .layout = row_layout_of(format, n_in),
                      .n_in = n_in,
                      .stage_values = stage_values(format),
                      .n_stages = CEIL_DIV(n_in, stage_values(format)),
                      .code_bytes = stage_code_bytes(format)};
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

/* One lane's two rows in a stage that has landed: rows lane / 4 and lane / 4 + 8 of the tile. */
struct staged_rows {
    const uint8_t *rows[2];
    row_layout layout;
};

/* After RING_STAGES calls of fetch(), calls of wait() and fetch() alternate. */
struct weight_ring {
    static constexpr int LANE_ROWS = QUANT_TILE_ROWS * ROW_COPIERS / LANES, ROW_STEP = LANES / ROW_COPIERS;

    const ring_plan &plan;
    uint8_t *copy_to, *read_from; /* this lane's places in the first slot */
    int slot_at = 0;
    const uint8_t *rows[LANE_ROWS] = {}; /* those that this lane copies from */
    int own_byte = opaque(threadIdx.x % ROW_COPIERS * COPY_BYTES);
    int chunk_at = 0, chunk_step = 0, plane_end = 0; /* of this lane's chunk of the smaller planes */
    int next_stage = 0;

    DEVICE weight_ring(const ring_plan &plan, uint8_t *slots) : plan(plan)
    {
        int lane = threadIdx.x % LANES;
        copy_to = pinned_shared(slots + lane / ROW_COPIERS * plan.row_stride + own_byte);
        read_from = pinned_shared(slots + lane / 4 * plan.row_stride);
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

    /* Later fetches read consecutive stages of the tile whose row i starts at row_start(i). */
    template <typename RowStart>
    DEVICE void seek(int stage, RowStart row_start)
    {
        next_stage = stage;
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            rows[i] = row_start(threadIdx.x % LANES / ROW_COPIERS + i * ROW_STEP);
    }

    /* Later fetches read nothing. They still write zeros, so cp_async_wait<0>() must come before the block
     * ends. */
    DEVICE void seek_past_end()
    {
        next_stage = plan.n_stages + COPY_BYTES;
    }

    /* Starts copying the next stage. Whatever lies beyond the rows' end arrives as zeros, which dequantise to
     * zeros. `code_bytes` is the plan's, and makes better code where it is a constant. */
    DEVICE void fetch(int code_bytes)
    {
        auto copy = [&](int to_byte, uint32_t from_byte, int n_bytes) {
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++)
                cp_async_weights(copy_to + slot_at + i * ROW_STEP * plan.row_stride + to_byte,
                                 rows[i] + from_byte, n_bytes);
        };
        warp_barrier();
#pragma unroll
        for (int done = 0; done < SPAN_VALUES; done += ROW_COPIERS * COPY_BYTES) {
            int from = next_stage * code_bytes + done + own_byte;
            if (done + ROW_COPIERS * COPY_BYTES <= code_bytes || (done == 0 && own_byte < code_bytes))
                copy(done, from, from < plan.layout.high_at ? COPY_BYTES : 0);
        }
        int from = (chunk_at + next_stage * chunk_step) & -COPY_BYTES;
        if (chunk_step > 0)
            copy(code_bytes, from, max(min(plane_end - from, COPY_BYTES), 0));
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
