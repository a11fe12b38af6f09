/* The table of routes, and the checks that a request must pass before its route runs. HTTP thread only. */
#pragma once

#include "server/request/http_request_state.h"

/* Answers the request at once, or adds it to the active requests. `s` is its port's service. */
void route_request(active_requests *set, const service *s, connection *from, struct evhttp_request *request);

/* Answers with this error, in the dialect of the request's route. It needs no model. */
void route_refuse(const server_options *options, struct evhttp_request *request, const api_error *why);
