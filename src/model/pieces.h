/* Loading cuts the weights' allocation into pieces, each of which any thread can read on its own. */
#pragma once

#include "model/tensors.h"

typedef enum { PIECE_ROWS, PIECE_SCALES, PIECE_HEAD } piece_kind;

typedef struct {
    piece_kind kind;
    const model_tensor *tensor;
    const stored_matrix *stored;
    int32_t first_row, n_rows; /* of its part on the device */
    size_t at, n_bytes;        /* in the allocation */
} piece;

typedef struct {
    piece *items; /* in the order of their places. Release them with free() */
    size_t count, capacity;
} piece_list;

/* Appends the pieces of a placed tensor. */
void cut_tensor(piece_list *pieces, const model_tensor *t, const mla_config *mla);
/* Whether it is quantised rows, which are read in file order. */
bool piece_needs_reordering(const piece *p);
/* Writes n_bytes, which are otherwise as the device holds them. */
bool read_piece(const piece *p, const mla_config *mla, void *out, error *err);
