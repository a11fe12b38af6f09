/* OpenAI's /v1/responses, as Codex uses it: nothing is stored, and each request brings the whole history. */
#pragma once

#include "server/job.h"

/* The model knows a tool in a namespace by the two names, joined by this. */
#define NAMESPACE_SEPARATOR "__"

bool responses_read_request(job *j, json_object *body, refusal *why);
