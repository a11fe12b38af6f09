/* Deterministic automata over Unicode characters. */
#pragma once

#include "text/grammar/regex/regex.h"

typedef struct {
    char_set set;
    int32_t target;
} dfa_edge;

typedef struct {
    LIST_OF(dfa_edge) edges; /* each to a different state */
    bool accepts;
    int32_t distance; /* the fewest characters that lead to an accepting state */
} dfa_state;

/* State 0 is the start, and every state can reach an accepting one. If nothing matches, there are none. */
typedef LIST_OF(dfa_state) dfa;

/* Returns false if the automaton would be too large. */
bool dfa_build(regex_pool *pool, const regex *r, dfa *out);
