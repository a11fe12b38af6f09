/* Finding a builtin by name, and passing arguments to it or to a macro. */
#include "text/jinja/builtins.h"

#include <string.h>

static const builtin *find(const builtin *table, span name)
{
    for (; name.length > 0 && table->name; table++)
        if (table->name[0] == name.data[0] && span_equal(span_of(table->name), name))
            return table;
    return NULL;
}

const builtin *jinja_find_method(value_kind kind, span name)
{
    return kind == VALUE_STRING ? find(jinja_string_methods, name)
           : kind == VALUE_DICT ? find(jinja_dict_methods, name)
           : kind == VALUE_LOOP ? find(jinja_loop_methods, name)
                                : NULL;
}

const builtin *jinja_find_global(span name)
{
    return find(jinja_globals, name);
}

const builtin *jinja_find_filter(run *r, span name)
{
    const builtin *filter = find(jinja_scalar_filters, name);
    if (!filter)
        filter = find(jinja_sequence_filters, name);
    if (!filter)
        jinja_raise(r, "the filter '%.*s' is not supported", (int)name.length, name.data);
    return filter;
}

const builtin *jinja_find_test(run *r, span name)
{
    const builtin *test = find(jinja_tests, name);
    if (!test)
        jinja_raise(r, "the test '%.*s' is not supported", (int)name.length, name.data);
    return test;
}

void jinja_add_argument(run *r, arguments *given, const char *name, value v)
{
    if (given->count == MAX_ARGUMENTS)
        jinja_raise(r, "a call has more than %d arguments", MAX_ARGUMENTS);
    given->names[given->count] = name;
    given->values[given->count++] = v;
}

static size_t index_of(const char *name, const char *const *parameters, size_t n_parameters)
{
    for (size_t i = 0; i < n_parameters; i++)
        if (parameters[i][0] == name[0] && strcmp(parameters[i], name) == 0)
            return i;
    return NOT_FOUND;
}

void jinja_bind(run *r, const char *callee, const char *const *parameters, size_t n_parameters,
                const arguments *given, value *bound)
{
    size_t rest_at = index_of("*", parameters, n_parameters),
           named_at = index_of("**", parameters, n_parameters);
    size_t n_plain = n_parameters - (rest_at != NOT_FOUND) - (named_at != NOT_FOUND);
    list_builder rest = {0};
    if (named_at != NOT_FOUND)
        bound[named_at] = jinja_new_dict(r, VALUE_DICT);

    for (size_t i = 0; i < given->count; i++) {
        const char *name = given->names[i];
        size_t at = name ? index_of(name, parameters, n_plain) : i;
        if (at < n_plain && bound[at].kind != VALUE_ABSENT)
            jinja_raise(r, "'%s' got the argument '%s' twice", callee, parameters[at]);
        else if (at < n_plain)
            bound[at] = given->values[i];
        else if (name && named_at != NOT_FOUND)
            jinja_dict_set(r, bound[named_at].dict, TEXT(name), given->values[i]);
        else if (name)
            jinja_raise(r, "'%s' takes no argument named '%s'", callee, name);
        else if (rest_at != NOT_FOUND)
            jinja_push(r, &rest, given->values[i]);
        else
            jinja_raise(r, "'%s' got too many arguments", callee);
    }
    if (rest_at != NOT_FOUND)
        bound[rest_at] = jinja_finish_list(rest, VALUE_TUPLE);
}

value jinja_call_builtin(run *r, const builtin *b, const arguments *given)
{
    size_t n_parameters = MAX_BUILTIN_PARAMETERS;
    while (n_parameters > 0 && !b->parameters[n_parameters - 1])
        n_parameters--;
    value bound[MAX_BUILTIN_PARAMETERS] = {0};
    jinja_bind(r, b->name, b->parameters, n_parameters, given, bound);
    for (size_t i = 0; i < b->n_required; i++)
        if (bound[i].kind == VALUE_ABSENT)
            jinja_raise(r, "'%s' needs the argument '%s'", b->name, b->parameters[i]);
    jinja_enter(r);
    value result = b->call(r, bound);
    jinja_leave(r);
    return result;
}
