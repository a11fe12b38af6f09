#include "model/layers/expert_exchange.h"

/* Below this, padding costs less than waiting for the device does. */
enum { MIN_ALL_TO_ALL_TOKENS = 64 };

void expert_exchange_lay_out(expert_exchange_buffers *b, token_allocator *memory, const model_config *config)
{
    const checkpoint_config *c = &config->checkpoint;
    b->x = token_alloc(memory, c->hidden_size);
    b->out = token_alloc(memory, c->hidden_size);
    b->ids = token_alloc_ints(memory, c->moe.top_k);
    b->sent_ids = token_alloc_ints(memory, c->moe.top_k);
    b->topk_weights = token_alloc_floats(memory, c->moe.top_k);
    b->sent_topk_weights = token_alloc_floats(memory, c->moe.top_k);
    b->places = token_alloc_ints(memory, 1);
    b->counts = bump_alloc(&memory->memory, 2 * (int64_t)config->parallel.dp_size, sizeof *b->counts);
}

static bool uses_all_to_all(const forward_pass *pass)
{
    return pass->is_dp_prefill && pass->n_dp_tokens >= MIN_ALL_TO_ALL_TOKENS;
}

static rank_group dp_group(const forward_pass *pass)
{
    return (rank_group){pass->comms->dp, pass->config->parallel.dp_rank, pass->config->parallel.dp_size};
}

static int32_t token_bytes(const forward_pass *pass)
{
    return block_bytes(pass, pass->config->checkpoint.hidden_size);
}

static int32_t top_k_bytes(const forward_pass *pass)
{
    return pass->config->checkpoint.moe.top_k * (int32_t)sizeof(int32_t);
}

/* Gives no experts to the tokens from `first` to `end`. */
static void pad_ids(const forward_pass *pass, int32_t *ids, int32_t first, int32_t end)
{
    _Static_assert(NO_EXPERT == -1, "padding is filled with bytes of 0xFF");
    block_fill_rows(pass, ids, (token_range){.first = first, .count = end - first}, top_k_bytes(pass), 0xFF);
}

/* ---- All-gather. Each of these returns how many tokens the experts get. ---- */

static int32_t all_gather_tokens(const forward_pass *pass)
{
    const router_buffers *own = &pass->buffers->router;
    const expert_exchange_buffers *b = &own->exchange;
    pad_ids(pass, own->ids, pass->batch.n_tokens, pass->n_dp_tokens);
    op_gather(pass->ops, &(gather_args){.n_tokens = pass->n_dp_tokens,
                                        .n_parts = 3,
                                        .ranks = dp_group(pass),
                                        .parts = {{pass->buffers->x, b->x, token_bytes(pass)},
                                                  {own->ids, b->ids, top_k_bytes(pass)},
                                                  {own->topk_weights, b->topk_weights, top_k_bytes(pass)}}});
    return pass->n_dp_tokens * pass->config->parallel.dp_size;
}

/* ---- All-to-all. The buffer `out` also holds the tokens that are sent, and `x` the results that return.
 * ---- */

static void pack_tokens(const forward_pass *pass)
{
    const parallel_config *parallel = &pass->config->parallel;
    const checkpoint_config *c = &pass->config->checkpoint;
    const router_buffers *own = &pass->buffers->router;
    const expert_exchange_buffers *b = &own->exchange;
    op_ep_dispatch(pass->ops, &(ep_dispatch_args){.n_tokens = pass->batch.n_tokens,
                                                  .width = c->hidden_size,
                                                  .top_k = c->moe.top_k,
                                                  .n_ranks = parallel->dp_size,
                                                  .n_experts = c->moe.n_experts,
                                                  .n_shards = parallel->dp_size * parallel->tp_size,
                                                  .first_shard = parallel->tp_rank,
                                                  .shard_stride = parallel->tp_size,
                                                  .x = pass->buffers->x,
                                                  .ids = own->ids,
                                                  .topk_weights = own->topk_weights,
                                                  .counts = b->counts,
                                                  .places = b->places,
                                                  .sent_x = b->out,
                                                  .sent_ids = b->sent_ids,
                                                  .sent_topk_weights = b->sent_topk_weights});
}

/* Tells each rank how many tokens it gets from this one, and waits for both lists of counts. */
static void exchange_counts(const forward_pass *pass, int32_t counts[2 * MAX_GROUP_RANKS])
{
    int32_t *on_device = pass->buffers->router.exchange.counts;
    int32_t n_ranks = pass->config->parallel.dp_size;
    token_range each[MAX_GROUP_RANKS];
    for (int32_t rank = 0; rank < n_ranks; rank++)
        each[rank] = (token_range){.first = rank, .count = 1};
    op_all_to_all(pass->ops,
                  &(all_to_all_args){
                      .n_tokens = pass->batch.n_tokens,
                      .n_parts = 1,
                      .ranks = dp_group(pass),
                      .sent = each,
                      .received = each,
                      .parts = {{on_device, block_row(on_device, n_ranks, sizeof *counts), sizeof *counts}}});
    /* Planning must allow for every token going everywhere. */
    for (int32_t i = 0; i < 2 * n_ranks; i++)
        counts[i] = pass->n_dp_tokens;
    if (!on_device)
        return;
    device *dev = dispatcher_device(pass->ops);
    error reported_again; /* by the wait for the step's results */
    device_download(dev, counts, on_device, 2 * (size_t)n_ranks * sizeof *counts);
    device_wait(dev, &reported_again);
}

/* Returns how many tokens arrive. The counts are bounded, since a failed collective leaves any values. */
static int32_t list_rows(expert_exchange *exchange, const forward_pass *pass, const int32_t *counts)
{
    int32_t n_ranks = pass->config->parallel.dp_size;
    int32_t n_tokens = pass->batch.n_tokens;
    int32_t n_received = 0;
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        exchange->sent[rank] =
            (token_range){.first = rank * n_tokens, .count = MIN(MAX(counts[rank], 0), n_tokens)};
        exchange->received[rank] = (token_range){
            .first = n_received, .count = MIN(MAX(counts[n_ranks + rank], 0), pass->n_dp_tokens)};
        n_received += exchange->received[rank].count;
    }
    return n_received;
}

static int32_t dispatch_tokens(expert_exchange *exchange, const forward_pass *pass)
{
    const expert_exchange_buffers *b = &pass->buffers->router.exchange;
    int32_t counts[2 * MAX_GROUP_RANKS];
    pack_tokens(pass);
    exchange_counts(pass, counts);
    int32_t n_received = list_rows(exchange, pass, counts);
    op_all_to_all(pass->ops,
                  &(all_to_all_args){.n_tokens = pass->batch.n_tokens,
                                     .n_parts = 3,
                                     .ranks = dp_group(pass),
                                     .sent = exchange->sent,
                                     .received = exchange->received,
                                     .parts = {{b->out, b->x, token_bytes(pass)},
                                               {b->sent_ids, b->ids, top_k_bytes(pass)},
                                               {b->sent_topk_weights, b->topk_weights, top_k_bytes(pass)}}});
    /* Only multiples of dp_size were planned. Offloaded experts are copied a layer ahead, by a method that
     * depends on the number of tokens, so with those it must be the same in every layer. */
    int32_t n_ranks = pass->config->parallel.dp_size;
    int32_t n_tokens = pass->host_experts ? n_ranks * pass->n_dp_tokens : ROUND_UP(n_received, n_ranks);
    pad_ids(pass, b->ids, n_received, n_tokens);
    return n_tokens;
}

static void combine_results(const expert_exchange *exchange, const forward_pass *pass)
{
    const expert_exchange_buffers *b = &pass->buffers->router.exchange;
    op_all_to_all(pass->ops, &(all_to_all_args){.n_tokens = pass->batch.n_tokens,
                                                .n_parts = 1,
                                                .ranks = dp_group(pass),
                                                .sent = exchange->received,
                                                .received = exchange->sent,
                                                .parts = {{b->out, b->x, token_bytes(pass)}}});
    op_ep_combine(pass->ops, &(ep_combine_args){.n_tokens = pass->batch.n_tokens,
                                                .width = pass->config->checkpoint.hidden_size,
                                                .n_ranks = pass->config->parallel.dp_size,
                                                .places = b->places,
                                                .results = b->x,
                                                .out = pass->buffers->output});
}

/* ---- Either way ---- */

void *expert_exchange_begin(expert_exchange *exchange, const forward_pass *pass, experts_args *routed)
{
    const expert_exchange_buffers *b = &pass->buffers->router.exchange;
    routed->n_tokens = uses_all_to_all(pass) ? dispatch_tokens(exchange, pass) : all_gather_tokens(pass);
    routed->x = b->x;
    routed->out = b->out;
    routed->ids = b->ids;
    routed->topk_weights = b->topk_weights;
    block_fill_rows(pass, b->out, (token_range){.count = routed->n_tokens}, token_bytes(pass), 0);
    if (uses_all_to_all(pass))
        return pass->buffers->output;
    return block_row(b->out, (int64_t)pass->config->parallel.dp_rank * pass->n_dp_tokens, token_bytes(pass));
}

void expert_exchange_end(const expert_exchange *exchange, const forward_pass *pass)
{
    if (uses_all_to_all(pass))
        combine_results(exchange, pass);
    else /* a reduce-scatter */
        op_sum(pass->ops, &(sum_args){.n_tokens = pass->n_dp_tokens,
                                      .width = pass->config->checkpoint.hidden_size,
                                      .ranks = dp_group(pass),
                                      .x = pass->buffers->router.exchange.out,
                                      .own = pass->buffers->output});
}
