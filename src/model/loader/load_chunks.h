/* Loading divides the weights' allocation into chunks of about 2 MB, which threads can read independently. */
#pragma once

#include "model/loader/tensors.h"

typedef enum { LOAD_ROWS, LOAD_SCALES, LOAD_KV_B_HEAD } load_chunk_kind;

typedef struct {
    load_chunk_kind kind;
    const model_tensor *tensor;
    const stored_matrix *stored;
    int32_t first_row, n_rows; /* counted in the device's copy of this part of the tensor */
    size_t at, n_bytes;        /* in the allocation */
} load_chunk;

typedef struct {
    load_chunk *items; /* in order of their offsets; release the array with free() */
    size_t count, capacity;
} load_chunk_list;

/* Appends the chunks of a tensor that has been given its offsets. */
void load_chunks_add_tensor(load_chunk_list *chunks, const model_tensor *t, const mla_config *mla);
/* Whether the chunk is quantised rows, which are read in file order and must then be repacked. */
bool load_chunk_needs_repacking(const load_chunk *chunk);
/* Writes the chunk's n_bytes. Apart from any repacking, they are as the device is to hold them. */
bool load_chunk_read(const load_chunk *chunk, const mla_config *mla, void *out, error *err);
