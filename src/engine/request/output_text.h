/* Detokenises one request's output as its tokens arrive. It finds stop strings, and holds back text that may
 * turn out to start one. */
#pragma once

#include "base/common.h"
#include "glim.h"
#include "text/detokenizer.h"

typedef struct {
    detokenizer decoder;
    buffer *stops;
    size_t n_stops;
    bool includes_stop;
    glim_text stop_found; /* empty until a stop string has been found */
    buffer unsent;
    size_t n_taken; /* bytes at the start of `unsent` that output_text_take() has handed out */
    bool has_ended;
} output_text;

/* Copies the stop strings, which are UTF-8 and not empty. With a null tokenizer there is never any text. */
void output_text_init(output_text *text, const tokenizer *t, const glim_request *asked);
void output_text_destroy(output_text *text);

/* Returns how many bytes of text the token completes. If may_stop and it completes a stop string, the text is
 * cut there and has_ended is set. */
int32_t output_text_push(output_text *text, int32_t id, bool may_stop);
/* No token will follow, so nothing is held back any more. */
void output_text_end(output_text *text);
/* The text that can no longer be part of a stop string, since the last call. It is valid until the next call
 * of any of these functions. */
glim_text output_text_take(output_text *text);
