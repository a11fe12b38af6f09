/* A span's place in a trace, from the headers of W3C Trace Context, and whether the span is recorded. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { TRACE_ID_BYTES = 16, SPAN_ID_BYTES = 8, MAX_TRACE_STATE_BYTES = 512 };

/* OpenTelemetry's standard samplers. */
typedef struct {
    double ratio;        /* the share of traces to record */
    bool follows_parent; /* a caller's decision replaces the ratio */
} trace_sampler;

typedef struct {
    uint8_t trace_id[TRACE_ID_BYTES], span_id[SPAN_ID_BYTES], parent_id[SPAN_ID_BYTES];
    bool has_parent, is_sampled;
    char state[MAX_TRACE_STATE_BYTES + 1];
} trace_context;

/* Either header may be null. As the standard asks, a malformed traceparent starts a new trace. */
trace_context trace_context_create(const char *traceparent, const char *tracestate, trace_sampler sampler);
