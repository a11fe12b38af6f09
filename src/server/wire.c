#include "server/wire.h"

#include "base/json.h"

void write_text_field(buffer *out, const char *opening, span text)
{
    buffer_append_text(out, opening);
    json_write_string(out, text);
}

void write_ids_field(buffer *out, const char *opening, const token_list *ids)
{
    buffer_printf(out, "%s[", opening);
    for (size_t i = 0; i < ids->count; i++)
        buffer_printf(out, "%s%d", i ? "," : "", ids->ids[i]);
    buffer_append_byte(out, ']');
}

void open_event(buffer *out, const char *type, const char *number_key, size_t number)
{
    buffer_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
    if (number_key)
        buffer_printf(out, ",\"%s\":%zu", number_key, number);
}

void close_event(buffer *out)
{
    buffer_append_text(out, "}\n\n");
}
