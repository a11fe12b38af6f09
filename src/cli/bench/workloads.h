/* The benchmark's models and workloads. A model has a real one's shapes and formats, cut down in depth or
 * in experts so that it fits one GPU, and random weights. */
#pragma once

#include "glim.h"
#include "model/config/config.h"
#include "ops/random.h"

typedef struct {
    const char *name;
    const char *config_json;
    int32_t step_tokens; /* max_num_batched_tokens */
    int32_t tp_size;     /* If set, the model is one rank's share, without the other ranks. */
    bool is_skewed;      /* Some experts are chosen more often than others. */
    bool runs_on_cpu;
    const char *draft_config_json; /* null without a draft model */
} bench_model;

typedef enum { WORKLOAD_DECODE, WORKLOAD_PREFILL, WORKLOAD_HTTP, WORKLOAD_AGENTS } workload_kind;

typedef struct {
    char name[64];
    const bench_model *model;
    workload_kind kind;
    int32_t n_streams;
    int32_t n_tokens;      /* the prompt in prefill; otherwise a stream's mean context as it generates */
    int32_t steps_per_run; /* in decode */
    bool is_default;
    int32_t n_drafts; /* If set, each step drafts and verifies so many tokens. */
    /* It is one size of a sweep, whose floor is the greater of the times to read and to multiply. */
    bool is_swept;
    int32_t n_cached_tokens; /* In prefill, the prompt follows so many tokens that are in the prefix cache. */
} workload;

/* The most workloads that one word can stand for. */
enum { MAX_SWEEP_SIZES = 32 };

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

/* Likewise for a model. */
const bench_model *bench_model_find(const char *name, error *err);

/* Writes the workloads that a word of the command line stands for, and returns how many, or 0 with an error.
 *     NAME[@STREAMS]                a named workload
 *     sweep[:MODEL][@STREAMS]       decode up to so many streams, a verify step, and prompts of many sizes
 *     decode:MODEL[@STREAMS], verify:MODEL[@STREAMS], prefill:MODEL[@TOKENS]      one size of a sweep
 *     chunk[:MODEL][@CONTEXT]       prefill of one full step after a context that is already cached
 *     agents[:MODEL][@SESSIONS]     multi-turn sessions; agents-mtp does the same with drafts */
size_t workloads_parse(workload chosen[MAX_SWEEP_SIZES], const char *word, error *err);
