#include "text/grammar/regex/regex.h"

#include "base/utf8.h"

#include <stdlib.h>

enum { MAX_DEPTH = 2000 }; /* of the recursion that finds a derivative */

/* ---- Building ---- */

static void find_properties(regex *r)
{
    bool needs_all = r->kind != REGEX_OR;
    r->is_plain = r->kind <= REGEX_REPEAT;
    r->has_start = r->kind == REGEX_START;
    r->may_be_empty = needs_all && r->kind != REGEX_NOTHING && r->kind != REGEX_SET;
    r->accepts_at_end[0] = r->may_be_empty && r->kind != REGEX_START;
    r->accepts_at_end[1] = r->may_be_empty;
    for (int32_t i = 0; i < r->parts.count; i++) {
        const regex *part = r->parts.items[i];
        /* A derivative looks at the tail of a concatenation only if the head can be skipped. */
        if (r->kind != REGEX_CONCAT || i == 0 || r->may_be_empty)
            r->depth = MAX(r->depth, part->depth + 1);
        else
            r->depth = MAX(r->depth, part->depth);
        r->is_plain &= part->is_plain;
        r->has_start |= part->has_start;
        if (part->may_be_empty != needs_all)
            r->may_be_empty = !needs_all;
        for (int at = 0; at < 2; at++)
            if (part->accepts_at_end[at] != needs_all)
                r->accepts_at_end[at] = !needs_all;
    }
    bool is_optional = (r->kind == REGEX_REPEAT || r->kind == REGEX_MULTIPLE) && r->min == 0;
    r->may_be_empty |= is_optional || r->kind == REGEX_LOOKAHEAD;
    for (int at = 0; at < 2; at++)
        r->accepts_at_end[at] = is_optional || r->accepts_at_end[at] != (r->kind == REGEX_NOT);
}

/* Returns the pool's one copy of the expression. */
static const regex *intern(regex_pool *pool, regex wanted)
{
    workspace *w = pool->workspace;
    buffer key = {0};
    int32_t header[] = {(int32_t)wanted.kind, wanted.min, wanted.max};
    buffer_append(&key, header, sizeof header);
    for (int32_t i = 0; i < wanted.parts.count; i++)
        buffer_append(&key, &wanted.parts.items[i]->id, sizeof(int32_t));
    for (int32_t i = 0; i < wanted.set.count; i++)
        buffer_append(&key, &wanted.set.items[i], sizeof(char_range));
    memo_value *slot = memo_slot(w, &pool->expressions, key.data, key.length);
    buffer_free(&key);
    if (slot->constant)
        return slot->constant;

    wanted.id = (int32_t)pool->expressions.n_entries;
    wanted.parts.items = workspace_copy(w, wanted.parts.items, (size_t)wanted.parts.count * sizeof(regex *));
    find_properties(&wanted);
    if (wanted.depth > MAX_DEPTH)
        workspace_spend(w, INT32_MAX);
    slot->constant = wanted.depth > MAX_DEPTH ? pool->nothing : workspace_copy(w, &wanted, sizeof wanted);
    return slot->constant;
}

void regex_pool_init(regex_pool *pool, workspace *w)
{
    *pool = (regex_pool){.workspace = w};
    pool->nothing = intern(pool, (regex){.kind = REGEX_NOTHING});
    pool->empty = intern(pool, (regex){.kind = REGEX_EMPTY});
    pool->any_character = regex_set(pool, char_set_complement(w, (char_set){0}));
    pool->any_text = regex_repeat(pool, pool->any_character, 0, UNBOUNDED);
}

const regex *regex_set(regex_pool *pool, char_set set)
{
    return set.count > 0 ? intern(pool, (regex){.kind = REGEX_SET, .set = set}) : pool->nothing;
}

static const regex *one_character(regex_pool *pool, int32_t c)
{
    return regex_set(pool, char_set_of(pool->workspace, &(char_range){c, c}, 1));
}

const regex *regex_literal(regex_pool *pool, span text)
{
    const regex *r = pool->empty;
    for (size_t start = text.length; start-- > 0 && !workspace_is_spent(pool->workspace);) {
        size_t at = start;
        int32_t c = utf8_next(text, &at);
        if (c >= 0) /* the other bytes continue a character */
            r = regex_concat(pool, one_character(pool, c), r);
    }
    return r;
}

const regex *regex_concat(regex_pool *pool, const regex *head, const regex *tail)
{
    if (head == pool->nothing || tail == pool->empty)
        return head;
    if (tail == pool->nothing || head == pool->empty)
        return tail;
    return intern(pool, (regex){.kind = REGEX_CONCAT, .parts = {(const regex *[]){head, tail}, 2, 2}});
}

const regex *regex_repeat(regex_pool *pool, const regex *body, int32_t min, int32_t max)
{
    if (min > max)
        return pool->nothing;
    if (max == 0 || body == pool->empty || (body == pool->nothing && min == 0))
        return pool->empty;
    if (body == pool->nothing || (min == 1 && max == 1))
        return body;
    if (body->is_plain && body->may_be_empty)
        min = 0;
    return intern(pool, (regex){.kind = REGEX_REPEAT, .min = min, .max = max, .parts = {&body, 1, 1}});
}

static int compare_ids(const void *a, const void *b)
{
    return (*(const regex *const *)a)->id - (*(const regex *const *)b)->id;
}

/* Builds an OR or an AND. Its parts are flattened, sorted and distinct, without which an expression could
 * have infinitely many different derivatives. */
static const regex *combine(regex_pool *pool, regex_kind kind, regex_list given)
{
    const regex *neutral = kind == REGEX_OR ? pool->nothing : pool->any_text;
    const regex *dominant = kind == REGEX_OR ? pool->any_text : pool->nothing;
    size_t n_flat = 0;
    for (int32_t i = 0; i < given.count; i++) {
        if (given.items[i] == dominant)
            return dominant;
        n_flat += given.items[i]->kind == kind ? (size_t)given.items[i]->parts.count : 1;
    }
    if (!workspace_spend(pool->workspace, 4 * (int64_t)n_flat))
        return pool->nothing;
    const regex **flat = xcalloc(n_flat, sizeof *flat);
    n_flat = 0;
    for (int32_t i = 0; i < given.count; i++) {
        regex_list own =
            given.items[i]->kind == kind ? given.items[i]->parts : (regex_list){&given.items[i], 1, 1};
        for (int32_t j = 0; j < own.count; j++)
            if (own.items[j] != neutral)
                flat[n_flat++] = own.items[j];
    }
    qsort(flat, n_flat, sizeof *flat, compare_ids);
    regex_list parts = {.items = flat};
    for (size_t i = 0; i < n_flat; i++)
        if (i == 0 || flat[i] != flat[parts.count - 1])
            flat[parts.count++] = flat[i];
    const regex *r = parts.count == 1 ? flat[0] : neutral;
    if (parts.count > 1)
        r = intern(pool, (regex){.kind = kind, .parts = parts});
    free(flat);
    return r;
}

const regex *regex_any_of(regex_pool *pool, regex_list alternatives)
{
    return combine(pool, REGEX_OR, alternatives);
}

const regex *regex_or(regex_pool *pool, const regex *a, const regex *b)
{
    return b == pool->nothing ? a : combine(pool, REGEX_OR, (regex_list){(const regex *[]){a, b}, 2, 2});
}

const regex *regex_and(regex_pool *pool, const regex *a, const regex *b)
{
    return combine(pool, REGEX_AND, (regex_list){(const regex *[]){a, b}, 2, 2});
}

const regex *regex_not(regex_pool *pool, const regex *r)
{
    if (r == pool->nothing || r == pool->any_text)
        return r == pool->nothing ? pool->any_text : pool->nothing;
    return r->kind == REGEX_NOT ? r->parts.items[0]
                                : intern(pool, (regex){.kind = REGEX_NOT, .parts = {&r, 1, 1}});
}

const regex *regex_start(regex_pool *pool)
{
    return intern(pool, (regex){.kind = REGEX_START});
}

const regex *regex_lookahead(regex_pool *pool, const regex *rest)
{
    if (rest == pool->nothing || rest == pool->any_text)
        return rest == pool->nothing ? pool->nothing : pool->empty;
    return intern(pool, (regex){.kind = REGEX_LOOKAHEAD, .parts = {&rest, 1, 1}});
}

/* Its parts are the ten digits, so that a DFA tells them apart. */
const regex *regex_multiple_of(regex_pool *pool, int32_t divisor)
{
    const regex *digits[10];
    for (int32_t i = 0; i < 10; i++)
        digits[i] = one_character(pool, '0' + i);
    return intern(pool, (regex){.kind = REGEX_MULTIPLE, .max = divisor, .parts = {digits, 10, 10}});
}

/* ---- Derivatives ---- */

/* For `r` to match the empty text just before `c`, the text after `c` must match the result. */
static const regex *condition_to_skip(regex_pool *pool, const regex *r, int32_t c, bool is_first)
{
    if (!r->may_be_empty || !workspace_spend(pool->workspace, 1))
        return pool->nothing;
    if (r->is_plain || (r->kind == REGEX_REPEAT && r->min == 0))
        return pool->any_text;
    if (r->kind == REGEX_START)
        return is_first ? pool->any_text : pool->nothing;
    if (r->kind == REGEX_LOOKAHEAD)
        return regex_derivative(pool, r->parts.items[0], c, is_first);
    const regex *condition = r->kind == REGEX_OR ? pool->nothing : pool->any_text;
    for (int32_t i = 0; i < r->parts.count; i++) {
        const regex *own = condition_to_skip(pool, r->parts.items[i], c, is_first);
        condition = r->kind == REGEX_OR ? regex_or(pool, condition, own) : regex_and(pool, condition, own);
    }
    return condition;
}

/* The derivative of `head` followed by `tail`, in the cases where `head` matches the empty text. */
static const regex *derive_past(regex_pool *pool, const regex *head, const regex *tail, int32_t c,
                                bool is_first)
{
    const regex *condition = condition_to_skip(pool, head, c, is_first);
    if (condition == pool->nothing)
        return condition;
    return regex_concat(pool, regex_lookahead(pool, condition), regex_derivative(pool, tail, c, is_first));
}

static const regex *derive_repeat(regex_pool *pool, const regex *r, int32_t c, bool is_first)
{
    const regex *body = r->parts.items[0];
    int32_t n_left = r->max == UNBOUNDED ? UNBOUNDED : r->max - 1;
    const regex *rest = regex_repeat(pool, body, MAX(r->min - 1, 0), n_left);
    const regex *result = regex_concat(pool, regex_derivative(pool, body, c, is_first), rest);
    if (r->min == 0)
        return result;
    /* If the body can match the empty text here, it can do so for all the copies that are required. */
    return regex_or(pool, result, derive_past(pool, body, regex_repeat(pool, body, 0, n_left), c, is_first));
}

static const regex *derive_parts(regex_pool *pool, const regex *r, int32_t c, bool is_first)
{
    regex_list parts = {.items = xcalloc((size_t)r->parts.count, sizeof *parts.items)};
    for (; parts.count < r->parts.count; parts.count++)
        parts.items[parts.count] = regex_derivative(pool, r->parts.items[parts.count], c, is_first);
    const regex *result = combine(pool, r->kind, parts);
    free(parts.items);
    return result;
}

static const regex *derive(regex_pool *pool, const regex *r, int32_t c, bool is_first)
{
    const regex *const *parts = r->parts.items;
    switch (r->kind) {
    case REGEX_CONCAT:
        return regex_or(pool, regex_concat(pool, regex_derivative(pool, parts[0], c, is_first), parts[1]),
                        derive_past(pool, parts[0], parts[1], c, is_first));
    case REGEX_REPEAT:
        return derive_repeat(pool, r, c, is_first);
    case REGEX_OR:
    case REGEX_AND:
        return derive_parts(pool, r, c, is_first);
    case REGEX_NOT:
        return regex_not(pool, regex_derivative(pool, parts[0], c, is_first));
    case REGEX_MULTIPLE: {
        int32_t remainder = c >= '0' && c <= '9' ? (int32_t)((10LL * r->min + c - '0') % r->max) : r->min;
        return intern(pool, (regex){.kind = r->kind, .min = remainder, .max = r->max, .parts = r->parts});
    }
    default:
        return pool->nothing;
    }
}

const regex *regex_derivative(regex_pool *pool, const regex *r, int32_t character, bool is_first)
{
    if (!workspace_spend(pool->workspace, 1))
        return pool->nothing;
    if (r->kind == REGEX_SET)
        return char_set_has(r->set, character) ? pool->empty : pool->nothing;
    if (r->kind == REGEX_CONCAT && r->parts.items[0]->kind == REGEX_SET) /* too common to remember */
        return char_set_has(r->parts.items[0]->set, character) ? r->parts.items[1] : pool->nothing;
    if (r == pool->any_text || r == pool->nothing)
        return r;
    int32_t key[] = {r->id, character, is_first && r->has_start};
    memo_value *slot = memo_slot(pool->workspace, &pool->derivatives, key, sizeof key);
    if (!slot->constant)
        slot->constant = derive(pool, r, character, is_first);
    return slot->constant;
}

bool regex_matches(regex_pool *pool, const regex *r, span text)
{
    for (size_t at = 0; at < text.length && r != pool->nothing && r != pool->any_text;) {
        bool is_first = at == 0;
        r = regex_derivative(pool, r, utf8_next(text, &at), is_first);
    }
    return r->accepts_at_end[text.length == 0];
}
