/* Dummy weights at full depth: activations keep their size, and sequences spread over the experts. */
#include "model/model.h"
#include "ops/backend.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { N_SEQS = 128, N_EXPERTS = 256, TOP_K = 2, VOCAB = 512 };

#define NARROW                                                                                               \
    "\"vocab_size\": 512, \"hidden_size\": 256, \"intermediate_size\": 32, \"moe_intermediate_size\": 1,"    \
    "\"n_shared_experts\": 32, \"n_routed_experts\": 256, \"num_experts_per_tok\": 2,"                       \
    "\"num_attention_heads\": 2, \"q_lora_rank\": 32, \"kv_lora_rank\": 32, \"qk_nope_head_dim\": 16,"       \
    "\"v_head_dim\": 16, \"index_n_heads\": 2, \"index_head_dim\": 64, \"index_topk\": 16,"                  \
    "\"linear_num_heads\": 2, \"linear_head_dim\": 16, \"quantization_config\": {\"quant_method\": \"fp8\"}"

/* ---- Kernels that wrap the CPU's, and record what passes through ---- */

static int32_t n_routings, fewest_experts;
static double least_rms, greatest_rms;

static void run_on_cpu(op_id op, const void *args, const op_context *context)
{
    const kernel *const *k = cpu_kernels;
    while ((*k)->op != op)
        k++;
    (*k)->run(args, context);
}

static void watch_route(const void *args, const op_context *context)
{
    run_on_cpu(OP_ROUTE, args, context);
    const route_args *route = args;
    bool is_used[N_EXPERTS] = {0};
    int32_t n_used = 0;
    for (int32_t i = 0; i < N_SEQS * TOP_K; i++) {
        n_used += !is_used[route->ids[i]];
        is_used[route->ids[i]] = true;
    }
    fewest_experts = MIN(fewest_experts, n_used);
    n_routings++;
}

static void watch_mix(const void *args, const op_context *context)
{
    run_on_cpu(OP_MIX, args, context);
    const residual_view *residual = &((const mix_args *)args)->residual;
    int32_t count = N_SEQS * residual->n_streams * residual->width;
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        double value = bf16_to_float(((const bf16 *)residual->streams)[i]);
        sum += value * value;
    }
    assert_true(isfinite(sum));
    least_rms = fmin(least_rms, sqrt(sum / count));
    greatest_rms = fmax(greatest_rms, sqrt(sum / count));
}

static device *open_watched_cpu(void)
{
    static kernel copies[N_OPS];
    static const kernel *kernels[N_OPS + 1];
    static device_backend backend;
    for (size_t i = 0; i < N_OPS; i++) {
        copies[i] = *cpu_kernels[i];
        if (copies[i].op == OP_ROUTE || copies[i].op == OP_MIX)
            copies[i].run = copies[i].op == OP_ROUTE ? watch_route : watch_mix;
        kernels[i] = &copies[i];
    }
    device *dev = cpu_device_open();
    backend = *dev->backend;
    backend.kernels = kernels;
    dev->backend = &backend;
    n_routings = 0;
    fewest_experts = N_EXPERTS;
    least_rms = INFINITY;
    greatest_rms = 0;
    return dev;
}

/* One token for each of N_SEQS sequences. Attention is at its strongest then, with nothing to average. */
static void run_first_tokens(const model_config *config, const model_weights *weights, dispatcher *ops)
{
    batch_seq seqs[N_SEQS];
    batch_token rows[N_SEQS];
    int32_t pages[N_SEQS], tokens[N_SEQS];
    for (int32_t i = 0; i < N_SEQS; i++) {
        seqs[i] = (batch_seq){.first_row = i, .n_tokens = 1, .slot = i};
        rows[i] = (batch_token){.seq = i, .slot = i, .first_page = i};
        pages[i] = i;
        tokens[i] = i * (VOCAB / N_SEQS);
    }
    state_layout *layout = model_state_layout(config, DTYPE_BF16);
    forward_input input = {
        .batch = {N_SEQS, N_SEQS, .max_length = 1, .seqs = seqs, .token_info = rows, .pages = pages},
        .tokens = tokens,
        .state = {layout, xcalloc(N_SEQS, (size_t)layout->page_bytes + 1),
                  xcalloc(N_SEQS, (size_t)layout->slot_bytes + 1), N_SEQS, N_SEQS},
    };
    error err;
    language_model *net = model_create(weights_config(weights), weights, ops, (rank_comms){0}, N_SEQS, 1);
    dispatcher_begin_planning(ops);
    model_forward(net, &input);
    assert_true(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err));
    assert_true(model_allocate(net, &err));
    model_forward(net, &input);
    model_free(net);
    free(input.state.pages);
    free(input.state.slots);
    free(layout);
}

static void stays_finite_and_spread(void **state)
{
    model_config config;
    error err;
    assert_true(config_parse(&config, span_of(*state), &err));
    device *dev = open_watched_cpu();
    dispatcher *ops = dispatcher_create(dev, DTYPE_BF16);
    model_weights *weights = weights_describe(&config, NULL, DTYPE_BF16, &err);
    assert_true(weights_load(weights, ops, &err));
    run_first_tokens(&config, weights, ops);

    double uniform = N_EXPERTS * (1 - pow(1 - (double)TOP_K / N_EXPERTS, N_SEQS));
    print_message(
        "residual of %.2f to %.2f; at least %d experts in a layer, where uniform routing expects %.0f\n",
        least_rms, greatest_rms, fewest_experts, uniform);
    assert_int_equal(n_routings, config.checkpoint.n_layers - 3);
    assert_true(least_rms > 0.5 && greatest_rms < 2);
    assert_true(fewest_experts > 0.85 * uniform); /* chance alone takes the worst of 75 layers to 0.92 */
    weights_free(weights);
    dispatcher_free(ops);
    device_close(dev);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(stays_finite_and_spread, "{\"model_type\": \"glm5_next\", " NARROW "}"),
        cmocka_unit_test_prestate(stays_finite_and_spread, "{\"model_type\": \"glm_moe_dsa\", " NARROW "}"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
