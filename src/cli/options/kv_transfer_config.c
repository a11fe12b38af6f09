/* --kv-transfer-config. vLLM's connectors stand for glim's KV transfers, and for the lower tiers of its
 * prefix cache. */
#include "base/common.h"
#include "base/log.h"
#include "cli/options/objects.h"
#include "cli/options/values.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

/* ---- The cache in host memory and on disk ---- */

/* vLLM's disk tier has no limit. glim's default is a share of the file system's size, and not of its free
 * space, so that it is the same after a restart. */
enum { DISK_TIER_TAKES_ONE_IN = 4 };
static const int64_t MAX_HOST_TIER_BYTES = (int64_t)1 << 50;

static bool size_disk_tier(const char *folder, int64_t *n_bytes, error *err)
{
    char *copy = xstrdup(folder), *path = copy;
    struct statvfs disk;
    int status;
    while ((status = statvfs(path, &disk)) != 0 && errno == ENOENT && strcmp(path, ".") != 0)
        path = dirname(path);
    int cause = errno;
    free(copy);
    if (status != 0)
        return fail(err, "cannot measure the file system of %s: %s", folder, strerror(cause));
    *n_bytes = (int64_t)(disk.f_blocks / DISK_TIER_TAKES_ONE_IN * disk.f_frsize);
    return *n_bytes > 0 || fail(err, "the file system of %s has no size, so give max_bytes", folder);
}

static bool read_disk_tier(json_object *tier, settings *s, error *err)
{
    static const char *const keys[] = {"type", "root_dir", "max_bytes", NULL};
    static const char *const tuning[] = {"n_read_threads", "n_write_threads", "enable_kv_events", "locality",
                                         NULL};
    if (!json_object_is_type(tier, json_type_object))
        return fail(err, "a tier must be an object");
    object_ignore_keys(tier, tuning, "the disk tier");
    span folder = {0};
    if (!json_require(tier, "type", err) || !object_check_keys(tier, keys, err) ||
        !object_check_text(tier, "type", "fs", NULL, err) || !json_require(tier, "root_dir", err) ||
        !json_get_string(tier, "root_dir", &folder, err) ||
        !json_get_int(tier, "max_bytes", 1, INT64_MAX, &s->engine.disk_cache_bytes, err))
        return false;
    if (folder.length == 0 || folder.length >= sizeof s->disk_cache_folder ||
        strlen(folder.data) != folder.length)
        return fail(err, "root_dir is not a path");
    s->engine.disk_cache_folder = memcpy(s->disk_cache_folder, folder.data, folder.length + 1);
    return json_field(tier, "max_bytes") || size_disk_tier(folder.data, &s->engine.disk_cache_bytes, err);
}

static bool read_host_tier(json_object *extra, settings *s, error *err)
{
    static const char *const keys[] = {"cpu_bytes_to_use", "spec_name", "secondary_tiers", NULL};
    /* glim moves and evicts its own pages. */
    static const char *const tuning[] = {"block_size",
                                         "blocks_per_chunk",
                                         "eviction_policy",
                                         "store_threshold",
                                         "max_tracker_size",
                                         "offload_prompt_only",
                                         "async_init",
                                         "async_init_pin_pace",
                                         "self_describing_kv_events",
                                         "sync_load_budget_bytes",
                                         "tier_poll_interval_s",
                                         NULL};
    json_object *tiers = NULL;
    object_ignore_keys(extra, tuning, "OffloadingConnector");
    if (!json_require(extra, "cpu_bytes_to_use", err) || !object_check_keys(extra, keys, err) ||
        !json_get_int(extra, "cpu_bytes_to_use", 1, MAX_HOST_TIER_BYTES, &s->engine.host_cache_bytes, err) ||
        !object_check_text(extra, "spec_name", "CPUOffloadingSpec", "TieringOffloadingSpec", err) ||
        !json_get_array(extra, "secondary_tiers", &tiers, err))
        return false;
    if (json_count(tiers) > 1)
        return fail(err, "secondary_tiers may list one tier, of type fs");
    return json_count(tiers) == 0 || read_disk_tier(json_object_array_get_idx(tiers, 0), s, err) ||
           error_prefix(err, "secondary_tiers");
}

static bool read_simple_host_tier(json_object *extra, settings *s, error *err)
{
    static const char *const keys[] = {"cpu_bytes_to_use", "cpu_bytes_to_use_per_rank", "lazy_offload", NULL};
    return !extra || (object_check_keys(extra, keys, err) &&
                      json_get_int(extra, "cpu_bytes_to_use", 1, MAX_HOST_TIER_BYTES,
                                   &s->engine.host_cache_bytes, err) &&
                      json_get_int(extra, "cpu_bytes_to_use_per_rank", 1, MAX_HOST_TIER_BYTES,
                                   &s->host_cache_bytes_per_rank, err));
}

/* ---- KV transfers between servers ---- */

static bool read_peers(const json_object *extra, peer_allowlist *allowed, error *err)
{
    json_object *list = NULL;
    if (!json_get_array(extra, "allowed_peers", &list, err))
        return false;
    for (size_t i = 0; i < json_count(list); i++)
        if (!peer_allowlist_add(allowed, json_span(json_object_array_get_idx(list, i)).data, err))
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
    if (given_port && *given_port && (!option_parse_size(given_port, &port) || port > UINT16_MAX - MAX_RANKS))
        return fail(err, "VLLM_NIXL_SIDE_CHANNEL_PORT is not a port up to %d", UINT16_MAX - MAX_RANKS);
    address->port = (int32_t)port;
    if (!json_get_string(config, "kv_ip", &host, err) ||
        !json_get_int32(config, "kv_port", 0, UINT16_MAX - MAX_RANKS, &address->port, err))
        return false;
    snprintf(address->host, sizeof address->host, "%s",
             strcmp(host.data, "localhost") == 0 ? "127.0.0.1" : host.data);
    return (!strchr(host.data, '/') && peer_allowlist_add(&(peer_allowlist){0}, address->host, err) &&
            address->host[strspn(address->host, "0.:")]) ||
           fail(err,
                "kv_ip or VLLM_NIXL_SIDE_CHANNEL_HOST is '%.64s', but must be one numeric address of this "
                "host, since other servers connect to it",
                host.data);
}

static bool read_handovers(json_object *config, json_object *extra, span connector, handover_options *o,
                           error *err)
{
    const json_object *role = json_field(config, "kv_role");
    o->is_producer = json_is_text(role, "kv_producer") || json_is_text(role, "kv_both");
    o->is_consumer = json_is_text(role, "kv_consumer") || json_is_text(role, "kv_both");
    o->recompute_on_failure = json_is_text(json_field(config, "kv_load_failure_policy"), "recompute");
    o->uses_host_buffers = json_is_text(json_field(config, "kv_buffer_device"), "cpu");
    return (o->is_producer || o->is_consumer ||
            fail(err, "kv_role must be kv_producer, kv_consumer or kv_both")) &&
           object_check_text(config, "kv_buffer_device", "cuda", "cpu", err) &&
           read_handover_address(config, &o->address, err) &&
           (read_handover_extras(extra, connector, o, err) || error_prefix(err, "kv_connector_extra_config"));
}

/* ---- Connectors ---- */

static bool is_named(span connector, const char *name)
{
    return span_equal(connector, span_of(name));
}

static bool read_connector(json_object *config, settings *s, error *err)
{
    static const char *const keys[] = {"kv_ip",
                                       "kv_port",
                                       "kv_buffer_device",
                                       "enable_permute_local_kv",
                                       "enable_kv_checksum", /* only for handovers */
                                       "engine_id",
                                       "kv_connector",
                                       "kv_role",
                                       "kv_load_failure_policy",
                                       "kv_connector_extra_config",
                                       NULL};
    const size_t N_HANDOVER_KEYS = 5;
    span connector = {0};
    json_object *extra = NULL;
    if (!json_require(config, "kv_connector", err) ||
        !json_get_string(config, "kv_connector", &connector, err) ||
        !object_check_text(config, "kv_load_failure_policy", "recompute", "fail", err) ||
        !json_get_object(config, "kv_connector_extra_config", &extra, err))
        return false;
    static const char *const numbers[] = {"kv_port", "cpu_bytes_to_use", "cpu_bytes_to_use_per_rank", NULL};
    object_unquote(config, numbers);
    object_unquote(extra, numbers);
    /* kv_load_failure_policy does not apply to offloading: a prefix in host memory is either complete or a
     * miss. */
    bool is_simple = is_named(connector, "SimpleCPUOffloadConnector");
    if (is_simple || is_named(connector, "OffloadingConnector"))
        return object_check_keys(config, keys + N_HANDOVER_KEYS, err) &&
               object_check_text(config, "kv_role", "kv_both", NULL, err) &&
               ((is_simple ? read_simple_host_tier : read_host_tier)(extra, s, err) ||
                error_prefix(err, "kv_connector_extra_config"));
    if (!is_named(connector, "NixlConnector") && !is_named(connector, "NixlPullConnector") &&
        !is_named(connector, "MooncakeConnector") && !is_named(connector, "MooncakePullConnector") &&
        !is_named(connector, "MoRIIOConnector"))
        return fail(err,
                    "%s is refused: glim works with no outside store. For its own disk cache, use "
                    "OffloadingConnector with a secondary tier of type fs. For disaggregated prefill, use "
                    "NixlConnector",
                    connector.data);
    if (s->handovers.is_producer || s->handovers.is_consumer)
        return fail(err, "only one connector may transfer the KV cache between servers");
    return object_check_keys(config, keys, err) &&
           read_handovers(config, extra, connector, &s->handovers, err);
}

/* As in vLLM, the failure policy of a MultiConnector holds for its members. */
static bool read_multi_connector(json_object *config, settings *s, error *err)
{
    static const char policy[] = "kv_load_failure_policy";
    json_object *members = json_field(json_field(config, "kv_connector_extra_config"), "connectors");
    if (json_count(members) == 0)
        return fail(err, "MultiConnector needs a list in kv_connector_extra_config.connectors");
    for (size_t i = 0; i < json_count(members); i++) {
        json_object *member = json_object_array_get_idx(members, i);
        if (json_object_is_type(member, json_type_object) && json_field(config, policy))
            json_object_object_add(member, policy, json_object_get(json_field(config, policy)));
        if (!read_connector(member, s, err))
            return error_prefix(err, "connectors[%zu]", i);
    }
    return true;
}

bool option_read_kv_transfer_config(json_object *config, settings *s, error *err)
{
    bool is_multi = json_is_text(json_field(config, "kv_connector"), "MultiConnector");
    return (is_multi ? read_multi_connector : read_connector)(config, s, err);
}
