/* Estimates the host memory that a request takes once it has been parsed: in the engine, in the server and as
 * the text of its reply. The estimates err on the high side. */
#pragma once

#include "server/request/generation_request.h"

/* All that is known before generation starts: the sequences, and what the reply says about the prompts.
 * Images are counted as they are decoded, and output as it is generated. */
size_t estimate_request_bytes(const generation_request *gen);

/* For the new output in one of the engine's events. */
typedef struct {
    size_t until_sent; /* a stream frees this much once the output has been sent */
    size_t until_end;
} output_bytes;

output_bytes estimate_output_bytes(const generation_request *gen, const glim_event *event);

/* Roughly the length of the JSON for the choices' unsent output, or of the reply to a request without
 * choices, as a measure of the work of writing it. */
size_t estimate_unsent_json_bytes(const generation_request *gen);
