#include "text/reply_format.h"

const char *reply_tag_text(reply_tag tag)
{
    static const char *const spellings[N_TAGS] = {
        "<think>",   "</think>",   "<tool_call>", "</tool_call>",
        "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>",
    };
    return spellings[tag];
}

reply_format reply_format_from_vocabulary(const tokenizer *t)
{
    reply_format format = {.has_thinking = true, .has_calls = true};
    for (reply_tag tag = 0; tag < N_TAGS; tag++) {
        format.ids[tag] = tokenizer_find(t, span_of(reply_tag_text(tag)));
        if (format.ids[tag] < 0)
            *(tag < TAG_CALL ? &format.has_thinking : &format.has_calls) = false;
    }
    return format;
}
