#include "cli/plan/remedies.h"

#include "base/log.h"
#include "cli/options/values.h"

#include <math.h>

/* The bits per weight of the smallest GGUF type that glim runs. */
static const double MIN_BITS_PER_WEIGHT = 1.5625;
enum {
    MAX_FLAGS = 12,
    GPUS_IN_A_HOST = 8,
    MAX_SUGGESTED_STAGES = 8,
    MIN_USEFUL_CONTEXT = 4096, /* a remedy that leaves less is not worth naming */
};

typedef struct {
    const char *name;
    char value[24]; /* empty for a switch */
} flag;

typedef struct {
    flag items[MAX_FLAGS];
    size_t count;
} flag_set;

static void add_flag(flag_set *set, const char *name, const char *value)
{
    INVARIANT(set->count < MAX_FLAGS);
    flag *f = &set->items[set->count++];
    f->name = name;
    snprintf(f->value, sizeof f->value, "%s", value);
}

static void add_number(flag_set *set, const char *name, double number)
{
    char value[sizeof set->items->value];
    snprintf(value, sizeof value, "%.10g", number);
    add_flag(set, name, value);
}

/* Returns the longest context that fits, -1 if memory is short, or 0 if the settings are otherwise of no use.
 */
static int32_t useful_context(const machine *m, const settings *s)
{
    trial t;
    error ignored;
    bool is_useful = trial_run(&t, m, s, &ignored) &&
                     (s->engine.max_model_len > 0 ||
                      t.max_length >= MIN(MIN_USEFUL_CONTEXT, t.stages->needs.max_positions));
    int32_t context = is_useful ? t.max_length : t.too_large ? -1 : 0;
    trial_free(&t);
    return context;
}

/* Returns the longest context that fits with the flags added, or 0 if the model does not. The flags go
 * through the table of options, so that what is tried is exactly what is printed. */
static int32_t context_with(const machine *m, const settings *s, const flag_set *set)
{
    static const command plan = {.id = COMMAND_PLAN | COMMAND_SERVE};
    settings changed = *s;
    error ignored;
    for (const flag *f = set->items; f < set->items + set->count; f++) {
        const char *word = *f->value ? f->value : "true";
        if (!option_set(option_named(&plan, f->name), (word_list){&word, 1}, &changed, &ignored))
            return 0;
    }
    /* The dry run covers every batch size. Most flags can be ruled out far sooner, with the smallest steps.
     */
    settings quick = changed;
    quick.engine.max_num_seqs = 1;
    quick.engine.max_num_batched_tokens = PAGE_TOKENS;
    bool may_fit = cluster_check_options(&changed.cluster, &ignored) && useful_context(m, &quick) >= 0;
    return may_fit ? MAX(useful_context(m, &changed), 0) : 0;
}

static bool print_if_fits(const machine *m, const settings *s, const flag_set *set)
{
    int32_t context = context_with(m, s, set);
    if (context == 0)
        return false;
    fputs("  with", stdout);
    for (const flag *f = set->items; f < set->items + set->count; f++)
        printf(" --%s%s%s", f->name, *f->value ? " " : "", f->value);
    printf(", for a context of %d tokens\n", context);
    return true;
}

/* ---- On the same GPUs ---- */

static void add_shorter_context(flag_set *set, const worker *w)
{
    int64_t n_lacking = CEIL_DIV(plan_shortfall(&w->needs, &w->supply), MAX(w->needs.page_bytes, 1));
    int64_t n_tokens = (pages_for(w->needs.max_length) - n_lacking) * PAGE_TOKENS;
    if (n_tokens >= MIN_USEFUL_CONTEXT)
        add_number(set, "max-model-len", (double)n_tokens);
    else
        add_flag(set, "max-model-len", "auto");
}

/* The flags that save memory and are not in force yet, with those that cost the most first. */
static flag_set list_savings(const settings *s, const worker *w)
{
    flag_set set = {0};
    if (s->engine.max_model_len > MIN_USEFUL_CONTEXT)
        add_shorter_context(&set, w);
    if (s->engine.quantization != GLIM_QUANTIZE_FP8)
        add_flag(&set, "quantization", "fp8");
    if (w->weights->has_vision)
        add_flag(&set, "language-model-only", "");
    if (s->engine.cache_dtype != GLIM_CACHE_FP8)
        add_flag(&set, "kv-cache-dtype", "fp8");
    if (w->limits.max_tokens > 2048)
        add_flag(&set, "max-num-batched-tokens", "2048");
    if (s->cluster.dcp_size < s->cluster.tp_size && w->config.checkpoint.mla.n_heads > 0)
        add_number(&set, "decode-context-parallel-size", s->cluster.tp_size);
    if (s->cluster.dp_size > 1 && !s->cluster.expert_parallel && w->needs.n_experts > 0)
        add_flag(&set, "enable-expert-parallel", "");
    if (w->supply.device.kind != DEVICE_CPU && !w->supply.device.is_integrated &&
        w->supply.utilization < 0.95)
        add_flag(&set, "gpu-memory-utilization", "0.95");
    return set;
}

/* Prints each flag that is enough by itself. If none is, it prints a set from which none can be left out. */
static void print_savings(const machine *m, const settings *s, const worker *w)
{
    flag_set all = list_savings(s, w);
    bool is_one_enough = false;
    for (size_t i = 0; i < all.count; i++)
        is_one_enough |= print_if_fits(m, s, &(flag_set){{all.items[i]}, 1});
    if (is_one_enough || all.count < 2 || context_with(m, s, &all) == 0)
        return;
    for (size_t i = 0; i < all.count;) {
        flag_set fewer = all;
        fewer.count--;
        memmove(fewer.items + i, fewer.items + i + 1, (fewer.count - i) * sizeof *fewer.items);
        if (context_with(m, s, &fewer) > 0)
            all = fewer;
        else
            i++;
    }
    print_if_fits(m, s, &all);
}

/* ---- On more GPUs ---- */

/* Prints the least value for that flag that fits, with the hosts that so many GPUs take. */
static void print_more_gpus(const machine *m, const settings *s, const worker *w, const char *name,
                            int32_t given, bool is_power_of_two)
{
    const parallel_config *now = &w->config.parallel;
    int32_t n_ranks_each = parallel_replica_size(now) * now->dp_size / MAX(given, 1);
    int32_t n_in_a_host = w->supply.device.is_integrated ? 1 : GPUS_IN_A_HOST;
    for (int32_t size = 2;
         size * n_ranks_each <= MAX_RANKS && (is_power_of_two || size <= MAX_SUGGESTED_STAGES);
         size = is_power_of_two ? 2 * size : size + 1) {
        if (size <= given)
            continue;
        flag_set set = {0};
        add_number(&set, name, size);
        int32_t n_hosts = CEIL_DIV(size * n_ranks_each, n_in_a_host);
        if (n_hosts > s->cluster.n_hosts)
            add_number(&set, "nnodes", n_hosts);
        if (print_if_fits(m, s, &set))
            return;
    }
}

/* ---- With other hardware or weights ---- */

static void print_host_memory(const worker *w)
{
    int64_t offload = plan_least_offload(&w->needs, &w->supply);
    if (offload == 0)
        return;
    /* There is 1% to spare, since the kernels' scratch memory may grow. */
    double n_bytes =
        1.01 * (double)(offload + w->needs.host_tier_bytes) * w->site.n_on_host / HOST_UTILIZATION;
    printf("  with experts in host memory, given %.1f GiB that are free; plan that with --host-memory\n",
           ceil(10 * n_bytes / GIB) / 10);
}

/* The bits per weight that the routed experts would have if they were n_bytes smaller. */
static double expert_bits_without(const worker *w, int64_t n_bytes)
{
    double n_weights = 0, held_bytes = 0;
    for (int32_t i = 0; i < config_count_layers(&w->config); i++) {
        const moe_weights *moe = &w->weights->layers[i].moe;
        const matrix matrices[] = {moe->resident.gate.arena, moe->resident.up.arena,
                                   moe->resident.down.arena};
        for (const matrix *x = matrices; x < matrices + COUNT_OF(matrices); x++) {
            double n_rows = (double)w->needs.n_experts * x->n_out;
            n_weights += n_rows * x->n_in;
            held_bytes += n_rows * (double)format_row_bytes(x->format, x->n_in);
        }
    }
    return n_weights > 0 ? 8 * (held_bytes - (double)n_bytes) / n_weights : 0;
}

void print_remedies(const machine *m, const settings *s, const worker *too_large)
{
    const worker *w = too_large;
    bool is_cpu = w->supply.device.kind == DEVICE_CPU;
    log_set_level(LOG_LEVEL_ERROR); /* or each trial would repeat the lines of start-up */
    puts("It does not fit. It would fit:");
    print_savings(m, s, w);
    if (!is_cpu) {
        print_more_gpus(m, s, w, "tensor-parallel-size", s->cluster.tp_size, true);
        print_more_gpus(m, s, w, "pipeline-parallel-size", s->cluster.pp_size, false);
    }
    print_host_memory(w);
    if (!w->supply.device.is_integrated)
        printf("  on a %s with %.1f GiB\n", is_cpu ? "host" : "GPU",
               ceil(10 * (double)plan_least_device(&w->needs, &w->supply) / GIB) / 10);
    double bits = expert_bits_without(w, plan_shortfall(&w->needs, &w->supply));
    if (bits >= MIN_BITS_PER_WEIGHT)
        printf("  with experts of at most %.2f bits a weight\n", floor(100 * bits) / 100);
}
