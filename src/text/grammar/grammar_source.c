#include "text/grammar/grammar_source.h"

#include "text/grammar/regex/parse.h"
#include "text/grammar/schema/value_rules.h"

static bool add_schema(grammar_builder *b, rule_id root, const grammar_spec *spec, error *err)
{
    schema_compiler c;
    schema_compiler_init(&c, b, false);
    const schema *s =
        spec->answer == ANSWER_SCHEMA ? schema_read(&c, spec->value, err) : schema_new(&c, TYPE_OBJECT);
    if (!s)
        return false;
    rule_id value = value_rule(&c, (schema_list){&s, 1, 1}, ANY_TYPE);
    ebnf_add(&b->rules, root, "@%d", value);
    return value_rules_finish(&c, value, err);
}

static bool add_regex(grammar_builder *b, rule_id root, span pattern, int32_t end_marker, error *err)
{
    const regex *r = regex_parse(&b->regexes, pattern, REGEX_WHOLE, IN_EVERY_DIALECT, NULL, err);
    if (!r)
        return false;
    rule_id text =
        text_rule(b, r, ANY_COUNT, (text_style){.form = TEXT_UNTIL_TOKEN, .end_token = end_marker});
    if (!text)
        return fail(
            err, "the regex is too complex: shorten its counts, or remove its lookaheads and inner anchors");
    ebnf_add(&b->rules, root, "@%d", text);
    return ebnf_can_match(&b->rules, text) || fail(err, "the regex matches no text");
}

static bool add_choices(grammar_builder *b, rule_id root, const json_object *choices, error *err)
{
    if (json_count(choices) == 0)
        return fail(err, "the choices must be an array of at least one string");
    rule_id rule = ebnf_new_rule(&b->rules, RULE_ORDINARY);
    for (size_t i = 0; i < json_count(choices) && !workspace_is_spent(&b->workspace); i++) {
        const json_object *choice = json_object_array_get_idx(choices, i);
        if (!json_object_is_type(choice, json_type_string))
            return fail(err, "a choice must be a string, not %s", json_describe(choice));
        ebnf_add(&b->rules, rule, "%s", ebnf_literal(&b->rules, json_span(choice)));
    }
    ebnf_add(&b->rules, root, "@%d", rule);
    return true;
}

static bool add_answer(grammar_builder *b, rule_id root, const grammar_spec *spec, int32_t end_marker,
                       error *err)
{
    switch (spec->answer) {
    case ANSWER_SCHEMA:
    case ANSWER_ANY_OBJECT:
        return add_schema(b, root, spec, err);
    case ANSWER_REGEX:
        return add_regex(b, root, json_span(spec->value), end_marker, err);
    case ANSWER_CHOICES:
        return add_choices(b, root, spec->value, err);
    default:
        return true;
    }
}

/* Text has no tag of a call, so the parser cannot repair it into a call that escaped its schema. */
static void add_free_text(ebnf *g, rule_id rule, const reply_format *format)
{
    const int32_t *ids = format->ids;
    ebnf_add(g, rule, "\"\"");
    ebnf_add(g, rule, "ExcludeToken(%d, %d, %d, %d, %d, %d) @%d", ids[TAG_CALL], ids[TAG_CALL_END],
             ids[TAG_KEY], ids[TAG_KEY_END], ids[TAG_VALUE], ids[TAG_VALUE_END], rule);
}

static bool add_calls(grammar_builder *b, rule_id root, const reply_format *format, const grammar_spec *spec,
                      optional_checks *checks, error *err)
{
    ebnf *g = &b->rules;
    if (spec->n_tools == 0)
        return (spec->answer != ANSWER_NONE && spec->answer != ANSWER_TEXT) ||
               fail(err, "there is no tool to call");
    if (!format->has_calls)
        return fail(err, "this model has no tags for tool calls");
    rule_id call = tool_call_rule(b, format, spec, checks, err), rest = ebnf_new_rule(g, RULE_ORDINARY);
    if (!call)
        return false;
    ebnf_add(g, root, "@%d @%d", call, rest);
    if (spec->is_parallel)
        ebnf_add(g, rest, "@%d @%d", call, rest);
    if (spec->answer == ANSWER_TEXT) {
        add_free_text(g, root, format);
        add_free_text(g, rest, format);
    } else {
        ebnf_add(g, rest, "\"\"");
    }
    return true;
}

bool grammar_source_write(buffer *out, const reply_format *format, int32_t end_marker,
                          const grammar_spec *spec, optional_checks *checks, error *err)
{
    grammar_builder b;
    grammar_builder_init(&b);
    rule_id root = ebnf_new_rule(&b.rules, RULE_ORDINARY);
    bool ok = add_answer(&b, root, spec, end_marker, err) && add_calls(&b, root, format, spec, checks, err);
    if (ok && ebnf_can_match(&b.rules, root) && !workspace_is_spent(&b.workspace))
        ebnf_write(&b.rules, root, out);
    const char *costliest = grammar_builder_costliest_keyword(&b);
    if (workspace_is_spent(&b.workspace) || out->length > MAX_GRAMMAR_BYTES)
        ok = costliest
                 ? fail(err, "the grammar is too large or too complex, mostly because of `%s`", costliest)
                 : fail(err, "the grammar is too large or too complex");
    grammar_builder_free(&b);
    return ok;
}
