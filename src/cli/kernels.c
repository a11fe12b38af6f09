/* `glim kernels`: does a dry run of a model of each family, at its real widths, and prints the kernels
 * chosen. */
#include "cli/bench/workloads.h"
#include "cli/commands.h"
#include "cli/plan/machine.h"
#include "engine/engine.h"

static const runner_limits LIMITS = {.max_tokens = 8192, .max_seqs = 256, .max_length = 1 << 17};

static bool plan_model(dispatcher *ops, const char *config_json, error *err)
{
    model_config config;
    if (!config_parse(&config, span_of(config_json), err))
        return false;
    config.options.max_drafts = config.checkpoint.architecture->has_mtp ? 3 : 0;
    model_weights *weights = weights_describe(&config, NULL, DTYPE_BF16, err);
    runner *planned =
        weights ? runner_create(weights_config(weights), weights, ops, (rank_comms){0}, LIMITS, err) : NULL;
    runner_free(planned);
    weights_free(weights);
    return planned != NULL;
}

/* Adds the operations that only loading, quantised checkpoints, offloaded experts and multi-GPU layouts use.
 */
static bool plan_remaining_ops(dispatcher *ops, error *err)
{
    matrix quantised = {FORMAT_Q8_0, 4096, 4096, NULL, NULL};
    expert_matrices bank = {{FORMAT_IQ2_XS, 2048, 4096, NULL, NULL}, NULL};
    expert_matrices down = {{FORMAT_IQ3_XXS, 4096, 2048, NULL, NULL}, NULL};
    dispatcher_begin_planning(ops);
    op_fill(ops, &(fill_args){.count = 4096, .format = FORMAT_BF16});
    op_fill(ops, &(fill_args){.count = 4096, .format = FORMAT_Q8_0, .n_in = 4096});
    for (int32_t n_tokens = 1; n_tokens <= LIMITS.max_tokens; n_tokens += n_tokens < 64 ? 1 : 64) {
        op_embed(ops, &(embed_args){.batch.n_tokens = n_tokens, .table = quantised, .n_streams = 1});
        op_linear(ops, &(linear_args){n_tokens, 1, {{quantised, .x_stride = 4096, .out_stride = 4096}}});
        op_mlp(ops, &(mlp_args){n_tokens, .gate = quantised, .up = quantised, .down = quantised});
        op_experts(ops, &(experts_args){n_tokens, 256, 8, .gate = bank, .up = bank, .down = down});
        op_place(ops, &(place_args){n_tokens, 8, .n_resident = 192, .n_offloaded = 64});
        op_fetch(ops, &(fetch_args){.n_tokens = n_tokens, .n_experts = 64});
        op_collect(ops, &(collect_args){.n_tokens = n_tokens});
        op_sum(ops, &(sum_args){.n_tokens = n_tokens});
        op_gather(ops, &(gather_args){.n_tokens = n_tokens});
        op_all_to_all(ops, &(all_to_all_args){.n_tokens = n_tokens});
        op_copy_blocks(ops, &(copy_blocks_args){.n_tokens = n_tokens});
        op_shard_batch(ops, &(shard_batch_args){.batch.n_tokens = n_tokens});
        op_merge_topk(ops, &(merge_topk_args){.batch.n_tokens = n_tokens, .pool = 1});
        op_merge_lse(ops, &(merge_lse_args){.n_tokens = n_tokens});
        op_ep_dispatch(ops, &(ep_dispatch_args){.n_tokens = n_tokens});
        op_ep_combine(ops, &(ep_combine_args){.n_tokens = n_tokens});
        op_record(ops, &(record_args){.all.n_tokens = n_tokens});
        op_reorder(ops, &(reorder_args){n_tokens, 4096, FORMAT_Q8_0, NULL});
        op_copy_pages(ops, &(copy_pages_args){.n_pages = n_tokens});
        op_pack(ops, &(pack_args){.n_vectors = n_tokens});
    }
    for (int32_t i = 0; i < 2 * 64; i++) {
        sum_mix_args fused = {
            {1 + i / 2, {.n_streams = i % 2 ? 1 : 4, .width = 4096}, .projection.format = FORMAT_BF16},
            {.n_vectors = 64 * 512}};
        dispatcher_try(ops, OP_SUM_MIX, &fused);
    }
    return dispatcher_end_planning(ops, err);
}

static bool plan_draft_model_ops(dispatcher *ops, error *err)
{
    enum { BLOCK_SIZE = 8 };
    dispatcher_begin_planning(ops);
    for (int32_t n_seqs = 1; n_seqs <= LIMITS.max_seqs; n_seqs++) {
        op_tap(ops, &(tap_args){n_seqs, .residual = {.n_streams = 4, .width = 4096}});
        op_block_attend(ops, &(block_attend_args){.batch.n_tokens = n_seqs,
                                                  .rope.width = 128,
                                                  .block_size = BLOCK_SIZE,
                                                  .n_heads = 32,
                                                  .n_kv_heads = 8});
        op_block_conv(ops, &(block_conv_args){n_seqs, .width = 4096, .group_width = 16, .kernel_size = 2});
        op_draft_logits(ops, &(draft_logits_args){.n_tokens = n_seqs});
        op_rescore(ops, &(rescore_args){n_seqs, .successors.format = FORMAT_BF16});
    }
    return dispatcher_end_planning(ops, err);
}

static void print_operation(const dispatcher *ops, op_id op)
{
    int32_t count = 0;
    const kernel_candidate *candidates = dispatcher_candidates(ops, op, &count);
    for (const kernel_candidate *c = candidates; c < candidates + count; c++) {
        printf("%-13s %-22s ", c == candidates ? op_name(op) : "", c->kernel->name);
        if (c->max_tokens > 0)
            printf("%d-%d rows\n", c->min_tokens, c->max_tokens);
        else
            printf("unused: %s\n", c->has_fitted ? "the above take all that it would" : c->rejection_reason);
    }
}

static const char FLASH_WITH_VISION[] = "{\"model_type\": \"glm5_next\", \"num_hidden_layers\": 1, "
                                        "\"vision_config\": {\"out_hidden_size\": 4096}}";

static device *open_device(const settings *s, error *err)
{
    if (!s->gpu && !s->arch)
        return engine_open_device(&s->engine, err);
    const gpu_card *card = absent_gpu_find(s, err);
    if (card && device_has_gpu_kernels())
        return device_open_dry_run(card, s->gpu ? card->name : s->arch, 0);
    if (card)
        fail(err,
             "this build of glim has no GPU kernels, since it was made without nvcc; put nvcc on the PATH "
             "and build again, or use a CUDA package or the container image");
    return NULL;
}

bool run_kernels(const settings *s, error *err)
{
    device *dev = open_device(s, err);
    if (!dev)
        return false;
    dispatcher *ops = dispatcher_create(dev, DTYPE_BF16);
    bool ok = (!s->engine.kernels || dispatcher_force(ops, s->engine.kernels, err)) &&
              plan_model(ops, workload_find("wide-decode", err)->model->config_json, err) &&
              plan_model(ops, workload_find("dsa-decode", err)->model->config_json, err) &&
              plan_model(ops, "{\"model_type\": \"qwen3\", \"num_hidden_layers\": 1}", err) &&
              plan_model(ops, FLASH_WITH_VISION, err) && plan_remaining_ops(ops, err) &&
              plan_draft_model_ops(ops, err);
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
