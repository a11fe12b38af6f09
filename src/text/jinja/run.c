#include "text/jinja/run.h"

#include "base/common.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The fuzzer's build runs about 16 times slower, and would take a template that reaches a limit for a hang.
 */
#ifndef SLOWDOWN
#define SLOWDOWN 1
#endif

enum {
    MAX_DEPTH = 1000,
    MAX_STEPS = 200 * 1000 * 1000 / SLOWDOWN,
    MAX_MEMORY_BYTES = (512 << 20) / SLOWDOWN,
    MAX_TEXT_BYTES = (256 << 20) / SLOWDOWN,
    BYTES_A_STEP = 4,
    CHUNK_BYTES = 32 << 10,
};

struct chunk {
    chunk *previous;
    size_t used, size;
    _Alignas(8) char bytes[];
};

bool jinja_attempt(run *r, void (*work)(run *, void *), void *context, error *err)
{
    r->err = err;
    r->line = 1;
    if (setjmp(r->exit))
        return false;
    work(r, context);
    return true;
}

void jinja_run_free(run *r)
{
    buffer_free(&r->text);
    while (r->chunks) {
        chunk *previous = r->chunks->previous;
        free(r->chunks);
        r->chunks = previous;
    }
}

void jinja_raise(run *r, const char *format, ...)
{
    /* If this cuts a character in two, fail() cuts earlier still, and cleanly. */
    char message[sizeof r->err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fail(r->err, "line %d: %s", r->line, message);
    longjmp(r->exit, 1);
}

void jinja_spend(run *r, size_t n_steps)
{
    if (n_steps > MAX_STEPS - r->steps)
        jinja_raise(r, "the template takes more than %d steps", MAX_STEPS);
    r->steps += n_steps;
}

void jinja_spend_bytes(run *r, size_t n_bytes_scanned)
{
    jinja_spend(r, 1 + n_bytes_scanned / BYTES_A_STEP);
}

void jinja_count_memory(run *r, size_t n_bytes)
{
    if (n_bytes > MAX_MEMORY_BYTES - r->memory_bytes)
        jinja_raise(r, "the template needs more than %d MiB of memory", MAX_MEMORY_BYTES >> 20);
    r->memory_bytes += n_bytes;
}

void jinja_enter(run *r)
{
    jinja_spend(r, 1);
    if (++r->depth > MAX_DEPTH)
        jinja_raise(r, "the template nests or recurses more than %d deep", MAX_DEPTH);
}

void jinja_leave(run *r)
{
    r->depth--;
}

void *jinja_allocate(run *r, size_t count, size_t item_bytes)
{
    size_t n_bytes = count > MAX_MEMORY_BYTES ? SIZE_MAX : ROUND_UP(count * item_bytes, 8);
    chunk *c = r->chunks;
    if (!c || n_bytes > c->size - c->used) {
        size_t size = MAX(n_bytes, CHUNK_BYTES);
        jinja_count_memory(r, size);
        c = xcalloc(1, sizeof *c + size);
        c->previous = r->chunks;
        c->size = size;
        r->chunks = c;
    }
    c->used += n_bytes;
    return c->bytes + c->used - n_bytes;
}

void *jinja_grow(run *r, void *items, size_t count, size_t *capacity, size_t item_bytes)
{
    if (count < *capacity)
        return items;
    *capacity = MAX(2 * count, 4);
    void *larger = jinja_allocate(r, *capacity, item_bytes);
    return count > 0 ? memcpy(larger, items, count * item_bytes) : larger;
}

span jinja_copy(run *r, span text)
{
    if (text.length == 0)
        return span_of("");
    return (span){memcpy(jinja_allocate(r, text.length + 1, 1), text.data, text.length), text.length};
}

void jinja_emit(run *r, span text)
{
    if (r->text.length + text.length > MAX_TEXT_BYTES)
        jinja_raise(r, "the template writes more than %d MiB", MAX_TEXT_BYTES >> 20);
    jinja_spend(r, 1);
    buffer_append(&r->text, text.data, text.length);
}

void jinja_emit_text(run *r, const char *text)
{
    jinja_emit(r, span_of(text));
}

span jinja_pop_text(run *r, size_t mark)
{
    span text = jinja_copy(r, (span){buffer_span(&r->text).data + mark, r->text.length - mark});
    buffer_truncate(&r->text, mark);
    return text;
}
