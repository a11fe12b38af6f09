/* A depth-first search. It picks a branch of each choice (`anyOf`, `oneOf`, `if`, a dependency), and then one
 * way to fail each schema that must not match, backing out as soon as the parts so far contradict each other.
 * Most branches of a `oneOf` exclude the others by their type or by a constant, and then cost nothing more.
 */
#include "text/grammar/schema/normalise.h"

#include "text/grammar/schema/violations.h"

enum {
    MAX_ALTERNATIVES = 1024,
    MAX_DEPTH = 1024,
    /* The ways to fail several schemas multiply and overlap. For each pick of branches, the search keeps the
     * first few that it finds. */
    MAX_NEGATED_ALTERNATIVES = 32,
    MAX_NEGATION_STEPS = 2048,
};

/* What a lenient compiler gives up, in this order, when it finds no value or too many alternatives. */
typedef enum { ENFORCE_ALL, SKIP_NEGATIONS, SKIP_CHOICES } strictness;

typedef struct {
    schema_choice choice;
    int32_t owner; /* the index of its part */
} open_choice;

typedef struct {
    schema_compiler *compiler;
    workspace *workspace;
    strictness level;
    conjunction current;
    LIST_OF(open_choice) choices;
    LIST_OF(schema_negation) negations;
    conjunction_list found;
    bool is_negating;
    int32_t n_found_before_negating, n_negation_steps;
    const char *last_keyword, *overflowed_keyword, *unsatisfied_keyword;
} search;

/* How many choices and negations are settled. */
typedef struct {
    int32_t n_choices, n_negations, depth;
    bool has_settled_types;
} progress;

static void add_part(search *x, const schema *s, int32_t parent)
{
    conjunction *current = &x->current;
    if (!workspace_spend(x->workspace, 1 + current->parts.count / 4))
        return;
    for (int32_t i = 0; i < current->parts.count; i++)
        if (current->parts.items[i] == s)
            return;
    int32_t index = current->parts.count;
    LIST_APPEND(x->workspace, current->parts, s);
    LIST_APPEND(x->workspace, current->parents, parent);
    for (int32_t i = 0; i < s->choices.count && x->level < SKIP_CHOICES; i++)
        LIST_APPEND(x->workspace, x->choices, {s->choices.items[i], index});
    for (int32_t i = 0; i < s->negations.count && x->level < SKIP_NEGATIONS; i++)
        LIST_APPEND(x->workspace, x->negations, s->negations.items[i]);
    for (int32_t i = 0; i < s->all_of.count; i++)
        add_part(x, s->all_of.items[i], index);
    if (s->advisory)
        add_part(x, s->advisory, -1);
}

static bool should_go_on(const search *x)
{
    return schema_can_go_on(x->compiler) && !x->overflowed_keyword &&
           (!x->is_negating || (x->found.count - x->n_found_before_negating < MAX_NEGATED_ALTERNATIVES &&
                                x->n_negation_steps < MAX_NEGATION_STEPS));
}

static void settle(search *x, progress at);

/* Searches on with one more part, and then takes it back. If the part is a branch of
 * `exclusive`, which may be null, the other branches must not match. */
static void try_part(search *x, progress at, const schema *s, int32_t parent, const schema_choice *exclusive)
{
    int32_t n_parts = x->current.parts.count, n_choices = x->choices.count, n_negations = x->negations.count;
    x->n_negation_steps += x->is_negating;
    add_part(x, s, parent);
    if (!conjunction_is_surely_empty(x->compiler, x->current.parts, NULL)) {
        for (int32_t i = 0; exclusive && i < exclusive->branches.count; i++)
            if (exclusive->branches.items[i] != s)
                LIST_APPEND(x->workspace, x->negations, {exclusive->keyword, exclusive->branches.items[i]});
        at.depth++;
        settle(x, at);
    }
    x->current.parts.count = n_parts;
    x->current.parents.count = n_parts;
    x->choices.count = n_choices;
    x->negations.count = n_negations;
}

static void try_branches(search *x, progress at)
{
    open_choice open = x->choices.items[at.n_choices++];
    bool is_exclusive = open.choice.is_exclusive && x->level < SKIP_NEGATIONS;
    for (int32_t i = 0; i < open.choice.branches.count && should_go_on(x); i++) {
        x->last_keyword = open.choice.keyword;
        try_part(x, at, open.choice.branches.items[i], open.owner, is_exclusive ? &open.choice : NULL);
    }
}

static void try_each(search *x, progress at, schema_list options)
{
    for (int32_t i = 0; i < options.count && should_go_on(x); i++)
        try_part(x, at, options.items[i], -1, NULL);
}

static void try_violations(search *x, progress at, schema_negation negation)
{
    bool is_first = !x->is_negating;
    int32_t n_found = x->found.count;
    if (is_first) {
        x->is_negating = true;
        x->n_found_before_negating = n_found;
        x->n_negation_steps = 0;
    }
    x->last_keyword = negation.keyword;
    violations ways = violations_of(x->compiler, negation, x->current.parts);
    if (ways.free_of_cost) {
        try_part(x, at, ways.free_of_cost, -1, NULL);
    } else {
        try_each(x, at, ways.natural);
        if (x->found.count == n_found)
            try_each(x, at, ways.contrived);
    }
    x->unsatisfied_keyword = negation.keyword;
    x->is_negating = !is_first;
}

/* A schema without `type` that speaks of properties is taken to mean an object, and likewise for the other
 * types. Returns 0 if there is no such hint. */
static value_types implied_types(search *x)
{
    for (int32_t i = 0; i < x->current.parts.count; i++)
        if (x->current.parts.items[i]->declares_type)
            return 0;
    value_limits limits = conjunction_limits(x->compiler, x->current.parts);
    return limits.types & limits.constrained_types;
}

static bool is_a_part(const search *x, const schema *s)
{
    for (int32_t i = 0; i < x->current.parts.count; i++)
        if (x->current.parts.items[i] == s)
            return true;
    return false;
}

static void keep_current(search *x)
{
    conjunction kept = x->current;
    size_t n_parts = (size_t)kept.parts.count;
    kept.parts.items = workspace_copy(x->workspace, kept.parts.items, n_parts * sizeof *kept.parts.items);
    kept.parents.items =
        workspace_copy(x->workspace, kept.parents.items, n_parts * sizeof *kept.parents.items);
    kept.parts.capacity = kept.parts.count;
    kept.parents.capacity = kept.parts.count;
    LIST_APPEND(x->workspace, x->found, kept);
}

static void settle(search *x, progress at)
{
    if (at.depth > MAX_DEPTH || x->found.count == MAX_ALTERNATIVES) {
        x->overflowed_keyword = x->last_keyword;
        return;
    }
    if (at.n_choices < x->choices.count) {
        try_branches(x, at);
        return;
    }
    value_types implied = at.has_settled_types ? 0 : implied_types(x);
    at.has_settled_types = true;
    if (implied) {
        try_part(x, at, schema_new(x->compiler, implied), -1, NULL);
        return;
    }
    while (at.n_negations < x->negations.count && schema_can_go_on(x->compiler)) {
        schema_negation negation = x->negations.items[at.n_negations++];
        if (is_a_part(x, negation.operand)) {
            x->unsatisfied_keyword = negation.keyword;
            return;
        }
        if (!conjunction_is_surely_empty(x->compiler, x->current.parts, negation.operand)) {
            try_violations(x, at, negation);
            return;
        }
    }
    keep_current(x);
}

static search search_at(schema_compiler *c, schema_list schemas, value_types types, strictness level)
{
    search x = {.compiler = c, .workspace = &c->builder->workspace, .level = level};
    for (int32_t i = 0; i < schemas.count; i++)
        add_part(&x, schemas.items[i], -1);
    if (types != ANY_TYPE)
        add_part(&x, schema_new(c, types), -1);
    if (conjunction_limits(c, x.current.parts).types != 0)
        settle(&x, (progress){0});
    return x;
}

conjunction_list schema_normalise(schema_compiler *c, schema_list schemas, value_types types)
{
    search x = search_at(c, schemas, types, ENFORCE_ALL);
    while (c->is_lenient && x.level < SKIP_CHOICES &&
           (x.overflowed_keyword || (x.found.count == 0 && x.unsatisfied_keyword)))
        x = search_at(c, schemas, types, x.level + 1);
    if (x.overflowed_keyword)
        schema_refuse(c, x.overflowed_keyword, "has too many combinations of branches");
    if (x.found.count == 0 && x.unsatisfied_keyword)
        c->unsatisfied_keyword = x.unsatisfied_keyword;
    c->last_branching_keyword = x.last_keyword;
    return x.found;
}
