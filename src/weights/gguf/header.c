/* Parses and checks a GGUF header. Every count and length is checked against the size of the file
 * before anything is allocated for it. */
#include "weights/shard.h"

#include <inttypes.h>
#include <stdlib.h>

/* GLM's header has 10 MB and 630,000 values, nearly all of them its tokenizer's. */
enum { MAX_HEADER_BYTES = 64 << 20, MAX_VALUES = 1 << 21, MAX_TENSORS = 1 << 16, MAX_NAME_BYTES = 1 << 10 };
enum { MAX_ARRAY_DEPTH = 4, DEFAULT_ALIGNMENT = 32, READ_AHEAD_BYTES = 1 << 18 };
enum { MIN_ENTRY_BYTES = 8 + 4 + 1, MIN_TENSOR_BYTES = 8 + 4 + 4 + 8 };

typedef enum {
    VALUE_U8,
    VALUE_I8,
    VALUE_U16,
    VALUE_I16,
    VALUE_U32,
    VALUE_I32,
    VALUE_F32,
    VALUE_BOOL,
    VALUE_STRING,
    VALUE_ARRAY,
    VALUE_U64,
    VALUE_I64,
    VALUE_F64,
    N_VALUE_TYPES,
} value_type;

/* The fewest bytes of a string or an array, and the bytes of any other value. */
static const size_t value_bytes[N_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

/* ggml's types by their numbers, with the values and bytes of a block. glim runs those that the table in
 * formats.h lists, and refuses another only if the model needs the tensor. */
static const struct {
    const char *name;
    int32_t block_values, block_bytes;
} tensor_types[] = {
    [0] = {"F32", 1, 4},         [1] = {"F16", 1, 2},         [2] = {"Q4_0", 32, 18},
    [3] = {"Q4_1", 32, 20},      [6] = {"Q5_0", 32, 22},      [7] = {"Q5_1", 32, 24},
    [8] = {"Q8_0", 32, 34},      [9] = {"Q8_1", 32, 36},      [10] = {"Q2_K", 256, 84},
    [11] = {"Q3_K", 256, 110},   [12] = {"Q4_K", 256, 144},   [13] = {"Q5_K", 256, 176},
    [14] = {"Q6_K", 256, 210},   [15] = {"Q8_K", 256, 292},   [16] = {"IQ2_XXS", 256, 66},
    [17] = {"IQ2_XS", 256, 74},  [18] = {"IQ3_XXS", 256, 98}, [19] = {"IQ1_S", 256, 50},
    [20] = {"IQ4_NL", 32, 18},   [21] = {"IQ3_S", 256, 110},  [22] = {"IQ2_S", 256, 82},
    [23] = {"IQ4_XS", 256, 136}, [24] = {"I8", 1, 1},         [25] = {"I16", 1, 2},
    [26] = {"I32", 1, 4},        [27] = {"I64", 1, 8},        [28] = {"F64", 1, 8},
    [29] = {"IQ1_M", 256, 56},   [30] = {"BF16", 1, 2},       [34] = {"TQ1_0", 256, 54},
    [35] = {"TQ2_0", 256, 66},   [39] = {"MXFP4", 32, 17},    [40] = {"NVFP4", 64, 36},
    [41] = {"Q1_0", 128, 18},    [42] = {"Q2_0", 64, 18},     [43] = {"F8_E4M3", 1, 1},
};
enum { GGML_F32 = 0, GGML_BF16 = 30 };

typedef struct {
    shard *shard;
    char *bytes; /* [n_held]: the start of the file */
    size_t n_held, at;
    size_t n_values;
    error *err;
} reader;

/* ---- Bytes ---- */

static uint64_t bytes_left(const reader *r)
{
    return (uint64_t)r->shard->n_bytes - r->at;
}

/* The next bytes, valid until the next call. Null on failure. */
static const char *take(reader *r, uint64_t n_bytes)
{
    if (n_bytes > bytes_left(r)) {
        fail(r->err, "truncated or damaged: %" PRIu64 " bytes are due at byte %zu, of %" PRId64, n_bytes,
             r->at, r->shard->n_bytes);
        return NULL;
    }
    size_t end = r->at + n_bytes;
    if (end > MAX_HEADER_BYTES) {
        fail(r->err, "the header is longer than the limit of %d bytes", MAX_HEADER_BYTES);
        return NULL;
    }
    if (end > r->n_held) {
        size_t n_wanted = MIN(MAX(end, 2 * r->n_held) + READ_AHEAD_BYTES, (size_t)r->shard->n_bytes);
        r->bytes = xrealloc(r->bytes, n_wanted, 1);
        if (!shard_read(r->shard, (int64_t)r->n_held, n_wanted - r->n_held, r->bytes + r->n_held, r->err))
            return NULL;
        r->n_held = n_wanted;
    }
    r->at = end;
    return r->bytes + end - n_bytes;
}

/* Little-endian, like every host that glim runs on. */
static bool take_number(reader *r, size_t n_bytes, uint64_t *out)
{
    const char *bytes = take(r, n_bytes);
    *out = 0;
    if (bytes)
        memcpy(out, bytes, n_bytes);
    return bytes != NULL;
}

static bool take_count(reader *r, const char *what, size_t min_item_bytes, size_t limit, uint64_t *count)
{
    if (!take_number(r, 8, count))
        return false;
    if (*count > bytes_left(r) / min_item_bytes)
        return fail(r->err,
                    "truncated or damaged: it declares %" PRIu64 " %s, but only %" PRIu64 " bytes follow",
                    *count, what, bytes_left(r));
    return *count <= limit ||
           fail(r->err, "its %" PRIu64 " %s are above the limit of %zu", *count, what, limit);
}

static bool take_string(reader *r, span *out)
{
    uint64_t length = 0;
    const char *bytes = take_number(r, 8, &length) ? take(r, length) : NULL;
    *out = (span){bytes, length};
    return bytes != NULL;
}

/* Null on failure. The caller frees it. */
static char *take_name(reader *r)
{
    span name;
    if (!take_string(r, &name))
        return NULL;
    if (name.length == 0 || name.length > MAX_NAME_BYTES || memchr(name.data, '\0', name.length)) {
        fail(r->err, "damaged: the %zu bytes before byte %zu are not a name", name.length, r->at);
        return NULL;
    }
    char *copy = xcalloc(name.length + 1, 1);
    return memcpy(copy, name.data, name.length);
}

/* ---- Metadata ---- */

static json_object *new_scalar(value_type type, uint64_t bits)
{
    double wide;
    memcpy(&wide, &bits, sizeof wide);
    switch (type) {
    case VALUE_I8:
        return json_object_new_int64((int8_t)bits);
    case VALUE_I16:
        return json_object_new_int64((int16_t)bits);
    case VALUE_I32:
        return json_object_new_int64((int32_t)bits);
    case VALUE_U64:
        return json_object_new_int64((int64_t)MIN(bits, INT64_MAX));
    case VALUE_F32:
        return json_object_new_double(float_from_bits((uint32_t)bits));
    case VALUE_F64:
        return json_object_new_double(wide);
    case VALUE_BOOL:
        return json_object_new_boolean(bits != 0);
    default:
        return json_object_new_int64((int64_t)bits);
    }
}

static bool take_type(reader *r, value_type *type)
{
    uint64_t number = 0;
    if (!take_number(r, 4, &number))
        return false;
    if (number >= N_VALUE_TYPES)
        return fail(r->err, "damaged: %" PRIu64 " is no type of value", number);
    *type = (value_type)number;
    return true;
}

static bool take_value(reader *r, value_type type, int depth, json_object **out);

static bool take_array(reader *r, int depth, json_object **out)
{
    value_type type = VALUE_U8;
    uint64_t count = 0;
    if (depth == MAX_ARRAY_DEPTH)
        return fail(r->err, "its arrays nest more than %d deep", MAX_ARRAY_DEPTH);
    if (!take_type(r, &type) || !take_count(r, "items", value_bytes[type], MAX_VALUES, &count))
        return false;
    if (out)
        *out = json_object_new_array_ext(1);
    for (uint64_t i = 0; i < count; i++) {
        json_object *item = NULL;
        bool ok = take_value(r, type, depth + 1, out ? &item : NULL);
        if (out)
            json_object_array_add(*out, item);
        if (!ok)
            return false;
    }
    return true;
}

/* Skips the value if `out` is null. Otherwise the caller owns *out, even after a failure. */
static bool take_value(reader *r, value_type type, int depth, json_object **out)
{
    if (++r->n_values > MAX_VALUES)
        return fail(r->err, "the header has more than %d values", MAX_VALUES);
    if (type == VALUE_ARRAY)
        return take_array(r, depth, out);
    span text = {0};
    uint64_t bits = 0;
    if (type == VALUE_STRING ? !take_string(r, &text) : !take_number(r, value_bytes[type], &bits))
        return false;
    if (out)
        *out = type == VALUE_STRING ? json_object_new_string_len(text.data, (int)text.length)
                                    : new_scalar(type, bits);
    return true;
}

static bool take_entry(reader *r, const char *key, bool keeps_vocabulary)
{
    json_object *metadata = r->shard->metadata, *value = NULL;
    value_type type = VALUE_U8;
    if (json_object_object_get_ex(metadata, key, NULL))
        return fail(r->err, "it is given twice");
    if (!take_type(r, &type))
        return false;
    bool is_vocabulary = type == VALUE_ARRAY && strncmp(key, "tokenizer.", strlen("tokenizer.")) == 0;
    bool ok = take_value(r, type, 0, is_vocabulary && !keeps_vocabulary ? NULL : &value);
    json_object_object_add(metadata, key, value);
    return ok;
}

static bool take_metadata(reader *r, uint64_t n_entries, bool keeps_vocabulary)
{
    r->shard->metadata = json_object_new_object();
    bool ok = true;
    for (uint64_t i = 0; ok && i < n_entries; i++) {
        char *key = take_name(r);
        ok = key && (take_entry(r, key, keeps_vocabulary) || error_prefix(r->err, "key %.200s", key));
        free(key);
    }
    return ok;
}

/* ---- Tensors ---- */

/* The file lists the innermost size first. */
static bool take_shape(reader *r, tensor_shape *shape, int64_t *n_values)
{
    uint64_t rank = 0, size = 0;
    if (!take_number(r, 4, &rank))
        return false;
    if (rank < 1 || rank > MAX_GGUF_RANK)
        return fail(r->err, "it has %" PRIu64 " dimensions, not 1 to %d", rank, MAX_GGUF_RANK);
    shape->rank = (int32_t)rank;
    *n_values = 1;
    for (int32_t i = shape->rank; i-- > 0;) {
        if (!take_number(r, 8, &size))
            return false;
        if (size > INT64_MAX || __builtin_mul_overflow(*n_values, size, n_values))
            return fail(r->err, "its shape is too large for any file");
        shape->sizes[i] = (int64_t)size;
    }
    return true;
}

static void identify_type(stored_tensor *t, int32_t number)
{
    t->type_name = tensor_types[number].name;
    t->type = number == GGML_F32 ? STORED_F32 : number == GGML_BF16 ? STORED_BF16 : STORED_OTHER;
    for (weight_format format = 0; (int)format < N_FORMATS; format++) {
        if (traits_of(format).gguf_type == number) {
            t->type = STORED_GGUF;
            t->format = format;
        }
    }
}

/* Leaves the offset as the file gives it, relative to the end of the header. */
static bool take_tensor(reader *r, stored_tensor *t)
{
    int64_t n_values = 0;
    uint64_t number = 0, offset = 0;
    if (!take_shape(r, &t->shape, &n_values) || !take_number(r, 4, &number) || !take_number(r, 8, &offset))
        return false;
    t->offset = (int64_t)MIN(offset, INT64_MAX);
    if (number >= COUNT_OF(tensor_types) || !tensor_types[number].name) {
        /* Forks of llama.cpp add types. The size of such a tensor is unknown, and counts as 0. */
        t->type = STORED_OTHER;
        t->type_name = "of a type that llama.cpp itself lacks";
        return true;
    }
    identify_type(t, (int32_t)number);
    int32_t block_values = tensor_types[number].block_values;
    if (t->shape.sizes[t->shape.rank - 1] % block_values != 0)
        return fail(r->err, "its rows of %" PRId64 " values are not whole %s blocks of %d",
                    t->shape.sizes[t->shape.rank - 1], t->type_name, block_values);
    return !__builtin_mul_overflow(n_values / block_values, tensor_types[number].block_bytes, &t->n_bytes) ||
           fail(r->err, "its shape is too large for any file");
}

static bool place_tensors(shard *s, size_t header_bytes, error *err)
{
    int64_t alignment = DEFAULT_ALIGNMENT;
    if (!json_get_int(s->metadata, "general.alignment", 1, 1 << 30, &alignment, err))
        return false;
    int64_t data_start = ROUND_UP((int64_t)header_bytes, alignment), data_bytes = s->n_bytes - data_start;
    for (stored_tensor *t = s->tensors; t < s->tensors + s->n_tensors; t++) {
        if (t->offset > data_bytes || t->n_bytes > data_bytes - t->offset)
            return fail(err, "the file is truncated: tensor %s ends beyond its %" PRId64 " bytes", t->name,
                        s->n_bytes);
        if (t->offset % alignment != 0)
            return fail(err, "damaged: tensor %s does not start at a multiple of %" PRId64, t->name,
                        alignment);
        t->offset += data_start;
    }
    return shard_order_tensors(s, err);
}

static bool take_tensors(reader *r, uint64_t n_tensors)
{
    shard *s = r->shard;
    s->tensors = xcalloc(n_tensors + 1, sizeof *s->tensors);
    while (s->n_tensors < n_tensors) {
        stored_tensor *t = &s->tensors[s->n_tensors++];
        *t = (stored_tensor){.name = take_name(r), .shard = s};
        if (!t->name)
            return false;
        if (!take_tensor(r, t))
            return error_prefix(r->err, "tensor %.200s", t->name);
    }
    return place_tensors(s, r->at, r->err);
}

/* ---- Files ---- */

static bool take_magic(reader *r)
{
    const char *start = take(r, 8);
    if (!start || !shard_refuse_pointer(start, r->err))
        return false;
    if (memcmp(start, "GGUF", 4) != 0)
        return fail(r->err, "not a GGUF file; a safetensors checkpoint is named by its folder");
    uint32_t version;
    memcpy(&version, start + 4, sizeof version);
    if (__builtin_bswap32(version) == 3)
        return fail(r->err, "the file is big-endian");
    return version == 2 || version == 3 ||
           fail(r->err, "it is of GGUF version %" PRIu32 ", but glim reads 2 and 3", version);
}

shard *shard_open_gguf(const char *path, bool keeps_vocabulary, error *err)
{
    reader r = {shard_create(path, err), .err = err};
    if (!r.shard)
        return NULL;
    uint64_t n_tensors = 0, n_entries = 0;
    bool ok = take_magic(&r) && take_count(&r, "tensors", MIN_TENSOR_BYTES, MAX_TENSORS, &n_tensors) &&
              take_count(&r, "keys", MIN_ENTRY_BYTES, MAX_TENSORS, &n_entries) &&
              take_metadata(&r, n_entries, keeps_vocabulary) && take_tensors(&r, n_tensors);
    free(r.bytes);
    if (ok)
        return r.shard;
    error_prefix(err, "%s", path);
    shard_close(r.shard);
    return NULL;
}
