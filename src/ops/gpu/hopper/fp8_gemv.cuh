/* An FP8 GEMV for one token, with no barrier in the loop. Limit: memory bandwidth.
 *
 * A warp reads spans of 512 consecutive bytes, and each lane keeps the 16 inputs that its bytes meet in
 * registers. The MMA's rows are the eight segments of one span and the eight of another, and its columns are
 * the segments of the inputs, so the sums lie on two diagonals. A lane reads only what it has copied itself.
 */
#pragma once

#include "ops/gpu/hopper/small_m_gemm.cuh"

constexpr int MAX_ROW_WARPS = 12;
constexpr int LANE_INPUTS = 16, SPAN_BYTES = LANES * LANE_INPUTS;
/* A batch is one stage of a warp's ring. It holds the spans for the MMA's low eight rows, and then as many
 * for its high eight. */
constexpr int BATCH_PAIRS = 4, BATCH_SPANS = 2 * BATCH_PAIRS, BATCH_BYTES = BATCH_SPANS * SPAN_BYTES;

/* Shared memory holds the stages, and then a sum for each part of each span. A span has several parts when
 * the rows of weights are so short that it covers several. */
struct row_plan {
    int n_warps, n_batches;
    int n_stages;    /* 2 or 3 */
    int sums_offset; /* Stages that no batch reaches take no room before the sums. */
    size_t shared_bytes;

    /* Adds up the warps' sums. The block must have passed a barrier. */
    template <int PARTS>
    DEVICE float total(int batch, int span, int part) const
    {
        const float *terms =
            shared_at<float>(sums_offset) + ((batch * PARTS + part) * BATCH_SPANS + span) * MAX_ROW_WARPS;
        float sums[MAX_ROW_WARPS / 4];
#pragma unroll
        for (int i = 0; i < MAX_ROW_WARPS / 4; i++) {
            float4 four = reinterpret_cast<const float4 *>(terms)[i];
            auto of = [&](int warp, float term) { return 4 * i + warp < n_warps ? term : 0; };
            sums[i] = (of(0, four.x) + of(1, four.y)) + (of(2, four.z) + of(3, four.w));
        }
        return sums[0] + sums[1] + sums[2];
    }
};

/* One block of each of these sizes fits on an SM at the same time, but two of the larger do not. That is
 * wanted, since two would share one SM's bandwidth while another SM idled. */
inline size_t under_half_an_sm(const op_context *context)
{
    return capabilities_of(context).sm_shared_bytes / 2 - 2048;
}

inline size_t over_half_an_sm(const op_context *context)
{
    return under_half_an_sm(context) + 1280;
}

inline row_plan plan_rows(int n_warps, int n_batches, int parts, const op_context *context)
{
    auto with_stages = [&](int n_stages) {
        int ring_bytes = MIN(n_stages, n_batches) * n_warps * BATCH_BYTES;
        return row_plan{n_warps, n_batches, n_stages, ring_bytes,
                        ring_bytes + n_batches * parts * BATCH_SPANS * MAX_ROW_WARPS * sizeof(float)};
    };
    return with_stages(with_stages(3).shared_bytes <= under_half_an_sm(context) ? 3 : 2);
}

struct lane_inputs {
    uint4 values[2];

    DEVICE void load(const bf16 *from, bool is_present = true)
    {
        values[0] = load_16_bytes_if(is_present, from), values[1] = load_16_bytes_if(is_present, from + 8);
    }
};

/* One warp's stream of weights. The loop has few instructions to spare, so it only increments addresses,
 * which are worked out before the experts are known. */
template <int PARTS>
class row_stream
{
  public:
    DEVICE row_stream(const row_plan &plan, int n_batches)
        : plan(plan), n_unrequested(n_batches),
          stage(opaque(threadIdx.x / LANES * BATCH_BYTES + threadIdx.x % LANES * sizeof(uint4))),
          segment(opaque(lane_group()))
    {
        int own_sum = segment / PART_SEGMENTS * BATCH_SPANS + segment % PART_SEGMENTS * OWN_SUMS;
        bool is_on_diagonal = (int)threadIdx.x % 4 == segment / 2;
        sums_at = opaque(is_on_diagonal ? plan.sums_offset +
                                              (own_sum * MAX_ROW_WARPS + threadIdx.x / LANES) * sizeof(float)
                                        : 0);
    }

    /* The pointers are to the lane's bytes of the first pair. A lane past the end of a row takes zeros. */
    DEVICE void start(const uint8_t *first_low, const uint8_t *first_high, int pair_stride, int batch_stride,
                      bool has_bytes)
    {
        source = {first_low, first_high, pair_stride, batch_stride, has_bytes};
#pragma unroll 1
        for (int i = 0; i < plan.n_stages; i++)
            request();
    }

    /* Pair i meets x[i % N], in F16, and the sums of its spans are multiplied by low[i % N] and high[i % N].
     */
    template <int N>
    DEVICE void multiply_batch(const lane_inputs (&x)[N], const float (&low)[N], const float (&high)[N])
    {
        plan.n_stages == 2 ? cp_async_wait<1>() : cp_async_wait<2>();
        const uint4 *bytes = shared_at(stage);
        float sums[BATCH_SPANS];
#pragma unroll
        for (int i = 0; i < BATCH_PAIRS; i++) {
            float products[4] = {};
            add_piece(products, bytes[i * LANES], bytes[(BATCH_PAIRS + i) * LANES], x[i % N].values);
            sums[i] = (segment & 1 ? products[1] : products[0]) * low[i % N];
            sums[BATCH_PAIRS + i] = (segment & 1 ? products[3] : products[2]) * high[i % N];
        }
        request();

        /* Segment s has its sums in lane 4 s + s / 2. In each step it keeps half of them, and adds another's.
         */
#pragma unroll
        for (int step = PART_SEGMENTS / 2, n_kept = BATCH_PAIRS; step > 0; step /= 2, n_kept /= 2)
#pragma unroll
            for (int i = 0; i < n_kept; i++) {
                float first = sums[i], second = sums[n_kept + i];
                sums[i] = (segment & step ? second : first) +
                          shuffle_xor(segment & step ? first : second, 4 * step + step / 2);
            }
        if (sums_at) {
#pragma unroll
            for (int i = 0; i < OWN_SUMS; i++)
                shared_at<float>(sums_at)[i * MAX_ROW_WARPS] = sums[i];
            sums_at += PARTS * BATCH_SPANS * MAX_ROW_WARPS * sizeof(float);
        }
    }

  private:
    static constexpr int PART_SEGMENTS = 8 / PARTS, OWN_SUMS = BATCH_SPANS / PART_SEGMENTS;
    const row_plan &plan;
    int n_unrequested;
    int stage, segment, sums_at; /* the last is 0 in lanes that have no sums */
    struct {
        const uint8_t *low, *high;
        int pair_stride, batch_stride;
        bool has_bytes;
    } source;

    /* Starts the copies that fill the current stage, and moves on to the next. */
    DEVICE void request()
    {
        if (n_unrequested-- > 0) {
            uint4 *to = shared_at(stage);
#pragma unroll
            for (int i = 0; i < BATCH_PAIRS; i++)
                cp_async(to + i * LANES, source.low + i * source.pair_stride, source.has_bytes);
#pragma unroll
            for (int i = 0; i < BATCH_PAIRS; i++)
                cp_async(to + (BATCH_PAIRS + i) * LANES, source.high + i * source.pair_stride,
                         source.has_bytes);
            source.low += source.batch_stride, source.high += source.batch_stride;
        }
        cp_async_commit();
        int ring_bytes = plan.n_stages * plan.n_warps * BATCH_BYTES;
        stage += plan.n_warps * BATCH_BYTES;
        stage -= stage >= ring_bytes ? ring_bytes : 0;
    }
};
