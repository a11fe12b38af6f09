/* A grammar that is being built, and its text in XGrammar's EBNF.
 *
 * A rule may be left without alternatives, and so match nothing. Writing the grammar removes every
 * alternative that depends on such a rule, directly or through endless recursion. So the code that adds rules
 * need not know which schemas can be satisfied, and an output never reaches a dead end. */
#pragma once

#include "text/grammar/regex/char_set.h"

typedef int32_t rule_id; /* never 0 */

typedef struct ebnf_rule ebnf_rule;

typedef struct {
    workspace *workspace;
    LIST_OF(ebnf_rule *) rules;
} ebnf;

typedef enum {
    RULE_ORDINARY,
    /* It matches one character, and is only repeated with a count that a literal or a token follows.
     * cmake/xgrammar-patches gives such a rule one mask for all positions. */
    RULE_CHARACTER,
} rule_kind;

rule_id ebnf_new_rule(ebnf *g, rule_kind kind);
/* Adds an alternative in EBNF, in which "@%d" with a rule's id refers to that rule. */
void ebnf_add(ebnf *g, rule_id rule, const char *format, ...) PRINTF_LIKE(3, 4);

/* These return EBNF for use in an alternative. */
const char *ebnf_format(ebnf *g, const char *format, ...) PRINTF_LIKE(2, 3);
const char *ebnf_literal(ebnf *g, span text);
const char *ebnf_class(ebnf *g, char_set set);
/* The suffix that repeats an element. `max` is INT32_MAX for no limit. */
const char *ebnf_count(ebnf *g, int32_t min, int32_t max);

/* Whether some text matches the rule. The rules that it depends on must be complete. */
bool ebnf_can_match(ebnf *g, rule_id rule);
/* Appends the grammar that starts at a rule, which must be able to match. */
void ebnf_write(ebnf *g, rule_id root, buffer *out);
