/* A log of the changes to the prefix cache's contents, from which KV events are published. The log is a
 * buffer of cache_event. Whoever applies its events in order knows exactly which keys each tier has. */
#pragma once

#include "ops/ops.h"
#include "state/block_hash.h"

typedef enum { TIER_DEVICE, TIER_HOST, TIER_DISK, N_CACHE_TIERS } cache_tier;

/* An image that has tokens in a page. */
typedef struct {
    block_hash digest;
    int32_t offset; /* of its first token from the page's first; negative if it starts in an earlier page */
} page_image;

/* What a page's key was made from, except for the tenant. */
typedef struct {
    bool has_parent;
    block_hash parent; /* the key of the page before it */
    buffer salt;       /* only the first page of a prompt has one */
    buffer images;     /* of page_image */
    int32_t n_tokens;  /* PAGE_TOKENS, and then any lookahead */
    int32_t tokens[];
} page_contents;

typedef enum { CACHE_STORED, CACHE_REMOVED, CACHE_CLEARED } cache_event_kind;

/* CACHE_CLEARED empties every tier, and uses no other member. */
typedef struct {
    cache_event_kind kind;
    cache_tier tier;
    bool is_page; /* or else a snapshot */
    block_hash key;
    page_contents *contents; /* owned; null unless a page is stored on the device */
} cache_event;

static inline size_t cache_events_count(const buffer *log)
{
    return log->length / sizeof(cache_event);
}

static inline cache_event *cache_events_at(const buffer *log, size_t index)
{
    return (cache_event *)log->data + index;
}

/* Keeps the first n_events. */
void cache_events_truncate(buffer *log, size_t n_events);
