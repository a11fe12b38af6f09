/* The routes, and the checks that a request passes on its way to one. HTTP thread only. */
#pragma once

#include "server/exchange.h"

/* Answers the request, or hands it to an exchange. Without room, only the first can happen. Unless
 * `closed` is null, that is every request's answer. */
void route_request(exchange_set *set, struct evhttp_request *request, bool has_room, const refusal *closed);
