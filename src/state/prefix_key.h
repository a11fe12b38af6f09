/* The name of a prefix of whole pages: a SHA-256 chain over a salt and the tokens. Users share the cache,
 * so nobody must be able to make two prefixes with one name. */
#pragma once

#include "base/buffer.h"
#include "base/common.h"

typedef struct {
    uint8_t bytes[32];
} prefix_key;

/* Of no tokens. */
prefix_key prefix_key_of_salt(span salt);
/* Of `before`, and then the tokens that the next page depends on. */
prefix_key prefix_key_extend(const prefix_key *before, const int32_t *tokens, int32_t n_tokens);
/* Of a picture's own pixels, and then of a prefix in which it starts at that position. */
prefix_key prefix_key_of_picture(int32_t width, span pixels);
prefix_key prefix_key_add_picture(const prefix_key *before, const prefix_key *picture, int32_t position);
