/* Decides what the tags of a tool call mean, when one of them may be missing, wrong, or quoted in a value.
 *
 * These functions change nothing but the markup's `needs_more`, and their results count only if that stays
 * clear. Positions are tag numbers. `next` is always the first tag that the recognised construct does not
 * include. */
#pragma once

#include "chat/parser.h"

/* The beginning of a call. */
typedef struct {
    bool is_found;
    span name;
    span
        key; /* if the first <arg_key> is missing, the key that was joined to the name; otherwise null data */
    size_t next;
} call_start;

/* Whether tag i opens a call. A tag other than <tool_call> does so only before the name of a listed tool. */
call_start syntax_find_call(reply_parser *p, size_t i);
/* Whether gap i ends with the name of a listed tool, whose call has no opening tag. */
call_start syntax_find_unopened_call(reply_parser *p, size_t i, bool starts_block);

/* What follows a call's name or one of its values. */
typedef struct {
    enum { NEXT_UNREADABLE, NEXT_ARGUMENT, NEXT_CALL_END, NEXT_CUT_OFF } kind;
    bool is_certain; /* it is too specific to be a chance quotation at the end of a value */
    span key;
    size_t next;
} call_continuation;

/* Reads from tag i. With `skips_gap`, gap i has been read already, as a name or a value. */
call_continuation syntax_find_continuation(reply_parser *p, size_t i, bool skips_gap);

/* The meaning of a tag inside a value. */
typedef enum {
    VALUE_QUOTES_TAG,
    VALUE_IGNORES_TAG,
    VALUE_ENDS_WITH_TAG,   /* it is </arg_value>, or stands in its place */
    VALUE_ENDS_BEFORE_TAG, /* </arg_value> is missing */
} value_tag_role;

value_tag_role syntax_classify_value_tag(reply_parser *p, size_t i);

/* Whether the text is the beginning of a listed tool's name. */
bool syntax_may_be_tool_name(const reply_parser *p, span text);
/* Replaces `out` by the key without any NUL, which no key in a request may hold. */
void syntax_clean_key(buffer *out, span key);
