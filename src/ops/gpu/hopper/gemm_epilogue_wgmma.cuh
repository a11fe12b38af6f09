/* The epilogue of the wgmma GEMM. Results pass through shared memory, from where TMA stores them while the
 * tensor cores go on with the next tile. */
#pragma once

#include "ops/gpu/hopper/gemm_wgmma.cuh"
#include "ops/gpu/hopper/wgmma.cuh"

constexpr int MULTIPLYING_WARPS = 8;

/* One block's part of a cluster's tile. It may have no rows. */
struct tile {
    int part, group, column; /* the column counts within the group */
    int expert, first_row, n_tokens;
    int split, first_step, n_steps;
};

/* Each warp has two swizzled panels of its 16 rows. */
constexpr int WARP_ROWS = 16, PANEL_BYTES = WARP_ROWS * SWIZZLE_BYTES, PANEL_COLUMNS = SWIZZLE_BYTES / 2;
constexpr int OUTGOING_BYTES = MULTIPLYING_WARPS * 2 * PANEL_BYTES;

/* Whether results are aligned well enough to be stored by TMA through the panels. */
inline bool has_whole_vectors(const gemm_part &part)
{
    return !part.out_is_f32 && part.out_stride % 8 == 0 && group_columns(part) % 8 == 0;
}

/* A warp's share of a tile. */
struct outgoing_rows {
    uint8_t *panels;
    const CUtensorMap &map;
    const gemm &product;
    const tile &t;
    int warp;
    const gemm_part &part = product.parts[t.part];
    int first_row = t.first_row + warp * WARP_ROWS, n_tokens = t.n_tokens - warp * WARP_ROWS;

    /* The offset of a row of results, in values. */
    DEVICE int64_t start_of(int row) const
    {
        return (first_row + row) * part.out_stride + t.split * part.weight.arena.n_out +
               t.group * group_columns(part) + t.column;
    }

    DEVICE void await_panels() const
    {
        tma_store_wait();
        warp_barrier();
    }

    /* `first` is a byte offset in the tile's rows. The rows after an expert's last belong to the next expert,
     * so a warp that has fewer than 16 stores them itself and not by TMA. */
    template <int N_PANELS>
    DEVICE void send_panels(int first, int value_bytes) const
    {
        if (n_tokens >= WARP_ROWS) {
            int3 to = {uniform(t.column * value_bytes + first), uniform(t.group), uniform(first_row)};
            fence_proxy_async();
            warp_barrier();
            if (elect_one())
#pragma unroll
                for (int i = 0; i < N_PANELS; i++, to.x += SWIZZLE_BYTES)
                    tma_store(map, to, panels + i * PANEL_BYTES);
            return;
        }
        warp_barrier();
        int piece = threadIdx.x % 16, byte = first + piece * 16;
        if (piece >= 8 * N_PANELS || byte >= (group_columns(part) - t.column) * value_bytes)
            return;
        uint8_t *out = static_cast<uint8_t *>(part.out) + start_of(0) * value_bytes + byte;
#pragma unroll 1
        for (int row = threadIdx.x % LANES / 16; row < n_tokens; row += 2)
            *reinterpret_cast<uint4 *>(out + row * part.out_stride * value_bytes) =
                *reinterpret_cast<const uint4 *>(panels + piece / 8 * PANEL_BYTES +
                                                 swizzled_offset(row, piece % 8));
    }

    /* Stores columns FIRST to END of the accumulators. */
    template <int FIRST, int END, int N>
    DEVICE void store_bf16(const float (&sums)[N]) const
    {
        constexpr int N_PANELS = MIN((END - FIRST) / PANEL_COLUMNS, 2);
        await_panels();
#pragma unroll
        for (int i = 0; i < 4 * N_PANELS; i++) {
            const float *v = sums + FIRST / 2 + 8 * i;
            stmatrix(
                panels + i / 4 * PANEL_BYTES +
                    swizzled_offset(threadIdx.x % 16, i % 4 * 2 + threadIdx.x % LANES / 16),
                {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])});
        }
        send_panels<N_PANELS>(2 * FIRST, 2);
        if constexpr (END - FIRST > 2 * PANEL_COLUMNS)
            store_bf16<FIRST + 2 * PANEL_COLUMNS, END>(sums);
    }

    /* Stores the first FP8_BLOCK columns as FP8, with a scale for each row. */
    DEVICE void store_fp8(const float (&sums)[WIDE_HALF]) const
    {
        float *scales = part.out_scales + (int64_t)(t.column / FP8_BLOCK) * product.n_tokens + first_row;
        await_panels();
#pragma unroll
        for (int h = 0; h < 2; h++) {
            int row = sums_row(h) % WARP_ROWS;
            float largest = 0;
#pragma unroll
            for (int j = 0; j < FP8_BLOCK / 8; j++)
                largest = fmaxf(largest, fmaxf(fabsf(sums[4 * j + 2 * h]), fabsf(sums[4 * j + 2 * h + 1])));
            float scale = fp8_scale(lanes_max<4>(largest)), factor = 1 / scale;
            if (sums_column() == 0 && row < n_tokens)
                scales[row] = scale;
#pragma unroll
            for (int j = 0; j < FP8_BLOCK / 8; j++)
                *reinterpret_cast<uint16_t *>(panels + swizzled_offset(row, j / 2) + j % 2 * 8 +
                                              sums_column()) =
                    pack_fp8(sums[4 * j + 2 * h] * factor, sums[4 * j + 2 * h + 1] * factor);
        }
        send_panels<1>(0, 1);
    }

    /* Stores straight from registers. It is for F32 results, and for rows that do not start and end on 16
     * bytes. */
    template <int N>
    DEVICE void store_unbuffered(const float (&sums)[N]) const
    {
        int tile_width = min(group_columns(part) - t.column, tile_columns(product, N));
        bool has_whole_pairs = part.out_is_f32 && (start_of(0) | part.out_stride | tile_width) % 2 == 0;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            int row = sums_row(h) % WARP_ROWS, n_columns = row < n_tokens ? tile_width - sums_column() : 0;
            int64_t start = start_of(row) + sums_column();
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
};

/* As swiglu(), with half the special functions. Its sigmoid errs by 2^-12, which rounding to FP8 hides. */
DEVICE float coarse_swiglu(float gate, float up, float limit)
{
    float half_gate = 0.5F * (gate > limit ? limit : gate), tangent;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(half_gate));
    return (half_gate + half_gate * tangent) * (up > limit ? limit : up < -limit ? -limit : up);
}

template <int HALF>
DEVICE void store_tile(const outgoing_rows &rows, float (&sums)[HALF])
{
    const gemm &product = rows.product;
    if constexpr (HALF == WIDE_HALF) {
        if (rows.part.out_scales) {
#pragma unroll
            for (int i = 0; i < HALF / 2; i++)
                sums[i] = coarse_swiglu(sums[i], sums[HALF / 2 + i], product.limit);
            return rows.store_fp8(sums);
        }
    }
    if (rows.part.has_whole_vectors && !product.is_gated)
        return rows.store_bf16<0, 2 * HALF>(sums);
    if (product.is_gated)
#pragma unroll
        for (int i = 0; i < HALF / 2; i++)
            sums[i] = swiglu(sums[i], sums[HALF / 2 + i], product.limit);
    if constexpr (HALF % PANEL_COLUMNS == 0)
        if (rows.part.has_whole_vectors)
            return rows.store_bf16<0, HALF>(sums);
    rows.store_unbuffered(sums);
}
