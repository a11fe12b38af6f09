/* Hexadecimal and base64, against OpenSSL's encoder and known values. */
#include "base/text_encoding.h"

#include <openssl/evp.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

static void hexadecimal_is_lower_case_and_of_an_exact_length(void **state)
{
    (void)state;
    const uint8_t bytes[] = {0x00, 0x9F, 0xFF};
    char text[7];
    hex_encode(text, bytes, sizeof bytes);
    assert_string_equal(text, "009fff");
    uint8_t decoded[3];
    assert_true(hex_decode("009fff-01", decoded, sizeof decoded));
    assert_memory_equal(decoded, bytes, sizeof bytes);
    assert_false(hex_decode("009ff", decoded, sizeof decoded));
    assert_false(hex_decode("009fff0", decoded, sizeof decoded));
    assert_false(hex_decode("009FFF", decoded, sizeof decoded));
}

static void expect_decoding(span text, const uint8_t *bytes, size_t n_bytes)
{
    buffer decoded = {0};
    assert_true(base64_decode(text, &decoded));
    assert_true(span_equal(buffer_span(&decoded), (span){(const char *)bytes, n_bytes}));
    buffer_free(&decoded);
}

static void base64_of_any_length_is_decoded_in_both_alphabets(void **state)
{
    (void)state;
    enum { MAX_BYTES = 6200 };
    static uint8_t bytes[MAX_BYTES], standard[2 * MAX_BYTES];
    for (uint32_t i = 0; i < MAX_BYTES; i++)
        bytes[i] = (uint8_t)(i * 2654435761U >> 24);
    /* The lengths are those near a multiple of the decoder's 4,096 digits. */
    for (size_t n_bytes = 0; n_bytes < MAX_BYTES; n_bytes += n_bytes % 3072 == 8 ? 3056 : 1) {
        size_t n_digits = (size_t)EVP_EncodeBlock(standard, bytes, (int)n_bytes);
        expect_decoding((span){(const char *)standard, n_digits}, bytes, n_bytes);

        buffer url_safe = {0};
        for (size_t i = 0; i < n_digits && standard[i] != '='; i++) {
            buffer_append_byte(&url_safe, (char)(standard[i] == '+'   ? '-'
                                                 : standard[i] == '/' ? '_'
                                                                      : standard[i]));
            buffer_append_text(&url_safe, i % 76 == 75 ? "\r\n" : "");
        }
        expect_decoding(buffer_span(&url_safe), bytes, n_bytes);
        buffer_free(&url_safe);
    }
}

static void any_other_byte_is_refused_in_any_position(void **state)
{
    (void)state;
    static const char accepted[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_= \t\n\v\f\r";
    for (int byte = 0; byte < 256; byte++) {
        for (size_t at = 0; at < 8; at++) {
            char text[] = "QUJDREVG";
            text[at] = (char)byte;
            buffer decoded = {0};
            assert_int_equal(base64_decode((span){text, 8}, &decoded),
                             byte != 0 && strchr(accepted, byte) != NULL);
            buffer_free(&decoded);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hexadecimal_is_lower_case_and_of_an_exact_length),
        cmocka_unit_test(base64_of_any_length_is_decoded_in_both_alphabets),
        cmocka_unit_test(any_other_byte_is_refused_in_any_position),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
