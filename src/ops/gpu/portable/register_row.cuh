/* A row that one block holds in its registers, between a sum and a norm. */
#pragma once

#include "ops/gpu/math.cuh"

constexpr int VECTOR = 8;
constexpr int VECTORS_PER_THREAD = 2;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_WIDTH = MAX_THREADS * VECTORS_PER_THREAD * VECTOR;

/* A thread's share of a row. Columns beyond the width are zeros. */
struct register_row {
    float values[VECTORS_PER_THREAD][VECTOR];
};

DEVICE int column_of(int vector)
{
    return (int)(vector * blockDim.x + threadIdx.x) * VECTOR;
}

DEVICE register_row load_norm(const float *norm, int width)
{
    register_row share = {};
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
        if (column_of(v) < width)
            load_f32x8(norm + column_of(v), share.values[v]);
    return share;
}

DEVICE void add_row(register_row &sum, float weight, const void *rows, int64_t row, int width)
{
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++) {
        const bf16 *from = static_cast<const bf16 *>(rows) + row * width + column_of(v);
        add_bf16x8(sum.values[v], weight, load_16_bytes_if(column_of(v) < width, from));
    }
}

/* Leaves in `share` what was stored. */
DEVICE void store_row(void *rows, int64_t row, int width, register_row &share)
{
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++) {
        uint4 rounded = pack_bf16x8(share.values[v]);
        if (column_of(v) < width)
            *reinterpret_cast<uint4 *>(static_cast<bf16 *>(rows) + row * width + column_of(v)) = rounded;
        unpack_bf16x8(rounded, share.values[v]);
    }
}

DEVICE void normalise(register_row &share, const register_row &norm, int width, float eps)
{
    float squares = 0.0F;
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            squares += share.values[v][i] * share.values[v][i];
    float scale = rsqrtf(block_sum(squares, shared_memory<float>()) / (float)width + eps);
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            share.values[v][i] *= scale * norm.values[v][i];
}

inline launch_shape block_per_row(int n_tokens, int width)
{
    int n_warps = CEIL_DIV(width, LANES * VECTORS_PER_THREAD * VECTOR);
    return {dim3(n_tokens), n_warps * LANES, n_warps * sizeof(float)};
}

inline const char *unsupported_rows(int width, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (width % VECTOR != 0 || width > MAX_WIDTH)
        return "it needs a width that is a multiple of 8, up to 16384";
    return nullptr;
}
