/* --kv-events-config, with the keys and the defaults of vLLM's KVEventsConfig. */
#include "cli/options/objects.h"
#include "cli/options/values.h"

enum { DEFAULT_KEPT_BATCHES = 10000, MAX_KEPT_BATCHES = 1000000, DEFAULT_HIGH_WATER_MARK = 100000 };

/* Leaves *text alone if the key is absent. */
static bool read_text(const json_object *config, const char *key, settings *s, const char **text, error *err)
{
    span value = {0};
    if (!json_get_string(config, key, &value, err))
        return false;
    if (value.data && strlen(value.data) < value.length)
        return fail(err, "%s must not contain U+0000", key);
    if (value.data)
        *text = settings_own(s, xstrdup(value.data));
    return true;
}

static bool read_endpoint(const json_object *config, const char *key, settings *s, const char **address,
                          error *err)
{
    if (!read_text(config, key, s, address, err))
        return false;
    buffer unused = {0};
    bool ok = !*address || kv_events_endpoint_of_rank(*address, 0, &unused, err);
    buffer_free(&unused);
    return ok || error_prefix(err, "%s", key);
}

/* max_queue_size has no effect, because batches go straight to libzmq's queue, which hwm limits. */
bool option_read_kv_events_config(json_object *config, settings *s, error *err)
{
    static const char *const keys[] = {"enable_kv_cache_events", "publisher",    "endpoint",
                                       "replay_endpoint",        "buffer_steps", "hwm",
                                       "max_queue_size",         "topic",        NULL};
    static const char *const scalars[] = {"enable_kv_cache_events", "buffer_steps", "hwm", NULL};
    object_unquote(config, scalars);
    kv_events_options *o = &s->kv_events;
    *o = (kv_events_options){.n_kept_batches = DEFAULT_KEPT_BATCHES,
                             .high_water_mark = DEFAULT_HIGH_WATER_MARK};
    bool ok = object_check_keys(config, keys, err) &&
              object_check_text(config, "publisher", "zmq", "null", err) &&
              json_get_bool(config, "enable_kv_cache_events", &o->is_enabled, err) &&
              read_endpoint(config, "endpoint", s, &o->endpoint, err) &&
              read_endpoint(config, "replay_endpoint", s, &o->replay_endpoint, err) &&
              read_text(config, "topic", s, &o->topic, err) &&
              json_get_int32(config, "buffer_steps", 1, MAX_KEPT_BATCHES, &o->n_kept_batches, err) &&
              json_get_int32(config, "hwm", 0, INT32_MAX, &o->high_water_mark, err);
    if (json_is_text(json_field(config, "publisher"), "null"))
        o->is_enabled = false;
    return ok;
}
