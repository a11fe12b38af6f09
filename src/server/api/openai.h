/* What OpenAI's completions and chat completions share, with vLLM's extensions. */
#pragma once

#include "server/api/chat_request.h"

/* Reads the model's name, sampling, stopping, streaming and constraints. */
bool openai_read_common(generation_request *gen, fields f);
/* Reads the stop strings and tokens, and which tokens the text leaves out. */
bool openai_read_stopping(generation_request *gen, fields f);
/* Call it after `logprobs` and `max_tokens` have been read. */
bool openai_read_logprob_token_ids(generation_request *gen, fields f);
/* Reads a chat's messages and tools, and the fields that shape its prompt. */
bool openai_read_chat_request(chat_request *chat, fields f);

/* How the replies of completions and of chat completions differ. */
typedef struct {
    const char *id_prefix, *reply_object, *chunk_object;
    /* Appends the fields, each after a comma, that lie between a choice's index and its finish reason. */
    void (*write_choice)(buffer *out, const generation_request *gen, choice *c);
    bool has_one_prompt; /* if so, its ids and log-probabilities are at the top level, and not in each choice
                          */
} openai_format;

void openai_write_reply(buffer *out, const openai_format *format, generation_request *gen);
void openai_write_update(buffer *out, const openai_format *format, generation_request *gen, choice *c);
void openai_write_stream_end(buffer *out, const openai_format *format, generation_request *gen,
                             const api_error *why);
void openai_write_error(buffer *out, const api_error *why);
/* Writes a comment, which every reader of server-sent events skips. */
void openai_write_keep_alive(buffer *out, generation_request *gen);
void openai_write_model(buffer *out, const service *s, span name);
void openai_write_models(buffer *out, const service *s);

/* Replaces `name` by the token's text, or by "token_id:N" if the request asked for that. */
void openai_name_token(buffer *name, const generation_request *gen, int32_t id);
void openai_write_logprob(buffer *out, float logprob);
