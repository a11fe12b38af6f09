/* kv_transfer_params, which a router passes from a prefill server's reply to a decode server's request. To
 * the router it is opaque. */
#pragma once

#include "server/job.h"

/* After the dialect has read the job. With do_remote_decode, the job then only reads its prompts. */
bool handovers_read(job *j, json_object *body, refusal *why);
/* Adds the field to a whole reply, if the request asked for it. */
void handovers_write(buffer *out, const job *j);
