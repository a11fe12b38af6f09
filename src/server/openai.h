/* What OpenAI's completions and chat completions share, with vLLM's extensions. */
#pragma once

#include "server/turn.h"

/* Reads the model's name, sampling, stopping, streaming and constraints. */
bool openai_read_common(job *j, fields f);
/* Reads a chat's messages and tools, and the fields that shape its prompt. */
bool openai_read_chat_turn(turn *t, fields f);

/* What sets one route's replies apart. */
typedef struct {
    const char *id_prefix, *reply_object, *chunk_object;
    /* Appends the fields, each after a comma, that lie between a choice's index and its finish reason. */
    void (*write_choice)(buffer *out, const job *j, choice *c);
    bool has_one_prompt; /* whose ids and scores then go at the top level, rather than in each choice */
} openai_format;

void openai_write_reply(buffer *out, const openai_format *format, job *j);
void openai_write_update(buffer *out, const openai_format *format, job *j, choice *c);
void openai_write_stream_end(buffer *out, const openai_format *format, job *j, const refusal *why);
void openai_write_error(buffer *out, const refusal *why);
void openai_write_models(buffer *out, const service *s);

/* Replaces `name` with what a token is called beside its log-probability. */
void openai_name_token(buffer *name, const job *j, int32_t id);
void openai_write_logprob(buffer *out, float logprob);
