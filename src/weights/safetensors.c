/* Parses and checks a safetensors header. */
#include "weights/shard.h"

#include <inttypes.h>
#include <stdlib.h>

/* The largest model's tensors, all in one file, would take a quarter of this. */
enum { MAX_HEADER_BYTES = 64 << 20 };

static const struct {
    const char *name;
    int32_t value_bytes;
    stored_type type;
} file_types[] = {
    {"BF16", 2, STORED_BF16},  {"F32", 4, STORED_F32},   {"F8_E4M3", 1, STORED_E4M3},
    {"F16", 2, STORED_F16},    {"F64", 8, STORED_OTHER}, {"F8_E5M2", 1, STORED_OTHER},
    {"U8", 1, STORED_U8},      {"I8", 1, STORED_I8},     {"U16", 2, STORED_OTHER},
    {"I16", 2, STORED_OTHER},  {"U32", 4, STORED_OTHER}, {"I32", 4, STORED_I32},
    {"U64", 8, STORED_OTHER},  {"I64", 8, STORED_I64},   {"BOOL", 1, STORED_OTHER},
    {"F8_E8M0", 1, STORED_U8},
};

/* Leaves the size of one value in n_bytes. */
static bool parse_type(stored_tensor *t, const json_object *entry, error *err)
{
    span name = {0};
    if (!json_require(entry, "dtype", err) || !json_get_string(entry, "dtype", &name, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(file_types); i++) {
        if (span_equal(name, span_of(file_types[i].name))) {
            t->type = file_types[i].type;
            t->type_name = file_types[i].name;
            t->n_bytes = file_types[i].value_bytes;
            return true;
        }
    }
    return fail(err, "unknown dtype \"%s\"", name.data);
}

static bool parse_shape(stored_tensor *t, const json_object *entry, error *err)
{
    json_object *sizes = NULL;
    if (!json_require(entry, "shape", err) || !json_get_array(entry, "shape", &sizes, err))
        return false;
    if (json_object_array_length(sizes) > MAX_TENSOR_RANK)
        return fail(err, "its shape has more than %d dimensions", MAX_TENSOR_RANK);
    t->shape.rank = (int32_t)json_object_array_length(sizes);
    for (int32_t i = 0; i < t->shape.rank; i++) {
        int64_t *size = &t->shape.sizes[i];
        if (!json_to_int(json_object_array_get_idx(sizes, (size_t)i), "shape", 0, INT64_MAX, size, err))
            return false;
        if (__builtin_mul_overflow(t->n_bytes, *size, &t->n_bytes))
            return fail(err, "its shape is too large for any file");
    }
    return true;
}

static bool parse_place(stored_tensor *t, const json_object *entry, int64_t data_start, int64_t file_bytes,
                        error *err)
{
    const char *key = "data_offsets";
    json_object *pair = NULL;
    int64_t begin = 0, end = 0;
    if (!json_require(entry, key, err) || !json_get_array(entry, key, &pair, err))
        return false;
    if (json_object_array_length(pair) != 2)
        return fail(err, "%s must hold two integers", key);
    if (!json_to_int(json_object_array_get_idx(pair, 0), key, 0, INT64_MAX, &begin, err) ||
        !json_to_int(json_object_array_get_idx(pair, 1), key, begin, INT64_MAX, &end, err))
        return false;
    if (end - begin != t->n_bytes)
        return fail(err, "it has %" PRId64 " bytes, but its dtype and shape take %" PRId64, end - begin,
                    t->n_bytes);
    if (end > file_bytes - data_start)
        return fail(err, "the file is truncated: this ends %" PRId64 " bytes after it",
                    end - (file_bytes - data_start));
    t->offset = data_start + begin;
    return true;
}

/* The format allows no gaps between tensors. A gap also reveals a name that the header gives twice. */
static bool check_coverage(shard *s, int64_t data_start, int64_t file_bytes, error *err)
{
    int64_t covered = data_start;
    for (size_t i = 0; i < s->n_tensors; i++) {
        const stored_tensor *t = &s->tensors[i];
        if (t->offset > covered)
            return fail(err, "the %" PRId64 " bytes before tensor %s belong to no tensor",
                        t->offset - covered, t->name);
        covered += t->n_bytes;
    }
    return covered == file_bytes ||
           fail(err, "its last %" PRId64 " bytes belong to no tensor", file_bytes - covered);
}

static bool parse_tensors(shard *s, json_object *header, int64_t data_start, int64_t file_bytes, error *err)
{
    s->tensors = xcalloc((size_t)json_object_object_length(header) + 1, sizeof *s->tensors);
    json_object_object_foreach(header, name, entry)
    {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        stored_tensor *t = &s->tensors[s->n_tensors++];
        *t = (stored_tensor){.name = xstrdup(name), .shard = s};
        if (!parse_type(t, entry, err) || !parse_shape(t, entry, err) ||
            !parse_place(t, entry, data_start, file_bytes, err))
            return error_prefix(err, "tensor %s", name);
    }
    return shard_order_tensors(s, err) && check_coverage(s, data_start, file_bytes, err);
}

static bool read_header(shard *s, error *err)
{
    uint64_t length = 0; /* little-endian, like every host that glim runs on */
    if (!shard_read(s, 0, sizeof length, &length, err) || !shard_refuse_pointer(&length, err))
        return false;
    if (length > (uint64_t)s->n_bytes - sizeof length)
        return fail(err, "truncated, or not safetensors: it has %jd bytes, and declares a header of %" PRIu64,
                    (intmax_t)s->n_bytes, length);
    if (length > MAX_HEADER_BYTES)
        return fail(err, "its header of %" PRIu64 " bytes is above the limit of %d", length,
                    MAX_HEADER_BYTES);

    char *text = xmalloc(length + 1);
    json_object *header = NULL;
    if (shard_read(s, sizeof length, length, text, err))
        header = json_parse_object((span){text, length}, err);
    free(text);
    if (!header)
        return error_prefix(err, "header");
    bool ok = parse_tensors(s, header, (int64_t)(sizeof length + length), s->n_bytes, err);
    json_object_put(header);
    return ok;
}

shard *shard_open(const char *path, error *err)
{
    shard *s = shard_create(path, err);
    if (!s || read_header(s, err))
        return s;
    error_prefix(err, "%s", path);
    shard_close(s);
    return NULL;
}
