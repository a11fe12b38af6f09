/* Requests in each dialect, and the model's output on its way to a reply, with tiny-flash's tokenizer and
 * template. */
#include "base/common.h"
#include "engine/engine.h"
#include "engine/output_text.h"
#include "fuzz/targets.h"
#include "server/dialect.h"
#include "server/handovers.h"

static const dialect *const dialects[] = {&openai_chat,        &anthropic_messages,     &openai_responses,
                                          &openai_completions, &anthropic_count_tokens, &vllm_tokenize,
                                          &vllm_detokenize};

/* It has no allowed hosts, so no input makes it fetch anything. */
static const service *the_service(void)
{
    static const char MODEL[] = "tiny/tiny-flash";
    static service s;
    if (s.engine)
        return &s;
    error err;
    glim_options options = {MODEL, .device = GLIM_DEVICE_CPU, .max_model_len = 2048, .max_num_seqs = 1};
    glim_engine *engine = engine_lead(&options, &(deployment){.handovers.takes = true}, &err);
    chat_template *template = chat_template_open(MODEL, &(chat_options){0}, &err);
    INVARIANT(engine && template &&
              service_open(&s, engine, template, &(server_options){.model_id = "m"}, &err));
    return &s;
}

static void expect_json(const buffer *text)
{
    error err;
    json_object *parsed = json_parse_object(buffer_span(text), &err);
    if (!parsed)
        die("%s in the reply %s", err.message, text->data);
    json_object_put(parsed);
}

/* As if the model had written the text, a token at a time. */
static void answer(const dialect *d, job *j, span text, buffer *out)
{
    error err;
    token_list tokens = {0};
    tokenizer_encode(j->tokenizer, text, &tokens, &err);
    for (choice *c = j->choices; c < j->choices + j->n_choices; c++) {
        glim_request asked = job_request(j, c);
        output_text written;
        output_text_init(&written, j->tokenizer, &asked);
        for (size_t i = 0, is_last = 0; !is_last; i++) {
            is_last = i == tokens.count || output_text_push(&written, tokens.ids[i], true);
            if (is_last)
                output_text_end(&written);
            glim_token token = {.id = i < tokens.count ? tokens.ids[i] : 0};
            glim_finish finish = tokens.count % 2 ? GLIM_FINISH_STOP : GLIM_FINISH_LENGTH;
            output_append(&c->unsent, &(glim_event){.tokens = &token,
                                                    .n_tokens = i < tokens.count,
                                                    .text = output_text_take(&written),
                                                    .finish = is_last ? finish : GLIM_UNFINISHED});
            c->n_generated += i < tokens.count;
            if (j->is_streamed || is_last)
                choice_parse(c);
            if (j->is_streamed) {
                d->write_update(out, j, c);
                choice_mark_sent(c);
            }
        }
        output_text_destroy(&written);
    }
    token_list_free(&tokens);
}

static void serve(const dialect *d, span body, span generated)
{
    const size_t FEW_CHOICES = 8;
    refusal why = {.status = 400};
    buffer out = {0};
    job j;
    job_init(&j, the_service());
    json_object *parsed = json_parse_object(body, &why.cause);
    if (!parsed || !d->read(&j, parsed, &why) ||
        (d->write_update && !(handovers_read(&j, parsed, &why) && job_lay_out(&j, &why)))) {
        d->write_error(&out, &why);
        expect_json(&out);
    } else if (j.n_choices <= FEW_CHOICES && j.request.prompt_logprobs == GLIM_NO_LOGPROBS) {
        if (d->write_update)
            answer(d, &j, generated, &out);
        if (j.is_streamed) {
            d->write_stream_end(&out, &j, NULL);
        } else {
            d->write_reply(&out, &j);
            expect_json(&out);
        }
    }
    buffer_free(&out);
    job_free(&j);
    json_object_put(parsed);
}

/* The first byte picks the dialect. */
void fuzz_request(span input)
{
    if (input.length > 0)
        serve(dialects[(uint8_t)input.data[0] % COUNT_OF(dialects)], (span){input.data + 1, input.length - 1},
              span_of("a</think>b<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>"));
}

#define SCHEMA                                                                                               \
    "{\"properties\": {\"s\": {\"type\": \"string\"}, \"n\": {\"type\": [\"number\", \"null\"]}, \"o\": "    \
    "{\"type\": \"object\"}}}"
#define MESSAGES "[{\"role\": \"user\", \"content\": \"a\"}]"

void fuzz_output(span input)
{
    static const char *const bodies[] = {
        "\"messages\": " MESSAGES
        ", \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": " SCHEMA
        "}}]",
        "\"messages\": " MESSAGES
        ", \"max_tokens\": 9, \"tools\": [{\"name\": \"f\", \"input_schema\": " SCHEMA "}]",
        "\"input\": \"a\", \"tools\": [{\"type\": \"function\", \"name\": \"f\", \"parameters\": " SCHEMA
        "}]",
    };
    for (size_t i = 0; i < 2 * COUNT_OF(bodies); i++) {
        buffer body = {0};
        buffer_printf(&body, "{%s, \"model\": \"m\", \"stream\": %s}", bodies[i / 2],
                      i % 2 ? "true" : "false");
        serve(dialects[i / 2], buffer_span(&body), input);
        buffer_free(&body);
    }
}
