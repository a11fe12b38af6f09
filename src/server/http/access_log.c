#include "server/http/access_log.h"

#include "base/common.h"
#include "base/log.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* The status that nginx logs for a client that left before its reply. */
enum { STATUS_CLIENT_CLOSED = 499 };

static const char id_header[] = "X-Request-Id";

/* The id goes into a header and into the log, so every byte that could end a field there is percent-encoded.
 */
static void copy_id(char *id, const char *given)
{
    size_t length = 0;
    for (const unsigned char *c = (const unsigned char *)given; *c; c++) {
        bool is_plain = *c > ' ' && *c <= '~';
        if (length + (is_plain ? 1 : 3) > MAX_REQUEST_ID_BYTES)
            break;
        length += (size_t)snprintf(id + length, sizeof "%FF", is_plain ? "%c" : "%%%02X", *c);
    }
}

/* `list` has commas, and perhaps spaces, between its paths. */
static bool is_listed(const char *list, const char *path)
{
    for (const char *rest = list; rest && *(rest += strspn(rest, ", "));) {
        span item = {rest, strcspn(rest, ", ")};
        if (span_equal(item, span_of(path)))
            return true;
        rest += item.length;
    }
    return false;
}

static const char *method_of(struct evhttp_request *request)
{
    static const char *const names[] = {"GET",     "POST",  "HEAD",    "PUT",  "DELETE",
                                        "OPTIONS", "TRACE", "CONNECT", "PATCH"};
    return names[__builtin_ctz(evhttp_request_get_command(request))];
}

access_entry access_log_begin(struct evhttp_request *request, const char *path, const server_options *options)
{
    access_entry entry = {
        .method = method_of(request),
        .peer = client_address(request),
        .is_logged = !options->disable_access_log && !is_listed(options->unlogged_paths, path),
    };
    snprintf(entry.path, sizeof entry.path, "%s", path);
    const char *given = evhttp_find_header(evhttp_request_get_input_headers(request), id_header);
    if (given && *given) {
        copy_id(entry.id, given);
    } else {
        uint64_t bits[2];
        os_random_bytes(bits, sizeof bits);
        snprintf(entry.id, sizeof entry.id, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
    }
    if (!options->disable_request_id_headers)
        evhttp_add_header(evhttp_request_get_output_headers(request), id_header, entry.id);
    return entry;
}

/* `result` is how the message ends. Without an outcome, the line has no counts. */
static void write_line(const access_entry *entry, int status, const char *result,
                       const request_outcome *outcome)
{
    const size_t N_COMMON_FIELDS = 5;
    request_outcome known = outcome ? *outcome : (request_outcome){0};
    const log_field fields[] = {
        {"request_id", .text = entry->id},
        {"client", .text = entry->peer.text},
        {"method", .text = entry->method},
        {"path", .text = entry->path},
        {"status", .number = status},
        {"prompt_tokens", .number = (double)known.used.prompt_tokens},
        {"completion_tokens", .number = (double)known.used.completion_tokens},
        {"cached_tokens", .number = (double)known.used.cached_tokens},
        {"seconds", .number = known.seconds},
        {"engine_request", .number = (double)known.engine_id},
    };
    size_t n_fields = outcome ? COUNT_OF(fields) - (known.engine_id == 0) : N_COMMON_FIELDS;
    log_info_with_fields(fields, n_fields, "[%s] %s %s %s %s", entry->id, entry->peer.text, entry->method,
                         entry->path, result);
}

void access_log_status(const access_entry *entry, int status)
{
    if (!entry->is_logged)
        return;
    char result[16];
    snprintf(result, sizeof result, "%d", status);
    write_line(entry, status, result, NULL);
}

void access_log_outcome(const access_entry *entry, const request_outcome *outcome)
{
    if (!entry->is_logged)
        return;
    const api_error *failure = outcome->failure;
    int status = failure->status ? failure->status : outcome->is_abandoned ? STATUS_CLIENT_CLOSED : HTTP_OK;
    buffer result = {0};
    /* The message for a bad request may quote the request, so the log names only the field. */
    if (status == HTTP_BADREQUEST)
        buffer_printf(&result, "400%s%s", failure->param ? ", for " : "",
                      failure->param ? failure->param : "");
    else if (failure->status)
        buffer_printf(&result, "%d: %s", status, failure->cause.message);
    else
        buffer_printf(&result, "%s: %zu prompt tokens, %zu generated, %zu cached, %.3f s",
                      outcome->is_abandoned ? "abandoned" : "200", outcome->used.prompt_tokens,
                      outcome->used.completion_tokens, outcome->used.cached_tokens, outcome->seconds);
    /* The engine's own lines, such as those about preemption, name a request by this number. */
    if (outcome->engine_id)
        buffer_printf(&result, " (request %" PRIu64 ")", outcome->engine_id);
    write_line(entry, status, result.data, outcome);
    buffer_free(&result);
}
