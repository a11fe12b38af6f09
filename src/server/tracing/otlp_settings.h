/* Where and how spans are sent: --otlp-traces-endpoint, and OpenTelemetry's environment variables. */
#pragma once

#include "server/tracing/otlp_encode.h"

typedef struct {
    bool is_grpc; /* otherwise, protocol buffers in a plain HTTP request */
    buffer url;
    buffer headers;               /* a line for each, as http_request takes them */
    const char *authorities_file; /* null for the system's */
    otlp_attributes resource;
    trace_sampler sampler;
    double delay_seconds; /* how long a span may wait for others to join its batch */
} otlp_settings;

/* Errors name the flag or the variable. Free the settings even on failure. */
bool otlp_settings_read(otlp_settings *s, const char *endpoint, error *err);
void otlp_settings_free(otlp_settings *s);
