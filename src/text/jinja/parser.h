/* What the two halves of the recursive-descent parser, expressions and statements, share. */
#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

typedef struct {
    run *run;
    const token *token; /* the next one */
    bool in_loop;       /* where `break` is allowed */
} parser;

/* A word is a name or a symbol. */
bool jinja_is_word(const token *t, const char *word);
const token *jinja_advance(parser *p);
bool jinja_accept(parser *p, const char *word);
void jinja_expect(parser *p, const char *word);
span jinja_expect_name(parser *p);
__attribute__((noreturn)) void jinja_unexpected(parser *p, const char *wanted);

expression *jinja_new_expression(parser *p, expression_kind kind, expression *left);
expression *jinja_parse_expression(parser *p);
/* Stops before `if`. */
expression *jinja_parse_or(parser *p);
/* One item, or several with commas as a tuple. */
expression *jinja_parse_tuple(parser *p, expression *(*parse_item)(parser *));
/* A filter's name and arguments. */
expression *jinja_parse_filter(parser *p, expression *subject);
