/* One request's text as its tokens arrive: finds stop strings, and holds back what may become one. */
#pragma once

#include "base/common.h"
#include "glim.h"
#include "text/detokenizer.h"

typedef struct {
    detokenizer decoder;
    buffer *stops;
    size_t n_stops;
    bool includes_stop;
    glim_text stop_found; /* empty until one is */
    buffer unsent;
    size_t n_taken; /* bytes at the start of `unsent` that output_text_take() has handed out */
    bool has_ended;
} output_text;

/* Copies the stop strings, which are UTF-8 and not empty. With a null tokenizer there is never any text. */
void output_text_init(output_text *text, const tokenizer *t, const glim_request *asked);
void output_text_destroy(output_text *text);

/* Returns true if may_stop and the token completes a stop string, where the text then ends. */
bool output_text_push(output_text *text, int32_t id, bool may_stop);
/* No token will follow, so nothing is held back any more. */
void output_text_end(output_text *text);
/* What has become certain since the last call. Valid until the next call of any of these. */
glim_text output_text_take(output_text *text);
