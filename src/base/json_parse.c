/* Reads JSON into json-c's trees. json-c's own reader is not used: even in strict mode it accepts NaN,
 * single quotes and raw newlines, and silently changes large integers, keys and surrogates. */
#include "base/json.h"

#include "base/common.h"
#include "base/utf8.h"
#include "base/work_monitor.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_FILE_BYTES = 256 << 20,
    /* The three bytes of "{}," cost a whole hash table, so a limit on the text does not bound the tree. */
    MAX_TREE_BYTES = 512 << 20,
    VALUE_BYTES = 96,
    OBJECT_BYTES = 768,
    RESERVATION_BYTES = 16 << 10, /* how much the tree grows between two calls to the work monitor */
};

typedef struct {
    span text;
    size_t at;
    size_t tree_bytes; /* an estimate */
    size_t reserved_bytes;
    size_t n_lone_surrogates;
    buffer scratch; /* a stack: the keys of the open objects, then the current string or number */
    error *err;
} reader;

static bool read_value(reader *r, int depth, json_object **value);

static bool refuse(const reader *r, const char *problem)
{
    return fail(r->err, "invalid JSON at byte %zu: %s", r->at,
                r->at < r->text.length ? problem : "the text ends too soon");
}

static char peek(const reader *r)
{
    return r->at < r->text.length ? r->text.data[r->at] : '\0';
}

static bool take(reader *r, char wanted)
{
    bool found = peek(r) == wanted;
    r->at += found;
    return found;
}

static bool take_word(reader *r, const char *word)
{
    size_t length = strlen(word);
    bool found = length <= r->text.length - r->at && memcmp(r->text.data + r->at, word, length) == 0;
    r->at += found ? length : 0;
    return found;
}

static bool take_digits(reader *r)
{
    size_t start = r->at;
    while (peek(r) >= '0' && peek(r) <= '9')
        r->at++;
    return r->at > start;
}

static void skip_space(reader *r)
{
    while (peek(r) == ' ' || peek(r) == '\n' || peek(r) == '\t' || peek(r) == '\r')
        r->at++;
}

static bool take_after_space(reader *r, char wanted)
{
    skip_space(r);
    return take(r, wanted);
}

static bool read_utf16_unit(reader *r, int32_t *unit)
{
    *unit = 0;
    for (int i = 0; i < 4; i++, r->at++) {
        int c = (uint8_t)peek(r), lower = c | 0x20;
        if (c >= '0' && c <= '9')
            *unit = *unit * 16 + c - '0';
        else if (lower >= 'a' && lower <= 'f')
            *unit = *unit * 16 + lower - 'a' + 10;
        else
            return refuse(r, "\\u needs four hexadecimal digits");
    }
    return true;
}

static bool read_escape(reader *r)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, peek(r), sizeof letters - 1);
    if (letter) {
        r->at++;
        buffer_append_byte(&r->scratch, meanings[letter - letters]);
        return true;
    }
    if (!take(r, 'u'))
        return refuse(r, "unknown escape");
    int32_t character, low = 0;
    if (!read_utf16_unit(r, &character))
        return false;
    if (character >= 0xD800 && character <= 0xDFFF) {
        size_t after_first = r->at;
        if (character < 0xDC00 && take_word(r, "\\u") && !read_utf16_unit(r, &low))
            return false;
        /* JavaScript clients send a lone surrogate when they shorten a string in the middle of an emoji. */
        bool is_pair = low >= 0xDC00 && low <= 0xDFFF;
        character = is_pair ? 0x10000 + ((character - 0xD800) << 10) + (low - 0xDC00) : UTF8_REPLACEMENT;
        if (!is_pair) {
            r->at = after_first;
            r->n_lone_surrogates++;
        }
    }
    utf8_append(&r->scratch, character);
    return true;
}

/* Pushes the string after an opening quote onto the scratch stack. */
static bool read_string(reader *r)
{
    for (;;) {
        size_t start = r->at;
        while ((uint8_t)peek(r) >= ' ' && peek(r) != '"' && peek(r) != '\\')
            r->at++;
        buffer_append(&r->scratch, r->text.data + start, r->at - start);
        if (take(r, '"'))
            return true;
        if (!take(r, '\\'))
            return refuse(r, "a control character in a string must be escaped");
        if (!read_escape(r))
            return false;
    }
}

static bool read_number(reader *r, json_object **value)
{
    size_t start = r->at, base = r->scratch.length;
    take(r, '-');
    if (!take(r, '0') && !take_digits(r))
        return refuse(r, "expected a value");
    size_t integer_end = r->at;
    if (take(r, '.') && !take_digits(r))
        return refuse(r, "expected a digit after the point");
    if (take(r, 'e') || take(r, 'E')) {
        if (!take(r, '+'))
            take(r, '-');
        if (!take_digits(r))
            return refuse(r, "expected a digit in the exponent");
    }
    buffer_append(&r->scratch, r->text.data + start, r->at - start);
    const char *spelling = r->scratch.data + base;

    bool is_integer = r->at == integer_end;
    if (is_integer) {
        errno = 0;
        int64_t integer = strtoll(spelling, NULL, 10);
        if (errno == 0) {
            *value = json_object_new_int64(integer);
            return true;
        }
    }
    double number = strtod(spelling, NULL);
    if (!isfinite(number)) {
        r->at = start;
        return refuse(r, "the number is too large");
    }
    *value = is_integer ? json_object_new_double_s(number, spelling) : json_object_new_double(number);
    return true;
}

static bool read_items(reader *r, int depth, json_object *array)
{
    if (take_after_space(r, ']'))
        return true;
    do {
        json_object *item;
        if (!read_value(r, depth, &item))
            return false;
        json_object_array_add(array, item);
    } while (take_after_space(r, ','));
    return take(r, ']') || refuse(r, "expected ',' or ']'");
}

static bool read_fields(reader *r, int depth, json_object *object)
{
    if (take_after_space(r, '}'))
        return true;
    size_t key_at = r->scratch.length;
    do {
        if (!take_after_space(r, '"'))
            return refuse(r, "expected a key in double quotes");
        if (!read_string(r))
            return false;
        if (strlen(r->scratch.data + key_at) != r->scratch.length - key_at)
            return refuse(r, "a key holds \\u0000");
        if (!take_after_space(r, ':'))
            return refuse(r, "expected ':'");
        json_object *field;
        if (!read_value(r, depth, &field))
            return false;
        json_object_object_add(object, r->scratch.data + key_at, field);
        buffer_truncate(&r->scratch, key_at);
    } while (take_after_space(r, ','));
    return take(r, '}') || refuse(r, "expected ',' or '}'");
}

/* `depth` counts the arrays and objects around the value. */
static bool read_value(reader *r, int depth, json_object **value)
{
    *value = NULL;
    skip_space(r);
    if (depth == JSON_MAX_DEPTH && (peek(r) == '[' || peek(r) == '{'))
        return fail(r->err, "JSON at byte %zu is nested more than %d deep", r->at, JSON_MAX_DEPTH);
    r->tree_bytes += peek(r) == '{' ? OBJECT_BYTES : VALUE_BYTES;
    if (r->tree_bytes > MAX_TREE_BYTES)
        return fail(r->err, "JSON holds too many values: reading stopped at byte %zu", r->at);
    if (r->tree_bytes - r->reserved_bytes >= RESERVATION_BYTES) {
        if (!work_checkpoint(r->err) || !work_reserve_memory(r->tree_bytes - r->reserved_bytes, r->err))
            return false;
        r->reserved_bytes = r->tree_bytes;
    }

    size_t base = r->scratch.length;
    bool ok = true;
    if (take(r, '{')) {
        *value = json_object_new_object();
        ok = read_fields(r, depth + 1, *value);
    } else if (take(r, '[')) {
        *value = json_object_new_array_ext(2);
        ok = read_items(r, depth + 1, *value);
    } else if (take(r, '"')) {
        ok = read_string(r);
        *value = json_object_new_string_len(r->scratch.data + base, (int)(r->scratch.length - base));
    } else if (take_word(r, "true")) {
        *value = json_object_new_boolean(true);
    } else if (take_word(r, "false")) {
        *value = json_object_new_boolean(false);
    } else if (!take_word(r, "null")) {
        ok = read_number(r, value);
    }
    buffer_truncate(&r->scratch, base);
    if (!ok) {
        json_object_put(*value);
        *value = NULL;
    }
    return ok;
}

size_t json_tree_bytes(const json_object *value)
{
    bool is_object = json_object_is_type(value, json_type_object);
    size_t total = (is_object ? OBJECT_BYTES : VALUE_BYTES) + json_span(value).length;
    for (size_t i = 0; i < json_count(value); i++)
        total += json_tree_bytes(json_object_array_get_idx(value, i));
    for (const struct lh_entry *field = is_object ? json_object_get_object(value)->head : NULL; field;
         field = field->next)
        total += strlen(field->k) + json_tree_bytes(field->v);
    return total;
}

static bool parse(span text, json_object **value, size_t *n_lone_surrogates, error *err)
{
    *value = NULL;
    if (text.length >= INT_MAX)
        return fail(err, "JSON of %zu bytes is too long", text.length);
    reader r = {.text = text, .at = utf8_valid_length(text), .err = err};
    if (r.at < text.length)
        return refuse(&r, "the text is not UTF-8");
    r.at = 0;
    bool ok = read_value(&r, 0, value);
    buffer_free(&r.scratch);
    *n_lone_surrogates = r.n_lone_surrogates;
    skip_space(&r);
    if (ok && r.at < text.length) {
        json_object_put(*value);
        *value = NULL;
        return refuse(&r, "text follows the value");
    }
    return ok;
}

bool json_parse(span text, json_object **value, error *err)
{
    size_t ignored;
    return parse(text, value, &ignored, err);
}

json_object *json_parse_object(span text, error *err)
{
    size_t ignored;
    return json_parse_object_counting(text, &ignored, err);
}

json_object *json_parse_object_counting(span text, size_t *n_lone_surrogates, error *err)
{
    json_object *value;
    if (!parse(text, &value, n_lone_surrogates, err))
        return NULL;
    if (json_object_is_type(value, json_type_object))
        return value;
    fail(err, "expected a JSON object, not %s", json_describe(value));
    json_object_put(value);
    return NULL;
}

json_object *json_read_file(const char *path, error *err)
{
    buffer file = {0};
    json_object *object = NULL;
    if (buffer_read_file(&file, path, MAX_FILE_BYTES, err)) {
        object = json_parse_object(buffer_span(&file), err);
        if (!object)
            error_prefix(err, "%s", path);
    }
    buffer_free(&file);
    return object;
}
