/* Cuts a template into tokens, applying every rule about white space around tags. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_OPEN_PRINT, /* {{ */
    TOKEN_OPEN_BLOCK, /* {% */
    TOKEN_CLOSE,      /* of either */
    TOKEN_NAME,
    TOKEN_SYMBOL,
    TOKEN_LITERAL,
} token_kind;

typedef struct {
    token_kind kind;
    int line;
    span text; /* as written, and followed by a NUL */
    value literal;
} token;

/* The tokens, which end with TOKEN_END, belong to the run. */
const token *jinja_lex(run *r, span source);
