/* Quantises, gathers or interleaves activations into the form that a wgmma GEMM reads. Limit: memory
 * bandwidth. */
#include "ops/gpu/hopper/gemm_wgmma.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int THREAD_VALUES = 16;
constexpr int BLOCK_LANES = FP8_BLOCK / THREAD_VALUES;
constexpr int BLOCK_ROWS = THREADS / BLOCK_LANES;

struct stage_params {
    gemm_input to;
    const bf16 *x;
    int64_t x_stride;
    int n_tokens, width;
    const int32_t *places;
    int n_copies;
};

DEVICE uint2 pack_fp8x8(const float (&v)[8], float factor)
{
    uint32_t words[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        words[i] = pack_fp8(v[4 * i] * factor, v[4 * i + 1] * factor) |
                   (uint32_t)pack_fp8(v[4 * i + 2] * factor, v[4 * i + 3] * factor) << 16;
    return make_uint2(words[0], words[1]);
}

/* A block takes one scale's columns of several rows, so that the scales it writes are neighbours. */
__global__ void __launch_bounds__(THREADS) stage_rows(const __grid_constant__ stage_params p)
{
    pdl_launch_dependents();
    pdl_wait();
    int n_blocks = CEIL_DIV(p.width, FP8_BLOCK), block = blockIdx.x % n_blocks;
    int64_t row = blockIdx.x / n_blocks * BLOCK_ROWS + threadIdx.x / BLOCK_LANES;
    int column = block * FP8_BLOCK + threadIdx.x % BLOCK_LANES * THREAD_VALUES;
    bool is_inside = row < p.n_tokens && column < p.width;
    uint4 packed[2] = {};
    float values[2][8], largest = 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (is_inside)
            packed[half] = *reinterpret_cast<const uint4 *>(p.x + row * p.x_stride + column + 8 * half);
        unpack_bf16x8(packed[half], values[half]);
#pragma unroll
        for (float value : values[half])
            largest = fmaxf(largest, fabsf(value));
    }
    float scale = fp8_scale(lanes_max<BLOCK_LANES>(largest));
    uint2 low = pack_fp8x8(values[0], 1 / scale), high = pack_fp8x8(values[1], 1 / scale);

    for (int copy = 0; is_inside && copy < p.n_copies; copy++) {
        int64_t place = p.places ? p.places[row * p.n_copies + copy] : row;
        int64_t start = place * p.to.stride + column;
        if (place == NO_PLACE)
            continue;
        if (!p.to.scales) {
            auto *to = reinterpret_cast<uint4 *>(static_cast<bf16 *>(p.to.data) + start);
            to[0] = packed[0], to[1] = packed[1];
            continue;
        }
        *reinterpret_cast<uint4 *>((uint8_t *)p.to.data + start) = make_uint4(low.x, low.y, high.x, high.y);
        if (threadIdx.x % BLOCK_LANES == 0)
            p.to.scales[(int64_t)block * p.n_tokens * p.n_copies + place] = scale;
    }
}

} // namespace

gemm_input carve_gemm_input(scratch_carver &scratch, const matrix &weight, size_t n_tokens)
{
    gemm_input input = {scratch.take<uint8_t>(n_tokens * matrix_row_bytes(weight)), weight.n_in, nullptr};
    if (weight.format == FORMAT_FP8_BLOCK)
        input.scales = scratch.take<float>(n_tokens * CEIL_DIV(weight.n_in, FP8_BLOCK));
    return input;
}

void stage_gemm_input(const gemm_input &to, const void *x, int64_t x_stride, int n_tokens, int width,
                      const int32_t *places, int n_copies, const op_context *context)
{
    stage_params p = {to, static_cast<const bf16 *>(x), x_stride, n_tokens, width, places, n_copies};
    launch(stage_rows, {dim3(CEIL_DIV(n_tokens, BLOCK_ROWS) * CEIL_DIV(width, FP8_BLOCK)), THREADS}, p,
           context);
}
