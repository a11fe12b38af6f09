/* A tiny model on the CPU, driven below the engine: the tests cut the steps and own the state. */
#pragma once

#include "base/json.h"
#include "base/log.h"
#include "model/forward.h"
#include "ops/cpu_rig.h"

enum { MAX_STEP_ROWS = 200, MAX_LOGIT_ROWS = 23, N_SLOTS = 24, N_PAGES = 128, POISON = 0xFF };

typedef struct {
    model_config config;
    dispatcher *ops;
    model_weights *weights;
    network *net;
    state_layout *layout;
    state_memory state;
    int32_t pages[N_PAGES]; /* shuffled */
    int32_t n_dealt_pages, n_dealt_slots;
    json_object *cases; /* expected.json */
} tiny_model;

typedef struct {
    const json_object *expected;
    int32_t *tokens;
    int32_t n_prompt, length, n_done;
    int32_t slot, first_page;
    float *logits; /* [length, vocab_size] */
} sequence;

/* A null sequence is a padding row. */
typedef struct {
    sequence *seq;
    int32_t n_rows;
} piece;

static inline void plan_rows(void *user, int32_t n_rows)
{
    tiny_model *m = user;
    forward_input input = {.batch = {n_rows, n_rows, .max_length = N_PAGES * PAGE_TOKENS}, .state = m->state};
    network_forward(m->net, &input);
    network_logits(m->net, NULL, MIN(n_rows, MAX_LOGIT_ROWS));
}

/* Forgets every sequence, and fills all state with one byte. */
static inline void reset_state(tiny_model *m, uint8_t byte)
{
    memset(m->state.pages, byte, N_PAGES * m->layout->page_bytes);
    memset(m->state.slots, byte, N_SLOTS * m->layout->slot_bytes);
    shuffle_ids(m->pages, N_PAGES);
    m->n_dealt_pages = m->n_dealt_slots = 0;
}

static inline tiny_model *open_tiny_model_caching(const char *folder, dtype type, cache_format cache)
{
    tiny_model *m = xcalloc(1, sizeof *m);
    error err;
    log_set_level(LOG_LEVEL_WARNING);
    m->ops = dispatcher_create(rig.dev, type);
    succeed(config_read(&m->config, folder, &err), &err);
    m->config.cache = cache;
    m->weights = weights_describe(&m->config, folder, type, &err);
    succeed(m->weights, &err);
    m->layout = model_state_layout(&m->config, type);
    m->state = (state_memory){m->layout, .n_pages = N_PAGES, .n_slots = N_SLOTS};
    m->net = network_create(weights_config(m->weights), m->weights, m->ops, (rank_links){0}, MAX_STEP_ROWS,
                            MAX_LOGIT_ROWS);

    dispatcher_begin_planning(m->ops);
    dispatcher_plan_rows(m->ops, MAX_STEP_ROWS, plan_rows, m);
    succeed(dispatcher_end_planning(m->ops, &err) && dispatcher_allocate(m->ops, &err) &&
                network_allocate(m->net, &err) && weights_load(m->weights, m->ops, &err),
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
    return open_tiny_model_caching(folder, type, CACHE_AS_ACTIVATIONS);
}

static inline void close_tiny_model(tiny_model *m)
{
    json_object_put(m->cases);
    network_free(m->net);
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

/* The case's prompt and then its expected output, less the last token, which nothing follows. */
static inline sequence start_sequence(tiny_model *m, const json_object *expected)
{
    const json_object *prompt = json_field(expected, "prompt_ids"),
                      *output = json_field(expected, "output_ids");
    sequence s = {expected, .n_prompt = length_of(prompt), .slot = m->n_dealt_slots++,
                  .first_page = m->n_dealt_pages};
    s.length = s.n_prompt + length_of(output) - 1;
    s.tokens = poisoned((s.length + 1) * sizeof *s.tokens);
    for (int32_t i = 0; i <= s.length; i++)
        s.tokens[i] = json_object_get_int(i < s.n_prompt ? item(prompt, i) : item(output, i - s.n_prompt));
    s.logits = poisoned(sizeof(float) * s.length * m->config.vocab_size);
    m->n_dealt_pages += CEIL_DIV(s.length, PAGE_TOKENS);
    assert_true(m->n_dealt_pages <= N_PAGES && m->n_dealt_slots <= N_SLOTS);
    return s;
}

/* Keeps each row's logits in `homes[row]`. Those of padding have no home, but must be finite. */
static inline void collect_logits(tiny_model *m, float *const *homes, int32_t n_rows)
{
    int64_t vocab_size = m->config.vocab_size;
    for (int32_t first = 0; first < n_rows; first += MAX_LOGIT_ROWS) {
        int32_t rows[MAX_LOGIT_ROWS], count = MIN(MAX_LOGIT_ROWS, n_rows - first);
        for (int32_t i = 0; i < count; i++)
            rows[i] = first + count - 1 - i;
        const float *logits = network_logits(m->net, rows, count);
        for (int32_t i = 0; i < count; i++, logits += vocab_size) {
            assert_true(isfinite(logits[0]));
            if (homes[rows[i]])
                memcpy(homes[rows[i]], logits, vocab_size * sizeof *logits);
        }
    }
}

/* The first n_generating pieces take their tokens from their slots. */
static inline void run_step(tiny_model *m, const piece *pieces, int32_t n_pieces, int32_t n_generating)
{
    batch_seq seqs[MAX_STEP_ROWS];
    batch_row rows[MAX_STEP_ROWS];
    int32_t tokens[MAX_STEP_ROWS], slot_tokens[N_SLOTS];
    float *homes[MAX_STEP_ROWS] = {0};
    batch_view batch = {0, n_pieces, n_generating, N_PAGES * PAGE_TOKENS, seqs, rows, m->pages};

    for (int32_t i = 0; i < n_pieces; i++) {
        sequence *s = pieces[i].seq;
        seqs[i] = (batch_seq){batch.n_rows, pieces[i].n_rows, s ? s->n_done : 0, s ? s->slot : NO_SLOT};
        assert_true(batch.n_rows + pieces[i].n_rows <= MAX_STEP_ROWS);
        for (int32_t j = 0; j < pieces[i].n_rows; j++) {
            int32_t row = batch.n_rows++;
            rows[row] = (batch_row){i, seqs[i].position + j, seqs[i].slot, s ? s->first_page : 0};
            tokens[row] = TOKEN_FROM_SLOT;
            if (!s)
                continue;
            *(i < n_generating ? &slot_tokens[s->slot] : &tokens[row]) = s->tokens[s->n_done];
            homes[row] = s->logits + (int64_t)s->n_done++ * m->config.vocab_size;
        }
    }
    network_forward(m->net, &(forward_input){batch, tokens, slot_tokens, .state = m->state});
    collect_logits(m, homes, batch.n_rows);
}

/* Runs a sequence by itself, as a prompt, until it has `length` tokens behind it. */
static inline void run_alone(tiny_model *m, sequence *s, int32_t length)
{
    while (s->n_done < length)
        run_step(m, &(piece){s, MIN(MAX_STEP_ROWS, length - s->n_done)}, 1, 0);
}

/* Runs sequences to their ends in shared steps, with padding, and prompts cut at random. */
static inline void run_together(tiny_model *m, sequence *seqs, int32_t n_seqs, int32_t longest_piece)
{
    for (;;) {
        piece pieces[MAX_STEP_ROWS];
        int32_t n_pieces = 0;
        for (sequence *s = seqs; s < seqs + n_seqs; s++)
            if (s->n_done >= s->n_prompt && s->n_done < s->length)
                pieces[n_pieces++] = (piece){s, 1};
        while (n_pieces % 4 != 0)
            pieces[n_pieces++] = (piece){NULL, 1};

        int32_t n_generating = n_pieces, n_rows = n_pieces;
        for (sequence *s = seqs; s < seqs + n_seqs; s++) {
            int32_t wanted = 1 + random_below(longest_piece);
            int32_t count = MIN(wanted, MIN(s->n_prompt - s->n_done, MAX_STEP_ROWS - n_rows));
            if (count > 0) {
                pieces[n_pieces++] = (piece){s, count};
                n_rows += count;
            }
        }
        if (n_pieces == 0)
            return;
        run_step(m, pieces, n_pieces, n_generating);
    }
}
