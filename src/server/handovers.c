#include "server/handovers.h"

#include "engine/engine.h"
#include "server/fields.h"

#include <stdio.h>
#include <stdlib.h>

static const char FIELD[] = "kv_transfer_params";

/* ---- Reading ---- */

static bool read_hex(const json_object *object, const char *key, void *to, size_t n_bytes, error *err)
{
    span text = json_span(json_field(object, key));
    if (text.length != 2 * n_bytes || strspn(text.data, "0123456789abcdef") != text.length)
        return fail(err, "%s must be %zu hexadecimal digits", key, 2 * n_bytes);
    for (size_t i = 0; i < n_bytes; i++)
        ((uint8_t *)to)[i] = (uint8_t)strtoul((char[]){text.data[2 * i], text.data[2 * i + 1], 0}, NULL, 16);
    return true;
}

static bool read_source(const json_object *object, const peer_list *allowed, socket_address *source,
                        error *err)
{
    span host = {0};
    if (!require_string(object, "host", &host, err) || !json_require(object, "port", err) ||
        !json_get_int32(object, "port", 1, UINT16_MAX, &source->port, err))
        return false;
    snprintf(source->host, sizeof source->host, "%s", host.data);
    return (strlen(source->host) == host.length && peers_include(allowed, source->host)) ||
           fail(err, "'%.64s' is not among this server's allowed_peers", host.data);
}

static bool read_ticket(const json_object *object, const peer_list *allowed, handover_ticket *ticket,
                        error *err)
{
    const json_object *sources = json_field(object, "sources");
    if (!read_hex(object, "id", &ticket->id, sizeof ticket->id, err) ||
        !read_hex(object, "token", ticket->token, sizeof ticket->token, err))
        return false;
    if (json_count(sources) < 1 || json_count(sources) > MAX_SOURCES)
        return fail(err, "sources must list 1 to %d addresses", MAX_SOURCES);
    for (; (size_t)ticket->n_sources < json_count(sources); ticket->n_sources++)
        if (!read_source(json_object_array_get_idx(sources, (size_t)ticket->n_sources), allowed,
                         &ticket->sources[ticket->n_sources], err))
            return false;
    return true;
}

static bool read_tickets(job *j, const json_object *params, error *err)
{
    const json_object *list = json_field(params, "tickets");
    if (!glim_describe(j->service->engine)->takes_state)
        return fail(err,
                    "do_remote_prefill needs a --kv-transfer-config with the kv_role kv_consumer or kv_both");
    if (!json_object_is_type(list, json_type_array) || json_count(list) > JOB_MAX_CHOICES)
        return fail(err, "it is not what a glim server replied; glim takes state from no other kind");
    j->n_tickets = json_count(list);
    j->tickets = xcalloc(j->n_tickets, sizeof *j->tickets);
    for (size_t i = 0; i < j->n_tickets; i++) {
        const json_object *item = json_object_array_get_idx(list, i);
        if (item &&
            !read_ticket(item, &engine_model(j->service->engine)->handovers.allowed, &j->tickets[i], err))
            return error_prefix(err, "tickets[%zu]", i);
    }
    return true;
}

/* Scores of a prompt come only from computing it, so the other server will do that, and this one has nothing
 * to do. */
static bool become_prefill(job *j, error *err)
{
    glim_request *r = &j->request;
    if (!glim_describe(j->service->engine)->gives_state)
        return fail(err,
                    "do_remote_decode needs a --kv-transfer-config with the kv_role kv_producer or kv_both");
    if (j->is_streamed)
        return fail(err, "do_remote_decode cannot be streamed");
    j->is_prefill = true;
    r->hands_over = r->prompt_logprobs == GLIM_NO_LOGPROBS;
    r->max_tokens = r->min_tokens = 0;
    r->prompt_logprobs = j->prompt_logprobs = GLIM_NO_LOGPROBS;
    j->echoes_prompt = false;
    j->constraint.kind = CONSTRAINT_NONE;
    return true;
}

bool handovers_read(job *j, json_object *body, refusal *why)
{
    fields f = {body, why};
    json_object *params = NULL;
    bool gives = false, takes = false;
    if (!read_object(f, FIELD, &params))
        return false;
    if (!params)
        return true;
    error *err = blame(f, FIELD);
    return (json_get_bool(params, "do_remote_decode", &gives, err) &&
            json_get_bool(params, "do_remote_prefill", &takes, err) &&
            (!(gives && takes) || fail(err, "do_remote_decode and do_remote_prefill exclude each other")) &&
            (!gives || become_prefill(j, err)) && (!takes || read_tickets(j, params, err))) ||
           error_prefix(err, "%s", FIELD);
}

/* ---- Writing ---- */

static void write_hex(buffer *out, const char *before, const void *bytes, size_t n_bytes)
{
    buffer_append_text(out, before);
    for (size_t i = 0; i < n_bytes; i++)
        buffer_printf(out, "%02x", ((const uint8_t *)bytes)[i]);
}

static void write_ticket(buffer *out, const handover_ticket *ticket)
{
    write_hex(out, "{\"id\":\"", &ticket->id, sizeof ticket->id);
    write_hex(out, "\",\"token\":\"", ticket->token, sizeof ticket->token);
    for (int32_t i = 0; i < ticket->n_sources; i++) {
        buffer_append_text(out, i > 0 ? ",{\"host\":" : "\",\"sources\":[{\"host\":");
        json_write_string(out, span_of(ticket->sources[i].host));
        buffer_printf(out, ",\"port\":%d}", ticket->sources[i].port);
    }
    buffer_append_text(out, "]}");
}

void handovers_write(buffer *out, const job *j)
{
    if (!j->is_prefill)
        return;
    INVARIANT(out->data[out->length - 1] == '}');
    buffer_truncate(out, out->length - 1);
    buffer_printf(out, ",\"%s\":{\"do_remote_prefill\":true,\"do_remote_decode\":false,\"tickets\":[", FIELD);
    for (size_t i = 0; i < j->n_choices; i++) {
        buffer_append_text(out, i > 0 ? "," : "");
        if (j->choices[i].unsent.ticket)
            write_ticket(out, j->choices[i].unsent.ticket);
        else
            buffer_append_text(out, "null");
    }
    buffer_append_text(out, "]}}");
}
