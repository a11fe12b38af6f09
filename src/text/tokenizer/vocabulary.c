#include "text/tokenizer/vocabulary.h"

#include "base/common.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

/* Printable Latin-1 stands for itself. The other 68 bytes follow it, in order, from U+0100. */
static int byte_of_character(int32_t c)
{
    if ((c >= '!' && c <= '~') || (c >= 0xA1 && c <= 0xFF && c != 0xAD))
        return c;
    if (c >= 0x100 && c <= 0x120)
        return c - 0x100;
    if (c >= 0x121 && c <= 0x142)
        return c - 0x121 + 0x7F;
    return c == 0x143 ? 0xAD : -1;
}

bool vocabulary_decode_byte_level(buffer *out, span spelling)
{
    size_t start = out->length;
    for (size_t at = 0; at < spelling.length;) {
        int byte = byte_of_character(utf8_next(spelling, &at));
        if (byte < 0) {
            buffer_truncate(out, start);
            buffer_append(out, spelling.data, spelling.length);
            return false;
        }
        buffer_append_byte(out, (char)byte);
    }
    return true;
}

span vocabulary_bytes(const vocabulary *v, int32_t id)
{
    if (id < 0 || id >= v->size)
        return span_of("");
    return (span){buffer_span(&v->bytes).data + v->entries[id].offset, v->entries[id].length};
}

/* The slot that holds these bytes' id, or the empty one that would. */
static int32_t *slot_of(const vocabulary *v, span bytes)
{
    uint64_t hash = 0xCBF29CE484222325; /* FNV-1a */
    for (size_t i = 0; i < bytes.length; i++)
        hash = (hash ^ (uint8_t)bytes.data[i]) * 0x100000001B3;
    for (size_t at = hash ^ hash >> 32;; at++) {
        int32_t *slot = &v->slots[at & v->slot_mask];
        if (*slot < 0 || span_equal(vocabulary_bytes(v, *slot), bytes))
            return slot;
    }
}

int32_t vocabulary_find(const vocabulary *v, span bytes)
{
    return *slot_of(v, bytes);
}

/* Returns whether the spelling keeps to the byte alphabet. */
static bool set_entry(vocabulary *v, int32_t id, span spelling, bool is_special)
{
    if (id >= v->capacity) {
        int32_t capacity = MAX(2 * v->capacity, id + 1);
        v->entries = xrealloc(v->entries, (size_t)capacity, sizeof *v->entries);
        memset(v->entries + v->capacity, 0, (size_t)(capacity - v->capacity) * sizeof *v->entries);
        v->capacity = capacity;
    }
    v->size = MAX(v->size, id + 1);
    size_t offset = v->bytes.length;
    bool is_byte_level = vocabulary_decode_byte_level(&v->bytes, spelling);
    v->entries[id] = (vocabulary_entry){
        .offset = (uint32_t)offset, .length = (uint32_t)(v->bytes.length - offset), .is_special = is_special};
    return is_byte_level;
}

void vocabulary_add(vocabulary *v, int32_t id, span spelling, bool is_special)
{
    set_entry(v, id, spelling, is_special);
    v->entries[id].is_added = true;
}

bool vocabulary_read(vocabulary *v, const json_object *vocab, error *err)
{
    size_t n_slots = 16;
    while (n_slots < 2 * (size_t)json_object_object_length(vocab))
        n_slots *= 2;
    v->slots = memset(xcalloc(n_slots, sizeof *v->slots), 0xFF, n_slots * sizeof *v->slots);
    v->slot_mask = n_slots - 1;

    for (const struct lh_entry *token = json_object_get_object(vocab)->head; token; token = token->next) {
        int64_t number;
        if (!json_to_int(token->v, token->k, 0, VOCABULARY_MAX_ID, &number, err))
            return error_prefix(err, "vocab");
        int32_t id = (int32_t)number;
        if (vocabulary_bytes(v, id).length > 0)
            return fail(err, "vocab: two tokens have the id %d", id);
        if (set_entry(v, id, span_of(token->k), false))
            *slot_of(v, vocabulary_bytes(v, id)) = id;
    }
    return true;
}

void vocabulary_free(vocabulary *v)
{
    buffer_free(&v->bytes);
    free(v->entries);
    free(v->slots);
}
