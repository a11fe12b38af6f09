/* A tiny model on the CPU, run without the engine. The tests build each batch themselves, and own the KV
 * cache. */
#pragma once

#include "base/json.h"
#include "base/log.h"
#include "model/model.h"
#include "ops/cpu_fixture.h"

enum { MAX_STEP_TOKENS = 200, MAX_LOGIT_TOKENS = 23, N_SLOTS = 24, N_PAGES = 128, POISON = 0xFF };

static const index_range ALL_LAYERS = {0, 0};

typedef struct tiny_model {
    model_config config;
    dispatcher *ops;
    model_weights *weights;
    language_model *model;
    state_layout *layout;
    state_memory state;
    int32_t pages[N_PAGES]; /* shuffled */
    int32_t n_used_pages, n_used_slots;
    json_object *cases;            /* expected.json */
    struct tiny_model *next_stage; /* the rank that runs the following layers, if any */
} tiny_model;

typedef struct {
    const json_object *expected;
    int32_t *tokens;
    int32_t n_prompt, length, n_done;
    int32_t slot, first_page;
    float *logits; /* [length, vocab_size] */
} sequence;

/* A sequence's tokens in one step. A null sequence makes a padding token. */
typedef struct {
    sequence *seq;
    int32_t n_tokens;
} chunk;

static inline void plan_batch(void *user, int32_t n_tokens)
{
    tiny_model *m = user;
    forward_input input = {.batch = {n_tokens, n_tokens, .max_length = N_PAGES * PAGE_TOKENS},
                           .state = m->state};
    model_forward(m->model, &input);
    if (config_is_last_stage(&m->config))
        model_logits(m->model, NULL, MIN(n_tokens, MAX_LOGIT_TOKENS));
}

/* Forgets every sequence, and fills all state with one byte. */
static inline void reset_state(tiny_model *m, uint8_t byte)
{
    memset(m->state.pages, byte, N_PAGES * m->layout->page_bytes);
    memset(m->state.slots, byte, N_SLOTS * m->layout->slot_bytes);
    shuffle_ids(m->pages, N_PAGES);
    m->n_used_pages = m->n_used_slots = 0;
}

static inline tiny_model *open_tiny_stage(const char *folder, dtype type, cache_format cache,
                                          index_range layers)
{
    tiny_model *m = xcalloc(1, sizeof *m);
    error err;
    log_set_level(LOG_LEVEL_WARNING);
    m->ops = dispatcher_create(fixture.dev, type);
    succeed(config_read(&m->config, folder, &err), &err);
    m->config.options.cache = cache;
    m->config.parallel.layers = layers;
    m->weights = weights_describe(&m->config, folder, type, &err);
    succeed(m->weights, &err);
    m->layout = model_state_layout(&m->config, type);
    m->state = (state_memory){m->layout, .n_pages = N_PAGES, .n_slots = N_SLOTS};
    m->model = model_create(weights_config(m->weights), m->weights, m->ops, (rank_comms){0}, MAX_STEP_TOKENS,
                            MAX_LOGIT_TOKENS);

    dispatcher_begin_planning(m->ops);
    dispatcher_plan_batch_sizes(m->ops, MAX_STEP_TOKENS, plan_batch, m);
    succeed(dispatcher_end_planning(m->ops, &err) && dispatcher_allocate(m->ops, &err) &&
                model_allocate(m->model, &err) && weights_load(m->weights, m->ops, &err),
            &err);
    m->state.pages = poisoned(N_PAGES * m->layout->page_bytes);
    m->state.slots = poisoned(N_SLOTS * m->layout->slot_bytes);
    reset_state(m, POISON);

    buffer path = {0}, text = {0};
    buffer_printf(&path, "%s/expected.json", folder);
    succeed(buffer_read_file(&text, path.data, SIZE_MAX, &err) &&
                json_parse(buffer_span(&text), &m->cases, &err),
            &err);
    buffer_free(&path);
    buffer_free(&text);
    return m;
}

static inline tiny_model *open_tiny_model(const char *folder, dtype type)
{
    return open_tiny_stage(folder, type, CACHE_AS_ACTIVATIONS, ALL_LAYERS);
}

static inline void close_tiny_model(tiny_model *m)
{
    json_object_put(m->cases);
    model_free(m->model);
    weights_free(m->weights);
    dispatcher_free(m->ops);
    free(m->layout);
    free(m);
}

static inline int32_t length_of(const json_object *array)
{
    return (int32_t)json_object_array_length(array);
}

static inline const json_object *item(const json_object *array, int32_t index)
{
    return json_object_array_get_idx(array, index);
}

static inline const json_object *find_case(const tiny_model *m, const char *name)
{
    for (int32_t i = 0; i < length_of(m->cases); i++)
        if (json_is_text(json_field(item(m->cases, i), "name"), name))
            return item(m->cases, i);
    fail_msg("expected.json has no case %s", name);
    return NULL;
}

/* Starts a sequence of the case's prompt and expected output. The last token is never run. */
static inline sequence start_sequence(tiny_model *m, const json_object *expected)
{
    const json_object *prompt = json_field(expected, "prompt_ids"),
                      *output = json_field(expected, "output_ids");
    sequence s = {expected, .n_prompt = length_of(prompt), .slot = m->n_used_slots++,
                  .first_page = m->n_used_pages};
    s.length = s.n_prompt + length_of(output) - 1;
    s.tokens = poisoned((s.length + 1) * sizeof *s.tokens);
    for (int32_t i = 0; i <= s.length; i++)
        s.tokens[i] = json_object_get_int(i < s.n_prompt ? item(prompt, i) : item(output, i - s.n_prompt));
    s.logits = poisoned(sizeof(float) * s.length * m->config.checkpoint.vocab_size);
    m->n_used_pages += CEIL_DIV(s.length, PAGE_TOKENS);
    assert_true(m->n_used_pages <= N_PAGES && m->n_used_slots <= N_SLOTS);
    return s;
}

/* Copies each token's logits to its destination. Padding tokens have none, but their logits must be finite.
 */
static inline void collect_logits(tiny_model *m, float *const *destinations, int32_t n_tokens)
{
    int64_t vocab_size = m->config.checkpoint.vocab_size;
    for (int32_t first = 0; first < n_tokens; first += MAX_LOGIT_TOKENS) {
        int32_t rows[MAX_LOGIT_TOKENS], count = MIN(MAX_LOGIT_TOKENS, n_tokens - first);
        for (int32_t i = 0; i < count; i++)
            rows[i] = first + count - 1 - i;
        const float *logits = model_logits(m->model, rows, count);
        for (int32_t i = 0; i < count; i++, logits += vocab_size) {
            assert_true(isfinite(logits[0]));
            if (destinations[rows[i]])
                memcpy(destinations[rows[i]], logits, vocab_size * sizeof *logits);
        }
    }
}

/* Runs one step. The first n_decode_tokens chunks are decodes, which read their tokens from their slots. */
static inline void run_step(tiny_model *m, const chunk *chunks, int32_t n_chunks, int32_t n_decode_tokens)
{
    batch_seq seqs[MAX_STEP_TOKENS];
    batch_token rows[MAX_STEP_TOKENS];
    int32_t tokens[MAX_STEP_TOKENS], slot_tokens[N_SLOTS];
    float *destinations[MAX_STEP_TOKENS] = {0};
    batch_view batch = {.n_seqs = n_chunks,
                        .n_decode_tokens = n_decode_tokens,
                        .max_length = N_PAGES * PAGE_TOKENS,
                        .seqs = seqs,
                        .token_info = rows,
                        .pages = m->pages};

    for (int32_t i = 0; i < n_chunks; i++) {
        sequence *s = chunks[i].seq;
        seqs[i] = (batch_seq){batch.n_tokens, chunks[i].n_tokens, s ? s->n_done : 0, s ? s->slot : NO_SLOT};
        assert_true(batch.n_tokens + chunks[i].n_tokens <= MAX_STEP_TOKENS);
        for (int32_t j = 0; j < chunks[i].n_tokens; j++) {
            int32_t row = batch.n_tokens++;
            rows[row] = (batch_token){i, seqs[i].position + j, seqs[i].slot, s ? s->first_page : 0};
            tokens[row] = TOKEN_FROM_SLOT;
            if (!s)
                continue;
            *(i < n_decode_tokens ? &slot_tokens[s->slot] : &tokens[row]) = s->tokens[s->n_done];
            destinations[row] = s->logits + (int64_t)s->n_done++ * m->config.checkpoint.vocab_size;
        }
    }
    model_forward(
        m->model,
        &(forward_input){.batch = batch, .tokens = tokens, .slot_tokens = slot_tokens, .state = m->state});
    for (; m->next_stage; m = m->next_stage) {
        stage_activations from = model_stage_activations(m->model, batch.n_tokens);
        stage_activations to = model_stage_activations(m->next_stage->model, batch.n_tokens);
        for (size_t i = 0; i < COUNT_OF(from.buffers); i++)
            if (from.buffers[i].n_bytes > 0)
                memcpy(to.buffers[i].data, from.buffers[i].data, from.buffers[i].n_bytes);
        model_forward(m->next_stage->model, &(forward_input){batch, .state = m->next_stage->state});
    }
    collect_logits(m, destinations, batch.n_tokens);
}

/* Prefills a sequence by itself, up to `length` tokens. */
static inline void run_alone(tiny_model *m, sequence *s, int32_t length)
{
    while (s->n_done < length)
        run_step(m, &(chunk){s, MIN(MAX_STEP_TOKENS, length - s->n_done)}, 1, 0);
}

/* Runs sequences to their ends in shared steps, with padding, and with prefill chunks of random sizes. */
static inline void run_together(tiny_model *m, sequence *seqs, int32_t n_seqs, int32_t max_chunk)
{
    for (;;) {
        chunk chunks[MAX_STEP_TOKENS];
        int32_t n_chunks = 0;
        for (sequence *s = seqs; s < seqs + n_seqs; s++)
            if (s->n_done >= s->n_prompt && s->n_done < s->length)
                chunks[n_chunks++] = (chunk){s, 1};
        while (n_chunks % 4 != 0)
            chunks[n_chunks++] = (chunk){NULL, 1};

        int32_t n_decode_tokens = n_chunks, n_tokens = n_chunks;
        for (sequence *s = seqs; s < seqs + n_seqs; s++) {
            int32_t wanted = 1 + random_below(max_chunk);
            int32_t count = MIN(wanted, MIN(s->n_prompt - s->n_done, MAX_STEP_TOKENS - n_tokens));
            if (count > 0) {
                chunks[n_chunks++] = (chunk){s, count};
                n_tokens += count;
            }
        }
        if (n_chunks == 0)
            return;
        run_step(m, chunks, n_chunks, n_decode_tokens);
    }
}
