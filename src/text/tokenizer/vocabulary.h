/* The bytes of each id, and the id of a string of bytes. */
#pragma once

#include "base/json.h"

enum { VOCABULARY_MAX_ID = (1 << 22) - 1 };

typedef struct {
    uint32_t offset, length;
    bool is_special, is_added;
} vocabulary_entry;

/* Starts zeroed. */
typedef struct {
    buffer bytes;
    vocabulary_entry *entries; /* [size] */
    int32_t size, capacity;
    int32_t *slots; /* [slot_mask + 1]: a hash table of the model's own ids, with -1 where empty */
    size_t slot_mask;
} vocabulary;

/* Reads model.vocab. */
bool vocabulary_read(vocabulary *v, const json_object *vocab, error *err);
void vocabulary_free(vocabulary *v);

/* Sets the text of an added token, whose id is at most VOCABULARY_MAX_ID. vocabulary_find() does not learn of
 * it. */
void vocabulary_add(vocabulary *v, int32_t id, span spelling, bool is_special);

/* Empty for an id that has no text. */
span vocabulary_bytes(const vocabulary *v, int32_t id);
/* -1 if there is none. */
int32_t vocabulary_find(const vocabulary *v, span bytes);

/* The file spells each byte as one printable character, such as Ġ for a space. Appends the bytes meant.
 * If the spelling leaves that alphabet, appends it unchanged and returns false. */
bool vocabulary_decode_byte_level(buffer *out, span spelling);
