#include "server/tracing/span_exporter.h"

#include "base/common.h"
#include "base/http_client.h"
#include "base/log.h"
#include "base/threads.h"
#include "base/work_monitor.h"
#include "server/tracing/otlp_settings.h"

#include <arpa/inet.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The whole queue goes in one message, and gRPC's receivers take 4 MiB by default. A span has about 0.7 kB.
 */
enum { MAX_QUEUED_BYTES = 2 << 20, EARLY_EXPORT_BYTES = MAX_QUEUED_BYTES / 4 };
enum { EXPORT_TIMEOUT_SECONDS = 10, CLOSE_TIMEOUT_SECONDS = 3, MAX_ATTEMPTS = 3, RETRY_SECONDS = 1 };
enum { SECONDS_BETWEEN_WARNINGS = 60 };
/* A gRPC message follows a byte that says whether it is compressed, and its length. */
enum { GRPC_PREFIX_BYTES = 5 };

typedef struct {
    buffer bytes;
    size_t n_spans;
} span_batch;

struct span_exporter {
    work_monitor monitor; /* ends an export that is overdue; it is first, so its address is the exporter's */
    otlp_settings settings;
    pthread_t thread;
    bool has_thread;

    /* These belong to the thread. */
    double export_deadline, warned_at; /* by monotonic_seconds() */
    size_t n_lost;                     /* spans, since the last warning */
    error loss_cause;

    /* The lock guards the fields below it, and is never held during an export. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    span_batch queue;
    size_t n_dropped;      /* because the queue was full */
    double close_deadline; /* infinite until the exporter is closed */
};

/* ---- One export ---- */

static bool check_deadlines(work_monitor *monitor, bool expects_long_work, error *err)
{
    (void)expects_long_work;
    span_exporter *e = (span_exporter *)monitor;
    pthread_mutex_lock(&e->lock);
    double deadline = MIN(e->export_deadline, e->close_deadline);
    pthread_mutex_unlock(&e->lock);
    return monotonic_seconds() < deadline || fail(err, "the collector did not answer in time");
}

static bool check_grpc_status(const http_reply *reply, error *err)
{
    span status = http_reply_header(reply, "grpc-status"), message = http_reply_header(reply, "grpc-message");
    if (status.length == 0)
        return fail(err, "the collector does not speak gRPC");
    return span_equal(status, span_of("0")) || fail(err, "gRPC status %.*s: %.*s", (int)status.length,
                                                    status.data, (int)message.length, message.data);
}

static bool post(span_exporter *e, span body, error *err)
{
    const otlp_settings *s = &e->settings;
    http_request request = {
        .url = s->url.data,
        .body = body,
        .headers = s->headers.data,
        .authorities_file = s->authorities_file,
        .needs_http2 = s->is_grpc,
        .keeps_headers = s->is_grpc,
        .idle_timeout_s = EXPORT_TIMEOUT_SECONDS,
    };
    http_reply reply;
    e->export_deadline = monotonic_seconds() + EXPORT_TIMEOUT_SECONDS;
    bool ok = http_send(&request, &reply, err) && http_check_status(&reply, err) &&
              (!s->is_grpc || check_grpc_status(&reply, err));
    http_reply_free(&reply);
    return ok;
}

static void write_body(buffer *body, const otlp_settings *s, const span_batch *batch)
{
    if (s->is_grpc)
        memset(buffer_extend(body, GRPC_PREFIX_BYTES), 0, GRPC_PREFIX_BYTES);
    otlp_write_export(body, &s->resource, buffer_span(&batch->bytes));
    if (s->is_grpc)
        memcpy(body->data + 1, &(uint32_t){htonl((uint32_t)(body->length - GRPC_PREFIX_BYTES))},
               sizeof(uint32_t));
}

/* ---- The thread ---- */

static bool is_closing_locked(const span_exporter *e)
{
    return isfinite(e->close_deadline);
}

/* Waits for that long, unless the exporter closes or the queue reaches `enough_bytes`. */
static void wait_locked(span_exporter *e, double seconds, size_t enough_bytes)
{
    double end = monotonic_seconds() + seconds;
    while (!is_closing_locked(e) && e->queue.bytes.length < enough_bytes &&
           cond_wait_seconds(&e->changed, &e->lock, MAX(end - monotonic_seconds(), 0)))
        ;
}

static bool wait_to_retry(span_exporter *e, int n_attempts)
{
    pthread_mutex_lock(&e->lock);
    wait_locked(e, RETRY_SECONDS * n_attempts, SIZE_MAX);
    bool may_retry = !is_closing_locked(e);
    pthread_mutex_unlock(&e->lock);
    return may_retry;
}

static void export_batch(span_exporter *e, const span_batch *batch)
{
    buffer body = {0};
    write_body(&body, &e->settings, batch);
    for (int n_attempts = 1; !post(e, buffer_span(&body), &e->loss_cause); n_attempts++) {
        if (n_attempts == MAX_ATTEMPTS || !wait_to_retry(e, n_attempts)) {
            e->n_lost += batch->n_spans;
            break;
        }
    }
    buffer_free(&body);
}

static void warn_of_losses(span_exporter *e)
{
    if (e->n_lost == 0)
        return;
    log_warning("%zu span%s did not reach --otlp-traces-endpoint: %s", e->n_lost, e->n_lost == 1 ? "" : "s",
                e->loss_cause.message);
    e->n_lost = 0;
    e->warned_at = monotonic_seconds();
}

/* Waits until a batch is due. It is empty once the exporter is closing and has sent everything. */
static span_batch take_batch(span_exporter *e)
{
    pthread_mutex_lock(&e->lock);
    while (e->queue.n_spans == 0 && !is_closing_locked(e))
        pthread_cond_wait(&e->changed, &e->lock);
    wait_locked(e, e->settings.delay_seconds, EARLY_EXPORT_BYTES);
    span_batch batch = e->queue;
    e->queue = (span_batch){0};
    if (e->n_dropped > 0)
        fail(&e->loss_cause, "the collector is too slow, so the queue overflowed");
    e->n_lost += e->n_dropped;
    e->n_dropped = 0;
    pthread_mutex_unlock(&e->lock);
    return batch;
}

static void *run_exports(void *argument)
{
    span_exporter *e = argument;
    work_monitor_set_current(&e->monitor);
    for (span_batch batch; (batch = take_batch(e)).n_spans > 0; buffer_free(&batch.bytes)) {
        export_batch(e, &batch);
        if (monotonic_seconds() - e->warned_at >= SECONDS_BETWEEN_WARNINGS)
            warn_of_losses(e);
    }
    warn_of_losses(e);
    return NULL;
}

/* ---- The HTTP thread ---- */

span_exporter *span_exporter_open(const char *endpoint, error *err)
{
    span_exporter *e = xmalloc(sizeof *e);
    *e = (span_exporter){
        .monitor = {.checkpoint = check_deadlines},
        .warned_at = -INFINITY,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .close_deadline = INFINITY,
    };
    if (otlp_settings_read(&e->settings, endpoint, err) &&
        (http_load_library(err) || error_prefix(err, "--otlp-traces-endpoint")))
        return e;
    span_exporter_close(e);
    return NULL;
}

void span_exporter_close(span_exporter *e)
{
    if (!e)
        return;
    pthread_mutex_lock(&e->lock);
    e->close_deadline = monotonic_seconds() + CLOSE_TIMEOUT_SECONDS;
    pthread_cond_signal(&e->changed);
    pthread_mutex_unlock(&e->lock);
    if (e->has_thread)
        pthread_join(e->thread, NULL);
    buffer_free(&e->queue.bytes);
    otlp_settings_free(&e->settings);
    pthread_cond_destroy(&e->changed);
    pthread_mutex_destroy(&e->lock);
    free(e);
}

trace_sampler span_exporter_sampler(const span_exporter *e)
{
    return e->settings.sampler;
}

void span_exporter_add(span_exporter *e, const otlp_span *s)
{
    /* If the system has no room for the thread now, the next span tries again. */
    e->has_thread = e->has_thread || pthread_create(&e->thread, NULL, run_exports, e) == 0;
    pthread_mutex_lock(&e->lock);
    if (e->queue.bytes.length < MAX_QUEUED_BYTES) {
        otlp_write_span(&e->queue.bytes, s);
        e->queue.n_spans++;
    } else {
        e->n_dropped++;
    }
    if (e->queue.n_spans == 1 || e->queue.bytes.length >= EARLY_EXPORT_BYTES)
        pthread_cond_signal(&e->changed);
    pthread_mutex_unlock(&e->lock);
}
