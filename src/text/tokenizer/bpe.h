/* The BPE model: turns one word into ids by merging neighbours, lowest rank first. */
#pragma once

#include "text/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

/* Starts zeroed. */
typedef struct {
    const vocabulary *vocabulary;
    struct merge *merges; /* [merge_mask + 1]: a hash table by pair */
    size_t merge_mask;
    int32_t byte_ids[256];
    bool ignore_merges; /* a word that is a token stays whole, whatever the merges would make of it */
} bpe;

/* One thread's working memory. Starts zeroed. */
typedef struct {
    struct symbol *symbols; /* [capacity] */
    uint64_t *heap;         /* [2 * capacity] */
    size_t capacity, heap_size;
} bpe_scratch;

/* Reads the file's "model", filling the vocabulary, which must outlive the result. */
bool bpe_read(bpe *b, vocabulary *v, const json_object *model, error *err);
void bpe_free(bpe *b);
void bpe_scratch_free(bpe_scratch *scratch);

/* Takes a word of 1 to INT32_MAX bytes, and fails if the vocabulary lacks one of them. The time is linear,
 * unless merges reach across hundreds of bytes, and then at worst O(n log² n). */
bool bpe_encode(const bpe *b, span word, bpe_scratch *scratch, token_list *out, error *err);
