/* One file of tensors, in safetensors or GGUF. Its header is untrusted input, and is checked as it is read.
 */
#pragma once

#include "base/json.h"
#include "weights/formats.h"

enum { MAX_TENSOR_RANK = 8, MAX_GGUF_RANK = 4 };

typedef enum {
    STORED_BF16,
    STORED_F32,
    STORED_E4M3,
    STORED_F16,
    STORED_U8, /* or F8_E8M0, since the exponents of the MX formats are stored as either */
    STORED_I8,
    STORED_I32,
    STORED_I64,
    STORED_GGUF, /* rows of GGUF's blocks, or of its F16 */
    STORED_OTHER,
} stored_type;

/* The outermost size comes first, whichever kind of file the tensor is from. */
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
    weight_format format;  /* with STORED_GGUF */
    const char *type_name; /* as the file's format spells it */
    tensor_shape shape;
    int64_t offset, n_bytes; /* in the file */
} stored_tensor;

struct shard {
    char *path;
    int file;
    int64_t n_bytes;
    stored_tensor *tensors; /* in file order */
    size_t n_tensors;
    json_object *metadata; /* of a GGUF file, by key; else null */
};

/* These read the header alone, in memory bounded by its length. Errors name the path. */
shard *shard_open(const char *path, error *err);
/* The tokenizer's long lists are left out of the metadata unless they are asked for. */
shard *shard_open_gguf(const char *path, bool keeps_vocabulary, error *err);
void shard_close(shard *s);

/* Reads n_bytes of a tensor, from its byte `first`. Any number of threads may read at once. */
bool stored_read(const stored_tensor *tensor, int64_t first, size_t n_bytes, void *out, error *err);

/* Reads `count` values of a BF16, F16 or F32 tensor, and widens them to F32. */
bool stored_read_floats(const stored_tensor *tensor, int64_t first, size_t count, float *out, error *err);

/* ---- For the readers of headers ---- */

/* Opens the file, and reads nothing. Null on failure. */
shard *shard_create(const char *path, error *err);
bool shard_read(const shard *s, int64_t offset, size_t n_bytes, void *out, error *err);
/* Fails if the file's first 8 bytes are those of a Git LFS pointer. */
bool shard_refuse_pointer(const void *start, error *err);
/* Puts the tensors in file order, and fails if two overlap. */
bool shard_order_tensors(shard *s, error *err);
