/* Anthropic's /v1/messages, as Claude Code uses it. */
#pragma once

#include "server/job.h"

bool anthropic_read_request(job *j, json_object *body, refusal *why);
/* Only what decides the prompt. */
bool anthropic_read_prompt(job *j, json_object *body, refusal *why);
