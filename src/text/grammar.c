/* The cache of compiled grammars, their references, and how an output ends. */
#include "text/grammar.h"

#include "base/common.h"
#include "text/grammar/schema.h"
#include "text/grammar/source.h"
#include "text/grammar/xgrammar.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CACHED = 256, MAX_CACHED_BYTES = 1 << 28 };

struct grammar {
    atomic_int n_references;
    buffer source;
    xgrammar_compiled *compiled;
    size_t n_bytes;
    int32_t n_tokens; /* of the vocabulary */
};

struct grammar_compiler {
    const tokenizer *tokenizer;
    reply_format format;

    pthread_mutex_t vocabulary_lock;
    xgrammar_vocabulary *vocabulary;

    pthread_mutex_t cache_lock;
    grammar *cached[MAX_CACHED]; /* the most recently used is last */
    size_t n_cached, cached_bytes;
};

static grammar *grammar_retain(grammar *g)
{
    if (g)
        atomic_fetch_add(&g->n_references, 1);
    return g;
}

void grammar_release(grammar *g)
{
    if (!g || atomic_fetch_sub(&g->n_references, 1) > 1)
        return;
    xgrammar_compiled_free(g->compiled);
    buffer_free(&g->source);
    free(g);
}

/* ---- The compiler ---- */

grammar_compiler *grammar_compiler_create(const tokenizer *t)
{
    grammar_compiler *c = xcalloc(1, sizeof *c);
    c->tokenizer = t;
    c->format = find_reply_format(t);
    pthread_mutex_init(&c->vocabulary_lock, NULL);
    pthread_mutex_init(&c->cache_lock, NULL);
    return c;
}

void grammar_compiler_free(grammar_compiler *c)
{
    if (!c)
        return;
    for (size_t i = 0; i < c->n_cached; i++)
        grammar_release(c->cached[i]);
    xgrammar_vocabulary_free(c->vocabulary);
    pthread_mutex_destroy(&c->vocabulary_lock);
    pthread_mutex_destroy(&c->cache_lock);
    free(c);
}

static xgrammar_vocabulary *index_vocabulary(const tokenizer *t, const reply_format *format)
{
    int32_t n_tokens = tokenizer_size(t);
    span *tokens = xcalloc((size_t)n_tokens, sizeof *tokens);
    for (int32_t id = 0; id < n_tokens; id++)
        tokens[id] = tokenizer_is_special(t, id) ? span_of("") : tokenizer_bytes(t, id);
    /* No text matches a byte that UTF-8 lacks, so a tag is allowed only where a grammar gives its id. */
    for (int tag = 0; tag < N_TAGS; tag++)
        if (format->ids[tag] >= 0)
            tokens[format->ids[tag]] = span_of("\xFF");
    xgrammar_vocabulary *vocabulary = xgrammar_vocabulary_create(tokens, n_tokens);
    free(tokens);
    return vocabulary;
}

static const xgrammar_vocabulary *vocabulary_of(grammar_compiler *c)
{
    pthread_mutex_lock(&c->vocabulary_lock);
    if (!c->vocabulary)
        c->vocabulary = index_vocabulary(c->tokenizer, &c->format);
    pthread_mutex_unlock(&c->vocabulary_lock);
    return c->vocabulary;
}

/* The caller gets the cache's reference. */
static grammar *take_cached(grammar_compiler *c, size_t index)
{
    grammar *g = c->cached[index];
    c->n_cached--;
    c->cached_bytes -= g->n_bytes;
    for (size_t i = index; i < c->n_cached; i++)
        c->cached[i] = c->cached[i + 1];
    return g;
}

/* Returns a new reference to the grammar of this source, and makes it the most recent. If the cache has
 * none, that is `fresh`, which may be null; the caller gives up its reference to that. */
static grammar *use_cache(grammar_compiler *c, span source, grammar *fresh)
{
    pthread_mutex_lock(&c->cache_lock);
    size_t index = 0;
    while (index < c->n_cached && !span_equal(buffer_span(&c->cached[index]->source), source))
        index++;
    grammar *g = fresh;
    if (index < c->n_cached) {
        g = take_cached(c, index);
        grammar_release(fresh); /* another thread was quicker */
    }
    if (g) {
        while (c->n_cached == MAX_CACHED ||
               (c->n_cached > 0 && c->cached_bytes + g->n_bytes > MAX_CACHED_BYTES))
            grammar_release(take_cached(c, 0));
        c->cached[c->n_cached++] = grammar_retain(g);
        c->cached_bytes += g->n_bytes;
    }
    pthread_mutex_unlock(&c->cache_lock);
    return g;
}

static grammar *compile_anew(grammar_compiler *c, span source, error *err)
{
    xgrammar_compiled *compiled = xgrammar_compile(vocabulary_of(c), source, err);
    if (!compiled)
        return NULL;
    grammar *fresh = xcalloc(1, sizeof *fresh);
    atomic_init(&fresh->n_references, 1);
    buffer_append(&fresh->source, source.data, source.length);
    fresh->compiled = compiled;
    fresh->n_bytes = source.length + xgrammar_compiled_bytes(compiled);
    fresh->n_tokens = tokenizer_size(c->tokenizer);
    return use_cache(c, source, fresh);
}

/* Frees the source, which is of use only if it was written. */
static grammar *compile(grammar_compiler *c, bool is_written, buffer *source, error *err)
{
    grammar *g = NULL;
    if (source->length > MAX_GRAMMAR_BYTES) {
        fail(err, "the grammar is too large: its source is over %d KiB", MAX_GRAMMAR_BYTES / 1024);
    } else if (is_written) {
        g = use_cache(c, buffer_span(source), NULL);
        g = g ? g : compile_anew(c, buffer_span(source), err);
    }
    buffer_free(source);
    return g;
}

grammar *grammar_of_schema(grammar_compiler *c, const json_object *schema, error *err)
{
    buffer source = {0};
    return compile(c, source_of_schema(&source, schema, err), &source, err);
}

grammar *grammar_of_any_object(grammar_compiler *c, error *err)
{
    json_object *schema = json_parse_object(span_of("{\"type\": \"object\"}"), err);
    grammar *g = grammar_of_schema(c, schema, err);
    json_object_put(schema);
    return g;
}

grammar *grammar_of_regex(grammar_compiler *c, span pattern, error *err)
{
    buffer source = {0};
    source_of_regex(&source, pattern);
    return compile(c, true, &source, err);
}

grammar *grammar_of_choices(grammar_compiler *c, const json_object *choices, error *err)
{
    buffer source = {0};
    return compile(c, source_of_choices(&source, choices, err), &source, err);
}

grammar *grammar_of_tool_calls(grammar_compiler *c, const grammar_tool *tools, size_t n_tools,
                               bool is_parallel, error *err)
{
    buffer source = {0};
    return compile(c, source_of_tool_calls(&source, &c->format, tools, n_tools, is_parallel, err), &source,
                   err);
}

/* ---- Matching ---- */

struct grammar_matcher {
    grammar *grammar;
    xgrammar_matcher *state;
    int32_t vocab_size;
    uint32_t *wide_mask; /* with a bit for each of the model's ids and of the tokenizer's */
    int32_t *end_ids;
    size_t n_end_ids;
    int32_t n_ends_accepted; /* XGrammar never sees these */
};

static size_t mask_bytes(int32_t n_tokens)
{
    return CEIL_DIV((size_t)n_tokens, 32) * sizeof(uint32_t);
}

grammar_matcher *grammar_matcher_create(grammar *g, int32_t vocab_size, const int32_t *end_ids,
                                        size_t n_end_ids)
{
    grammar_matcher *m = xcalloc(1, sizeof *m);
    m->grammar = grammar_retain(g);
    m->state = xgrammar_matcher_create(g->compiled);
    m->vocab_size = vocab_size;
    m->wide_mask = xcalloc(1, mask_bytes(MAX(vocab_size, g->n_tokens)));
    m->end_ids = xcalloc(n_end_ids, sizeof *end_ids);
    for (size_t i = 0; i < n_end_ids; i++)
        if (end_ids[i] >= 0 && end_ids[i] < vocab_size)
            m->end_ids[m->n_end_ids++] = end_ids[i];
    return m;
}

void grammar_matcher_free(grammar_matcher *m)
{
    if (!m)
        return;
    xgrammar_matcher_free(m->state);
    grammar_release(m->grammar);
    free(m->wide_mask);
    free(m->end_ids);
    free(m);
}

static void allow_ends(const grammar_matcher *m, uint32_t *mask, bool are_allowed)
{
    for (size_t i = 0; i < m->n_end_ids; i++) {
        uint32_t *word = &mask[m->end_ids[i] / 32], bit = 1U << m->end_ids[i] % 32;
        *word = are_allowed ? *word | bit : *word & ~bit;
    }
}

static bool allows_any(const uint32_t *mask, int32_t vocab_size)
{
    for (int32_t i = 0; i < CEIL_DIV(vocab_size, 32); i++)
        if (mask[i] != 0)
            return true;
    return false;
}

static bool fill_open_mask(grammar_matcher *m, uint32_t *mask, error *err)
{
    if (!xgrammar_fill_mask(m->state, m->wide_mask, err))
        return false;
    int32_t n_shared = MIN(m->vocab_size, m->grammar->n_tokens);
    if (n_shared % 32 != 0)
        m->wide_mask[n_shared / 32] &= (1U << n_shared % 32) - 1;
    memcpy(mask, m->wide_mask, mask_bytes(m->vocab_size));
    allow_ends(m, mask, xgrammar_is_complete(m->state));
    return allows_any(mask, m->vocab_size) || fail(err, "the grammar allows no token after this output");
}

bool grammar_matcher_fill_mask(grammar_matcher *m, uint32_t *mask, error *err)
{
    if (m->n_ends_accepted == 0 && fill_open_mask(m, mask, err))
        return true;
    memset(mask, 0, mask_bytes(m->vocab_size));
    allow_ends(m, mask, true);
    return m->n_ends_accepted > 0;
}

bool grammar_matcher_accept(grammar_matcher *m, int32_t id)
{
    for (size_t i = 0; i < m->n_end_ids; i++) {
        if (id == m->end_ids[i]) {
            bool is_complete = xgrammar_is_complete(m->state);
            m->n_ends_accepted += is_complete;
            return is_complete;
        }
    }
    return m->n_ends_accepted == 0 && xgrammar_accept(m->state, id);
}

void grammar_matcher_roll_back(grammar_matcher *m, int32_t n_tokens)
{
    int32_t n_ends = MIN(n_tokens, m->n_ends_accepted);
    m->n_ends_accepted -= n_ends;
    if (n_tokens > n_ends)
        xgrammar_roll_back(m->state, n_tokens - n_ends);
}
