/* Finds added tokens in text: the leftmost, and of those the longest. */
#pragma once

#include "base/buffer.h"
#include "text/origin.h"

#include <stdint.h>

/* Starts zeroed. */
typedef struct {
    struct trie_node *nodes; /* from 1 to n_nodes: index 0 means none */
    size_t n_nodes, capacity;
    uint32_t roots[256]; /* by first byte, so that most text costs one look-up a byte */
} trie;

typedef struct {
    size_t start, end;
    int32_t id;
} trie_match;

/* The text is not empty. The token matches only bytes whose origin is at least as trusted as `max_origin`. */
void trie_add(trie *t, span text, int32_t id, text_origin max_origin);
void trie_free(trie *t);

/* The first match at or after `from`. If there is none, its id is -1 and it lies at the text's end.
 * `origins` has one entry for each byte of the text, or is null if all of the text is trusted. */
trie_match trie_search(const trie *t, span text, const text_origin *origins, size_t from);
