/* What the indexer's decode and prefill kernels share. A logit is the sum over heads of weight * relu(query .
 * key), and heads beyond 32 take further launches. FP8 keys are widened to BF16, exactly, on their way to
 * registers. */
#pragma once

#include "ops/gpu/hopper/indexer.cuh"

constexpr int HEADS = 32; /* in a launch */
constexpr int KEY_VECTORS = KEY_WIDTH * sizeof(bf16) / sizeof(uint4);

/* A dot product may take channels in any order. So, in place of the fragments' own order, lane l holds
 * the 16-byte vectors l % 4, l % 4 + 4, ... of a key or a head, and each vector feeds two products. */
constexpr int LANE_VECTORS = KEY_VECTORS / 4;

/* FP8 codes are dealt out in the same way, and a vector of them widens to two of a lane's vectors. */
constexpr int CODE_VECTORS = KEY_VECTORS / 2;

DEVICE uint4 widen_half(uint4 codes, int half)
{
    uint32_t low = half ? codes.z : codes.x, high = half ? codes.w : codes.y;
    return make_uint4(widen_fp8x2(__byte_perm(low, 0, 0x4140)), widen_fp8x2(__byte_perm(low, 0, 0x4342)),
                      widen_fp8x2(__byte_perm(high, 0, 0x4140)), widen_fp8x2(__byte_perm(high, 0, 0x4342)));
}

/* The position in a head of the v-th vector of the lane that has this place among its four. */
template <bool FP8>
DEVICE int head_vector(int v, int place)
{
    return FP8 ? 8 * (v / 2) + 2 * place + v % 2 : 4 * v + place;
}

struct score_params {
    select_pass pass;
    int32_t first_head;
    int32_t n_splits; /* In prefill, so many blocks divide the keys of a tile of tokens. */
};

DEVICE int lane_index()
{
    return (int)threadIdx.x % LANES;
}

/* Between launches for the same tokens, the workspace holds the running sum in place of a sort key. */
DEVICE void store_score(const score_params &p, uint32_t *sort_keys, int key, int n_keys, float score)
{
    if (p.first_head > 0)
        score += __uint_as_float(sort_keys[key]);
    uint32_t sort_key = key < n_keys ? ordered_key(score) : NO_SORT_KEY;
    sort_keys[key] = p.first_head + HEADS < p.pass.args.n_heads ? __float_as_uint(score) : sort_key;
}

/* Finding a key takes two steps, so that the first can run a chunk or a tile ahead. */
DEVICE int page_of(const select_pass &pass, int first_page, int key)
{
    return pass.args.batch.pages[first_page + (key >> pass.page_shift)];
}

DEVICE const uint4 *key_in_page(const select_pass &pass, int page, int key)
{
    const paged_view &cache = pass.args.cache;
    int offset = (key & (cache.rows_per_page - 1)) * cache.row_bytes;
    return reinterpret_cast<const uint4 *>(cache.base + page * cache.page_bytes + offset);
}

DEVICE const float *scale_in_page(const select_pass &pass, int page, int key)
{
    return fp8_page_scales(pass.args.cache, page) + (key & (pass.args.cache.rows_per_page - 1));
}

/* Adds up the first 2 N sums of two lanes. Each lane is left with half of them. */
template <int N, int APART>
DEVICE void fold_sums(float (&sums)[8])
{
    bool keeps_upper = (lane_index() & APART) != 0;
#pragma unroll
    for (int i = 0; i < N; i++) {
        float kept = keeps_upper ? sums[N + i] : sums[i];
        float given = keeps_upper ? sums[i] : sums[N + i];
        sums[i] = kept + shuffle_xor(given, APART);
    }
}
