#include "server/api/kv_transfer_params.h"

#include "base/text_encoding.h"
#include "engine/engine.h"
#include "server/api/fields.h"

#include <stdio.h>
#include <stdlib.h>

static const char FIELD[] = "kv_transfer_params";

/* ---- Reading ---- */

static bool read_hex(const json_object *object, const char *key, void *to, size_t n_bytes, error *err)
{
    span text = json_span(json_field(object, key));
    return (text.length == 2 * n_bytes && hex_decode(text.data, to, n_bytes)) ||
           fail(err, "%s must be %zu hexadecimal digits", key, 2 * n_bytes);
}

static bool read_source(const json_object *object, const peer_allowlist *allowed, socket_address *source,
                        error *err)
{
    span host = {0};
    if (!field_require_string(object, "host", &host, err) || !json_require(object, "port", err) ||
        !json_get_int32(object, "port", 1, UINT16_MAX, &source->port, err))
        return false;
    snprintf(source->host, sizeof source->host, "%s", host.data);
    return (strlen(source->host) == host.length && peer_allowlist_contains(allowed, source->host)) ||
           fail(err, "'%.64s' is not among this server's allowed_peers", host.data);
}

static bool read_ticket(const json_object *object, const peer_allowlist *allowed, handover_ticket *ticket,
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

static bool read_tickets(generation_request *gen, const json_object *params, error *err)
{
    const json_object *list = json_field(params, "tickets");
    if (!glim_describe(gen->service->engine)->takes_state)
        return fail(err,
                    "do_remote_prefill needs a --kv-transfer-config with the kv_role kv_consumer or kv_both");
    if (!json_object_is_type(list, json_type_array) || json_count(list) > REQUEST_MAX_CHOICES)
        return fail(err,
                    "this did not come from a glim prefill server, and glim can fetch state only from one");
    const worker *w = engine_worker(gen->service->engine);
    gen->tickets = xcalloc(json_count(list), sizeof *gen->tickets);
    for (; gen->n_tickets < json_count(list); gen->n_tickets++) {
        const json_object *item = json_object_array_get_idx(list, gen->n_tickets);
        handover_ticket *ticket = &gen->tickets[gen->n_tickets];
        if (!item)
            continue;
        if (!read_ticket(item, &w->handovers.allowed, ticket, err))
            return error_prefix(err, "tickets[%zu]", gen->n_tickets);
        kv_connector_claim(w->kv_connector, ticket);
    }
    return true;
}

void kv_transfer_params_release(const generation_request *gen)
{
    for (size_t i = 0; i < gen->n_tickets; i++)
        if (gen->tickets[i].n_sources > 0)
            kv_connector_end_claim(engine_worker(gen->service->engine)->kv_connector, &gen->tickets[i], true);
}

/* A prompt's log-probabilities come only from prefilling it, so if they are wanted the decode server will
 * prefill it anyway, and this server hands nothing over. */
static bool become_prefill(generation_request *gen, error *err)
{
    glim_request *r = &gen->request;
    if (!glim_describe(gen->service->engine)->gives_state)
        return fail(err,
                    "do_remote_decode needs a --kv-transfer-config with the kv_role kv_producer or kv_both");
    if (gen->is_streamed)
        return fail(err, "do_remote_decode cannot be streamed");
    gen->is_prefill = true;
    r->hands_over = r->prompt_logprobs == GLIM_NO_LOGPROBS;
    r->max_tokens = r->min_tokens = 0;
    r->prompt_logprobs = gen->prompt_logprobs = GLIM_NO_LOGPROBS;
    gen->echoes_prompt = false;
    gen->constraint.kind = CONSTRAINT_NONE;
    return true;
}

bool kv_transfer_params_claim(generation_request *gen, json_object *body, api_error *why)
{
    fields f = {body, why};
    json_object *params = NULL;
    bool is_prefill = false, is_decode = false;
    if (!field_read_object(f, FIELD, &params))
        return false;
    if (!params)
        return true;
    const char *earlier_param = why->param;
    error *err = set_error_param(f, FIELD);
    if (!json_get_bool(params, "do_remote_decode", &is_prefill, err) ||
        !json_get_bool(params, "do_remote_prefill", &is_decode, err) ||
        (is_prefill && is_decode &&
         !fail(err, "do_remote_decode and do_remote_prefill exclude each other")) ||
        (is_decode && !read_tickets(gen, params, err)))
        return error_prefix(err, "%s", FIELD);
    why->param = earlier_param;
    return true;
}

bool kv_transfer_params_read(generation_request *gen, json_object *body, api_error *why)
{
    if (!json_object_get_boolean(json_field(json_field(body, FIELD), "do_remote_decode")))
        return true;
    error *err = set_error_param((fields){body, why}, FIELD);
    return become_prefill(gen, err) || error_prefix(err, "%s", FIELD);
}

/* ---- Writing ---- */

static void write_hex(buffer *out, const char *before, const void *bytes, size_t n_bytes)
{
    buffer_append_text(out, before);
    hex_encode(buffer_extend(out, 2 * n_bytes), bytes, n_bytes);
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

void kv_transfer_params_write(buffer *out, const generation_request *gen)
{
    if (!gen->is_prefill)
        return;
    INVARIANT(out->data[out->length - 1] == '}');
    buffer_truncate(out, out->length - 1);
    buffer_printf(out, ",\"%s\":{\"do_remote_prefill\":true,\"do_remote_decode\":false,\"tickets\":[", FIELD);
    for (size_t i = 0; i < gen->n_choices; i++) {
        buffer_append_text(out, i > 0 ? "," : "");
        if (gen->choices[i].unsent.ticket)
            write_ticket(out, gen->choices[i].unsent.ticket);
        else
            buffer_append_text(out, "null");
    }
    buffer_append_text(out, "]}}");
}
