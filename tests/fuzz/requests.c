/* Requests in each dialect, and the model's output on its way to a reply, with tiny-flash's tokenizer and
 * template. */
#include "base/common.h"
#include "engine/engine.h"
#include "engine/request/output_text.h"
#include "fuzz/targets.h"
#include "server/api/dialect.h"
#include "server/api/kv_transfer_params.h"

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
    glim_engine *engine = engine_lead(&options, &(deployment){.handovers.is_consumer = true}, &err);
    chat_template *template = chat_template_open(MODEL, &(chat_options){0}, &err);
    INVARIANT(engine && template &&
              service_open(&s, engine, template,
                           &(server_options){.model_id = "m", .max_logprobs = GLIM_MAX_LOGPROBS}, &err));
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
static void answer(const dialect *d, generation_request *gen, span text, buffer *out)
{
    error err;
    token_list tokens = {0};
    tokenizer_encode(gen->tokenizer, text, &tokens, &err);
    for (choice *c = gen->choices; c < gen->choices + gen->n_choices; c++) {
        glim_request asked = generation_engine_request(gen, c);
        output_text written;
        output_text_init(&written, gen->tokenizer, &asked);
        for (size_t i = 0, is_last = 0; !is_last; i++) {
            int32_t n_added = i < tokens.count ? output_text_push(&written, tokens.ids[i], true) : 0;
            is_last = i == tokens.count || written.has_ended;
            if (is_last)
                output_text_end(&written);
            glim_token token = {.id = i < tokens.count ? tokens.ids[i] : 0, .text_length = n_added};
            glim_finish finish = tokens.count % 2 ? GLIM_FINISH_STOP : GLIM_FINISH_LENGTH;
            choice_output_append(&c->unsent,
                                 &(glim_event){.tokens = &token,
                                               .n_tokens = i < tokens.count,
                                               .text = output_text_take(&written),
                                               .finish = is_last ? finish : GLIM_UNFINISHED},
                                 NULL);
            c->n_generated += i < tokens.count;
            if (gen->is_streamed || is_last)
                choice_parse(c);
            if (gen->is_streamed) {
                d->write_update(out, gen, c);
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
    api_error why = {.status = 400};
    buffer out = {0};
    generation_request gen;
    generation_request_init(&gen, the_service());
    json_object *parsed = json_parse_object(body, &why.cause);
    if (!parsed || !d->read(&gen, parsed, &why) ||
        (d->write_update &&
         !(kv_transfer_params_read(&gen, parsed, &why) && generation_create_choices(&gen, &why)))) {
        d->write_error(&out, &why);
        expect_json(&out);
    } else if (gen.n_choices <= FEW_CHOICES && gen.request.prompt_logprobs == GLIM_NO_LOGPROBS) {
        if (d->write_update)
            answer(d, &gen, generated, &out);
        if (gen.is_streamed) {
            d->write_stream_end(&out, &gen, NULL);
        } else {
            d->write_reply(&out, &gen);
            expect_json(&out);
        }
    }
    buffer_free(&out);
    generation_request_free(&gen);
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
