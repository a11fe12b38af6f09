/* Gives each request an id, and logs one line when it has ended. HTTP thread only. */
#pragma once

#include "server/http/client.h"
#include "server/request/generation_request.h"

enum { MAX_REQUEST_ID_BYTES = 256, MAX_LOGGED_PATH_BYTES = 256 };

/* What the log says of a request. It is a copy, since evhttp frees the request once the reply is sent. */
typedef struct {
    char id[MAX_REQUEST_ID_BYTES + 1]; /* in visible ASCII, without spaces */
    char path[MAX_LOGGED_PATH_BYTES + 1];
    const char *method;
    peer_address peer;
    bool is_logged;
} access_entry;

/* Takes the id from X-Request-Id, or makes one, and adds it to the reply's headers. `path` is without
 * --root-path. */
access_entry access_log_begin(struct evhttp_request *request, const char *path,
                              const server_options *options);

/* For a request that was answered at once. */
void access_log_status(const access_entry *entry, int status);

typedef struct {
    const api_error *failure; /* its status is 0 if there was none */
    bool is_abandoned;
    usage used;
    double seconds;
    glim_request_id engine_id; /* of the first choice; 0 if the request never reached the engine */
} request_outcome;

void access_log_outcome(const access_entry *entry, const request_outcome *outcome);
