/* A page's key in the prefix cache: a SHA-256 chain over the cache_salt and all tokens up to the page's end.
 * Users share the cache, so nobody must be able to make two prefixes collide. */
#pragma once

#include "base/buffer.h"
#include "base/common.h"

#include <string.h>

typedef struct {
    uint8_t bytes[32];
} block_hash;

static inline bool block_hash_equal(const block_hash *a, const block_hash *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* The start of a chain. */
block_hash block_hash_of_salt(span salt);
/* Extends a chain by the name of a tenant. An empty name leaves the chain as it is. */
block_hash block_hash_add_tenant(const block_hash *before, span tenant);
/* Extends a chain by the tokens that the next page depends on. */
block_hash block_hash_extend(const block_hash *before, const int32_t *tokens, int32_t n_tokens);
/* The first hashes an image's pixels. The second extends a chain by an image that starts at that position. */
block_hash block_hash_of_image(int32_t width, span pixels);
block_hash block_hash_add_image(const block_hash *before, const block_hash *image, int32_t position);

/* In lower-case hexadecimal, with a NUL at the end. */
typedef struct {
    char text[2 * sizeof(block_hash) + 1];
} block_hash_text;

block_hash_text block_hash_to_text(const block_hash *hash);
