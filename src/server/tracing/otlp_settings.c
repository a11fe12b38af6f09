#include "server/tracing/otlp_settings.h"

#include "base/common.h"
#include "base/json.h"

#include <ctype.h>
#include <event2/http.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* To OpenTelemetry, an empty variable is an absent one. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* An exporter's setting has a variable for traces, and one for all signals. */
static const char *exporter_variable(const char *setting)
{
    char for_traces[64], for_all[64];
    snprintf(for_traces, sizeof for_traces, "OTEL_EXPORTER_OTLP_TRACES_%s", setting);
    snprintf(for_all, sizeof for_all, "OTEL_EXPORTER_OTLP_%s", setting);
    return variable(for_traces) ? variable(for_traces) : variable(for_all);
}

static bool read_number(const char *name, double max, double *value, error *err)
{
    const char *text = variable(name);
    if (!text)
        return true;
    char *end;
    *value = strtod(text, &end);
    return (!*end && *value >= 0 && *value <= max) ||
           fail(err, "%s must be a number from 0 to %.0f, not '%s'", name, max, text);
}

/* ---- The collector ---- */

static const char *after_prefix(const char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool read_grpc_endpoint(otlp_settings *s, const char *endpoint, error *err)
{
    const char *secure = after_prefix(endpoint, "https://"), *host = secure;
    host = host ? host : after_prefix(endpoint, "http://");
    host = host ? host : after_prefix(endpoint, "grpc://");
    host = host ? host : endpoint;
    size_t length = strcspn(host, "/");
    if (length == 0 || (host[length] && host[length + 1]))
        return fail(
            err,
            "--otlp-traces-endpoint takes HOST:PORT for gRPC, perhaps after grpc://, http:// or https://. "
            "For a URL with a path, set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf");
    buffer_printf(&s->url, "%s://%.*s/opentelemetry.proto.collector.trace.v1.TraceService/Export",
                  secure ? "https" : "http", (int)length, host);
    buffer_append_text(&s->headers, "Content-Type: application/grpc\nTE: trailers\n");
    return true;
}

static bool read_endpoint(otlp_settings *s, const char *endpoint, error *err)
{
    /* Like vLLM, this ignores OTEL_EXPORTER_OTLP_PROTOCOL. */
    const char *protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL");
    s->is_grpc = !protocol || strcmp(protocol, "grpc") == 0;
    if (s->is_grpc)
        return read_grpc_endpoint(s, endpoint, err);
    if (strcmp(protocol, "http/protobuf") != 0)
        return fail(err, "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, not '%s'",
                    protocol);
    buffer_append_text(&s->url, endpoint);
    buffer_append_text(&s->headers, "Content-Type: application/x-protobuf\n");
    return after_prefix(endpoint, "http://") || after_prefix(endpoint, "https://") ||
           fail(err, "--otlp-traces-endpoint takes a whole URL for http/protobuf, such as "
                     "http://HOST:4318/v1/traces");
}

/* ---- Lists of pairs ---- */

static char *trim(char *text)
{
    text += strspn(text, " \t");
    for (size_t length = strlen(text); length > 0 && isspace((unsigned char)text[length - 1]);)
        text[--length] = '\0';
    return text;
}

/* Adds "key=value,key=value", whose values are percent-encoded, to an object. The error quotes nothing, since
 * a header is often a secret. */
static bool read_pairs(const char *name, const char *list, json_object *pairs, error *err)
{
    char *copy = xstrdup(list ? list : ""), *rest = copy;
    bool ok = true;
    while (ok && rest) {
        char *value = trim(strsep(&rest, ",")), *key = trim(strsep(&value, "="));
        ok = *key ? value != NULL : !value;
        size_t length;
        char *decoded = ok && value ? evhttp_uridecode(trim(value), false, &length) : NULL;
        if (decoded)
            json_object_object_add(pairs, key, json_object_new_string_len(decoded, (int)length));
        free(decoded);
    }
    free(copy);
    return ok || fail(err, "%s must have the form key=value,key=value", name);
}

static bool is_printable(span text)
{
    for (size_t i = 0; i < text.length; i++)
        if (iscntrl((unsigned char)text.data[i]))
            return false;
    return true;
}

static bool read_headers(otlp_settings *s, error *err)
{
    static const char name[] = "OTEL_EXPORTER_OTLP_HEADERS or OTEL_EXPORTER_OTLP_TRACES_HEADERS";
    json_object *pairs = json_object_new_object();
    bool ok = read_pairs(name, exporter_variable("HEADERS"), pairs, err);
    json_object_object_foreach(pairs, key, value)
    {
        ok = ok && ((is_printable(span_of(key)) && is_printable(json_span(value))) ||
                    fail(err, "%s holds a control character", name));
        buffer_printf(&s->headers, "%s: %s\n", key, json_span(value).data);
    }
    json_object_put(pairs);
    return ok;
}

static bool read_resource(otlp_settings *s, error *err)
{
    json_object *pairs = json_object_new_object();
    json_object_object_add(pairs, "service.name", json_object_new_string("glim"));
    json_object_object_add(pairs, "service.version", json_object_new_string(GLIM_VERSION));
    bool ok = read_pairs("OTEL_RESOURCE_ATTRIBUTES", variable("OTEL_RESOURCE_ATTRIBUTES"), pairs, err);
    const char *service_name = variable("OTEL_SERVICE_NAME");
    if (service_name)
        json_object_object_add(pairs, "service.name", json_object_new_string(service_name));
    json_object_object_foreach(pairs, key, value)
    {
        otlp_add_text(&s->resource, key, json_span(value));
    }
    json_object_put(pairs);
    return ok;
}

/* ---- The whole ---- */

static bool read_sampler(trace_sampler *sampler, error *err)
{
    const char *name = variable("OTEL_TRACES_SAMPLER");
    const char *root = name ? after_prefix(name, "parentbased_") : "always_on";
    sampler->follows_parent = root != NULL;
    root = root ? root : name;
    sampler->ratio = strcasecmp(root, "always_off") == 0 ? 0 : 1;
    if (strcasecmp(root, "traceidratio") == 0)
        return read_number("OTEL_TRACES_SAMPLER_ARG", 1, &sampler->ratio, err);
    return sampler->ratio == 0 || strcasecmp(root, "always_on") == 0 ||
           fail(err,
                "OTEL_TRACES_SAMPLER must be always_on, always_off or traceidratio, perhaps after "
                "parentbased_, "
                "not '%s'",
                name);
}

bool otlp_settings_read(otlp_settings *s, const char *endpoint, error *err)
{
    *s = (otlp_settings){
        .authorities_file = exporter_variable("CERTIFICATE"),
        .resource = {.owner = ATTRIBUTES_OF_RESOURCE},
    };
    if (exporter_variable("CLIENT_CERTIFICATE"))
        return fail(err,
                    "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE is refused, since glim shows a collector no "
                    "certificate; authenticate by OTEL_EXPORTER_OTLP_HEADERS, or send to a local collector");
    double delay_ms = 5000;
    bool ok = read_endpoint(s, endpoint, err) && read_headers(s, err) && read_resource(s, err) &&
              read_sampler(&s->sampler, err) && read_number("OTEL_BSP_SCHEDULE_DELAY", 1e7, &delay_ms, err);
    s->delay_seconds = delay_ms / 1e3;
    return ok;
}

void otlp_settings_free(otlp_settings *s)
{
    buffer_free(&s->url);
    buffer_free(&s->headers);
    buffer_free(&s->resource.bytes);
}
