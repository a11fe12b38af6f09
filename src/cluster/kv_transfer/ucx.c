#include "cluster/kv_transfer/ucx.h"

#include "base/backoff.h"
#include "base/log.h"
#include "base/shared_library.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

/* clang-format off */
#define FOR_EACH_FUNCTION(X) \
    X(ucs_status_string) X(ucp_config_read) X(ucp_config_modify) X(ucp_config_release) X(ucp_init_version) \
    X(ucp_cleanup) X(ucp_context_query) X(ucp_worker_create) X(ucp_worker_destroy) X(ucp_worker_get_address) \
    X(ucp_worker_release_address) X(ucp_worker_progress) X(ucp_ep_create) X(ucp_ep_close_nbx) X(ucp_tag_send_nbx) \
    X(ucp_tag_recv_nbx) X(ucp_request_check_status) X(ucp_request_cancel) X(ucp_request_free) \
    X(ucs_log_push_handler) X(ucs_log_pop_handler)
/* clang-format on */

#define DECLARE_POINTER(name) __typeof__(name) *(name);
static struct {
    FOR_EACH_FUNCTION(DECLARE_POINTER)
} lib;

struct ucx {
    ucp_context_h context;
    uint64_t memory_types;
};

/* UCX pairs the n-th endpoint from one worker to another with the n-th in the other direction. So a peer is
 * never forgotten, since the next endpoint to it would not be paired with the one that it has kept. */
enum { MAX_PEERS = 256 };

typedef struct {
    buffer address;
    ucp_ep_h endpoint; /* null if it cannot be reached */
} peer;

struct ucx_worker {
    ucp_worker_h handle;
    ucp_address_t *address;
    size_t address_bytes;
    peer peers[MAX_PEERS];
    size_t n_peers;
    ucp_ep_h destination;
    void *unfinished[2];
};

static bool open_library(error *err)
{
    /* By default UCX installs signal handlers, and hooks the allocators to learn each address's kind of
     * memory. */
    setenv("UCX_ERROR_SIGNALS", "", false);
    setenv("UCX_DEBUG_SIGNO", "0", false);
    setenv("UCX_MEM_MALLOC_HOOKS", "no", false);
    setenv("UCX_MEMTYPE_CACHE", "no", false);
    setenv("UCX_WARN_UNUSED_ENV_VARS", "no", false);
    /* An endpoint that must survive its peer's death can use shared memory only with this. */
    setenv("UCX_MM_ERROR_HANDLING", "y", false);
#define ENTRY(name) {#name, (void *)&lib.name},
    static const library_function functions[] = {FOR_EACH_FUNCTION(ENTRY){0}};
    static shared_library library = {.name = "UCX", .files = {"libucp.so.0"}, .functions = functions};
    return shared_library_load(&library, err);
}

static bool check(ucs_status_t status, const char *action, error *err)
{
    return status == UCS_OK || fail(err, "UCX failed to %s: %s", action, lib.ucs_status_string(status));
}

/* While this is set, the thread's UCX messages go into it and not into the log. */
static _Thread_local error *captured_message;

/* UCX would write to standard output, where a stalled reader would block a transfer. */
static ucs_log_func_rc_t forward_to_log(const char *file, unsigned line, const char *function,
                                        ucs_log_level_t level, const ucs_log_component_config_t *component,
                                        const char *format, va_list args)
{
    (void)file, (void)line, (void)function, (void)component;
    if (level > UCS_LOG_LEVEL_WARN) /* the operator has asked for it with UCX_LOG_LEVEL */
        return UCS_LOG_FUNC_RC_CONTINUE;
    error message;
    vsnprintf(message.message, sizeof message.message, format, args);
    if (captured_message)
        *captured_message = message;
    else
        log_warning("UCX: %s", message.message);
    return UCS_LOG_FUNC_RC_STOP;
}

/* Writes a value for UCX's TLS setting: the operator's UCX_TLS, less TCP. That is a list of the transports to
 * use, or after a caret of those to leave out. */
static void choose_transports(buffer *chosen, bool is_local)
{
    const char *given = getenv("UCX_TLS");
    if (!given || !*given) {
        buffer_append_text(chosen, is_local ? "^tcp,ib" : "^tcp");
    } else if (*given == '^') {
        buffer_printf(chosen, "%s,tcp", given);
    } else {
        char *names = xstrdup(given);
        bool wants_all = false;
        for (char *rest = names, *name; (name = strsep(&rest, ","));) {
            wants_all |= strcmp(name, "all") == 0;
            if (*name && !strstr(name, "tcp"))
                buffer_printf(chosen, "%s%s", chosen->length > 0 ? "," : "", name);
        }
        if (wants_all) {
            buffer_truncate(chosen, 0);
            buffer_append_text(chosen, "^tcp");
        }
        free(names);
    }
}

static bool start_context(const char *transports, ucp_context_h *context, error *err)
{
    ucp_config_t *config = NULL;
    if (!check(lib.ucp_config_read(NULL, NULL, &config), "read its settings", err))
        return false;
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_TAG,
                           .mt_workers_shared = 1};
    bool ok =
        check(lib.ucp_config_modify(config, "TLS", transports), "take its list of transports", err) &&
        check(lib.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, config, context), "start", err);
    lib.ucp_config_release(config);
    return ok;
}

ucx *ucx_open(bool is_local, error *err)
{
    buffer transports = {0};
    choose_transports(&transports, is_local);
    ucp_context_h context = NULL;
    bool ok = (transports.length > 0 || fail(err, "UCX_TLS lists no other transport")) && open_library(err);
    if (ok) {
        lib.ucs_log_push_handler(forward_to_log);
        /* On a host without RDMA, UCX would warn that the transport to be left out does not exist. */
        error unwanted;
        captured_message = is_local && !getenv("UCX_TLS") ? &unwanted : NULL;
        ok = start_context(transports.data, &context, err);
        captured_message = NULL;
        if (!ok)
            lib.ucs_log_pop_handler();
    }
    buffer_free(&transports);
    if (!ok)
        return NULL;
    ucp_context_attr_t has = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    lib.ucp_context_query(context, &has);
    ucx *u = xmalloc(sizeof *u);
    *u = (ucx){.context = context, .memory_types = has.memory_types};
    return u;
}

void ucx_close(ucx *u)
{
    if (!u)
        return;
    lib.ucp_cleanup(u->context);
    lib.ucs_log_pop_handler();
    free(u);
}

bool ucx_supports_memory(const ucx *u, device_kind memory)
{
    return memory == DEVICE_CPU ||
           u->memory_types >> (memory == DEVICE_ROCM ? UCS_MEMORY_TYPE_ROCM : UCS_MEMORY_TYPE_CUDA) & 1;
}

/* ---- Workers ---- */

ucx_worker *ucx_worker_open(ucx *u, error *err)
{
    ucx_worker *w = xcalloc(1, sizeof *w);
    ucp_worker_params_t wanted = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    if (check(lib.ucp_worker_create(u->context, &wanted, &w->handle), "make a worker", err) &&
        check(lib.ucp_worker_get_address(w->handle, &w->address, &w->address_bytes), "get a worker's address",
              err))
        return w;
    ucx_worker_close(w);
    return NULL;
}

/* Frees a request that has been cancelled, or that closes an endpoint, after giving it a moment to end. */
static void finish_request(const ucx_worker *w, void *request)
{
    if (!UCS_PTR_IS_PTR(request))
        return;
    for (double deadline = monotonic_seconds() + 1;
         lib.ucp_request_check_status(request) == UCS_INPROGRESS && monotonic_seconds() < deadline;)
        lib.ucp_worker_progress(w->handle);
    lib.ucp_request_free(request);
}

void ucx_worker_close(ucx_worker *w)
{
    if (!w)
        return;
    for (size_t i = 0; i < COUNT_OF(w->unfinished); i++)
        if (w->unfinished[i])
            lib.ucp_request_cancel(w->handle, w->unfinished[i]);
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    for (peer *p = w->peers; p < w->peers + w->n_peers; p++) {
        if (p->endpoint)
            finish_request(w, lib.ucp_ep_close_nbx(p->endpoint, &force));
        buffer_free(&p->address);
    }
    for (size_t i = 0; i < COUNT_OF(w->unfinished); i++)
        finish_request(w, w->unfinished[i]);
    if (w->address)
        lib.ucp_worker_release_address(w->handle, w->address);
    if (w->handle)
        lib.ucp_worker_destroy(w->handle);
    free(w);
}

span ucx_address(const ucx_worker *w)
{
    return (span){(const char *)w->address, w->address_bytes};
}

/* A failed endpoint also fails its requests, which is where the error is reported. But without a handler,
 * some transports would end the process. */
static void ignore_error(void *user, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)user, (void)endpoint, (void)status;
}

bool ucx_worker_has_room(const ucx_worker *w)
{
    return w->n_peers < MAX_PEERS;
}

bool ucx_connect(ucx_worker *w, span address, error *err)
{
    for (const peer *p = w->peers; p < w->peers + w->n_peers; p++)
        if (span_equal(buffer_span(&p->address), address)) {
            w->destination = p->endpoint;
            return p->endpoint || fail(err, "UCX cannot reach it");
        }
    INVARIANT(ucx_worker_has_room(w));
    peer *added = &w->peers[w->n_peers++];
    buffer_append(&added->address, address.data, address.length);
    ucp_ep_params_t wanted = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (const ucp_address_t *)address.data,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {ignore_error, NULL},
    };
    error detail = {""};
    captured_message = &detail;
    ucs_status_t status = lib.ucp_ep_create(w->handle, &wanted, &w->destination);
    captured_message = NULL;
    if (status == UCS_OK) {
        added->endpoint = w->destination;
        return true;
    }
    return fail(err, "UCX cannot reach it: %s",
                *detail.message ? detail.message : lib.ucs_status_string(status));
}

/* ---- Messages ---- */

static void replace_unfinished(ucx_worker *w, const void *old, void *new)
{
    size_t at = w->unfinished[0] != old;
    INVARIANT(w->unfinished[at] == old);
    w->unfinished[at] = new;
}

static ucx_request track(ucx_worker *w, void *request)
{
    if (UCS_PTR_IS_PTR(request))
        replace_unfinished(w, NULL, request);
    return request;
}

ucx_request ucx_send(ucx_worker *w, const void *bytes, size_t n_bytes, uint64_t tag)
{
    return track(w, lib.ucp_tag_send_nbx(w->destination, bytes, n_bytes, tag, &(ucp_request_param_t){0}));
}

ucx_request ucx_receive(ucx_worker *w, void *bytes, size_t n_bytes, uint64_t tag)
{
    return track(w,
                 lib.ucp_tag_recv_nbx(w->handle, bytes, n_bytes, tag, UINT64_MAX, &(ucp_request_param_t){0}));
}

bool ucx_wait(ucx_worker *w, ucx_request *request, int socket, double seconds, error *err)
{
    ucs_status_t status = UCS_PTR_IS_PTR(*request) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(*request);
    for (double start = monotonic_seconds(), busy_at = start; status == UCS_INPROGRESS;) {
        if (lib.ucp_worker_progress(w->handle) > 0)
            busy_at = monotonic_seconds();
        else if (poll(&(struct pollfd){socket, POLLRDHUP, 0}, 1, 0) > 0)
            return fail(err, "the other server closed the connection");
        else if (monotonic_seconds() - start > seconds)
            return fail(err, "the other server has done nothing for %.0f s", seconds);
        else
            backoff_pause(monotonic_seconds() - busy_at);
        status = lib.ucp_request_check_status(*request);
    }
    if (UCS_PTR_IS_PTR(*request)) {
        replace_unfinished(w, *request, NULL);
        lib.ucp_request_free(*request);
    }
    *request = NULL;
    return check(status, "move state", err);
}

bool ucx_progress_until_readable(ucx_worker *w, int socket, double seconds)
{
    double start = monotonic_seconds();
    for (double busy_at = start; poll(&(struct pollfd){socket, POLLIN, 0}, 1, 0) <= 0;) {
        if (lib.ucp_worker_progress(w->handle) > 0)
            busy_at = monotonic_seconds();
        else if (monotonic_seconds() - start > seconds)
            return false;
        else
            backoff_pause(monotonic_seconds() - busy_at);
    }
    return true;
}
