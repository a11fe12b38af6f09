/* The benchmark's models and workloads. A model has a real one's shapes and formats, cut down in depth or
 * in experts so that it fits one GPU, and random weights. */
#pragma once

#include "glim.h"
#include "model/config.h"
#include "ops/random.h"

typedef struct {
    const char *name;
    const char *config_json;
    int32_t step_tokens; /* max_num_batched_tokens */
    int32_t n_drafts;    /* if any, a step is a round of drafting and verifying so many */
    int32_t group_size;  /* if any, it is one rank's share, without the others */
    bool is_skewed;      /* its routing */
    bool runs_on_cpu;
} bench_model;

typedef enum { WORKLOAD_DECODE, WORKLOAD_PREFILL, WORKLOAD_HTTP } workload_kind;

typedef struct {
    const char *name;
    const bench_model *model;
    workload_kind kind;
    int32_t n_streams;
    int32_t n_tokens;      /* the prompt in prefill; otherwise a stream's mean context as it generates */
    int32_t steps_per_run; /* in decode */
    bool is_default;
} workload;

extern const workload workloads[];
extern const size_t n_workloads;

static const glim_sampling BENCH_SAMPLING = {.temperature = 1, .top_p = 0.95F};

static inline int32_t random_token(uint64_t prompt_key, int32_t position, int32_t vocab_size)
{
    return (int32_t)(random_bits(prompt_key, (uint64_t)position) % (uint64_t)vocab_size);
}

/* Over HTTP, the length of a prompt, and of its answer. */
static inline int32_t served_tokens(const workload *w)
{
    return w->n_tokens * 2 / 3;
}

/* Null, with an error that lists the names, if there is none of this name. */
const workload *workload_find(const char *name, error *err);

/* NAME, or NAME@N for that workload with N streams. `chosen` borrows the word. */
bool workload_parse(workload *chosen, const char *word, error *err);
