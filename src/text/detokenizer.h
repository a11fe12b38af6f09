/* Turns ids into text one at a time, holding back a character until its last byte arrives.
 * Everything appended is valid UTF-8, with U+FFFD for bytes that form no character, and the appended texts
 * add up to the result of decoding all the ids at once. */
#pragma once

#include "text/tokenizer.h"

/* Set the first two fields and zero the rest. It owns nothing, and may be copied. */
typedef struct {
    const tokenizer *tokenizer;
    bool skip_special;
    uint8_t n_pending;
    char pending[4];
} detokenizer;

/* Appends the text that this id completes, which may be none. */
void detokenizer_push(detokenizer *d, int32_t id, buffer *out);
/* Appends U+FFFD if a character is unfinished, and resets the detokenizer. */
void detokenizer_finish(detokenizer *d, buffer *out);

/* Appends the text of all the ids, special ones included. */
void detokenize(const tokenizer *t, const token_list *ids, buffer *out);
