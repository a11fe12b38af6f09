/* Anthropic's /v1/messages, as Claude Code uses it. */
#pragma once

#include "server/request/generation_request.h"

bool anthropic_read_request(generation_request *gen, json_object *body, api_error *why);
/* Reads only the fields that decide the prompt, for count_tokens. */
bool anthropic_read_prompt(generation_request *gen, json_object *body, api_error *why);
