/* Helpers that write JSON and server-sent events straight into a buffer. Building a JSON tree for every token
 * would cost the HTTP thread more than everything else that it does. */
#pragma once

#include "text/tokenizer.h"

/* Appends `opening` as it is, and then the text as a JSON string. */
void response_write_text_field(buffer *out, const char *opening, span text);
/* Appends `opening` as it is, and then a JSON array. */
void response_write_ids_field(buffer *out, const char *opening, const token_list *ids);

/* Begins a named server-sent event, whose data is an object with that type and, unless `number_key` is null,
 * a number. More fields may follow, each after a comma. */
void response_open_event(buffer *out, const char *type, const char *number_key, size_t number);
void response_close_event(buffer *out);
