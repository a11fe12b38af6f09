/* The `agents` workload: concurrent multi-turn sessions, shaped like a coding agent's. Each turn is an
 * ordinary request that resends the session's whole history, so the result depends on the scheduler and the
 * prefix cache as much as on the kernels. */
#pragma once

#include "cli/bench/workloads.h"

enum { AGENT_TURNS = 8 };

typedef struct {
    int32_t
        n_added; /* to the history before this turn: the session's own prompt, and later a tool's result */
    int32_t n_output; /* generated */
    int32_t n_prompt, n_cached;
    double first_token_seconds;
} agent_turn;

/* In seconds, by nearest rank. */
typedef struct {
    double median, p99;
} latency_summary;

/* Free it with agents_result_free(). */
typedef struct {
    agent_turn *turns; /* [n_sessions, AGENT_TURNS] */
    int32_t n_sessions, n_system_tokens;
    double seconds; /* from the first request to the last token */
    latency_summary first_token, token_gap;
    int64_t n_prompt_tokens, n_cached_tokens, n_output_tokens;
    /* Tokens that prefill computed, and those of them that some request had computed before. */
    int64_t n_prefilled_tokens, n_recomputed_tokens;
    int64_t n_host_hits, n_preemptions;
    int64_t n_drafts, n_accepted_drafts;
} agents_result;

/* Sets the context length and the number of sequences. The rest stays as `glim serve` would have it. */
void agents_reserve(const workload *w, glim_options *options);

/* The engine must be new. The seed alone decides each session's lengths and input tokens, so a run with more
 * sessions includes those of a run with fewer. A failure leaves nothing to free. */
bool agents_measure(const workload *w, glim_engine *engine, uint64_t seed, agents_result *out, error *err);
/* The sessions that agents_measure() would run. Only their number and their lengths are set. */
agents_result agents_plan(const workload *w, uint64_t seed);
/* Accepts a zeroed result. */
void agents_result_free(agents_result *result);
