#include "engine/request/output_text.h"

#include <stdlib.h>
#include <string.h>

void output_text_init(output_text *text, const tokenizer *t, const glim_request *asked)
{
    *text = (output_text){
        .decoder = {.tokenizer = t, .skip_special = asked->skip_special_tokens},
        .stops = xcalloc(asked->n_stop, sizeof *text->stops),
        .n_stops = asked->n_stop,
        .includes_stop = asked->include_stop_str_in_output,
    };
    for (size_t i = 0; i < asked->n_stop; i++)
        buffer_append(&text->stops[i], asked->stop[i].data, asked->stop[i].length);
}

void output_text_destroy(output_text *text)
{
    for (size_t i = 0; i < text->n_stops; i++)
        buffer_free(&text->stops[i]);
    free(text->stops);
    buffer_free(&text->unsent);
}

static void forget_taken(output_text *text)
{
    if (text->n_taken == 0)
        return;
    size_t n_left = text->unsent.length - text->n_taken;
    memmove(text->unsent.data, text->unsent.data + text->n_taken, n_left);
    buffer_truncate(&text->unsent, n_left);
    text->n_taken = 0;
}

/* Of the stop strings that reach beyond the first n_old bytes, the one that starts first ends the text.
 * None starts in text that was taken, so the unsent part is all there is to search. */
static void find_stop(output_text *text, size_t n_old)
{
    span unsent = buffer_span(&text->unsent);
    size_t start = unsent.length;
    for (const buffer *stop = text->stops; stop < text->stops + text->n_stops; stop++) {
        size_t from = n_old - MIN(n_old, stop->length - 1);
        const char *match = memmem(unsent.data + from, unsent.length - from, stop->data, stop->length);
        if (match && (size_t)(match - unsent.data) < start) {
            start = (size_t)(match - unsent.data);
            text->stop_found = (glim_text){stop->data, stop->length};
        }
    }
    if (start < unsent.length) {
        buffer_truncate(&text->unsent, start + (text->includes_stop ? text->stop_found.length : 0));
        text->has_ended = true;
    }
}

int32_t output_text_push(output_text *text, int32_t id, bool may_stop)
{
    if (!text->decoder.tokenizer)
        return 0;
    forget_taken(text);
    size_t n_old = text->unsent.length;
    detokenizer_push(&text->decoder, id, &text->unsent);
    int32_t n_added = (int32_t)(text->unsent.length - n_old);
    if (may_stop)
        find_stop(text, n_old);
    return n_added;
}

void output_text_end(output_text *text)
{
    if (text->decoder.tokenizer && !text->has_ended)
        detokenizer_finish(&text->decoder, &text->unsent);
    text->has_ended = true;
}

static bool begins_a_stop(const output_text *text, const char *tail, size_t length)
{
    for (size_t i = 0; i < text->n_stops; i++)
        if (length < text->stops[i].length && memcmp(tail, text->stops[i].data, length) == 0)
            return true;
    return false;
}

glim_text output_text_take(output_text *text)
{
    forget_taken(text);
    span unsent = buffer_span(&text->unsent);
    size_t end = text->has_ended ? unsent.length : 0;
    while (end < unsent.length && !begins_a_stop(text, unsent.data + end, unsent.length - end))
        end++;
    text->n_taken = end;
    return (glim_text){unsent.data, end};
}
