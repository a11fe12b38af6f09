#include "chat/parser/call_syntax.h"

#include "chat/conversation.h"

#include <string.h>

static bool is_tag(int found)
{
    return found < N_TAGS;
}

/* ---- Names and keys ---- */

static bool is_letter_or_digit(char byte)
{
    return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || byte == '_' ||
           (byte & 0x80);
}

/* Whether the text could be the name of a tool or an argument that no schema declares. */
static bool is_identifier(span text)
{
    for (size_t i = 0; i < text.length; i++)
        if (!is_letter_or_digit(text.data[i]) && (i == 0 || !text.data[i] || !strchr("-.:/", text.data[i])))
            return false;
    return text.length > 0;
}

static const json_object *tool_at(const reply_parser *p, size_t index)
{
    return json_field(json_object_array_get_idx(p->config->tools, index), "function");
}

static span name_of(const json_object *tool)
{
    return json_span(json_field(tool, "name"));
}

static bool has_prefix(span text, span prefix)
{
    return text.length >= prefix.length && memcmp(text.data, prefix.data, prefix.length) == 0;
}

bool syntax_may_be_tool_name(const reply_parser *p, span text)
{
    for (size_t i = 0; i < json_count(p->config->tools); i++)
        if (has_prefix(name_of(tool_at(p, i)), text))
            return true;
    return false;
}

void syntax_clean_key(buffer *out, span key)
{
    buffer_truncate(out, 0);
    for (size_t i = 0; i < key.length; i++)
        if (key.data[i] != '\0')
            buffer_append_byte(out, key.data[i]);
}

/* Whether the schema declares the key, or takes any key and this one looks like one. */
static bool is_expected_key(const json_object *parameters, span key)
{
    buffer name = {0};
    syntax_clean_key(&name, key);
    bool is_declared = argument_is_declared(parameters, buffer_span(&name).data);
    buffer_free(&name);
    return is_declared || (is_identifier(key) && arguments_are_open(parameters));
}

static bool is_repeated_key(const reply_parser *p, span key)
{
    buffer name = {0};
    syntax_clean_key(&name, key);
    bool is_repeated = json_field(p->call.values, buffer_span(&name).data) != NULL;
    buffer_free(&name);
    return is_repeated;
}

/* ---- Between a key and its value ---- */

/* Whether tag i begins "<arg_key>key</arg_key><arg_value>". */
static bool is_regular_argument(markup *m, size_t i)
{
    return markup_tag_at(m, i) == TAG_KEY && markup_tag_at(m, i + 1) == TAG_KEY_END &&
           markup_adjacent_tag(m, i + 2) == TAG_VALUE;
}

/* Reads "</arg_key><arg_value>" from tag i, where one of the two may be missing, wrong or doubled. Returns
 * the first tag after it, or 0 if this is something else. */
static size_t skip_to_value(markup *m, size_t i)
{
    int first = markup_tag_at(m, i);
    if (!is_tag(first))
        return 0;
    int second = markup_adjacent_tag(m, i + 1);
    if (second == TAG_VALUE)
        return i + 2;
    if (first == TAG_VALUE)
        return i + 1;
    if (is_tag(second) && markup_adjacent_tag(m, i + 2) == TAG_VALUE)
        return i + 3;
    if (first != TAG_KEY_END || second == END_OF_OUTPUT)
        return 0;
    if (second == SOME_TEXT) /* <arg_value> is missing, unless it only comes late */
        return markup_tag_at(m, i + 1) == TAG_VALUE ? 0 : i + 1;
    int third = markup_adjacent_tag(m, i + 2);
    if (second == TAG_VALUE_END && third != SOME_TEXT && third != TAG_VALUE_END) /* and the value is empty */
        return i + 1;
    bool lacks_value = second == TAG_KEY && markup_tag_at(m, i + 2) == TAG_KEY_END;
    return lacks_value ? 0 : i + 2;
}

/* ---- The beginning of a call ---- */

/* Without the first <arg_key>, the name and the key run together: "lookupterm". Only one split may fit. */
static call_start split_name_and_key(reply_parser *p, span joined, size_t next)
{
    /* Each candidate costs a search of its schema, on a thread that all streams share. */
    const int MAX_CANDIDATES = 8;
    int n_candidates = 0;
    call_start found = {.next = next};
    for (size_t i = 0; next > 0 && i < json_count(p->config->tools); i++) {
        const json_object *tool = tool_at(p, i);
        span name = name_of(tool);
        if (!has_prefix(joined, name))
            continue;
        if (++n_candidates > MAX_CANDIDATES)
            return (call_start){0};
        span key = markup_trim((span){joined.data + name.length, joined.length - name.length});
        buffer clean = {0};
        syntax_clean_key(&clean, key);
        bool is_declared = argument_is_declared(json_field(tool, "parameters"), buffer_span(&clean).data);
        buffer_free(&clean);
        if (is_declared && found.is_found && !span_equal(name, found.name))
            return (call_start){0};
        if (is_declared)
            found = (call_start){.is_found = true, .name = name, .key = key, .next = next};
    }
    return found;
}

call_start syntax_find_call(reply_parser *p, size_t i)
{
    markup *m = &p->markup;
    if (!p->config->tools || markup_adjacent_tag(m, i + 1) != SOME_TEXT)
        return (call_start){0};
    call_start start = {.name = markup_short_gap(m, i + 1), .next = i + 1};
    if (start.name.length == 0)
        return start;
    int after = markup_tag_at(m, i + 1);
    bool is_listed = conversation_find_tool(p->config->tools, start.name) != NULL;
    bool ends_regularly = after == TAG_KEY || after == TAG_CALL_END;
    if (markup_tag_at(m, i) != TAG_CALL) {
        start.is_found = is_listed && ends_regularly;
        return start;
    }
    if (after == TAG_KEY_END || after == TAG_VALUE) {
        call_start split = split_name_and_key(p, start.name, skip_to_value(m, i + 1));
        if (split.is_found)
            return split;
    }
    if (is_listed) /* a name that was cut off may be the beginning of a longer one */
        start.is_found = after != END_OF_OUTPUT || !markup_is_truncated(m);
    else /* the client can tell the model of its mistake, but "<tool_call> and </tool_call>" is prose */
        start.is_found = ends_regularly && is_identifier(start.name) && markup_byte_after(m, i) != ' ';
    return start;
}

call_start syntax_find_unopened_call(reply_parser *p, size_t i, bool starts_block)
{
    markup *m = &p->markup;
    int tag = markup_tag_at(m, i);
    call_start start = {.next = i};
    if (tag != TAG_KEY && tag != TAG_CALL_END)
        return start;
    span text = markup_gap(m, i);
    const json_object *tool = NULL;
    for (size_t index = 0; index < json_count(p->config->tools); index++) {
        span name = name_of(tool_at(p, index));
        if (name.length > text.length || name.length <= start.name.length)
            continue;
        const char *at = text.data + text.length - name.length;
        if (memcmp(at, name.data, name.length) == 0 &&
            (at == text.data || !(is_letter_or_digit(at[-1]) || at[-1] == '-'))) {
            tool = tool_at(p, index);
            start.name = name;
        }
    }
    if (tool && tag == TAG_CALL_END)
        start.is_found = starts_block && start.name.length == text.length;
    else if (tool)
        start.is_found = is_regular_argument(m, i) &&
                         is_expected_key(json_field(tool, "parameters"), markup_gap(m, i + 1));
    return start;
}

/* ---- After a name or a value ---- */

/* Whether the key is a placeholder in code that writes calls, as in f"</arg_value><arg_key>{key}</arg_key>".
 */
static bool is_placeholder_key(const reply_parser *p, span key)
{
    for (size_t i = 0; i < key.length; i++)
        if (key.data[i] && strchr("{}()%'\"`", key.data[i]))
            return !arguments_are_open(p->call.parameters) && !is_expected_key(p->call.parameters, key);
    return false;
}

static call_continuation find_argument(reply_parser *p, size_t i, int first)
{
    markup *m = &p->markup;
    call_continuation found = {.kind = NEXT_ARGUMENT};
    if (first == TAG_KEY && is_regular_argument(m, i)) {
        found.key = markup_gap(m, i + 1);
        found.next = i + 3;
        found.is_certain = !is_repeated_key(p, found.key);
        return found;
    }
    /* Before the key there may be no tag, any one tag, or <arg_key> and a stray one. */
    size_t n_openers = is_tag(first);
    int second = is_tag(first) ? markup_adjacent_tag(m, i + 1) : SOME_TEXT;
    if (is_tag(second) && (first == TAG_KEY || second == TAG_KEY))
        n_openers = 2;
    found.key = markup_short_gap(m, i + n_openers);
    bool is_expected = found.key.length > 0 && is_expected_key(p->call.parameters, found.key);
    if (is_expected) /* damaged tags around an unknown key are more likely to be a quotation */
        found.next = skip_to_value(m, i + n_openers);
    found.is_certain = is_expected && n_openers < 2 && !is_repeated_key(p, found.key);
    return found.next > 0 ? found : (call_continuation){0};
}

static call_continuation call_end(size_t next, bool is_certain)
{
    return (call_continuation){.kind = NEXT_CALL_END, .is_certain = is_certain, .next = next};
}

/* Whether tag i, which directly follows a call, begins another, even one that is cut off in its name. */
static bool begins_next_call(reply_parser *p, size_t i)
{
    markup *m = &p->markup;
    return syntax_find_call(p, i).is_found ||
           (markup_tag_at(m, i) == TAG_CALL && markup_tag_at(m, i + 1) == END_OF_OUTPUT);
}

static call_continuation find_call_end(reply_parser *p, size_t i, int first)
{
    markup *m = &p->markup;
    if (first == END_OF_OUTPUT)
        return markup_is_truncated(m) ? (call_continuation){.kind = NEXT_CUT_OFF, .is_certain = true}
                                      : call_end(i, true);
    if (first == SOME_TEXT || first == TAG_KEY)
        return (call_continuation){0};
    int second = markup_adjacent_tag(m, i + 1);
    if (first == TAG_CALL_END)
        return call_end(i + 1, second == END_OF_OUTPUT || (is_tag(second) && begins_next_call(p, i + 1)));
    if (first == TAG_CALL && syntax_find_call(p, i).is_found) /* </tool_call> is missing */
        return call_end(i, true);
    if (second == TAG_CALL_END) /* a stray tag */
        return call_end(i + 2, false);
    bool is_wrong_closer =
        second == TAG_CALL ? begins_next_call(p, i + 1) : second == END_OF_OUTPUT && !markup_is_truncated(m);
    return is_wrong_closer ? call_end(i + 1, true) : (call_continuation){0};
}

call_continuation syntax_find_continuation(reply_parser *p, size_t i, bool skips_gap)
{
    int first = skips_gap ? markup_tag_at(&p->markup, i) : markup_adjacent_tag(&p->markup, i);
    call_continuation argument = first == END_OF_OUTPUT ? (call_continuation){0} : find_argument(p, i, first);
    return argument.kind == NEXT_ARGUMENT ? argument : find_call_end(p, i, first);
}

/* ---- The end of a value ---- */

/* Whether tag i is plainly the start of the next argument or the end of the call. */
static bool plainly_follows_value(reply_parser *p, size_t i)
{
    markup *m = &p->markup;
    if (is_regular_argument(m, i)) {
        span key = markup_gap(m, i + 1);
        return is_expected_key(p->call.parameters, key) && !is_repeated_key(p, key);
    }
    if (markup_tag_at(m, i) != TAG_CALL_END)
        return false;
    return markup_adjacent_tag(m, i + 1) == END_OF_OUTPUT ||
           (markup_tag_at(m, i + 1) == TAG_CALL && begins_next_call(p, i + 1));
}

/* A value that cannot be a string ends at the first tag after its JSON is complete. */
static bool is_complete_json(const reply_parser *p)
{
    json_object *value = NULL;
    error ignored;
    bool is_complete = json_parse(buffer_span(&p->held), &value, &ignored);
    json_object_put(value);
    return is_complete;
}

/* Whether the line before tag i leaves a quotation open, as in END = '. An apostrophe counts only directly
 * before the tag, since prose has many. */
static bool follows_open_quotation(markup *m, size_t i)
{
    span before = markup_gap(m, i);
    size_t n_single = 0, n_double = 0, n_backticks = 0;
    for (size_t at = before.length; at-- > 0 && before.data[at] != '\n';) {
        n_single += before.data[at] == '\'';
        n_double += before.data[at] == '"';
        n_backticks += before.data[at] == '`';
    }
    bool is_fence = n_backticks == 3;
    return n_double % 2 || (n_backticks % 2 && !is_fence) ||
           (n_single % 2 && markup_byte_before(m, i) == '\'');
}

/* Whether a limit or a stop cut the output at tag i, a </tool_call>, before it could show what follows. */
static bool is_cut_at_call_end(reply_parser *p, size_t i)
{
    markup *m = &p->markup;
    int tag = markup_adjacent_tag(m, i);
    if (tag != TAG_CALL_END)
        return tag == END_OF_OUTPUT && p->stopped_at_call_end;
    return markup_adjacent_tag(m, i + 1) == END_OF_OUTPUT &&
           (markup_is_truncated(m) || p->stopped_at_call_end);
}

/* </arg_value> ends the value if the call plainly goes on after it, or if no later one could. A value that
 * has quoted an opening tag is probably an example of a call, so the tags that follow may be quoted too. */
static bool closer_ends_value(reply_parser *p, size_t i)
{
    markup *m = &p->markup;
    bool is_in_quote = p->call.n_open_quotes > 0;
    call_continuation next = is_in_quote ? (call_continuation){0} : syntax_find_continuation(p, i + 1, false);
    if (is_cut_at_call_end(p, i + 1) && follows_open_quotation(m, i))
        return false;
    if (next.kind == NEXT_ARGUMENT && is_placeholder_key(p, next.key))
        return false;
    if (next.is_certain)
        return true;
    if (markup_has_spare_closer(m, i + 1) || (is_in_quote && p->stopped_at_call_end))
        return false;
    /* In truncated output, the real closing tag may be in the part that was never generated. */
    return !markup_is_truncated(m) || (!is_in_quote && markup_adjacent_tag(m, i + 1) != SOME_TEXT);
}

value_tag_role syntax_classify_value_tag(reply_parser *p, size_t i)
{
    markup *m = &p->markup;
    int tag = markup_tag_at(m, i);
    if (!argument_may_be_string(p->call.types) && !p->call.has_quoted_tag) {
        if (tag == TAG_VALUE && markup_adjacent_tag(m, i) == TAG_VALUE)
            return VALUE_IGNORES_TAG;
        if (is_complete_json(p))
            return tag == TAG_VALUE_END || syntax_find_continuation(p, i, true).kind == NEXT_UNREADABLE
                       ? VALUE_ENDS_WITH_TAG
                       : VALUE_ENDS_BEFORE_TAG;
    }
    if (tag == TAG_VALUE_END)
        return closer_ends_value(p, i) ? VALUE_ENDS_WITH_TAG : VALUE_QUOTES_TAG;
    /* Any other tag is quoted, unless the call goes on here and the value would otherwise never be closed. */
    bool is_wrong_closer = is_tag(markup_adjacent_tag(m, i + 1)) && plainly_follows_value(p, i + 1);
    if (!is_wrong_closer && !plainly_follows_value(p, i))
        return VALUE_QUOTES_TAG;
    if (markup_has_spare_closer(m, i + 1) || markup_is_truncated(m))
        return VALUE_QUOTES_TAG;
    return is_wrong_closer ? VALUE_ENDS_WITH_TAG : VALUE_ENDS_BEFORE_TAG;
}
