/* `glim check`: asks one or two servers each probe question, and prints a verdict for each answer. */
#include "base/common.h"
#include "base/log.h"
#include "cli/check/compare.h"
#include "cli/check/probes.h"
#include "cli/commands.h"

#include <string.h>

enum { USUAL_SELECTION_LIMIT = 2048 };

typedef struct {
    remote remote;
    probe_answer answers[N_PROBES];
} checked_server;

typedef struct {
    const check_options *options;
    checked_server servers[2];
    size_t n_servers;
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
    for (size_t i = 0; i < c->n_servers; i++) {
        remote *r = &c->servers[i].remote;
        if (!remote_open(r, i == 0 ? &c->options->target : &c->options->comparison_target, c->options, err))
            return false;
        limit = MAX(limit, r->selection_limit);
        if (r->context > 0)
            context = context > 0 ? MIN(context, r->context) : r->context;
    }
    if (c->options->selection_limit > 0)
        limit = c->options->selection_limit;
    else if (limit == 0)
        limit = USUAL_SELECTION_LIMIT;
    if (!probes_make(&c->set, &c->servers[0].remote, limit, context, err))
        return false;
    if (c->set.farthest_fact <= limit)
        log_warning("a context of %d tokens has no room for a fact beyond the selection limit of %d, so "
                    "sparse attention is not tested; raise the server's --max-model-len",
                    context, limit);
    return true;
}

/* Asks one question. Returns the verdict to print, or null if the answer is right. */
static const char *run_probe(const check *c, const remote *r, const probe *p, probe_answer *a, buffer *detail)
{
    error err;
    if (!remote_ask(r, p->question.data, c->options->max_tokens, a, &err)) {
        log_error("%s", err.message);
        buffer_append_text(detail, "the request failed");
        return "ERROR";
    }
    check_append_quoted(detail, a->text);
    if (a->is_cut_short) {
        buffer_printf(detail, ", not ended after %d tokens", a->n_output_tokens);
        return "UNFINISHED";
    }
    if (probe_accepts(p, a->text))
        return NULL;
    buffer_printf(detail, ", without %.*s", (int)strcspn(p->accepted, "|"), p->accepted);
    return p->needs_context ? "CONTEXT-BLIND" : "WRONG";
}

static void probe_server(check *c, checked_server *s)
{
    buffer model = {0};
    check_append_quoted(&model, buffer_span(&s->remote.model));
    printf("%s, serving %s\n", s->remote.url.data, model.data);
    buffer_free(&model);
    for (size_t i = 0; i < N_PROBES; i++) {
        buffer detail = {0};
        const char *fault = run_probe(c, &s->remote, &c->set.probes[i], &s->answers[i], &detail);
        print_row(fault ? fault : "ok", &c->set.probes[i], &detail);
        c->n_failures += fault != NULL;
    }
}

/* Returns whether every pair of answers could be compared. */
static bool compare(const check *c)
{
    printf("%s against %s\n", c->servers[0].remote.url.data, c->servers[1].remote.url.data);
    bool ok = true;
    for (size_t i = 0; i < N_PROBES; i++) {
        const probe_answer *a = &c->servers[0].answers[i], *b = &c->servers[1].answers[i];
        buffer detail = {0};
        const char *verdict = "ERROR";
        if (a->tokens && b->tokens)
            verdict = probe_answers_agree(a, b, c->options->tolerance, &detail) ? "same" : "PARTED";
        else
            buffer_printf(&detail, "%s gave no log-probabilities",
                          c->servers[a->tokens != NULL].remote.url.data);
        print_row(verdict, &c->set.probes[i], &detail);
        ok = ok && a->tokens && b->tokens;
    }
    return ok;
}

static bool run_probes(check *c, error *err)
{
    for (size_t i = 0; i < c->n_servers; i++)
        probe_server(c, &c->servers[i]);
    bool is_compared = c->n_servers == 1 || compare(c);
    if (c->n_failures > 0)
        return fail(err, "%zu of %zu answers failed", c->n_failures, c->n_servers * N_PROBES);
    return is_compared || fail(err, "the servers could not be compared, since both must return "
                                    "log-probabilities for every answer");
}

bool run_check(const settings *s, error *err)
{
    check c = {.options = &s->check, .n_servers = s->check.comparison_target.url ? 2 : 1};
    bool ok = prepare(&c, err) && run_probes(&c, err);
    for (size_t i = 0; i < c.n_servers; i++) {
        for (size_t j = 0; j < N_PROBES; j++)
            probe_answer_free(&c.servers[i].answers[j]);
        remote_close(&c.servers[i].remote);
    }
    probes_free(&c.set);
    return ok;
}
