/* What safetensors and GGUF files share: opening one, and reading its tensors' bytes. */
#include "weights/shard.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

shard *shard_create(const char *path, error *err)
{
    shard *s = xcalloc(1, sizeof *s);
    s->path = xstrdup(path);
    s->file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO is refused, not waited for */
    struct stat status;
    if (s->file < 0 || fstat(s->file, &status) != 0) {
        fail(err, "%s: cannot open: %s", path, strerror(errno));
    } else if (!S_ISREG(status.st_mode)) {
        fail(err, "%s: not a regular file", path);
    } else {
        s->n_bytes = status.st_size;
        return s;
    }
    shard_close(s);
    return NULL;
}

void shard_close(shard *s)
{
    if (!s)
        return;
    if (s->file >= 0)
        close(s->file);
    for (size_t i = 0; i < s->n_tensors; i++)
        free(s->tensors[i].name);
    json_object_put(s->metadata);
    free(s->tensors);
    free(s->path);
    free(s);
}

bool shard_read(const shard *s, int64_t offset, size_t n_bytes, void *out, error *err)
{
    for (size_t done = 0; done < n_bytes;) {
        ssize_t n_read = pread(s->file, (char *)out + done, n_bytes - done, offset + (int64_t)done);
        if (n_read == 0)
            return fail(err, "the file is truncated: it has no byte %" PRId64, offset + (int64_t)done);
        if (n_read < 0 && errno != EINTR)
            return fail(err, "cannot read: %s", strerror(errno));
        done += (size_t)MAX(n_read, 0);
    }
    return true;
}

bool shard_refuse_pointer(const void *start, error *err)
{
    return memcmp(start, "version ", 8) != 0 ||
           fail(err, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
}

static int compare_places(const void *left, const void *right)
{
    const stored_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->n_bytes > b->n_bytes) - (a->n_bytes < b->n_bytes);
}

bool shard_order_tensors(shard *s, error *err)
{
    qsort(s->tensors, s->n_tensors, sizeof *s->tensors, compare_places);
    for (size_t i = 1; i < s->n_tensors; i++) {
        const stored_tensor *a = &s->tensors[i - 1], *b = &s->tensors[i];
        if (b->offset < a->offset + a->n_bytes)
            return fail(err, "tensors %s and %s overlap", a->name, b->name);
    }
    return true;
}

bool stored_read(const stored_tensor *tensor, int64_t first, size_t n_bytes, void *out, error *err)
{
    INVARIANT(first >= 0 && first <= tensor->n_bytes && n_bytes <= (size_t)(tensor->n_bytes - first));
    return shard_read(tensor->shard, tensor->offset + first, n_bytes, out, err) ||
           error_prefix(err, "%s: tensor %s", tensor->shard->path, tensor->name);
}

bool stored_read_floats(const stored_tensor *tensor, int64_t first, size_t count, float *out, error *err)
{
    if (tensor->type == STORED_F32)
        return stored_read(tensor, first * (int64_t)sizeof *out, count * sizeof *out, out, err);
    INVARIANT(tensor->type == STORED_BF16 || tensor->type == STORED_F16);
    uint16_t *narrow = xcalloc(count, sizeof *narrow);
    bool ok = stored_read(tensor, first * (int64_t)sizeof *narrow, count * sizeof *narrow, narrow, err);
    for (size_t i = 0; i < count; i++)
        out[i] = tensor->type == STORED_BF16 ? bf16_to_float(narrow[i]) : f16_to_float(narrow[i]);
    free(narrow);
    return ok;
}
