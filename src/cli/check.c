/* `glim check`: puts each probe to one or two servers, and prints a verdict for each answer. */
#include "base/common.h"
#include "base/log.h"
#include "cli/check/compare.h"
#include "cli/check/probes.h"
#include "cli/commands.h"

#include <string.h>

enum { USUAL_SELECTION_LIMIT = 2048 };

typedef struct {
    remote remote;
    answer answers[N_PROBES];
} subject;

typedef struct {
    const check_options *options;
    subject subjects[2];
    size_t n_subjects;
    probe_set set;
    size_t n_failures;
} check;

/* Frees the detail. */
static void print_row(const char *verdict, const probe *p, buffer *detail)
{
    printf("  %-13s  %-24s  %s\n", verdict, p->name, buffer_span(detail).data);
    fflush(stdout);
    buffer_free(detail);
}

static bool prepare(check *c, error *err)
{
    int32_t limit = 0, context = 0;
    for (size_t i = 0; i < c->n_subjects; i++) {
        remote *r = &c->subjects[i].remote;
        if (!remote_open(r, i == 0 ? &c->options->target : &c->options->rival, c->options, err))
            return false;
        limit = MAX(limit, r->selection_limit);
        if (r->context > 0)
            context = context > 0 ? MIN(context, r->context) : r->context;
    }
    if (c->options->selection_limit > 0)
        limit = c->options->selection_limit;
    else if (limit == 0)
        limit = USUAL_SELECTION_LIMIT;
    if (!probes_make(&c->set, &c->subjects[0].remote, limit, context, err))
        return false;
    if (c->set.farthest_fact <= limit)
        log_warning("a context of %d tokens has no room for a fact beyond the selection limit of %d", context,
                    limit);
    return true;
}

/* Null if the answer is right. */
static const char *find_fault(const check *c, const remote *r, const probe *p, answer *a, buffer *detail)
{
    error err;
    if (!remote_ask(r, p->question.data, c->options->max_tokens, a, &err)) {
        log_error("%s", err.message);
        buffer_append_text(detail, "the request failed");
        return "ERROR";
    }
    append_quoted(detail, a->text);
    if (a->is_cut_short) {
        buffer_printf(detail, ", not ended after %d tokens", a->n_output_tokens);
        return "UNFINISHED";
    }
    if (probe_accepts(p, a->text))
        return NULL;
    buffer_printf(detail, ", without %.*s", (int)strcspn(p->accepted, "|"), p->accepted);
    return p->needs_context ? "CONTEXT-BLIND" : "WRONG";
}

static void examine(check *c, subject *s)
{
    buffer model = {0};
    append_quoted(&model, buffer_span(&s->remote.model));
    printf("%s, serving %s\n", s->remote.url.data, model.data);
    buffer_free(&model);
    for (size_t i = 0; i < N_PROBES; i++) {
        buffer detail = {0};
        const char *fault = find_fault(c, &s->remote, &c->set.probes[i], &s->answers[i], &detail);
        print_row(fault ? fault : "ok", &c->set.probes[i], &detail);
        c->n_failures += fault != NULL;
    }
}

/* Returns whether every pair of answers could be compared. */
static bool compare(const check *c)
{
    printf("%s against %s\n", c->subjects[0].remote.url.data, c->subjects[1].remote.url.data);
    bool ok = true;
    for (size_t i = 0; i < N_PROBES; i++) {
        const answer *a = &c->subjects[0].answers[i], *b = &c->subjects[1].answers[i];
        buffer detail = {0};
        const char *verdict = "ERROR";
        if (a->tokens && b->tokens)
            verdict = answers_agree(a, b, c->options->tolerance, &detail) ? "same" : "PARTED";
        else
            buffer_printf(&detail, "%s gave no log-probabilities",
                          c->subjects[a->tokens != NULL].remote.url.data);
        print_row(verdict, &c->set.probes[i], &detail);
        ok = ok && a->tokens && b->tokens;
    }
    return ok;
}

static bool conduct(check *c, error *err)
{
    for (size_t i = 0; i < c->n_subjects; i++)
        examine(c, &c->subjects[i]);
    bool is_compared = c->n_subjects == 1 || compare(c);
    if (c->n_failures > 0)
        return fail(err, "%zu of %zu answers failed", c->n_failures, c->n_subjects * N_PROBES);
    return is_compared || fail(err, "the servers could not be compared");
}

bool run_check(const settings *s, error *err)
{
    check c = {.options = &s->check, .n_subjects = s->check.rival.url ? 2 : 1};
    bool ok = prepare(&c, err) && conduct(&c, err);
    for (size_t i = 0; i < c.n_subjects; i++) {
        for (size_t j = 0; j < N_PROBES; j++)
            answer_free(&c.subjects[i].answers[j]);
        remote_close(&c.subjects[i].remote);
    }
    probes_free(&c.set);
    return ok;
}
