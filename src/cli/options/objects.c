#include "cli/options/objects.h"

#include "base/common.h"
#include "base/log.h"
#include "cli/options/values.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Dotted keys ---- */

static json_object *read_value(const char *text)
{
    json_object *value;
    error not_json;
    double size;
    if (json_parse(span_of(text), &value, &not_json))
        return value;
    if (parse_size(text, &size) && size < 0x1p63)
        return json_object_new_int64((int64_t)size);
    return json_object_new_string(text);
}

/* The field of that name, which is replaced by an empty one unless it has the type. */
static json_object *make_field(json_object *object, const char *key, json_type type)
{
    json_object *field = json_field(object, key);
    if (!json_object_is_type(field, type)) {
        field = type == json_type_array ? json_object_new_array() : json_object_new_object();
        json_object_object_add(object, key, field);
    }
    return field;
}

static void append_items(json_object *array, const char *list)
{
    for (;; list++) {
        size_t length = strcspn(list, ",");
        json_object_array_add(array, json_object_new_string_len(list, (int)length));
        list += length;
        if (!*list)
            return;
    }
}

bool object_set_path(json_object *object, span path, const char *text, error *err)
{
    bool appends = path.length > 0 && path.data[path.length - 1] == '+';
    buffer keys = {0};
    buffer_printf(&keys, "%.*s", (int)(path.length - appends), path.data);
    char *rest = keys.data, *key = strsep(&rest, ".");
    for (int depth = 1; *key && rest && depth < JSON_MAX_DEPTH; depth++) {
        object = make_field(object, key, json_type_object);
        key = strsep(&rest, ".");
    }
    bool ok = *key && !rest;
    if (ok && appends)
        append_items(make_field(object, key, json_type_array), text);
    else if (ok)
        json_object_object_add(object, key, read_value(text));
    buffer_free(&keys);
    return ok || fail(err, "'%.*s' is not a path of keys", (int)path.length, path.data);
}

/* ---- --kv-transfer-config ---- */

/* `known` ends in a null. */
static bool check_keys(json_object *object, const char *const *known, error *err)
{
    json_object_object_foreach(object, key, value)
    {
        const char *const *match = known;
        while (*match && strcmp(*match, key) != 0)
            match++;
        if (value && !*match)
            return fail(err, "the key %s is not supported", key);
    }
    return true;
}

static bool check_text(const json_object *object, const char *key, const char *one, const char *other,
                       error *err)
{
    const json_object *value = json_field(object, key);
    if (!value || json_is_text(value, one) || (other && json_is_text(value, other)))
        return true;
    return fail(err, "%s must be %s%s%s", key, one, other ? " or " : "", other ? other : "");
}

static bool read_host_tier(json_object *extra, settings *s, error *err)
{
    static const char *const keys[] = {"cpu_bytes_to_use", "block_size", NULL};
    if (json_field(extra, "block_size"))
        log_warning("OffloadingConnector's block_size has no effect, since glim moves its own pages");
    return json_require(extra, "cpu_bytes_to_use", err) && check_keys(extra, keys, err) &&
           json_get_int(extra, "cpu_bytes_to_use", 1, INT64_MAX, &s->engine.host_cache_bytes, err);
}

static bool read_peers(const json_object *extra, peer_list *allowed, error *err)
{
    json_object *list = NULL;
    if (!json_get_array(extra, "allowed_peers", &list, err))
        return false;
    for (size_t i = 0; i < json_count(list); i++)
        if (!peers_add(allowed, json_span(json_object_array_get_idx(list, i)).data, err))
            return error_prefix(err, "allowed_peers");
    return !list || allowed->count > 0 || fail(err, "allowed_peers must not be empty");
}

/* The other keys set up the transports that the connectors are named after. */
static bool read_handover_extras(json_object *extra, span connector, handover_options *o, error *err)
{
    buffer ignored = {0};
    if (extra) {
        json_object_object_foreach(extra, key, value)
        {
            if (value && strcmp(key, "allowed_peers") != 0 && strcmp(key, "kv_lease_duration") != 0)
                buffer_printf(&ignored, "%s%.100s", ignored.length > 0 ? ", " : "; ignoring ", key);
        }
    }
    log_warning("%s stands for glim's own transport over UCX, which only another glim speaks%s",
                connector.data, buffer_span(&ignored).data);
    buffer_free(&ignored);
    o->lease_seconds = 60;
    return json_get_number(extra, "kv_lease_duration", 0.1, 86400, &o->lease_seconds, err) &&
           read_peers(extra, &o->allowed, err);
}

static bool read_handover_address(const json_object *config, socket_address *address, error *err)
{
    const char *given_host = getenv("VLLM_NIXL_SIDE_CHANNEL_HOST"),
               *given_port = getenv("VLLM_NIXL_SIDE_CHANNEL_PORT");
    span host = span_of(given_host && *given_host ? given_host : "127.0.0.1");
    double port = 0;
    if (given_port && *given_port && (!parse_size(given_port, &port) || port > UINT16_MAX - MAX_RANKS))
        return fail(err, "VLLM_NIXL_SIDE_CHANNEL_PORT is not a port up to %d", UINT16_MAX - MAX_RANKS);
    address->port = (int32_t)port;
    if (!json_get_string(config, "kv_ip", &host, err) ||
        !json_get_int32(config, "kv_port", 0, UINT16_MAX - MAX_RANKS, &address->port, err))
        return false;
    snprintf(address->host, sizeof address->host, "%s",
             strcmp(host.data, "localhost") == 0 ? "127.0.0.1" : host.data);
    return (!strchr(host.data, '/') && peers_add(&(peer_list){0}, address->host, err) &&
            address->host[strspn(address->host, "0.:")]) ||
           fail(err,
                "kv_ip or VLLM_NIXL_SIDE_CHANNEL_HOST is '%.64s', but must be one numeric address of this "
                "host, which other servers are told",
                host.data);
}

static bool read_handovers(json_object *config, json_object *extra, span connector, handover_options *o,
                           error *err)
{
    const json_object *role = json_field(config, "kv_role");
    o->gives = json_is_text(role, "kv_producer") || json_is_text(role, "kv_both");
    o->takes = json_is_text(role, "kv_consumer") || json_is_text(role, "kv_both");
    o->recomputes = json_is_text(json_field(config, "kv_load_failure_policy"), "recompute");
    o->stages_on_host = json_is_text(json_field(config, "kv_buffer_device"), "cpu");
    return (o->gives || o->takes || fail(err, "kv_role must be kv_producer, kv_consumer or kv_both")) &&
           check_text(config, "kv_buffer_device", "cuda", "cpu", err) &&
           read_handover_address(config, &o->address, err) &&
           (read_handover_extras(extra, connector, o, err) || error_prefix(err, "kv_connector_extra_config"));
}

bool read_transfer_config(json_object *config, settings *s, error *err)
{
    static const char *const keys[] = {"kv_ip",
                                       "kv_port",
                                       "kv_buffer_device",
                                       "engine_id", /* only for handovers */
                                       "kv_connector",
                                       "kv_role",
                                       "kv_load_failure_policy",
                                       "kv_connector_extra_config",
                                       NULL};
    const size_t N_HANDOVER_KEYS = 4;
    span connector = {0};
    json_object *extra = NULL;
    if (!json_require(config, "kv_connector", err) ||
        !json_get_string(config, "kv_connector", &connector, err) ||
        !check_text(config, "kv_load_failure_policy", "recompute", "fail", err) ||
        !json_get_object(config, "kv_connector_extra_config", &extra, err))
        return false;
    /* The policy has nothing to decide there: a prefix in host memory is whole, or it is a miss. */
    if (span_equal(connector, span_of("OffloadingConnector")))
        return check_keys(config, keys + N_HANDOVER_KEYS, err) &&
               check_text(config, "kv_role", "kv_both", NULL, err) &&
               (read_host_tier(extra, s, err) || error_prefix(err, "kv_connector_extra_config"));
    if (!span_equal(connector, span_of("NixlConnector")) &&
        !span_equal(connector, span_of("MooncakeConnector")) &&
        !span_equal(connector, span_of("MoRIIOConnector")))
        return fail(err,
                    "%s is refused: there are NixlConnector, MooncakeConnector, MoRIIOConnector and "
                    "OffloadingConnector",
                    connector.data);
    return check_keys(config, keys, err) && read_handovers(config, extra, connector, &s->handovers, err);
}

/* ---- --speculative-config ---- */

/* vLLM also names the method after the family, as in deepseek_mtp. */
static bool is_mtp(span method)
{
    const char *last_word = strrchr(method.data, '_');
    return strcmp(last_word ? last_word + 1 : method.data, "mtp") == 0;
}

bool read_speculative_config(json_object *config, settings *s, error *err)
{
    static const char *const keys[] = {"method", "num_speculative_tokens", "adaptive", NULL};
    static const char only_mtp[] = "the only drafter is the checkpoint's own MTP layer, method mtp";
    span method = {0}, model = {0};
    if (!json_get_string(config, "method", &method, err) || !json_get_string(config, "model", &model, err))
        return false;
    if (method.data && !is_mtp(method))
        return fail(err, "the method %s is refused: %s", method.data, only_mtp);
    if (model.data)
        return fail(err, "the draft model %s is refused: %s", model.data, only_mtp);
    bool adapts = true;
    s->engine.num_speculative_tokens = 1;
    bool ok = json_require(config, "method", err) && check_keys(config, keys, err) &&
              json_get_int32(config, "num_speculative_tokens", 1, GLIM_MAX_DRAFTS,
                             &s->engine.num_speculative_tokens, err) &&
              json_get_bool(config, "adaptive", &adapts, err);
    s->engine.fixed_draft_length = !adapts;
    return ok;
}

/* vLLM also takes {"count": N, ...}, whose other keys only shape its trial run. */
static bool read_media_count(const json_object *limits, const char *key, int32_t *count, error *err)
{
    const json_object *detailed = json_field(limits, key);
    return json_object_is_type(detailed, json_type_object)
               ? json_get_int32(detailed, "count", 0, INT32_MAX, count, err) || error_prefix(err, "%s", key)
               : json_get_int32(limits, key, 0, INT32_MAX, count, err);
}

bool read_media_limits(json_object *limits, settings *s, error *err)
{
    static const char *const keys[] = {"image", "video", "audio", NULL};
    int32_t n_images = -1, n_others = 0;
    bool ok = check_keys(limits, keys, err) && read_media_count(limits, "image", &n_images, err) &&
              read_media_count(limits, "video", &n_others, err) &&
              read_media_count(limits, "audio", &n_others, err);
    s->server.limits_images = n_images >= 0;
    s->server.max_images = n_images;
    return ok;
}
