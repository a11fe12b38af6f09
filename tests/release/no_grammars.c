/* Takes XGrammar's place in the tests' build for arm64, whose cases need no grammar: compiling XGrammar would
 * take longer than all the rest. Every grammar is refused, so there is never a matcher. */
#include "text/grammar/xgrammar.h"

#define NEVER_CALLED(name) void never_##name(void) __asm__(#name) __attribute__((alias("without_a_grammar")))

__attribute__((used)) static void without_a_grammar(void)
{
    die("a grammar was used in a build that has none");
}

NEVER_CALLED(xgrammar_compiled_bytes);
NEVER_CALLED(xgrammar_compiled_free);
NEVER_CALLED(xgrammar_matcher_create);
NEVER_CALLED(xgrammar_matcher_free);
NEVER_CALLED(xgrammar_matcher_bytes);
NEVER_CALLED(xgrammar_fill_mask);
NEVER_CALLED(xgrammar_accept);
NEVER_CALLED(xgrammar_roll_back);
NEVER_CALLED(xgrammar_is_complete);

xgrammar_vocabulary *xgrammar_vocabulary_create(const span *tokens, int32_t n_tokens)
{
    (void)tokens, (void)n_tokens;
    return NULL;
}

void xgrammar_vocabulary_free(xgrammar_vocabulary *v)
{
    (void)v;
}

xgrammar_compiled *xgrammar_compile(const xgrammar_vocabulary *v, xgrammar_source source, error *err)
{
    (void)v, (void)source;
    fail(err, "this build has no structured output");
    return NULL;
}

bool xgrammar_check_lark(span lark, error *err)
{
    (void)lark;
    return fail(err, "this build has no structured output");
}
