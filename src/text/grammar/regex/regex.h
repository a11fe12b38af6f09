/* Regular expressions over Unicode characters, with intersection, complement and lookahead.
 *
 * A schema can put several patterns, a format and a list of forbidden values on one string, so the
 * expressions must combine freely. They are matched with Brzozowski's derivatives: the derivative of an
 * expression by a character matches whatever may follow that character. Equal expressions are one object, so
 * the distinct derivatives of an expression are the states of its DFA. */
#pragma once

#include "text/grammar/regex/char_set.h"

enum { UNBOUNDED = INT32_MAX }; /* as the upper end of a count */

typedef enum {
    REGEX_NOTHING, /* matches no text */
    REGEX_EMPTY,   /* matches the empty text */
    REGEX_SET,
    REGEX_CONCAT,
    REGEX_OR,
    REGEX_REPEAT,
    REGEX_START,     /* ^ */
    REGEX_LOOKAHEAD, /* consumes nothing, and needs its part to match all the rest of the text */
    /* These three must match up to the end of the text, so nothing may be concatenated after them. */
    REGEX_AND,
    REGEX_NOT,
    REGEX_MULTIPLE, /* the digits that complete a multiple of `max`, when those so far leave `min` over */
} regex_kind;

typedef struct regex regex;
typedef LIST_OF(const regex *) regex_list;

struct regex {
    regex_kind kind;
    int32_t id, depth;
    int32_t min, max;
    regex_list parts;
    char_set set;
    bool is_plain; /* it uses only the kinds up to REGEX_REPEAT */
    bool has_start;
    bool may_be_empty;      /* if its anchors and lookaheads hold */
    bool accepts_at_end[2]; /* [1] if the end of the text is also its start */
};

/* Owns expressions. They last as long as the workspace. */
typedef struct {
    workspace *workspace;
    memo expressions, derivatives;
    const regex *nothing, *empty, *any_character, *any_text;
    char_set unicode_digits; /* found when the parser first needs them */
} regex_pool;

void regex_pool_init(regex_pool *pool, workspace *w);

const regex *regex_set(regex_pool *pool, char_set set);
const regex *regex_literal(regex_pool *pool, span text);
const regex *regex_concat(regex_pool *pool, const regex *head, const regex *tail);
const regex *regex_repeat(regex_pool *pool, const regex *body, int32_t min, int32_t max);
const regex *regex_any_of(regex_pool *pool, regex_list alternatives);
const regex *regex_or(regex_pool *pool, const regex *a, const regex *b);
const regex *regex_and(regex_pool *pool, const regex *a, const regex *b);
const regex *regex_not(regex_pool *pool, const regex *r);
const regex *regex_start(regex_pool *pool);
const regex *regex_lookahead(regex_pool *pool, const regex *rest);
/* Matches text whose digits, read as one decimal number, make a multiple of the divisor. */
const regex *regex_multiple_of(regex_pool *pool, int32_t divisor);

const regex *regex_derivative(regex_pool *pool, const regex *r, int32_t character, bool is_first);
/* Whether all of the text matches. */
bool regex_matches(regex_pool *pool, const regex *r, span text);
