#include "server/job.h"

#include "base/common.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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
    buffer_append(&o->stop_string, event->stop_string.data, event->stop_string.length);
    o->finish = event->finish;
    if (event->ticket)
        o->ticket = memcpy(xmalloc(sizeof *o->ticket), event->ticket, sizeof *o->ticket);
    o->n_cached = (size_t)event->n_cached_tokens;
}

bool output_is_empty(const output *o)
{
    return !o->prompt_scores.count && !o->tokens.count && !o->text.length && o->finish == GLIM_UNFINISHED;
}

void output_free(output *o)
{
    free(o->prompt_scores.items);
    free(o->tokens.items);
    free(o->ticket);
    buffer_free(&o->text);
    buffer_free(&o->stop_string);
}

void choice_parse(choice *c)
{
    const output *o = &c->unsent;
    if (!c->parser.setup)
        return;
    for (size_t i = 0; i < o->tokens.count; i++)
        parser_add_token(&c->parser, o->tokens.items[i].id);
    parser_add_text(&c->parser, buffer_span(&o->text));
    if (o->finish != GLIM_UNFINISHED)
        parser_finish(&c->parser, o->finish != GLIM_FINISH_STOP);
}

void choice_mark_sent(choice *c)
{
    output *o = &c->unsent;
    o->prompt_scores.count = o->tokens.count = 0;
    buffer_truncate(&o->text, 0);
    o->finish = GLIM_UNFINISHED;
    c->has_begun = true;
}

void job_init(job *j, const service *s)
{
    *j = (job){
        .service = s,
        .tokenizer = glim_describe(s->engine)->tokenizer,
        .created = time(NULL),
        .request = glim_request_defaults(s->engine),
        .n_samples = 1,
        .names = {"prompt", "max_tokens", "stop"},
        .shows_reasoning = true,
        .prompt_logprobs = GLIM_NO_LOGPROBS,
    };
    uint64_t bits[2];
    draw_random_bytes(bits, sizeof bits);
    snprintf(j->id, sizeof j->id, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
}

void job_free(job *j)
{
    for (size_t i = 0; i < j->n_choices; i++) {
        output_free(&j->choices[i].unsent);
        parser_free(&j->choices[i].parser);
    }
    for (size_t i = 0; i < j->n_prompts; i++)
        token_list_free(&j->prompts[i]);
    token_list_free(&j->stop_token_ids);
    for (size_t i = 0; i < j->request.n_pictures; i++)
        glim_picture_release(j->pictures[i].picture);
    free(j->pictures);
    free(j->choices);
    free(j->prompts);
    free(j->stop);
    free(j->tickets);
    free(j->logit_bias);
    grammar_release(j->request.grammar);
    json_object_put(j->parsing.tools);
    json_object_put(j->namespaces);
    buffer_free(&j->settings);
    buffer_free(&j->object_head);
}

token_list *job_add_prompt(job *j)
{
    j->prompts = xrealloc(j->prompts, j->n_prompts + 1, sizeof *j->prompts);
    j->prompts[j->n_prompts] = (token_list){0};
    return &j->prompts[j->n_prompts++];
}

void job_bias_token(job *j, int32_t id, float bias)
{
    glim_request *r = &j->request;
    size_t at = 0;
    while (at < r->n_logit_bias && j->logit_bias[at].id != id)
        at++;
    if (at == r->n_logit_bias)
        r->logit_bias = j->logit_bias = xrealloc(j->logit_bias, ++r->n_logit_bias, sizeof *j->logit_bias);
    j->logit_bias[at] = (glim_logit_bias){id, bias};
}

/* What the dialect calls a member of the engine's request. */
static const char *field_name(const job *j, const char *member)
{
    const char *const renamed[][2] = {
        {"prompt", j->names.prompt},
        {"max_tokens", j->names.max_tokens},
        {"stop", j->names.stop},
    };
    for (size_t i = 0; member && i < COUNT_OF(renamed); i++)
        if (strcmp(member, renamed[i][0]) == 0)
            return renamed[i][1];
    return member;
}

static bool validate_prompts(const job *j, refusal *why)
{
    for (size_t i = 0; i < j->n_prompts; i++) {
        glim_request request = job_request(j, &(choice){.prompt = &j->prompts[i]});
        glim_error cause = {0};
        if (!glim_validate(j->service->engine, &request, &cause)) {
            why->param = field_name(j, cause.field);
            fail(&why->cause, "%s", cause.message);
            return j->n_prompts > 1 && error_prefix(&why->cause, "prompt[%zu]", i);
        }
    }
    return true;
}

bool job_lay_out(job *j, refusal *why)
{
    if (!validate_prompts(j, why))
        return false;
    error *err = &why->cause;
    why->param = j->n_samples > 1 ? "n" : j->names.prompt;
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
    for (size_t i = 0; i < n_choices; i++) {
        j->choices[i] = (choice){.index = i, .prompt = &j->prompts[i / n_samples]};
        if (j->parsing.tokenizer)
            j->choices[i].parser = parser_new(&j->parsing);
    }
    return true;
}

glim_request job_request(const job *j, const choice *c)
{
    glim_request request = j->request;
    request.prompt = c->prompt->ids;
    request.n_prompt = c->prompt->count;
    request.stop_token_ids = j->stop_token_ids.ids;
    request.n_stop_token_ids = j->stop_token_ids.count;
    const reply_format *format = &j->service->format;
    request.starts_in_reasoning = thought_after(format, j->tokenizer, c->prompt) == THOUGHT_OPEN;
    if (request.starts_in_reasoning)
        request.reasoning_end_id = format->ids[TAG_THINK_END];
    else
        request.thinking_token_budget = GLIM_NO_BUDGET;
    /* The parser takes a call for the end of the thought, and the engine must agree. */
    if (j->parsing.tools)
        request.answer_start_id = format->ids[TAG_CALL];
    if (c->index < j->n_tickets && j->tickets[c->index].n_sources > 0)
        request.ticket = &j->tickets[c->index];
    /* Samples of one prompt must differ. */
    request.seed += c->index % (size_t)j->n_samples;
    return request;
}

usage choice_usage(const choice *c)
{
    return (usage){c->prompt->count, c->n_generated, c->n_cached, c->parser.reply.n_reasoning_tokens};
}

usage job_usage(const job *j)
{
    usage total = {0};
    for (size_t i = 0; i < j->n_prompts; i++)
        total.prompt_tokens += j->prompts[i].count;
    for (size_t i = 0; i < j->n_choices; i++) {
        usage own = choice_usage(&j->choices[i]);
        total.completion_tokens += own.completion_tokens;
        total.reasoning_tokens += own.reasoning_tokens;
        if (i % (size_t)j->n_samples == 0)
            total.cached_tokens += own.cached_tokens;
    }
    return total;
}

void job_write_block_id(buffer *out, const char *prefix, const job *j, const choice *c, size_t block)
{
    /* OpenAI takes back ids of at most 40 characters. */
    buffer_printf(out, "\"%s_%.20s_%zu_%zu\"", prefix, j->id, c->index, block);
}
