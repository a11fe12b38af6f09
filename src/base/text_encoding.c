#include "base/text_encoding.h"

#include "base/common.h"

#include <ctype.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void hex_encode(char *text, const void *bytes, size_t n_bytes)
{
    *text = '\0';
    for (size_t i = 0; i < n_bytes; i++)
        snprintf(text + 2 * i, 3, "%02x", ((const uint8_t *)bytes)[i]);
}

bool hex_decode(const char *text, void *bytes, size_t n_bytes)
{
    if (strspn(text, "0123456789abcdef") != 2 * n_bytes)
        return false;
    for (size_t i = 0; i < n_bytes; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], '\0'}, NULL, 16);
    return true;
}

/* OpenSSL decodes whole groups of four digits in the standard alphabet. Its streaming decoder would take a
 * `-` for the end of the text, and drop the rest without an error. */
bool base64_decode(span text, buffer *out)
{
    for (size_t at = 0; at < text.length;) {
        unsigned char digits[4096] = {0};
        size_t n_digits = 0;
        for (; at < text.length && n_digits < sizeof digits; at++) {
            unsigned char c = (unsigned char)text.data[at];
            if (c != '=' && !isspace(c))
                digits[n_digits++] = c == '-' ? '+' : c == '_' ? '/' : c;
        }
        size_t n_padded = ROUND_UP(n_digits, 4), end = out->length + n_digits * 3 / 4;
        memset(digits + n_digits, 'A', n_padded - n_digits);
        if (EVP_DecodeBlock(buffer_extend(out, n_padded / 4 * 3), digits, (int)n_padded) < 0)
            return false;
        buffer_truncate(out, end);
    }
    return true;
}
