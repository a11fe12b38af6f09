/* vLLM's /tokenize and /detokenize. */
#include "base/work_monitor.h"
#include "server/api/dialect.h"
#include "server/api/generation_fields.h"
#include "server/api/openai.h"
#include "server/api/response_writer.h"
#include "text/detokenizer.h"

static bool read_text(generation_request *gen, json_object *body, api_error *why)
{
    fields f = {body, why};
    if (!generation_read_model(gen, f) || !field_read_bool(f, "return_token_strs", &gen->returns_token_texts))
        return false;
    if (json_field(body, "messages"))
        return chat_request_read(gen, f, "messages", openai_read_chat_request);
    span text;
    size_t n_added;
    return field_require_tokenizer(gen, f, "prompt") &&
           field_require_string(body, "prompt", &text, set_error_param(f, "prompt")) &&
           field_encode_prompt(gen, f, text, generation_add_prompt(gen), &n_added);
}

static void write_tokens(buffer *out, generation_request *gen)
{
    const token_list *ids = gen->prompts;
    buffer_printf(out, "{\"count\":%zu,\"max_model_len\":%d", ids->count,
                  glim_describe(gen->service->engine)->max_model_len);
    response_write_ids_field(out, ",\"tokens\":", ids);
    if (gen->returns_token_texts) {
        buffer_append_text(out, ",\"token_strs\":[");
        for (size_t i = 0; i < ids->count && work_may_continue(); i++)
            response_write_text_field(out, i ? "," : "", tokenizer_bytes(gen->tokenizer, ids->ids[i]));
        buffer_append_byte(out, ']');
    }
    buffer_append_byte(out, '}');
}

const dialect vllm_tokenize = {
    .read = read_text, .write_reply = write_tokens, .write_error = openai_write_error};

static bool read_tokens(generation_request *gen, json_object *body, api_error *why)
{
    fields f = {body, why};
    json_object *ids = NULL;
    return generation_read_model(gen, f) && field_require_tokenizer(gen, f, "tokens") &&
           json_require(body, "tokens", set_error_param(f, "tokens")) &&
           field_read_array(f, "tokens", &ids) &&
           field_read_token_ids(f, "tokens", ids, gen, generation_add_prompt(gen));
}

static void write_text(buffer *out, generation_request *gen)
{
    buffer text = {0};
    detokenize(gen->tokenizer, gen->prompts, &text);
    response_write_text_field(out, "{\"prompt\":", buffer_span(&text));
    buffer_append_byte(out, '}');
    buffer_free(&text);
}

const dialect vllm_detokenize = {
    .read = read_tokens, .write_reply = write_text, .write_error = openai_write_error};
