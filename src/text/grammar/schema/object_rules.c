#include "text/grammar/schema/object_rules.h"

#include "base/utf8.h"
#include "text/grammar/regex/dfa.h"
#include "text/grammar/schema/normalise.h"
#include "text/grammar/schema/value_rules.h"

#include <string.h>

enum {
    MAX_PATTERN_COMBINATIONS = 64,
    MAX_PATTERNS = 256,
    MAX_EXCLUDED_BYTES = 512, /* of the listed names, for an unlisted one to be compared with them in full */
};

typedef struct {
    const char *text; /* EBNF for the name and the value */
    bool is_required;
} member;

/* A point among the members: the next that may be listed, and how many have been written. */
typedef struct {
    int32_t index, count;
    int32_t needs_member; /* 1 after a separator; an int so that the struct has no padding */
} member_position;

typedef struct {
    schema_compiler *compiler;
    grammar_builder *builder;
    conjunction all;
    const member_syntax *syntax;
    count_range count;

    const regex *valid_names; /* by `propertyNames` */
    count_range name_length;
    name_list names;
    LIST_OF(member) members;
    int32_t last_required;
    LIST_OF(const pattern_property *) patterns;
    rule_id unlisted_member; /* 0 if there can be none */
    int32_t n_combinations;

    bool counts_all; /* otherwise the maximum can be reached only with unlisted members */
    memo rules;
    LIST_OF(member_position) positions;
} object_writer;

/* ---- Names ---- */

static void find_valid_names(object_writer *o)
{
    regex_pool *pool = &o->builder->regexes;
    schema_list schemas = {0};
    for (int32_t i = 0; i < o->all.parts.count; i++)
        if (o->all.parts.items[i]->names)
            LIST_APPEND(pool->workspace, schemas, o->all.parts.items[i]->names);
    o->valid_names = schemas.count > 0 ? pool->nothing : pool->any_text;
    o->name_length = ANY_COUNT;
    conjunction_list alternatives =
        schemas.count > 0 ? schema_normalise(o->compiler, schemas, TYPE_STRING) : (conjunction_list){0};
    for (int32_t i = 0; i < alternatives.count; i++) {
        const regex *names = string_regex(o->compiler, alternatives.items[i].parts);
        count_range length = conjunction_limits(o->compiler, alternatives.items[i].parts).length;
        if (alternatives.count == 1)
            o->name_length = length;
        else
            names = regex_and(pool, names, regex_repeat(pool, pool->any_character, length.min, length.max));
        o->valid_names = regex_or(pool, o->valid_names, names);
    }
}

static bool is_valid_name(object_writer *o, const char *name)
{
    int64_t length = (int64_t)utf8_count(span_of(name));
    return length >= o->name_length.min && length <= o->name_length.max &&
           regex_matches(&o->builder->regexes, o->valid_names, span_of(name));
}

static const char *listed_name(object_writer *o, const char *name)
{
    ebnf *g = &o->builder->rules;
    if (o->syntax->name_style.form == TEXT_UNTIL_TOKEN)
        return ebnf_format(g, "%s %s Token(%d)", o->syntax->before_name, ebnf_literal(g, span_of(name)),
                           o->syntax->name_style.end_token);
    buffer quoted = {0};
    json_write_string(&quoted, span_of(name));
    const char *text = ebnf_literal(g, buffer_span(&quoted));
    buffer_free(&quoted);
    return text;
}

static bool has_false(schema_list schemas)
{
    for (int32_t i = 0; i < schemas.count; i++)
        if (schemas.items[i]->types == 0)
            return true;
    return false;
}

/* ---- Listed properties ---- */

static void add_names(object_writer *o, name_list names, memo *is_required, bool are_required)
{
    enum { OPTIONAL = 1, REQUIRED };
    workspace *w = &o->builder->workspace;
    for (int32_t i = 0; i < names.count && !workspace_is_spent(w); i++) {
        memo_value *slot = memo_slot(w, is_required, names.items[i], strlen(names.items[i]));
        if (slot->number == 0)
            LIST_APPEND(w, o->names, names.items[i]);
        slot->number = are_required ? REQUIRED : MAX(slot->number, OPTIONAL);
    }
}

/* A required name that no part describes is listed too. Returns false if a required one is impossible. */
static bool find_members(object_writer *o)
{
    workspace *w = &o->builder->workspace;
    memo kinds = {0};
    for (int32_t i = 0; i < o->all.parts.count; i++)
        add_names(o, o->all.parts.items[i]->property_names, &kinds, false);
    for (int32_t i = 0; i < o->all.parts.count; i++)
        add_names(o, o->all.parts.items[i]->required, &kinds, true);
    o->last_required = -1;
    for (int32_t i = 0; i < o->names.count && schema_can_go_on(o->compiler); i++) {
        property_key key = {.name = o->names.items[i]};
        bool is_required = memo_find(w, &kinds, key.name, strlen(key.name)).number > 1;
        schema_list schemas = conjunction_property_schemas(o->compiler, o->all, key);
        if (has_false(schemas) || !is_valid_name(o, key.name)) {
            if (is_required)
                return false;
            continue;
        }
        if (is_required)
            o->last_required = o->members.count;
        const char *text =
            ebnf_format(&o->builder->rules, "%s %s %s", listed_name(o, key.name), o->syntax->before_value,
                        o->syntax->value(o->compiler, o->syntax, key, schemas));
        LIST_APPEND(w, o->members, {text, is_required});
    }
    return true;
}

/* ---- Unlisted properties ---- */

/* An unlisted name must differ from every listed one, or it would give that property a second, unchecked
 * value. To keep the automaton small when there are many names, it may not even begin like one of them. */
static const regex *listed_names(object_writer *o)
{
    regex_pool *pool = &o->builder->regexes;
    size_t n_bytes = 0;
    for (int32_t i = 0; i < o->names.count; i++)
        n_bytes += strlen(o->names.items[i]);
    size_t max_bytes =
        n_bytes > MAX_EXCLUDED_BYTES ? MAX(MAX_EXCLUDED_BYTES / (size_t)o->names.count, 2) : n_bytes;
    regex_list names = {0};
    for (int32_t i = 0; i < o->names.count; i++) {
        span name = span_of(o->names.items[i]);
        size_t n_kept = 0;
        while (n_kept < MIN(name.length, max_bytes))
            utf8_next(name, &n_kept);
        const regex *start = regex_literal(pool, (span){name.data, n_kept});
        LIST_APPEND(pool->workspace, names,
                    n_kept < name.length ? regex_concat(pool, start, pool->any_text) : start);
    }
    return regex_any_of(pool, names);
}

static void add_unlisted(object_writer *o, const regex *names, property_key key)
{
    grammar_builder *b = o->builder;
    schema_list schemas = conjunction_property_schemas(o->compiler, o->all, key);
    if (has_false(schemas))
        return;
    o->n_combinations++;
    names = regex_and(&b->regexes, names, regex_not(&b->regexes, listed_names(o)));
    bool is_any = names == b->regexes.any_text && o->name_length.min == 0 && o->name_length.max == UNBOUNDED;
    rule_id name = is_any && o->syntax->name_style.form == TEXT_JSON_STRING
                       ? any_string_rule(b)
                       : text_rule(b, names, o->name_length, o->syntax->name_style);
    if (!name) {
        schema_refuse(o->compiler, o->patterns.count > 0 ? "patternProperties" : "propertyNames",
                      "is too complex to enforce");
        return;
    }
    if (!o->unlisted_member)
        o->unlisted_member = ebnf_new_rule(&b->rules, RULE_ORDINARY);
    ebnf_add(&b->rules, o->unlisted_member, "%s @%d %s %s", o->syntax->before_name, name,
             o->syntax->before_value, o->syntax->value(o->compiler, o->syntax, key, schemas));
}

/* Splits the names by which patterns they match, from the pattern at `index` on. A name's value must match
 * the schemas of all its patterns. */
static void split_by_patterns(object_writer *o, const regex *names, property_key key, int32_t index,
                              bool is_open)
{
    regex_pool *pool = &o->builder->regexes;
    dfa automaton;
    if (o->n_combinations == MAX_PATTERN_COMBINATIONS || !schema_can_go_on(o->compiler) ||
        (index > 0 && dfa_build(pool, names, &automaton) && automaton.count == 0))
        return;
    if (index == o->patterns.count) {
        if (is_open || key.patterns.count > 0)
            add_unlisted(o, names, key);
        return;
    }
    const pattern_property *pattern = o->patterns.items[index];
    if (is_open || key.patterns.count > 0 || index + 1 < o->patterns.count)
        split_by_patterns(o, regex_and(pool, names, regex_not(pool, pattern->names.possible)), key, index + 1,
                          is_open);
    LIST_APPEND(pool->workspace, key.patterns, pattern);
    split_by_patterns(o, regex_and(pool, names, pattern->names.sure), key, index + 1, is_open);
}

/* Names that nothing describes are generated only if the schema asks for them or describes no others. */
static void find_unlisted_members(object_writer *o)
{
    bool is_invited = o->count.min > o->members.count, is_closed = o->syntax->is_closed;
    for (int32_t i = 0; i < o->all.parts.count; i++) {
        const schema *s = o->all.parts.items[i];
        is_invited |= s->additional_properties || s->unevaluated_properties;
        is_closed |= s->lists_properties;
        for (int32_t j = 0; j < s->pattern_properties.count; j++)
            LIST_APPEND(&o->builder->workspace, o->patterns, &s->pattern_properties.items[j]);
    }
    if (o->patterns.count > MAX_PATTERNS)
        schema_refuse(o->compiler, "patternProperties", "has too many patterns");
    split_by_patterns(o, regex_and(&o->builder->regexes, o->valid_names, o->syntax->allowed_names),
                      (property_key){0}, 0, is_invited || !is_closed);
}

/* ---- The sequence of members ---- */

/* Members are counted only as far as a limit can depend on the count. */
static rule_id rule_at(object_writer *o, member_position at)
{
    at.count = MIN(at.count, o->counts_all ? o->count.max : o->count.min);
    memo_value *slot = memo_slot(&o->builder->workspace, &o->rules, &at, sizeof at);
    if (slot->number == 0) {
        slot->number = ebnf_new_rule(&o->builder->rules, RULE_ORDINARY);
        LIST_APPEND(&o->builder->workspace, o->positions, at);
    }
    return slot->number;
}

static bool may_close(const object_writer *o, member_position at)
{
    return at.index > o->last_required && at.count >= o->count.min;
}

/* Unlisted names can repeat, so however many there are, they count as one towards the minimum. */
static void add_unlisted_run(object_writer *o, rule_id rule, int32_t count)
{
    ebnf *g = &o->builder->rules;
    const member_syntax *syntax = o->syntax;
    if (!o->unlisted_member || count + 1 < o->count.min)
        return;
    if (o->count.max == UNBOUNDED) {
        rule_id rest = ebnf_new_rule(g, RULE_ORDINARY);
        ebnf_add(g, rule, "@%d @%d", o->unlisted_member, rest);
        ebnf_add(g, rest, "%s", syntax->closing);
        ebnf_add(g, rest, "%s @%d @%d", syntax->separator, o->unlisted_member, rest);
        return;
    }
    int32_t n_more = o->count.max - 1 - (o->counts_all ? count : o->members.count);
    ebnf_add(g, rule, "@%d (%s @%d)%s %s", o->unlisted_member, syntax->separator, o->unlisted_member,
             ebnf_count(g, 0, n_more), syntax->closing);
}

static void write_position(object_writer *o, member_position at)
{
    ebnf *g = &o->builder->rules;
    rule_id rule = rule_at(o, at);
    if (!at.needs_member) {
        if (may_close(o, at))
            ebnf_add(g, rule, "%s", o->syntax->closing);
        if (at.count < o->count.max)
            ebnf_add(g, rule, "%s @%d", o->syntax->separator,
                     rule_at(o, (member_position){at.index, at.count, true}));
    } else if (at.index == o->members.count) {
        add_unlisted_run(o, rule, at.count);
    } else {
        const member *next = &o->members.items[at.index];
        ebnf_add(g, rule, "%s @%d", next->text,
                 rule_at(o, (member_position){at.index + 1, at.count + 1, false}));
        if (!next->is_required)
            ebnf_add(g, rule, "@%d", rule_at(o, (member_position){at.index + 1, at.count, true}));
    }
}

rule_id object_members_rule(schema_compiler *c, conjunction all, const member_syntax *syntax)
{
    ebnf *g = &c->builder->rules;
    rule_id rule = ebnf_new_rule(g, RULE_ORDINARY);
    object_writer o = {
        .compiler = c,
        .builder = c->builder,
        .all = all,
        .syntax = syntax,
        .count = conjunction_limits(c, all.parts).n_properties,
    };
    find_valid_names(&o);
    if (o.count.min > o.count.max || !find_members(&o))
        return rule;
    find_unlisted_members(&o);
    if (o.unlisted_member && o.count.min > o.members.count + 1) {
        if (!c->is_lenient)
            schema_refuse(c, "minProperties",
                          "is supported only if all but one of the properties can be listed ones");
        o.count.min = o.members.count + 1;
    }
    o.counts_all = o.count.max <= o.members.count;

    if (may_close(&o, (member_position){0}))
        ebnf_add(g, rule, "%s", syntax->closing);
    if (o.count.max > 0)
        ebnf_add(g, rule, "@%d", rule_at(&o, (member_position){.needs_member = true}));
    for (int32_t i = 0; i < o.positions.count && schema_can_go_on(c); i++)
        write_position(&o, o.positions.items[i]);
    return rule;
}

/* ---- JSON ---- */

static const char *json_value(schema_compiler *c, const member_syntax *syntax, property_key key,
                              schema_list schemas)
{
    (void)syntax;
    (void)key;
    return ebnf_format(&c->builder->rules, "@%d @%d", value_rule(c, schemas, ANY_TYPE),
                       white_space_rule(c->builder));
}

void object_add_json(schema_compiler *c, rule_id rule, conjunction all)
{
    ebnf *g = &c->builder->rules;
    rule_id space = white_space_rule(c->builder);
    member_syntax syntax = {
        .before_name = "\"\\\"\"",
        .before_value = ebnf_format(g, "@%d \":\" @%d", space, space),
        .separator = ebnf_format(g, "\",\" @%d", space),
        .closing = "\"}\"",
        .name_style.form = TEXT_JSON_STRING,
        .allowed_names = c->builder->regexes.any_text,
        .value = json_value,
    };
    ebnf_add(g, rule, "\"{\" @%d @%d", space, object_members_rule(c, all, &syntax));
}
