/* A request's span, with the name and the attributes that vLLM gives it. HTTP thread only. */
#pragma once

#include "server/http/access_log.h"
#include "server/tracing/span_exporter.h"

/* Reads the request's traceparent and tracestate. Nothing is sampled if `exporter` is null. */
trace_context request_span_begin(const span_exporter *exporter, struct evhttp_request *request);

/* Queues the span for export. `timing` is of all its choices. */
void request_span_end(span_exporter *exporter, const trace_context *context, const generation_request *gen,
                      const request_outcome *outcome, const sequence_timing *timing);
