/* The cache of compiled grammars, and the matchers that follow one output through a grammar. */
#include "text/grammar.h"

#include "base/common.h"
#include "text/grammar/grammar_source.h"
#include "text/grammar/xgrammar.h"
#include "text/reply_format.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CACHED = 256, MAX_CACHED_BYTES = 1 << 28 };

struct grammar {
    atomic_int n_references;
    buffer key; /* its spec, as text */
    xgrammar_compiled *compiled;
    atomic_size_t n_bytes;
    int32_t n_tokens; /* of the vocabulary; this is also the id of the end marker */
    answer_kind answer;
    const char *unenforced_format;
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

grammar *grammar_retain(grammar *g)
{
    if (g)
        atomic_fetch_add(&g->n_references, 1);
    return g;
}

size_t grammar_bytes(const grammar *g)
{
    return g->n_bytes;
}

void grammar_release(grammar *g)
{
    if (!g || atomic_fetch_sub(&g->n_references, 1) > 1)
        return;
    xgrammar_compiled_free(g->compiled);
    buffer_free(&g->key);
    free(g);
}

bool grammar_requires_call(const grammar *g)
{
    return g->answer == ANSWER_NONE;
}

const char *grammar_unenforced_format(const grammar *g)
{
    return g->unenforced_format;
}

/* ---- The compiler ---- */

grammar_compiler *grammar_compiler_create(const tokenizer *t)
{
    grammar_compiler *c = xcalloc(1, sizeof *c);
    c->tokenizer = t;
    c->format = reply_format_from_vocabulary(t);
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
    span *tokens = xcalloc((size_t)n_tokens + 1, sizeof *tokens);
    for (int32_t id = 0; id < n_tokens; id++)
        tokens[id] = tokenizer_is_special(t, id) ? span_of("") : tokenizer_bytes(t, id);
    /* Tags get a byte that never occurs in UTF-8, so they match no text and are allowed only where a grammar
     * names their id. */
    for (int tag = 0; tag < N_TAGS; tag++)
        if (format->ids[tag] >= 0)
            tokens[format->ids[tag]] = span_of("\xFF");
    tokens[n_tokens] = span_of("\xFF"); /* the end marker: see grammar_source_write() */
    xgrammar_vocabulary *vocabulary = xgrammar_vocabulary_create(tokens, n_tokens + 1);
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

/* Removes a grammar from the cache, and gives the caller the cache's reference. */
static grammar *take_cached(grammar_compiler *c, size_t index)
{
    grammar *g = c->cached[index];
    c->n_cached--;
    c->cached_bytes -= g->n_bytes;
    for (size_t i = index; i < c->n_cached; i++)
        c->cached[i] = c->cached[i + 1];
    return g;
}

/* Returns a new reference to the grammar with this key, and makes it the most recent. If the cache has
 * none, that is `fresh`, which may be null; the caller gives up its reference to that. */
static grammar *use_cache(grammar_compiler *c, span key, grammar *fresh)
{
    /* Freeing a large grammar is slow, so these are released once other requests can use the cache again. */
    grammar *dropped[MAX_CACHED + 1];
    size_t n_dropped = 0;
    pthread_mutex_lock(&c->cache_lock);
    size_t index = 0;
    while (index < c->n_cached && !span_equal(buffer_span(&c->cached[index]->key), key))
        index++;
    grammar *g = fresh;
    if (index < c->n_cached) {
        g = take_cached(c, index);
        dropped[n_dropped++] = fresh; /* if it is not null, another thread was quicker */
    }
    if (g) {
        g->n_bytes = g->key.length + xgrammar_compiled_bytes(g->compiled); /* it grows as it is used */
        while (c->n_cached == MAX_CACHED ||
               (c->n_cached > 0 && c->cached_bytes + g->n_bytes > MAX_CACHED_BYTES))
            dropped[n_dropped++] = take_cached(c, 0);
        c->cached[c->n_cached++] = grammar_retain(g);
        c->cached_bytes += g->n_bytes;
    }
    pthread_mutex_unlock(&c->cache_lock);
    while (n_dropped > 0)
        grammar_release(dropped[--n_dropped]);
    return g;
}

/* A client's grammar is Lark unless it has EBNF's sign for a definition, as in vLLM. */
static bool add_clients_grammar(xgrammar_source *source, span text, error *err)
{
    if (text.length == 0 || strlen(text.data) < text.length)
        return fail(err, "the grammar must not be empty, nor hold the character U+0000");
    if (text.length > MAX_GRAMMAR_BYTES)
        return fail(err, "the grammar is too large: it is over %d MiB", MAX_GRAMMAR_BYTES >> 20);
    source->clients = text;
    source->is_lark = !strstr(text.data, "::=");
    return true;
}

static xgrammar_compiled *compile_source(grammar_compiler *c, const grammar_spec *spec,
                                         optional_checks *checks, error *err)
{
    buffer own = {0};
    xgrammar_source source = {0};
    bool ok = grammar_source_write(&own, &c->format, tokenizer_size(c->tokenizer), spec, checks, err) &&
              (spec->answer != ANSWER_GRAMMAR || add_clients_grammar(&source, json_span(spec->value), err));
    source.own = buffer_span(&own);
    xgrammar_compiled *compiled = ok ? xgrammar_compile(vocabulary_of(c), source, err) : NULL;
    buffer_free(&own);
    return compiled;
}

static grammar *compile_anew(grammar_compiler *c, const grammar_spec *spec, span key, error *err)
{
    optional_checks checks = {0};
    for (const grammar_tool *tool = spec->tools; tool < spec->tools + spec->n_tools; tool++) {
        checks.has_schemas |= spec->answer == ANSWER_NONE && !tool->is_strict;
        checks.has_formats |= tool->has_format && !tool->is_strict;
    }
    xgrammar_compiled *compiled = compile_source(c, spec, &checks, err);
    if (!compiled && checks.has_schemas) { /* together they may have been too large */
        checks.has_schemas = false;
        compiled = compile_source(c, spec, &checks, err);
    }
    if (!compiled && checks.has_formats) {
        checks = (optional_checks){.unenforced_format = "the tools' grammars are too large or too complex"};
        compiled = compile_source(c, spec, &checks, err);
    }
    if (!compiled)
        return NULL;
    grammar *fresh = xcalloc(1, sizeof *fresh);
    atomic_init(&fresh->n_references, 1);
    buffer_append(&fresh->key, key.data, key.length);
    fresh->compiled = compiled;
    fresh->answer = spec->answer;
    fresh->unenforced_format = checks.unenforced_format;
    fresh->n_tokens = tokenizer_size(c->tokenizer);
    return use_cache(c, key, fresh);
}

grammar *grammar_compile(grammar_compiler *c, const grammar_spec *spec, error *err)
{
    buffer key = {0};
    buffer_printf(&key, "%d %d ", (int)spec->answer, spec->is_parallel);
    json_write(&key, spec->value, NULL);
    for (const grammar_tool *tool = spec->tools; tool < spec->tools + spec->n_tools; tool++) {
        buffer_printf(&key, " %d %d", tool->is_strict, tool->has_format);
        json_write_string(&key, tool->name);
        json_write_string(&key, tool->lark);
        if (spec->answer == ANSWER_NONE || tool->is_strict || tool->has_format)
            json_write(&key, tool->parameters, NULL);
    }
    grammar *g = use_cache(c, buffer_span(&key), NULL);
    g = g ? g : compile_anew(c, spec, buffer_span(&key), err);
    buffer_free(&key);
    return g;
}

/* ---- Matching ---- */

struct grammar_matcher {
    grammar *grammar;
    xgrammar_matcher *state;
    int32_t vocab_size;
    uint32_t *wide_mask; /* with a bit for each of the model's ids and of the tokenizer's */
    int32_t *end_ids;
    size_t n_end_ids;
    int32_t n_ends_accepted; /* end tokens are counted here, and never passed to XGrammar */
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
    m->wide_mask = xcalloc(1, mask_bytes(MAX(vocab_size, g->n_tokens + 1)));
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

size_t grammar_matcher_bytes(const grammar_matcher *m)
{
    return xgrammar_matcher_bytes(m->state);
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

static bool is_complete(grammar_matcher *m)
{
    if (m->grammar->answer != ANSWER_REGEX || !xgrammar_accept(m->state, m->grammar->n_tokens))
        return xgrammar_is_complete(m->state);
    xgrammar_roll_back(m->state, 1);
    return true;
}

static bool fill_open_mask(grammar_matcher *m, uint32_t *mask, error *err)
{
    if (!xgrammar_fill_mask(m->state, m->wide_mask, err))
        return false;
    int32_t n_shared = MIN(m->vocab_size, m->grammar->n_tokens);
    m->wide_mask[n_shared / 32] &= (1U << n_shared % 32) - 1;
    memcpy(mask, m->wide_mask, mask_bytes(m->vocab_size));
    allow_ends(m, mask, is_complete(m));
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
            bool may_end = is_complete(m);
            m->n_ends_accepted += may_end;
            return may_end;
        }
    }
    return m->n_ends_accepted == 0 && id < m->grammar->n_tokens && xgrammar_accept(m->state, id);
}

void grammar_matcher_roll_back(grammar_matcher *m, int32_t n_tokens)
{
    int32_t n_ends = MIN(n_tokens, m->n_ends_accepted);
    m->n_ends_accepted -= n_ends;
    if (n_tokens > n_ends)
        xgrammar_roll_back(m->state, n_tokens - n_ends);
}
