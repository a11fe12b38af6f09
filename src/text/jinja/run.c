#include "text/jinja/run.h"

#include "base/common.h"
#include "base/utf8.h"
#include "base/work_monitor.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The fuzzer's build runs about 16 times slower, so it lowers the limits. Otherwise it would report a
 * template that reaches one as a hang. */
#ifndef SLOWDOWN
#define SLOWDOWN 1
#endif

enum {
    MAX_DEPTH = 1000,
    MAX_STEPS = 200 * 1000 * 1000 / SLOWDOWN,
    MAX_MEMORY_BYTES = (512 << 20) / SLOWDOWN,
    MAX_TEXT_BYTES = (256 << 20) / SLOWDOWN,
    BYTES_A_STEP = 4,
    STEPS_A_CHECKPOINT = 4096,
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

static void free_chunks(chunk *newest)
{
    while (newest) {
        chunk *previous = newest->previous;
        free(newest);
        newest = previous;
    }
}

void jinja_run_free(run *r)
{
    buffer_free(&r->text);
    buffer_free(&r->origins);
    buffer_free(&r->scratch);
    free_chunks(r->chunks);
    free_chunks(r->tracked_chunks);
}

void jinja_raise(run *r, const char *format, ...)
{
    /* vsnprintf() may split a character, but fail() then shortens the message further, at a character
     * boundary. */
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
    bool is_due = r->steps % STEPS_A_CHECKPOINT + n_steps >= STEPS_A_CHECKPOINT;
    r->steps += n_steps;
    if (is_due && !work_checkpoint(r->err))
        longjmp(r->exit, 1);
}

void jinja_spend_bytes(run *r, size_t n_bytes_scanned)
{
    jinja_spend(r, 1 + n_bytes_scanned / BYTES_A_STEP);
}

static void count_memory(run *r, size_t n_bytes)
{
    if (n_bytes > MAX_MEMORY_BYTES - r->memory_bytes)
        jinja_raise(r, "the template needs more than %d MiB of memory", MAX_MEMORY_BYTES >> 20);
    if (!work_reserve_memory(n_bytes, r->err))
        longjmp(r->exit, 1);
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
        count_memory(r, size);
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

/* ---- Strings and their origins ---- */

/* Null for text outside the tracked chunks, which is all the template's. */
static const text_origin *origins_of(const run *r, span text)
{
    for (const chunk *c = r->tracked_chunks; c; c = c->previous) {
        uintptr_t offset = (uintptr_t)text.data - (uintptr_t)c->bytes;
        if (offset < c->used)
            return (const text_origin *)c->bytes + c->size + offset;
    }
    return NULL;
}

static size_t count_equal(const text_origin *origins, size_t count, text_origin wanted)
{
    size_t n = 0;
    while (n < count && origins[n] == wanted)
        n++;
    return n;
}

text_origin jinja_origin(const run *r, span text)
{
    const text_origin *origins = origins_of(r, text);
    text_origin least_trusted = ORIGIN_TEMPLATE;
    for (size_t i = 0; origins && i < text.length; i++)
        least_trusted = MAX(least_trusted, origins[i]);
    return least_trusted;
}

size_t jinja_uniform_length(const run *r, span text)
{
    const text_origin *origins = origins_of(r, text);
    return origins ? count_equal(origins, text.length, origins[0]) : text.length;
}

/* Copies the text into a tracked chunk, and points *origins at the room for its origins. */
static span copy_tracked(run *r, span text, text_origin **origins)
{
    chunk *c = r->tracked_chunks;
    if (!c || text.length >= c->size - c->used) {
        /* Chunks grow geometrically, so that origins_of() has few to search. */
        size_t size = MAX(text.length + 1, MAX(CHUNK_BYTES, r->tracked_bytes / 4));
        count_memory(r, 2 * size);
        c = xcalloc(1, sizeof *c + 2 * size);
        c->previous = r->tracked_chunks;
        c->size = size;
        r->tracked_chunks = c;
        r->tracked_bytes += size;
    }
    char *copy = memcpy(c->bytes + c->used, text.data, text.length);
    *origins = (text_origin *)copy + c->size;
    c->used += text.length + 1;
    return (span){copy, text.length};
}

span jinja_copy_as(run *r, span text, text_origin origin)
{
    if (text.length == 0)
        return span_of("");
    if (origin == ORIGIN_TEMPLATE)
        return (span){memcpy(jinja_allocate(r, text.length + 1, 1), text.data, text.length), text.length};
    text_origin *origins;
    span copy = copy_tracked(r, text, &origins);
    memset(origins, origin, text.length);
    return copy;
}

static span copy_with_origins(run *r, span text, const text_origin *origins)
{
    if (!origins || count_equal(origins, text.length, ORIGIN_TEMPLATE) == text.length)
        return jinja_copy_as(r, text, ORIGIN_TEMPLATE);
    text_origin *copied_origins;
    span copy = copy_tracked(r, text, &copied_origins);
    memcpy(copied_origins, origins, text.length);
    return copy;
}

span jinja_copy(run *r, span text)
{
    return copy_with_origins(r, text, origins_of(r, text));
}

/* Returns the room for the origins of the text. */
static text_origin *push_text(run *r, span text)
{
    if (r->text.length + text.length > MAX_TEXT_BYTES)
        jinja_raise(r, "the template writes more than %d MiB", MAX_TEXT_BYTES >> 20);
    jinja_spend(r, 1);
    size_t old_capacity = r->text.capacity;
    buffer_append(&r->text, text.data, text.length);
    /* The text and its origins are both copied once more when rendering ends. */
    if (r->text.capacity > old_capacity &&
        !work_reserve_memory(4 * (r->text.capacity - old_capacity), r->err))
        longjmp(r->exit, 1);
    return buffer_extend(&r->origins, text.length);
}

void jinja_emit_as(run *r, span text, text_origin origin)
{
    memset(push_text(r, text), origin, text.length);
}

void jinja_emit(run *r, span text)
{
    const text_origin *origins = origins_of(r, text);
    if (origins)
        memcpy(push_text(r, text), origins, text.length);
    else
        jinja_emit_as(r, text, ORIGIN_TEMPLATE);
}

void jinja_emit_character(run *r, int32_t character, text_origin origin)
{
    buffer_truncate(&r->scratch, 0);
    utf8_append(&r->scratch, character);
    jinja_emit_as(r, buffer_span(&r->scratch), origin);
}

void jinja_emit_text(run *r, const char *text)
{
    jinja_emit_as(r, span_of(text), ORIGIN_TEMPLATE);
}

span jinja_pop_text(run *r, size_t mark)
{
    span top = {buffer_span(&r->text).data + mark, r->text.length - mark};
    span copy = copy_with_origins(r, top, (const text_origin *)buffer_span(&r->origins).data + mark);
    buffer_truncate(&r->text, mark);
    buffer_truncate(&r->origins, mark);
    return copy;
}
