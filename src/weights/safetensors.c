/* Parses and checks a safetensors header, and reads tensors' bytes. */
#include "weights/safetensors.h"

#include "base/json.h"
#include "weights/formats.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* The largest model's tensors, all in one file, would take a quarter of this. */
enum { MAX_HEADER_BYTES = 64 << 20 };

static const struct {
    const char *name;
    int32_t value_bytes;
    stored_type type;
} file_types[] = {
    {"BF16", 2, STORED_BF16},     {"F32", 4, STORED_F32},   {"F8_E4M3", 1, STORED_E4M3},
    {"F16", 2, STORED_OTHER},     {"F64", 8, STORED_OTHER}, {"F8_E5M2", 1, STORED_OTHER},
    {"U8", 1, STORED_OTHER},      {"I8", 1, STORED_OTHER},  {"U16", 2, STORED_OTHER},
    {"I16", 2, STORED_OTHER},     {"U32", 4, STORED_OTHER}, {"I32", 4, STORED_OTHER},
    {"U64", 8, STORED_OTHER},     {"I64", 8, STORED_OTHER}, {"BOOL", 1, STORED_OTHER},
    {"F8_E8M0", 1, STORED_OTHER},
};

static bool read_exactly(int file, int64_t offset, size_t n_bytes, void *out, error *err)
{
    for (size_t done = 0; done < n_bytes;) {
        ssize_t n_read = pread(file, (char *)out + done, n_bytes - done, offset + (int64_t)done);
        if (n_read == 0)
            return fail(err, "the file is truncated: it has no byte %" PRId64, offset + (int64_t)done);
        if (n_read < 0 && errno != EINTR)
            return fail(err, "cannot read: %s", strerror(errno));
        done += (size_t)MAX(n_read, 0);
    }
    return true;
}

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

static int compare_places(const void *left, const void *right)
{
    const stored_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->n_bytes > b->n_bytes) - (a->n_bytes < b->n_bytes);
}

/* The format allows no gaps. One also betrays a name that the header gives twice. */
static bool check_coverage(shard *s, int64_t data_start, int64_t file_bytes, error *err)
{
    qsort(s->tensors, s->n_tensors, sizeof *s->tensors, compare_places);
    int64_t covered = data_start;
    for (size_t i = 0; i < s->n_tensors; i++) {
        const stored_tensor *t = &s->tensors[i];
        if (t->offset < covered)
            return fail(err, "tensors %s and %s overlap", t[-1].name, t->name);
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
    return check_coverage(s, data_start, file_bytes, err);
}

static bool read_header(shard *s, error *err)
{
    struct stat status;
    if (s->file < 0 || fstat(s->file, &status) != 0)
        return fail(err, "cannot open: %s", strerror(errno));
    if (!S_ISREG(status.st_mode))
        return fail(err, "not a regular file");

    uint64_t length = 0; /* little-endian, like every host that glim runs on */
    if (!read_exactly(s->file, 0, sizeof length, &length, err))
        return false;
    if (memcmp(&length, "version ", sizeof length) == 0)
        return fail(err, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
    if (length > (uint64_t)status.st_size - sizeof length)
        return fail(err, "truncated, or not safetensors: it has %jd bytes, and declares a header of %" PRIu64,
                    (intmax_t)status.st_size, length);
    if (length > MAX_HEADER_BYTES)
        return fail(err, "its header of %" PRIu64 " bytes is above the limit of %d", length,
                    MAX_HEADER_BYTES);

    char *text = xmalloc(length + 1);
    json_object *header = NULL;
    if (read_exactly(s->file, sizeof length, length, text, err))
        header = json_parse_object((span){text, length}, err);
    free(text);
    if (!header)
        return error_prefix(err, "header");
    bool ok = parse_tensors(s, header, (int64_t)(sizeof length + length), status.st_size, err);
    json_object_put(header);
    return ok;
}

shard *shard_open(const char *path, error *err)
{
    shard *s = xcalloc(1, sizeof *s);
    s->path = xstrdup(path);
    s->file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO is refused, not waited for */
    if (!read_header(s, err)) {
        error_prefix(err, "%s", path);
        shard_close(s);
        return NULL;
    }
    return s;
}

void shard_close(shard *s)
{
    if (!s)
        return;
    if (s->file >= 0)
        close(s->file);
    for (size_t i = 0; i < s->n_tensors; i++)
        free(s->tensors[i].name);
    free(s->tensors);
    free(s->path);
    free(s);
}

bool stored_read(const stored_tensor *tensor, int64_t first, size_t n_bytes, void *out, error *err)
{
    INVARIANT(first >= 0 && first <= tensor->n_bytes && n_bytes <= (size_t)(tensor->n_bytes - first));
    return read_exactly(tensor->shard->file, tensor->offset + first, n_bytes, out, err) ||
           error_prefix(err, "%s: tensor %s", tensor->shard->path, tensor->name);
}

bool stored_read_floats(const stored_tensor *tensor, int64_t first, size_t count, float *out, error *err)
{
    if (tensor->type == STORED_F32)
        return stored_read(tensor, first * (int64_t)sizeof *out, count * sizeof *out, out, err);
    INVARIANT(tensor->type == STORED_BF16);
    bf16 *narrow = xcalloc(count, sizeof *narrow);
    bool ok = stored_read(tensor, first * (int64_t)sizeof *narrow, count * sizeof *narrow, narrow, err);
    for (size_t i = 0; i < count; i++)
        out[i] = bf16_to_float(narrow[i]);
    free(narrow);
    return ok;
}
