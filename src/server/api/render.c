/* vLLM's /render routes. They answer a generation request with the tokens that the engine would get for it,
 * so that a router can look the prompt up among the KV events. */
#include "model/vision/image.h"
#include "server/api/dialect.h"
#include "server/api/openai.h"
#include "server/api/response_writer.h"

/* The hashes are those that KV events have in their extra_keys. */
static void write_features(buffer *out, const generation_request *gen)
{
    size_t n_images = gen->request.n_pictures;
    if (n_images == 0) {
        buffer_append_text(out, "null");
        return;
    }
    buffer_append_text(out, "{\"mm_hashes\":{\"image\":[");
    for (size_t i = 0; i < n_images; i++)
        buffer_printf(out, "%s\"%s\"", i ? "," : "",
                      block_hash_to_text(&gen->images[i].picture->digest).text);
    buffer_append_text(out, "]},\"mm_placeholders\":{\"image\":[");
    for (size_t i = 0; i < n_images; i++)
        buffer_printf(out, "%s{\"offset\":%d,\"length\":%d}", i ? "," : "", gen->images[i].position,
                      image_grid_tokens(gen->images[i].picture->grid));
    buffer_append_text(out, "]}}");
}

static void write_prompt(buffer *out, const generation_request *gen, const token_list *prompt)
{
    response_write_text_field(out, "{\"request_id\":", span_of(gen->id));
    response_write_text_field(out, ",\"model\":", service_name(gen->service));
    response_write_ids_field(out, ",\"token_ids\":", prompt);
    buffer_append_text(out, ",\"features\":");
    write_features(out, gen);
    buffer_append_byte(out, '}');
}

/* A router passes the client's body on as it is, so `stream` may be true. */
static bool read_as(const dialect *api, generation_request *gen, json_object *body, api_error *why)
{
    bool ok = api->read(gen, body, why);
    gen->is_streamed = false;
    return ok;
}

static bool read_chat(generation_request *gen, json_object *body, api_error *why)
{
    return read_as(&openai_chat, gen, body, why);
}

static bool read_completions(generation_request *gen, json_object *body, api_error *why)
{
    return read_as(&openai_completions, gen, body, why);
}

static bool read_messages(generation_request *gen, json_object *body, api_error *why)
{
    return read_as(&anthropic_messages, gen, body, why);
}

static bool read_responses(generation_request *gen, json_object *body, api_error *why)
{
    return read_as(&openai_responses, gen, body, why);
}

static void write_only_prompt(buffer *out, generation_request *gen)
{
    write_prompt(out, gen, gen->prompts);
}

static void write_all_prompts(buffer *out, generation_request *gen)
{
    for (size_t i = 0; i < gen->n_prompts; i++) {
        buffer_append_byte(out, i ? ',' : '[');
        write_prompt(out, gen, &gen->prompts[i]);
    }
    buffer_append_byte(out, ']');
}

const dialect vllm_render_chat = {
    .read = read_chat, .write_reply = write_only_prompt, .write_error = openai_write_error};
const dialect vllm_render_completions = {
    .read = read_completions, .write_reply = write_all_prompts, .write_error = openai_write_error};
const dialect vllm_render_messages = {
    .read = read_messages, .write_reply = write_only_prompt, .write_error = openai_write_error};
const dialect vllm_render_responses = {
    .read = read_responses, .write_reply = write_only_prompt, .write_error = openai_write_error};
