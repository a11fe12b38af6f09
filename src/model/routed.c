/* The block of experts. A rank leaves in `output` its part of the sum for its group's rows: its slice of the
 * shared expert, and whatever routed experts it has, or its slices of them all.
 *
 * Where experts are spread over several groups, the ranks of one index gather their rows, each runs its
 * experts on them all, and each gets back the sum for its own. */
#include "model/blocks.h"
#include "model/expert_rows.h"

static route_args routing_of(const forward_pass *pass, const moe_weights *w)
{
    const moe_config *c = &pass->config->moe;
    const router_buffers *b = &pass->buffers->router;
    return (route_args){
        .batch = pass->batch,
        .logits = b->logits,
        .bias = w->router_bias,
        .ids = b->ids,
        .shares = b->shares,
        .n_experts = c->n_experts,
        .top_k = c->top_k,
        .normalise = c->normalise,
        .scale = c->scale,
    };
}

static int32_t row_bytes(const forward_pass *pass)
{
    return (int32_t)hidden_row_bytes(pass->config, pass->ops);
}

/* Buffers are null while planning. */
static void fill_rows(const forward_pass *pass, void *rows, int64_t first, int64_t end, int64_t n_bytes,
                      uint8_t value)
{
    if (rows)
        device_set_bytes(dispatcher_device(pass->ops), (uint8_t *)rows + first * n_bytes, value,
                         (size_t)((end - first) * n_bytes));
}

static rank_group across(const forward_pass *pass)
{
    return (rank_group){pass->links->across, pass->config->rank.group, pass->config->rank.n_groups};
}

/* Returns where the group's own rows lie among the results. Rows that it lacks have no experts. */
static void *gather_rows(const forward_pass *pass, experts_args *routed)
{
    _Static_assert(NO_EXPERT == -1, "it is bytes of 0xFF");
    const router_buffers *b = &pass->buffers->router;
    int32_t n_rows = pass->n_exchanged_rows, pick_bytes = routed->top_k * (int32_t)sizeof *b->ids;
    fill_rows(pass, b->ids, pass->batch.n_rows, n_rows, pick_bytes, 0xFF);
    op_gather(pass->ops, &(gather_args){n_rows,
                                        3,
                                        across(pass),
                                        {{routed->x, b->all_x, row_bytes(pass)},
                                         {b->ids, b->all_ids, pick_bytes},
                                         {b->shares, b->all_shares, pick_bytes}},
                                        false});
    routed->n_rows = n_rows * pass->config->rank.n_groups;
    routed->x = b->all_x, routed->out = b->all_out, routed->ids = b->all_ids, routed->shares = b->all_shares;
    fill_rows(pass, b->all_out, 0, routed->n_rows, row_bytes(pass), 0);
    return b->all_out ? (uint8_t *)b->all_out + (int64_t)pass->config->rank.group * n_rows * row_bytes(pass)
                      : NULL;
}

/* If every rank has all of it, only the first's may count. */
static bool runs_shared_expert(const model_config *c)
{
    return c->is_split[SPLIT_SHARED] || c->rank.index == 0;
}

static mlp_args shared_expert_of(const forward_pass *pass, const mlp_weights *w, void *out)
{
    return (mlp_args){pass->batch.n_rows,        pass->buffers->x, out, w->gate, w->up, w->down,
                      pass->config->swiglu_limit};
}

static void run_shared_expert(const forward_pass *pass, const mlp_weights *w, void *out)
{
    mlp_args shared = shared_expert_of(pass, w, out);
    if (runs_shared_expert(pass->config))
        op_mlp(pass->ops, &shared);
    else
        fill_rows(pass, out, 0, pass->batch.n_rows, row_bytes(pass), 0);
}

void run_experts(const forward_pass *pass, int32_t layer, const moe_weights *w, const mlp_weights *shared)
{
    const model_config *c = pass->config;
    const router_buffers *b = &pass->buffers->router;
    bool has_all = c->moe.n_own == c->moe.n_experts;
    experts_args routed = experts_of(c, &w->resident, c->moe.n_own, pass->batch.n_rows);
    routed.x = pass->buffers->x, routed.out = pass->buffers->output, routed.ids = b->ids,
    routed.shares = b->shares;
    moe_args whole = {routing_of(pass, w), w->router, shared_expert_of(pass, shared, routed.out), routed};
    bool is_all_here = has_all && !pass->host_experts && !config_exchanges_rows(c) && runs_shared_expert(c);
    if (is_all_here && routed.n_rows == 1 && dispatcher_try(pass->ops, OP_MOE, &whole))
        return;

    op_linear(pass->ops, &(linear_args){routed.n_rows, 1, {dense_to_f32(w->router, routed.x, b->logits)}});
    op_route(pass->ops, &whole.route);
    void *own_out = config_exchanges_rows(c) ? gather_rows(pass, &routed) : routed.out;

    if (pass->host_experts)
        host_experts_place(pass->host_experts, layer, &routed, b);
    else if (!has_all)
        op_place(pass->ops,
                 &(place_args){routed.n_rows, routed.top_k, routed.ids, .resident_ids = b->resident_ids,
                               .first_expert = c->moe.first_own, .n_resident = c->moe.n_own});
    run_shared_expert(pass, shared, own_out);
    routed.ids = has_all ? routed.ids : b->resident_ids;
    if (pass->host_experts)
        host_experts_run(pass->host_experts, layer, &routed, b);
    else
        queue_experts(pass->ops, c, routed, pass->max_rows);

    if (config_exchanges_rows(c))
        op_sum(pass->ops, &(sum_args){pass->n_exchanged_rows, c->hidden_size, across(pass), routed.out,
                                      pass->buffers->output});
}
