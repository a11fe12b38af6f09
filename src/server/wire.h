/* Pieces of replies. They are written straight into a buffer, since a tree for every token would cost the
 * HTTP thread more than all else it does. */
#pragma once

#include "text/tokenizer.h"

/* Appends `opening` as it is, and then the text as a JSON string. */
void write_text_field(buffer *out, const char *opening, span text);
/* Appends `opening` as it is, and then a JSON array. */
void write_ids_field(buffer *out, const char *opening, const token_list *ids);

/* Begins a named server-sent event, whose data is an object with that type and, unless `number_key` is null,
 * a number. More fields may follow, each after a comma. */
void open_event(buffer *out, const char *type, const char *number_key, size_t number);
void close_event(buffer *out);
