#include "base/utf8.h"

#include <utf8proc.h>

/* utf8proc_iterate() cannot serve here. It does not tell a truncated character from an invalid one, which
 * streaming needs, and it does not say how many bytes one U+FFFD replaces. */
int32_t utf8_next(span text, size_t *at)
{
    const uint8_t *bytes = (const uint8_t *)text.data;
    uint8_t lead = bytes[(*at)++];
    if (lead < 0x80)
        return lead;
    if (lead < 0xC2 || lead > 0xF4)
        return UTF8_INVALID;

    /* The second byte's range rules out overlong forms, surrogates and values that are too large. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    int n_following = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
    int32_t character = lead & (0x3F >> n_following);
    for (int i = 0; i < n_following; i++) {
        if (*at == text.length)
            return UTF8_INCOMPLETE;
        if (bytes[*at] < low || bytes[*at] > high)
            return UTF8_INVALID;
        character = character << 6 | (bytes[(*at)++] & 0x3F);
        low = 0x80;
        high = 0xBF;
    }
    return character;
}

size_t utf8_valid_length(span text)
{
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        if (utf8_next(text, &at) < 0)
            return start;
    }
    return text.length;
}

bool utf8_is_valid(span text)
{
    return utf8_valid_length(text) == text.length;
}

size_t utf8_count(span text)
{
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++)
        count += (text.data[i] & 0xC0) != 0x80;
    return count;
}

void utf8_append(buffer *out, int32_t character)
{
    uint8_t bytes[4];
    buffer_append(out, bytes, (size_t)utf8proc_encode_char(character, bytes));
}

void utf8_append_repaired(buffer *out, span text)
{
    for (size_t at = 0; at < text.length;) {
        size_t n_valid = utf8_valid_length((span){text.data + at, text.length - at});
        buffer_append(out, text.data + at, n_valid);
        at += n_valid;
        if (at < text.length) {
            utf8_next(text, &at);
            utf8_append(out, UTF8_REPLACEMENT);
        }
    }
}
