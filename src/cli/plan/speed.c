#include "cli/plan/speed.h"

#include "cli/bench/roofline.h"

#include <math.h>

/* The unit in which the bounds are given for a device whose speed is unknown. */
static const gpu_card UNIT_CARD = {.gb_per_second = 1000, .tflops = 100};
static const double UNIT_HOST_BYTES_PER_SECOND = 50e9;

/* How many of a layer's experts on this rank so many tokens choose, if routing is uniform. */
static double distinct_experts(const worker *w, double n_tokens)
{
    const moe_config *moe = &w->config.checkpoint.moe;
    return w->needs.n_experts * (1 - pow(1 - (double)moe->top_k / MAX(moe->n_experts, 1), n_tokens));
}

/* With expert parallelism, a rank's experts serve the tokens of every replica. */
static int32_t replicas_served(const worker *w)
{
    return w->config.parallel.expert_parallel ? w->config.parallel.dp_size : 1;
}

/* Only Hopper's kernels multiply in FP8, which is rated at twice BF16. */
static double seconds_to_multiply(const worker *w, const gpu_card *card, int32_t n_tokens)
{
    floor_work work = floor_of_prefill(&w->config, w->weights, n_tokens);
    return (work.bf16_flops + work.fp8_flops / (card->capabilities.has_wgmma ? 2 : 1)) /
           (card->tflops * 1e12);
}

static double step_bytes(const worker *w, int32_t n_streams, int32_t n_tokens, int32_t n_replicas)
{
    double n_routed = (double)n_streams * n_replicas * (1 + w->config.options.max_drafts);
    return floor_of_decode(&w->config, w->weights, runner_state(w->runner)->layout->type, n_streams, n_tokens,
                           distinct_experts(w, n_routed))
        .bytes;
}

static void print_decode(const char *label, double steps_per_second, int32_t n_drafts)
{
    printf("  %-24s %9.0f tokens/s", label, steps_per_second * (1 + n_drafts));
    if (n_drafts > 0)
        printf(" if every draft is accepted, and %.0f if none is", steps_per_second);
}

static void print_host_bound(const trial *t)
{
    double n_bytes = 0;
    for (const worker *w = t->stages; w < t->stages + t->n_stages; w++)
        n_bytes += floor_of_routed(&w->config, w->weights, distinct_experts(w, 1)) * w->needs.n_offloaded /
                   MAX(w->needs.n_experts, 1);
    if (n_bytes > 0)
        printf(
            "  %.4g GB of a token's experts are in host memory, which limits one stream to %.1f tokens/s for "
            "each %.0f GB/s of it\n",
            n_bytes / 1e9, UNIT_HOST_BYTES_PER_SECOND / n_bytes, UNIT_HOST_BYTES_PER_SECOND / 1e9);
}

void print_speed(const trial *t, const gpu_card *card, int32_t n_streams, int32_t n_tokens)
{
    const model_config *config = &t->stages->config;
    int32_t n_drafts = config->options.max_drafts, n_replicas = config->parallel.dp_size;
    const char *relation = card ? "at" : "for each";
    card = card ? card : &UNIT_CARD;
    printf("speed: upper bounds %s %.0f GB/s and %.0f BF16 TFLOP/s, with uniform routing and free "
           "communication\n",
           relation, card->gb_per_second, card->tflops);

    /* One stream passes through the stages in turn. Under load, each stage works on its own part of the
     * batch, and the slowest sets the pace. */
    int32_t n_in_part = CEIL_DIV(n_streams, t->n_stages);
    double alone_bytes = 0, part_seconds = 0, prompt_seconds = 0;
    for (const worker *w = t->stages; w < t->stages + t->n_stages; w++) {
        double multiplying = seconds_to_multiply(w, card, n_tokens);
        double reading = step_bytes(w, n_in_part, n_tokens, replicas_served(w)) / (card->gb_per_second * 1e9);
        alone_bytes += step_bytes(w, 1, n_tokens, 1);
        part_seconds = fmax(part_seconds, fmax(reading, multiplying / n_tokens * n_in_part * (1 + n_drafts)));
        prompt_seconds = fmax(prompt_seconds, multiplying);
    }
    print_decode("decode, 1 stream", card->gb_per_second * 1e9 / alone_bytes, n_drafts);
    printf("; a step reads %.4g GB\n", alone_bytes / 1e9);
    if (n_streams * n_replicas > 1) {
        char label[40];
        snprintf(label, sizeof label, "decode, %d streams", n_streams * n_replicas);
        print_decode(label, (double)n_in_part * n_replicas / part_seconds, n_drafts);
        putchar('\n');
    }
    printf("  %-24s %9.0f tokens/s\n", "prefill", (double)n_tokens * n_replicas / prompt_seconds);
    print_host_bound(t);
    if (config_max_verified_drafts(config) > n_drafts)
        puts("  prompt lookup is left out, and can exceed the bounds for decode");
}
