/* usage: draft_logits TARGET DRAFT_MODEL N_DRAFTS OUTPUT TOKENS...
 *
 * Each TOKENS is a sequence's ids, with commas between them. Its last N_DRAFTS ids are the anchor and all
 * drafts but the last, and the others are its context. The program writes the drafts' logits to OUTPUT, as
 * float32 [N_DRAFTS, sequences, vocabulary]. */
#include "base/log.h"
#include "engine/speculation.h"
#include "model/model.h"

#include <stdio.h>
#include <stdlib.h>

/* So few logits fit that the LM head runs several times for one block. */
enum { MAX_SEQS = 4, MAX_LENGTH = 4 * PAGE_TOKENS, CHUNK_TOKENS = 45, MAX_LOGIT_TOKENS = 7 };
enum { SEQ_PAGES = MAX_LENGTH / PAGE_TOKENS, N_PAGES = MAX_SEQS * SEQ_PAGES };

static error err;
static language_model *model;
static state_memory state;
static int32_t pages[N_PAGES], tokens[MAX_SEQS][MAX_LENGTH], n_context[MAX_SEQS], n_seqs, n_drafts,
    vocab_size;

static void need(bool ok)
{
    if (!ok)
        die("%s", err.message);
}

static void prefill(int32_t seq)
{
    for (int32_t done = 0; done < n_context[seq]; done += CHUNK_TOKENS) {
        batch_seq chunk = {
            .n_tokens = MIN(CHUNK_TOKENS, n_context[seq] - done), .position = done, .slot = seq};
        batch_token info[CHUNK_TOKENS];
        for (int32_t i = 0; i < chunk.n_tokens; i++)
            info[i] = (batch_token){.position = done + i, .slot = seq, .first_page = seq * SEQ_PAGES};
        forward_input input = {
            .batch = {chunk.n_tokens, 1, .max_length = MAX_LENGTH, .seqs = &chunk, .token_info = info,
                      .pages = pages},
            .tokens = tokens[seq] + done,
            .state = state,
        };
        model_forward(model, &input);
        model_commit(model, &input, NULL);
    }
}

/* A padding sequence comes first. `out` is null while planning. */
static void draft(FILE *out)
{
    for (int32_t j = 0; j < n_drafts; j++) {
        batch_token info[1 + MAX_SEQS] = {{.slot = NO_SLOT}};
        int32_t previous[1 + MAX_SEQS] = {0};
        for (int32_t seq = 0; seq < n_seqs; seq++) {
            info[1 + seq] = (batch_token){1 + seq, n_context[seq] - 1 + j, seq, seq * SEQ_PAGES};
            previous[1 + seq] = tokens[seq][n_context[seq] + j];
        }
        forward_input input = {
            .batch = {1 + n_seqs, 1 + n_seqs, 1 + n_seqs, MAX_LENGTH, .token_info = info, .pages = pages},
            .tokens = previous,
            .state = state,
        };
        const float *logits = model_draft(model, &input, (draft_origin){.draft = j});
        size_t count = (size_t)n_seqs * (size_t)vocab_size;
        INVARIANT(!out || fwrite(logits + vocab_size, sizeof *logits, count, out) == count);
    }
}

static void run(FILE *out)
{
    for (int32_t seq = 0; seq < n_seqs; seq++)
        prefill(seq);
    draft(out);
}

static void read_tokens(char *text, int32_t seq)
{
    int32_t length = 0;
    for (char *id = strtok(text, ","); id; id = strtok(NULL, ",")) {
        INVARIANT(length < MAX_LENGTH);
        tokens[seq][length++] = (int32_t)strtol(id, NULL, 10);
    }
    n_context[seq] = length - n_drafts;
}

int main(int argc, char **argv)
{
    n_seqs = argc - 5;
    INVARIANT(n_seqs > 0 && n_seqs <= MAX_SEQS);
    n_drafts = (int32_t)strtol(argv[3], NULL, 10);
    for (int32_t seq = 0; seq < n_seqs; seq++)
        read_tokens(argv[5 + seq], seq);
    for (int32_t i = 0; i < N_PAGES; i++)
        pages[i] = N_PAGES - 1 - i;

    log_set_level(LOG_LEVEL_WARNING);
    model_config config;
    need(config_read(&config, argv[1], &err) &&
         speculation_configure(
             &config, &(glim_options){.draft_model = argv[2], .num_speculative_tokens = n_drafts}, &err));
    config.options.language_model_only = true;
    vocab_size = config.checkpoint.vocab_size;
    device *dev = device_open(DEVICE_CPU, &err);
    dispatcher *ops = dispatcher_create(dev, DTYPE_F32);
    model_weights *weights = weights_describe(&config, argv[1], DTYPE_F32, &err);
    need(weights);
    state_layout *layout = model_state_layout(weights_config(weights), DTYPE_F32);
    state = (state_memory){layout, .n_pages = N_PAGES, .n_slots = MAX_SEQS};
    model =
        model_create(weights_config(weights), weights, ops, (rank_comms){0}, CHUNK_TOKENS, MAX_LOGIT_TOKENS);
    dispatcher_begin_planning(ops);
    run(NULL);
    need(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err) &&
         model_allocate(model, &err) && weights_load(weights, ops, &err));

    /* What was never written reads as NaN. */
    size_t page_bytes = (size_t)(N_PAGES * layout->page_bytes);
    state.pages = device_alloc(dev, page_bytes, &err);
    state.slots = device_alloc(dev, (size_t)(MAX_SEQS * layout->slot_bytes), &err);
    need(state.pages && state.slots);
    memset(state.pages, 0xFF, page_bytes);
    FILE *out = fopen(argv[4], "wb");
    INVARIANT(out != NULL);
    run(out);
    INVARIANT(fclose(out) == 0);

    device_free(dev, state.pages);
    device_free(dev, state.slots);
    free(layout);
    model_free(model);
    weights_free(weights);
    dispatcher_free(ops);
    device_close(dev);
    return 0;
}
