/* The state of one compilation or rendering: its arena, its limits and its error exit.
 *
 * Nearly every step of an interpreter can fail, so jinja_raise() jumps straight back to jinja_attempt().
 * That leaks nothing as long as code here takes memory only from the run.
 *
 * The run also knows the origin (text/origin.h) of every byte of every string. Text that does not come wholly
 * from the template is stored in a "tracked" chunk, whose second half holds one origin for each byte of the
 * first. A substring therefore keeps its origins with no further work, and jinja_emit() finds them from the
 * address. Code that derives new bytes from a string, as `upper` does, must call jinja_emit_as(). */
#pragma once

#include "base/buffer.h"
#include "text/origin.h"

#include <setjmp.h>
#include <stdint.h>

typedef struct chunk chunk;

/* Starts zeroed. */
typedef struct {
    /* A stack: the output so far, then each string that is being built. Note its length, append with
     * jinja_emit(), and collect the string with jinja_pop_text(). */
    buffer text;
    buffer origins; /* one for each byte of `text` */
    buffer scratch; /* for formatting; its content lasts only until the next use */
    int line;       /* for errors */
    int depth;
    size_t steps, memory_bytes;
    chunk *chunks, *tracked_chunks;
    size_t tracked_bytes;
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
void jinja_enter(run *r);
void jinja_leave(run *r);

/* Zeroed, and valid until the run is freed. */
void *jinja_allocate(run *r, size_t count, size_t item_bytes);
/* Returns an array with the same items and room for one more. */
void *jinja_grow(run *r, void *items, size_t count, size_t *capacity, size_t item_bytes);
/* These copies are followed by a NUL. The first keeps the origins of the text. */
span jinja_copy(run *r, span text);
span jinja_copy_as(run *r, span text, text_origin origin);

/* The least trusted origin of any of the text's bytes. */
text_origin jinja_origin(const run *r, span text);
/* The length of the longest prefix whose bytes all have one origin. */
size_t jinja_uniform_length(const run *r, span text);

/* Appends to the text stack. The first keeps the origins of the text. */
void jinja_emit(run *r, span text);
void jinja_emit_as(run *r, span text, text_origin origin);
void jinja_emit_character(run *r, int32_t character, text_origin origin);
void jinja_emit_text(run *r, const char *text);
/* Removes the text above the mark and returns a copy. */
span jinja_pop_text(run *r, size_t mark);
