/* One compilation or rendering: its memory, its limits, and the way out when it fails.
 *
 * Nearly every step of an interpreter can fail, so jinja_raise() jumps straight back to jinja_attempt().
 * That leaks nothing as long as code here takes memory only from the run. */
#pragma once

#include "base/buffer.h"

#include <setjmp.h>
#include <stdint.h>

typedef struct chunk chunk;

/* Starts zeroed. */
typedef struct {
    /* A stack: the output so far, then each string that is being built. Note its length, append with
     * jinja_emit(), and collect the string with jinja_pop_text(). */
    buffer text;
    int line; /* for errors */
    int depth;
    size_t steps, memory_bytes;
    chunk *chunks;
    struct scope *spare_scopes;
    const struct value *naturals; /* 0, 1, 2 and so on, for ranges to share */
    size_t n_naturals;
    error *err;
    jmp_buf exit;
} run;

/* Returns false if the work raised an error. */
bool jinja_attempt(run *r, void (*work)(run *, void *), void *context, error *err);
void jinja_run_free(run *r);
__attribute__((noreturn)) void jinja_raise(run *r, const char *format, ...) PRINTF_LIKE(2, 3);

/* Limits. A step is about the work of evaluating a name. Enter and leave bracket every recursion. */
void jinja_spend(run *r, size_t n_steps);
void jinja_spend_bytes(run *r, size_t n_bytes_scanned);
void jinja_count_memory(run *r, size_t n_bytes);
void jinja_enter(run *r);
void jinja_leave(run *r);

/* Zeroed, and valid until the run is freed. */
void *jinja_allocate(run *r, size_t count, size_t item_bytes);
/* Returns an array with the same items and room for one more. */
void *jinja_grow(run *r, void *items, size_t count, size_t *capacity, size_t item_bytes);
/* The copy is followed by a NUL. */
span jinja_copy(run *r, span text);

void jinja_emit(run *r, span text);
void jinja_emit_text(run *r, const char *text);
/* Removes the text above the mark and returns a copy. */
span jinja_pop_text(run *r, size_t mark);
