/* What a step with prefill costs in time, learned from the steps that have run.
 *
 * The time is modelled as a fixed part, plus a part for each token, plus a part for each pair of a token and
 * a position in its context. Prefill and decode tokens have their own rates, and so does the vision encoder.
 * The rates are the non-negative least-squares fit to recent steps. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    COST_IMAGE_TOKEN, /* of the images that start in the step, each of which is encoded whole */
    COST_PREFILL_TOKEN,
    COST_PREFILL_CONTEXT,
    COST_DECODE_TOKEN,
    COST_DECODE_CONTEXT,
    COST_FIXED,
    N_COST_TERMS
} cost_term;

/* How much of each term a step has. */
typedef struct {
    double amounts[N_COST_TERMS];
} step_work;

/* It starts zeroed, and then predicts that everything is free. */
typedef struct {
    double rates[N_COST_TERMS];  /* in seconds */
    int32_t most_prefill_tokens; /* in any recorded step */
    bool has_timed_images;
    /* The normal equations of the fit: decaying sums of amount times amount, and of amount times seconds. */
    double products[N_COST_TERMS][N_COST_TERMS], moments[N_COST_TERMS];
} step_cost;

void step_work_add_prefill(step_work *work, int32_t position, int32_t n_tokens);
void step_work_add_decode(step_work *work, int32_t position, int32_t n_tokens);

/* Learns from a step that has run. */
void step_cost_record(step_cost *cost, step_work work, double seconds);
/* The time that the work adds to a step, without the fixed part. */
double step_cost_seconds(const step_cost *cost, const step_work *work);
/* The time that encoding an image adds. Until one has been timed, it is taken to exceed any budget. */
double step_cost_image_seconds(const step_cost *cost, int32_t n_tokens);
/* The length of the longest prefill chunk at that position that adds no more than `seconds`, up to
 * max_tokens. */
int32_t step_cost_fit_chunk(const step_cost *cost, int32_t position, int32_t max_tokens, double seconds);
