/* A C interface to XGrammar. No exception escapes, and each call has a budget of time and memory. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/buffer.h"

typedef struct xgrammar_vocabulary xgrammar_vocabulary;
typedef struct xgrammar_compiled xgrammar_compiled;
typedef struct xgrammar_matcher xgrammar_matcher;

/* Copies each token's bytes. A token that has none is never allowed. Any thread may use the result. */
xgrammar_vocabulary *xgrammar_vocabulary_create(const span *tokens, int32_t n_tokens);
void xgrammar_vocabulary_free(xgrammar_vocabulary *v);

/* The output must match one of two grammars, either of which may be empty. */
typedef struct {
    span own; /* EBNF */
    span clients;
    bool is_lark; /* the client's is Lark and not EBNF */
} xgrammar_source;

/* Whether EBNF may embed this Lark grammar, as Lark("..."), which cmake/xgrammar-patches adds. */
bool xgrammar_check_lark(span lark, error *err);

/* What XGrammar would only warn about is an error. The result may outlive `v`, and any thread may use it. */
xgrammar_compiled *xgrammar_compile(const xgrammar_vocabulary *v, xgrammar_source source, error *err);
size_t xgrammar_compiled_bytes(const xgrammar_compiled *c);
void xgrammar_compiled_free(xgrammar_compiled *c);

/* Once a call has failed, the matcher accepts nothing, and every mask fails with the same cause. */
xgrammar_matcher *xgrammar_matcher_create(const xgrammar_compiled *c);
void xgrammar_matcher_free(xgrammar_matcher *m);
size_t xgrammar_matcher_bytes(const xgrammar_matcher *m);
/* Writes a bit for each token of the vocabulary. */
bool xgrammar_fill_mask(xgrammar_matcher *m, uint32_t *mask, error *err);
bool xgrammar_accept(xgrammar_matcher *m, int32_t id);
void xgrammar_roll_back(xgrammar_matcher *m, int32_t n_tokens);
bool xgrammar_is_complete(xgrammar_matcher *m);

#ifdef __cplusplus
}
#endif
