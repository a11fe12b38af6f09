#include "server/request/constraint.h"

#include "base/common.h"
#include "chat/arguments.h"

#include <stdlib.h>
#include <string.h>

static bool constraint_set(generation_request *gen, fields f, constraint c)
{
    if (gen->request.n_allowed_token_ids > 0)
        return fail(set_error_param(f, "allowed_token_ids"), "allowed_token_ids cannot be combined with %s",
                    c.field);
    if (gen->constraint.kind != CONSTRAINT_NONE)
        return fail(set_error_param(f, c.field), "%s cannot be combined with %s", c.field,
                    gen->constraint.field);
    gen->constraint = c;
    return field_require_tokenizer(gen, f, c.field);
}

bool constraint_read_format(generation_request *gen, fields f, const char *key, const json_object *format)
{
    const json_object *type = json_field(format, "type");
    if (!format || json_is_text(type, "text"))
        return true;
    if (json_is_text(type, "json_object"))
        return constraint_set(gen, f, (constraint){CONSTRAINT_ANY_OBJECT, .field = key});
    error *err = set_error_param(f, key);
    if (!json_is_text(type, "json_schema"))
        return fail(err, "%s: the format's type must be text, json_object or json_schema", key);
    const json_object *holder =
        json_field(format, "json_schema") ? json_field(format, "json_schema") : format;
    json_object *schema = NULL;
    if (!json_require(holder, "schema", err) || !json_get_object(holder, "schema", &schema, err))
        return error_prefix(err, "%s", key);
    return constraint_set(gen, f, (constraint){CONSTRAINT_SCHEMA, .field = key, .value = schema});
}

static const struct {
    const char *key;
    constraint_kind kind;
    json_type type;
    const char *type_name;
} structures[] = {
    {"json", CONSTRAINT_SCHEMA, json_type_object, "an object, or a string of JSON"},
    {"json_object", CONSTRAINT_ANY_OBJECT, json_type_boolean, "a boolean"},
    {"regex", CONSTRAINT_REGEX, json_type_string, "a string"},
    {"choice", CONSTRAINT_CHOICES, json_type_array, "an array"},
    {"grammar", CONSTRAINT_GRAMMAR, json_type_string, "a string"},
};

static bool is_false(const json_object *value)
{
    return json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value);
}

static bool read_structure(constraint *c, const char *key, const json_object *value, error *err)
{
    for (size_t i = 0; i < COUNT_OF(structures); i++) {
        if (strcmp(key, structures[i].key) != 0)
            continue;
        if (c->kind != CONSTRAINT_NONE)
            return fail(err, "give only one of json, json_object, regex, choice and grammar");
        c->kind = structures[i].kind;
        c->value = value;
        return json_object_is_type(value, structures[i].type) ||
               (c->kind == CONSTRAINT_SCHEMA && json_object_is_type(value, json_type_string)) ||
               fail(err, "%s must be %s, not %s", key, structures[i].type_name, json_describe(value));
    }
    return fail(err, "%s is not supported", key);
}

bool constraint_read_structured_outputs(generation_request *gen, fields f)
{
    constraint c = {.field = "structured_outputs"};
    json_object *asked = NULL;
    if (!field_read_object(f, c.field, &asked))
        return false;
    if (!asked)
        return true;
    error *err = set_error_param(f, c.field);
    json_object_object_foreach(asked, key, value)
    {
        if (value && !is_false(value) && !read_structure(&c, key, value, err))
            return error_prefix(err, "%s", c.field);
    }
    if (c.kind == CONSTRAINT_NONE)
        return fail(err, "%s needs one of json, json_object, regex, choice and grammar", c.field);
    return constraint_set(gen, f, c);
}

/* ---- Tool calls ---- */

static grammar_tool tool_at(const generation_request *gen, size_t index)
{
    const json_object *function =
        json_field(json_object_array_get_idx(gen->parsing.tools, index), "function");
    span name = json_span(json_field(function, "name"));
    const json_object *info = json_field(gen->tool_info, name.data);
    return (grammar_tool){.name = name,
                          .parameters = json_field(function, "parameters"),
                          .is_strict = json_object_get_boolean(json_field(info, "strict")),
                          .has_format = json_field(info, "regex") || json_field(info, "lark"),
                          .lark = json_span(json_field(info, "lark"))};
}

void constraint_allow_calls(generation_request *gen, bool is_required, span tool_name, bool is_parallel)
{
    /* The parser ends the reply after its one call. That could come before min_tokens, so then a grammar bars
     * the second call instead. */
    bool needs_grammar = !is_parallel && gen->request.min_tokens > 0;
    gen->parsing.ends_after_first_call = !is_required && !is_parallel && !needs_grammar;
    for (size_t i = 0; i < json_count(gen->parsing.tools); i++) {
        grammar_tool tool = tool_at(gen, i);
        needs_grammar |= tool.is_strict || tool.has_format;
    }

    constraint *c = &gen->constraint;
    if (is_required) /* a format applies to an answer, and there will be none */
        *c = (constraint){.kind = CONSTRAINT_CALLS, .field = "tools", .tool_name = tool_name};
    else if (c->kind == CONSTRAINT_NONE && needs_grammar)
        *c = (constraint){.kind = CONSTRAINT_TEXT_OR_CALLS, .field = "tools"};
    c->allows_calls = true;
    c->is_parallel = is_parallel && !tool_name.data;
}

/* ---- Compiling ---- */

/* The caller frees the result. */
static grammar_tool *list_tools(const generation_request *gen, size_t *n_tools)
{
    const constraint *c = &gen->constraint;
    size_t n_listed = c->allows_calls ? json_count(gen->parsing.tools) : 0;
    grammar_tool *tools = xcalloc(n_listed, sizeof *tools);
    for (size_t i = 0; i < n_listed; i++) {
        grammar_tool tool = tool_at(gen, i);
        if (!c->tool_name.data || span_equal(tool.name, c->tool_name))
            tools[(*n_tools)++] = tool;
    }
    return tools;
}

bool constraint_compile(generation_request *gen, api_error *why)
{
    static const answer_kind answers[] = {
        [CONSTRAINT_SCHEMA] = ANSWER_SCHEMA,      [CONSTRAINT_ANY_OBJECT] = ANSWER_ANY_OBJECT,
        [CONSTRAINT_REGEX] = ANSWER_REGEX,        [CONSTRAINT_CHOICES] = ANSWER_CHOICES,
        [CONSTRAINT_GRAMMAR] = ANSWER_GRAMMAR,    [CONSTRAINT_CALLS] = ANSWER_NONE,
        [CONSTRAINT_TEXT_OR_CALLS] = ANSWER_TEXT,
    };
    const constraint *c = &gen->constraint;
    grammar_spec spec = {
        .answer = answers[c->kind],
        .value = c->value,
        .is_parallel = c->is_parallel,
        .reads_as_string = argument_is_read_as_string,
    };
    grammar_tool *tools = list_tools(gen, &spec.n_tools);
    spec.tools = tools;
    json_object *parsed = NULL;
    bool is_quoted = c->kind == CONSTRAINT_SCHEMA && json_object_is_type(c->value, json_type_string);
    if (is_quoted)
        spec.value = parsed = json_parse_object(json_span(c->value), &why->cause);
    if (parsed || !is_quoted)
        gen->request.grammar = grammar_compile(gen->service->grammars, &spec, &why->cause);
    json_object_put(parsed);
    free(tools);
    const char *unenforced = gen->request.grammar ? grammar_unenforced_format(gen->request.grammar) : NULL;
    if (unenforced)
        substitution_count(metrics_substitutions(gen->service->metrics), SUBSTITUTED_TOOL_GRAMMAR,
                           unenforced);
    why->param = c->field;
    return gen->request.grammar || error_prefix(&why->cause, "%s", why->param);
}
