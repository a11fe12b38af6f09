/* The mixture-of-experts (MoE) block. Each rank leaves a partial sum in `output`: its slice of the shared
 * expert, plus either its own routed experts or its slice of every routed expert. */
#include "model/layers/expert_exchange.h"
#include "model/layers/routed_experts.h"

enum { MAX_FUSED_TOKENS = 8 };

static bool is_partial(const model_config *config)
{
    return config->parallel.tp_size > 1;
}

/* ---- Tensors and buffers ---- */

static void list_tensors(tensor_scope scope)
{
    const moe_config *c = &scope.config->checkpoint.moe;
    int64_t hidden = scope.config->checkpoint.hidden_size;
    int64_t shared = c->shared_width;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"mlp.gate.weight",                     {c->n_experts, hidden}, KEEP_MATRIX, IN_LAYER(moe.router),      REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"mlp.gate.e_score_correction_bias",    {c->n_experts},         KEEP_FLOATS, IN_LAYER(moe.router_bias), REPLICATED, FP8_NEVER, {0, 0.001F}},
        {"mlp.shared_experts.gate_proj.weight", {shared, hidden},       KEEP_MATRIX, IN_LAYER(mlp.gate),        BY_ROWS,    FP8_ALL,   DUMMY_UNIT},
        {"mlp.shared_experts.up_proj.weight",   {shared, hidden},       KEEP_MATRIX, IN_LAYER(mlp.up),          BY_ROWS,    FP8_ALL,   DUMMY_UNIT},
        {"mlp.shared_experts.down_proj.weight", {hidden, shared},       KEEP_MATRIX, IN_LAYER(mlp.down),        BY_COLUMNS, FP8_ALL,   DUMMY_SMALL},
    };
    const tensor_rule routed_rules[] = {
        {"mlp.experts.#.gate_proj.weight", {c->width, hidden}, KEEP_EXPERTS, IN_LAYER(moe.resident.gate), BY_ROWS,    FP8_ALL, DUMMY_UNIT},
        {"mlp.experts.#.up_proj.weight",   {c->width, hidden}, KEEP_EXPERTS, IN_LAYER(moe.resident.up),   BY_ROWS,    FP8_ALL, DUMMY_UNIT},
        {"mlp.experts.#.down_proj.weight", {hidden, c->width}, KEEP_EXPERTS, IN_LAYER(moe.resident.down), BY_COLUMNS, FP8_ALL, DUMMY_SMALL},
    };
    /* clang-format on */
    tensors_add(scope, SPLIT_SHARED, rules, COUNT_OF(rules));
    tensors_add(scope, SPLIT_ROUTED, routed_rules, COUNT_OF(routed_rules));
}

static void lay_out(workspace *w, token_allocator *memory, const model_config *config)
{
    const checkpoint_config *c = &config->checkpoint;
    router_buffers *b = &w->router;
    b->logits = token_alloc_floats(memory, c->moe.n_experts);
    b->ids = token_alloc_ints(memory, c->moe.top_k);
    b->topk_weights = token_alloc_floats(memory, c->moe.top_k);
    if (config_has_dp_moe(config)) {
        memory->n_tokens *= config->parallel.dp_size;
        expert_exchange_lay_out(&b->exchange, memory, config);
    }
    b->resident_ids = token_alloc_ints(memory, c->moe.top_k);
    b->offloaded_ids = token_alloc_ints(memory, c->moe.top_k);
}

/* ---- The forward pass ---- */

static route_args routing_of(const forward_pass *pass, const moe_weights *w)
{
    const moe_config *c = &pass->config->checkpoint.moe;
    const router_buffers *b = &pass->buffers->router;
    return (route_args){
        .batch = pass->batch,
        .logits = b->logits,
        .bias = w->router_bias,
        .ids = b->ids,
        .topk_weights = b->topk_weights,
        .n_experts = c->n_experts,
        .top_k = c->top_k,
        .normalise = c->normalise,
        .scale = c->scale,
    };
}

/* If the shared expert is replicated, only one rank may run it, or the all-reduce would count it repeatedly.
 */
static bool runs_shared_expert(const model_config *config)
{
    return config->parallel.is_split[SPLIT_SHARED] || config->parallel.tp_rank == 0;
}

static mlp_args shared_expert_of(const forward_pass *pass, const mlp_weights *w, void *out)
{
    return (mlp_args){
        .n_tokens = pass->batch.n_tokens,
        .x = pass->buffers->x,
        .out = out,
        .gate = w->gate,
        .up = w->up,
        .down = w->down,
        .limit = pass->config->checkpoint.swiglu_limit,
    };
}

/* This initialises `out`, to which the routed experts then add. */
static void run_shared_expert(const forward_pass *pass, const mlp_weights *w, void *out)
{
    mlp_args shared = shared_expert_of(pass, w, out);
    if (runs_shared_expert(pass->config))
        op_mlp(pass->ops, &shared);
    else
        block_fill_rows(pass, out, (token_range){.count = pass->batch.n_tokens},
                        hidden_state_bytes(pass->config, pass->ops), 0);
}

static void forward(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    const model_config *config = pass->config;
    const router_buffers *b = &pass->buffers->router;
    index_range local = config_local_experts(config);
    bool has_all_experts = range_count(local) == config->checkpoint.moe.n_experts;
    experts_args routed =
        routed_experts_args(config, &w->moe.resident, range_count(local), pass->batch.n_tokens);
    routed.x = pass->buffers->x;
    routed.out = pass->buffers->output;
    routed.ids = b->ids;
    routed.topk_weights = b->topk_weights;

    /* For a few tokens there may be a fused kernel for the whole block. */
    moe_args fused = {routing_of(pass, &w->moe), w->moe.router, shared_expert_of(pass, &w->mlp, routed.out),
                      routed};
    bool is_all_local =
        has_all_experts && !pass->host_experts && !config_has_dp_moe(config) && runs_shared_expert(config);
    if (is_all_local && routed.n_tokens <= MAX_FUSED_TOKENS && dispatcher_try(pass->ops, OP_MOE, &fused))
        return;

    block_project(pass, projection_to_f32(w->moe.router, routed.x, b->logits));
    op_route(pass->ops, &fused.route);
    expert_exchange exchange;
    void *own_out = config_has_dp_moe(config) ? expert_exchange_begin(&exchange, pass, &routed) : routed.out;

    /* The `place` operation maps the model's expert ids to this rank's. */
    if (pass->host_experts)
        host_experts_place(pass->host_experts, layer, &routed, b);
    else if (!has_all_experts)
        op_place(pass->ops, &(place_args){.n_tokens = routed.n_tokens,
                                          .top_k = routed.top_k,
                                          .ids = routed.ids,
                                          .resident_ids = b->resident_ids,
                                          .first_expert = local.first,
                                          .n_resident = range_count(local)});
    run_shared_expert(pass, &w->mlp, own_out);
    if (!has_all_experts)
        routed.ids = b->resident_ids;
    if (pass->host_experts)
        host_experts_run(pass->host_experts, layer, &routed, b);
    else
        routed_experts_run(pass->ops, config, routed, pass->max_tokens);

    if (config_has_dp_moe(config))
        expert_exchange_end(&exchange, pass);
}

const layer_block MOE_BLOCK = {
    .list_tensors = list_tensors,
    .lay_out = lay_out,
    .is_partial = is_partial,
    .forward = forward,
};
