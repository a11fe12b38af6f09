#include "server/request/generation_request.h"

#include "base/common.h"
#include "base/work_monitor.h"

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

void choice_output_append(choice_output *o, const glim_event *event, glim_token *prompt_scores)
{
    if (prompt_scores) {
        INVARIANT(!o->prompt_scores.items);
        o->prompt_scores = (scored_tokens){
            .items = prompt_scores, .count = event->n_prompt_scores, .capacity = event->n_prompt_scores};
    }
    append_tokens(&o->tokens, event->tokens, event->n_tokens);
    buffer_append(&o->text, event->text.data, event->text.length);
    buffer_append(&o->stop_string, event->stop_string.data, event->stop_string.length);
    o->finish = event->finish;
    if (event->ticket)
        o->ticket = memcpy(xmalloc(sizeof *o->ticket), event->ticket, sizeof *o->ticket);
    o->n_cached = (size_t)event->n_cached_tokens;
}

bool choice_output_is_empty(const choice_output *o)
{
    return !o->prompt_scores.count && !o->tokens.count && !o->text.length && o->finish == GLIM_UNFINISHED;
}

void choice_output_free(choice_output *o)
{
    free_large(o->prompt_scores.items);
    free_large(o->tokens.items);
    free(o->ticket);
    buffer_free(&o->text);
    buffer_free(&o->stop_string);
}

void choice_parse(choice *c)
{
    const choice_output *o = &c->unsent;
    if (!c->parser.config)
        return;
    for (size_t i = 0; i < o->tokens.count; i++)
        reply_parser_add_token(&c->parser, o->tokens.items[i].id, o->tokens.items[i].text_length);
    reply_parser_add_text(&c->parser, buffer_span(&o->text));
    if (o->finish != GLIM_UNFINISHED)
        reply_parser_finish(&c->parser, o->finish != GLIM_FINISH_STOP || o->stop_string.length > 0);
}

/* A stream reuses the memory for its next few tokens, but does not keep what a burst needed. */
static void clear_tokens(scored_tokens *list)
{
    const size_t MAX_KEPT_TOKENS = 16;
    list->count = 0;
    if (list->capacity > MAX_KEPT_TOKENS) {
        free(list->items);
        *list = (scored_tokens){0};
    }
}

void choice_mark_sent(choice *c)
{
    choice_output *o = &c->unsent;
    clear_tokens(&o->prompt_scores);
    clear_tokens(&o->tokens);
    buffer_truncate(&o->text, 0);
    o->finish = GLIM_UNFINISHED;
    c->has_begun = true;
}

void generation_request_init(generation_request *gen, const service *s)
{
    *gen = (generation_request){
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
    os_random_bytes(bits, sizeof bits);
    snprintf(gen->id, sizeof gen->id, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
    gen->request_id = gen->id;
}

void generation_request_free(generation_request *gen)
{
    for (size_t i = 0; i < gen->n_choices; i++) {
        choice_output_free(&gen->choices[i].unsent);
        reply_parser_free(&gen->choices[i].parser);
    }
    for (size_t i = 0; i < gen->n_prompts; i++)
        token_list_free(&gen->prompts[i]);
    token_list_free(&gen->stop_token_ids);
    token_list_free(&gen->allowed_token_ids);
    token_list_free(&gen->logprob_token_ids);
    for (size_t i = 0; i < gen->request.n_pictures; i++)
        glim_picture_release(gen->images[i].picture);
    free(gen->images);
    free(gen->choices);
    free(gen->prompts);
    free(gen->stop);
    free(gen->tickets);
    free(gen->logit_bias);
    grammar_release(gen->request.grammar);
    json_object_put(gen->parsing.tools);
    json_object_put(gen->tool_info);
    buffer_free(&gen->settings);
    buffer_free(&gen->object_head);
}

token_list *generation_add_prompt(generation_request *gen)
{
    gen->prompts = xrealloc(gen->prompts, gen->n_prompts + 1, sizeof *gen->prompts);
    gen->prompts[gen->n_prompts] = (token_list){0};
    return &gen->prompts[gen->n_prompts++];
}

void generation_bias_token(generation_request *gen, int32_t id, float bias)
{
    glim_request *r = &gen->request;
    size_t at = 0;
    while (at < r->n_logit_bias && gen->logit_bias[at].id != id)
        at++;
    if (at == r->n_logit_bias)
        r->logit_bias = gen->logit_bias =
            xrealloc(gen->logit_bias, ++r->n_logit_bias, sizeof *gen->logit_bias);
    gen->logit_bias[at] = (glim_logit_bias){id, bias};
}

/* What the dialect calls a member of the engine's request. */
static const char *field_name(const generation_request *gen, const char *member)
{
    const char *const renamed[][2] = {
        {"prompt", gen->names.prompt},
        {"max_tokens", gen->names.max_tokens},
        {"stop", gen->names.stop},
    };
    for (size_t i = 0; member && i < COUNT_OF(renamed); i++)
        if (strcmp(member, renamed[i][0]) == 0)
            return renamed[i][1];
    return member;
}

static bool validate_prompts(const generation_request *gen, api_error *why)
{
    for (size_t i = 0; i < gen->n_prompts; i++) {
        glim_request request = generation_engine_request(gen, &(choice){.prompt = &gen->prompts[i]});
        glim_error cause = {0};
        if (!work_checkpoint(&why->cause))
            return false;
        if (!glim_validate(gen->service->engine, &request, &cause)) {
            why->param = field_name(gen, cause.field);
            fail(&why->cause, "%s", cause.message);
            return gen->n_prompts > 1 && error_prefix(&why->cause, "prompt[%zu]", i);
        }
    }
    return true;
}

bool generation_create_choices(generation_request *gen, api_error *why)
{
    if (!validate_prompts(gen, why))
        return false;
    error *err = &why->cause;
    why->param = gen->n_samples > 1 ? "n" : gen->names.prompt;
    size_t n_samples = (size_t)gen->n_samples, n_choices = gen->n_prompts * n_samples;
    size_t n_tokens = generation_usage(gen).prompt_tokens * n_samples;
    if (n_choices > REQUEST_MAX_CHOICES)
        return fail(err, "n times the number of prompts is %zu, above the limit of %d", n_choices,
                    REQUEST_MAX_CHOICES);
    if (n_tokens > REQUEST_MAX_PROMPT_TOKENS)
        return fail(err, "n times the prompts' tokens is %zu, above the limit of %d", n_tokens,
                    REQUEST_MAX_PROMPT_TOKENS);
    gen->choices = xcalloc(n_choices, sizeof *gen->choices);
    gen->n_choices = n_choices;
    for (size_t i = 0; i < n_choices; i++) {
        gen->choices[i] = (choice){.index = i, .prompt = &gen->prompts[i / n_samples]};
        if (gen->parsing.tokenizer)
            gen->choices[i].parser = reply_parser_new(&gen->parsing);
    }
    return true;
}

glim_request generation_engine_request(const generation_request *gen, const choice *c)
{
    glim_request request = gen->request;
    request.prompt = c->prompt->ids;
    request.n_prompt = c->prompt->count;
    request.stop_token_ids = gen->stop_token_ids.ids;
    request.n_stop_token_ids = gen->stop_token_ids.count;
    const reply_format *format = &gen->service->format;
    request.starts_in_reasoning =
        reasoning_state_after_prompt(format, gen->tokenizer, c->prompt) == REASONING_OPEN;
    if (request.starts_in_reasoning)
        request.reasoning_end_id = format->ids[TAG_THINK_END];
    else
        request.thinking_token_budget = GLIM_NO_BUDGET;
    /* The model may make a call without closing its reasoning, and a budget must not cut that call. */
    if (gen->parsing.tools)
        request.answer_start_id = format->ids[TAG_CALL];
    if (c->index < gen->n_tickets && gen->tickets[c->index].n_sources > 0)
        request.ticket = &gen->tickets[c->index];
    /* Samples of one prompt must differ. */
    request.seed += c->index % (size_t)gen->n_samples;
    return request;
}

usage choice_usage(const choice *c)
{
    return (usage){c->prompt->count, c->n_generated, c->n_cached, c->parser.reply.n_reasoning_tokens};
}

usage generation_usage(const generation_request *gen)
{
    usage total = {0};
    for (size_t i = 0; i < gen->n_prompts; i++)
        total.prompt_tokens += gen->prompts[i].count;
    for (size_t i = 0; i < gen->n_choices; i++) {
        usage own = choice_usage(&gen->choices[i]);
        total.completion_tokens += own.completion_tokens;
        total.reasoning_tokens += own.reasoning_tokens;
        if (i % (size_t)gen->n_samples == 0)
            total.cached_tokens += own.cached_tokens;
    }
    return total;
}

void generation_write_block_id(buffer *out, const char *prefix, const generation_request *gen,
                               const choice *c, size_t block)
{
    /* OpenAI's API accepts ids of at most 40 characters when a client replays them. */
    buffer_printf(out, "\"%s_%.20s_%zu_%zu\"", prefix, gen->id, c->index, block);
}
