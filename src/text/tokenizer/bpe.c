#include "text/tokenizer/bpe.h"

#include "base/common.h"
#include "base/work_monitor.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_WINDOW = 2048 }; /* bytes */

typedef struct merge {
    int32_t left, right, result;
    uint32_t rank; /* from 1; 0 marks an empty slot */
} merge;

/* A token of the window, kept at the index of its first byte. */
typedef struct symbol {
    int32_t id, previous, next; /* neighbours are -1 at the ends */
    int32_t merged_id;
    uint32_t rank; /* of its merge with the next symbol, or 0 */
} symbol;

/* The pair's slot, or the empty one that it would take. */
static merge *slot_of(const bpe *b, int32_t left, int32_t right)
{
    uint64_t hash = ((uint64_t)left << 22 | (uint64_t)right) * 0x9E3779B97F4A7C15;
    for (size_t at = hash >> 32;; at++) {
        merge *slot = &b->merges[at & b->merge_mask];
        if (slot->rank == 0 || (slot->left == left && slot->right == right))
            return slot;
    }
}

/* A merge is spelled ["a", "b"], or "a b" in older files. */
static bool split_merge(const json_object *entry, span *left, span *right)
{
    if (json_object_is_type(entry, json_type_array) && json_object_array_length(entry) == 2) {
        *left = json_span(json_object_array_get_idx(entry, 0));
        *right = json_span(json_object_array_get_idx(entry, 1));
        return left->length > 0 && right->length > 0;
    }
    span text = json_span(entry);
    const char *space = memchr(text.data, ' ', text.length);
    if (!space)
        return false;
    *left = (span){text.data, (size_t)(space - text.data)};
    *right = (span){space + 1, text.length - left->length - 1};
    return true;
}

static bool add_merge(bpe *b, const json_object *entry, uint32_t rank, buffer *bytes, error *err)
{
    span left, right;
    if (!split_merge(entry, &left, &right))
        return fail(err, "merge %u is not a pair of tokens", rank);
    buffer_truncate(bytes, 0);
    vocabulary_decode_byte_level(bytes, left);
    size_t n_left = bytes->length;
    vocabulary_decode_byte_level(bytes, right);
    span both = buffer_span(bytes);
    merge m = {
        .left = vocabulary_find(b->vocabulary, (span){both.data, n_left}),
        .right = vocabulary_find(b->vocabulary, (span){both.data + n_left, both.length - n_left}),
        .result = vocabulary_find(b->vocabulary, both),
        .rank = rank,
    };
    if (m.left < 0 || m.right < 0 || m.result < 0)
        return fail(err, "merge %u, of '%.*s' and '%.*s', needs a token that is not in the vocabulary", rank,
                    (int)left.length, left.data, (int)right.length, right.data);
    *slot_of(b, m.left, m.right) = m;
    return true;
}

static bool read_merges(bpe *b, const json_object *merges, error *err)
{
    size_t count = json_object_array_length(merges), n_slots = 16;
    while (n_slots < 2 * count)
        n_slots *= 2;
    b->merges = xcalloc(n_slots, sizeof *b->merges);
    b->merge_mask = n_slots - 1;

    buffer bytes = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = add_merge(b, json_object_array_get_idx(merges, i), (uint32_t)i + 1, &bytes, err);
    buffer_free(&bytes);
    return ok;
}

static bool check_settings(const json_object *model, error *err)
{
    span type = span_of("BPE"); /* the oldest files name none */
    if (!json_get_string(model, "type", &type, err))
        return false;
    if (!span_equal(type, span_of("BPE")))
        return fail(err, "type '%s' is not supported, only BPE", type.data);
    static const char *const unsupported[] = {"dropout", "continuing_subword_prefix", "end_of_word_suffix",
                                              "byte_fallback"};
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (json_object_get_boolean(json_field(model, unsupported[i])))
            return fail(err, "'%s' is not supported", unsupported[i]);
    return true;
}

bool bpe_read(bpe *b, vocabulary *v, const json_object *model, error *err)
{
    b->vocabulary = v;
    json_object *vocab = NULL, *merges = NULL;
    if (!check_settings(model, err) || !json_get_bool(model, "ignore_merges", &b->ignore_merges, err) ||
        !json_require(model, "vocab", err) || !json_get_object(model, "vocab", &vocab, err) ||
        !json_require(model, "merges", err) || !json_get_array(model, "merges", &merges, err) ||
        !vocabulary_read(v, vocab, err))
        return false;
    for (int byte = 0; byte < 256; byte++)
        b->byte_ids[byte] = vocabulary_find(v, (span){&(char){(char)byte}, 1});
    return read_merges(b, merges, err);
}

void bpe_free(bpe *b)
{
    free(b->merges);
}

void bpe_scratch_free(bpe_scratch *scratch)
{
    free(scratch->symbols);
    free(scratch->heap);
}

static void heap_push(bpe_scratch *s, uint64_t key)
{
    size_t at = s->heap_size++;
    for (; at > 0 && s->heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        s->heap[at] = s->heap[(at - 1) / 2];
    s->heap[at] = key;
}

static uint64_t heap_pop(bpe_scratch *s)
{
    uint64_t lowest = s->heap[0], key = s->heap[--s->heap_size];
    size_t at = 0;
    for (size_t child = 1; child < s->heap_size; child = 2 * at + 1) {
        child += child + 1 < s->heap_size && s->heap[child + 1] < s->heap[child];
        if (key <= s->heap[child])
            break;
        s->heap[at] = s->heap[child];
        at = child;
    }
    s->heap[at] = key;
    return lowest;
}

/* Queues the merge, if any, of a symbol with the next. Keys order by rank and then by position. */
static void offer_merge(const bpe *b, bpe_scratch *s, int32_t at)
{
    symbol *left = &s->symbols[at];
    left->rank = 0;
    if (left->next < 0)
        return;
    const merge *m = slot_of(b, left->id, s->symbols[left->next].id);
    left->rank = m->rank;
    left->merged_id = m->result;
    if (m->rank > 0)
        heap_push(s, (uint64_t)m->rank << 32 | (uint32_t)at);
}

static void merge_all(const bpe *b, bpe_scratch *s)
{
    while (s->heap_size > 0) {
        uint64_t key = heap_pop(s);
        int32_t at = (int32_t)(key & INT32_MAX);
        symbol *left = &s->symbols[at];
        if (left->rank != key >> 32)
            continue; /* one of the pair has merged with another since */
        symbol *right = &s->symbols[left->next];
        right->rank = 0;
        left->id = left->merged_id;
        left->next = right->next;
        if (left->next >= 0)
            s->symbols[left->next].previous = at;
        offer_merge(b, s, at);
        if (left->previous >= 0)
            offer_merge(b, s, left->previous);
    }
}

/* Leaves the tokens of `bytes` in the scratch's symbols. */
static bool merge_window(const bpe *b, span bytes, bpe_scratch *s, error *err)
{
    if (bytes.length > s->capacity) {
        if (bytes.length > FIRST_WINDOW &&
            !work_reserve_memory(bytes.length * (sizeof *s->symbols + 2 * sizeof *s->heap), err))
            return false;
        /* The heap starts below one key a byte, and each merge takes one key and gives at most two. */
        s->capacity = MAX(bytes.length, 64);
        s->symbols = xrealloc(s->symbols, s->capacity, sizeof *s->symbols);
        s->heap = xrealloc(s->heap, 2 * s->capacity, sizeof *s->heap);
    }
    int32_t n_bytes = (int32_t)bytes.length;
    for (int32_t at = 0; at < n_bytes; at++) {
        uint8_t byte = (uint8_t)bytes.data[at];
        if (b->byte_ids[byte] < 0)
            return fail(err, "the vocabulary has no token for the byte 0x%02X", byte);
        s->symbols[at] =
            (symbol){.id = b->byte_ids[byte], .previous = at - 1, .next = at + 1 < n_bytes ? at + 1 : -1};
    }
    for (int32_t at = 0; at < n_bytes; at++)
        offer_merge(b, s, at);
    merge_all(b, s);
    return true;
}

/* Appends the tokens that end before the last one and within `n_bytes`. Returns where the next starts. */
static int32_t emit_within(const symbol *symbols, size_t n_bytes, token_list *out)
{
    int32_t at = 0;
    for (; symbols[at].next >= 0 && (size_t)symbols[at].next <= n_bytes; at = symbols[at].next)
        token_list_append(out, symbols[at].id);
    return at;
}

/* A long word is merged a window at a time, since one heap for all of it would outgrow the caches.
 *
 * The result is exact. A sequence of tokens is the BPE encoding of its bytes if and only if that is true of
 * each adjacent pair, because the first merge across a boundary would also happen with those two alone. So
 * windows that share a token can be joined at it. The end of a window may depend on what follows, so the next
 * one starts at a token before its last eighth. If the next window does not begin with that token, the word
 * is encoded again with wider windows. */
bool bpe_encode(const bpe *b, span word, bpe_scratch *s, token_list *out, error *err)
{
    int32_t whole = b->ignore_merges ? vocabulary_find(b->vocabulary, word) : -1;
    /* A word that spells an added token gets here only if its origin may not use that token. */
    if (whole >= 0 && !b->vocabulary->entries[whole].is_added) {
        token_list_append(out, whole);
        return true;
    }
    size_t old_count = out->count, width = FIRST_WINDOW, start = 0;
    for (int32_t shared_id = -1;;) {
        span window = {word.data + start, MIN(width, word.length - start)};
        if (!merge_window(b, window, s, err))
            return false;
        bool joins = start == 0 || s->symbols[0].id == shared_id;
        bool is_last = start + window.length == word.length;
        int32_t n_done = joins ? emit_within(s->symbols, is_last ? width : width - width / 8, out) : 0;
        shared_id = s->symbols[n_done].id;
        if (joins && is_last) {
            token_list_append(out, shared_id);
            return true;
        }
        if (!work_checkpoint(err) || !work_reserve_memory((size_t)n_done * sizeof *out->ids, err))
            return false;
        start += (size_t)n_done;
        if ((size_t)n_done < width / 2) { /* no join, or tokens too long for such windows to get far */
            out->count = old_count;
            start = 0;
            width *= 8;
        }
    }
}
