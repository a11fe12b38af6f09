/* Normalises, rotates, pools and caches index keys.
 *
 * Bound by latency: weights and addresses are fetched before the inputs exist, and then every token has a
 * warp of its own, so one round trip to memory remains. A lane holds whole rotary pairs. With pools, a block
 * makes one pool's key. The block of a prefill chunk's first token is the only one to touch the slot: it
 * finishes the pool that was open, and then leaves the chunk's last tokens in its place. */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int WIDTH = 128;
constexpr int PAIRS = WIDTH / 2 / LANES; /* in a lane */
constexpr int CHANNELS = 2 * PAIRS;
constexpr int MAX_POOL = 16;
constexpr int TOKENS_PER_BLOCK = 4; /* without pools */

/* A lane's channels and their weights. Entries 2i and 2i + 1 are a pair. */
struct lane_channels {
    int index[CHANNELS];
    float norm[CHANNELS], norm_bias[CHANNELS];
    float frequency[PAIRS]; /* 0 where nothing turns */
};

DEVICE lane_channels load_channels(const store_keys_args &args)
{
    lane_channels own;
    int n_turning = args.rope.width / 2;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        int pair = i * LANES + (int)threadIdx.x % LANES;
        bool is_split = pair < n_turning && !args.rope.interleaved;
        own.index[2 * i] = is_split ? pair : 2 * pair;
        own.index[2 * i + 1] = is_split ? pair + n_turning : 2 * pair + 1;
        own.frequency[i] = pair < n_turning ? args.rope.frequencies[pair] : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < CHANNELS; i++) {
        own.norm[i] = args.norm[own.index[i]];
        own.norm_bias[i] = args.norm_bias[own.index[i]];
    }
    return own;
}

DEVICE void load_row(const lane_channels &own, const bf16 *row, float (&values)[CHANNELS])
{
#pragma unroll
    for (int i = 0; i < CHANNELS; i++)
        values[i] = bf16_to_float(row[own.index[i]]);
}

DEVICE void store_row(const lane_channels &own, bf16 *row, const float (&values)[CHANNELS])
{
#pragma unroll
    for (int i = 0; i < CHANNELS; i++)
        row[own.index[i]] = to_bf16(values[i]);
}

DEVICE const bf16 *input_row(const void *tensor, int row)
{
    return static_cast<const bf16 *>(tensor) + (int64_t)row * WIDTH;
}

DEVICE void normalise_and_rotate(const lane_channels &own, int position, float eps, float (&key)[CHANNELS])
{
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < CHANNELS; i++)
        sum += key[i];
    float mean = lanes_sum(sum) / WIDTH;
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < CHANNELS; i++)
        squares += (key[i] - mean) * (key[i] - mean);
    float scale = rsqrtf(lanes_sum(squares) / WIDTH + eps);
#pragma unroll
    for (int i = 0; i < CHANNELS; i++)
        key[i] = (key[i] - mean) * scale * own.norm[i] + own.norm_bias[i];

#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        if (own.frequency[i] == 0.0F)
            continue;
        float sine, cosine;
        sincosf((float)position * own.frequency[i], &sine, &cosine);
        float x = key[2 * i], y = key[2 * i + 1];
        key[2 * i] = x * cosine - y * sine;
        key[2 * i + 1] = y * cosine + x * sine;
    }
}

struct cached_key {
    void *values;
    float *scale; /* null in a BF16 cache */
};

/* `values` is null for a key that another rank holds. */
DEVICE cached_key find_in_cache(const store_keys_args &args, const batch_token &row)
{
    const int32_t *pages = args.batch.pages + row.first_page;
    int index = row.position / args.pool;
    if (!shard_holds(args.shard, args.cache.rows_per_page, index))
        return {nullptr, nullptr};
    index = shard_rows_before(args.shard, args.cache.rows_per_page, index);
    return {paged_row(args.cache, pages, index),
            args.cache.is_fp8 ? fp8_key_scale(args.cache, pages, index) : nullptr};
}

DEVICE void store_fp8_row(const lane_channels &own, cached_key cached, const float (&values)[CHANNELS])
{
    float scale = lanes_fp8_scale<LANES>(values), inverse = 1.0F / scale;
#pragma unroll
    for (int i = 0; i < CHANNELS; i++)
        static_cast<uint8_t *>(cached.values)[own.index[i]] = fp8_from_float(values[i] * inverse);
    if (threadIdx.x % LANES == 0)
        *cached.scale = scale;
}

__global__ void __launch_bounds__(TOKENS_PER_BLOCK *LANES) store_token_keys(store_keys_args args)
{
    pdl_launch_dependents();
    int index = (int)(blockIdx.x * TOKENS_PER_BLOCK + threadIdx.x / LANES);
    lane_channels own = load_channels(args);
    if (index >= args.batch.n_tokens || args.batch.token_info[index].slot == NO_SLOT) {
        pdl_wait();
        return;
    }
    batch_token row = args.batch.token_info[index];
    cached_key cached = find_in_cache(args, row);
    pdl_wait();
    if (!cached.values)
        return;

    float key[CHANNELS];
    load_row(own, input_row(args.keys, index), key);
    normalise_and_rotate(own, row.position, args.norm_eps, key);
    if (cached.scale)
        store_fp8_row(own, cached, key);
    else
        store_row(own, static_cast<bf16 *>(cached.values), key);
}

/* One token of a pool, in shared memory. */
struct pool_member {
    float key[WIDTH], logit[WIDTH];
};

DEVICE void store_weighted_sum(const lane_channels &own, pool_member *members, int pool, cached_key cached)
{
    for (int c = (int)threadIdx.x; c < WIDTH; c += (int)blockDim.x) {
        float greatest = members[0].logit[c];
        for (int i = 1; i < pool; i++)
            greatest = fmaxf(greatest, members[i].logit[c]);
        float sum = 0.0F, mass = 0.0F;
        for (int i = 0; i < pool; i++) {
            float weight = __expf(members[i].logit[c] - greatest);
            sum += weight * members[i].key[c];
            mass += weight;
        }
        if (cached.scale)
            members[0].key[c] = sum / mass;
        else
            static_cast<bf16 *>(cached.values)[c] = to_bf16(sum / mass);
    }
    if (!cached.scale)
        return;

    /* The scale depends on every channel, so one warp gathers them. */
    __syncthreads();
    float key[CHANNELS];
#pragma unroll
    for (int i = 0; i < CHANNELS; i++)
        key[i] = members[0].key[own.index[i]];
    if (threadIdx.x < LANES)
        store_fp8_row(own, cached, key);
}

/* A block for each row, and a warp for each place in a pool. */
template <bool SKIPS_STATE_UPDATE>
__global__ void __launch_bounds__(MAX_POOL *LANES, 1) store_pooled_keys(store_keys_args args)
{
    pdl_launch_dependents();
    int place = (int)threadIdx.x / LANES;
    batch_token row = args.batch.token_info[blockIdx.x];
    batch_seq seq = row.slot == NO_SLOT ? batch_seq{} : args.batch.seqs[row.seq];
    bool leads_piece = row.position == seq.position;
    int pool_start = row.position & -args.pool;
    if (row.slot == NO_SLOT || !(leads_piece || row.position == pool_start)) {
        pdl_wait();
        return;
    }

    int end = seq.position + seq.n_tokens;
    lane_channels own = load_channels(args);
    float bias[CHANNELS];
#pragma unroll
    for (int i = 0; i < CHANNELS; i++)
        bias[i] = args.pool_bias[place * WIDTH + own.index[i]];
    cached_key cached = find_in_cache(args, row);
    bf16 *open_key = static_cast<bf16 *>(slot_state(args.kpool_tail, row.slot)) + place * 2 * WIDTH;
    bf16 *open_gate = open_key + WIDTH;
    bool completes_pool = cached.values && pool_start + args.pool <= end;
    bool is_in_slot = pool_start + place < seq.position;
    if (completes_pool && is_in_slot)
        prefetch_line(open_key + threadIdx.x % LANES * (2 * WIDTH / LANES));
    pdl_wait();

    float key[CHANNELS], gate[CHANNELS];
    auto load_from_piece = [&](int position) {
        int index = seq.first_row + position - seq.position;
        load_row(own, input_row(args.keys, index), key);
        load_row(own, input_row(args.gates, index), gate);
        normalise_and_rotate(own, position, args.norm_eps, key);
    };

    if (completes_pool) {
        if (is_in_slot) {
            load_row(own, open_key, key);
            load_row(own, open_gate, gate);
        } else {
            load_from_piece(pool_start + place);
        }
        pool_member *members = shared_memory<pool_member>();
#pragma unroll
        for (int i = 0; i < CHANNELS; i++) {
            /* This is rounded as it would be in the slot, so that it makes no difference where a prefill
             * chunk ends. */
            members[place].key[own.index[i]] = bf16_to_float(to_bf16(key[i]));
            members[place].logit[own.index[i]] = gate[i] + bias[i];
        }
        __syncthreads();
        store_weighted_sum(own, members, args.pool, cached);
    }

    int waiting = (end & -args.pool) + place;
    if (!SKIPS_STATE_UPDATE && leads_piece && waiting >= seq.position && waiting < end) {
        load_from_piece(waiting);
        store_row(own, open_key, key);
        store_row(own, open_gate, gate);
    }
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const store_keys_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.width != WIDTH)
        return "it needs keys 128 wide";
    if (args.pool < 1 || MAX_POOL % args.pool != 0)
        return "it needs pools of 1, 2, 4, 8 or 16";
    return nullptr;
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const store_keys_args *>(untyped);
    int n_tokens = args.batch.n_tokens;
    if (args.pool == 1)
        launch(store_token_keys, {dim3(CEIL_DIV(n_tokens, TOKENS_PER_BLOCK)), TOKENS_PER_BLOCK * LANES}, args,
               context);
    else
        launch(args.skips_state_update ? store_pooled_keys<true> : store_pooled_keys<false>,
               {dim3(n_tokens), args.pool * LANES, args.pool * sizeof(pool_member)}, args, context);
}

} // namespace

extern const kernel portable_store_keys = {
    OP_STORE_KEYS, "portable/store_keys", 0, unsupported_reason, nullptr, run};
