#include "cli/options/values.h"

#include "base/common.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

void *settings_own(settings *s, void *memory)
{
    s->owned = xrealloc(s->owned, s->n_owned + 1, sizeof *s->owned);
    s->owned[s->n_owned++] = memory;
    return memory;
}

void settings_free(settings *s)
{
    for (size_t i = 0; i < s->n_owned; i++)
        free(s->owned[i]);
    free(s->owned);
}

word_list settings_own_words(settings *s, size_t count)
{
    return (word_list){settings_own(s, xcalloc(count + 1, sizeof(char *))), count};
}

char *settings_own_json(settings *s, const json_object *value)
{
    buffer text = {0};
    json_write(&text, value, NULL);
    return settings_own(s, text.data);
}

bool option_parse_switch(const char *text, bool *is_on)
{
    static const char *const spellings[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        if (strcasecmp(text, spellings[i]) == 0) {
            *is_on = i % 2;
            return true;
        }
    }
    return false;
}

static bool parse_choice(const char *choices, const char *text, int *index)
{
    for (*index = 0; *choices;) {
        span choice = {choices, strcspn(choices, "|/")};
        if (span_equal(choice, span_of(text)))
            return true;
        choices += choice.length;
        *index += *choices == '|';
        choices += *choices != '\0';
    }
    return false;
}

value_description option_describe_value(const option *o)
{
    value_description out = {{0}};
    size_t length = 0;
    for (const char *at = o->value; *at && length + 1 < sizeof out.text; at++) {
        if (o->kind == OPTION_CHOICE && *at == '/')
            at += strcspn(at, "|") - 1;
        else
            out.text[length++] = *at;
    }
    return out;
}

/* Returns 0 if it is not a unit. A single letter is read as vLLM reads it: g is GB, and G is GiB. */
static double bytes_in_unit(const char *unit)
{
    static const char prefixes[] = "kmgt";
    const char *prefix = *unit ? strchr(prefixes, tolower((unsigned char)*unit)) : NULL;
    if (!prefix)
        return 0;
    bool is_binary =
        unit[1] ? strcasecmp(unit + 1, "ib") == 0 || strcasecmp(unit + 1, "i") == 0 : *unit != *prefix;
    if (unit[1] && !is_binary && strcasecmp(unit + 1, "b") != 0)
        return 0;
    return pow(is_binary ? 1024 : 1000, (double)(prefix - prefixes + 1));
}

/* Reads digits and a point, and returns what follows them, or null. As in Python and YAML, an underscore may
 * stand between two digits. */
static const char *read_decimal(const char *text, double *number)
{
    char plain[64], *end;
    size_t length = 0;
    for (; length + 1 < sizeof plain && (isdigit((unsigned char)*text) || *text == '.'); text++) {
        plain[length++] = *text;
        text += text[1] == '_' && isdigit((unsigned char)text[0]) && isdigit((unsigned char)text[2]);
    }
    plain[length] = '\0';
    *number = strtod(plain, &end);
    return length > 0 && !*end ? text : NULL;
}

bool option_parse_size(const char *text, double *size)
{
    const char *unit = read_decimal(text, size);
    if (!unit || (*unit && (unit[1] || bytes_in_unit(unit) == 0)))
        return false;
    *size *= *unit ? bytes_in_unit(unit) : 1;
    /* 25.6k is whole, though its product in binary is not quite. */
    bool is_whole = fabs(*size - round(*size)) < 1e-6;
    *size = round(*size);
    return is_whole;
}

static bool set_bytes(const option *o, const char *text, int64_t *field, error *err)
{
    double size = 0;
    const char *unit = read_decimal(text, &size);
    if (unit && *unit)
        size *= bytes_in_unit(unit + strspn(unit, " "));
    if (!unit || size < o->min || size > o->max || (!*unit && size != floor(size)))
        return fail(
            err, "--%s takes a number of bytes from %.0f to %.0f, or a size such as 12G or 7.5GiB, not '%s'",
            o->name, o->min, o->max, text);
    *field = (int64_t)size;
    return true;
}

static bool set_size(const option *o, const char *text, int32_t *field, error *err)
{
    bool takes_auto = o->kind == OPTION_SIZE_OR_AUTO;
    double size = 0;
    if (!(takes_auto && (strcasecmp(text, "auto") == 0 || strcmp(text, "-1") == 0)) &&
        !(option_parse_size(text, &size) && size >= o->min && size <= o->max))
        return fail(err, "--%s takes %sa whole number from %.0f to %.0f, not '%s'", o->name,
                    takes_auto ? "auto or " : "", o->min, o->max, text);
    *field = (int32_t)size;
    return true;
}

static bool set_real(const option *o, const char *text, double *field, error *err)
{
    char *end;
    *field = strtod(text, &end);
    return (end != text && !*end && *field >= o->min && *field <= o->max) ||
           fail(err, "--%s takes a number from %g to %g, not '%s'", o->name, o->min, o->max, text);
}

static bool set_gib(const option *o, const char *text, double *field, error *err)
{
    char *end;
    double number = strtod(text, &end);
    double unit = *end ? bytes_in_unit(end + strspn(end, " ")) : 0x1p30;
    *field = number * unit / 0x1p30;
    return (end != text && unit > 0 && *field >= o->min && *field <= o->max) ||
           fail(err, "--%s takes a number from %g to %g in GiB, or a size such as 96GiB or 1.5TB, not '%s'",
                o->name, o->min, o->max, text);
}

static bool set_seed(const option *o, const char *text, uint64_t *field, error *err)
{
    char *end;
    errno = 0;
    *field = strtoull(text, &end, 10);
    return (isdigit((unsigned char)*text) && !*end && errno == 0) ||
           fail(err, "--%s takes a whole number from 0 to 2^64 - 1, not '%s'", o->name, text);
}

static bool set_words(const option *o, word_list words, word_list *field, error *err)
{
    for (size_t i = 0; i < words.count; i++)
        if (!words.words[i][strspn(words.words[i], " \t\r\n")])
            return fail(err, "--%s cannot take an empty value", o->name);
    *field = words;
    return true;
}

static bool set_json_words(const option *o, const char *text, settings *s, word_list *field, error *err)
{
    json_object *array;
    if (!json_parse(span_of(text), &array, err))
        return error_prefix(err, "--%s", o->name);
    word_list words = settings_own_words(s, json_object_array_length(array));
    for (size_t i = 0; i < words.count; i++)
        words.words[i] = settings_own(s, xstrdup(json_span(json_object_array_get_idx(array, i)).data));
    json_object_put(array);
    return (words.count > 0 && set_words(o, words, field, err)) ||
           fail(err, "--%s takes an array of one or more strings, not %s", o->name, text);
}

const char *option_expand_sizes(settings *s, const char *json)
{
    buffer out = {0};
    buffer_append_text(&out, "");
    for (const char *at = json; *at;) {
        size_t length = MAX(strcspn(at, "\"{}[]:, \t\r\n"), 1);
        if (*at == '"') {
            for (length = 1; at[length] && at[length] != '"'; length++)
                length += at[length] == '\\' && at[length + 1];
            length += at[length] == '"';
        }
        char word[32];
        double size;
        snprintf(word, sizeof word, "%.*s", (int)length, at);
        if (length < sizeof word && isalpha((unsigned char)word[length - 1]) &&
            option_parse_size(word, &size))
            buffer_printf(&out, "%.0f", size);
        else
            buffer_append(&out, at, length);
        at += length;
    }
    return settings_own(s, out.data);
}

static bool set_object(const option *o, const char *text, settings *s, const char **field, error *err)
{
    text = option_expand_sizes(s, text);
    json_object *object = json_parse_object(span_of(text), err);
    bool ok = object && (!o->read_object || o->read_object(object, s, err));
    json_object_put(object);
    if (!o->read_object)
        *field = text;
    return ok || error_prefix(err, "--%s", o->name);
}

static bool set_switch(const option *o, const char *text, bool *field, error *err)
{
    if (!option_parse_switch(text, field))
        return fail(err, "--%s is true or false, not '%s'", o->name, text);
    *field ^= o->kind == OPTION_INVERSE_SWITCH;
    return true;
}

static bool set_field(const option *o, word_list words, settings *s, void *field, error *err)
{
    const char *text = words.words[0];
    if (o->kind == OPTION_JSON_WORDS && words.count == 1 && *text == '[')
        return set_json_words(o, text, s, field, err);
    if (option_takes_many(o))
        return set_words(o, words, field, err);
    if (words.count > 1)
        return fail(err, "--%s takes one value, not %zu", o->name, words.count);
    switch (o->kind) {
    case OPTION_SWITCH:
    case OPTION_INVERSE_SWITCH:
        return set_switch(o, text, field, err);
    case OPTION_CHOICE:
        return parse_choice(o->value, text, field) ||
               fail(err, "--%s takes %s, not '%s'", o->name, option_describe_value(o).text, text);
    case OPTION_SIZE:
    case OPTION_SIZE_OR_AUTO:
        return set_size(o, text, field, err);
    case OPTION_BYTES:
        return set_bytes(o, text, field, err);
    case OPTION_REAL:
        return set_real(o, text, field, err);
    case OPTION_GIB:
        return set_gib(o, text, field, err);
    case OPTION_SEED:
        s->engine.has_seed = true;
        return set_seed(o, text, field, err);
    case OPTION_OBJECT:
        return set_object(o, text, s, field, err);
    default:
        *(const char **)field = text;
        return true;
    }
}

static bool check_refused(const option *o, word_list words, error *err)
{
    const char *text = words.words[0];
    bool is_on = false;
    if (option_is_switch(o) && !set_switch(o, text, &is_on, err))
        return false;
    if (option_is_switch(o))
        return strcmp(is_on ? "true" : "false", o->default_text) == 0 ||
               fail(err, "--%s%s is refused: %s", is_on ? "" : "no-", o->name, o->help);
    for (size_t i = 0; i < words.count; i++) {
        int index;
        if (!o->default_text || !parse_choice(o->default_text, words.words[i], &index))
            return fail(err, "--%s %.400s is refused: %s", o->name, words.words[i], o->help);
    }
    return true;
}

bool option_set(const option *o, word_list words, settings *s, error *err)
{
    if (o->role == ROLE_REFUSED)
        return check_refused(o, words, err);
    max_align_t discarded;
    bool has_field = o->role == ROLE_HONOURED || o->offset > 0;
    return set_field(o, words, s, has_field ? (char *)s + o->offset : (char *)&discarded, err);
}

void settings_set_defaults(settings *s)
{
    *s = (settings){.data_parallel = {.rank = RANK_NOT_GIVEN, .start_rank = RANK_NOT_GIVEN}};
    for (const option *o = option_table; o < option_table + option_count; o++) {
        const char *default_text = o->default_text;
        error err;
        if (default_text && !option_set(o, (word_list){&default_text, 1}, s, &err))
            die("bad default: %s", err.message);
        if (!default_text && (o->kind == OPTION_REAL || o->kind == OPTION_GIB))
            *(double *)((char *)s + o->offset) = NAN;
    }
}
