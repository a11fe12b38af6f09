/* The methods of Python's str. Case is mapped one character to one. */
#include "base/utf8.h"
#include "text/jinja/builtins.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static span part(span text, size_t from, size_t to)
{
    return (span){text.data + from, to - from};
}

size_t jinja_search(run *r, span text, span wanted, size_t from)
{
    const char *found = memmem(text.data + from, text.length - from, wanted.data, wanted.length);
    size_t end = found ? (size_t)(found - text.data) + wanted.length : text.length;
    jinja_spend_bytes(r, end - from);
    return found ? end - wanted.length : NOT_FOUND;
}

/* Unicode's white space, and the four ASCII separators. */
static bool is_space(int32_t c)
{
    if (c < 0xA0)
        return (c >= '\t' && c <= '\r') || (c >= 0x1C && c <= ' ') || c == 0x85;
    return utf8proc_category_string(c)[0] == 'Z';
}

/* A null set is white space. */
static bool is_in_set(span character, const span *set)
{
    size_t at = 0;
    return set ? memmem(set->data, set->length, character.data, character.length) != NULL
               : is_space(utf8_next(character, &at));
}

static span without_start(span text, const span *set)
{
    for (size_t end = 0; text.length > 0; end = 0) {
        utf8_next(text, &end);
        if (!is_in_set(part(text, 0, end), set))
            break;
        text = part(text, end, text.length);
    }
    return text;
}

static span without_end(span text, const span *set)
{
    while (text.length > 0) {
        size_t start = text.length - 1;
        while ((text.data[start] & 0xC0) == 0x80)
            start--;
        if (!is_in_set(part(text, start, text.length), set))
            break;
        text.length = start;
    }
    return text;
}

span jinja_trim_start(span text)
{
    return without_start(text, NULL);
}

span jinja_trim_end(span text)
{
    return without_end(text, NULL);
}

static value strip_side(run *r, value v, value characters, span (*without)(span, const span *))
{
    bool has_set = jinja_is_given(characters);
    span text = jinja_str(r, v), set = has_set ? jinja_as_string(r, characters) : span_of("");
    jinja_spend_bytes(r, text.length / 16 * (1 + set.length / 16));
    span kept = without(text, has_set ? &set : NULL);
    jinja_spend(r, text.length - kept.length);
    return STRING(kept);
}

static value lstrip(run *r, const value *arg)
{
    return strip_side(r, arg[0], arg[1], without_start);
}

static value rstrip(run *r, const value *arg)
{
    return strip_side(r, arg[0], arg[1], without_end);
}

value jinja_strip(run *r, const value *arg)
{
    return strip_side(r, lstrip(r, arg), arg[1], without_end);
}

/* Chooses a character's case, given the one before it, which is -1 at the start. */
typedef int32_t case_rule(int32_t previous, int32_t c);

static value change_case(run *r, value v, case_rule *rule)
{
    span text = jinja_str(r, v);
    size_t mark = r->text.length;
    int32_t previous = -1;
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        int32_t c = utf8_next(text, &at);
        jinja_emit_character(r, rule(previous, c), jinja_origin(r, part(text, start, at)));
        previous = c;
    }
    return STRING(jinja_pop_text(r, mark));
}

static int32_t all_lower(int32_t previous, int32_t c)
{
    (void)previous;
    return utf8proc_tolower(c);
}

static int32_t all_upper(int32_t previous, int32_t c)
{
    (void)previous;
    return utf8proc_toupper(c);
}

static int32_t first_upper(int32_t previous, int32_t c)
{
    return previous < 0 ? utf8proc_totitle(c) : utf8proc_tolower(c);
}

static int32_t upper_after_uncased(int32_t previous, int32_t c)
{
    bool is_cased = previous >= 0 && utf8proc_tolower(previous) != utf8proc_toupper(previous);
    return is_cased ? utf8proc_tolower(c) : utf8proc_totitle(c);
}

static int32_t upper_after_break(int32_t previous, int32_t c)
{
    bool is_break =
        previous < 0 || is_space(previous) || (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
    return is_break ? utf8proc_toupper(c) : utf8proc_tolower(c);
}

value jinja_lower(run *r, const value *arg)
{
    return change_case(r, arg[0], all_lower);
}

value jinja_upper(run *r, const value *arg)
{
    return change_case(r, arg[0], all_upper);
}

value jinja_capitalize(run *r, const value *arg)
{
    return change_case(r, arg[0], first_upper);
}

/* The method makes "It'S", and the filter "It's". */
static value title(run *r, const value *arg)
{
    return change_case(r, arg[0], upper_after_uncased);
}

value jinja_title_words(run *r, const value *arg)
{
    return change_case(r, arg[0], upper_after_break);
}

static uint64_t limit_of(run *r, value count)
{
    int64_t limit = jinja_is_given(count) ? jinja_as_int(r, count) : -1;
    return limit < 0 ? UINT64_MAX : (uint64_t)limit;
}

value jinja_replace(run *r, const value *arg)
{
    span text = jinja_str(r, arg[0]), old = jinja_str(r, arg[1]), new = jinja_str(r, arg[2]);
    size_t mark = r->text.length, written = 0, from = 0;
    for (uint64_t n_left = limit_of(r, arg[3]); n_left > 0; n_left--) {
        size_t at = jinja_search(r, text, old, from);
        if (at == NOT_FOUND)
            break;
        jinja_emit(r, part(text, written, at));
        jinja_emit(r, new);
        from = written = at + old.length;
        if (old.length == 0 && from == text.length)
            break;
        if (old.length == 0) /* it matches between all characters */
            utf8_next(text, &from);
    }
    jinja_emit(r, part(text, written, text.length));
    return STRING(jinja_pop_text(r, mark));
}

static value split_words(run *r, span text, uint64_t n_left)
{
    list_builder words = {0};
    jinja_spend(r, text.length);
    for (text = jinja_trim_start(text); text.length > 0; n_left--) {
        size_t end = n_left > 0 ? 0 : text.length;
        for (size_t next = end; next < text.length && !is_space(utf8_next(text, &next));)
            end = next;
        jinja_push(r, &words, STRING(part(text, 0, end)));
        text = jinja_trim_start(part(text, end, text.length));
    }
    return jinja_finish_list(words, VALUE_LIST);
}

static value split(run *r, const value *arg)
{
    span text = arg[0].string;
    uint64_t n_left = limit_of(r, arg[2]);
    if (!jinja_is_given(arg[1]))
        return split_words(r, text, n_left);
    span separator = jinja_as_string(r, arg[1]);
    if (separator.length == 0)
        jinja_raise(r, "cannot split at an empty separator");
    list_builder parts = {0};
    size_t from = 0;
    for (; n_left > 0; n_left--) {
        size_t at = jinja_search(r, text, separator, from);
        if (at == NOT_FOUND)
            break;
        jinja_push(r, &parts, STRING(part(text, from, at)));
        from = at + separator.length;
    }
    jinja_push(r, &parts, STRING(part(text, from, text.length)));
    return jinja_finish_list(parts, VALUE_LIST);
}

static value reversed(run *r, value v)
{
    return jinja_slice(r, v, NONE, NONE, INT(-1));
}

static value rsplit(run *r, const value *arg)
{
    value mirrored[] = {reversed(r, arg[0]), jinja_is_given(arg[1]) ? reversed(r, arg[1]) : NONE, arg[2]};
    sequence backwards = split(r, mirrored).sequence;
    list_builder parts = {0};
    for (size_t i = backwards.count; i-- > 0;)
        jinja_push(r, &parts, reversed(r, backwards.items[i]));
    return jinja_finish_list(parts, VALUE_LIST);
}

static bool ends_line(int32_t c)
{
    return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

value jinja_splitlines(run *r, const value *arg)
{
    span text = arg[0].string;
    jinja_spend(r, text.length);
    list_builder lines = {0};
    size_t start = 0;
    for (size_t at = 0; at < text.length;) {
        size_t end = at;
        int32_t c = utf8_next(text, &at);
        if (!ends_line(c))
            continue;
        at += c == '\r' && at < text.length && text.data[at] == '\n';
        jinja_push(r, &lines, STRING(part(text, start, jinja_is_true(arg[1]) ? at : end)));
        start = at;
    }
    if (start < text.length)
        jinja_push(r, &lines, STRING(part(text, start, text.length)));
    return jinja_finish_list(lines, VALUE_LIST);
}

/* The affix is a string, or a tuple of choices. */
static bool has_affix(run *r, span text, value affix, bool at_end)
{
    sequence choices = affix.kind == VALUE_TUPLE ? jinja_items(r, affix) : (sequence){&affix, 1};
    for (size_t i = 0; i < choices.count; i++) {
        size_t length = jinja_as_string(r, choices.items[i]).length;
        size_t from = at_end ? text.length - length : 0;
        if (length <= text.length &&
            jinja_equal(r, STRING(part(text, from, from + length)), choices.items[i]))
            return true;
    }
    return false;
}

static value startswith(run *r, const value *arg)
{
    return BOOL(has_affix(r, arg[0].string, arg[1], false));
}

static value endswith(run *r, const value *arg)
{
    return BOOL(has_affix(r, arg[0].string, arg[1], true));
}

static value removeprefix(run *r, const value *arg)
{
    span text = arg[0].string, prefix = jinja_as_string(r, arg[1]);
    return STRING(part(text, has_affix(r, text, arg[1], false) ? prefix.length : 0, text.length));
}

static value removesuffix(run *r, const value *arg)
{
    span text = arg[0].string, suffix = jinja_as_string(r, arg[1]);
    return STRING(part(text, 0, text.length - (has_affix(r, text, arg[1], true) ? suffix.length : 0)));
}

static value find(run *r, const value *arg)
{
    size_t at = jinja_search(r, arg[0].string, jinja_as_string(r, arg[1]), 0);
    return at == NOT_FOUND ? INT(-1) : INT(utf8_count(part(arg[0].string, 0, at)));
}

static value count(run *r, const value *arg)
{
    span text = arg[0].string, wanted = jinja_as_string(r, arg[1]);
    if (wanted.length == 0)
        return INT(jinja_length(r, arg[0]) + 1);
    size_t n_found = 0;
    for (size_t at = 0; (at = jinja_search(r, text, wanted, at)) != NOT_FOUND; at += wanted.length)
        n_found++;
    return INT(n_found);
}

static value join(run *r, const value *arg)
{
    sequence all = jinja_items(r, arg[1]);
    size_t mark = r->text.length;
    for (size_t i = 0; i < all.count; i++) {
        jinja_emit(r, i > 0 ? arg[0].string : span_of(""));
        jinja_emit(r, jinja_as_string(r, all.items[i]));
    }
    return STRING(jinja_pop_text(r, mark));
}

static value format_argument(run *r, span field, const value *arg, size_t *n_automatic)
{
    const char *name = jinja_copy(r, field).data;
    char *end;
    size_t index = field.length == 0 ? (*n_automatic)++ : strtoul(name, &end, 10);
    bool is_index = field.length == 0 || *end == '\0';
    const value *found = !is_index                       ? jinja_dict_find(r, arg[2].dict, STRING(field))
                         : index < arg[1].sequence.count ? &arg[1].sequence.items[index]
                                                         : NULL;
    if (!found)
        jinja_raise(r, "'format' has no argument for {%s}; only {}, {0} and {name} are supported", name);
    return *found;
}

static value format(run *r, const value *arg)
{
    span text = arg[0].string;
    size_t mark = r->text.length, n_automatic = 0;
    for (size_t at = 0; at < text.length; at++) {
        char c = text.data[at];
        bool is_brace = c == '{' || c == '}';
        if (!is_brace || (at + 1 < text.length && text.data[at + 1] == c)) {
            jinja_emit(r, part(text, at, at + 1));
            at += is_brace;
            continue;
        }
        size_t end = c == '{' ? jinja_search(r, text, span_of("}"), at) : NOT_FOUND;
        if (end == NOT_FOUND)
            jinja_raise(r, "a format string has a single '%c'", c);
        jinja_print(r, format_argument(r, part(text, at + 1, end), arg, &n_automatic));
        at = end;
    }
    return STRING(jinja_pop_text(r, mark));
}

const builtin jinja_string_methods[] = {
    {"capitalize", jinja_capitalize, 1, {"self"}},
    {"count", count, 2, {"self", "sub"}},
    {"endswith", endswith, 2, {"self", "suffix"}},
    {"find", find, 2, {"self", "sub"}},
    {"format", format, 1, {"self", "*", "**"}},
    {"join", join, 2, {"self", "iterable"}},
    {"lower", jinja_lower, 1, {"self"}},
    {"lstrip", lstrip, 1, {"self", "chars"}},
    {"removeprefix", removeprefix, 2, {"self", "prefix"}},
    {"removesuffix", removesuffix, 2, {"self", "suffix"}},
    {"replace", jinja_replace, 3, {"self", "old", "new", "count"}},
    {"rsplit", rsplit, 1, {"self", "sep", "maxsplit"}},
    {"rstrip", rstrip, 1, {"self", "chars"}},
    {"split", split, 1, {"self", "sep", "maxsplit"}},
    {"splitlines", jinja_splitlines, 1, {"self", "keepends"}},
    {"startswith", startswith, 2, {"self", "prefix"}},
    {"strip", jinja_strip, 1, {"self", "chars"}},
    {"title", title, 1, {"self"}},
    {"upper", jinja_upper, 1, {"self"}},
    {0},
};
