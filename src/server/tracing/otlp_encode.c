/* The field numbers are those of opentelemetry-proto's trace.proto and common.proto, which are stable. */
#include "server/tracing/otlp_encode.h"

#include "base/utf8.h"

#include <pb_encode.h>

/* ---- Fields. nanopb's calls fail only if the stream does, and this one cannot. ---- */

static bool append(pb_ostream_t *stream, const pb_byte_t *bytes, size_t n_bytes)
{
    buffer_append(stream->state, bytes, n_bytes);
    return true;
}

static pb_ostream_t begin_field(buffer *out, unsigned field, pb_wire_type_t type)
{
    pb_ostream_t stream = {.callback = append, .state = out, .max_size = SIZE_MAX};
    pb_encode_tag(&stream, type, field);
    return stream;
}

static void write_integer(buffer *out, unsigned field, uint64_t value)
{
    pb_ostream_t stream = begin_field(out, field, PB_WT_VARINT);
    pb_encode_varint(&stream, value);
}

/* The value is a uint64_t or a double. */
static void write_fixed64(buffer *out, unsigned field, const void *value)
{
    pb_ostream_t stream = begin_field(out, field, PB_WT_64BIT);
    pb_encode_fixed64(&stream, value);
}

static void write_bytes(buffer *out, unsigned field, const void *bytes, size_t n_bytes)
{
    pb_ostream_t stream = begin_field(out, field, PB_WT_STRING);
    pb_encode_string(&stream, bytes, n_bytes);
}

/* Frees `message`. */
static void write_message(buffer *out, unsigned field, buffer *message)
{
    write_bytes(out, field, buffer_span(message).data, message->length);
    buffer_free(message);
}

/* A receiver refuses the whole batch if one string in it is not UTF-8. */
static void write_string(buffer *out, unsigned field, span text)
{
    buffer repaired = {0};
    utf8_append_repaired(&repaired, text);
    write_message(out, field, &repaired);
}

/* ---- Attributes ---- */

enum { PAIR_KEY = 1, PAIR_VALUE = 2 };
enum { VALUE_STRING = 1, VALUE_INT = 3, VALUE_DOUBLE = 4 };

/* Frees `value`. */
static void add_pair(otlp_attributes *list, const char *key, buffer *value)
{
    buffer pair = {0};
    write_string(&pair, PAIR_KEY, span_of(key));
    write_message(&pair, PAIR_VALUE, value);
    write_message(&list->bytes, list->owner, &pair);
}

void otlp_add_text(otlp_attributes *list, const char *key, span text)
{
    buffer any = {0};
    write_string(&any, VALUE_STRING, text);
    add_pair(list, key, &any);
}

void otlp_add_integer(otlp_attributes *list, const char *key, int64_t value)
{
    buffer any = {0};
    write_integer(&any, VALUE_INT, (uint64_t)value);
    add_pair(list, key, &any);
}

void otlp_add_real(otlp_attributes *list, const char *key, double value)
{
    buffer any = {0};
    write_fixed64(&any, VALUE_DOUBLE, &value);
    add_pair(list, key, &any);
}

/* ---- Spans ---- */

enum {
    SPAN_TRACE_ID = 1,
    SPAN_SPAN_ID = 2,
    SPAN_TRACE_STATE = 3,
    SPAN_PARENT_SPAN_ID = 4,
    SPAN_NAME = 5,
    SPAN_KIND = 6,
    SPAN_START_TIME = 7,
    SPAN_END_TIME = 8,
    SPAN_STATUS = 15,
};
enum { STATUS_MESSAGE = 2, STATUS_CODE = 3 };
enum { KIND_IS_SERVER = 2, CODE_IS_ERROR = 2 };
enum { SCOPE_NAME = 1, SCOPE_VERSION = 2 };
enum { SCOPE_SPANS_SCOPE = 1, SCOPE_SPANS_SPANS = 2 };
enum { RESOURCE_SPANS_RESOURCE = 1, RESOURCE_SPANS_SCOPE_SPANS = 2 };
enum { EXPORT_RESOURCE_SPANS = 1 };

void otlp_write_span(buffer *batch, const otlp_span *s)
{
    const trace_context *context = s->context;
    buffer fields = {0}, status = {0};
    write_bytes(&fields, SPAN_TRACE_ID, context->trace_id, sizeof context->trace_id);
    write_bytes(&fields, SPAN_SPAN_ID, context->span_id, sizeof context->span_id);
    if (context->has_parent) {
        write_string(&fields, SPAN_TRACE_STATE, span_of(context->state));
        write_bytes(&fields, SPAN_PARENT_SPAN_ID, context->parent_id, sizeof context->parent_id);
    }
    write_string(&fields, SPAN_NAME, span_of(s->name));
    write_integer(&fields, SPAN_KIND, KIND_IS_SERVER);
    write_fixed64(&fields, SPAN_START_TIME, &s->start_ns);
    write_fixed64(&fields, SPAN_END_TIME, &s->end_ns);
    buffer_append(&fields, s->attributes->bytes.data, s->attributes->bytes.length);
    if (s->error) {
        write_string(&status, STATUS_MESSAGE, span_of(s->error));
        write_integer(&status, STATUS_CODE, CODE_IS_ERROR);
    }
    write_message(&fields, SPAN_STATUS, &status);
    write_message(batch, SCOPE_SPANS_SPANS, &fields);
}

void otlp_write_export(buffer *out, const otlp_attributes *resource, span batch)
{
    buffer scope = {0}, scope_spans = {0}, resource_spans = {0};
    write_string(&scope, SCOPE_NAME, span_of("glim"));
    write_string(&scope, SCOPE_VERSION, span_of(GLIM_VERSION));
    write_message(&scope_spans, SCOPE_SPANS_SCOPE, &scope);
    buffer_append(&scope_spans, batch.data, batch.length);
    write_bytes(&resource_spans, RESOURCE_SPANS_RESOURCE, resource->bytes.data, resource->bytes.length);
    write_message(&resource_spans, RESOURCE_SPANS_SCOPE_SPANS, &scope_spans);
    write_message(out, EXPORT_RESOURCE_SPANS, &resource_spans);
}
