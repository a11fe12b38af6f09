/* UTF-8 as Unicode defines it: no overlong forms, no surrogates, nothing above U+10FFFF. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

enum {
    UTF8_INVALID = -1,    /* no bytes that follow can complete it */
    UTF8_INCOMPLETE = -2, /* a good start, but the text ends */
    UTF8_REPLACEMENT = 0xFFFD,
};

/* Reads the character at *at, which is below text.length, and moves past it. For a bad sequence, returns
 * one of the negative values above and moves past the bytes that one U+FFFD would replace. */
int32_t utf8_next(span text, size_t *at);

/* The length of the longest valid prefix. */
size_t utf8_valid_length(span text);
bool utf8_is_valid(span text);

/* The number of characters in valid text. */
size_t utf8_count(span text);

void utf8_append(buffer *out, int32_t character);
/* Appends the text with U+FFFD for each bad sequence, as Python and Rust replace them. */
void utf8_append_repaired(buffer *out, span text);
