/* Turns a regular expression and limits on length into grammar rules. */
#pragma once

#include "text/grammar/ebnf.h"
#include "text/grammar/regex/regex.h"

typedef struct {
    const char *keyword;
    int64_t work;
} keyword_cost;

/* All that one compilation shares. It must not move. */
typedef struct {
    workspace workspace;
    regex_pool regexes;
    ebnf rules;
    memo text_rules, character_rules, named_rules;
    LIST_OF(keyword_cost) costs;
} grammar_builder;

void grammar_builder_init(grammar_builder *b);
void grammar_builder_free(grammar_builder *b);
/* Attributes the work since `work_before` to a keyword, so that a grammar that is too large can name one. */
void grammar_builder_charge(grammar_builder *b, const char *keyword, int64_t work_before);
/* Null if no keyword has been charged. */
const char *grammar_builder_costliest_keyword(const grammar_builder *b);

typedef struct {
    int32_t min, max; /* max may be UNBOUNDED */
} count_range;

static const count_range ANY_COUNT = {0, UNBOUNDED};

typedef enum {
    TEXT_JSON_STRING, /* with JSON's escapes and the closing quote, but without the opening one */
    TEXT_UNTIL_TOKEN, /* as it is, and then `end_token` */
    TEXT_BARE,        /* as it is, with nothing to mark its end */
} text_form;

typedef struct {
    text_form form;
    int32_t end_token;
} text_style;

/* Returns a rule for the texts that match `r` and have an allowed number of characters, or 0 if that would
 * take too many rules. Where counting every character would, the longest texts are narrowed instead. */
rule_id text_rule(grammar_builder *b, const regex *r, count_range length, text_style style);
