/* The questions that `glim check` asks, and the words that a right answer must contain. */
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

/* Builds needle-in-a-haystack questions whose facts lie well beyond the selection limit (sparse attention's
 * top-k), or as far back as `context` allows if that is not 0. It asks the server for token counts. Free the
 * set even on failure. */
bool probes_make(probe_set *set, const remote *r, int32_t selection_limit, int32_t context, error *err);
void probes_free(probe_set *set);

bool probe_accepts(const probe *p, span text);
