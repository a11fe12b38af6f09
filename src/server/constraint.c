#include "server/constraint.h"

#include "base/common.h"

#include <stdlib.h>
#include <string.h>

bool constraint_set(job *j, fields f, constraint c)
{
    if (j->constraint.kind != CONSTRAINT_NONE)
        return fail(blame(f, c.field), "%s cannot be combined with %s", c.field, j->constraint.field);
    j->constraint = c;
    return need_tokenizer(j, f, c.field);
}

bool constraint_read_format(job *j, fields f, const char *key, const json_object *format)
{
    const json_object *type = json_field(format, "type");
    if (!format || json_is_text(type, "text"))
        return true;
    if (json_is_text(type, "json_object"))
        return constraint_set(j, f, (constraint){CONSTRAINT_ANY_OBJECT, .field = key});
    error *err = blame(f, key);
    if (!json_is_text(type, "json_schema"))
        return fail(err, "%s: the format's type must be text, json_object or json_schema", key);
    const json_object *holder =
        json_field(format, "json_schema") ? json_field(format, "json_schema") : format;
    json_object *schema = NULL;
    if (!json_require(holder, "schema", err) || !json_get_object(holder, "schema", &schema, err))
        return error_prefix(err, "%s", key);
    return constraint_set(j, f, (constraint){CONSTRAINT_SCHEMA, .field = key, .value = schema});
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
            return fail(err, "give only one of json, json_object, regex and choice");
        c->kind = structures[i].kind;
        c->value = value;
        return json_object_is_type(value, structures[i].type) ||
               (c->kind == CONSTRAINT_SCHEMA && json_object_is_type(value, json_type_string)) ||
               fail(err, "%s must be %s, not %s", key, structures[i].type_name, json_describe(value));
    }
    return fail(err, "%s is not supported", key);
}

bool constraint_read_structured_outputs(job *j, fields f)
{
    constraint c = {.field = "structured_outputs"};
    json_object *asked = NULL;
    if (!read_object(f, c.field, &asked))
        return false;
    if (!asked)
        return true;
    error *err = blame(f, c.field);
    json_object_object_foreach(asked, key, value)
    {
        if (value && !is_false(value) && !read_structure(&c, key, value, err))
            return error_prefix(err, "%s", c.field);
    }
    if (c.kind == CONSTRAINT_NONE)
        return fail(err, "%s needs one of json, json_object, regex and choice", c.field);
    return constraint_set(j, f, c);
}

/* ---- Compiling ---- */

static grammar *compile_schema(grammar_compiler *compiler, const json_object *schema, error *err)
{
    if (!json_object_is_type(schema, json_type_string))
        return grammar_of_schema(compiler, schema, err);
    json_object *parsed = json_parse_object(json_span(schema), err);
    grammar *g = parsed ? grammar_of_schema(compiler, parsed, err) : NULL;
    json_object_put(parsed);
    return g;
}

static grammar *compile_calls(grammar_compiler *compiler, const constraint *c, error *err)
{
    size_t n_listed = json_object_array_length(c->value), n_tools = 0;
    grammar_tool *tools = xcalloc(n_listed, sizeof *tools);
    for (size_t i = 0; i < n_listed; i++) {
        const json_object *function = json_field(json_object_array_get_idx(c->value, i), "function");
        span name = json_span(json_field(function, "name"));
        if (!c->tool_name.data || span_equal(name, c->tool_name))
            tools[n_tools++] = (grammar_tool){name, json_field(function, "parameters")};
    }
    grammar *g = grammar_of_tool_calls(compiler, tools, n_tools, c->is_parallel, err);
    free(tools);
    return g;
}

static grammar *compile(grammar_compiler *compiler, const constraint *c, error *err)
{
    switch (c->kind) {
    case CONSTRAINT_SCHEMA:
        return compile_schema(compiler, c->value, err);
    case CONSTRAINT_REGEX:
        return grammar_of_regex(compiler, json_span(c->value), err);
    case CONSTRAINT_CHOICES:
        return grammar_of_choices(compiler, c->value, err);
    case CONSTRAINT_CALLS:
        return compile_calls(compiler, c, err);
    default:
        return grammar_of_any_object(compiler, err);
    }
}

bool constraint_compile(job *j, refusal *why)
{
    why->param = j->constraint.field;
    j->request.grammar = compile(j->service->grammars, &j->constraint, &why->cause);
    return j->request.grammar || error_prefix(&why->cause, "%s", why->param);
}
