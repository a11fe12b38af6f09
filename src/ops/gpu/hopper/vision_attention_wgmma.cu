/* The vision encoder's attention among an image's patches. Limit: with heads this narrow, the exponentials
 * take as long as the GEMMs. Three warpgroups each take 64 queries of one head, so that one multiplies while
 * the others run softmax. One more warp brings keys and values through a ring by TMA, 128 at a time. */
#include "ops/gpu/hopper/wgmma.cuh"
#include "ops/gpu/portable/vision_attention.cuh"

namespace
{

constexpr int WARPGROUPS = 3, THREADS = WARPGROUPS * WARPGROUP + LANES;
constexpr int QUERIES = 64, KEYS = 128, N_STAGES = 4;
static_assert(2 * PATCH_HEAD_DIM == SWIZZLE_BYTES);

struct attend_params {
    CUtensorMap queries, keys_and_values;
    patch_attend_args args;
};

struct attend_shared {
    struct stage {
        uint8_t keys[KEYS][SWIZZLE_BYTES], values[KEYS][SWIZZLE_BYTES];
    } stages[N_STAGES];
    uint8_t queries[WARPGROUPS][QUERIES][SWIZZLE_BYTES];
    mbarrier has_queries, filled[N_STAGES], emptied[N_STAGES];
};

DEVICE void load_head(const attend_params &p, attend_shared &shared)
{
    auto place = [&](int part, int row) { return make_int3(0, part * p.args.n_heads + blockIdx.y, row); };
    shared.has_queries.arrive_expect_tx(sizeof shared.queries);
    tma_load(shared.queries, p.queries, place(PATCH_QUERY, blockIdx.x * WARPGROUPS * QUERIES),
             shared.has_queries);
    ring_cursor at;
    for (int first = 0; first < p.args.n_tokens; first += KEYS, at.advance(N_STAGES)) {
        auto &stage = shared.stages[at.stage];
        shared.emptied[at.stage].wait_phase(at.round - 1);
        shared.filled[at.stage].arrive_expect_tx(sizeof stage);
        tma_load(stage.keys, p.keys_and_values, place(PATCH_KEY, first), shared.filled[at.stage]);
        tma_load(stage.values, p.keys_and_values, place(PATCH_VALUE, first), shared.filled[at.stage]);
    }
}

/* A lane's share of two queries. Its softmax denominators cover only its own columns. */
struct running_softmax {
    float sums[PATCH_HEAD_DIM / 2] = {}, greatest[2] = {-INFINITY, -INFINITY}, mass[2] = {};

    /* Turns scores into weights, and rescales what earlier keys added. */
    DEVICE void weigh(uint32_t (&weights)[KEYS / 16][4], const float (&scores)[KEYS / 2])
    {
        const float SCALE = 0.125F * (float)M_LOG2E; /* 1 / sqrt(PATCH_HEAD_DIM) */
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float top = greatest[h];
#pragma unroll
            for (int j = 0; j < KEYS / 8; j++)
                top = fmaxf(top, fmaxf(scores[4 * j + 2 * h], scores[4 * j + 2 * h + 1]));
            top = lanes_max<4>(top);
            float kept = fast_exp2(SCALE * (greatest[h] - top));
            greatest[h] = top;
            mass[h] *= kept;
#pragma unroll
            for (int i = 0; i < PATCH_HEAD_DIM / 4; i++)
                sums[i / 2 * 4 + 2 * h + i % 2] *= kept;
#pragma unroll
            for (int j = 0; j < KEYS / 8; j++) {
                float first = fast_exp2(SCALE * scores[4 * j + 2 * h] - SCALE * top);
                float second = fast_exp2(SCALE * scores[4 * j + 2 * h + 1] - SCALE * top);
                mass[h] += first + second;
                weights[j / 2][j % 2 * 2 + h] = pack_bf16(first, second);
            }
        }
    }

    DEVICE void store(const patch_attend_args &args, int first_row) const
    {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            int64_t row = first_row + sums_row(h);
            float factor = 1 / lanes_sum<4>(mass[h]);
            bf16 *out = static_cast<bf16 *>(args.out) + (row * args.n_heads + blockIdx.y) * PATCH_HEAD_DIM;
#pragma unroll
            for (int j = 0; j < PATCH_HEAD_DIM / 8 && row < args.n_tokens; j++)
                *reinterpret_cast<uint32_t *>(out + 8 * j + sums_column()) =
                    pack_bf16(sums[4 * j + 2 * h] * factor, sums[4 * j + 2 * h + 1] * factor);
        }
    }
};

DEVICE void attend_queries(const patch_attend_args &args, attend_shared &shared, int warpgroup)
{
    running_softmax softmax;
    uint64_t queries = wgmma_descriptor(shared.queries[warpgroup]);
    shared.has_queries.wait_phase(0);
    ring_cursor at;
    for (int n_keys = args.n_tokens; n_keys > 0; n_keys -= KEYS, at.advance(N_STAGES)) {
        shared.filled[at.stage].wait_phase(at.round);
        uint64_t keys = wgmma_descriptor(shared.stages[at.stage].keys);
        uint64_t values = wgmma_descriptor(shared.stages[at.stage].values);
        float scores[KEYS / 2];
        wgmma_fence(scores);
#pragma unroll
        for (int k = 0; k < PATCH_HEAD_DIM / 16; k++)
            wgmma_bf16(scores, queries + 2 * k, keys + 2 * k, k > 0);
        wgmma_commit();
        wgmma_wait<0>(scores);
        if (n_keys < KEYS)
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++)
                scores[i] = i / 4 * 8 + i % 2 + sums_column() < n_keys ? scores[i] : -INFINITY;

        uint32_t weights[KEYS / 16][4];
        softmax.weigh(weights, scores);
        fence_operands(weights);
        wgmma_fence(softmax.sums);
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
            wgmma_bf16_transposed(softmax.sums, weights[k], values + k * SWIZZLE_BYTES, true);
        wgmma_commit();
        wgmma_wait<0>(softmax.sums);
        if (threadIdx.x % LANES == 0)
            shared.emptied[at.stage].arrive();
    }
    softmax.store(args, (blockIdx.x * WARPGROUPS + warpgroup) * QUERIES);
}

__global__ void __launch_bounds__(THREADS, 1) attend_patches(const __grid_constant__ attend_params p)
{
    auto &shared = aligned_shared<attend_shared>();
    if (threadIdx.x < N_STAGES) {
        shared.filled[threadIdx.x].init(1);
        shared.emptied[threadIdx.x].init(WARPGROUPS * WARPGROUP / LANES);
        if (threadIdx.x == 0)
            shared.has_queries.init(1);
        fence_proxy_async();
    }
    __syncthreads();
    pdl_launch_dependents();
    pdl_wait();
    if (int warpgroup = uniform((int)threadIdx.x / WARPGROUP); warpgroup < WARPGROUPS)
        attend_queries(p.args, shared, warpgroup);
    else if (threadIdx.x % LANES == 0)
        load_head(p, shared);
}

const char *unsupported_reason(const void *args, const op_context *context)
{
    const char *reason = require_wgmma(context);
    return reason ? reason : unsupported_patch_heads(args, context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const patch_attend_args *>(untyped);
    cuuint64_t n_heads = N_PATCH_PARTS * args.n_heads;
    auto boxes_of = [&](int n_tokens) {
        return make_tensor_map(args.qkv, {SWIZZLE_BYTES, n_heads, (cuuint64_t)args.n_tokens},
                               {SWIZZLE_BYTES, n_heads * SWIZZLE_BYTES}, 1, n_tokens);
    };
    prepare_patch_heads(args, context);
    launch(
        attend_patches,
        {dim3(CEIL_DIV(args.n_tokens, WARPGROUPS * QUERIES), args.n_heads), THREADS, sizeof(attend_shared)},
        attend_params{boxes_of(WARPGROUPS * QUERIES), boxes_of(KEYS), args}, context);
}

} // namespace

extern const kernel hopper_patch_attend_wgmma = {OP_PATCH_ATTEND,    "hopper/wgmma", 10,
                                                 unsupported_reason, nullptr,        run};
