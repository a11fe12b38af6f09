#include "server/tracing/trace_context.h"

#include "base/common.h"
#include "base/text_encoding.h"

#include <endian.h>
#include <string.h>

/* Reads lower-case hexadecimal, and moves past it. */
static bool read_hex(const char **text, uint8_t *bytes, size_t n_bytes)
{
    if (!hex_decode(*text, bytes, n_bytes))
        return false;
    *text += 2 * n_bytes;
    return true;
}

static bool read_id(const char **text, uint8_t *id, size_t n_bytes)
{
    static const uint8_t zeros[TRACE_ID_BYTES];
    return *(*text)++ == '-' && read_hex(text, id, n_bytes) && memcmp(id, zeros, n_bytes) != 0;
}

/* The header is VERSION-TRACE-PARENT-FLAGS. Versions after 0 may have more fields. */
static bool read_parent(const char *text, trace_context *context)
{
    const uint8_t INVALID_VERSION = 0xFF, SAMPLED = 1;
    uint8_t version, flags;
    if (!read_hex(&text, &version, 1) || version == INVALID_VERSION ||
        !read_id(&text, context->trace_id, TRACE_ID_BYTES) ||
        !read_id(&text, context->parent_id, SPAN_ID_BYTES) || *text++ != '-' || !read_hex(&text, &flags, 1))
        return false;
    context->is_sampled = flags & SAMPLED;
    return !*text || (version > 0 && *text == '-');
}

/* The decision depends only on the id, so services with the same ratio record the same traces. */
static bool is_within_ratio(const uint8_t trace_id[TRACE_ID_BYTES], double ratio)
{
    uint64_t low;
    memcpy(&low, trace_id + TRACE_ID_BYTES - sizeof low, sizeof low);
    return ratio >= 1 || be64toh(low) < (uint64_t)(ratio * 0x1p64);
}

trace_context trace_context_create(const char *traceparent, const char *tracestate, trace_sampler sampler)
{
    trace_context context = {0};
    context.has_parent = traceparent && read_parent(traceparent, &context);
    if (!context.has_parent)
        os_random_bytes(context.trace_id, sizeof context.trace_id);
    else if (tracestate && strlen(tracestate) <= MAX_TRACE_STATE_BYTES)
        memcpy(context.state, tracestate, strlen(tracestate) + 1);
    if (!context.has_parent || !sampler.follows_parent)
        context.is_sampled = is_within_ratio(context.trace_id, sampler.ratio);
    os_random_bytes(context.span_id, sizeof context.span_id);
    return context;
}
