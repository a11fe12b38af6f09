/* vLLM's /tokenize and /detokenize. */
#include "server/dialect.h"
#include "server/generation.h"
#include "server/openai.h"
#include "server/wire.h"

static bool read_text(job *j, json_object *body, refusal *why)
{
    fields f = {body, why};
    if (!read_model(j, f) || !read_bool(f, "return_token_strs", &j->returns_token_texts))
        return false;
    if (json_field(body, "messages"))
        return read_turn(j, f, "messages", openai_read_chat_turn);
    span text;
    return need_tokenizer(j, f, "prompt") && require_string(body, "prompt", &text, blame(f, "prompt")) &&
           encode_prompt(j, f, text, job_add_prompt(j));
}

static void write_tokens(buffer *out, job *j)
{
    const token_list *ids = j->prompts;
    buffer_printf(out, "{\"count\":%zu,\"max_model_len\":%d", ids->count,
                  glim_describe(j->service->engine)->max_model_len);
    write_ids_field(out, ",\"tokens\":", ids);
    if (j->returns_token_texts) {
        buffer_append_text(out, ",\"token_strs\":[");
        for (size_t i = 0; i < ids->count; i++)
            write_text_field(out, i ? "," : "", tokenizer_bytes(j->tokenizer, ids->ids[i]));
        buffer_append_byte(out, ']');
    }
    buffer_append_byte(out, '}');
}

const dialect vllm_tokenize = {
    .read = read_text, .write_reply = write_tokens, .write_error = openai_write_error};

static bool read_tokens(job *j, json_object *body, refusal *why)
{
    fields f = {body, why};
    json_object *ids = NULL;
    return read_model(j, f) && need_tokenizer(j, f, "tokens") &&
           json_require(body, "tokens", blame(f, "tokens")) && read_array(f, "tokens", &ids) &&
           read_token_ids(f, "tokens", ids, j, job_add_prompt(j));
}

static void write_text(buffer *out, job *j)
{
    buffer text = {0};
    detokenize(j->tokenizer, j->prompts, &text);
    write_text_field(out, "{\"prompt\":", buffer_span(&text));
    buffer_append_byte(out, '}');
    buffer_free(&text);
}

const dialect vllm_detokenize = {
    .read = read_tokens, .write_reply = write_text, .write_error = openai_write_error};
