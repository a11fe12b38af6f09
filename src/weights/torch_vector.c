#include "weights/torch_vector.h"

#include "base/buffer.h"
#include "weights/formats.h"

#include <minizip/unzip.h>

enum { MAX_ENTRY_BYTES = 1 << 22, MAX_ENTRY_NAME = 512 };

typedef struct {
    buffer pickle, values;
    int32_t n_tensors;
} torch_archive;

static bool read_entry(unzFile zip, uint64_t n_bytes, buffer *out, error *err)
{
    if (n_bytes > MAX_ENTRY_BYTES)
        return fail(err, "it holds %.0f MB, and so is not one vector", (double)n_bytes / 1e6);
    buffer_truncate(out, 0);
    if (unzOpenCurrentFile(zip) != UNZ_OK)
        return fail(err, "the archive is damaged");
    bool is_whole = unzReadCurrentFile(zip, buffer_extend(out, n_bytes), (unsigned)n_bytes) == (int)n_bytes;
    return (unzCloseCurrentFile(zip) == UNZ_OK && is_whole) || fail(err, "the archive is damaged");
}

/* The entries are FOLDER/data.pkl, FOLDER/data/NUMBER for each tensor, and some that do not matter here. */
static bool read_entries(unzFile zip, torch_archive *archive, error *err)
{
    for (int status = unzGoToFirstFile(zip); status != UNZ_END_OF_LIST_OF_FILE;
         status = unzGoToNextFile(zip)) {
        char name[MAX_ENTRY_NAME + 1] = "";
        unz_file_info64 info;
        if (status != UNZ_OK ||
            unzGetCurrentFileInfo64(zip, &info, name, MAX_ENTRY_NAME, NULL, 0, NULL, 0) != UNZ_OK)
            return fail(err, "the archive is damaged");
        const char *inner = strchr(name, '/');
        bool is_pickle = inner && strcmp(inner, "/data.pkl") == 0;
        bool is_tensor = inner && strncmp(inner, "/data/", strlen("/data/")) == 0;
        archive->n_tensors += is_tensor;
        if ((is_pickle || is_tensor) &&
            !read_entry(zip, info.uncompressed_size, is_pickle ? &archive->pickle : &archive->values, err))
            return false;
    }
    return archive->n_tensors == 1 || fail(err, "it holds %d tensors, but must hold one", archive->n_tensors);
}

static bool convert_values(const torch_archive *archive, float *out, int32_t count, error *err)
{
    static const struct {
        const char *storage;
        weight_format format;
    } types[] = {{"BFloat16Storage", FORMAT_BF16}, {"HalfStorage", FORMAT_F16}, {"FloatStorage", FORMAT_F32}};
    span pickle = buffer_span(&archive->pickle);
    size_t type = 0;
    while (type < COUNT_OF(types) &&
           !memmem(pickle.data, pickle.length, types[type].storage, strlen(types[type].storage)))
        type++;
    if (type == COUNT_OF(types))
        return fail(err, "its tensor must be bfloat16, float16 or float32");
    weight_format format = types[type].format;
    size_t value_bytes = (size_t)format_row_bytes(format, 1);
    if (archive->values.length != (size_t)count * value_bytes)
        return fail(err, "its tensor has %zu values, but must have %d", archive->values.length / value_bytes,
                    count);
    const void *values = buffer_span(&archive->values).data;
    const uint16_t *halves = values;
    if (format == FORMAT_F32)
        memcpy(out, values, archive->values.length);
    for (int32_t i = 0; format != FORMAT_F32 && i < count; i++)
        out[i] = format == FORMAT_BF16 ? bf16_to_float(halves[i]) : f16_to_float(halves[i]);
    return true;
}

bool torch_vector_read(const char *path, float *out, int32_t count, error *err)
{
    unzFile zip = unzOpen64(path);
    if (!zip)
        return fail(err, "%s cannot be opened as a file that torch.save() wrote", path);
    torch_archive archive = {0};
    bool ok = read_entries(zip, &archive, err) && convert_values(&archive, out, count, err);
    unzClose(zip);
    buffer_free(&archive.pickle);
    buffer_free(&archive.values);
    return ok || error_prefix(err, "%s", path);
}
