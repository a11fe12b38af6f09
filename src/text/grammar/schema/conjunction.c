#include "text/grammar/schema/conjunction.h"

#include "base/utf8.h"

#include <math.h>
#include <string.h>

/* Limits on one proof that a conjunction is empty. */
enum { MAX_PROOF_STEPS = 1024, MAX_PROOF_DEPTH = 6 };

static count_range overlap(count_range a, count_range b)
{
    return (count_range){MAX(a.min, b.min), MIN(a.max, b.max)};
}

value_limits conjunction_limits(schema_compiler *c, schema_list parts)
{
    value_limits all = {
        .types = ANY_TYPE,
        .minimum.value = -INFINITY,
        .maximum.value = INFINITY,
        .length = ANY_COUNT,
        .n_items = ANY_COUNT,
        .n_properties = ANY_COUNT,
    };
    workspace_spend(&c->builder->workspace, 2 * (int64_t)parts.count);
    for (int32_t i = 0; i < parts.count; i++) {
        const schema *s = parts.items[i];
        all.types &= s->multiple_of ? s->types & ~TYPE_FRACTION : s->types;
        all.constrained_types |= s->constrained_types;
        if (s->literals && (!all.literals || s->literals->list.count < all.literals->list.count))
            all.literals = s->literals;
        if (s->constrained_types & TYPE_NUMBER) {
            if (s->minimum.value == all.minimum.value ? s->minimum.is_exclusive
                                                      : s->minimum.value > all.minimum.value)
                all.minimum = s->minimum;
            if (s->maximum.value == all.maximum.value ? s->maximum.is_exclusive
                                                      : s->maximum.value < all.maximum.value)
                all.maximum = s->maximum;
        }
        all.length = overlap(all.length, s->length);
        all.n_items = overlap(all.n_items, s->n_items);
        all.n_properties = overlap(all.n_properties, s->n_properties);
    }
    return all;
}

/* ---- Scalars ---- */

static bool is_in_order(long double low, long double high, bool must_differ)
{
    return must_differ ? low < high : low <= high;
}

static bool accepts_number(const schema *s, long double number)
{
    return is_in_order(s->minimum.value, number, s->minimum.is_exclusive) &&
           is_in_order(number, s->maximum.value, s->maximum.is_exclusive) &&
           (!s->multiple_of || fmodl(number, s->multiple_of) == 0) &&
           (!s->not_multiple_of || fmodl(number, s->not_multiple_of) != 0);
}

static bool matches(schema_compiler *c, string_pattern pattern, span text, certainty how)
{
    return regex_matches(&c->builder->regexes, how == SURELY ? pattern.sure : pattern.possible, text);
}

static bool accepts_string(schema_compiler *c, const schema *s, span text, certainty how)
{
    workspace_spend(&c->builder->workspace, (int64_t)text.length / 4);
    int64_t length = (int64_t)utf8_count(text);
    return length >= s->length.min && length <= s->length.max &&
           (!s->pattern.sure || matches(c, s->pattern, text, how));
}

bool conjunction_accepts(schema_compiler *c, schema_list parts, const scalar *value, certainty how)
{
    for (int32_t i = 0; i < parts.count && workspace_spend(&c->builder->workspace, 1); i++) {
        const schema *s = parts.items[i];
        if (!(s->types & value->type) || (s->literals && !scalar_set_has(c, s->literals, value)) ||
            (s->excluded_literals && scalar_set_has(c, s->excluded_literals, value)))
            return false;
        if (s->constrained_types & value->type & TYPE_NUMBER && !accepts_number(s, value->number))
            return false;
        if (s->constrained_types & value->type & TYPE_STRING && !accepts_string(c, s, value->string, how))
            return false;
    }
    return true;
}

/* ---- Properties ---- */

static bool key_matches(schema_compiler *c, property_key key, const pattern_property *property, certainty how)
{
    if (key.name)
        return matches(c, property->names, span_of(key.name), how);
    for (int32_t i = 0; i < key.patterns.count; i++)
        if (key.patterns.items[i] == property)
            return true;
    return false;
}

static bool is_described(schema_compiler *c, const schema *s, property_key key, certainty how)
{
    for (int32_t i = 0; i < s->pattern_properties.count; i++)
        if (key_matches(c, key, &s->pattern_properties.items[i], how))
            return true;
    return key.name && schema_property(c, s, key.name);
}

void schema_add_property_schemas(schema_compiler *c, const schema *s, property_key key, certainty how,
                                 schema_list *out)
{
    workspace *w = &c->builder->workspace;
    if (!workspace_spend(w, 1 + s->pattern_properties.count) || !(s->constrained_types & TYPE_OBJECT))
        return;
    const schema *listed = key.name ? schema_property(c, s, key.name) : NULL;
    if (listed)
        LIST_APPEND(w, *out, listed);
    for (int32_t i = 0; i < s->pattern_properties.count; i++)
        if (key_matches(c, key, &s->pattern_properties.items[i], how))
            LIST_APPEND(w, *out, s->pattern_properties.items[i].value);
    if (s->additional_properties && !listed && !is_described(c, s, key, how == SURELY ? POSSIBLY : SURELY))
        LIST_APPEND(w, *out, s->additional_properties);
}

/* Whether the part at `index`, or one that it brought in, describes the property. */
static bool is_evaluated(schema_compiler *c, conjunction all, int32_t index, property_key key)
{
    for (int32_t i = index; i < all.parts.count && workspace_spend(&c->builder->workspace, 4); i++) {
        int32_t ancestor = i;
        while (ancestor > index)
            ancestor = all.parents.items[ancestor];
        const schema *s = all.parts.items[i];
        if (ancestor == index && !s->is_constant &&
            (s->additional_properties || (i > index && s->unevaluated_properties) ||
             (s->lists_properties && is_described(c, s, key, SURELY))))
            return true;
    }
    return false;
}

schema_list conjunction_property_schemas(schema_compiler *c, conjunction all, property_key key)
{
    schema_list found = {0};
    for (int32_t i = 0; i < all.parts.count; i++) {
        const schema *s = all.parts.items[i];
        schema_add_property_schemas(c, s, key, POSSIBLY, &found);
        if (s->unevaluated_properties && !is_evaluated(c, all, i, key))
            LIST_APPEND(&c->builder->workspace, found, s->unevaluated_properties);
    }
    return found;
}

/* ---- Proving that a conjunction is empty ----
 *
 * The conjunction under test is the top of the compiler's scratch stack, from `first` on. Leaving a part or a
 * keyword out can lose a proof, but never makes a wrong one. */

typedef struct {
    schema_compiler *compiler;
    int32_t n_steps;
} proof;

static schema_list top_of_stack(const schema_compiler *c, int32_t first)
{
    return (schema_list){.items = c->scratch.items + first, .count = c->scratch.count - first};
}

/* Pushes the `allOf` schemas of those on the stack from `first` on. */
static void push_all_of(proof *p, int32_t first)
{
    schema_list *stack = &p->compiler->scratch;
    for (int32_t i = first; i < stack->count; i++)
        for (int32_t j = 0; j < stack->items[i]->all_of.count && stack->count - first < MAX_PROOF_STEPS; j++)
            LIST_APPEND(&p->compiler->builder->workspace, *stack, stack->items[i]->all_of.items[j]);
}

static bool is_empty(proof *p, int32_t first, int32_t first_with_choices, int32_t depth);

static bool lacks_a_required_property(proof *p, schema_list parts, int32_t depth)
{
    schema_compiler *c = p->compiler;
    int32_t top = c->scratch.count;
    for (int32_t i = parts.count; i-- > 0;) {
        for (int32_t j = 0; j < parts.items[i]->required.count && p->n_steps < MAX_PROOF_STEPS; j++) {
            property_key key = {.name = parts.items[i]->required.items[j]};
            for (int32_t k = 0; k < parts.count; k++)
                schema_add_property_schemas(c, parts.items[k], key, SURELY, &c->scratch);
            /* A schema rarely contradicts itself, unless it is simply false. */
            bool is_worth_trying =
                c->scratch.count > top + 1 || (c->scratch.count > top && !c->scratch.items[top]->types);
            push_all_of(p, top);
            bool is_impossible = is_worth_trying && is_empty(p, top, top, depth + 1);
            c->scratch.count = top;
            if (is_impossible)
                return true;
        }
    }
    return false;
}

static bool has_no_possible_branch(proof *p, int32_t first, schema_choice choice, int32_t depth)
{
    schema_compiler *c = p->compiler;
    int32_t top = c->scratch.count;
    bool is_impossible = true;
    for (int32_t i = 0; is_impossible && i < choice.branches.count; i++) {
        LIST_APPEND(&c->builder->workspace, c->scratch, choice.branches.items[i]);
        push_all_of(p, top);
        is_impossible = is_empty(p, first, top, depth + 1);
        c->scratch.count = top;
    }
    return is_impossible;
}

static value_types types_within_limits(value_limits limits)
{
    value_types types = limits.types;
    if (!is_in_order(limits.minimum.value, limits.maximum.value,
                     limits.minimum.is_exclusive || limits.maximum.is_exclusive))
        types &= ~TYPE_NUMBER;
    if (limits.length.min > limits.length.max)
        types &= ~TYPE_STRING;
    if (limits.n_items.min > limits.n_items.max)
        types &= ~TYPE_ARRAY;
    if (limits.n_properties.min > limits.n_properties.max)
        types &= ~TYPE_OBJECT;
    return types;
}

static bool is_empty(proof *p, int32_t first, int32_t first_with_choices, int32_t depth)
{
    schema_compiler *c = p->compiler;
    if (depth > MAX_PROOF_DEPTH || ++p->n_steps > MAX_PROOF_STEPS || !schema_can_go_on(c))
        return false;
    schema_list parts = top_of_stack(c, first);
    value_limits limits = conjunction_limits(c, parts);
    value_types types = types_within_limits(limits);
    if (types == 0)
        return true;
    if (limits.literals) {
        int32_t i = 0;
        while (i < limits.literals->list.count &&
               !conjunction_accepts(c, parts, limits.literals->list.items[i], POSSIBLY))
            i++;
        if (i == limits.literals->list.count)
            return true;
    }
    if (types == TYPE_OBJECT && lacks_a_required_property(p, parts, depth))
        return true;
    for (int32_t i = first_with_choices - first; i < parts.count; i++)
        for (int32_t j = 0; j < parts.items[i]->choices.count; j++)
            if (has_no_possible_branch(p, first, parts.items[i]->choices.items[j], depth))
                return true;
    return false;
}

bool conjunction_is_surely_empty(schema_compiler *c, schema_list parts, const schema *other)
{
    proof p = {.compiler = c};
    c->scratch.count = 0;
    for (int32_t i = 0; i < parts.count; i++)
        LIST_APPEND(&c->builder->workspace, c->scratch, parts.items[i]);
    if (other)
        LIST_APPEND(&c->builder->workspace, c->scratch, other);
    push_all_of(&p, parts.count);
    return is_empty(&p, 0, parts.count, 0);
}
