#include "text/grammar/schema/value_rules.h"

#include "text/grammar/schema/normalise.h"
#include "text/grammar/schema/numbers.h"
#include "text/grammar/schema/object_rules.h"

#include <string.h>

/* This is enough for deep indentation, and stops a model from writing white space for ever. */
enum { MAX_WHITE_SPACE = 40 };

struct pending_value {
    struct pending_value *next;
    rule_id rule;
    schema_list schemas;
    value_types types;
};

/* ---- Rules that all schemas share ---- */

static memo_value *shared_rule(grammar_builder *b, const char *name)
{
    return memo_slot(&b->workspace, &b->named_rules, name, strlen(name));
}

rule_id white_space_rule(grammar_builder *b)
{
    memo_value *rule = shared_rule(b, "white space");
    if (rule->number == 0) {
        rule->number = ebnf_new_rule(&b->rules, RULE_ORDINARY);
        ebnf_add(&b->rules, rule->number, "[ \\n\\r\\t]{0,%d}", MAX_WHITE_SPACE);
    }
    return rule->number;
}

/* It may not spell a lone surrogate or U+0000, which many JSON readers refuse. */
rule_id any_string_rule(grammar_builder *b)
{
#define HEX "[0-9a-fA-F] "
    static const char *const escapes[] = {
        "[\"\\\\/bfnrt]",
        "\"u\" [1-9a-ce-fA-CE-F] " HEX HEX HEX,
        "\"u0\" [1-9a-fA-F] " HEX HEX,
        "\"u00\" [1-9a-fA-F] " HEX,
        "\"u000\" [1-9a-fA-F]",
        "\"u\" [dD] [0-7] " HEX HEX,
        "\"u\" [dD] [89abAB] " HEX HEX "\"\\\\u\" [dD] [c-fC-F] " HEX HEX,
    };
    ebnf *g = &b->rules;
    memo_value *rule = shared_rule(b, "string");
    if (rule->number == 0) {
        rule_id rest = rule->number = ebnf_new_rule(g, RULE_ORDINARY),
                escape = ebnf_new_rule(g, RULE_ORDINARY);
        ebnf_add(g, rest, "\"\\\"\"");
        ebnf_add(g, rest, "[ !#-\\[\\]-\\ud7ff\\ue000-\\U0010ffff] @%d", rest);
        ebnf_add(g, rest, "\"\\\\\" @%d", escape);
        for (size_t i = 0; i < COUNT_OF(escapes); i++)
            ebnf_add(g, escape, "%s @%d", escapes[i], rest);
    }
    return rule->number;
}

/* ---- Strings ---- */

static const regex *regex_of_strings(regex_pool *pool, const scalar_set *set)
{
    regex_list strings = {0};
    for (int32_t i = 0; i < set->list.count; i++)
        if (set->list.items[i]->type == TYPE_STRING)
            LIST_APPEND(pool->workspace, strings, regex_literal(pool, set->list.items[i]->string));
    return regex_any_of(pool, strings);
}

const regex *string_regex(schema_compiler *c, schema_list parts)
{
    regex_pool *pool = &c->builder->regexes;
    const regex *r = pool->any_text;
    for (int32_t i = 0; i < parts.count; i++) {
        const schema *s = parts.items[i];
        if (s->pattern.sure)
            r = regex_and(pool, r, s->pattern.sure);
        if (s->literals)
            r = regex_and(pool, r, regex_of_strings(pool, s->literals));
        if (s->excluded_literals)
            r = regex_and(pool, r, regex_not(pool, regex_of_strings(pool, s->excluded_literals)));
    }
    return r;
}

/* Two preferences narrow a string: its format, and matching in full a pattern that has no anchors, which is
 * usually what its author meant. Neither is needed for validity, so each is dropped if it leaves no string.
 */
static const regex *preferred_strings(schema_compiler *c, schema_list parts, bool in_format, bool in_full)
{
    regex_pool *pool = &c->builder->regexes;
    const regex *r = pool->any_text;
    for (int32_t i = 0; i < parts.count; i++) {
        schema own = *parts.items[i];
        if (in_full && own.pattern.whole)
            own.pattern.sure = own.pattern.whole;
        r = regex_and(pool, r, string_regex(c, (schema_list){.items = (const schema *[]){&own}, .count = 1}));
        if (in_format && own.format)
            r = regex_and(pool, r, own.format);
    }
    return r;
}

rule_id string_rule(schema_compiler *c, schema_list parts, const regex *filter, text_style style)
{
    grammar_builder *b = c->builder;
    count_range length = conjunction_limits(c, parts).length;
    rule_id rule = 0;
    for (int attempt = 0; attempt < 4 && !(rule && ebnf_can_match(&b->rules, rule)); attempt++) {
        const regex *r =
            regex_and(&b->regexes, filter, preferred_strings(c, parts, attempt < 2, attempt % 2 == 0));
        bool is_any = r == b->regexes.any_text && length.min == 0 && length.max == UNBOUNDED;
        rule = is_any && style.form == TEXT_JSON_STRING ? any_string_rule(b) : text_rule(b, r, length, style);
    }
    if (!rule && !c->is_lenient)
        schema_refuse(c, "pattern", "is too complex to enforce together with the string's other keywords");
    rule = rule ? rule : text_rule(b, b->regexes.any_text, length, style);
    return rule ? rule : ebnf_new_rule(&b->rules, RULE_ORDINARY);
}

/* ---- Arrays ---- */

static rule_id item_rule(schema_compiler *c, schema_list parts, int32_t index)
{
    schema_list schemas = {0};
    for (int32_t i = 0; i < parts.count; i++) {
        const schema *s = parts.items[i];
        const schema *item = index < s->prefix_items.count ? s->prefix_items.items[index] : s->items;
        if (item)
            LIST_APPEND(&c->builder->workspace, schemas, item);
    }
    return value_rule(c, schemas, ANY_TYPE);
}

/* Adds the ways to write so many more items, each after a comma, and then close the array. */
static void add_further_items(schema_compiler *c, rule_id rule, rule_id item, count_range count)
{
    ebnf *g = &c->builder->rules;
    rule_id space = white_space_rule(c->builder);
    if (count.min == 0)
        ebnf_add(g, rule, "\"]\"");
    if (count.min == 0 && count.max == UNBOUNDED)
        ebnf_add(g, rule, "\",\" @%d @%d @%d @%d", space, item, space, rule);
    else if (count.max > 0)
        ebnf_add(g, rule, "(\",\" @%d @%d @%d)%s \"]\"", space, item, space,
                 ebnf_count(g, MAX(count.min, 1), count.max));
}

/* A tuple has no further items unless a keyword describes or needs them. */
static void add_arrays(schema_compiler *c, rule_id rule, schema_list parts, count_range count)
{
    ebnf *g = &c->builder->rules;
    int32_t n_prefix = 0;
    bool describes_rest = false;
    for (int32_t i = 0; i < parts.count; i++) {
        n_prefix = MAX(n_prefix, parts.items[i]->prefix_items.count);
        describes_rest |= parts.items[i]->items != NULL;
    }
    if (n_prefix > 0 && !describes_rest)
        count.max = MIN(count.max, MAX(n_prefix, count.min));
    if (count.min > count.max)
        return;

    rule_id space = white_space_rule(c->builder), rest = ebnf_new_rule(g, RULE_ORDINARY);
    ebnf_add(g, rule, "\"[\" @%d @%d", space, rest);
    int32_t n_written = 0;
    for (; n_written < MIN(MAX(n_prefix, 1), count.max) && schema_can_go_on(c); n_written++) {
        rule_id next = ebnf_new_rule(g, RULE_ORDINARY);
        if (n_written >= count.min)
            ebnf_add(g, rest, "\"]\"");
        const char *comma = n_written > 0 ? ebnf_format(g, "\",\" @%d ", space) : "";
        ebnf_add(g, rest, "%s@%d @%d @%d", comma, item_rule(c, parts, n_written), space, next);
        rest = next;
    }
    count_range left = {MAX(count.min - n_written, 0),
                        count.max == UNBOUNDED ? UNBOUNDED : count.max - n_written};
    add_further_items(c, rest, left.max > 0 ? item_rule(c, parts, n_written) : 0, left);
}

/* ---- Values ---- */

static void add_scalar(schema_compiler *c, rule_id rule, schema_list parts, const scalar *value)
{
    if (conjunction_accepts(c, parts, value, SURELY))
        ebnf_add(&c->builder->rules, rule, "%s", ebnf_literal(&c->builder->rules, value->json));
}

static void add_numbers(schema_compiler *c, rule_id rule, schema_list parts, value_types types)
{
    text_style style = {.form = TEXT_BARE};
    rule_id numbers = text_rule(c->builder, number_regex(c, parts), ANY_COUNT, style);
    if (!numbers && c->is_lenient) {
        const schema *any_number = schema_new(c, types);
        numbers = text_rule(c->builder, number_regex(c, (schema_list){&any_number, 1, 1}), ANY_COUNT, style);
    }
    if (numbers)
        ebnf_add(&c->builder->rules, rule, "@%d", numbers);
    else
        schema_refuse(c, "multipleOf", "is too large to enforce within the number's bounds");
}

static void add_values(schema_compiler *c, rule_id rule, conjunction all)
{
    grammar_builder *b = c->builder;
    value_limits limits = conjunction_limits(c, all.parts);
    if (limits.literals) {
        for (int32_t i = 0; i < limits.literals->list.count && schema_can_go_on(c); i++)
            add_scalar(c, rule, all.parts, limits.literals->list.items[i]);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(c->constants); i++)
        add_scalar(c, rule, all.parts, c->constants[i]);
    if (limits.types & TYPE_NUMBER)
        add_numbers(c, rule, all.parts, limits.types);
    if (limits.types & TYPE_STRING)
        ebnf_add(&b->rules, rule, "\"\\\"\" @%d",
                 string_rule(c, all.parts, b->regexes.any_text, (text_style){.form = TEXT_JSON_STRING}));
    if (limits.types & TYPE_ARRAY)
        add_arrays(c, rule, all.parts, limits.n_items);
    if (limits.types & TYPE_OBJECT)
        object_add_json(c, rule, all);
}

/* A schema that only refers to another is that other one, and gets the same rule. */
static const schema *past_references(const schema *s)
{
    while (s->all_of.count == 1 && s->types == ANY_TYPE && !s->constrained_types && !s->format &&
           !s->advisory && s->choices.count == 0 && s->negations.count == 0)
        s = s->all_of.items[0];
    return s;
}

rule_id value_rule(schema_compiler *c, schema_list schemas, value_types types)
{
    workspace *w = &c->builder->workspace;
    schema_list distinct = {0};
    for (int32_t i = 0; i < schemas.count && workspace_spend(w, distinct.count); i++) {
        const schema *s = past_references(schemas.items[i]);
        bool is_new = true;
        for (int32_t j = 0; j < distinct.count; j++)
            is_new &= distinct.items[j] != s;
        if (is_new)
            LIST_APPEND(w, distinct, s);
    }
    buffer key = {0};
    buffer_append(&key, &types, sizeof types);
    for (int32_t i = 0; i < distinct.count; i++)
        buffer_append(&key, &distinct.items[i], sizeof *distinct.items);
    memo_value *slot = memo_slot(w, &c->value_rules, key.data, key.length);
    buffer_free(&key);
    if (slot->number == 0) {
        slot->number = ebnf_new_rule(&c->builder->rules, RULE_ORDINARY);
        struct pending_value pending = {
            .next = c->first_pending, .rule = slot->number, .schemas = distinct, .types = types};
        c->first_pending = workspace_copy(w, &pending, sizeof pending);
    }
    return slot->number;
}

/* Many alternatives differ only in parts that have no keywords of their own, such as the `anyOf` around each
 * optional use of one definition. They share a rule. */
static rule_id conjunction_rule(schema_compiler *c, conjunction all)
{
    buffer key = {0};
    value_types types = conjunction_limits(c, all.parts).types;
    buffer_append(&key, &types, sizeof types);
    for (int32_t i = 0; i < all.parts.count; i++) {
        const schema *s = all.parts.items[i];
        if (s->constrained_types & types || s->literals || s->format)
            buffer_append(&key, &s, sizeof s);
        if (s->unevaluated_properties) /* what it applies to depends on how the parts were reached */
            buffer_append(&key, all.parents.items, (size_t)all.parents.count * sizeof *all.parents.items);
    }
    memo_value *slot = memo_slot(&c->builder->workspace, &c->conjunction_rules, key.data, key.length);
    buffer_free(&key);
    if (slot->number == 0) {
        slot->number = ebnf_new_rule(&c->builder->rules, RULE_ORDINARY);
        add_values(c, slot->number, all);
    }
    return slot->number;
}

/* The keyword that most likely decided how much work a value took. */
static const char *main_keyword(schema_compiler *c, conjunction_list alternatives)
{
    if (alternatives.count != 1)
        return c->last_branching_keyword ? c->last_branching_keyword : "type";
    value_limits limits = conjunction_limits(c, alternatives.items[0].parts);
    if (limits.literals)
        return "enum";
    for (int32_t i = 0; i < alternatives.items[0].parts.count; i++) {
        const schema *s = alternatives.items[0].parts.items[i];
        if (s->pattern.sure || s->format)
            return s->pattern.sure ? "pattern" : "format";
        if (s->pattern_properties.count > 0 || (s->additional_properties && s->additional_properties->types))
            return s->pattern_properties.count > 0 ? "patternProperties" : "additionalProperties";
    }
    return limits.types & TYPE_OBJECT ? "properties" : limits.types & TYPE_ARRAY ? "items" : "type";
}

bool value_rules_finish(schema_compiler *c, rule_id root, error *err)
{
    while (c->first_pending && schema_can_go_on(c)) {
        const struct pending_value *pending = c->first_pending;
        c->first_pending = pending->next;
        int64_t work_before = c->builder->workspace.work_done;
        conjunction_list alternatives = schema_normalise(c, pending->schemas, pending->types);
        for (int32_t i = 0; i < alternatives.count && schema_can_go_on(c); i++)
            ebnf_add(&c->builder->rules, pending->rule, "@%d", conjunction_rule(c, alternatives.items[i]));
        grammar_builder_charge(c->builder, main_keyword(c, alternatives), work_before);
    }
    if (c->has_failed)
        return fail(err, "%s", c->failure.message);
    if (ebnf_can_match(&c->builder->rules, root))
        return true;
    if (c->unsatisfied_keyword)
        return fail(
            err, "no value was found that satisfies `%s`%s", c->unsatisfied_keyword,
            strcmp(c->unsatisfied_keyword, "oneOf") == 0 ? "; if its branches may overlap, use `anyOf`" : "");
    return fail(
        err, "the schema allows no value: look for a `type`, an `enum` or a bound that contradicts another "
             "keyword, or a name in `required` that is forbidden or recurses for ever");
}
