/* The contracts of grammars' matchers and of their cache. test_grammar.py checks what grammars allow. */
#include "base/common.h"
#include "text/grammar.h"
#include "text/regex_grammar.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

enum {
    VOCAB_SIZE = 4099,
    N_WORDS = CEIL_DIV(VOCAB_SIZE, 32),
    END = VOCAB_SIZE - 1
}; /* wider than the tokenizer */

static tokenizer *tiny;
static grammar_compiler *compiler;

static int open_tiny(void **state)
{
    (void)state;
    error err;
    tiny = tokenizer_open("tiny/tiny-flash/tokenizer.json", &err);
    compiler = tiny ? grammar_compiler_create(tiny) : NULL;
    return tiny && tokenizer_size(tiny) < END ? 0 : -1;
}

static int close_tiny(void **state)
{
    (void)state;
    grammar_compiler_free(compiler);
    tokenizer_close(tiny);
    return 0;
}

static int32_t id_of(const char *text)
{
    return tokenizer_find(tiny, span_of(text));
}

static grammar_matcher *matcher_of(const char *pattern, int32_t end)
{
    error err;
    grammar *g = grammar_of_regex(compiler, span_of(pattern), &err);
    assert_non_null(g);
    grammar_matcher *m = grammar_matcher_create(g, VOCAB_SIZE, &end, 1);
    grammar_release(g);
    return m;
}

/* Either id may be -1. Returns whether the mask was made. */
static bool expect_allowed(grammar_matcher *m, int32_t first, int32_t second)
{
    uint32_t mask[N_WORDS];
    memset(mask, 0xFF, sizeof mask);
    error err;
    bool ok = grammar_matcher_fill_mask(m, mask, &err);
    for (int32_t id = 0; id < 32 * N_WORDS; id++)
        assert_int_equal(mask[id / 32] >> id % 32 & 1, id == first || id == second);
    return ok;
}

static void the_end_is_allowed_only_when_complete_and_can_be_rolled_back(void **state)
{
    (void)state;
    grammar_matcher *m = matcher_of("~\\^?", END);
    assert_true(expect_allowed(m, id_of("~"), -1));
    assert_false(grammar_matcher_accept(m, END));
    assert_false(grammar_matcher_accept(m, END - 1));
    assert_false(grammar_matcher_accept(m, id_of("^")));
    assert_true(grammar_matcher_accept(m, id_of("~")));
    assert_true(expect_allowed(m, id_of("^"), END));

    assert_true(grammar_matcher_accept(m, END) && grammar_matcher_accept(m, END));
    assert_true(expect_allowed(m, END, -1));
    assert_false(grammar_matcher_accept(m, id_of("^")));
    grammar_matcher_roll_back(m, 2);
    assert_true(grammar_matcher_accept(m, id_of("^")) && grammar_matcher_accept(m, END));
    grammar_matcher_roll_back(m, 3);
    assert_true(expect_allowed(m, id_of("~"), -1));
    grammar_matcher_free(m);
}

static void an_output_that_cannot_go_on_is_an_error(void **state)
{
    (void)state;
    grammar_matcher *m = matcher_of("~\\^", id_of("~"));
    assert_false(expect_allowed(m, id_of("~"), -1));
    grammar_matcher_free(m);
}

static grammar *numbered(int number)
{
    buffer pattern = {0};
    buffer_printf(&pattern, "%d", number);
    error err;
    grammar *g = grammar_of_regex(compiler, buffer_span(&pattern), &err);
    buffer_free(&pattern);
    return g;
}

static void *compile_many(void *first)
{
    for (int i = 0; i < 300; i++) {
        grammar_release(numbered(*(int *)first + i));
        grammar_release(numbered(-1));
    }
    return NULL;
}

static void threads_share_a_cache_that_keeps_only_recent_grammars(void **state)
{
    (void)state;
    grammar *used = numbered(-1), *unused = numbered(-2);
    int firsts[] = {0, 0, 100};
    pthread_t threads[COUNT_OF(firsts)];
    for (size_t i = 0; i < COUNT_OF(firsts); i++)
        pthread_create(&threads[i], NULL, compile_many, &firsts[i]);
    for (size_t i = 0; i < COUNT_OF(firsts); i++)
        pthread_join(threads[i], NULL);

    grammar *all[] = {used, numbered(-1), unused, numbered(-2)};
    assert_true(all[1] == used && all[3] && all[3] != unused);
    for (size_t i = 0; i < COUNT_OF(all); i++)
        grammar_release(all[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_end_is_allowed_only_when_complete_and_can_be_rolled_back),
        cmocka_unit_test(an_output_that_cannot_go_on_is_an_error),
        cmocka_unit_test(threads_share_a_cache_that_keeps_only_recent_grammars),
    };
    return cmocka_run_group_tests(tests, open_tiny, close_tiny);
}
