#include "server/tracing/request_span.h"

#include "base/common.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

trace_context request_span_begin(const span_exporter *exporter, struct evhttp_request *request)
{
    if (!exporter)
        return (trace_context){0};
    const struct evkeyvalq *headers = evhttp_request_get_input_headers(request);
    return trace_context_create(evhttp_find_header(headers, "traceparent"),
                                evhttp_find_header(headers, "tracestate"), span_exporter_sampler(exporter));
}

/* So that a temperature of 0.7 is reported as that, and not as 0.699999988. */
static double as_typed(float value)
{
    char text[32];
    snprintf(text, sizeof text, "%g", value);
    return strtod(text, NULL);
}

static void add_parameters(otlp_attributes *list, const generation_request *gen)
{
    const glim_request *r = &gen->request;
    otlp_add_text(list, "gen_ai.request.id", span_of(gen->request_id));
    otlp_add_text(list, "gen_ai.response.model", service_name(gen->service));
    otlp_add_real(list, "gen_ai.request.temperature", as_typed(r->sampling.temperature));
    otlp_add_real(list, "gen_ai.request.top_p", as_typed(r->sampling.top_p));
    otlp_add_integer(list, "gen_ai.request.n", gen->n_samples);
    if (r->max_tokens != GLIM_REST_OF_CONTEXT)
        otlp_add_integer(list, "gen_ai.request.max_tokens", r->max_tokens);
}

/* A phase that the request never finished has no attribute. */
static void add_phase(otlp_attributes *list, const char *key, double start, double end)
{
    if (start > 0 && end > 0)
        otlp_add_real(list, key, MAX(end - start, 0));
}

static void add_latencies(otlp_attributes *list, const sequence_timing *timing)
{
    const glim_times *t = &timing->times;
    add_phase(list, "gen_ai.latency.time_to_first_token", timing->arrived_at, t->first_token);
    add_phase(list, "gen_ai.latency.time_in_queue", t->queued, t->first_scheduled);
    add_phase(list, "gen_ai.latency.time_in_model_prefill", t->first_scheduled, t->first_token);
    add_phase(list, "gen_ai.latency.time_in_model_decode", t->first_token, timing->last_token_at);
    add_phase(list, "gen_ai.latency.time_in_model_inference", t->first_scheduled, timing->last_token_at);
}

void request_span_end(span_exporter *exporter, const trace_context *context, const generation_request *gen,
                      const request_outcome *outcome, const sequence_timing *timing)
{
    otlp_attributes attributes = {.owner = ATTRIBUTES_OF_SPAN};
    add_parameters(&attributes, gen);
    otlp_add_integer(&attributes, "gen_ai.usage.prompt_tokens", (int64_t)outcome->used.prompt_tokens);
    otlp_add_integer(&attributes, "gen_ai.usage.completion_tokens", (int64_t)outcome->used.completion_tokens);
    otlp_add_real(&attributes, "gen_ai.latency.e2e", outcome->seconds);
    add_latencies(&attributes, timing);

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t end_ns = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    span_exporter_add(exporter,
                      &(otlp_span){
                          .name = "llm_request",
                          .context = context,
                          .start_ns = end_ns - (uint64_t)(1e9 * outcome->seconds),
                          .end_ns = end_ns,
                          .attributes = &attributes,
                          .error = outcome->failure->status ? outcome->failure->cause.message : NULL,
                      });
    buffer_free(&attributes.bytes);
}
