/* Stop strings in streamed text, against a search of the whole text after every token. */
#include "base/utf8.h"
#include "engine/request/output_text.h"
#include "ops/random.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { N_STOPS = 3 };

/* Few and overlapping, so that stop strings often begin and then come to nothing. */
static const char *const PIECES[] = {"a", "b", "ab", " the", "t", "he", "茶", "🍵"};

static void append_pieces(buffer *out, uint64_t *key, uint64_t fewest, uint64_t most)
{
    *key = random_bits(*key, 0);
    for (uint64_t i = 1; i <= fewest + *key % (most - fewest + 1); i++)
        buffer_append_text(out, PIECES[random_bits(*key, i) % COUNT_OF(PIECES)]);
}

/* Where the first stop string starts, or else the length. */
static size_t first_stop(const buffer *text, const buffer *stops, size_t *longest_beginning)
{
    *longest_beginning = 0;
    for (size_t at = 0; at < text->length; at++) {
        for (const buffer *stop = stops; stop < stops + N_STOPS; stop++) {
            size_t n_left = text->length - at;
            if (memcmp(text->data + at, stop->data, MIN(n_left, stop->length)) != 0)
                continue;
            if (n_left >= stop->length)
                return at;
            *longest_beginning = MAX(*longest_beginning, n_left);
        }
    }
    return text->length;
}

/* Returns whether a stop string ended the text. */
static bool check_stream(const tokenizer *t, const token_list *ids, const buffer *stops)
{
    glim_text views[N_STOPS];
    for (size_t i = 0; i < N_STOPS; i++)
        views[i] = (glim_text){stops[i].data, stops[i].length};
    output_text text;
    output_text_init(&text, t, &(glim_request){.stop = views, .n_stop = N_STOPS});
    buffer bytes = {0}, whole = {0}, sent = {0};
    bool has_stopped = false;
    size_t n_counted = 0;
    for (size_t i = 0; i < ids->count && !has_stopped; i++) {
        span token = tokenizer_bytes(t, ids->ids[i]);
        buffer_append(&bytes, token.data, token.length);
        buffer_truncate(&whole, 0);
        buffer_append(&whole, bytes.data, utf8_valid_length(buffer_span(&bytes)));
        size_t n_held, end = first_stop(&whole, stops, &n_held);

        n_counted += (size_t)output_text_push(&text, ids->ids[i], true);
        assert_int_equal(n_counted, whole.length);
        has_stopped = text.has_ended;
        assert_int_equal(has_stopped, end < whole.length);
        if (i + 1 == ids->count)
            output_text_end(&text);
        glim_text piece = output_text_take(&text);
        assert_true(utf8_is_valid((span){piece.data, piece.length}));
        buffer_append(&sent, piece.data, piece.length);
        buffer_truncate(&whole, has_stopped || i + 1 == ids->count ? end : end - n_held);
        assert_string_equal(sent.data, whole.data);
    }
    output_text_destroy(&text);
    buffer_free(&bytes);
    buffer_free(&whole);
    buffer_free(&sent);
    return has_stopped;
}

static void test_text_ends_before_the_first_stop_and_only_its_beginnings_are_held(void **state)
{
    (void)state;
    enum { N_TRIALS = 2000 };
    error err;
    tokenizer *t = tokenizer_open("tiny/tiny-flash/tokenizer.json", &err);
    assert_non_null(t);
    int n_stopped = 0;
    for (uint64_t seed = 0; seed < N_TRIALS; seed++) {
        uint64_t key = seed;
        buffer text = {0}, stops[N_STOPS] = {0};
        token_list ids = {0};
        append_pieces(&text, &key, 1, 30);
        for (size_t i = 0; i < N_STOPS; i++)
            append_pieces(&stops[i], &key, 2, 3);
        assert_true(tokenizer_encode(t, buffer_span(&text), &ids, &err));
        n_stopped += check_stream(t, &ids, stops);
        token_list_free(&ids);
        buffer_free(&text);
        for (size_t i = 0; i < N_STOPS; i++)
            buffer_free(&stops[i]);
    }
    assert_in_range(n_stopped, N_TRIALS / 5, N_TRIALS * 4 / 5);
    tokenizer_close(t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_text_ends_before_the_first_stop_and_only_its_beginnings_are_held),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
