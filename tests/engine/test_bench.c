/* The benchmark: its models against the real configs, its floors (roofline limits) against figures counted
 * from the official tensors, and its script on a fake GPU. */
#include "base/log.h"
#include "cli/bench/report.h"
#include "fake_gpu.h"
#include "replies.h"

#include <stdlib.h>
#include <unistd.h>

static const workload *workload_named(const char *name)
{
    error err;
    const workload *w = workload_find(name, &err);
    assert_non_null(w);
    return w;
}

static model_config config_of(const char *name)
{
    model_config config;
    error err;
    assert_true(config_parse(&config, span_of(workload_named(name)->model->config_json), &err));
    return config;
}

static model_weights *describe(const model_config *config)
{
    error err;
    model_weights *weights = weights_describe(config, NULL, DTYPE_BF16, &err);
    assert_non_null(weights);
    return weights;
}

static double decode_gb(const model_config *config, int32_t n_streams, int32_t n_tokens, double n_distinct)
{
    model_weights *weights = describe(config);
    double n_bytes = floor_of_decode(config, weights, DTYPE_BF16, n_streams, n_tokens, n_distinct).bytes;
    weights_free(weights);
    return n_bytes / 1e9;
}

static void test_a_token_of_flash_reads_22_73_gb(void **state)
{
    (void)state;
    model_config deep = config_of("deep"), real = deep;
    real.checkpoint.moe.n_experts = 288;
    assert_float_equal(decode_gb(&real, 1, 4096, 8), 22.73, 0.01);
    assert_float_equal(decode_gb(&real, 1, 131072, 8), 22.82, 0.01);
    /* With 32 experts, each of the 42 routers has 256 fewer rows, and that is all. */
    assert_float_equal(decode_gb(&real, 1, 4096, 8) - decode_gb(&deep, 1, 4096, 8),
                       42 * 256 * (4096 * 2 + 4) / 1e9, 1e-6);
}

static void test_a_wide_step_reads_about_60_gb(void **state)
{
    (void)state;
    /* Uniform routing of 128 tokens leaves out 288 (1 - 8/288)^128 = 7.8 experts. */
    model_config wide = config_of("wide-decode");
    assert_float_equal(decode_gb(&wide, 128, 1536, 280.2), 60, 0.5);
}

static void test_a_prompt_token_of_wide_flash_takes_2_25_and_3_87_gflop(void **state)
{
    (void)state;
    model_config wide = config_of("wide-prefill");
    model_weights *weights = describe(&wide);
    floor_work work = floor_of_prefill(&wide, weights, 8192);
    assert_float_equal(work.bf16_flops / 8192 / 1e9, 2.25, 0.01);
    assert_float_equal(work.fp8_flops / 8192 / 1e9, 3.87, 0.01);
    weights_free(weights);
}

#define ASSERT_SAME(field) assert_true(cut.checkpoint.field == real.checkpoint.field)

static void assert_cut_from(const char *name, const char *folder, int32_t n_layers, int32_t n_dense,
                            int32_t n_experts)
{
    model_config cut = config_of(name), real;
    error err;
    assert_true(config_read(&real, folder, &err));
    assert_int_equal(cut.checkpoint.n_layers, n_layers);
    real.checkpoint.moe.n_experts = n_experts;
    ASSERT_SAME(architecture);
    ASSERT_SAME(vocab_size);
    ASSERT_SAME(hidden_size);
    ASSERT_SAME(dense_width);
    ASSERT_SAME(swiglu_limit);
    ASSERT_SAME(formats.experts);
    ASSERT_SAME(formats.matrices);
    ASSERT_SAME(ties_embeddings);
    ASSERT_SAME(residual.n_streams);
    ASSERT_SAME(residual.sinkhorn_iters);
    assert_memory_equal(&cut.checkpoint.kda, &real.checkpoint.kda, sizeof cut.checkpoint.kda);
    assert_memory_equal(&cut.checkpoint.mla, &real.checkpoint.mla, offsetof(mla_config, rope_interleaved));
    assert_memory_equal(&cut.checkpoint.indexer, &real.checkpoint.indexer,
                        offsetof(indexer_config, rope_interleaved));
    assert_memory_equal(&cut.checkpoint.moe, &real.checkpoint.moe, offsetof(moe_config, normalise));
    for (int32_t i = 0; i < n_layers; i++) {
        ASSERT_SAME(layers[i].mixer);
        ASSERT_SAME(layers[i].has_indexer);
        assert_int_equal(cut.checkpoint.layers[i].feed_forward == FEED_FORWARD_DENSE, i < n_dense);
    }
}

static void test_the_models_are_cut_from_the_real_ones(void **state)
{
    (void)state;
    if (access("../shared/models", F_OK) != 0) {
        print_message("../shared/models is absent\n");
        skip();
    }
    assert_cut_from("deep", "../shared/models/GLM-5.3-Flash", 45, 3, 32);
    assert_cut_from("wide-decode", "../shared/models/GLM-5.3-Flash", 8, 1, 288);
    assert_cut_from("dsa-decode", "../shared/models/GLM-5.3", 6, 1, 256);
}

static double calls_of(const measurement *m, op_id op)
{
    double n_calls = 0;
    for (int32_t i = 0; i < m->n_kernels; i++)
        n_calls += m->kernels[i].kernel->op == op ? m->kernels[i].n_calls : 0;
    return n_calls;
}

static void test_timed_steps_replay_graphs_and_observed_ones_are_counted_exactly(void **state)
{
    (void)state;
    const workload *decode = workload_named("toy-decode"), *prefill = workload_named("toy-prefill");
    glim_options options = {.config_json = decode->model->config_json,
                            .load_format = GLIM_LOAD_DUMMY,
                            .skip_tokenizer = true,
                            .max_num_batched_tokens = decode->model->step_tokens};
    workload_reserve(decode, &options);
    device *gpu = fake_gpu_open((size_t)8 << 30);
    glim_engine *engine = open_tiny(gpu, options);
    measurement m;
    error err;

    assert_true(workload_measure(decode, engine, 1, &m, &err));
    assert_true(fake_gpu_read_counts(gpu).n_graph_launches >=
                (int64_t)2 * N_TIMED_RUNS * decode->steps_per_run);
    assert_in_range(m.n_tokens, decode->n_tokens - 2, decode->n_tokens + 2);
    assert_true(m.n_distinct_experts > 2 && m.n_distinct_experts <= 2 * decode->n_streams);
    assert_true(calls_of(&m, OP_EMBED) == 1 && calls_of(&m, OP_KDA) == 3 && calls_of(&m, OP_SAMPLE) == 1);

    assert_true(workload_measure(prefill, engine, 2, &m, &err));
    assert_true(calls_of(&m, OP_EMBED) == 2 && calls_of(&m, OP_SAMPLE) == 1);
    assert_nothing_is_held(engine);

    fake_gpu_break(gpu);
    assert_false(workload_measure(decode, engine, 3, &m, &err));
    assert_non_null(strstr(err.message, "the device has failed"));
    glim_close(engine);
    device_close(gpu);
}

static void test_the_share_is_the_floor_over_the_median(void **state)
{
    (void)state;
    measurement runs[] = {
        {.workload = workload_named("deep"),
         .architecture = "",
         .seconds = {0.5, 0.125, 0.25, 4, 0.2},
         .work = {.bytes = 100}},
        {.workload = workload_named("wide-prefill"),
         .architecture = "",
         .seconds = {8, 8, 8, 8, 8},
         .work = {.bf16_flops = 10, .fp8_flops = 100}},
    };
    bench_report report = {.device_name = "Card",
                           .options = &(glim_options){0},
                           .has_limits = true,
                           .limits = {1000, 10, 20},
                           .uses_graphs = true,
                           .measurements = runs,
                           .n_measurements = COUNT_OF(runs)};
    char *text = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&text, &length);
    bench_print_json(&report, out);
    fclose(out);

    error err;
    json_object *root = json_parse_object((span){text, length}, &err);
    const json_object *first = json_object_array_get_idx(json_field(root, "workloads"), 0);
    const json_object *second = json_object_array_get_idx(json_field(root, "workloads"), 1);
    assert_float_equal(json_object_get_double(json_field(first, "share")), 0.4, 1e-6);
    assert_float_equal(json_object_get_double(json_field(first, "spread")), 15.5, 1e-6);
    assert_float_equal(json_object_get_double(json_field(second, "share")), 0.75, 1e-6);
    json_object_put(root);
    free(text);
}

int main(void)
{
    log_set_level(LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_token_of_flash_reads_22_73_gb),
        cmocka_unit_test(test_a_wide_step_reads_about_60_gb),
        cmocka_unit_test(test_a_prompt_token_of_wide_flash_takes_2_25_and_3_87_gflop),
        cmocka_unit_test(test_the_models_are_cut_from_the_real_ones),
        cmocka_unit_test(test_timed_steps_replay_graphs_and_observed_ones_are_counted_exactly),
        cmocka_unit_test(test_the_share_is_the_floor_over_the_median),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
