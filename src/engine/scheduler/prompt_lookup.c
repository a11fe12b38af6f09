#include "engine/scheduler/prompt_lookup.h"

#include "base/error.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    /* Common short n-grams have long chains, in which a search would miss a long match. So there is a second
     * table, for n-grams of max_match tokens. */
    MAX_TABLES = 2,
    MAX_LINKS = 16, /* that a search follows in one chain */
    /* Matches are compared up to this length even if max_match is less, since a longer one is a better guess.
     */
    MIN_COMPARED = 32,
    /* Each of the output's segments is three times as long as all before it. */
    FIRST_OUTPUT_SEGMENT = 256,
    SEGMENT_GROWTH = 3,
    MAX_SEGMENTS = 14,
};

static const uint64_t HASH_BASE = 0x9E3779B97F4A7C15;

/* The index of a range of positions. A position is filed under the n-gram that ends just before it. */
typedef struct {
    atomic_int n_holders;
    int32_t first, size;
    /* [n_tables, 2, size]: each bucket's latest position, and then each position's previous one in its
     * bucket. 0 ends a chain, since nothing comes before that position. */
    int32_t links[];
} segment;

struct prompt_lookup {
    lookup_options options;
    int32_t n_indexed; /* positions */
    int32_t distance;  /* from the latest match to the tokens that it matched, or 0 */
    int32_t n_segments;
    segment *segments[MAX_SEGMENTS]; /* the prompt's, and then the output's */
};

static int32_t count_tables(const prompt_lookup *l)
{
    return l->options.max_match > l->options.min_match ? MAX_TABLES : 1;
}

static int32_t ngram_length(const prompt_lookup *l, int32_t table)
{
    return table == 0 ? l->options.max_match : l->options.min_match;
}

static int32_t *buckets_of(segment *s, int32_t table)
{
    return s->links + (int64_t)2 * table * s->size;
}

static int32_t *previous_of(segment *s, int32_t table, int32_t position)
{
    return buckets_of(s, table) + s->size + (position - s->first);
}

/* A polynomial hash, so that it can be rolled along the tokens. */
static uint64_t hash_before(const int32_t *tokens, int32_t position, int32_t length)
{
    uint64_t hash = 0;
    for (int32_t i = position - length; i < position; i++)
        hash = (hash + (uint64_t)tokens[i]) * HASH_BASE;
    return hash;
}

static int32_t *bucket_for(segment *s, int32_t table, uint64_t hash)
{
    return buckets_of(s, table) + ((hash >> 32) * (uint64_t)s->size >> 32);
}

/* ---- Indexing ---- */

static void fill_table(segment *s, int32_t table, int32_t length, const int32_t *tokens,
                       index_range positions)
{
    int32_t first = MAX(positions.first, length);
    if (first >= positions.end)
        return;
    uint64_t hash = hash_before(tokens, first, length), oldest_weight = 1;
    for (int32_t i = 0; i < length; i++)
        oldest_weight *= HASH_BASE;
    for (int32_t position = first; position < positions.end; position++) {
        int32_t *bucket = bucket_for(s, table, hash);
        *previous_of(s, table, position) = *bucket;
        *bucket = position;
        hash = (hash - (uint64_t)tokens[position - length] * oldest_weight + (uint64_t)tokens[position]) *
               HASH_BASE;
    }
}

static void add_segment(prompt_lookup *l, int64_t size)
{
    INVARIANT(l->n_segments < MAX_SEGMENTS);
    size = MIN(size, INT32_MAX - l->n_indexed);
    segment *s = xcalloc(1, sizeof *s + (size_t)count_tables(l) * 2 * (size_t)size * sizeof *s->links);
    s->n_holders = 1;
    s->first = l->n_indexed;
    s->size = (int32_t)size;
    l->segments[l->n_segments++] = s;
}

static void index_tokens(prompt_lookup *l, const int32_t *tokens, int32_t n_tokens)
{
    while (l->n_indexed < n_tokens) {
        segment *s = l->segments[l->n_segments - 1];
        index_range positions = {.first = l->n_indexed, .end = MIN(n_tokens, s->first + s->size)};
        for (int32_t table = 0; table < count_tables(l); table++)
            fill_table(s, table, ngram_length(l, table), tokens, positions);
        l->n_indexed = positions.end;
        int64_t n_output = l->n_indexed - l->segments[0]->size;
        if (l->n_indexed < n_tokens)
            add_segment(l, MAX(SEGMENT_GROWTH * n_output, FIRST_OUTPUT_SEGMENT));
    }
}

prompt_lookup *prompt_lookup_create(lookup_options options, const int32_t *prompt, int32_t n_prompt,
                                    const prompt_lookup *same_prompt)
{
    prompt_lookup *l = xcalloc(1, sizeof *l);
    l->options = options;
    if (same_prompt) {
        l->segments[l->n_segments++] = same_prompt->segments[0];
        l->segments[0]->n_holders++;
        l->n_indexed = n_prompt;
    } else {
        add_segment(l, n_prompt);
        index_tokens(l, prompt, n_prompt);
    }
    return l;
}

void prompt_lookup_free(prompt_lookup *lookup)
{
    for (int32_t i = 0; lookup && i < lookup->n_segments; i++)
        if (--lookup->segments[i]->n_holders == 0)
            free(lookup->segments[i]);
    free(lookup);
}

/* ---- Searching ---- */

typedef struct {
    const int32_t *tokens;
    int32_t n_tokens, max_length;
    int32_t position, length; /* of the best match so far, which ends just before that position */
} search;

static void consider(search *best, int32_t position)
{
    const int32_t *earlier = best->tokens + position - 1, *latest = best->tokens + best->n_tokens - 1;
    int32_t length = 0, limit = MIN(position, best->max_length);
    while (length < limit && earlier[-length] == latest[-length])
        length++;
    if (length > best->length) {
        best->position = position;
        best->length = length;
    }
}

static void search_table(const prompt_lookup *l, int32_t table, search *best)
{
    if (best->n_tokens <= ngram_length(l, table))
        return;
    uint64_t hash = hash_before(best->tokens, best->n_tokens, ngram_length(l, table));
    for (int32_t i = l->n_segments - 1; i >= 0; i--) {
        segment *s = l->segments[i];
        int32_t position = *bucket_for(s, table, hash);
        for (int32_t link = 0; link < MAX_LINKS && position > 0 && best->length < best->max_length; link++) {
            consider(best, position);
            position = *previous_of(s, table, position);
        }
    }
}

int32_t prompt_lookup_find(prompt_lookup *lookup, const int32_t *tokens, int32_t n_tokens, int32_t n_skipped,
                           int32_t *drafts)
{
    const lookup_options *o = &lookup->options;
    index_tokens(lookup, tokens, n_tokens);
    search best = {.tokens = tokens, .n_tokens = n_tokens, .max_length = MAX(o->max_match, MIN_COMPARED)};
    if (lookup->distance > 0)
        consider(&best, n_tokens - lookup->distance);
    search_table(lookup, 0, &best);
    if (best.length < o->max_match && count_tables(lookup) > 1)
        search_table(lookup, 1, &best);
    if (best.length < o->min_match)
        return 0;
    lookup->distance = n_tokens - best.position;
    /* A match that is closer than the drafts are long means that the text repeats with that period. */
    for (int32_t i = 0; i < o->max_drafts; i++)
        drafts[i] = tokens[best.position + (n_skipped + i) % lookup->distance];
    return best.length;
}

int32_t prompt_lookup_max_drafts(const prompt_lookup *lookup)
{
    return lookup->options.max_drafts;
}
