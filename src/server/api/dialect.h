/* An API dialect: how a generation request is read from an HTTP body, and how its results are written.
 * A dialect knows nothing of sockets or threads. The writers append. */
#pragma once

#include "server/request/generation_request.h"

typedef struct {
    /* The body lives until the request has been submitted to the engine. `why` starts with the status 400. */
    bool (*read)(generation_request *gen, json_object *body, api_error *why);

    /* The body of a reply that is not streamed. */
    void (*write_reply)(buffer *out, generation_request *gen);
    void (*write_error)(buffer *out, const api_error *why);

    /* The events for a choice's unsent output. A dialect without these only reads, and generates nothing. */
    void (*write_update)(buffer *out, generation_request *gen, choice *c);
    /* The events that end a stream. If `why` is not null, the stream ends early with that error. */
    void (*write_stream_end)(buffer *out, generation_request *gen, const api_error *why);
    /* Something that changes nothing in the reply, but tells the client that the stream is alive. */
    void (*write_keep_alive)(buffer *out, generation_request *gen);
} dialect;

extern const dialect openai_completions, openai_chat, openai_responses;
extern const dialect anthropic_messages, anthropic_count_tokens;
extern const dialect vllm_tokenize, vllm_detokenize, vllm_reset_prefix_cache;
extern const dialect vllm_render_chat, vllm_render_completions, vllm_render_messages, vllm_render_responses;
