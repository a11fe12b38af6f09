#include "cli/plan/machine.h"

#include "engine/engine.h"

#include <math.h>
#include <stdlib.h>

/* What an idle system leaves available of the memory that it shares with its GPU, as owners of a GB10 report.
 */
static const double IDLE_SYSTEM_LEAVES = 0.95;

const gpu_card *absent_gpu_find(const settings *s, error *err)
{
    if (!s->gpu)
        return gpu_architecture_find(span_of(s->arch ? s->arch : "sm_90"), err);
    const gpu_card *card = gpu_card_find(s->gpu, err);
    if (card && s->arch && strcmp(s->arch, card->architecture) != 0) {
        fail(err, "--gpu %s is %s, and not %s; leave out --arch", card->name, card->architecture, s->arch);
        return NULL;
    }
    return card;
}

static bool open_absent_gpu(machine *m, const settings *s, error *err)
{
    const gpu_card *card = absent_gpu_find(s, err);
    if (!card)
        return false;
    double gib = s->gpu_gib;
    if (isnan(gib) && card->is_integrated)
        gib = s->host_gib;
    if (isnan(gib) && s->gpu)
        gib = card->memory_gib;
    if (isnan(gib))
        return fail(err, "--arch needs --gpu-memory too; or name the card, as in --gpu %s", card->name);
    *m = (machine){
        .dev = device_open_dry_run(card, s->gpu ? card->name : card->architecture, (size_t)(gib * GIB)),
        .card = s->gpu ? card : NULL,
        .is_absent_gpu = true};
    return true;
}

bool machine_open(machine *m, const settings *s, error *err)
{
    *m = (machine){0};
    if (s->gpu || s->arch || s->gpu_gib > 0)
        return open_absent_gpu(m, s, err);
    m->dev = s->host_gib > 0 ? device_open(DEVICE_CPU, err) : engine_open_device(&s->engine, err);
    if (!m->dev)
        return false;
    const device_info *info = device_describe(m->dev);
    m->card = gpu_card_identify(info->arch, info->n_sms, info->total_bytes);
    return true;
}

void machine_close(machine *m)
{
    device_close(m->dev);
}

/* Puts the described host's memory in place of what was measured on this one. */
static bool apply_host_memory(worker *w, const settings *s, error *err)
{
    int64_t host_bytes = isnan(s->host_gib) ? 0 : (int64_t)(s->host_gib * GIB);
    int64_t tier_bytes = w->needs.host_tier_bytes;
    if (w->supply.device.kind == DEVICE_CPU) {
        if (host_bytes > 0) {
            w->supply.device.total_bytes = (size_t)host_bytes;
            w->supply.free_bytes = host_bytes / w->site.n_on_host;
        }
        w->supply.free_bytes = MAX(w->supply.free_bytes - tier_bytes, 0);
    }
    tier_bytes *= w->site.n_on_host;
    return host_bytes == 0 || tier_bytes <= host_bytes ||
           fail(err,
                "the prefix cache in host memory needs %.1f GiB, but --host-memory is %g; lower "
                "--kv-offloading-size or cpu_bytes_to_use",
                (double)tier_bytes / GIB, s->host_gib);
}

/* The host memory for offloaded experts. A machine that is not present has none unless --host-memory says so.
 */
static int64_t host_memory(const machine *m, const settings *s)
{
    return s->host_gib > 0 ? (int64_t)(s->host_gib * GIB) : m->is_absent_gpu ? 0 : host_free_bytes();
}

static bool describe_stage(worker *w, const machine *m, const settings *s, int32_t stage, error *err)
{
    deployment where = {.site = cluster_dry_run_context(&s->cluster), .handovers = s->handovers};
    where.site.place.pp_rank = stage;
    if (!worker_describe(w, m->dev, &s->engine, &where, err))
        return false;
    if (m->is_absent_gpu && w->supply.device.is_integrated)
        w->supply.free_bytes = (int64_t)(IDLE_SYSTEM_LEAVES * (double)w->supply.device.total_bytes);
    return apply_host_memory(w, s, err) && worker_place_experts(w, &s->engine, host_memory(m, s), err);
}

bool trial_run(trial *t, const machine *m, const settings *s, error *err)
{
    *t = (trial){.n_stages = MAX(s->cluster.pp_size, 1),
                 .max_length = INT32_MAX,
                 .n_slots = INT32_MAX,
                 .n_pages = INT32_MAX};
    t->stages = xcalloc((size_t)t->n_stages, sizeof *t->stages);
    worker *end = t->stages + t->n_stages;
    for (worker *w = t->stages; w < end; w++)
        if (!describe_stage(w, m, s, (int32_t)(w - t->stages), err))
            return false;

    worker *tightest = t->stages;
    for (worker *w = t->stages; w < end; w++)
        if (plan_shortfall(&w->needs, &w->supply) > plan_shortfall(&tightest->needs, &tightest->supply))
            tightest = w;
    if (plan_shortfall(&tightest->needs, &tightest->supply) > 0) {
        t->too_large = tightest;
        return plan_memory(&tightest->plan, &tightest->needs, &tightest->supply, err);
    }
    for (worker *w = t->stages; w < end; w++) {
        if (!plan_memory(&w->plan, &w->needs, &w->supply, err))
            return false;
        t->max_length = MIN(t->max_length, w->plan.max_length);
        t->n_slots = MIN(t->n_slots, w->plan.n_slots);
        t->n_pages = MIN(t->n_pages, w->plan.n_pages);
    }
    return true;
}

void trial_free(trial *t)
{
    for (int32_t i = 0; i < t->n_stages; i++)
        worker_unload(&t->stages[i]);
    free(t->stages);
}
