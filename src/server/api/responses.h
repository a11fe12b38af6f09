/* OpenAI's /v1/responses, as Codex uses it: nothing is stored, and each request brings the whole history. */
#pragma once

#include "server/api/chat_request.h"

bool responses_read_request(generation_request *gen, json_object *body, api_error *why);

/* Reads one item of the request's `input`. */
item_reader responses_read_item;
