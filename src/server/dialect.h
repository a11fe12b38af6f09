/* An API dialect: how a job is read from a request's body, and how its results are written.
 * A dialect knows nothing of sockets or threads. The writers append. */
#pragma once

#include "server/job.h"

typedef struct {
    /* The body outlives the job's submission. `why` starts with the status 400. */
    bool (*read)(job *j, json_object *body, refusal *why);

    /* The body of a reply that is not streamed. */
    void (*write_reply)(buffer *out, job *j);
    void (*write_error)(buffer *out, const refusal *why);

    /* The events for a choice's unsent output. A dialect without these only reads, and generates nothing. */
    void (*write_update)(buffer *out, job *j, choice *c);
    /* The events that end a stream, early if `why` is not null. */
    void (*write_stream_end)(buffer *out, job *j, const refusal *why);
} dialect;

extern const dialect openai_completions, openai_chat, openai_responses;
extern const dialect anthropic_messages, anthropic_count_tokens;
extern const dialect vllm_tokenize, vllm_detokenize;
