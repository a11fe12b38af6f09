/* How a block of the small-M GEMM (small_m_gemm.cuh) divides its work among its warps, and lays out its
 * shared memory. */
#pragma once

#include "ops/gpu/hopper/gemm_support.cuh"

constexpr int STREAM_ROWS = 8; /* the most tokens that a tile takes */
constexpr int WHOLE_BLOCK_SHIFT = 4, STREAM_WARPS = 1 << WHOLE_BLOCK_SHIFT;
constexpr int STREAM_THREADS = STREAM_WARPS * LANES;
constexpr int TILE_ROWS = 16;    /* of weights: two halves, from one matrix or from gate and up */
constexpr int CHUNK_BYTES = 128; /* of one row; in FP8, one scale's worth */
constexpr int STAGE_BYTES = STREAM_WARPS * TILE_ROWS * CHUNK_BYTES;
constexpr int MIN_STAGES = 2, MAX_STAGES = 4;
constexpr int MAX_FP8_TURNS = LANES / 2; /* in a tile, since a lane holds one half's scale for one turn */

/* A team of warps makes one tile in each pass of the block. Shared memory holds the stages, then the inputs,
 * then two passes' sums. */
struct stream_plan {
    int team_shift;     /* log2 of the warps whose sums are added up */
    int row_shift;      /* log2 of the warps in a team that take turns along the same weights */
    int n_tokens;       /* the most tokens that have sums */
    int n_inputs;       /* rows of x, at most, that are staged in shared memory */
    int input_stride;   /* a row's values, a scale for each chunk in FP8, and padding that spreads rows over
                           banks */
    int n_stages;       /* 0 if nothing fits */
    int reserved_bytes; /* at the end, for the kernel's own use */

    __host__ __device__ int n_teams() const
    {
        return STREAM_WARPS >> team_shift;
    }

    __host__ __device__ int pass_sums() const
    {
        return STREAM_WARPS * n_tokens * TILE_ROWS;
    }

    __host__ __device__ int input_offset(int row) const
    {
        return n_stages * STAGE_BYTES + row * input_stride;
    }

    __host__ __device__ int reserved_offset() const
    {
        return input_offset(n_inputs) + 2 * pass_sums() * (int)sizeof(float);
    }

    size_t shared_bytes() const
    {
        return reserved_offset() + reserved_bytes;
    }
};

inline int count_chunks(const matrix &weight)
{
    return (int)matrix_row_bytes(weight) / CHUNK_BYTES;
}

inline int count_turns(const matrix &weight, int row_shift)
{
    return CEIL_DIV(count_chunks(weight), 1 << row_shift);
}

/* Whether blocks keep their inputs in shared memory. Otherwise they read them through L1. */
inline bool stages_inputs(const op_context *context)
{
    return capabilities_of(context).has_fp8 &&
           capabilities_of(context).block_shared_bytes >= MAX_SHARED_BYTES;
}

/* Completes a plan that has its shifts and rows, for a block that makes n_tiles. */
inline stream_plan fit_stages(stream_plan plan, const matrix &weight, int n_tiles, const op_context *context)
{
    plan.n_inputs = stages_inputs(context) ? plan.n_inputs : 0;
    bool is_fp8 = weight.format == FORMAT_FP8_BLOCK;
    int n_turns = count_turns(weight, plan.row_shift),
        scale_bytes = is_fp8 ? count_chunks(weight) * sizeof(float) : 0;
    plan.input_stride = ROUND_UP(2 * weight.n_in + scale_bytes, 128) + (is_fp8 ? 16 : 64);
    int n_fitting = (capabilities_of(context).block_shared_bytes - (int)plan.shared_bytes()) / STAGE_BYTES;
    if (n_fitting >= MIN_STAGES && (!is_fp8 || n_turns <= MAX_FP8_TURNS))
        plan.n_stages = MIN(MIN(n_fitting, MAX_STAGES), CEIL_DIV(n_tiles, plan.n_teams()) * n_turns);
    return plan;
}

/* Ending a pass costs about as much as one stage, which favours small teams. But memory is slower for a team
 * that reads less than 512 bytes of a long row at a time. */
inline stream_plan plan_stream(const matrix &weight, int n_tokens, int n_tiles, const op_context *context,
                               int reserved_bytes = 0)
{
    const int FULL_SPEED_SHIFT = 2, SHORT_ROW_CHUNKS = 8;
    auto with_teams = [&](int shift) {
        return fit_stages({shift, shift, n_tokens, n_tokens, 0, 0, reserved_bytes}, weight, n_tiles, context);
    };
    auto cost = [&](const stream_plan &plan) {
        return CEIL_DIV(n_tiles, plan.n_teams()) * (count_turns(weight, plan.row_shift) + 1);
    };
    stream_plan best = with_teams(WHOLE_BLOCK_SHIFT);
    int smallest = count_chunks(weight) <= SHORT_ROW_CHUNKS ? 0 : FULL_SPEED_SHIFT;
    for (int shift = WHOLE_BLOCK_SHIFT - 1; shift >= smallest; shift--)
        if (stream_plan plan = with_teams(shift); plan.n_stages > 0 && cost(plan) < cost(best))
            best = plan;
    return best;
}

inline const char *unsupported_stream(const matrix &weight, int n_tokens, const op_context *context)
{
    if (const char *reason = unsupported_matrix(weight, context))
        return reason;
    if (matrix_row_bytes(weight) % CHUNK_BYTES != 0)
        return "a weight row must be a multiple of 128 bytes";
    return n_tokens > STREAM_ROWS || plan_stream(weight, n_tokens, 1, context).n_stages == 0
               ? "the batch has too many tokens"
               : nullptr;
}

inline const char *unsupported_stream(const matrix &gate, const matrix &down, int n_tokens,
                                      const op_context *context)
{
    const char *reason = unsupported_stream(gate, n_tokens, context);
    return reason ? reason : unsupported_stream(down, n_tokens, context);
}

inline const char *unsupported_fused_moe(const moe_args &args)
{
    const matrix matrices[] = {args.shared.gate,       args.shared.up,       args.shared.down,
                               args.routed.gate.arena, args.routed.up.arena, args.routed.down.arena};
    for (const matrix &weight : matrices)
        if (weight.format != FORMAT_FP8_BLOCK || args.router.format != FORMAT_BF16)
            return "it takes a BF16 router and block-FP8 experts";
    return nullptr;
}
