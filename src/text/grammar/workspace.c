#include "text/grammar/workspace.h"

#include "base/work_monitor.h"

#include <stdlib.h>
#include <string.h>

/* The budget allows about 256 MiB of memory, or a few seconds. */
enum { MAX_WORK = 1 << 26, CHECKPOINT_WORK = 1 << 15, BYTES_PER_UNIT = 4, BLOCK_BYTES = 1 << 16 };

struct workspace_block {
    workspace_block *next;
    size_t n_used, capacity;
    _Alignas(max_align_t) char bytes[];
};

void workspace_free(workspace *w)
{
    while (w->blocks) {
        workspace_block *next = w->blocks->next;
        free(w->blocks);
        w->blocks = next;
    }
}

bool workspace_spend(workspace *w, int64_t n_units)
{
    w->work_done += n_units;
    if (w->work_done >= w->next_checkpoint) {
        w->work_done += work_may_continue() ? 0 : MAX_WORK;
        w->next_checkpoint = w->work_done + CHECKPOINT_WORK;
    }
    return !workspace_is_spent(w);
}

bool workspace_is_spent(const workspace *w)
{
    return w->work_done > MAX_WORK;
}

void *workspace_alloc(workspace *w, size_t count, size_t item_bytes)
{
    size_t n_bytes = ROUND_UP(count * item_bytes, _Alignof(max_align_t));
    workspace_spend(w, (int64_t)(n_bytes / BYTES_PER_UNIT));
    if (!w->blocks || n_bytes > w->blocks->capacity - w->blocks->n_used) {
        size_t capacity = MAX(n_bytes, BLOCK_BYTES);
        error recorded_by_monitor;
        if (!work_reserve_memory(capacity, &recorded_by_monitor))
            w->work_done += MAX_WORK;
        workspace_block *block = xcalloc(1, sizeof *block + capacity);
        block->next = w->blocks;
        block->capacity = capacity;
        w->blocks = block;
    }
    w->blocks->n_used += n_bytes;
    return w->blocks->bytes + w->blocks->n_used - n_bytes;
}

void *workspace_copy(workspace *w, const void *bytes, size_t n_bytes)
{
    void *copy = workspace_alloc(w, n_bytes + 1, 1);
    return n_bytes > 0 ? memcpy(copy, bytes, n_bytes) : copy;
}

void *workspace_grow(workspace *w, const void *items, int32_t *capacity, size_t item_bytes)
{
    size_t old_bytes = (size_t)*capacity * item_bytes;
    *capacity = MAX(2 * *capacity, 2);
    void *grown = workspace_alloc(w, (size_t)*capacity, item_bytes);
    return old_bytes > 0 ? memcpy(grown, items, old_bytes) : grown;
}

/* ---- Hash tables ---- */

struct memo_entry {
    memo_entry *next;
    memo_value value;
    uint32_t hash, n_bytes;
    char key[];
};

/* FNV-1a. Keys that were chosen to collide only spend the budget sooner. */
static uint32_t hash_of(const void *key, size_t n_bytes)
{
    uint64_t hash = 0xCBF29CE484222325;
    for (size_t i = 0; i < n_bytes; i++)
        hash = (hash ^ ((const uint8_t *)key)[i]) * 0x100000001B3;
    return (uint32_t)(hash ^ hash >> 32);
}

static memo_entry *find_entry(workspace *w, const memo *table, const void *key, size_t n_bytes)
{
    if (table->n_entries == 0)
        return NULL;
    uint32_t hash = hash_of(key, n_bytes);
    workspace_spend(w, (int64_t)(n_bytes / 16));
    for (memo_entry *entry = table->buckets[hash & (table->n_buckets - 1)]; entry; entry = entry->next) {
        workspace_spend(w, 1);
        if (entry->hash == hash && entry->n_bytes == n_bytes &&
            (n_bytes == 0 || memcmp(entry->key, key, n_bytes) == 0))
            return entry;
    }
    return NULL;
}

static void link_entry(memo *table, memo_entry *entry)
{
    memo_entry **bucket = &table->buckets[entry->hash & (table->n_buckets - 1)];
    entry->next = *bucket;
    *bucket = entry;
}

static void add_buckets(workspace *w, memo *table)
{
    memo old = *table;
    table->n_buckets = MAX(4 * old.n_buckets, 4);
    table->buckets = workspace_alloc(w, table->n_buckets, sizeof *table->buckets);
    for (size_t i = 0; i < old.n_buckets; i++) {
        for (memo_entry *entry = old.buckets[i], *next; entry; entry = next) {
            next = entry->next;
            link_entry(table, entry);
        }
    }
}

memo_value *memo_slot(workspace *w, memo *table, const void *key, size_t n_bytes)
{
    memo_entry *entry = find_entry(w, table, key, n_bytes);
    if (entry)
        return &entry->value;
    if (table->n_entries++ == table->n_buckets)
        add_buckets(w, table);
    entry = workspace_alloc(w, 1, sizeof *entry + n_bytes);
    entry->hash = hash_of(key, n_bytes);
    entry->n_bytes = (uint32_t)n_bytes;
    if (n_bytes > 0)
        memcpy(entry->key, key, n_bytes);
    link_entry(table, entry);
    return &entry->value;
}

memo_value memo_find(workspace *w, const memo *table, const void *key, size_t n_bytes)
{
    const memo_entry *entry = find_entry(w, table, key, n_bytes);
    return entry ? entry->value : (memo_value){0};
}
