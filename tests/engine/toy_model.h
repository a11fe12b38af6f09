/* A model of a few lines that executes step messages, for testing the scheduler without a device. It keeps
 * tokens in pages and a running hash in the slot. Its next token depends on all of both, so any mistake in a
 * page table, a copy or a snapshot changes the output. */
#pragma once

#include "engine/worker/step_message.h"
#include "state/block_pool.h"
#include "state/tier_transfer.h"

enum {
    TOY_PAGES = 16,
    TOY_SLOTS = 8,
    TOY_SNAPSHOTS = 8,
    TOY_STEP_TOKENS = 200,
    TOY_BATCH_TOKENS = TOY_STEP_TOKENS + TOY_SLOTS * MAX_DRAFTS, /* with padding */
    TOY_VOCABULARY = 1000
};

typedef struct {
    int32_t pages[TOY_PAGES][PAGE_TOKENS];
    int32_t draft_pages[TOY_PAGES][PAGE_TOKENS]; /* the MTP layer's: the token after each position */
    uint64_t slots[TOY_SLOTS + TOY_SNAPSHOTS];
} toy_memory;

typedef struct {
    const block_pool *page_pool; /* the scheduler's, to check that no shared page is written */
    bool is_recurrent;           /* false if the slot's hash need not be right */
    toy_memory device, host, disk;
    int32_t page_tables[TOY_SLOTS * TOY_PAGES];
    int32_t slot_tokens[1 + MAX_DRAFTS][TOY_SLOTS];
    batch_seq earlier_seqs[TOY_SLOTS]; /* of the latest verify step */
    int32_t n_rewound_steps, n_stopped;
    int32_t n_inner_snapshots, n_accepted, n_rejected, n_mixed_steps, n_uploaded_pages;
    int32_t n_copied_pages, n_transferred[N_TRANSFER_ROUTES][2]; /* snapshots, and pages */
} toy_model;

typedef struct {
    int32_t tokens[TOY_BATCH_TOKENS]; /* one for each output */
    int32_t n_verified[TOY_SLOTS];    /* for each verifying item, the outputs that stand */
} toy_output;

/* The token that must follow these. */
int32_t toy_next_token(const int32_t *tokens, int32_t count);
void toy_run_step(toy_model *model, const step_message *message, toy_output *output);
void toy_run_transfer(toy_model *model, const tier_transfer *transfer);
void toy_run_copy(toy_model *model, state_copy copy);
