#include "text/grammar/schema/violations.h"

#include <math.h>
#include <string.h>

typedef struct {
    schema_compiler *compiler;
    workspace *workspace;
    const char *keyword;
    schema_list context;
    value_types types; /* that the context allows */
    violations found;
} search;

/* Returns a new node for the caller to fill in. It is listed only if the context allows such values. */
static schema *add_violation(search *v, value_types types)
{
    schema *s = schema_new(v->compiler, types);
    s->constrained_types = types;
    if (types & v->types)
        LIST_APPEND(v->workspace, v->found.natural, s);
    return s;
}

/* A count can be too low or too high. Returns how many of the two ranges it has written. */
static int32_t counts_outside(count_range range, count_range outside[2])
{
    int32_t n = 0;
    if (range.min > 0)
        outside[n++] = (count_range){0, range.min - 1};
    if (range.max != UNBOUNDED)
        outside[n++] = (count_range){range.max + 1, UNBOUNDED};
    return n;
}

static void violate_scalar_keywords(search *v, const schema *s)
{
    if (s->literals)
        add_violation(v, s->types)->excluded_literals = s->literals;
    if (isfinite(s->minimum.value))
        add_violation(v, TYPE_NUMBER)->maximum = (number_bound){s->minimum.value, !s->minimum.is_exclusive};
    if (isfinite(s->maximum.value))
        add_violation(v, TYPE_NUMBER)->minimum = (number_bound){s->maximum.value, !s->maximum.is_exclusive};
    if (s->multiple_of) {
        add_violation(v, TYPE_INTEGER)->not_multiple_of = s->multiple_of;
        add_violation(v, TYPE_FRACTION);
    }
    count_range outside[2];
    for (int32_t i = counts_outside(s->length, outside); i-- > 0;)
        add_violation(v, TYPE_STRING)->length = outside[i];
    if (s->pattern.sure) {
        regex_pool *pool = &v->compiler->builder->regexes;
        add_violation(v, TYPE_STRING)->pattern = (string_pattern){
            .sure = regex_not(pool, s->pattern.possible),
            .possible = regex_not(pool, s->pattern.sure),
        };
    }
}

/* Of the items after the prefix, only the first is tried as the wrong one. */
static void violate_array_keywords(search *v, const schema *s)
{
    count_range outside[2];
    for (int32_t i = counts_outside(s->n_items, outside); i-- > 0;)
        add_violation(v, TYPE_ARRAY)->n_items = outside[i];
    for (int32_t i = 0; i < s->prefix_items.count + (s->items != NULL) && schema_can_go_on(v->compiler);
         i++) {
        schema *wrong = add_violation(v, TYPE_ARRAY);
        wrong->n_items.min = i + 1;
        wrong->items = schema_negated(v->compiler, v->compiler->false_schema, v->keyword);
        for (int32_t j = 0; j < i; j++)
            LIST_APPEND(v->workspace, wrong->prefix_items, wrong->items);
        const schema *item = i < s->prefix_items.count ? s->prefix_items.items[i] : s->items;
        LIST_APPEND(v->workspace, wrong->prefix_items, schema_negated(v->compiler, item, v->keyword));
    }
}

/* The names that the context lists or requires, in order, and as a set. */
static name_list names_in_context(const search *v, memo *set)
{
    name_list names = {0};
    for (int32_t i = 0; i < v->context.count && schema_can_go_on(v->compiler); i++) {
        const schema *part = v->context.items[i];
        for (int32_t j = 0; j < part->property_names.count + part->required.count; j++) {
            bool is_listed = j < part->property_names.count;
            const char *name = is_listed ? part->property_names.items[j]
                                         : part->required.items[j - part->property_names.count];
            if (is_listed && schema_property(v->compiler, part, name)->types == 0)
                continue;
            if (memo_slot(v->workspace, set, name, strlen(name))->number++ == 0)
                LIST_APPEND(v->workspace, names, name);
        }
    }
    return names;
}

static void add_wrong_values(search *v, const schema *s, const char *name, schema_list *out)
{
    schema_list applicable = {0};
    schema_add_property_schemas(v->compiler, s, (property_key){.name = name}, SURELY, &applicable);
    for (int32_t i = 0; i < applicable.count; i++) {
        schema *wrong = schema_new(v->compiler, TYPE_OBJECT);
        wrong->constrained_types = TYPE_OBJECT;
        LIST_APPEND(v->workspace, wrong->required, name);
        schema_set_property(v->compiler, wrong, name,
                            schema_negated(v->compiler, applicable.items[i], v->keyword));
        LIST_APPEND(v->workspace, *out, wrong);
    }
}

static void violate_object_keywords(search *v, const schema *s)
{
    memo is_known = {0};
    name_list known = names_in_context(v, &is_known);
    for (int32_t i = 0; i < s->required.count && schema_can_go_on(v->compiler); i++) {
        const char *name = s->required.items[i];
        schema *missing = add_violation(v, TYPE_OBJECT);
        schema_set_property(v->compiler, missing, name, v->compiler->false_schema);
        if (v->types == TYPE_OBJECT && !memo_find(v->workspace, &is_known, name, strlen(name)).number) {
            v->found.free_of_cost = missing;
            return;
        }
    }
    count_range outside[2];
    for (int32_t i = counts_outside(s->n_properties, outside); i-- > 0;)
        add_violation(v, TYPE_OBJECT)->n_properties = outside[i];
    for (int32_t i = 0; i < known.count && schema_can_go_on(v->compiler); i++)
        add_wrong_values(v, s, known.items[i], &v->found.natural);
    for (int32_t i = 0; i < s->property_names.count && schema_can_go_on(v->compiler); i++) {
        const char *name = s->property_names.items[i];
        if (!memo_find(v->workspace, &is_known, name, strlen(name)).number)
            add_wrong_values(v, s, name, &v->found.contrived);
    }
}

/* A `oneOf` could also fail by matching twice, which is not tried. */
static void violate_subschemas(search *v, const schema *s)
{
    for (int32_t i = 0; i < s->all_of.count; i++)
        LIST_APPEND(v->workspace, v->found.natural,
                    schema_negated(v->compiler, s->all_of.items[i], v->keyword));
    for (int32_t i = 0; i < s->negations.count; i++)
        LIST_APPEND(v->workspace, v->found.natural, s->negations.items[i].operand);
    for (int32_t i = 0; i < s->choices.count; i++) {
        schema *none = schema_new(v->compiler, ANY_TYPE);
        for (int32_t j = 0; j < s->choices.items[i].branches.count; j++)
            LIST_APPEND(v->workspace, none->negations, {v->keyword, s->choices.items[i].branches.items[j]});
        LIST_APPEND(v->workspace, v->found.natural, none);
    }
}

violations violations_of(schema_compiler *c, schema_negation negation, schema_list context)
{
    const schema *s = negation.operand;
    search v = {
        .compiler = c,
        .workspace = &c->builder->workspace,
        .keyword = negation.keyword,
        .context = context,
        .types = conjunction_limits(c, context).types,
    };
    if (v.types & ~s->types)
        add_violation(&v, ANY_TYPE & ~s->types)->constrained_types = 0;
    v.types &= s->types; /* values of the other types already fail */
    violate_scalar_keywords(&v, s);
    if (v.types & TYPE_ARRAY)
        violate_array_keywords(&v, s);
    if (v.types & s->constrained_types & TYPE_OBJECT)
        violate_object_keywords(&v, s);
    violate_subschemas(&v, s);
    if (v.types != conjunction_limits(c, context).types)
        v.found.free_of_cost = NULL; /* it would lose those other types */
    return v.found;
}
