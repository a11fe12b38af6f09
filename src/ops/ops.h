/* The operations that a forward pass is made of, each as a plain struct of arguments.
 *
 * Every pointer is device memory. `void *` tensors hold the activation type (`op_context.activations`),
 * are dense unless they have a stride, and start on 16 bytes; strides count values. Arithmetic is F32,
 * rounded when a result is stored. Only the counts in the structs are known to the host, so a captured
 * graph stays valid while the data behind the pointers changes. */
#pragma once

#include "weights/formats.h"

/* ---- The batch ---- */

enum { PAGE_TOKENS = 64, NO_SLOT = -1 };

typedef struct {
    int32_t first_row, n_rows;
    int32_t position; /* of the first row. At 0, whatever the slot holds counts as zeros */
    int32_t slot;     /* NO_SLOT for padding */
} batch_seq;

/* A padding row (NO_SLOT) touches no state, reads no page, and yields finite values. */
typedef struct {
    int32_t seq, position, slot;
    int32_t first_page; /* position p lives in pages[first_page + p / PAGE_TOKENS] */
} batch_row;

typedef struct {
    int32_t n_rows, n_seqs;
    /* The leading rows, which are generated tokens: sequence i is row i. The other sequences are pieces
     * of prompts, of any length from one row, in row order. A round is the exception. */
    int32_t n_generating;
    int32_t max_length;    /* a bound on position + 1; in a graph, the context limit */
    const batch_seq *seqs; /* [n_seqs] */
    const batch_row *rows; /* [n_rows] */
    const int32_t *pages;
} batch_view;

/* A round verifies drafts. All its rows are generated, and each sequence has an equal run of them: its
 * latest token, its drafts, and then padding rows that its n_rows does not count. */
HOST_DEVICE bool is_round(const batch_view *batch)
{
    return batch->n_generating > batch->n_seqs;
}

/* ---- Views of state. Rows and slots that were never written may hold NaN. ---- */

typedef struct {
    uint8_t *base;
    int64_t page_bytes;    /* from one page to the next */
    int32_t row_bytes;     /* from one row to the next */
    int32_t rows_per_page; /* PAGE_TOKENS, or that over the pool size for pooled keys */
    bool is_fp8;           /* or else rows hold the activation type, */
    bool is_bf16;          /* or BF16 whatever that is */
} paged_view;

typedef struct {
    uint8_t *base;
    int64_t slot_bytes; /* from one slot to the next */
} slot_view;

/* `pages` is one sequence's list; `index` counts rows of this view from the sequence's start. */
HOST_DEVICE void *paged_row(paged_view view, const int32_t *pages, int32_t index)
{
    return view.base + pages[index / view.rows_per_page] * view.page_bytes +
           (int64_t)(index % view.rows_per_page) * view.row_bytes;
}

HOST_DEVICE void *slot_state(slot_view view, int32_t slot)
{
    return view.base + slot * view.slot_bytes;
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

/* An index key's row has only codes. Its one scale is among those that follow the last row of its page,
 * which leaves rows on 16 bytes without padding. */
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

/* Copies each token's embedding into every stream. */
typedef struct {
    batch_view batch;
    void *streams;              /* [n_rows, n_streams, table.n_in] */
    const int32_t *tokens;      /* [n_rows]; TOKEN_FROM_SLOT stands for slot_tokens[slot] */
    const int32_t *slot_tokens; /* [n_slots], as sampling left it */
    matrix table;               /* not FP8 */
    int32_t n_streams;
} embed_args;

/* The streams, and a block's output that is still to be added to them.
 *
 * With one stream that is a sum. With n streams (mHC), a row of `mix` holds n logits of `post` and then
 * n x n of `comb`: post = 2 sigmoid; comb = softmax along each row, plus eps, then divided by (column sums
 * + eps), and sinkhorn_iters - 1 times more by row sums and column sums alike. Stream j becomes
 * post[j] * output + sum over i of comb[i][j] * stream i. `mix` keeps logits so that Sinkhorn's
 * iterations can run while the block does, and not before it. */
typedef struct {
    void *streams;      /* [n_rows, n_streams, width] */
    float *mix;         /* [n_rows, n_streams + n_streams^2]; null with one stream */
    const void *output; /* [n_rows, width]; null before the first block */
    int32_t n_streams, width, sinkhorn_iters;
    float mix_eps;
} residual_view;

/* Adds the pending output to the streams, in place, and makes the next block's input from them:
 * x = rms(sum of pre[i] * stream i) * norm. With one stream, pre is 1. With more,
 * [pre, post, comb] logits = (projection . rms(all streams as one row)) * scale + base,
 * pre = sigmoid + mix_eps, and the other logits replace `mix`. */
typedef struct {
    int32_t n_rows;
    residual_view residual;
    void *x;            /* [n_rows, width] */
    const float *norm;  /* [width] */
    matrix projection;  /* [2 n_streams + n_streams^2, n_streams * width] */
    const float *scale; /* [3]: of pre, post and comb */
    const float *base;  /* [projection.n_out] */
    float norm_eps;
} mix_args;

/* x = rms(mean of the streams, with the pending output added) * norm, for some rows.
 * It changes nothing in `residual`. */
typedef struct {
    int32_t n_rows;
    const int32_t *rows; /* [n_rows]: rows of the residual */
    residual_view residual;
    void *x;           /* [n_rows, width] */
    const float *norm; /* [width] */
    float norm_eps;
} read_out_args;

/* ---- Matrices ---- */

enum { MAX_PROJECTIONS = 6 };

/* out = x . weight^T. With groups (attention heads), the weight's rows are that many equal blocks,
 * and block g reads x from column g * x_group_stride. Groups are never FP8. */
typedef struct {
    matrix weight;
    const void *x; /* [n_rows, x_stride] */
    void *out;     /* [n_rows, out_stride]; the first weight.n_out columns are written */
    int32_t x_stride, out_stride;
    int32_t n_groups, x_group_stride; /* 0 groups means 1 */
    bool out_is_f32;
} projection;

/* Independent projections of the same rows, which a back end may run as one. */
typedef struct {
    int32_t n_rows, n_parts;
    projection parts[MAX_PROJECTIONS];
} linear_args;

/* out = down . (silu(min(gate . x, limit)) * clamp(up . x, -limit, limit)) */
typedef struct {
    int32_t n_rows;
    const void *x; /* [n_rows, gate.n_in] */
    void *out;     /* [n_rows, down.n_out] */
    matrix gate, up, down;
    float limit; /* infinity for none */
} mlp_args;

enum { NO_EXPERT = -1 };

/* Picks the top_k experts by sigmoid(logit) + bias, best first, ties to the lowest id. A share is the
 * sigmoid alone, over (their sum + 1e-20) if normalised, times `scale`. A padding row gets NO_EXPERT and
 * shares of 0. Ids stay in range whatever the logits hold. */
typedef struct {
    batch_view batch;
    const float *logits; /* [n_rows, n_experts] */
    const float *bias;   /* [n_experts] */
    int32_t *ids;        /* [n_rows, top_k] */
    float *shares;       /* [n_rows, top_k] */
    int32_t n_experts, top_k;
    bool normalise;
    float scale;
} route_args;

typedef struct {
    const void *data;
    const float *scales;
} expert_pointers;

/* One matrix of every expert. On a GPU, each `data` is one of n_experts back-to-back places, in any
 * order, that start at arena.data, so that one tensor map reaches them all. */
typedef struct {
    matrix arena;                 /* one expert's format and shape; the first place */
    const expert_pointers *table; /* [n_experts] */
} expert_matrices;

/* out += sum over a row's experts of share * mlp(x). `out` holds the shared expert's result.
 * That must have been computed after x and the routing, which a back end may then read early. */
typedef struct {
    int32_t n_rows, n_experts, top_k;
    const void *x;       /* [n_rows, gate.arena.n_in] */
    void *out;           /* [n_rows, down.arena.n_out] */
    const int32_t *ids;  /* [n_rows, top_k], distinct in a row, or NO_EXPERT */
    const float *shares; /* [n_rows, top_k] */
    expert_matrices gate, up, down;
    float limit;
    bool is_in_host_memory; /* the matrices and their tables, which a GPU should then read only once */
} experts_args;

/* For one row: route.logits = x . router^T, and then the three operations, which have the same x and `out`.
 * It is a fusion: where no kernel takes it, or a kernel of one of its parts is forced, run the parts. */
typedef struct {
    route_args route;
    matrix router;
    mlp_args shared;
    experts_args routed;
} moe_args;

/* Experts that the host's CPU runs while the device goes on. All of it is in memory that both can reach. */
typedef enum { ERRAND_NONE, ERRAND_ASKED, ERRAND_DONE } errand_state;

typedef struct {
    int32_t state, layer, n_rows;
} errand_note;

typedef struct {
    errand_note *note; /* null if the CPU takes no part */
    int32_t *ids;      /* [n_rows, top_k]: among the absent experts */
    float *shares;     /* likewise */
    void *x, *out;     /* [n_rows, width] */
    int32_t width;
} errand_view;

/* Finds where each chosen expert is. A rank has n_resident + n_absent of them, from first_expert on, and the
 * absent ones are in host memory. Each pair gets its expert's place in one of three lists, and NO_EXPERT in
 * the others; another rank's is in none. Of the absent experts that were chosen, the first count_errands() go
 * to the CPU. */
typedef struct {
    int32_t n_rows, top_k;
    const int32_t *ids;  /* [n_rows, top_k], as are the next three */
    const float *shares; /* read only for an errand */
    int32_t *resident_ids;
    int32_t *absent_ids;   /* null without absent experts, as are the next two */
    const int32_t *places; /* of each of the rank's experts; the absent ones' start at n_resident */
    uint32_t *uses; /* a pair adds one to its expert's, and if it is absent to one that follows the last */
    int32_t first_expert, n_resident, n_absent;

    errand_view errand;
    const void *x; /* [n_rows, errand.width] */
    int32_t layer;
    /* The CPU's time for an expert with one row, and for each further row, over the device's for one that is
     * absent. */
    float cpu_cost, row_cost;
} place_args;

/* NO_EXPERT for that, and for another rank's. */
HOST_DEVICE int32_t place_of_expert(const place_args *args, int32_t id)
{
    int32_t own = id - args->first_expert;
    if (own < 0 || own >= args->n_resident + args->n_absent)
        return NO_EXPERT;
    return args->n_absent > 0 ? args->places[own] : own;
}

/* So many that the CPU and the device finish together. */
HOST_DEVICE int32_t count_errands(const place_args *args, int32_t n_experts, int32_t n_pairs)
{
    float cpu_total = (float)n_experts * args->cpu_cost + (float)(n_pairs - n_experts) * args->row_cost;
    float cost = cpu_total / (float)MAX(n_experts, 1);
    int32_t fewer = (int32_t)((float)n_experts / (1 + cost));
    return fewer + ((float)(fewer + 1) * cost < (float)(n_experts - fewer));
}

/* Waits for the errand, if there is one, and adds its result to `out`. */
typedef struct {
    int32_t n_rows;
    errand_view errand;
    void *out; /* [n_rows, errand.width] */
} collect_args;

/* ---- Linear attention ---- */

/* Kimi delta attention, from projections to the gated, normalised output. With c = n_heads * head_dim:
 *   q, k, v = silu(causal convolution of qkv); q, k /= sqrt(|.|^2 + 1e-6) in each head; q /= sqrt(head_dim)
 *   g = gate_bound * sigmoid(exp(a_log) * (forget + dt_bias)); b = sigmoid(beta)
 *   S = diag(exp g) S;  S += k (b (v - S^T k))^T;  out = rms(S^T q) * norm * sigmoid(gate)
 * Prompts are read from batch.seqs alone. Rows that follow one may belong to none, and are left as they are.
 */
typedef struct {
    batch_view batch;
    const void *qkv;      /* [n_rows, 3 c] */
    const void *forget;   /* [n_rows, c] */
    const void *gate;     /* [n_rows, c] */
    const float *beta;    /* [n_rows, n_heads] */
    void *out;            /* [n_rows, c]; null in a round that only advances the slots */
    const float *taps;    /* [3 c, n_taps]; the last meets the current token */
    const float *a_log;   /* [n_heads] */
    const float *dt_bias; /* [c] */
    const float *norm;    /* [head_dim] */
    slot_view matrices;   /* F32 [n_heads, key channel, value channel] */
    slot_view history;    /* [n_taps - 1, 3 c]: the latest rows of qkv, oldest first */
    int32_t n_heads, head_dim, n_taps;
    float gate_bound, norm_eps;
    bool is_trial; /* of a round: the slots stay as they are */
} kda_args;

/* ---- Sparse attention ---- */

/* Pair i turns by the F32 product position * frequencies[i], and stays where it was. */
typedef struct {
    const float *frequencies; /* [width / 2] */
    int32_t width;            /* 0 for none */
    bool interleaved;         /* pair i is channels 2i and 2i + 1, or else i and i + width / 2 */
} rope_view;

/* Normalises the query's latent in place, and caches [rms(latent) * kv_norm, rotated key]. */
typedef struct {
    batch_view batch;
    void *q_latent; /* [n_rows, q_rank] */
    const void *kv; /* [n_rows, kv_rank + rope.width] */
    const float *q_norm, *kv_norm;
    paged_view cache;
    rope_view rope;
    int32_t q_rank, kv_rank;
    float norm_eps;
} store_latent_args;

/* Caches index keys: layer_norm(key), with its first rope.width channels rotated, rounded to the
 * activation type. With pools, a complete pool's key is the sum of its tokens' keys weighted, channel by
 * channel, by softmax(gate + pool_bias); the tokens of an open pool wait in the slot. */
typedef struct {
    batch_view batch;
    const void *keys;  /* [n_rows, width] */
    const void *gates; /* [n_rows, width]; null when pool is 1 */
    const float *norm, *norm_bias;
    const float *pool_bias; /* [pool, width] */
    paged_view cache;
    slot_view open_pool; /* [pool - 1, 2, width]: key, then gate, at position % pool */
    rope_view rope;
    int32_t width, pool;
    float norm_eps;
    bool is_trial; /* of a round: the slots stay as they are */
} store_keys_args;

/* Rotates rope.width channels of every head in place. */
typedef struct {
    batch_view batch;
    void *x; /* [n_rows, n_heads, head_width] */
    rope_view rope;
    int32_t n_heads, head_width, first_channel;
} rotate_args;

/* Lists the positions that each row attends to, in rising order: the best top_k / pool complete pools
 * by sum over heads of weight * relu(query . key), ties to the lowest, and then the open pool's tokens.
 * A padding row lists none. Entries past a row's count are unspecified. A page may hold any power of two of
 * keys, as vLLM's do. */
typedef struct {
    batch_view batch;
    const void *queries;  /* [n_rows, n_heads, width] */
    const float *weights; /* [n_rows, n_heads] */
    paged_view cache;
    int32_t *positions; /* [n_rows, max_selected] */
    int32_t *counts;    /* [n_rows] */
    int32_t n_heads, width, pool, top_k;
    int32_t max_selected; /* at least top_k + pool - 1 */
} select_args;

/* out = softmax(scale * [q_latent, q_rope] . row) over the listed cache rows, applied to their latents.
 * A row that lists none gets zeros. */
typedef struct {
    batch_view batch;
    const void *q_latent; /* [n_rows, n_heads, kv_rank] */
    const void *q_rope;   /* [n_rows, n_heads, q_rope_stride], of which rope_width are read */
    void *out;            /* [n_rows, n_heads, kv_rank] */
    paged_view cache;
    const int32_t *positions, *counts; /* as select_args left them */
    int32_t max_selected, n_heads, kv_rank, rope_width, q_rope_stride;
    float scale;
} attend_args;

/* ---- Grouped-query attention ---- */

/* Makes each query head rms(head) * q_norm and rotates it, in place. Does the same to the keys, and caches
 * them with the values. Heads are rope.width wide, and the cache is never FP8. */
typedef struct {
    batch_view batch;
    void *queries;                /* [n_rows, n_heads, rope.width] */
    const void *kv;               /* [n_rows, 2, n_kv_heads, rope.width]: keys, then values, as cached */
    const float *q_norm, *k_norm; /* [rope.width]; null to leave heads unnormalised */
    paged_view cache;
    rope_view rope;
    int32_t n_heads, n_kv_heads;
    float norm_eps;
} store_kv_args;

/* out = softmax(scale * query . key) over a row's own position and all before it, applied to the values.
 * Each n_heads / n_kv_heads consecutive heads share a key and a value. A padding row gets zeros. */
typedef struct {
    batch_view batch;
    const void *queries; /* [n_rows, n_heads, head_dim] */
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

typedef struct {
    uint64_t seed;
    int32_t position;  /* of the token being chosen */
    int32_t slot;      /* whose entry of slot_tokens gets the token, or NO_SLOT */
    int32_t token;     /* SAMPLE_TOKEN, or a prompt's own token, to be scored */
    int32_t n_top;     /* NO_LOGPROBS, or 0 to MAX_TOP_LOGPROBS alternatives */
    int32_t top_k;     /* 0 for all */
    float top_p;       /* 1 for all */
    float temperature; /* 0 for the most likely token */

    /* Zero turns each of the rest off. */
    float min_p;
    int32_t mask;                 /* which of `masks`, counted from 1 */
    int32_t first_bias, n_biases; /* a run of `biases`, by strictly rising id */
    /* These need a slot, in whose token_counts the row's token is then counted. */
    float repetition_penalty; /* 1 is off too */
    float frequency_penalty, presence_penalty;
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
    int32_t n_rows, vocab_size;
    const float *logits;            /* [n_rows, vocab_size] */
    const sample_request *requests; /* [n_rows] */
    sample_result *results;         /* [n_rows] */
    int32_t *slot_tokens;           /* [n_slots] */
    /* Read only by rows that ask for them. */
    const uint32_t *masks; /* [any, CEIL_DIV(vocab_size, 32)]: bit id % 32 of word id / 32 allows a token */
    const logit_bias *biases;
    token_count *token_counts; /* [n_slots, vocab_size] */
} sample_args;

/* ---- Drafts ---- */

enum { MAX_DRAFTS = 7 };

/* The draft layer's input: out = [rms(embedding) * token_norm, rms(hidden) * hidden_norm]. */
typedef struct {
    int32_t n_rows, width;
    const void *embeddings;     /* [n_rows, width] */
    const void *hidden;         /* [any, width] */
    const int32_t *hidden_rows; /* [n_rows]: rows of `hidden` */
    void *out;                  /* [n_rows, 2 width] */
    const float *token_norm, *hidden_norm;
    float norm_eps;
} join_args;

/* Gives the rows of a round that follow each sequence's first their tokens. */
typedef struct {
    batch_view batch;
    int32_t *tokens;       /* [n_rows] */
    const int32_t *drafts; /* [any, n_slots]: each slot's first draft, each slot's second, and so on */
    int32_t n_slots;
} feed_args;

/* The batches in which the draft layer runs, one after another, with a row for each sequence. */
typedef struct {
    int32_t n_steps;
    int32_t *last_rows; /* [n_seqs]: in the batch that they follow */
    batch_seq *seqs;    /* [n_steps, n_seqs], as are the next two */
    batch_row *rows;
    sample_request *requests;
} draft_steps;

/* Keeps each sequence's first row of a round, and then each draft that equals the token chosen by the row
 * before it, unless that result is broken. The other rows become padding, and the draft steps, which were
 * written as if all were kept, move back by as many positions. */
typedef struct {
    int32_t n_rows, n_seqs;
    batch_seq *seqs;
    batch_row *rows;
    const int32_t *tokens;        /* [n_rows] */
    const sample_result *results; /* [n_rows] */
    int32_t *next_tokens;         /* [n_rows]: each kept row gets the token that it chose */
    int32_t *slot_tokens;         /* [n_slots]: each slot gets the last of those */
    draft_steps steps;
} accept_args;

/* ---- Pictures. A row is a patch. A null bias is zeros. ---- */

/* Patches go token by token, and tokens row by row. A token is merge x merge patches, also row by row. */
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

/* A row is [3, n_frames, side, side] of (level - mean) / deviation, and then zeros. */
typedef struct {
    int32_t n_rows;
    const uint8_t *pixels; /* RGB, row by row */
    void *out;             /* [n_rows, out_stride] */
    patch_order order;
    int32_t side, n_frames, out_stride;
    float mean[3], deviation[3];
} patches_args;

/* residual += output + bias; x = rms(residual) * norm. Each n_interleaved rows of x become one, in which a
 * channel's values from all of them lie together. */
typedef struct {
    int32_t n_rows, width;
    const float *output; /* neither is rounded, since each block would add its error to all that follow */
    float *residual;
    void *x;
    const float *bias, *norm;
    bool is_first; /* the residual counts as zeros */
    int32_t n_interleaved;
    float norm_eps;
} add_norm_args;

/* x = sums + bias. With `up` in place of sums, x becomes the product of mlp_args, of x + bias and
 * up + up_bias. */
typedef struct {
    int32_t n_rows, width;
    void *x;
    const void *up;
    const float *bias, *up_bias;
    float limit;
    const float *sums;
} bias_args;

/* x = gelu(layer_norm(sums)) */
typedef struct {
    int32_t n_rows, width;
    const float *sums;
    void *x;
    const float *norm, *norm_bias;
    float norm_eps;
} norm_gelu_args;

/* Adds the bias to qkv, and normalises and rotates its queries and keys, in place. Every patch then attends
 * to all. Channel c pairs with c + head_dim / 2. The first half of the pairs turn by y and the second by x,
 * each at frequencies theta^(-4 i / head_dim). */
typedef struct {
    int32_t n_rows;
    void *qkv; /* [n_rows, 3, n_heads, head_dim] */
    void *out; /* [n_rows, n_heads, head_dim] */
    const float *bias, *q_norm, *k_norm;
    patch_order order;
    int32_t n_heads, head_dim;
    float theta, norm_eps;
} patch_attend_args;

/* ---- Ranks. All of a group run the same operation, with the same counts. ---- */

/* Without a link, as when one rank's share is timed alone, the others' terms count as zeros and their parts
 * as copies of its own. */
typedef struct {
    struct communicator *link;
    int32_t rank, n_ranks;
} rank_group;

/* Every rank gets the same sum, in place. With `own`, x has n_ranks parts of n_rows, and each rank gets the
 * sum of its part there. */
typedef struct {
    int32_t n_rows, width;
    rank_group ranks;
    void *x, *own;
} sum_args;

enum { MAX_GATHERED = 3 };

/* `all` gets each rank's rows in turn, or with is_side_by_side each row gets each rank's in turn. */
typedef struct {
    int32_t n_rows, n_parts;
    rank_group ranks;
    struct {
        const void *own;
        void *all;
        int32_t row_bytes; /* a multiple of 4 */
    } parts[MAX_GATHERED];
    bool is_side_by_side; /* of one part */
} gather_args;

enum { MAX_INBOXES = 8 };

/* Memory of every rank of a group that all the others can write. inbox.h has the protocol. */
typedef struct {
    uint8_t *inboxes[MAX_INBOXES];
    int32_t rank, n_ranks;
    int32_t n_vectors;           /* of 16 bytes, that one sum may have; 0 if there are no inboxes */
    const int32_t *is_abandoned; /* ends all waiting, once set */
} inbox_view;

/* Sums the pending output over the ranks, in their order, and then does all that mix_args says. The output
 * may be overwritten. */
typedef struct {
    mix_args mix;
    inbox_view ranks;
} sum_mix_args;

/* ---- Moving state ---- */

/* Copies some vectors of 16 bytes between a packed stream and the runs that it is made of: item_runs in each
 * listed item. `checksum` gains each 32-bit word of theirs times pack_weight() of its place in the stream. */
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

/* Odd, so that no change to one word leaves the sum as it was. */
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

/* ---- Making weights. These need no scratch. ---- */

/* In place, from the order of weights/file_order.h to the one that kernels read. */
typedef struct {
    int32_t n_rows, n_in;
    weight_format format; /* quantised */
    void *rows;
} reorder_args;

/* Uniform values in [low, high), a function of seed and index alone, rounded to the format.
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
    X(REORDER, reorder)                                                                                      \
    X(FILL, fill)                                                                                            \
    X(JOIN, join)                                                                                            \
    X(FEED, feed)                                                                                            \
    X(ACCEPT, accept)                                                                                        \
    X(PATCHES, patches)                                                                                      \
    X(ADD_NORM, add_norm)                                                                                    \
    X(BIAS, bias)                                                                                            \
    X(NORM_GELU, norm_gelu)                                                                                  \
    X(PATCH_ATTEND, patch_attend)                                                                            \
    X(SUM, sum)                                                                                              \
    X(GATHER, gather)                                                                                        \
    X(SUM_MIX, sum_mix)                                                                                      \
    X(PACK, pack)

#define OP_ENUMERATOR(ID, name) OP_##ID,
typedef enum { FOR_EACH_OP(OP_ENUMERATOR) N_OPS } op_id;
#undef OP_ENUMERATOR
