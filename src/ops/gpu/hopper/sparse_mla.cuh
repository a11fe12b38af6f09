/* What the tuned kernels of sparse MLA (the operation `attend`) share. With too few queries to fill the GPU,
 * each list of positions is split over several blocks, whose results a second launch merges by their
 * log-sum-exp. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"

constexpr int RANK = 512, ROPE = 64;
constexpr int MAX_BLOCK_HEADS = 64;

struct attend_params {
    attend_args args;
    int n_splits;
    bf16 *results;    /* [n_tokens, n_splits, n_heads, RANK] */
    float *split_lse; /* [n_tokens, n_splits, n_heads], base 2; null if nothing reads it */
};

size_t splits_scratch_bytes(const void *args, const op_context *context);
/* For blocks of so many heads, one on each SM. With one split, the results are the operation's own. */
attend_params plan_splits(const attend_args &args, int block_heads, const op_context *context);
/* Does nothing if there is one split. */
void merge_splits(const attend_params &p, const op_context *context);

inline const char *unsupported_latents(const attend_args &args)
{
    if (args.kv_rank != RANK || (args.rope_width != 0 && args.rope_width != ROPE))
        return "it takes a latent of 512 with a rotary part of 0 or 64";
    if (args.rope_width && args.q_rope_stride % 8)
        return "query heads must start on 16 bytes";
    if (args.cache.rows_per_page != PAGE_TOKENS)
        return "it needs pages of 64 tokens";
    return nullptr;
}

/* Eight codes of an FP8 cache, times a pair of their scale. It is exact, since a code and a scale have four
 * significant bits each. */
DEVICE uint4 widen_and_scale(uint32_t first, uint32_t second, uint32_t scale)
{
    auto pair = [&](uint32_t codes, int bytes) {
        return multiply_bf16x2(widen_fp8x2(__byte_perm(codes, 0, bytes)), scale);
    };
    return make_uint4(pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342));
}
