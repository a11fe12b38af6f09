/* `glim plan`: runs start-up as far as the memory plan, for this machine or for one that the options
 * describe. */
#include "base/log.h"
#include "cli/commands.h"
#include "cli/local_model.h"
#include "cli/plan/remedies.h"
#include "cli/plan/speed.h"

enum { TYPICAL_CONTEXT = 8192 };

static void print_heading(const worker *w)
{
    const parallel_config *p = &w->config.parallel;
    int32_t n_ranks = parallel_replica_size(p) * p->dp_size;
    printf("%s on %s", w->config.checkpoint.architecture->name, w->supply.device.name);
    if (p->pp_size > 1)
        printf(", for each rank of %d stages", p->pp_size);
    else if (n_ranks > 1)
        printf(", for each of %d ranks", n_ranks);
    if (p->dcp_size > 1)
        printf(", with each KV cache sharded over %d", p->dcp_size);
    putchar('\n');
}

static void print_plan(const trial *t, const machine *m)
{
    buffer text = {0};
    for (const worker *w = t->stages; w < t->stages + t->n_stages; w++) {
        const parallel_config *p = &w->config.parallel;
        if (t->n_stages > 1)
            buffer_printf(&text, "stage %d has layers %d to %d; ", p->pp_rank, p->layers.first,
                          p->layers.end - 1);
        plan_describe(&text, &w->plan, &w->needs, worker_cache_type(w));
    }
    fputs(text.data, stdout);
    buffer_free(&text);

    int32_t context = MIN(t->max_length, TYPICAL_CONTEXT);
    int32_t n_at_once = MIN(t->n_pages / pages_for(context), t->n_slots);
    printf("context: up to %d tokens\nconcurrency: %d requests of %d tokens%s\n", t->max_length, n_at_once,
           context, t->stages->config.parallel.dp_size > 1 ? " in each replica" : "");
    print_speed(t, m->card, n_at_once, context);
}

static bool plan_on(const machine *m, const settings *given, const char *path, const char *draft_model,
                    error *err)
{
    settings s = *given;
    s.engine.model = path;
    s.engine.draft_model = draft_model;
    if (m->is_absent_gpu && !device_has_gpu_kernels())
        log_warning(
            "this build has no GPU kernels, so the working memory leaves out their scratch memory; for "
            "exact figures, plan with a CUDA or ROCm build, which needs no GPU");
    trial t;
    bool ok = trial_run(&t, m, &s, err);
    if (ok || t.too_large)
        print_heading(t.stages);
    if (ok)
        print_plan(&t, m);
    else if (t.too_large)
        print_remedies(m, &s, t.too_large);
    fflush(stdout); /* before the error, if both go to one file */
    trial_free(&t);
    return ok;
}

bool run_plan(const settings *s, error *err)
{
    hub_copy files = {0}, draft_files = {0};
    machine m;
    bool ok = machine_open(&m, s, err) && local_model_find_headers(&files, &draft_files, s, err) &&
              plan_on(&m, s, files.path, draft_files.path, err);
    hub_release(&files);
    hub_release(&draft_files);
    machine_close(&m);
    return ok;
}
