#include "text/detokenizer.h"

#include "base/utf8.h"

static void push_byte(detokenizer *d, char byte, buffer *out)
{
    d->pending[d->n_pending++] = byte;
    size_t used = 0;
    int32_t character = utf8_next((span){d->pending, d->n_pending}, &used);
    if (character == UTF8_INCOMPLETE)
        return;
    utf8_append(out, character == UTF8_INVALID ? UTF8_REPLACEMENT : character);
    /* A byte that breaks off one character may start the next. */
    bool is_unused = used < d->n_pending;
    d->n_pending = 0;
    if (is_unused)
        push_byte(d, byte, out);
}

void detokenizer_push(detokenizer *d, int32_t id, buffer *out)
{
    if (d->skip_special && tokenizer_is_special(d->tokenizer, id))
        return;
    span bytes = tokenizer_bytes(d->tokenizer, id);
    for (size_t i = 0; i < bytes.length; i++)
        push_byte(d, bytes.data[i], out);
}

void detokenizer_finish(detokenizer *d, buffer *out)
{
    if (d->n_pending > 0)
        utf8_append(out, UTF8_REPLACEMENT);
    d->n_pending = 0;
}

void detokenize(const tokenizer *t, const token_list *ids, buffer *out)
{
    detokenizer d = {.tokenizer = t};
    for (size_t i = 0; i < ids->count; i++)
        detokenizer_push(&d, ids->ids[i], out);
    detokenizer_finish(&d, out);
}
