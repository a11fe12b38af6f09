/* The tokens with which a model marks its reasoning and its tool calls. */
#pragma once

#include "text/tokenizer.h"

typedef enum {
    TAG_THINK,
    TAG_THINK_END,
    TAG_CALL,
    TAG_CALL_END,
    TAG_KEY,
    TAG_KEY_END,
    TAG_VALUE,
    TAG_VALUE_END,
    N_TAGS,
} reply_tag;

/* A zeroed format has no tags, so all output is text. */
typedef struct {
    bool has_thinking, has_calls;
    int32_t ids[N_TAGS]; /* -1 for a tag that the vocabulary lacks */
} reply_format;

const char *reply_tag_text(reply_tag tag);

/* Enables reasoning and tool calls if the vocabulary has all of their tags. */
reply_format reply_format_from_vocabulary(const tokenizer *t);
