/* Filters, tests, methods and global functions: one calling convention, and a table for each family. */
#pragma once

#include "text/jinja/value.h"

enum { MAX_ARGUMENTS = 32, MAX_BUILTIN_PARAMETERS = 5 };

/* The filtered value, or a method's object, comes first. */
typedef struct {
    size_t count;
    const char *names[MAX_ARGUMENTS]; /* null for those given by position */
    value values[MAX_ARGUMENTS];
} arguments;

typedef struct builtin {
    const char *name; /* null ends a table */
    /* Gets one value for each parameter, absent if it was not given. */
    value (*call)(run *r, const value *arg);
    size_t n_required;
    /* "*" collects further positional arguments as a tuple, and "**" further named ones as a dict. */
    const char *parameters[MAX_BUILTIN_PARAMETERS];
} builtin;

extern const builtin jinja_string_methods[], jinja_dict_methods[], jinja_loop_methods[], jinja_globals[],
    jinja_scalar_filters[], jinja_sequence_filters[], jinja_tests[];

/* Null if there is none. */
const builtin *jinja_find_method(value_kind kind, span name);
const builtin *jinja_find_global(span name);
/* These raise an error if there is none. */
const builtin *jinja_find_filter(run *r, span name);
const builtin *jinja_find_test(run *r, span name);

void jinja_add_argument(run *r, arguments *given, const char *name, value v);
/* Matches arguments to parameters as Python does. `bound` has one zeroed value for each parameter. */
void jinja_bind(run *r, const char *callee, const char *const *parameters, size_t n_parameters,
                const arguments *given, value *bound);
value jinja_call_builtin(run *r, const builtin *b, const arguments *given);

/* strings.c: Python's view of text. The methods that are also filters print their first argument. */

#define NOT_FOUND SIZE_MAX

size_t jinja_search(run *r, span text, span wanted, size_t from);
span jinja_trim_start(span text);
span jinja_trim_end(span text);
value jinja_strip(run *r, const value *arg);
value jinja_lower(run *r, const value *arg);
value jinja_upper(run *r, const value *arg);
value jinja_capitalize(run *r, const value *arg);
value jinja_title_words(run *r, const value *arg);
value jinja_replace(run *r, const value *arg);
value jinja_splitlines(run *r, const value *arg);

/* functions.c: a dict's entries as a list of pairs. */
value jinja_dict_items(run *r, const value *arg);
