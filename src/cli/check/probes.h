/* The questions, and what a right answer to each one holds. */
#pragma once

#include "cli/check/remote.h"

enum { N_PLAIN_PROBES = 4, N_FACTS = 3, N_PROBES = N_PLAIN_PROBES + N_FACTS };

typedef struct {
    char name[48];
    buffer question;
    const char *accepted; /* words, with '|' between, of which the answer must have one */
    bool needs_context;
} probe;

typedef struct {
    probe probes[N_PROBES];
    int32_t farthest_fact; /* about how many tokens before its question it lies */
} probe_set;

/* Hides the facts well beyond the selection limit, or as far back as `context`, unless that is 0, allows.
 * Asks the server how long its tokens are. Free the set in either case. */
bool probes_make(probe_set *set, const remote *r, int32_t selection_limit, int32_t context, error *err);
void probes_free(probe_set *set);

bool probe_accepts(const probe *p, span text);
