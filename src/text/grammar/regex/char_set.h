/* Sets of Unicode characters. Surrogates are never members, since UTF-8 cannot spell them. */
#pragma once

#include "text/grammar/workspace.h"

enum { MAX_CHARACTER = 0x10FFFF };

typedef struct {
    int32_t first, last;
} char_range;

/* The functions below take and return ranges that are sorted and do not touch. */
typedef LIST_OF(char_range) char_set;

/* The ranges may overlap, and may come in any order. */
char_set char_set_of(workspace *w, const char_range *ranges, size_t n_ranges);

char_set char_set_complement(workspace *w, char_set set);
char_set char_set_union(workspace *w, char_set a, char_set b);
char_set char_set_intersection(workspace *w, char_set a, char_set b);
bool char_set_has(char_set set, int32_t character);

/* Adds the other case of each letter. */
char_set char_set_fold_case(workspace *w, char_set set);
/* The characters of a Unicode general category, such as "L" or "Nd". Empty if there is no such category. */
char_set char_set_of_category(workspace *w, span name);
