/* A template's values, which behave as Python's do. They live in the run, or borrow from the template or
 * the context. Only a namespace ever changes. Functions raise an error where Python would. */
#pragma once

#include "text/jinja.h"
#include "text/jinja/run.h"

typedef enum {
    VALUE_ABSENT, /* an argument that was not given; templates never see it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_GENERATOR, /* what `map` and `select` give: always true, and with no length or index */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
} value_kind;

typedef struct value value;
typedef struct dict dict;

typedef struct {
    const value *items;
    size_t count;
} sequence;

typedef struct {
    sequence over;
    size_t index;
} loop;

struct value {
    value_kind kind;
    union {
        span missing_name; /* of an undefined value, for errors */
        int64_t integer;   /* also a bool's */
        struct {
            double real;          /* always finite */
            const char *spelling; /* of an integer beyond 64 bits in the context, or null */
        };
        span string; /* valid UTF-8 */
        sequence sequence;
        dict *dict; /* also a namespace's */
        const loop *loop;
        struct {
            const struct statement *definition;
            struct scope *closure;
        };
        struct {
            const struct builtin *function;
            const value *self; /* of a method, or null */
        };
    };
};

typedef struct {
    value key, value;
} entry;

/* Starts zeroed. Entries stay in the order of insertion. */
struct dict {
    entry *entries;
    size_t count, capacity;
};

/* Starts zeroed. */
typedef struct {
    value *items;
    size_t count, capacity;
} list_builder;

#define NONE ((value){.kind = VALUE_NONE})
#define UNDEFINED(name) ((value){.kind = VALUE_UNDEFINED, .missing_name = (name)})
#define BOOL(truth) ((value){.kind = VALUE_BOOL, .integer = (truth) != 0})
#define INT(number) ((value){.kind = VALUE_INT, .integer = (int64_t)(number)})
#define STRING(text) ((value){.kind = VALUE_STRING, .string = (text)})
#define TEXT(literal) STRING(span_of(literal))

/* value.c: making and inspecting */

value jinja_float(run *r, double number);
/* `classifier` may be null. Strings that it does not classify have the given origin. */
value jinja_from_json(run *r, const json_object *json, text_origin origin,
                      const jinja_classifier *classifier);
value jinja_pair(run *r, value first, value second);
void jinja_push(run *r, list_builder *list, value item);
value jinja_finish_list(list_builder list, value_kind kind);

/* A dict or a namespace. */
value jinja_new_dict(run *r, value_kind kind);
/* Null if the key is absent. */
value *jinja_dict_find(run *r, const dict *d, value key);
void jinja_dict_set(run *r, dict *d, value key, value item);

const char *jinja_type_name(value v);
bool jinja_is_given(value argument); /* neither absent nor none */
bool jinja_is_number(value v);
bool jinja_is_list(value v); /* or tuple */
bool jinja_is_iterable(value v);
bool jinja_is_true(value v);
bool jinja_equal(run *r, value a, value b);
/* Negative, zero or positive. */
int jinja_compare(run *r, value a, value b);

/* Raises "expected WHAT, not TYPE", or names the value if it is undefined. */
__attribute__((noreturn)) void jinja_expected(run *r, const char *what, value found);
void jinja_require_defined(run *r, value v);
int64_t jinja_as_int(run *r, value v);
double jinja_as_real(run *r, value v);
span jinja_as_string(run *r, value v);
const dict *jinja_as_dict(run *r, value v);

/* What a loop would visit: a string's characters, a dict's keys, nothing if undefined. */
sequence jinja_items(run *r, value v);
size_t jinja_length(run *r, value v);

/* print.c: str() and json.dumps() */

void jinja_print(run *r, value v);
span jinja_str(run *r, value v);

typedef struct {
    span item_separator, key_separator;
    span indent; /* with null data for one line */
    bool ensure_ascii, sort_keys;
} jinja_json_style;

span jinja_dumps(run *r, value v, const jinja_json_style *style);

/* access.c: a.b, a[b], a[b:c:d] and `in`. What is missing is undefined. */

value jinja_attribute(run *r, value v, span name);
value jinja_item(run *r, value v, value key);
value jinja_slice(run *r, value v, value start, value stop, value step);
bool jinja_contains(run *r, value container, value item);

/* operators.c */

typedef enum {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_CONCAT,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
} binary_op;

const char *jinja_symbol(binary_op op);
value jinja_operate(run *r, binary_op op, value a, value b);
