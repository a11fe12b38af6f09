/* Writes JSON byte for byte as Python's json.dumps does, because chat templates put it into prompts. */
#include "base/json.h"

#include "base/common.h"
#include "base/utf8.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void write_escape(buffer *out, int32_t character)
{
    static const char meanings[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *meaning = character < 0x80 ? memchr(meanings, character, sizeof meanings - 1) : NULL;
    if (meaning)
        buffer_append(out, (char[]){'\\', letters[meaning - meanings]}, 2);
    else if (character < 0x10000)
        buffer_printf(out, "\\u%04x", character);
    else
        buffer_printf(out, "\\u%04x\\u%04x", 0xD800 + ((character - 0x10000) >> 10),
                      0xDC00 + (character & 0x3FF));
}

static void write_string(buffer *out, span text, bool ensure_ascii)
{
    buffer_append_byte(out, '"');
    size_t written = 0;
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        int32_t character = utf8_next(text, &at);
        if (character >= ' ' && character != '"' && character != '\\' && (character <= '~' || !ensure_ascii))
            continue;
        buffer_append(out, text.data + written, start - written);
        written = at;
        if (character < 0 && !ensure_ascii)
            utf8_append(out, UTF8_REPLACEMENT);
        else
            write_escape(out, character < 0 ? UTF8_REPLACEMENT : character);
    }
    if (written < text.length)
        buffer_append(out, text.data + written, text.length - written);
    buffer_append_byte(out, '"');
}

void json_write_string(buffer *out, span text)
{
    write_string(out, text, false);
}

typedef struct {
    uint64_t digits;
    int exponent; /* of the last digit */
} decimal;

static bool reads_back(decimal d, double value)
{
    char text[40];
    snprintf(text, sizeof text, "%" PRIu64 "e%d", d.digits, d.exponent);
    return strtod(text, NULL) == value;
}

static decimal round_to_digits(double value, int n_digits)
{
    char text[40];
    snprintf(text, sizeof text, "%.*e", n_digits - 1, value);
    decimal d = {0};
    const char *c = text;
    for (; *c != 'e'; c++)
        if (*c != '.')
            d.digits = d.digits * 10 + (uint64_t)(*c - '0');
    d.exponent = (int)strtol(c + 1, NULL, 10) - (n_digits - 1);
    return d;
}

static decimal shortest_decimal(double positive)
{
    /* A normal double preserves any 15 decimal digits, so if fewer are enough, the rest come out as zeros. */
    decimal d = {0};
    for (int n_digits = isnormal(positive) ? 15 : 1; n_digits <= 17; n_digits++) {
        d = round_to_digits(positive, n_digits);
        if (reads_back(d, positive))
            break;
        /* At a power of two, doubles are twice as far apart above as below, so the next decimal up may read
         * back. */
        d.digits++;
        if (reads_back(d, positive))
            break;
    }
    for (; d.digits != 0 && d.digits % 10 == 0; d.exponent++)
        d.digits /= 10;
    return d;
}

void json_write_double(buffer *out, double value)
{
    if (!isfinite(value)) {
        buffer_append_text(out, "null");
        return;
    }
    if (signbit(value))
        buffer_append_byte(out, '-');
    static const char zeros[] = "0000000000000000";
    decimal d = shortest_decimal(fabs(value));
    char digits[24];
    int n_digits = snprintf(digits, sizeof digits, "%" PRIu64, d.digits);
    int n_whole = n_digits + d.exponent;
    if (n_whole > 16 || n_whole < -3)
        buffer_printf(out, "%c%s%se%+03d", digits[0], n_digits > 1 ? "." : "", digits + 1, n_whole - 1);
    else if (n_whole <= 0)
        buffer_printf(out, "0.%.*s%s", -n_whole, zeros, digits);
    else if (n_whole >= n_digits)
        buffer_printf(out, "%s%.*s.0", digits, d.exponent, zeros);
    else
        buffer_printf(out, "%.*s.%s", n_whole, digits, digits + n_whole);
}

static void write_value(buffer *out, const json_object *value, const json_style *style, int depth);

static void start_line(buffer *out, const json_style *style, int depth)
{
    if (!style->indent)
        return;
    buffer_append_byte(out, '\n');
    for (int i = 0; i < depth; i++)
        buffer_append_text(out, style->indent);
}

static void start_item(buffer *out, const json_style *style, size_t index, int depth)
{
    if (index > 0)
        buffer_append_text(out, style->item_separator ? style->item_separator : ",");
    start_line(out, style, depth);
}

static void write_array(buffer *out, const json_object *array, const json_style *style, int depth)
{
    size_t count = json_object_array_length(array);
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < count; i++) {
        start_item(out, style, i, depth + 1);
        write_value(out, json_object_array_get_idx(array, i), style, depth + 1);
    }
    if (count > 0)
        start_line(out, style, depth);
    buffer_append_byte(out, ']');
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void write_object(buffer *out, const json_object *object, const json_style *style, int depth)
{
    const char **keys = xcalloc((size_t)json_object_object_length(object), sizeof *keys);
    size_t count = 0;
    for (struct lh_entry *entry = json_object_get_object(object)->head; entry; entry = entry->next)
        keys[count++] = entry->k;
    if (style->sort_keys)
        qsort(keys, count, sizeof *keys, compare_keys);

    buffer_append_byte(out, '{');
    for (size_t i = 0; i < count; i++) {
        start_item(out, style, i, depth + 1);
        write_string(out, span_of(keys[i]), style->ensure_ascii);
        buffer_append_text(out, style->key_separator ? style->key_separator : ":");
        write_value(out, json_field(object, keys[i]), style, depth + 1);
    }
    if (count > 0)
        start_line(out, style, depth);
    buffer_append_byte(out, '}');
    free(keys);
}

static void write_value(buffer *out, const json_object *value, const json_style *style, int depth)
{
    switch (json_object_get_type(value)) {
    case json_type_null:
        buffer_append_text(out, "null");
        break;
    case json_type_boolean:
        buffer_append_text(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_int:
        buffer_printf(out, "%" PRId64, json_object_get_int64(value));
        break;
    case json_type_double: {
        const char *spelling = json_object_get_userdata((json_object *)value);
        if (spelling)
            buffer_append_text(out, spelling);
        else
            json_write_double(out, json_object_get_double(value));
        break;
    }
    case json_type_string:
        write_string(out, json_span(value), style->ensure_ascii);
        break;
    case json_type_array:
        write_array(out, value, style, depth);
        break;
    case json_type_object:
        write_object(out, value, style, depth);
        break;
    }
}

void json_write(buffer *out, const json_object *value, const json_style *style)
{
    write_value(out, value, style ? style : &(json_style){0}, 0);
}
