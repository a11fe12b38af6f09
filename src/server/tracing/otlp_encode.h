/* Writes the messages of OpenTelemetry's trace service (OTLP) as protocol buffers. The functions append. */
#pragma once

#include "base/buffer.h"
#include "server/tracing/trace_context.h"

/* A span and a resource each have a list of attributes, which these build. */
typedef enum { ATTRIBUTES_OF_RESOURCE = 1, ATTRIBUTES_OF_SPAN = 9 } attribute_owner;

typedef struct {
    attribute_owner owner; /* its value is the list's field number in that message */
    buffer bytes;
} otlp_attributes;

void otlp_add_text(otlp_attributes *list, const char *key, span text);
void otlp_add_integer(otlp_attributes *list, const char *key, int64_t value);
void otlp_add_real(otlp_attributes *list, const char *key, double value);

typedef struct {
    const char *name;
    const trace_context *context;
    uint64_t start_ns, end_ns; /* in Unix time */
    const otlp_attributes *attributes;
    const char *error; /* null unless the work failed */
} otlp_span;

/* Appends a server's span to a batch. */
void otlp_write_span(buffer *batch, const otlp_span *s);
/* Writes an ExportTraceServiceRequest. */
void otlp_write_export(buffer *out, const otlp_attributes *resource, span batch);
