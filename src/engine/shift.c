#include "engine/shift.h"

#include "base/log.h"

#include <stdlib.h>

/* One step of every lane. A lane with nothing to do has an empty one. */
typedef struct {
    step *steps;
    bool is_planned;
} turn;

/* ---- Mail ---- */

static bool has_mail(const shift *s)
{
    for (const lane *l = s->lanes; l < s->lanes + s->n_lanes; l++)
        if (!mail_is_empty(&l->desk.mail))
            return true;
    return false;
}

static bool is_healthy(const shift *s, error *cause)
{
    if (cluster_is_healthy(s->lanes->model->site.ranks, cause))
        return true;
    if (!atomic_exchange(&s->office->has_logged_failure, true))
        log_error("%s", cause->message);
    return false;
}

/* Returns false once the engine has closed. */
static bool read_mail(shift *s, bool is_idle)
{
    office *o = s->office;
    pthread_mutex_lock(&o->lock);
    s->n_turns++;
    while (is_idle && !has_mail(s) && !o->is_closing)
        pthread_cond_wait(&o->has_mail, &o->lock);
    s->n_turns++;
    /* A final event's callback may submit again, so the last look must find nothing. */
    bool is_closing = o->is_closing, goes_on = !is_closing || !is_idle || has_mail(s);
    pthread_mutex_unlock(&o->lock);

    for (lane *l = s->lanes; l < s->lanes + s->n_lanes; l++) {
        pthread_mutex_lock(&o->lock);
        mail m = l->desk.mail;
        l->desk.mail = (mail){0};
        pthread_mutex_unlock(&o->lock);
        lane_read_mail(l, &m);
        error cause;
        if (!is_healthy(s, &cause))
            lane_end_all(l, GLIM_FINISH_ERROR, cause.message);
        if (is_closing)
            lane_end_all(l, GLIM_FINISH_CANCELLED, NULL);
    }
    pthread_mutex_lock(&o->lock);
    goes_on |= has_mail(s);
    pthread_mutex_unlock(&o->lock);
    return goes_on;
}

/* ---- Steps ---- */

/* Returns whether anything has changed. */
static bool plan_turn(shift *s, turn *next)
{
    bool has_preempted = false;
    next->is_planned = false;
    for (int32_t i = 0; i < s->n_lanes; i++) {
        lane *l = &s->lanes[i];
        uint64_t n_preemptions = l->scheduler.n_preemptions;
        lane_begin_fetches(l);
        const step *planned = scheduler_plan(&l->scheduler);
        next->steps[i] = planned ? *planned : (step){0};
        next->is_planned |= planned != NULL;
        has_preempted |= l->scheduler.n_preemptions > n_preemptions;
        lane_publish_stats(l);
    }
    return next->is_planned || has_preempted;
}

/* Groups that exchange rows must all replay graphs of one size, or none. */
static void start_turn(shift *s, turn *next)
{
    step_fit fit = {.uses_graphs = true, .n_exchanged_rows = 1, .n_exchanged_seqs = 1};
    int32_t round_rows = 0;
    for (const step *own = next->steps; own < next->steps + s->n_lanes; own++) {
        fit.uses_graphs &= own->n_generating == own->n_items;
        fit.n_drafts = MAX(fit.n_drafts, own->n_drafts);
        fit.n_exchanged_rows = MAX(fit.n_exchanged_rows, own->n_rows);
        fit.n_exchanged_seqs = MAX(fit.n_exchanged_seqs, own->n_items);
        round_rows = MAX(round_rows, own->round_rows);
    }
    int32_t graph_size =
        fit.uses_graphs ? runner_graph_size(s->lanes->model->runner, fit.n_exchanged_seqs, round_rows) : 0;
    fit.uses_graphs = graph_size > 0;
    for (int32_t i = s->n_lanes - 1; i >= 0; i--) {
        step *own = &next->steps[i];
        fit.n_padding = fit.uses_graphs ? graph_size - own->n_items : own->n_items == 0;
        if (fit.uses_graphs && round_rows > 0)
            own->round_rows = round_rows, own->n_rows = own->n_outputs = round_rows * own->n_items;
        lane_start_step(&s->lanes[i], own, fit);
    }
}

static bool has_masks(const shift *s, const turn *t)
{
    for (int32_t i = 0; i < s->n_lanes; i++)
        if (t->steps[i].n_masks > 0)
            return true;
    return false;
}

static void choose(shift *s, const turn *t)
{
    for (int32_t i = s->n_lanes - 1; t->is_planned && i >= 0; i--)
        lane_choose(&s->lanes[i], &t->steps[i]);
}

static void finish(shift *s, turn *t)
{
    for (int32_t i = 0; t->is_planned && i < s->n_lanes; i++)
        lane_finish_step(&s->lanes[i], &t->steps[i]);
    t->is_planned = false;
}

/* The next step is queued before the current one's tokens are read, so the device never waits for the
 * host. The price is one wasted row for a request that stops before max_tokens. Masks depend on those
 * tokens, so they are made while the next forward pass runs, and only the choices wait for them.
 * A step that drafts is read at once: its drafts keep the device busy, and the next needs their positions. */
void *shift_run(void *argument)
{
    shift *s = argument;
    step *steps = xcalloc(2 * (size_t)s->n_lanes, sizeof *steps);
    turn next = {steps, false}, in_flight = {steps + s->n_lanes, false};
    s->n_turns++;
    for (bool is_idle = true; read_mail(s, is_idle);) {
        is_idle = !plan_turn(s, &next) && !in_flight.is_planned;
        if (next.is_planned)
            start_turn(s, &next);
        bool waits_for_masks = has_masks(s, &next);
        if (!waits_for_masks)
            choose(s, &next);
        finish(s, &in_flight);
        if (waits_for_masks)
            choose(s, &next);
        if (s->lanes->scheduler.drafting.most > 0)
            finish(s, &next);
        turn done = in_flight;
        in_flight = next, next = done;
    }
    free(steps);
    return NULL;
}
