#include "chat/argument_repair.h"

static json_object *parse_object(span text)
{
    error ignored;
    return json_parse_object(text, &ignored);
}

/* Parses the first `length` bytes of the text, followed by `ending`. */
static json_object *parse_with_ending(span text, size_t length, span ending)
{
    buffer whole = {0};
    buffer_append(&whole, text.data, length);
    buffer_append(&whole, ending.data, ending.length);
    json_object *object = parse_object(buffer_span(&whole));
    buffer_free(&whole);
    return object;
}

/* Closes the open string and brackets. If that is not JSON, drops the last argument. Null if neither works.
 */
static json_object *close_truncated(span text)
{
    /* A stack that grows downwards, so that it reads as the text that would close everything. */
    char closers[JSON_MAX_DEPTH + 1], *const bottom = closers + sizeof closers, *top = bottom;
    size_t last_comma = 0, length = text.length;
    for (size_t i = 0; i < text.length && top > closers; i++) {
        char byte = text.data[i];
        bool is_in_string = top < bottom && *top == '"';
        if (is_in_string && byte == '\\') {
            size_t escape_bytes = i + 1 < text.length && text.data[i + 1] == 'u' ? 6 : 2;
            if (i + escape_bytes > text.length)
                length = i;
            i += escape_bytes - 1;
        } else if (top < bottom && byte == *top) {
            top++;
        } else if (!is_in_string && (byte == '"' || byte == '[' || byte == '{')) {
            *--top = byte == '[' ? ']' : byte == '{' ? '}' : '"';
        } else if (!is_in_string && byte == ',' && top + 1 == bottom) {
            last_comma = i;
        }
    }
    if (top == bottom)
        return NULL;
    json_object *object = parse_with_ending(text, length, (span){top, (size_t)(bottom - top)});
    return object ? object : parse_with_ending(text, last_comma, span_of("}"));
}

json_object *arguments_as_object(json_object *arguments, bool *is_repaired)
{
    *is_repaired = false;
    if (!arguments || json_is_text(arguments, "") || json_is_text(arguments, "null"))
        return json_object_new_object();
    if (json_object_is_type(arguments, json_type_object))
        return json_object_get(arguments);
    json_object *object = parse_object(json_span(arguments));
    if (object)
        return object;
    *is_repaired = true;
    object = close_truncated(json_span(arguments));
    if (!object) {
        object = json_object_new_object();
        json_object_object_add(object, "arguments", json_object_get(arguments));
    }
    return object;
}
