#include "text/grammar/tool_calls.h"

#include "text/grammar/regex/parse.h"
#include "text/grammar/schema/normalise.h"
#include "text/grammar/schema/object_rules.h"
#include "text/grammar/schema/value_rules.h"
#include "text/grammar/xgrammar.h"

typedef struct {
    const reply_format *format;
    const grammar_spec *spec;
    const grammar_tool *tool;
} tool_context;

#define SPACES "[ \\t\\r\\n]*"

/* Text that the reply's parser may read as JSON and not as a string. */
static const struct {
    value_types types;
    const char *sample, *pattern;
} lookalikes[] = {
    {TYPE_NULL, "null", SPACES "null" SPACES},
    {TYPE_BOOLEAN, "true", SPACES "(true|false)" SPACES},
    {TYPE_NUMBER, "1", SPACES "-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+-]?[0-9]+)?" SPACES},
    {TYPE_ARRAY, "[]", SPACES "\\[(?s).*\\]" SPACES},
    {TYPE_OBJECT, "{}", SPACES "\\{(?s).*\\}" SPACES},
};

static text_style until(const reply_format *format, reply_tag tag)
{
    return (text_style){.form = TEXT_UNTIL_TOKEN, .end_token = format->ids[tag]};
}

static bool allows_all(schema_compiler *c, conjunction_list alternatives, value_types types)
{
    for (int32_t i = 0; i < alternatives.count; i++) {
        value_limits limits = conjunction_limits(c, alternatives.items[i].parts);
        if ((limits.types & types) == types && !(limits.constrained_types & types) && !limits.literals)
            return true;
    }
    return false;
}

static void add_raw_strings(schema_compiler *c, rule_id rule, schema_list parts, const regex *filter,
                            text_style style)
{
    grammar_builder *b = c->builder;
    value_limits limits = conjunction_limits(c, parts);
    if (!limits.literals && limits.types & TYPE_STRING)
        ebnf_add(&b->rules, rule, "@%d", string_rule(c, parts, filter, style));
    for (int32_t i = 0; limits.literals && i < limits.literals->list.count && schema_can_go_on(c); i++) {
        const scalar *value = limits.literals->list.items[i];
        if (value->type == TYPE_STRING && conjunction_accepts(c, parts, value, SURELY) &&
            regex_matches(&b->regexes, filter, value->string))
            ebnf_add(&b->rules, rule, "%s Token(%d)", ebnf_literal(&b->rules, value->string),
                     style.end_token);
    }
}

/* A raw string must not pass for JSON that the schema forbids: with a type of string or positive integer, the
 * text -1 would come back as an invalid number. */
static const char *argument_value(schema_compiler *c, const member_syntax *syntax, property_key key,
                                  schema_list schemas)
{
    const tool_context *context = syntax->context;
    grammar_builder *b = c->builder;
    conjunction_list alternatives = schema_normalise(c, schemas, ANY_TYPE);
    value_types json_types = 0;
    const regex *misread = b->regexes.nothing;
    for (size_t i = 0; i < COUNT_OF(lookalikes); i++) {
        if (context->spec->reads_as_string(context->tool->parameters, key.name ? key.name : "",
                                           span_of(lookalikes[i].sample)))
            continue;
        json_types |= lookalikes[i].types;
        if (!allows_all(c, alternatives, lookalikes[i].types))
            misread = regex_or(&b->regexes, misread, regex_builtin(&b->regexes, lookalikes[i].pattern));
    }
    text_style style = until(context->format, TAG_VALUE_END);
    rule_id rule = ebnf_new_rule(&b->rules, RULE_ORDINARY);
    for (int32_t i = 0; i < alternatives.count && schema_can_go_on(c); i++)
        add_raw_strings(c, rule, alternatives.items[i].parts, regex_not(&b->regexes, misread), style);
    if (json_types)
        ebnf_add(&b->rules, rule, "@%d Token(%d)", value_rule(c, schemas, json_types), style.end_token);
    return ebnf_format(&b->rules, "@%d", rule);
}

/* Returns the rule for the arguments and the closing tag, or 0 on failure. */
static rule_id checked_arguments(grammar_builder *b, const tool_context *context, bool is_lenient, error *err)
{
    ebnf *g = &b->rules;
    const int32_t *ids = context->format->ids;
    schema_compiler c;
    schema_compiler_init(&c, b, is_lenient);
    const schema *root = context->tool->parameters ? schema_read(&c, context->tool->parameters, err)
                                                   : schema_new(&c, ANY_TYPE);
    if (!root)
        return 0;
    member_syntax syntax = {
        .before_name = ebnf_format(g, "Token(%d)", ids[TAG_KEY]),
        .before_value = ebnf_format(g, "Token(%d)", ids[TAG_VALUE]),
        .separator = "",
        .closing = ebnf_format(g, "Token(%d)", ids[TAG_CALL_END]),
        .name_style = until(context->format, TAG_KEY_END),
        /* The parser trims a name, which could turn it into a listed one. */
        .allowed_names = regex_builtin(&b->regexes, "[^\\x00- ]([^\\x00-\\x1F]*[^\\x00- ])?"),
        .is_closed = true,
        .value = argument_value,
        .context = context,
    };
    rule_id rule = ebnf_new_rule(g, RULE_ORDINARY);
    conjunction_list objects = schema_normalise(&c, (schema_list){&root, 1, 1}, TYPE_OBJECT);
    for (int32_t i = 0; i < objects.count && schema_can_go_on(&c); i++)
        ebnf_add(g, rule, "@%d", object_members_rule(&c, objects.items[i], &syntax));
    if (objects.count == 0 && !c.unsatisfied_keyword)
        schema_refuse(&c, "type", "must be object for a tool's parameters");
    return value_rules_finish(&c, rule, err) ? rule : 0;
}

static rule_id any_arguments(grammar_builder *b, const reply_format *format)
{
    rule_id key = text_rule(b, b->regexes.any_text, ANY_COUNT, until(format, TAG_KEY_END));
    rule_id value = text_rule(b, b->regexes.any_text, ANY_COUNT, until(format, TAG_VALUE_END));
    rule_id rule = ebnf_new_rule(&b->rules, RULE_ORDINARY);
    ebnf_add(&b->rules, rule, "Token(%d)", format->ids[TAG_CALL_END]);
    if (key && value)
        ebnf_add(&b->rules, rule, "Token(%d) @%d Token(%d) @%d @%d", format->ids[TAG_KEY], key,
                 format->ids[TAG_VALUE], value, rule);
    return rule;
}

/* Returns the rule for a custom tool's one argument and the closing tag, or 0 on failure. */
static rule_id lark_argument(ebnf *g, const tool_context *context, error *err)
{
    span lark = context->tool->lark;
    const int32_t *ids = context->format->ids;
    if (!xgrammar_check_lark(lark, err))
        return 0;
    rule_id rule = ebnf_new_rule(g, RULE_ORDINARY);
    ebnf_add(g, rule,
             "Token(%d) \"" CUSTOM_TOOL_ARGUMENT "\" Token(%d) Token(%d) Lark(%s) Token(%d) Token(%d)",
             ids[TAG_KEY], ids[TAG_KEY_END], ids[TAG_VALUE], ebnf_literal(g, lark), ids[TAG_VALUE_END],
             ids[TAG_CALL_END]);
    return rule;
}

/* Returns 0 if the tool's arguments are not checked, which for a strict tool is a failure. */
static rule_id tool_arguments(grammar_builder *b, const tool_context *context, optional_checks *checks,
                              error *err)
{
    const grammar_tool *tool = context->tool;
    if (tool->is_strict || (tool->has_format && checks->has_formats)) {
        rule_id rule = tool->lark.length > 0 ? lark_argument(&b->rules, context, err)
                                             : checked_arguments(b, context, false, err);
        if (rule || tool->is_strict)
            return rule;
        checks->unenforced_format = tool->lark.length > 0
                                        ? "its Lark grammar is invalid, or uses what glim does not support"
                                        : "its regex is invalid, or uses what glim does not support";
    }
    return checks->has_schemas ? checked_arguments(b, context, true, err) : 0;
}

rule_id tool_call_rule(grammar_builder *b, const reply_format *format, const grammar_spec *spec,
                       optional_checks *checks, error *err)
{
    ebnf *g = &b->rules;
    rule_id unchecked = any_arguments(b, format), rule = ebnf_new_rule(g, RULE_ORDINARY);
    for (size_t i = 0; i < spec->n_tools && !workspace_is_spent(&b->workspace); i++) {
        const grammar_tool *tool = &spec->tools[i];
        tool_context context = {.format = format, .spec = spec, .tool = tool};
        rule_id arguments = tool_arguments(b, &context, checks, err);
        if (!arguments && tool->is_strict)
            return error_prefix(err, "tool %.*s", (int)MIN(tool->name.length, 256), tool->name.data);
        ebnf_add(g, rule, "Token(%d) %s @%d", format->ids[TAG_CALL], ebnf_literal(g, tool->name),
                 arguments ? arguments : unchecked);
    }
    return rule;
}
