#include "cluster/one_shot.h"

#include "base/log.h"
#include "cluster/one_shot_trial.h"
#include "ops/lamport.h"

#include <stdlib.h>

static void unmap_other_buffers(one_shot *o, device *dev)
{
    lamport_view *v = &o->view;
    for (int32_t i = 0; i < v->n_ranks; i++) {
        if (i != v->rank) {
            device_unshare(dev, v->lamport_buffers[i], o->n_bytes, NULL);
            v->lamport_buffers[i] = NULL;
        }
    }
}

void one_shot_close(one_shot *o, device *dev)
{
    unmap_other_buffers(o, dev);
    device_unshare(dev, o->view.lamport_buffers[o->view.rank], o->n_bytes, &o->handle);
    *o = (one_shot){0};
}

static bool is_open(const one_shot *o)
{
    return o->view.n_ranks > 0;
}

static bool wait_for_all_ranks(const one_shot_setup *setup, error *err)
{
    double unused = 0;
    return cluster_max(setup->context->ranks, &unused, err);
}

/* CUDA leaves it undefined what happens if memory is freed while another process has it mapped. */
static bool give_way(one_shot *o, const one_shot_setup *setup, const char *reason, error *err)
{
    log_warning("NCCL takes the place of the one-shot all-reduce, since %s", reason);
    unmap_other_buffers(o, setup->dev);
    if (!wait_for_all_ranks(setup, err))
        return false;
    one_shot_close(o, setup->dev);
    return true;
}

/* ---- The buffers ---- */

typedef struct {
    bool is_ready;
    memory_handle handle;
    error cause; /* it follows the words "rank N" */
} rank_offer;

/* Falls back to NCCL unless every rank is ready. */
static bool exchange_offers(one_shot *o, const one_shot_setup *setup, const rank_offer *own, rank_offer *all,
                            error *err)
{
    cluster *ranks = setup->context->ranks;
    if (!cluster_all_gather(ranks, own, sizeof *own, all, err))
        return false;
    for (int32_t rank = 0; rank < cluster_size(ranks) && is_open(o); rank++) {
        if (all[rank].is_ready)
            continue;
        error reason;
        fail(&reason, "rank %d %s", rank, all[rank].cause.message);
        return give_way(o, setup, reason.message, err);
    }
    return true;
}

/* Every rank writes to every other, which swamps PCIe once there are more than two. vLLM has the same rule.
 */
static bool has_suitable_topology(const one_shot_setup *setup, error *cause)
{
    const rank_context *context = setup->context;
    for (int32_t i = 0; context->place.tp_size > 2 && i < context->place.tp_size; i++)
        if (context->peer_gpus[i] != 0 && !device_has_nvlink(setup->dev, context->peer_gpus[i]))
            return fail(cause, "has no NVLink to rank %d",
                        cluster_rank(context->ranks) - context->place.tp_rank + i);
    return true;
}

static int32_t count_vectors(const one_shot_setup *setup, int32_t n_tokens)
{
    return n_tokens *
           CEIL_DIV(setup->width * dtype_bytes(setup->activations), (int32_t)sizeof(lamport_vector));
}

static void clear_own_buffer(const one_shot *o, device *dev)
{
    device_set_bytes(dev, o->view.lamport_buffers[o->view.rank], 0xFF, o->n_bytes);
}

static bool map_buffers(one_shot *o, const one_shot_setup *setup, error *err)
{
    const rank_context *context = setup->context;
    lamport_view *v = &o->view;
    *v = (lamport_view){.rank = context->place.tp_rank,
                        .n_ranks = context->place.tp_size,
                        .n_vectors = count_vectors(setup, MAX_ONE_SHOT_TOKENS),
                        .is_abandoned = setup->is_abandoned};
    o->n_bytes = (size_t)lamport_buffer_bytes(v->n_ranks, v->n_vectors);
    rank_offer own = {0}, *all = xcalloc((size_t)cluster_size(context->ranks), sizeof *all);
    if (has_suitable_topology(setup, &own.cause))
        v->lamport_buffers[v->rank] = device_alloc_shared(setup->dev, o->n_bytes, &o->handle, &own.cause);
    own.handle = o->handle;
    own.is_ready = v->lamport_buffers[v->rank] != NULL;
    if (own.is_ready)
        clear_own_buffer(o, setup->dev);
    bool ok = device_wait(setup->dev, err) && exchange_offers(o, setup, &own, all, err);

    const rank_offer *group = all + cluster_rank(context->ranks) - context->place.tp_rank;
    for (int32_t i = 0; ok && own.is_ready && i < v->n_ranks; i++) {
        if (i != v->rank)
            v->lamport_buffers[i] = device_map_shared(setup->dev, o->n_bytes, &group[i].handle, &own.cause);
        own.is_ready = v->lamport_buffers[i] != NULL;
    }
    ok = ok && exchange_offers(o, setup, &own, all, err);
    free(all);
    return ok;
}

/* ---- The decision ---- */

int32_t one_shot_choose_max_tokens(const all_reduce_times times[N_ONE_SHOT_SIZES])
{
    int32_t n_won = 0;
    while (n_won < N_ONE_SHOT_SIZES && times[n_won].one_shot_seconds < times[n_won].nccl_seconds)
        n_won++;
    return n_won > 0 ? 1 << (n_won - 1) : 0;
}

static void report_times(buffer *report, const all_reduce_times *times)
{
    for (int32_t i = 0; i < N_ONE_SHOT_SIZES && times[i].nccl_seconds > 0; i++)
        buffer_printf(report,
                      "-tp one-shot        %9.1f us for a batch of %2d, against %.1f us for the all-reduce\n",
                      1e6 * times[i].one_shot_seconds, 1 << i, 1e6 * times[i].nccl_seconds);
}

/* The buffers' layout depends on their capacity, so all ranks clear theirs before any uses them again. */
static bool limit_to(one_shot *o, const one_shot_setup *setup, int32_t max_tokens, error *err)
{
    o->view.n_vectors = count_vectors(setup, max_tokens);
    clear_own_buffer(o, setup->dev);
    return device_wait(setup->dev, err) && wait_for_all_ranks(setup, err);
}

bool one_shot_open(one_shot *o, const one_shot_setup *setup, buffer *report, error *err)
{
    static const char *const reasons[] = {
        [TRIAL_HAS_NO_KERNEL] = "it has no kernel for this model's residual",
        [TRIAL_GAVE_WRONG_SUMS] = "it gave wrong sums in a trial",
        [TRIAL_TIMED_OUT] = "the ranks did not see each other's writes in a trial",
    };
    const rank_context *context = setup->context;
    if (!map_buffers(o, setup, err))
        return false;
    if (!is_open(o))
        return true;

    /* Ranks that share one device, as in tests, would only measure its time slicing. */
    double shares_device = device_describe(setup->dev)->kind == DEVICE_CPU || context->n_on_device > 1;
    trial_result trial;
    if (!cluster_max(context->ranks, &shares_device, err) ||
        !one_shot_trial_run(&trial, setup, o->view, shares_device == 0 || context->times_links, err))
        return false;
    if (context->times_links)
        report_times(report, trial.times);
    int32_t max_tokens = shares_device > 0 ? MAX_ONE_SHOT_TOKENS : one_shot_choose_max_tokens(trial.times);
    if (trial.verdict != TRIAL_PASSED)
        return give_way(o, setup, reasons[trial.verdict], err);
    if (max_tokens == 0)
        return give_way(o, setup, "NCCL was faster in a trial", err);
    if (max_tokens < MAX_ONE_SHOT_TOKENS)
        log_info("the one-shot all-reduce takes batches of up to %d tokens, and NCCL larger ones",
                 max_tokens);
    return limit_to(o, setup, max_tokens, err);
}
