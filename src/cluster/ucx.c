#include "cluster/ucx.h"

#include "base/patience.h"

#include <dlfcn.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

/* clang-format off */
#define FOR_EACH_FUNCTION(X) \
    X(ucs_status_string) X(ucp_config_read) X(ucp_config_modify) X(ucp_config_release) X(ucp_init_version) \
    X(ucp_cleanup) X(ucp_context_query) X(ucp_worker_create) X(ucp_worker_destroy) X(ucp_worker_get_address) \
    X(ucp_worker_release_address) X(ucp_worker_progress) X(ucp_ep_create) X(ucp_ep_close_nbx) X(ucp_tag_send_nbx) \
    X(ucp_tag_recv_nbx) X(ucp_request_check_status) X(ucp_request_cancel) X(ucp_request_free)
/* clang-format on */

#define DECLARE_POINTER(name) __typeof__(name) *(name);
static struct {
    FOR_EACH_FUNCTION(DECLARE_POINTER)
} lib;

struct ucx {
    ucp_context_h context;
    uint64_t memory_types;
};

enum { KEPT_PEERS = 64 };

typedef struct {
    buffer address;
    ucp_ep_h endpoint;
} peer;

struct ucx_port {
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_bytes;
    peer peers[KEPT_PEERS]; /* the latest first */
    void *unfinished[2];
};

static bool open_library(error *err)
{
    /* Left alone, it takes over signals and hooks the allocators, to know memory that it is told about here.
     */
    setenv("UCX_ERROR_SIGNALS", "", false);
    setenv("UCX_DEBUG_SIGNO", "0", false);
    setenv("UCX_MEM_MALLOC_HOOKS", "no", false);
    setenv("UCX_MEMTYPE_CACHE", "no", false);
    setenv("UCX_WARN_UNUSED_ENV_VARS", "no", false);
    void *library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(err, "moving state between servers needs UCX: %s", dlerror());
#define LOOK_UP(name)                                                                                        \
    if (!(lib.name = (__typeof__(name) *)dlsym(library, #name)))                                             \
        return fail(err, "UCX lacks " #name);
    FOR_EACH_FUNCTION(LOOK_UP)
    return true;
}

static bool check(ucs_status_t status, const char *action, error *err)
{
    return status == UCS_OK || fail(err, "UCX failed to %s: %s", action, lib.ucs_status_string(status));
}

ucx *ucx_open(bool is_local, error *err)
{
    ucp_config_t *config = NULL;
    if (!open_library(err) || !check(lib.ucp_config_read(NULL, NULL, &config), "read its settings", err))
        return NULL;
    if (is_local && !getenv("UCX_NET_DEVICES"))
        lib.ucp_config_modify(config, "NET_DEVICES", "lo");
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_TAG,
                           .mt_workers_shared = 1};
    ucp_context_h context = NULL;
    bool ok =
        check(lib.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, config, &context), "start", err);
    lib.ucp_config_release(config);
    if (!ok)
        return NULL;
    ucp_context_attr_t has = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    lib.ucp_context_query(context, &has);
    ucx *u = xmalloc(sizeof *u);
    *u = (ucx){context, has.memory_types};
    return u;
}

void ucx_close(ucx *u)
{
    if (u)
        lib.ucp_cleanup(u->context);
    free(u);
}

bool ucx_reaches(const ucx *u, device_kind memory)
{
    return memory == DEVICE_CPU ||
           u->memory_types >> (memory == DEVICE_ROCM ? UCS_MEMORY_TYPE_ROCM : UCS_MEMORY_TYPE_CUDA) & 1;
}

/* ---- Ports ---- */

ucx_port *ucx_port_open(ucx *u, error *err)
{
    ucx_port *p = xcalloc(1, sizeof *p);
    ucp_worker_params_t wanted = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    if (check(lib.ucp_worker_create(u->context, &wanted, &p->worker), "make a worker", err) &&
        check(lib.ucp_worker_get_address(p->worker, &p->address, &p->address_bytes), "name a worker", err))
        return p;
    ucx_port_close(p);
    return NULL;
}

static void forget(const ucx_port *p, peer *old)
{
    ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *closing = old->endpoint ? lib.ucp_ep_close_nbx(old->endpoint, &how) : NULL;
    old->endpoint = NULL;
    buffer_free(&old->address);
    if (!UCS_PTR_IS_PTR(closing))
        return;
    for (double deadline = monotonic_seconds() + 1;
         lib.ucp_request_check_status(closing) == UCS_INPROGRESS && monotonic_seconds() < deadline;)
        lib.ucp_worker_progress(p->worker);
    lib.ucp_request_free(closing);
}

void ucx_port_close(ucx_port *p)
{
    if (!p)
        return;
    for (size_t i = 0; i < COUNT_OF(p->unfinished); i++)
        if (p->unfinished[i])
            lib.ucp_request_cancel(p->worker, p->unfinished[i]);
    for (size_t i = 0; i < KEPT_PEERS; i++)
        forget(p, &p->peers[i]);
    for (size_t i = 0; i < COUNT_OF(p->unfinished); i++)
        if (p->unfinished[i])
            lib.ucp_request_free(p->unfinished[i]);
    if (p->address)
        lib.ucp_worker_release_address(p->worker, p->address);
    if (p->worker)
        lib.ucp_worker_destroy(p->worker);
    free(p);
}

span ucx_address(const ucx_port *p)
{
    return (span){(const char *)p->address, p->address_bytes};
}

/* The requests that it ends tell of it. Without a handler, some transports would end the process. */
static void ignore_error(void *user, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)user, (void)endpoint, (void)status;
}

bool ucx_connect(ucx_port *p, span address, error *err)
{
    size_t at = 0;
    while (at + 1 < KEPT_PEERS && !span_equal(buffer_span(&p->peers[at].address), address))
        at++;
    peer found = p->peers[at];
    memmove(p->peers + 1, p->peers, at * sizeof found);
    p->peers[0] = found;
    if (span_equal(buffer_span(&found.address), address))
        return true;
    forget(p, p->peers);
    buffer_append(&p->peers->address, address.data, address.length);
    ucp_ep_params_t wanted = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (const ucp_address_t *)address.data,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {ignore_error, NULL},
    };
    return check(lib.ucp_ep_create(p->worker, &wanted, &p->peers->endpoint), "reach the other server", err);
}

/* ---- Messages ---- */

static void replace_unfinished(ucx_port *p, const void *old, void *new)
{
    size_t at = p->unfinished[0] != old;
    INVARIANT(p->unfinished[at] == old);
    p->unfinished[at] = new;
}

static ucx_request begin(ucx_port *p, void *request)
{
    if (UCS_PTR_IS_PTR(request))
        replace_unfinished(p, NULL, request);
    return request;
}

ucx_request ucx_send(ucx_port *p, const void *bytes, size_t n_bytes, uint64_t tag)
{
    return begin(p, lib.ucp_tag_send_nbx(p->peers->endpoint, bytes, n_bytes, tag, &(ucp_request_param_t){0}));
}

ucx_request ucx_receive(ucx_port *p, void *bytes, size_t n_bytes, uint64_t tag)
{
    return begin(p,
                 lib.ucp_tag_recv_nbx(p->worker, bytes, n_bytes, tag, UINT64_MAX, &(ucp_request_param_t){0}));
}

bool ucx_wait(ucx_port *p, ucx_request *request, int socket, double seconds, error *err)
{
    ucs_status_t status = UCS_PTR_IS_PTR(*request) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(*request);
    for (double start = monotonic_seconds(), busy_at = start; status == UCS_INPROGRESS;) {
        if (lib.ucp_worker_progress(p->worker) > 0)
            busy_at = monotonic_seconds();
        else if (poll(&(struct pollfd){socket, POLLRDHUP, 0}, 1, 0) > 0)
            return fail(err, "the other server has hung up");
        else if (monotonic_seconds() - start > seconds)
            return fail(err, "the other server has done nothing for %.0f s", seconds);
        else
            pause_after(monotonic_seconds() - busy_at);
        status = lib.ucp_request_check_status(*request);
    }
    if (UCS_PTR_IS_PTR(*request)) {
        replace_unfinished(p, *request, NULL);
        lib.ucp_request_free(*request);
    }
    *request = NULL;
    return check(status, "move state", err);
}

bool ucx_tend(ucx_port *p, int socket, double seconds)
{
    double start = monotonic_seconds();
    for (double busy_at = start; poll(&(struct pollfd){socket, POLLIN, 0}, 1, 0) <= 0;) {
        if (lib.ucp_worker_progress(p->worker) > 0)
            busy_at = monotonic_seconds();
        else if (monotonic_seconds() - start > seconds)
            return false;
        else
            pause_after(monotonic_seconds() - busy_at);
    }
    return true;
}
