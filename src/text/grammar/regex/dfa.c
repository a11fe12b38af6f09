#include "text/grammar/regex/dfa.h"

#include <stdlib.h>

enum {
    MAX_STATES = 2048,
    MAX_WORK = 1 << 22, /* of the workspace's budget, for one automaton */
    MAX_MINIMISED_STATES = 160,
};

/* The automaton as a table. Characters that no part of the expression tells apart form one class. */
typedef struct {
    workspace *workspace;
    LIST_OF(char_set) classes;
    regex_list states;
    int_list targets; /* [state][class] */
    bool *accepts;
} dfa_table;

/* ---- Character classes ---- */

static regex_list sets_within(workspace *w, const regex *root)
{
    regex_list pending = {0}, sets = {0};
    memo seen = {0};
    LIST_APPEND(w, pending, root);
    while (pending.count > 0) {
        const regex *r = pending.items[--pending.count];
        if (memo_slot(w, &seen, &r->id, sizeof r->id)->number++ > 0)
            continue;
        if (r->kind == REGEX_SET)
            LIST_APPEND(w, sets, r);
        for (int32_t i = 0; i < r->parts.count; i++)
            LIST_APPEND(w, pending, r->parts.items[i]);
    }
    return sets;
}

static int compare_ints(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* Cuts the alphabet wherever a set begins or ends, and groups the pieces by which sets hold them. */
static void find_classes(dfa_table *t, regex_pool *pool, const regex *root)
{
    workspace *w = t->workspace;
    regex_list sets = sets_within(w, root);
    LIST_APPEND(w, sets, pool->any_character);
    int_list cuts = {0};
    LIST_APPEND(w, cuts, 0);
    for (int32_t i = 0; i < sets.count; i++) {
        for (int32_t j = 0; j < sets.items[i]->set.count; j++) {
            LIST_APPEND(w, cuts, sets.items[i]->set.items[j].first);
            LIST_APPEND(w, cuts, sets.items[i]->set.items[j].last + 1);
        }
    }
    qsort(cuts.items, (size_t)cuts.count, sizeof *cuts.items, compare_ints);
    memo class_numbers = {0};
    bool *is_member = workspace_alloc(w, (size_t)sets.count, sizeof *is_member);
    for (int32_t i = 0; i + 1 < cuts.count && !workspace_is_spent(w); i++) {
        char_range piece = {cuts.items[i], cuts.items[i + 1] - 1};
        if (piece.first > piece.last || !char_set_has(pool->any_character->set, piece.first))
            continue;
        workspace_spend(w, sets.count);
        for (int32_t j = 0; j < sets.count; j++)
            is_member[j] = char_set_has(sets.items[j]->set, piece.first);
        memo_value *slot = memo_slot(w, &class_numbers, is_member, (size_t)sets.count * sizeof *is_member);
        if (slot->number == 0) {
            LIST_APPEND(w, t->classes, {0});
            slot->number = t->classes.count;
        }
        INVARIANT(t->classes.items != NULL);
        LIST_APPEND(w, t->classes.items[slot->number - 1], piece);
    }
}

/* ---- States ---- */

static bool fill_table(dfa_table *t, regex_pool *pool, const regex *root)
{
    workspace *w = t->workspace;
    int64_t work_limit = w->work_done + MAX_WORK;
    memo state_numbers = {0};
    LIST_APPEND(w, t->states, root);
    if (!root->has_start) /* otherwise it means something else after the first character */
        memo_slot(w, &state_numbers, &root->id, sizeof root->id)->number = 1;
    for (int32_t state = 0; state < t->states.count; state++) {
        for (int32_t i = 0; i < t->classes.count; i++) {
            const regex *next = regex_derivative(pool, t->states.items[state],
                                                 t->classes.items[i].items[0].first, state == 0);
            memo_value *slot = memo_slot(w, &state_numbers, &next->id, sizeof next->id);
            if (slot->number == 0) {
                LIST_APPEND(w, t->states, next);
                slot->number = t->states.count;
            }
            LIST_APPEND(w, t->targets, slot->number - 1);
        }
        if (t->states.count > MAX_STATES || w->work_done > work_limit)
            return false;
    }
    t->accepts = workspace_alloc(w, (size_t)t->states.count, sizeof *t->accepts);
    for (int32_t state = 0; state < t->states.count; state++)
        t->accepts[state] = t->states.items[state]->accepts_at_end[state == 0];
    return !workspace_is_spent(w);
}

static const int32_t *row_of(const dfa_table *t, int32_t state)
{
    return &t->targets.items[state * t->classes.count];
}

/* Moore's algorithm. Returns, for each state, the first state that behaves the same. */
static int32_t *find_equivalents(const dfa_table *t)
{
    int32_t n_states = t->states.count, n_classes = t->classes.count;
    int32_t *group = workspace_alloc(t->workspace, (size_t)n_states, sizeof *group);
    int32_t *refined = workspace_alloc(t->workspace, (size_t)n_states, sizeof *refined);
    int32_t *signature = workspace_alloc(t->workspace, (size_t)n_classes + 1, sizeof *signature);
    /* Minimising can take a pass over the table for each state, and only makes the grammar smaller, so a
     * large automaton goes without it. */
    bool is_too_large = n_states > MAX_MINIMISED_STATES;
    for (int32_t state = 0; is_too_large && state < n_states; state++)
        group[state] = state;
    for (bool is_stable = is_too_large; !is_stable;) {
        memo firsts = {0};
        for (int32_t state = 0; state < n_states; state++) {
            for (int32_t i = 0; i < n_classes; i++)
                signature[i] = group[row_of(t, state)[i]];
            signature[n_classes] = t->accepts[state];
            memo_value *slot =
                memo_slot(t->workspace, &firsts, signature, (size_t)(n_classes + 1) * sizeof *signature);
            slot->number = slot->number > 0 ? slot->number : state + 1;
            refined[state] = slot->number - 1;
        }
        is_stable = true;
        for (int32_t state = 0; state < n_states; state++) {
            is_stable &= group[state] == refined[state];
            group[state] = refined[state];
        }
        is_stable |= workspace_is_spent(t->workspace);
    }
    return group;
}

/* A breadth-first search back from the accepting states. Those that it misses get UNBOUNDED. */
static int32_t *find_distances(const dfa_table *t)
{
    workspace *w = t->workspace;
    int32_t *distance = workspace_alloc(w, (size_t)t->states.count, sizeof *distance);
    int_list *sources = workspace_alloc(w, (size_t)t->states.count, sizeof *sources), queue = {0};
    for (int32_t state = 0; state < t->states.count; state++) {
        distance[state] = t->accepts[state] ? 0 : UNBOUNDED;
        if (t->accepts[state])
            LIST_APPEND(w, queue, state);
        for (int32_t i = 0; i < t->classes.count; i++) {
            int_list *known = &sources[row_of(t, state)[i]];
            if (known->count == 0 || known->items[known->count - 1] != state)
                LIST_APPEND(w, *known, state);
        }
    }
    for (int32_t i = 0; i < queue.count; i++) {
        int_list before = sources[queue.items[i]];
        for (int32_t j = 0; j < before.count; j++) {
            if (distance[before.items[j]] == UNBOUNDED) {
                distance[before.items[j]] = distance[queue.items[i]] + 1;
                LIST_APPEND(w, queue, before.items[j]);
            }
        }
    }
    return distance;
}

static void add_edge(workspace *w, dfa_state *from, char_set set, int32_t target)
{
    for (int32_t i = 0; i < from->edges.count; i++) {
        if (from->edges.items[i].target == target) {
            from->edges.items[i].set = char_set_union(w, from->edges.items[i].set, set);
            return;
        }
    }
    LIST_APPEND(w, from->edges, {set, target});
}

bool dfa_build(regex_pool *pool, const regex *r, dfa *out)
{
    workspace *w = pool->workspace;
    dfa_table t = {.workspace = w};
    *out = (dfa){0};
    find_classes(&t, pool, r);
    if (workspace_is_spent(w) || !fill_table(&t, pool, r))
        return false;

    const int32_t *equivalent = find_equivalents(&t), *distance = find_distances(&t);
    int32_t *number = workspace_alloc(w, (size_t)t.states.count, sizeof *number);
    for (int32_t state = 0; state < t.states.count; state++) {
        number[state] = equivalent[state] == state && distance[state] != UNBOUNDED ? out->count : -1;
        if (number[state] >= 0)
            LIST_APPEND(w, *out, {.accepts = t.accepts[state], .distance = distance[state]});
    }
    for (int32_t state = 0; state < t.states.count && !workspace_is_spent(w); state++) {
        for (int32_t i = 0; number[state] >= 0 && i < t.classes.count; i++) {
            int32_t target = number[equivalent[row_of(&t, state)[i]]];
            if (target >= 0)
                add_edge(w, &out->items[number[state]], t.classes.items[i], target);
        }
    }
    return !workspace_is_spent(w);
}
