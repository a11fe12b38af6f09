/* `glim plan`: start-up as far as the memory plan, on this machine or on one that the options describe. */
#include "cli/bench_floor.h"
#include "cli/commands.h"
#include "cli/model.h"
#include "engine/engine.h"

#include <math.h>
#include <stdlib.h>

static const double GIB = 1 << 30;
/* Of the smallest GGUF type that glim runs. */
static const double FEWEST_BITS = 2.0625;
enum { TYPICAL_CONTEXT = 8192 };

/* The GB10's CPU and GPU have one memory. */
static bool has_one_pool(const settings *s)
{
    return s->arch && strcmp(s->arch, "sm_121") == 0;
}

static device *open_device(const settings *s, error *err)
{
    double gpu_gib = has_one_pool(s) && isnan(s->gpu_gib) ? s->host_gib : s->gpu_gib;
    if (gpu_gib > 0)
        return device_imagine(s->arch ? s->arch : "sm_90", (size_t)(gpu_gib * GIB), err);
    if (s->arch) {
        fail(err, "--arch needs --gpu-memory");
        return NULL;
    }
    return engine_open_device(s->host_gib > 0 ? GLIM_DEVICE_CPU : s->engine.device, err);
}

static bool apply_host_memory(loaded_model *m, const settings *s, error *err)
{
    int64_t host_bytes = isnan(s->host_gib) ? 0 : (int64_t)(s->host_gib * GIB),
            tier_bytes = m->needs.host_tier_bytes;
    bool is_cpu = m->supply.device.kind == DEVICE_CPU;
    if (is_cpu && host_bytes > 0) {
        m->supply.device.total_bytes = (size_t)host_bytes;
        m->supply.free_bytes = host_bytes / m->site.n_on_host;
    }
    if (is_cpu || m->supply.device.is_integrated)
        m->supply.free_bytes = MAX(m->supply.free_bytes - tier_bytes, 0);
    return host_bytes == 0 || tier_bytes <= host_bytes ||
           fail(err, "the cache in host memory takes %.1f GiB of %g", (double)tier_bytes / GIB, s->host_gib);
}

/* Another machine's is not assumed. */
static int64_t host_memory(const settings *s)
{
    return s->host_gib > 0 ? (int64_t)(s->host_gib * GIB) : s->gpu_gib > 0 ? 0 : host_free_bytes();
}

/* What is left of the routed experts' bits a weight, once they have given up so many bytes. */
static double expert_bits_without(const loaded_model *m, int64_t n_bytes)
{
    double n_weights = 0, held_bytes = 0;
    for (int32_t i = 0; i < config_count_layers(&m->config); i++) {
        const moe_weights *moe = &m->weights->layers[i].moe;
        const matrix matrices[] = {moe->resident.gate.arena, moe->resident.up.arena,
                                   moe->resident.down.arena};
        for (const matrix *x = matrices; x < matrices + COUNT_OF(matrices); x++) {
            double n_rows = (double)m->config.moe.n_experts * x->n_out;
            n_weights += n_rows * x->n_in;
            held_bytes += n_rows * (double)format_row_bytes(x->format, x->n_in);
        }
    }
    return n_weights > 0 ? 8 * (held_bytes - (double)n_bytes) / n_weights : 0;
}

static void print_remedies(const loaded_model *m)
{
    int64_t shortfall = plan_shortfall(&m->needs, &m->supply);
    if (shortfall <= 0)
        return;
    printf("It would fit:\n  on a %s with %.1f GiB\n", m->supply.device.kind == DEVICE_CPU ? "host" : "GPU",
           ceil(10 * (double)plan_least_device(&m->needs, &m->supply) / GIB) / 10);
    int64_t offload = plan_least_offload(&m->needs, &m->supply);
    if (offload > 0) /* and a hundredth, since the kernels' scratch may grow */
        printf("  with experts in host memory, given %.1f GiB that are free\n",
               ceil(10.1 * (double)(offload + m->needs.host_tier_bytes) * m->site.n_on_host /
                    HOST_UTILIZATION / GIB) /
                   10);
    double bits = expert_bits_without(m, shortfall);
    if (bits >= FEWEST_BITS)
        printf("  with experts of at most %.2f bits a weight\n", floor(100 * bits) / 100);
    if (shortfall < m->needs.working_bytes / 2)
        printf("  perhaps with a --max-num-batched-tokens below %d\n", m->limits.max_rows);
}

static void print_plan(const loaded_model *m)
{
    buffer text = {0};
    plan_describe(&text, &m->plan, &m->needs, model_cache_type(m));
    fputs(text.data, stdout);
    buffer_free(&text);

    int32_t context = MIN(m->plan.max_length, TYPICAL_CONTEXT);
    int32_t n_at_once = MIN(m->plan.n_pages / pages_for(context), m->plan.n_slots);
    printf("context: up to %d tokens\nconcurrency: %d requests of %d tokens\n", m->plan.max_length, n_at_once,
           context);

    dtype activations = runner_state(m->runner)->layout->type;
    floor_work token = floor_of_decode(&m->config, m->weights, activations, 1, context, m->config.moe.top_k);
    double missed = floor_of_routed(&m->config, m->weights, m->config.moe.top_k) * m->needs.n_absent /
                    MAX(m->needs.n_experts, 1);
    floor_work prompt = floor_of_prefill(&m->config, m->weights, context);
    printf("decoding: a step reads %.4g GB, so one stream takes at most %.0f steps/s for each TB/s of "
           "memory\n",
           token.bytes / 1e9, 1e12 / token.bytes);
    if (m->needs.n_absent > 0)
        printf("  with uniform routing, %.4g GB of that comes from host memory, which allows %.1f steps/s "
               "for each 50 GB/s\n",
               missed / 1e9, 50e9 / missed);
    printf("prefill: a token takes %.4g GFLOP\n", (prompt.bf16_flops + prompt.fp8_flops) / context / 1e9);
}

static bool plan_on(device *dev, const settings *s, const char *path, error *err)
{
    glim_options options = s->engine;
    options.model = path;
    loaded_model *m = xcalloc(1, sizeof *m);
    bool ok = model_describe(m, dev, &options, &(deployment){.site = cluster_imagine(&s->cluster)}, err) &&
              apply_host_memory(m, s, err) && model_place_experts(m, &options, host_memory(s), err);
    if (ok) {
        printf("%s on %s%s\n", architecture_name(m->config.architecture), m->supply.device.name,
               m->config.rank.group_size * m->config.rank.n_groups > 1 ? ", for each rank" : "");
        ok = plan_memory(&m->plan, &m->needs, &m->supply, err);
        (ok ? print_plan : print_remedies)(m);
    }
    model_unload(m);
    free(m);
    return ok;
}

bool run_plan(const settings *s, error *err)
{
    hub_copy files = {0};
    device *dev = open_device(s, err);
    bool ok = dev && local_model_find_headers(&files, s, err) && plan_on(dev, s, files.path, err);
    hub_release(&files);
    device_close(dev);
    return ok;
}
