/* The operations that a forward pass is made of. Each is a plain struct of arguments, and its comment is the
 * contract that every kernel of that operation keeps.
 *
 * Every pointer is device memory. A `void *` tensor holds the activation type (`op_context.activations`), has
 * one row for each token, is contiguous unless it has a stride, and is aligned to 16 bytes. Strides count
 * values. Arithmetic is F32, rounded when a result is stored. The host knows only the counts in the structs,
 * so a captured CUDA graph stays valid while the data behind the pointers changes. */
#pragma once

#include "weights/formats.h"

/* ---- The batch ---- */

enum { PAGE_TOKENS = 64, NO_SLOT = -1 };

/* The tokens that one sequence contributes to a batch. Its slot holds its recurrent state. */
typedef struct {
    int32_t first_row, n_tokens; /* its tokens are these consecutive rows of every activation tensor */
    int32_t position;            /* of its first token. At 0, whatever the slot holds counts as zeros */
    int32_t slot;                /* NO_SLOT for padding */
} batch_seq;

/* One token of a batch. A padding token (NO_SLOT) touches no state, reads no KV cache page, and yields finite
 * values. */
typedef struct {
    int32_t seq, position, slot;
    int32_t first_page; /* position p lives in pages[first_page + p / PAGE_TOKENS] */
} batch_token;

typedef struct {
    int32_t n_tokens, n_seqs;
    /* Decode tokens come first, and decode sequence i has token i. The other sequences are prefill chunks of
     * one token or more, in order. Padding tokens of no sequence may follow the last chunk. A verify step is
     * laid out differently, as described below. */
    int32_t n_decode_tokens;
    int32_t max_length;            /* an upper bound on position + 1; in a graph, the context limit */
    const batch_seq *seqs;         /* [n_seqs] */
    const batch_token *token_info; /* [n_tokens] */
    const int32_t *pages;          /* the sequences' page tables */
    /* 0, unless the step verifies drafts. Each decode sequence then has this many rows in place of one:
     * its latest token, its drafts, and padding that its n_tokens does not count. */
    int32_t verify_width;
} batch_view;

HOST_DEVICE bool is_verify_step(const batch_view *batch)
{
    return batch->verify_width > 0;
}

/* A verify step without the prefill chunks that may follow its decoding sequences. `kda`, `store_keys` with
 * skips_state_update, `feed` and `accept` take only this part of one. */
HOST_DEVICE batch_view verified_part(const batch_view *batch)
{
    batch_view part = *batch;
    part.n_tokens = batch->n_decode_tokens;
    part.n_seqs = batch->n_decode_tokens / batch->verify_width;
    return part;
}

/* ---- The KV cache and the recurrent state. Rows and slots that were never written may hold NaN. ---- */

typedef struct {
    uint8_t *base;
    int64_t page_bytes;    /* from one page to the next */
    int32_t row_bytes;     /* from one row to the next */
    int32_t rows_per_page; /* PAGE_TOKENS, or that over the pool size for pooled keys */
    bool is_fp8;           /* rows hold FP8 codes and scales */
    bool is_bf16;          /* rows hold BF16. With neither flag, they hold the activation type */
} paged_view;

typedef struct {
    uint8_t *base;
    int64_t slot_bytes; /* from one slot to the next */
} slot_view;

/* `pages` is one sequence's page table, and `index` counts rows of this view from the sequence's start. */
HOST_DEVICE void *paged_row(paged_view view, const int32_t *pages, int32_t index)
{
    return view.base + pages[index / view.rows_per_page] * view.page_bytes +
           (int64_t)(index % view.rows_per_page) * view.row_bytes;
}

HOST_DEVICE void *slot_state(slot_view view, int32_t slot)
{
    return view.base + slot * view.slot_bytes;
}

/* Under context parallelism, each of `size` ranks holds an equal run of the rows of every page, in rank
 * order. A rank's paged_view describes only its own rows. A size of 0 or 1 means that it holds them all. */
typedef struct {
    int32_t rank, size;
} kv_shard;

/* In the next three, `own_rows` is the rows_per_page of the rank's view, and `index` counts the rows of all
 * ranks from the sequence's start. */
HOST_DEVICE bool shard_holds(kv_shard part, int32_t own_rows, int32_t index)
{
    return part.size <= 1 || index / own_rows % part.size == part.rank;
}

/* How many of the rows before `index` the rank holds. For a row that it holds, that is its own index of it.
 */
HOST_DEVICE int32_t shard_rows_before(kv_shard part, int32_t own_rows, int32_t index)
{
    if (part.size <= 1)
        return index;
    int32_t page_rows = own_rows * part.size, in_page = index % page_rows - part.rank * own_rows;
    return index / page_rows * own_rows + MIN(MAX(in_page, 0), own_rows);
}

/* The `index` of one of the rank's own rows. */
HOST_DEVICE int32_t shard_whole_index(kv_shard part, int32_t own_rows, int32_t own_index)
{
    return (own_index / own_rows * part.size + part.rank) * own_rows + own_index % own_rows;
}

/* In an FP8 cache a value is an E4M3 code times an F32 scale. A key's scale is fp8_scale_for()'s power of
 * two, and a latent's is that times the fp8_fine_factor() with the least squared error. Either way the
 * product is exact in BF16.
 *
 * A latent row is kv_rank codes, a scale for each FP8_BLOCK of them, and then the rotary values in BF16.
 * Each part starts on 16 bytes. At rank 512 a row has 528 bytes, or 656 with 64 rotary values. */
HOST_DEVICE int32_t fp8_latent_scales_at(int32_t kv_rank)
{
    return ROUND_UP(kv_rank, 16);
}

HOST_DEVICE int32_t fp8_latent_rope_at(int32_t kv_rank)
{
    return fp8_latent_scales_at(kv_rank) + ROUND_UP(CEIL_DIV(kv_rank, FP8_BLOCK) * 4, 16);
}

/* The row of an indexer key holds only codes. The keys' scales follow the last row of the page, which keeps
 * rows aligned to 16 bytes without padding. */
HOST_DEVICE float *fp8_page_scales(paged_view view, int32_t page)
{
    return (float *)(view.base + page * view.page_bytes + (int64_t)view.rows_per_page * view.row_bytes);
}

HOST_DEVICE float *fp8_key_scale(paged_view view, const int32_t *pages, int32_t index)
{
    return fp8_page_scales(view, pages[index / view.rows_per_page]) + index % view.rows_per_page;
}

/* ---- The residual streams ---- */

enum { TOKEN_FROM_SLOT = -1 };

/* Looks up each token's embedding, and copies it into every residual stream. */
typedef struct {
    batch_view batch;
    void *streams;              /* [n_tokens, n_streams, table.n_in] */
    const int32_t *tokens;      /* [n_tokens]; TOKEN_FROM_SLOT stands for slot_tokens[slot] */
    const int32_t *slot_tokens; /* [n_slots], as sampling left it */
    matrix table;               /* not FP8 */
    int32_t n_streams;
} embed_args;

/* The residual streams, and a block's output that is still to be added to them.
 *
 * With one stream that is a plain sum. With n streams (hyper-connections, mHC), a row of `mix` holds n logits
 * of `post` and then n x n of `comb`. post = 2 sigmoid. comb = softmax along each row, plus eps, then divided
 * by (column sums + eps), and sinkhorn_iters - 1 times more by row sums and column sums alike. Stream j
 * becomes post[j] * output + sum over i of comb[i][j] * stream i. `mix` keeps logits so that Sinkhorn's
 * iterations can run while the block does, and not before it. */
typedef struct {
    void *streams;      /* [n_tokens, n_streams, width] */
    float *mix;         /* [n_tokens, n_streams + n_streams^2]; null with one stream */
    const void *output; /* [n_tokens, width]; null before the first block */
    int32_t n_streams, width, sinkhorn_iters;
    float mix_eps;
} residual_view;

/* The fused residual add and RMSNorm, generalised to mHC.
 *
 * Adds the pending output to the streams, in place, and makes the next block's input from them:
 * x = rms(sum of pre[i] * stream i) * norm. With one stream, pre is 1. With more,
 * [pre, post, comb] logits = (projection . rms(all streams as one row)) * scale + base,
 * pre = sigmoid + mix_eps, and the other logits replace `mix`. */
typedef struct {
    int32_t n_tokens;
    residual_view residual;
    void *x;            /* [n_tokens, width] */
    const float *norm;  /* [width] */
    matrix projection;  /* [2 n_streams + n_streams^2, n_streams * width] */
    const float *scale; /* [3]: of pre, post and comb */
    const float *base;  /* [projection.n_out] */
    float norm_eps;
} mix_args;

/* The final norm, for the listed tokens: x = rms(mean of the streams, with the pending output added) * norm.
 * It changes nothing in `residual`. */
typedef struct {
    int32_t n_tokens;
    const int32_t *rows; /* [n_tokens]: rows of the residual */
    residual_view residual;
    void *x;           /* [n_tokens, width] */
    const float *norm; /* [width] */
    float norm_eps;
} read_out_args;

/* ---- GEMMs and the mixture of experts (MoE) ---- */

enum { MAX_PROJECTIONS = 6 };

/* out = x . weight^T. With groups (attention heads), the weight's rows are that many equal blocks,
 * and block g reads x from column g * x_group_stride. Groups are never FP8. */
typedef struct {
    matrix weight;
    const void *x; /* [n_tokens, x_stride] */
    void *out;     /* [n_tokens, out_stride]; the first weight.n_out columns are written */
    int32_t x_stride, out_stride;
    int32_t n_groups, x_group_stride; /* 0 groups means 1 */
    bool out_is_f32;
} projection;

/* Independent projections of the same tokens, which a back end may fuse into one launch. */
typedef struct {
    int32_t n_tokens, n_parts;
    projection parts[MAX_PROJECTIONS];
} linear_args;

/* A SwiGLU block: out = down . (silu(min(gate . x, limit)) * clamp(up . x, -limit, limit)) */
typedef struct {
    int32_t n_tokens;
    const void *x; /* [n_tokens, gate.n_in] */
    void *out;     /* [n_tokens, down.n_out] */
    matrix gate, up, down;
    float limit; /* infinity for none */
} mlp_args;

enum { NO_EXPERT = -1 };

/* The MoE router. It picks the top_k experts by sigmoid(logit) + bias, best first, with ties going to the
 * lowest id. An expert's weight is its sigmoid alone, divided by (the sum of the picked ones + 1e-20) if
 * `normalise` is set, times `scale`. A padding token gets NO_EXPERT and weights of 0. Ids stay in range
 * whatever the logits hold. */
typedef struct {
    batch_view batch;
    const float *logits; /* [n_tokens, n_experts] */
    const float *bias;   /* [n_experts] */
    int32_t *ids;        /* [n_tokens, top_k] */
    float *topk_weights; /* [n_tokens, top_k] */
    int32_t n_experts, top_k;
    bool normalise;
    float scale;
} route_args;

typedef struct {
    const void *data;
    const float *scales;
} expert_pointers;

/* One matrix (gate, up or down) of every expert. On a GPU the matrices lie back to back, in any order, from
 * arena.data on, so that one TMA tensor map reaches them all. */
typedef struct {
    matrix arena;                 /* the format and shape of each, and the address of the first */
    const expert_pointers *table; /* [n_experts] */
} expert_matrices;

/* The routed experts: out += sum over a token's experts of topk_weight * mlp(x). On entry `out` holds the
 * shared expert's result. That must have been computed after x and the routing, so that a back end may read
 * those two before its PDL wait. */
typedef struct {
    int32_t n_tokens, n_experts, top_k;
    const void *x;             /* [n_tokens, gate.arena.n_in] */
    void *out;                 /* [n_tokens, down.arena.n_out] */
    const int32_t *ids;        /* [n_tokens, top_k], distinct for a token, or NO_EXPERT */
    const float *topk_weights; /* [n_tokens, top_k] */
    expert_matrices gate, up, down;
    float limit;
    /* The matrices and their tables are offloaded. A GPU should then read each only once, and a CPU may
     * quantise the activations to INT8. */
    bool is_in_host_memory;
} experts_args;

/* A whole MoE block for few tokens: route.logits = x . router^T, and then the three operations, which have
 * the same x and `out`. It is a fusion. If no kernel takes it, or a kernel is forced for one of its parts,
 * the caller runs the parts. */
typedef struct {
    route_args route;
    matrix router;
    mlp_args shared;
    experts_args routed;
} moe_args;

/* ---- Experts on other ranks, and experts offloaded to host memory ---- */

enum { NOT_SENT = -1 };

/* Packs the tokens for an all-to-all under expert parallelism. Each of n_ranks gets, in order, the tokens
 * that have an expert there. The experts are divided evenly into n_shards, and rank r holds shard
 * first_shard + r * shard_stride. Rows beyond a rank's count are left as they are. */
typedef struct {
    int32_t n_tokens, width, top_k, n_ranks;
    int32_t n_experts, n_shards, first_shard, shard_stride;
    const void *x;             /* [n_tokens, width] */
    const int32_t *ids;        /* [n_tokens, top_k], or NO_EXPERT */
    const float *topk_weights; /* [n_tokens, top_k] */
    int32_t *counts;           /* [n_ranks] */
    int32_t *places;           /* [n_ranks, n_tokens]: a token's row among those of a rank, or NOT_SENT */
    void *sent_x;              /* [n_ranks, n_tokens, width] */
    int32_t *sent_ids;         /* [n_ranks, n_tokens, top_k], as is the next */
    float *sent_topk_weights;
} ep_dispatch_args;

HOST_DEVICE bool is_token_sent(const ep_dispatch_args *args, int64_t token, int32_t rank)
{
    int32_t index = args->first_shard + rank * args->shard_stride;
    int32_t first = args->n_experts * index / args->n_shards;
    int32_t end = args->n_experts * (index + 1) / args->n_shards;
    bool is_sent = false;
    for (const int32_t *id = args->ids + token * args->top_k; id < args->ids + (token + 1) * args->top_k;
         id++)
        is_sent |= *id >= first && *id < end;
    return is_sent;
}

/* Adds to each token's row of `out`, in rank order, the results that came back for it. */
typedef struct {
    int32_t n_tokens, width, n_ranks;
    const int32_t *places; /* as ep_dispatch wrote them */
    const void *results;   /* [n_ranks, n_tokens, width] */
    void *out;             /* [n_tokens, width] */
} ep_combine_args;

typedef enum { CPU_MOE_IDLE, CPU_MOE_REQUESTED, CPU_MOE_DONE } cpu_moe_state;

/* `place` posts a request here, a CPU thread polls for it and marks it done, and `collect` polls for that. */
typedef struct {
    int32_t state, layer, n_tokens;
} cpu_moe_mailbox;

/* A request for the CPU to run some offloaded experts while the GPU goes on, in pinned host memory. */
typedef struct {
    cpu_moe_mailbox *mailbox; /* null if the CPU takes no part */
    int32_t *ids;             /* [n_tokens, top_k]: indices among the offloaded experts, or NO_EXPERT */
    float *topk_weights;      /* [n_tokens, top_k] */
    void *x, *out;            /* [n_tokens, width] */
    int32_t width;
} cpu_moe_view;

/* What decides whether the CPU or the GPU runs a missed expert. The unit is the time that the GPU takes to
 * read one expert over PCIe. All zeros give every miss to the CPU. */
typedef struct {
    float cpu_expert;     /* the CPU's time for an expert with one token */
    float cpu_token;      /* what each further token of that expert adds */
    float cpu_head_start; /* the GPU's time for its resident experts, less the latency of a request */
} miss_costs;

/* Translates the router's expert ids into indices of the weights that this rank holds. The rank owns
 * n_resident + n_offloaded experts, from first_expert on. Each (token, expert) pair appears in one of three
 * lists, and is NO_EXPERT in the other two: resident_ids for the experts in GPU memory, cpu_moe.ids for the
 * offloaded ones that is_run_by_cpu() picks, and offloaded_ids for the rest. Another rank's expert is in
 * none. */
typedef struct {
    int32_t n_tokens, top_k;
    const int32_t *ids;        /* [n_tokens, top_k], as are the next three */
    const float *topk_weights; /* read only for a request to the CPU */
    int32_t *resident_ids;
    int32_t *offloaded_ids; /* null if no expert is offloaded, as are the next two */
    const int32_t *places;  /* the index of each of the rank's experts; offloaded ones start at n_resident */
    uint32_t *uses; /* a count of pairs for each of the rank's experts, and then a count of all misses */
    int32_t first_expert, n_resident, n_offloaded;

    cpu_moe_view cpu_moe;
    const void *x; /* [n_tokens, cpu_moe.width] */
    int32_t layer;
    miss_costs costs;
} place_args;

/* Returns NO_EXPERT if `id` is NO_EXPERT or belongs to another rank. */
HOST_DEVICE int32_t place_of_expert(const place_args *args, int32_t id)
{
    int32_t own = id - args->first_expert;
    if (own < 0 || own >= args->n_resident + args->n_offloaded)
        return NO_EXPERT;
    return args->n_offloaded > 0 ? args->places[own] : own;
}

/* `token_counts` has the number of tokens that chose each offloaded expert. The GPU's time for a miss does
 * not depend on that number and the CPU's does, so the CPU takes the experts with the fewest tokens. It takes
 * each next one if it would finish that sooner than the GPU would. */
HOST_DEVICE bool is_run_by_cpu(const place_args *args, const int32_t *token_counts, int32_t expert)
{
    int32_t own_count = token_counts[expert], n_on_cpu = 0, n_cpu_tokens = 0, n_on_gpu = 1;
    if (own_count == 0)
        return false;
    for (int32_t other = 0; other < args->n_offloaded; other++) {
        int32_t count = token_counts[other];
        bool is_later = count > own_count || (count == own_count && other > expert);
        n_on_gpu += is_later;
        n_on_cpu += !is_later && count > 0;
        n_cpu_tokens += is_later ? 0 : count;
    }
    float cpu_time =
        (float)n_on_cpu * args->costs.cpu_expert + (float)(n_cpu_tokens - n_on_cpu) * args->costs.cpu_token;
    return cpu_time < (float)n_on_gpu + args->costs.cpu_head_start;
}

enum { MAX_FETCHED_ARRAYS = 6 };

/* Copies the experts that `ids` names from host memory to the same indices of a staging buffer, each once.
 * The other experts' part of the buffer is left as it is. Kernels read weights before their PDL wait, so
 * another GEMM operation must come between this one and the one that reads the copies. */
typedef struct {
    int32_t n_tokens, top_k, n_experts, n_arrays;
    const int32_t *ids; /* [n_tokens, top_k], or NO_EXPERT */
    struct {
        const void *from;     /* [n_experts, expert_bytes] */
        void *to;             /* [n_experts, expert_bytes] */
        int64_t expert_bytes; /* a multiple of 4 */
    } arrays[MAX_FETCHED_ARRAYS];
} fetch_args;

/* Waits for the CPU to finish the request, if `place` made one, and adds its result to `out`. */
typedef struct {
    int32_t n_tokens;
    cpu_moe_view cpu_moe;
    void *out; /* [n_tokens, cpu_moe.width] */
} collect_args;

/* ---- Linear attention ---- */

/* Kimi delta attention (KDA), from projections to the gated, normalised output. With c = n_heads * head_dim:
 *   q, k, v = silu(causal convolution of qkv); q, k /= sqrt(|.|^2 + 1e-6) in each head; q /= sqrt(head_dim)
 *   g = gate_bound * sigmoid(exp(a_log) * (forget + dt_bias)); b = sigmoid(beta)
 *   S = diag(exp g) S;  S += k (b (v - S^T k))^T;  out = rms(S^T q) * norm * sigmoid(gate)
 * Prefill chunks are read from batch.seqs alone. The rows after a chunk may belong to no sequence, and are
 * left as they are. */
typedef struct {
    batch_view batch;
    const void *qkv;           /* [n_tokens, 3 c] */
    const void *forget;        /* [n_tokens, c] */
    const void *gate;          /* [n_tokens, c] */
    const float *beta;         /* [n_tokens, n_heads] */
    void *out;                 /* [n_tokens, c]; null when committing a verify step */
    const float *conv_weight;  /* [3 c, conv_kernel_size]; the last weighs the current token */
    const float *a_log;        /* [n_heads] */
    const float *dt_bias;      /* [c] */
    const float *norm;         /* [head_dim] */
    slot_view recurrent_state; /* F32 [n_heads, key channel, value channel] */
    slot_view conv_state;      /* [conv_kernel_size - 1, 3 c]: the latest rows of qkv, oldest first */
    int32_t n_heads, head_dim, conv_kernel_size;
    float gate_bound, norm_eps;
    bool skips_state_update; /* set while drafts are verified: the slots stay as they are */
} kda_args;

/* ---- Sparse multi-head latent attention (MLA), and its indexer ---- */

/* RoPE: pair i is rotated in place by the F32 product position * frequencies[i]. */
typedef struct {
    const float *frequencies; /* [width / 2] */
    int32_t width;            /* 0 for none */
    bool interleaved;         /* pair i is channels 2i and 2i + 1, or else i and i + width / 2 */
} rope_view;

/* Normalises the query's latent in place, and writes [rms(latent) * kv_norm, rotated key] to the KV cache. */
typedef struct {
    batch_view batch;
    void *q_latent; /* [n_tokens, q_rank] */
    const void *kv; /* [n_tokens, kv_rank + rope.width] */
    const float *q_norm, *kv_norm;
    paged_view cache;
    rope_view rope;
    int32_t q_rank, kv_rank;
    float norm_eps;
    kv_shard shard; /* rows that other ranks hold are not written */
} store_latent_args;

/* Caches the indexer's keys: layer_norm(key), with its first rope.width channels rotated, rounded to the
 * activation type. With pools, a complete pool's key is the sum of its tokens' keys weighted, channel by
 * channel, by softmax(gate + pool_bias); the tokens of the last, incomplete pool wait in kpool_tail. */
typedef struct {
    batch_view batch;
    const void *keys;  /* [n_tokens, width] */
    const void *gates; /* [n_tokens, width]; null when pool is 1 */
    const float *norm, *norm_bias;
    const float *pool_bias; /* [pool, width] */
    paged_view cache;
    slot_view kpool_tail; /* [pool - 1, 2, width]: key, then gate, at position % pool */
    rope_view rope;
    int32_t width, pool;
    float norm_eps;
    bool skips_state_update; /* set while drafts are verified: the slots stay as they are */
    kv_shard shard;          /* keys that other ranks hold are not written, but kpool_tail always is */
} store_keys_args;

/* Applies RoPE to rope.width channels of every head in place. */
typedef struct {
    batch_view batch;
    void *x; /* [n_tokens, n_heads, head_width] */
    rope_view rope;
    int32_t n_heads, head_width, first_channel;
} rotate_args;

/* The indexer's logits and top-k. It lists the positions that each token attends to, in rising order: the
 * best top_k / pool complete pools by sum over heads of weight * relu(query . key), with ties going to the
 * lowest, and then the tokens of the incomplete pool. A padding token lists none. Entries past a token's
 * count are unspecified. A page may hold any power of two of keys, as vLLM's do. */
typedef struct {
    batch_view batch;
    const void *queries;  /* [n_tokens, n_heads, width] */
    const float *weights; /* [n_tokens, n_heads] */
    paged_view cache;
    int32_t *positions; /* [n_tokens, max_selected] */
    int32_t *counts;    /* [n_tokens] */
    int32_t n_heads, width, pool, top_k;
    int32_t max_selected; /* at least top_k + pool - 1 */
    /* With has_logits, which needs a pool of 1, `logits` gets the logit of each listed key. A token that sees
     * only one key gets 0 for it. */
    bool has_logits;
    float *logits; /* [n_tokens, max_selected] */
} select_args;

/* Sparse MLA with absorbed weights: out = softmax(scale * [q_latent, q_rope] . row) over the listed KV cache
 * rows, applied to their latents. A token that lists none gets zeros. */
typedef struct {
    batch_view batch;
    const void *q_latent; /* [n_tokens, n_heads, kv_rank] */
    const void *q_rope;   /* [n_tokens, n_heads, q_rope_stride], of which rope_width are read */
    void *out;            /* [n_tokens, n_heads, kv_rank] */
    paged_view cache;
    const int32_t *positions, *counts; /* as `select` wrote them */
    int32_t max_selected, n_heads, kv_rank, rope_width, q_rope_stride;
    float scale;
    /* With has_lse, `lse` gets the base-2 log-sum-exp of each head's scores, or -INFINITY for an empty list.
     */
    bool has_lse;
    float *lse; /* [n_tokens, n_heads] */
    /* The cache and the selection were written before the latest `linear` began, so a GPU may read them
     * before its PDL wait. */
    bool has_old_keys;
} attend_args;

/* ---- Context parallelism, in which each rank runs `select` and `attend` on its shard of the KV cache ----
 */

/* Describes the batch as `select` must see it in order to search one rank's keys, as pools of 1: a token's
 * position is that of the last key that it sees there, and a token that sees none is padding. Kernels read a
 * batch before their PDL wait, so a GEMM operation must come between this one and that `select`. */
typedef struct {
    batch_view batch;
    batch_token *own_info; /* [n_tokens] */
    kv_shard shard;
    int32_t pool;
} shard_batch_args;

/* How many keys, or complete pools, a token sees on all ranks. */
HOST_DEVICE int32_t count_visible_keys(batch_token token, int32_t pool)
{
    return token.slot == NO_SLOT ? 0 : (token.position + 1) / pool;
}

HOST_DEVICE batch_token token_on_shard(const shard_batch_args *args, batch_token token)
{
    int32_t n_keys = shard_rows_before(args->shard, PAGE_TOKENS / args->pool / args->shard.size,
                                       count_visible_keys(token, args->pool));
    token.position = MAX(n_keys - 1, 0);
    token.slot = n_keys > 0 ? token.slot : NO_SLOT;
    return token;
}

/* Picks from all ranks' best keys those that `select` would pick on one rank, and lists, in rising order, the
 * selected tokens that this rank holds. A position is listed as it would be if the rank's rows were the first
 * of their page. A rank's candidates are its n_candidates best keys, or all that the token sees if those are
 * fewer. They are not read for a token that selects every key. */
typedef struct {
    batch_view batch;
    const int32_t *keys; /* [shard.size, n_tokens, n_candidates]: each rank's own indices, rising */
    const float *logits; /* likewise */
    int32_t *positions;  /* [n_tokens, max_selected] */
    int32_t *counts;     /* [n_tokens] */
    kv_shard shard;
    int32_t n_candidates, pool, top_k, max_selected;
} merge_topk_args;

/* The position that merge_topk lists for the first token of one of the rank's own keys. */
HOST_DEVICE int32_t position_of_own_key(const merge_topk_args *args, int32_t key)
{
    int32_t own_keys = PAGE_TOKENS / args->pool / args->shard.size;
    return key / own_keys * PAGE_TOKENS + key % own_keys * args->pool;
}

/* Merges attention over disjoint lists: out = the sum over parts of softmax(lse) * part. A head whose lists
 * were all empty gets zeros. */
typedef struct {
    int32_t n_tokens, n_parts, n_heads, width;
    const void *parts; /* [n_parts, n_tokens, n_heads, width] */
    const float *lse;  /* [n_parts, n_tokens, n_heads], as `attend` wrote them */
    void *out;         /* [n_tokens, n_heads, width] */
} merge_lse_args;

/* ---- Grouped-query attention ---- */

/* Makes each query head rms(head) * q_norm and rotates it, in place. Does the same to the keys, and caches
 * them with the values. Heads are rope.width wide, and the cache is never FP8. n_heads may be 0. */
typedef struct {
    batch_view batch;
    void *queries;                /* [n_tokens, n_heads, rope.width] */
    const void *kv;               /* [n_tokens, 2, n_kv_heads, rope.width]: keys, then values, as cached */
    const float *q_norm, *k_norm; /* [rope.width]; null to leave heads unnormalised */
    paged_view cache;
    rope_view rope;
    int32_t n_heads, n_kv_heads;
    float norm_eps;
} store_kv_args;

/* out = softmax(scale * query . key) over a token's own position and all before it, applied to the values.
 * Each n_heads / n_kv_heads consecutive heads share a key and a value. A padding token gets zeros. */
typedef struct {
    batch_view batch;
    const void *queries; /* [n_tokens, n_heads, head_dim] */
    void *out;           /* likewise */
    paged_view cache;
    int32_t n_heads, n_kv_heads, head_dim;
    float scale;
} gqa_args;

/* ---- Sampling ---- */

enum { MAX_TOP_LOGPROBS = 20, SAMPLE_TOKEN = -1, NO_LOGPROBS = -1 };

/* -INFINITY bans the token and INFINITY forces it, as far as the row's mask leaves a choice. */
typedef struct {
    int32_t id;
    float bias;
} logit_bias;

/* How often a sequence's output holds a token, up to MAX_TOKEN_COUNT, plus IN_PROMPT if its prompt does.
 * When a sequence with penalties enters a slot, upload what count_tokens() in sampling.h writes. */
typedef uint16_t token_count;
enum { MAX_TOKEN_COUNT = 0x7FFF, IN_PROMPT = 0x8000 };

/* What becomes of a sampled token, if its request has a slot. */
enum {
    RECORD_AND_COUNT, /* it is stored in slot_tokens, and with penalties it is added to token_counts */
    RECORD_ONLY,      /* a draft is not counted */
    RECORD_NOTHING,   /* a verify step leaves both to `accept` */
};

typedef struct {
    uint64_t seed;
    int32_t position;  /* of the token being sampled */
    int32_t slot;      /* the entry of slot_tokens that gets the token, or NO_SLOT */
    int32_t token;     /* SAMPLE_TOKEN, or a prompt's own token, to be scored */
    int32_t n_top;     /* NO_LOGPROBS, or 0 to MAX_TOP_LOGPROBS alternatives */
    int32_t top_k;     /* 0 for all */
    float top_p;       /* 1 for all */
    float temperature; /* 0 for the most likely token */

    /* Zero turns each of the rest off. */
    float min_p;
    int32_t mask;                 /* a row of `masks`, counted from 1 */
    int32_t first_bias, n_biases; /* a range of `biases`, sorted by id without repeats */
    /* The penalties need a slot, whose token_counts they read. */
    float repetition_penalty; /* 1 is off too */
    float frequency_penalty, presence_penalty;
    /* With n_top 0: a range of `biases` whose ids are reported as the alternatives, up to MAX_TOP_LOGPROBS.
     */
    int32_t first_scored, n_scored;
    /* The penalties also count these drafts, which come before the token and are not in token_counts. */
    int32_t first_draft, n_drafts;
    int32_t record;
} sample_request;

/* Log-probabilities are of the raw logits, and set only when asked for. */
typedef struct {
    int32_t token;     /* always within the vocabulary */
    int32_t is_broken; /* the row held a NaN or an infinity, or its mask allowed nothing */
    float logprob;
    int32_t top_ids[MAX_TOP_LOGPROBS]; /* best first */
    float top_logprobs[MAX_TOP_LOGPROBS];
} sample_result;

/* Drops the tokens that the mask does not allow, adds the biases, and applies the penalties: repetition,
 * frequency, presence. Then, at the row's temperature, it keeps the tokens that are at least min_p times as
 * likely as the best, the top_k of those, and the fewest best of those whose mass reaches top_p of theirs.
 * It takes the greatest logit / temperature + noise(seed, position, id). Ties go to the lowest id. */
typedef struct {
    int32_t n_tokens, vocab_size;
    const float *logits;            /* [n_tokens, vocab_size] */
    const sample_request *requests; /* [n_tokens] */
    sample_result *results;         /* [n_tokens] */
    int32_t *slot_tokens;           /* [n_slots] */
    /* Read only by rows that ask for them. */
    const uint32_t *masks; /* [any, CEIL_DIV(vocab_size, 32)]: bit id % 32 of word id / 32 allows a token */
    const logit_bias *biases;
    token_count *token_counts; /* [n_slots, vocab_size] */
    const int32_t *drafts;     /* a row's draft i is at first_draft + i * draft_stride */
    int32_t draft_stride;
} sample_args;

/* For results that other ranks have sampled: it updates slot_tokens and token_counts as `sample` would have.
 * It reads neither the logits nor the rows that this rank has sampled. */
typedef struct {
    sample_args all;
    int32_t first_own, n_own;
} record_args;

/* ---- Speculative decoding ---- */

enum { MAX_DRAFTS = 15 };

/* The input of the MTP layer's eh_proj: out = [rms(embedding) * token_norm, rms(hidden) * hidden_norm]. */
typedef struct {
    int32_t n_tokens, width;
    const void *embeddings;     /* [n_tokens, width] */
    const void *hidden;         /* [any, width] */
    const int32_t *hidden_rows; /* [n_tokens]: rows of `hidden` */
    void *out;                  /* [n_tokens, 2 width] */
    const float *token_norm, *hidden_norm;
    float norm_eps;
} join_args;

/* Writes the draft tokens into a verify step's input, after each sequence's first token. It replaces only
 * TOKEN_FROM_SLOT, since the host writes the drafts that it has found itself. */
typedef struct {
    batch_view batch;
    int32_t *tokens;       /* [n_tokens] */
    const int32_t *drafts; /* [any, n_slots]: each slot's first draft, each slot's second, and so on */
    int32_t n_slots;
} feed_args;

/* The batches in which a drafter runs after a step, one for each draft, with a token a sequence. */
typedef struct {
    int32_t n_steps, n_seqs;
    int32_t *last_rows; /* [n_seqs]: each sequence's last row in the step before them */
    batch_seq *seqs;    /* [n_steps, n_seqs], as are the next two */
    batch_token *token_info;
    sample_request *requests;
} draft_steps;

/* Accepts or rejects the drafts of a verify step. It keeps each sequence's first token, and then each draft
 * that equals the token sampled at the position before it, unless that result is broken or the draft is at
 * the sequence's stop position. The rejected tokens become padding. The draft steps were written as if all
 * drafts were accepted, so their positions move back by the number rejected. */
typedef struct {
    int32_t n_tokens, n_seqs;
    batch_seq *seqs;
    batch_token *token_info;
    const int32_t *tokens;        /* [n_tokens] */
    const sample_result *results; /* [n_tokens] */
    int32_t *next_tokens;         /* [n_tokens]: each accepted token gets the one sampled after it */
    int32_t *slot_tokens;         /* [n_slots]: each slot gets the last of those */
    draft_steps steps;
    /* If the request of a sequence's first token has penalties, its next_tokens are added to token_counts. */
    const sample_request *requests; /* [n_tokens] */
    token_count *token_counts;      /* [n_slots, vocab_size] */
    int32_t vocab_size;
    const int32_t *stop_positions; /* [n_seqs]; 0 for none */
} accept_args;

enum { NO_EARLIER_SEQ = -1 };

/* Corrects a batch that was written while the verify step before it was still running, as if all of that
 * step's drafts were accepted. Each sequence that was verified there moves back to where it really ended,
 * with its tokens, their sample requests and its draft steps. */
typedef struct {
    int32_t n_tokens, n_seqs;       /* those that decode or verify */
    const int32_t *earlier_indices; /* [n_seqs]: into earlier_seqs, or NO_EARLIER_SEQ to leave one alone */
    const batch_seq *earlier_seqs;  /* as `accept` left them */
    batch_seq *seqs;
    batch_seq *second_seqs; /* null, or another list that starts with the same sequences */
    batch_token *token_info;
    sample_request *requests; /* [n_tokens] */
    draft_steps steps;
} rewind_args;

/* ---- Draft models (DFlash, DFlash2 and DSpark). They draft a block of positions for every sequence in one
 * pass. Row j * n_seqs + i of their tensors is position j of sequence i's block. ---- */

/* A hidden state for the draft model: out = the mean of the streams, with the pending output added. It
 * changes nothing in `residual`. */
typedef struct {
    int32_t n_tokens;
    residual_view residual;
    void *out; /* [n_tokens, out_stride]; the first residual.width columns are written */
    int32_t out_stride;
} tap_args;

/* The attention of a draft block. The batch has one token for each sequence, which is the last of its cached
 * context, and the block takes the positions after it. The block's queries and keys are first normalised and
 * rotated in place, as in store_kv_args, but are not cached. Each query then attends, as in gqa_args, to the
 * context and to the block. A padding sequence gets zeros. */
typedef struct {
    batch_view batch;
    void *queries;                /* [block_size * n_seqs, n_heads, rope.width] */
    void *kv;                     /* [block_size * n_seqs, 2, n_kv_heads, rope.width] */
    void *out;                    /* as the queries */
    const float *q_norm, *k_norm; /* [rope.width] */
    paged_view cache;
    rope_view rope;
    int32_t block_size, n_heads, n_kv_heads;
    int32_t window; /* every query sees only the last so many tokens of the context; 0 for all */
    bool is_causal; /* a query sees the block only up to its own position */
    float norm_eps, scale;
} block_attend_args;

enum { MAX_BLOCK_SIZE = PAGE_TOKENS };

/* What a draft block's attention has in common with `gqa`. The batch still has a token for each sequence. */
HOST_DEVICE gqa_args block_gqa_args(const block_attend_args *a)
{
    gqa_args common = {a->batch,   a->queries,    a->out,        a->cache,
                       a->n_heads, a->n_kv_heads, a->rope.width, a->scale};
    return common;
}

/* DFlash2's dynamic causal convolution along a block. At position j and channel c,
 * out = sum over k <= j of x[j - k][c] * (base[side][k][c] + deltas[j][side][k][c / group_width]). */
typedef struct {
    int32_t n_tokens, n_seqs;
    const void *x;      /* [n_tokens, width] */
    void *out;          /* [n_tokens, width]; not x */
    const void *deltas; /* [n_tokens, 2, kernel_size, width / group_width] */
    const float *base;  /* [2, kernel_size, width] */
    int32_t width, group_width, kernel_size;
    int32_t side; /* 0 before the attention or MLP, and 1 after it */
} block_conv_args;

/* The logit of a token that the draft model cannot propose. It is finite, as `sample` requires. */
#define UNDRAFTED_LOGIT (-30000.0F)
enum { NO_DRAFT_ID = -1 };

/* Adds DSpark's Markov bias to a draft model's logits, and scatters them into the target's vocabulary. */
typedef struct {
    int32_t n_tokens, vocab_size, draft_vocab_size;
    const float *logits, *bias; /* [n_tokens, draft_vocab_size]; the bias may be null */
    const int32_t *draft_ids;   /* [vocab_size], or NO_DRAFT_ID; null if the vocabularies are the same */
    float *out;                 /* [n_tokens, vocab_size] */
} draft_logits_args;

HOST_DEVICE float draft_logit(const draft_logits_args *args, int64_t row, int32_t token)
{
    int32_t id = args->draft_ids ? args->draft_ids[token] : token;
    int64_t at = row * args->draft_vocab_size + id;
    return id == NO_DRAFT_ID ? UNDRAFTED_LOGIT : args->logits[at] + (args->bias ? args->bias[at] : 0.0F);
}

/* DFlash2's candidate selector. A row's candidates are the alternatives that `sample` listed for it, and none
 * if it is broken. A candidate's logit is its log-probability plus the sum over channels of
 * hidden * predecessor * its row of `successors`. Every other token gets UNDRAFTED_LOGIT. */
typedef struct {
    int32_t n_tokens, n_candidates;
    const sample_result *candidates;   /* [n_tokens] */
    const void *hidden, *predecessors; /* [n_tokens, successors.n_in] */
    matrix successors;                 /* a row for each token of the vocabulary; not FP8 */
    float *out;                        /* [n_tokens, successors.n_out] */
} rescore_args;

/* ---- The vision encoder. Here n_tokens counts patches. A null bias stands for zeros. ---- */

/* An image token is merge x merge patches. Both the tokens of an image and the patches of a token are in
 * row-major order, and a token's patches are consecutive. */
typedef struct {
    int32_t columns; /* of tokens */
    int32_t merge;
} patch_order;

typedef struct {
    int32_t x, y;
} patch_place;

HOST_DEVICE patch_place place_of_patch(patch_order order, int32_t row)
{
    int32_t token = row / (order.merge * order.merge), within = row % (order.merge * order.merge);
    patch_place place = {token % order.columns * order.merge + within % order.merge,
                         token / order.columns * order.merge + within / order.merge};
    return place;
}

/* Cuts an image into normalised patches. A row of `out` is [3, n_frames, side, side] of (level - mean) /
 * deviation, and then zeros. */
typedef struct {
    int32_t n_tokens;
    const uint8_t *pixels; /* RGB, row by row */
    void *out;             /* [n_tokens, out_stride] */
    patch_order order;
    int32_t side, n_frames, out_stride;
    float mean[3], deviation[3];
} patches_args;

/* residual += output + bias; x = rms(residual) * norm. Each n_interleaved rows of x become one, in which a
 * channel's values from all of them lie together. */
typedef struct {
    int32_t n_tokens, width;
    const float *output; /* neither is rounded, since each block would add its error to all that follow */
    float *residual;
    void *x;
    const float *bias, *norm;
    bool is_first; /* the residual counts as zeros */
    int32_t n_interleaved;
    float norm_eps;
} add_norm_args;

/* x = sums + bias. With `up` in place of `sums`, x becomes the SwiGLU of mlp_args, applied to x + bias and
 * up + up_bias. */
typedef struct {
    int32_t n_tokens, width;
    void *x;
    const void *up;
    const float *bias, *up_bias;
    float limit;
    const float *sums;
} bias_args;

/* x = gelu(layer_norm(sums)) */
typedef struct {
    int32_t n_tokens, width;
    const float *sums;
    void *x;
    const float *norm, *norm_bias;
    float norm_eps;
} norm_gelu_args;

/* Adds the bias to qkv, and normalises and rotates its queries and keys, in place. Every patch then attends
 * to all. Channel c pairs with c + head_dim / 2. The first half of the pairs turn by y and the second by x,
 * each at frequencies theta^(-4 i / head_dim). */
typedef struct {
    int32_t n_tokens;
    void *qkv; /* [n_tokens, 3, n_heads, head_dim] */
    void *out; /* [n_tokens, n_heads, head_dim] */
    const float *bias, *q_norm, *k_norm;
    patch_order order;
    int32_t n_heads, head_dim;
    float theta, norm_eps;
} patch_attend_args;

/* ---- Collectives. All ranks of a group run the same operation, with the same counts. ---- */

/* `comm` is null when one rank's share of a model is timed alone. The other ranks then add zeros to a sum,
 * and contribute copies of this rank's part to a gather. */
typedef struct {
    struct communicator *comm;
    int32_t rank, n_ranks;
} rank_group;

/* An all-reduce of x, in place. With `own` it is a reduce-scatter: x has n_ranks parts of n_tokens rows, and
 * each rank gets the sum of its part in `own`, which may be that part. */
typedef struct {
    int32_t n_tokens, width;
    rank_group ranks;
    void *x, *own;
} sum_args;

enum { MAX_GATHERED = 3 };

/* An all-gather of up to three tensors. `all` is [n_ranks, n_tokens, row], or with is_side_by_side
 * [n_tokens, n_ranks, row]. In the first layout, `own` may be the rank's part of `all`. */
typedef struct {
    int32_t n_tokens, n_parts;
    rank_group ranks;
    struct {
        const void *own;
        void *all;
        int32_t row_bytes; /* a multiple of 4 */
    } parts[MAX_GATHERED];
    bool is_side_by_side; /* needs n_parts to be 1 */
} gather_args;

typedef struct {
    int32_t first, count;
} token_range;

/* An all-to-all of up to three tensors, in which each pair of ranks has its own count. A rank must expect as
 * many rows as its peer sends. Without a communicator, every peer sends what this rank sends to itself. */
typedef struct {
    int32_t n_tokens; /* of the batch. It only describes the call, and may differ between ranks */
    int32_t n_parts;
    rank_group ranks;
    const token_range *sent,
        *received; /* [n_ranks] in host memory: each peer's rows of `from`, and of `to` */
    struct {
        const void *from;
        void *to;
        int32_t row_bytes; /* a multiple of 4 */
    } parts[MAX_GATHERED];
} all_to_all_args;

/* A tensor of [n_tokens, n_blocks] blocks of bytes, with strides in bytes. All sizes are even. */
typedef struct {
    void *base;
    int64_t token_stride, block_stride;
} strided_blocks;

typedef struct {
    strided_blocks from, to;
    int32_t n_blocks, block_bytes;
} block_copy;

/* One or two strided copies, which transpose or compact what an all-to-all moves. */
typedef struct {
    int32_t n_tokens, n_parts;
    block_copy parts[2];
} copy_blocks_args;

HOST_DEVICE uint8_t *strided_block(strided_blocks blocks, int64_t token, int64_t block)
{
    return (uint8_t *)blocks.base + token * blocks.token_stride + block * blocks.block_stride;
}

enum { MAX_LAMPORT_RANKS = 8 };

/* The buffers of the one-shot all-reduce: one on each rank, which all the others can write. lamport.h has the
 * protocol. */
typedef struct {
    uint8_t *lamport_buffers[MAX_LAMPORT_RANKS];
    int32_t rank, n_ranks;
    int32_t n_vectors;           /* the largest all-reduce, in units of 16 bytes; 0 without buffers */
    const int32_t *is_abandoned; /* once set, kernels stop waiting for other ranks */
} lamport_view;

/* A one-shot all-reduce of the pending output, summed in rank order and fused with all that mix_args says.
 * The output may be overwritten. */
typedef struct {
    mix_args mix;
    lamport_view ranks;
} sum_mix_args;

/* ---- KV transfer ---- */

/* Gathers KV cache pages or state slots (the items) into a contiguous stream, or scatters them from it. The
 * stream is item_runs runs of run_vectors 16-byte vectors from each listed item, and one call moves n_vectors
 * of it. Each 32-bit word that moves, times pack_weight() of its index in the stream, adds to `checksum`. */
typedef struct {
    int32_t n_vectors;
    int64_t first_vector;
    void *packed;  /* [n_vectors] */
    uint8_t *base; /* the first run of item 0 */
    const int32_t *items;
    int64_t item_bytes, run_stride; /* from one to the next */
    int32_t item_runs, run_vectors;
    bool unpacks;
    uint64_t *checksum;
} pack_args;

/* The weight is odd, so a change to any one word changes the checksum. */
HOST_DEVICE uint32_t pack_weight(uint32_t word)
{
    return (2 * word + 1) * 0x9E3779B1U;
}

HOST_DEVICE uint8_t *unpacked_vector(const pack_args *args, int64_t vector)
{
    int64_t run = vector / args->run_vectors;
    return args->base + args->items[run / args->item_runs] * args->item_bytes +
           run % args->item_runs * args->run_stride + vector % args->run_vectors * 16;
}

/* Copies whole pages between the KV cache and a buffer in which each is contiguous. Component c is the bytes
 * from offsets[c] to offsets[c + 1] of a contiguous page. In the cache, that component of all pages lies
 * together, from offsets[c] * n_cache_pages on. */
typedef struct {
    int32_t n_pages, n_components;
    const int32_t *pages;   /* [n_pages], distinct */
    const int64_t *offsets; /* [n_components + 1], multiples of 16 */
    uint8_t *cache;
    uint8_t *staged; /* [n_pages, offsets[n_components]] */
    int32_t n_cache_pages;
    bool to_cache;
} copy_pages_args;

typedef struct {
    uint8_t *to;
    const uint8_t *from;
    int64_t n_bytes;
} page_component_copy;

HOST_DEVICE page_component_copy copy_of_component(const copy_pages_args *args, int32_t index,
                                                  int32_t component)
{
    int64_t offset = args->offsets[component], n_bytes = args->offsets[component + 1] - offset;
    uint8_t *cached = args->cache + offset * args->n_cache_pages + args->pages[index] * n_bytes;
    uint8_t *staged = args->staged + index * args->offsets[args->n_components] + offset;
    page_component_copy copy = {args->to_cache ? cached : staged, args->to_cache ? staged : cached, n_bytes};
    return copy;
}

/* ---- Loading weights. These need no scratch. ---- */

/* Repacks quantised rows in place, from a file's order (weights/repack.h) to the one that kernels read. */
typedef struct {
    int32_t n_rows, n_in;
    weight_format format; /* quantised */
    void *rows;
} reorder_args;

/* Dummy weights: uniform values in [low, high), a function of seed and index alone, rounded to the format.
 * FP8 values are codes, without scales. A quantised format gets whole rows of random codes, with scales that
 * spread the values as far around zero; NVFP4's need random_nvfp4_scale() as well. */
typedef struct {
    void *out;
    int64_t count;
    weight_format format;
    uint64_t seed;
    float low, high;
    int32_t n_in; /* of a quantised format's rows */
} fill_args;

/* Each operation NAME has a struct NAME_args and a function op_NAME() in dispatch.h. */
#define FOR_EACH_OP(X)                                                                                       \
    X(EMBED, embed)                                                                                          \
    X(MIX, mix)                                                                                              \
    X(READ_OUT, read_out)                                                                                    \
    X(LINEAR, linear)                                                                                        \
    X(MLP, mlp)                                                                                              \
    X(ROUTE, route)                                                                                          \
    X(EXPERTS, experts)                                                                                      \
    X(MOE, moe)                                                                                              \
    X(PLACE, place)                                                                                          \
    X(FETCH, fetch)                                                                                          \
    X(COLLECT, collect)                                                                                      \
    X(KDA, kda)                                                                                              \
    X(STORE_LATENT, store_latent)                                                                            \
    X(STORE_KEYS, store_keys)                                                                                \
    X(ROTATE, rotate)                                                                                        \
    X(SELECT, select)                                                                                        \
    X(ATTEND, attend)                                                                                        \
    X(STORE_KV, store_kv)                                                                                    \
    X(GQA, gqa)                                                                                              \
    X(SAMPLE, sample)                                                                                        \
    X(RECORD, record)                                                                                        \
    X(REORDER, reorder)                                                                                      \
    X(FILL, fill)                                                                                            \
    X(JOIN, join)                                                                                            \
    X(FEED, feed)                                                                                            \
    X(ACCEPT, accept)                                                                                        \
    X(REWIND, rewind)                                                                                        \
    X(TAP, tap)                                                                                              \
    X(BLOCK_ATTEND, block_attend)                                                                            \
    X(BLOCK_CONV, block_conv)                                                                                \
    X(DRAFT_LOGITS, draft_logits)                                                                            \
    X(RESCORE, rescore)                                                                                      \
    X(PATCHES, patches)                                                                                      \
    X(ADD_NORM, add_norm)                                                                                    \
    X(BIAS, bias)                                                                                            \
    X(NORM_GELU, norm_gelu)                                                                                  \
    X(PATCH_ATTEND, patch_attend)                                                                            \
    X(SUM, sum)                                                                                              \
    X(GATHER, gather)                                                                                        \
    X(ALL_TO_ALL, all_to_all)                                                                                \
    X(COPY_BLOCKS, copy_blocks)                                                                              \
    X(SHARD_BATCH, shard_batch)                                                                              \
    X(MERGE_TOPK, merge_topk)                                                                                \
    X(MERGE_LSE, merge_lse)                                                                                  \
    X(EP_DISPATCH, ep_dispatch)                                                                              \
    X(EP_COMBINE, ep_combine)                                                                                \
    X(SUM_MIX, sum_mix)                                                                                      \
    X(PACK, pack)                                                                                            \
    X(COPY_PAGES, copy_pages)

#define OP_ENUMERATOR(ID, name) OP_##ID,
typedef enum { FOR_EACH_OP(OP_ENUMERATOR) N_OPS } op_id;
#undef OP_ENUMERATOR
