/* `glim kernels`: plans the steps of models of each family, at their real widths, and reports the choices. */
#include "cli/bench_workloads.h"
#include "cli/commands.h"
#include "engine/engine.h"

static const runner_limits LIMITS = {.max_rows = 8192, .max_seqs = 256, .max_length = 1 << 17};

static bool plan_model(dispatcher *ops, const char *config_json, error *err)
{
    model_config config;
    if (!config_parse(&config, span_of(config_json), err))
        return false;
    config.max_drafts = config_is_dense(&config) ? 0 : 3;
    model_weights *weights = weights_describe(&config, NULL, DTYPE_BF16, err);
    runner *planned =
        weights ? runner_create(weights_config(weights), weights, ops, (rank_links){0}, LIMITS, err) : NULL;
    runner_free(planned);
    weights_free(weights);
    return planned != NULL;
}

/* What only loading, quantised checkpoints, host memory and several ranks ask for. */
static bool plan_the_rest(dispatcher *ops, error *err)
{
    matrix quantised = {FORMAT_Q8_0, 4096, 4096, NULL, NULL};
    expert_matrices bank = {{FORMAT_IQ2_XS, 2048, 4096, NULL, NULL}, NULL};
    expert_matrices down = {{FORMAT_IQ3_XXS, 4096, 2048, NULL, NULL}, NULL};
    dispatcher_begin_planning(ops);
    op_fill(ops, &(fill_args){.count = 4096, .format = FORMAT_BF16});
    op_fill(ops, &(fill_args){.count = 4096, .format = FORMAT_Q8_0, .n_in = 4096});
    for (int32_t n_rows = 1; n_rows <= LIMITS.max_rows; n_rows *= LIMITS.max_rows) {
        op_embed(ops, &(embed_args){.batch.n_rows = n_rows, .table = quantised, .n_streams = 1});
        op_linear(ops, &(linear_args){n_rows, 1, {{quantised, .x_stride = 4096, .out_stride = 4096}}});
        op_mlp(ops, &(mlp_args){n_rows, .gate = quantised, .up = quantised, .down = quantised});
        op_experts(ops, &(experts_args){n_rows, 256, 8, .gate = bank, .up = bank, .down = down});
        op_place(ops, &(place_args){n_rows, 8, .n_resident = 192, .n_absent = 64});
        op_collect(ops, &(collect_args){.n_rows = n_rows});
        op_sum(ops, &(sum_args){.n_rows = n_rows});
        op_gather(ops, &(gather_args){.n_rows = n_rows});
        op_reorder(ops, &(reorder_args){n_rows, 4096, FORMAT_Q8_0, NULL});
        op_pack(ops, &(pack_args){.n_vectors = n_rows});
    }
    for (int32_t i = 0; i < 2 * 64; i++) {
        sum_mix_args fused = {
            {1 + i / 2, {.n_streams = i % 2 ? 1 : 4, .width = 4096}, .projection.format = FORMAT_BF16},
            {.n_vectors = 64 * 512}};
        dispatcher_try(ops, OP_SUM_MIX, &fused);
    }
    return dispatcher_end_planning(ops, err);
}

static void print_operation(const dispatcher *ops, op_id op)
{
    int32_t count = 0;
    const candidate *candidates = dispatcher_candidates(ops, op, &count);
    for (const candidate *c = candidates; c < candidates + count; c++) {
        printf("%-13s %-22s ", c == candidates ? op_name(op) : "", c->kernel->name);
        if (c->most_rows > 0)
            printf("%d-%d rows\n", c->fewest_rows, c->most_rows);
        else
            printf("unused: %s\n", c->has_fitted ? "the above take all that it would" : c->objection);
    }
}

static const char SEEING_FLASH[] = "{\"model_type\": \"glm5_next\", \"num_hidden_layers\": 1, "
                                   "\"vision_config\": {\"out_hidden_size\": 4096}}";

bool run_kernels(const settings *s, error *err)
{
    device *dev = s->arch ? device_imagine(s->arch, 0, err) : engine_open_device(s->engine.device, err);
    if (!dev)
        return false;
    dispatcher *ops = dispatcher_create(dev, DTYPE_BF16);
    bool ok = (!s->engine.kernels || dispatcher_force(ops, s->engine.kernels, err)) &&
              plan_model(ops, workload_find("wide-decode", err)->model->config_json, err) &&
              plan_model(ops, workload_find("dsa-decode", err)->model->config_json, err) &&
              plan_model(ops, "{\"model_type\": \"qwen3\", \"num_hidden_layers\": 1}", err) &&
              plan_model(ops, SEEING_FLASH, err) && plan_the_rest(ops, err);
    if (ok)
        printf("Kernels on %s, for Flash and GLM-5.3 with MTP, Qwen3, and quantised weights.\nEach call goes "
               "to the first of its operation's that fits.\n\n",
               device_describe(dev)->name);
    for (op_id op = 0; ok && op < N_OPS; op++)
        print_operation(ops, op);
    dispatcher_free(ops);
    device_close(dev);
    return ok;
}
