/* The vision tower, with its activations and a cache of what it made of recent pictures. As with the network,
 * calls only queue operations, and one thread at a time makes them. */
#pragma once

#include "model/picture.h"
#include "model/weights.h"

typedef struct tower tower;

/* For pictures of up to max_tokens. Borrows its arguments, and allocates nothing on the device. */
tower *tower_create(const tower_config *config, const tower_weights *weights, dispatcher *ops,
                    int32_t max_tokens);
/* Accepts null. */
void tower_free(tower *t);

/* Issues the operations of every size of picture to a dispatcher that is planning. */
void tower_plan(tower *t);
/* What tower_allocate() takes on the device. */
size_t tower_bytes(const tower *t);
bool tower_allocate(tower *t, error *err);

/* Some of a picture's tokens, as rows of a batch. */
typedef struct {
    const picture *of;
    int32_t first_token, n_tokens, first_row;
} picture_rows;

/* Overwrites those rows of what `text` embedded, encoding the picture unless it is cached. That of the
 * previous call always is, and so needs no pixels. */
void tower_embed(tower *t, picture_rows rows, const embed_args *text);
uint64_t tower_count_encoded(const tower *t);
