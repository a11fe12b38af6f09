/* Bytes as text: lower-case hexadecimal, and base64. */
#pragma once

#include "base/buffer.h"

/* Writes 2 * n_bytes digits and a NUL. */
void hex_encode(char *text, const void *bytes, size_t n_bytes);
/* Returns false unless the C string starts with exactly 2 * n_bytes digits. Anything else may follow them. */
bool hex_decode(const char *text, void *bytes, size_t n_bytes);

/* Appends the decoded bytes, or returns false if the text is not base64. It accepts the standard and the
 * URL-safe alphabet, with or without padding and white space. */
bool base64_decode(span text, buffer *out);
