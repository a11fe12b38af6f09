#include "text/grammar/schema/schema.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void schema_compiler_init(schema_compiler *c, grammar_builder *b, bool is_lenient)
{
    *c = (schema_compiler){.builder = b, .is_lenient = is_lenient};
    c->false_schema = schema_new(c, 0);
    for (size_t i = 0; i < COUNT_OF(c->constants); i++) {
        json_object *constant = i > 0 ? json_object_new_boolean(i > 1) : NULL;
        c->constants[i] = schema_scalar(c, constant);
        json_object_put(constant);
    }
}

void schema_refuse(schema_compiler *c, const char *keyword, const char *reason)
{
    if (!c->has_failed)
        fail(&c->failure, "`%s` %s", keyword, reason);
    c->has_failed = true;
}

bool schema_can_go_on(const schema_compiler *c)
{
    return !c->has_failed && !workspace_is_spent(&c->builder->workspace);
}

schema *schema_new(schema_compiler *c, value_types types)
{
    schema *s = workspace_alloc(&c->builder->workspace, 1, sizeof *s);
    s->types = types;
    s->minimum.value = -INFINITY;
    s->maximum.value = INFINITY;
    s->length = ANY_COUNT;
    s->n_items = ANY_COUNT;
    s->n_properties = ANY_COUNT;
    return s;
}

/* Each node has one negation, so that a recursive schema leads to finitely many lists of nodes. */
const schema *schema_negated(schema_compiler *c, const schema *s, const char *keyword)
{
    memo_value *slot = memo_slot(&c->builder->workspace, &c->negations, &s, sizeof s);
    if (!slot->constant) {
        schema *negation = schema_new(c, ANY_TYPE);
        LIST_APPEND(&c->builder->workspace, negation->negations, {keyword, s});
        slot->constant = negation;
    }
    return slot->constant;
}

void schema_set_property(schema_compiler *c, schema *s, const char *name, const schema *value)
{
    LIST_APPEND(&c->builder->workspace, s->property_names, name);
    memo_slot(&c->builder->workspace, &s->properties, name, strlen(name))->constant = value;
}

const schema *schema_property(schema_compiler *c, const schema *s, const char *name)
{
    return memo_find(&c->builder->workspace, &s->properties, name, strlen(name)).constant;
}

/* ---- Scalars ---- */

/* An integer beyond int64_t is held as a double, but is still written with all its digits. */
long double schema_number(const json_object *value)
{
    buffer text = {0};
    json_write(&text, value, NULL);
    long double number = strpbrk(text.data, ".eE") ? json_object_get_double(value) : strtold(text.data, NULL);
    buffer_free(&text);
    return number;
}

const scalar *schema_scalar(schema_compiler *c, const json_object *value)
{
    workspace *w = &c->builder->workspace;
    scalar found = {.type = value ? TYPE_BOOLEAN : TYPE_NULL, .string = json_span(value)};
    if (json_object_is_type(value, json_type_string)) {
        found.type = TYPE_STRING;
    } else if (value && !json_object_is_type(value, json_type_boolean)) {
        found.number = schema_number(value);
        found.type = found.number == truncl(found.number) ? TYPE_INTEGER : TYPE_FRACTION;
    }
    buffer text = {0};
    /* 2.0 equals 2, and only the second spelling is an integer in every draft. */
    if (found.type == TYPE_INTEGER && json_object_is_type(value, json_type_double) &&
        fabsl(found.number) < 0x1p63L)
        buffer_printf(&text, "%lld", (long long)found.number);
    else
        json_write(&text, value, NULL);
    memo_value *slot = memo_slot(w, &c->scalars, text.data, text.length);
    if (!slot->constant) {
        found.json = (span){workspace_copy(w, text.data, text.length), text.length};
        slot->constant = workspace_copy(w, &found, sizeof found);
    }
    buffer_free(&text);
    return slot->constant;
}

bool scalar_set_has(schema_compiler *c, const scalar_set *set, const scalar *value)
{
    return memo_find(&c->builder->workspace, &set->members, &value, sizeof value).number != 0;
}
