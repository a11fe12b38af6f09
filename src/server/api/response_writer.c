#include "server/api/response_writer.h"

#include "base/json.h"

void response_write_text_field(buffer *out, const char *opening, span text)
{
    buffer_append_text(out, opening);
    json_write_string(out, text);
}

/* For a long prompt, printf would take longer than tokenising it did. */
static void write_id(buffer *out, bool follows_another, uint32_t id)
{
    char text[sizeof ",4294967295"], *end = text + sizeof text, *start = end;
    do {
        *--start = (char)('0' + id % 10);
        id /= 10;
    } while (id > 0);
    if (follows_another)
        *--start = ',';
    buffer_append(out, start, (size_t)(end - start));
}

void response_write_ids_field(buffer *out, const char *opening, const token_list *ids)
{
    buffer_printf(out, "%s[", opening);
    for (size_t i = 0; i < ids->count; i++)
        write_id(out, i > 0, (uint32_t)ids->ids[i]);
    buffer_append_byte(out, ']');
}

void response_open_event(buffer *out, const char *type, const char *number_key, size_t number)
{
    buffer_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
    if (number_key)
        buffer_printf(out, ",\"%s\":%zu", number_key, number);
}

void response_close_event(buffer *out)
{
    buffer_append_text(out, "}\n\n");
}
