/* One safetensors file: a header, of which nothing is believed until checked, and the bytes behind it. */
#pragma once

#include "base/common.h"
#include "base/error.h"

enum { MAX_TENSOR_RANK = 8 };

typedef enum { STORED_BF16, STORED_F32, STORED_E4M3, STORED_OTHER } stored_type;

typedef struct {
    int32_t rank;
    int64_t sizes[MAX_TENSOR_RANK];
} tensor_shape;

typedef struct shard shard;

/* Its bytes lie within its file, overlap no other tensor's, and are as many as its type and shape take. */
typedef struct {
    char *name;
    const shard *shard;
    stored_type type;
    const char *type_name; /* as the file spells it */
    tensor_shape shape;
    int64_t offset, n_bytes; /* in the file */
} stored_tensor;

struct shard {
    char *path;
    int file;
    stored_tensor *tensors; /* in file order */
    size_t n_tensors;
};

/* Reads the header alone, in memory bounded by its length. Errors name the path. */
shard *shard_open(const char *path, error *err);
void shard_close(shard *s);

/* Reads n_bytes of a tensor, from its byte `first`. Any number of threads may read at once. */
bool stored_read(const stored_tensor *tensor, int64_t first, size_t n_bytes, void *out, error *err);

/* The same for `count` values of a BF16 or F32 tensor, widened to F32. */
bool stored_read_floats(const stored_tensor *tensor, int64_t first, size_t count, float *out, error *err);
