/* kv_transfer_params, which a router passes from a prefill server's reply to a decode server's request. To
 * the router it is opaque. */
#pragma once

#include "server/request/generation_request.h"

/* Checks the field, and claims any tickets in it. It comes before anything else can refuse the request, so
 * that a refusal frees the prefill server's state. */
bool kv_transfer_params_claim(generation_request *gen, json_object *body, api_error *why);
/* This comes after the dialect has read the request. With do_remote_decode, the request then only prefills.
 */
bool kv_transfer_params_read(generation_request *gen, json_object *body, api_error *why);
/* When the request ends, this releases the state of the tickets that were not fetched. */
void kv_transfer_params_release(const generation_request *gen);
/* Adds the field to a whole reply, if the request asked for it. */
void kv_transfer_params_write(buffer *out, const generation_request *gen);
