/* Sends spans to an OTLP collector in batches, from a thread of its own. A collector that is slow or absent
 * costs spans, and never delays a request. */
#pragma once

#include "server/tracing/otlp_encode.h"

typedef struct span_exporter span_exporter;

/* Reads the settings and loads libcurl, but starts no thread yet, so the process may still fork. */
span_exporter *span_exporter_open(const char *endpoint, error *err);
/* Spends a few seconds at most on the spans that are still queued. Accepts null. */
void span_exporter_close(span_exporter *e);

trace_sampler span_exporter_sampler(const span_exporter *e);

/* Queues the span, or drops and counts it if the queue is full. HTTP thread only. */
void span_exporter_add(span_exporter *e, const otlp_span *s);
