/* The tree that the parser builds and the evaluator walks. Lists are linked through `next`. */
#pragma once

#include "text/jinja/builtins.h"

typedef enum {
    EXPRESSION_LITERAL,   /* literal */
    EXPRESSION_NAME,      /* name */
    EXPRESSION_LIST,      /* [items] */
    EXPRESSION_TUPLE,     /* (items) */
    EXPRESSION_DICT,      /* {items}, with keys and values in turn */
    EXPRESSION_ATTRIBUTE, /* left.name */
    EXPRESSION_ITEM,      /* left[right] */
    EXPRESSION_SLICE,     /* left[items], which are start, stop and step */
    EXPRESSION_CALL,      /* left(items) */
    EXPRESSION_BUILTIN,   /* left | builtin(items), or left is builtin(items) */
    EXPRESSION_NOT,       /* not left */
    EXPRESSION_SIGN,      /* op left */
    EXPRESSION_AND,       /* left and right */
    EXPRESSION_OR,        /* left or right */
    EXPRESSION_BINARY,    /* left op right */
    EXPRESSION_CHOICE,    /* left if items else right, which may be null */
    EXPRESSION_CAPTURE,   /* the text that `body` writes */
} expression_kind;

typedef struct expression expression;
typedef struct statement statement;

struct expression {
    expression_kind kind;
    int line;
    expression *left, *right, *items;
    union {
        value literal;
        span name;
        const builtin *builtin;
        binary_op op;
        const statement *body;
    };
    const char *keyword; /* if this is an argument given by name */
    expression *next;
};

typedef enum {
    STATEMENT_PRINT, /* subject; plain text is a literal */
    STATEMENT_IF,    /* if subject, body, else otherwise */
    STATEMENT_FOR,   /* for target in subject if filter, body, else otherwise */
    STATEMENT_SET,   /* set target = subject */
    STATEMENT_MACRO, /* macro target(signature), body */
    STATEMENT_BREAK,
    STATEMENT_CONTINUE,
} statement_kind;

typedef struct {
    size_t count;
    const char *names[MAX_ARGUMENTS];
    const expression *defaults[MAX_ARGUMENTS]; /* or null */
} signature;

struct statement {
    statement_kind kind;
    int line;
    const expression *target; /* a name, a namespace's attribute, or a tuple of targets */
    const expression *subject, *filter;
    const signature *signature;
    const statement *body, *otherwise;
    statement *next;
};

/* The tree belongs to the run. An empty template is null. */
const statement *jinja_parse(run *r, span source);

/* Writes the output to the run's text. The variables become the outermost scope, which `set` changes. */
void jinja_execute(run *r, const statement *body, const dict *variables);
