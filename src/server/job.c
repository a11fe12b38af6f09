#include "server/job.h"

#include "base/common.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

static void append_tokens(scored_tokens *list, const glim_token *tokens, size_t count)
{
    if (count == 0)
        return;
    if (list->capacity - list->count < count) {
        list->capacity = MAX(2 * list->capacity, list->count + count);
        list->items = xrealloc(list->items, list->capacity, sizeof *list->items);
    }
    memcpy(list->items + list->count, tokens, count * sizeof *tokens);
    list->count += count;
}

void output_append(output *o, const glim_event *event)
{
    append_tokens(&o->prompt_scores, event->prompt_scores, event->n_prompt_scores);
    append_tokens(&o->tokens, event->tokens, event->n_tokens);
    buffer_append(&o->text, event->text.data, event->text.length);
    o->finish = event->finish;
}

bool output_is_empty(const output *o)
{
    return !o->prompt_scores.count && !o->tokens.count && !o->text.length && o->finish == GLIM_UNFINISHED;
}

void output_clear(output *o)
{
    o->prompt_scores.count = o->tokens.count = 0;
    buffer_truncate(&o->text, 0);
    o->finish = GLIM_UNFINISHED;
}

void output_free(output *o)
{
    free(o->prompt_scores.items);
    free(o->tokens.items);
    buffer_free(&o->text);
}

void job_init(job *j, const service *s)
{
    *j = (job){
        .service = s,
        .tokenizer = glim_describe(s->engine)->tokenizer,
        .created = time(NULL),
        .request = glim_request_defaults(s->engine),
        .n_samples = 1,
    };
    uint64_t bits[2];
    if (getentropy(bits, sizeof bits) != 0)
        die("the system gives no random bytes");
    snprintf(j->id, sizeof j->id, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
}

void job_free(job *j)
{
    for (size_t i = 0; i < j->n_choices; i++)
        output_free(&j->choices[i].unsent);
    for (size_t i = 0; i < j->n_prompts; i++)
        token_list_free(&j->prompts[i]);
    token_list_free(&j->stop_token_ids);
    free(j->choices);
    free(j->prompts);
    free(j->stop);
}

token_list *job_add_prompt(job *j)
{
    j->prompts = xrealloc(j->prompts, j->n_prompts + 1, sizeof *j->prompts);
    j->prompts[j->n_prompts] = (token_list){0};
    return &j->prompts[j->n_prompts++];
}

static bool validate_prompts(const job *j, error *err)
{
    for (size_t i = 0; i < j->n_prompts; i++) {
        glim_request request = job_request(j, &(choice){.prompt = &j->prompts[i]});
        glim_error cause;
        if (!glim_validate(j->service->engine, &request, &cause)) {
            fail(err, "%s", cause.message);
            return j->n_prompts > 1 && error_prefix(err, "prompt[%zu]", i);
        }
    }
    return true;
}

bool job_lay_out(job *j, error *err)
{
    if (!validate_prompts(j, err))
        return false;
    size_t n_samples = (size_t)j->n_samples, n_choices = j->n_prompts * n_samples;
    size_t n_tokens = job_usage(j).prompt_tokens * n_samples;
    if (n_choices > JOB_MAX_CHOICES)
        return fail(err, "n times the number of prompts is %zu, above the limit of %d", n_choices,
                    JOB_MAX_CHOICES);
    if (n_tokens > JOB_MAX_PROMPT_TOKENS)
        return fail(err, "n times the prompts' tokens is %zu, above the limit of %d", n_tokens,
                    JOB_MAX_PROMPT_TOKENS);
    j->choices = xcalloc(n_choices, sizeof *j->choices);
    j->n_choices = n_choices;
    for (size_t i = 0; i < n_choices; i++)
        j->choices[i] = (choice){.index = i, .prompt = &j->prompts[i / n_samples]};
    return true;
}

glim_request job_request(const job *j, const choice *c)
{
    glim_request request = j->request;
    request.prompt = c->prompt->ids;
    request.n_prompt = c->prompt->count;
    /* Samples of one prompt must differ. */
    request.seed += c->index % (size_t)j->n_samples;
    return request;
}

usage job_usage(const job *j)
{
    usage total = {0};
    for (size_t i = 0; i < j->n_prompts; i++)
        total.prompt_tokens += j->prompts[i].count;
    for (size_t i = 0; i < j->n_choices; i++)
        total.completion_tokens += j->choices[i].n_generated;
    return total;
}
