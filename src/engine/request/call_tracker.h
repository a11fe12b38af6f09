/* Follows the tool calls that a model writes before it has closed its reasoning, for the thinking budget. The
 * budget must not cut such a call, but it must still end reasoning that only mentions <tool_call>, or that
 * drafts a call and goes on. The server's parser later decides which calls were real. */
#pragma once

#include "text/reply_format.h"

typedef enum { CALL_OUTSIDE, CALL_IN_NAME, CALL_IN_ARGUMENTS, CALL_IN_VALUE, CALL_JUST_ENDED } call_position;

/* A zeroed tracker is off, and is never inside a call. */
typedef struct {
    const tokenizer *tokenizer;
    reply_format format;
    call_position position;
    size_t n_name_bytes;
} call_tracker;

/* Borrows the tokenizer, which may be null. The tracker is off unless `opening_id` is GLM's <tool_call>. */
call_tracker call_tracker_new(const tokenizer *t, int32_t opening_id);
void call_tracker_advance(call_tracker *tracker, int32_t id);

static inline bool call_tracker_is_on(const call_tracker *tracker)
{
    return tracker->tokenizer != NULL;
}

/* Whether the output may be in a call. Directly after one it still is, since another may follow. */
static inline bool call_tracker_is_in_call(const call_tracker *tracker)
{
    return tracker->position != CALL_OUTSIDE;
}
