/* The tokenizer's and the detokenizer's contracts, on the tiny vocabulary. */
#include "base/utf8.h"
#include "text/detokenizer.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static int open_tiny(void **state)
{
    error err;
    *state = tokenizer_open("tiny/tiny-flash/tokenizer.json", &err);
    return *state ? 0 : -1;
}

static int close_tiny(void **state)
{
    tokenizer_close(*state);
    return 0;
}

static void tokens_are_found_by_their_bytes(void **state)
{
    const tokenizer *t = *state;
    for (int32_t id = 0; id < tokenizer_size(t); id++)
        assert_int_equal(tokenizer_find(t, tokenizer_bytes(t, id)), id);
    assert_int_equal(tokenizer_find(t, span_of("</think>x")), -1);
    assert_int_equal(tokenizer_find(t, span_of("")), -1);
    assert_true(tokenizer_is_special(t, tokenizer_find(t, span_of("<|user|>"))));
    assert_false(tokenizer_is_special(t, tokenizer_find(t, span_of("</think>"))));
}

static void ids_outside_the_vocabulary_have_no_text(void **state)
{
    const tokenizer *t = *state;
    assert_int_equal(tokenizer_bytes(t, -1).length, 0);
    assert_int_equal(tokenizer_bytes(t, tokenizer_size(t)).length, 0);
    assert_false(tokenizer_is_special(t, INT32_MAX));
}

static void invalid_text_is_refused_and_leaves_the_list_alone(void **state)
{
    error err;
    token_list list = {0};
    token_list_append(&list, 7);
    assert_false(tokenizer_encode(*state, span_of("ab\xE8\x8C"), &list, &err));
    assert_string_equal(err.message, "the text is not UTF-8 at byte 2");
    assert_int_equal(list.count, 1);
    token_list_free(&list);
}

/* The fault: passing on each token's bytes as they come, which cuts characters in two. */
static void a_character_waits_for_its_last_byte(void **state)
{
    static const char text[] = "茶🍵";
    static const size_t lengths[] = {0, 0, 3, 3, 3, 3, 7};
    detokenizer d = {.tokenizer = *state};
    buffer out = {0};
    for (size_t i = 0; i < strlen(text); i++) {
        detokenizer_push(&d, tokenizer_find(*state, (span){text + i, 1}), &out);
        assert_int_equal(out.length, lengths[i]);
        assert_true(utf8_is_valid(buffer_span(&out)));
    }
    detokenizer_finish(&d, &out);
    assert_string_equal(out.data, text);

    detokenizer_push(&d, tokenizer_find(*state, (span){text, 1}), &out);
    detokenizer_finish(&d, &out);
    assert_string_equal(out.data, "茶🍵\uFFFD");
    buffer_free(&out);
}

typedef struct {
    const tokenizer *tokenizer;
    token_list ids;
} job;

static void *encode_many(void *data)
{
    job *j = data;
    error err;
    for (int i = 0; i < 2000; i++)
        tokenizer_encode(j->tokenizer, span_of("<|user|>What's 59+63? 你好 unheardofword\n"), &j->ids, &err);
    return NULL;
}

static void threads_share_a_tokenizer(void **state)
{
    enum { N_THREADS = 4 };
    job alone = {.tokenizer = *state}, jobs[N_THREADS];
    pthread_t threads[N_THREADS];
    encode_many(&alone);
    assert_true(alone.ids.count > 0);
    for (int i = 0; i < N_THREADS; i++) {
        jobs[i] = (job){.tokenizer = *state};
        assert_int_equal(pthread_create(&threads[i], NULL, encode_many, &jobs[i]), 0);
    }
    for (int i = 0; i < N_THREADS; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(jobs[i].ids.count, alone.ids.count);
        assert_memory_equal(jobs[i].ids.ids, alone.ids.ids, alone.ids.count * sizeof *alone.ids.ids);
        token_list_free(&jobs[i].ids);
    }
    token_list_free(&alone.ids);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_are_found_by_their_bytes),
        cmocka_unit_test(ids_outside_the_vocabulary_have_no_text),
        cmocka_unit_test(invalid_text_is_refused_and_leaves_the_list_alone),
        cmocka_unit_test(a_character_waits_for_its_last_byte),
        cmocka_unit_test(threads_share_a_tokenizer),
    };
    return cmocka_run_group_tests(tests, open_tiny, close_tiny);
}
