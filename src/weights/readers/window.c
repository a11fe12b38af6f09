#include "weights/readers/readers.h"

/* A system call costs about as much as copying this many bytes. */
enum { MIN_SKIPPED_BYTES = 4096 };

bool stored_read_window(const stored_tensor *tensor, tensor_window window, window_bytes *out, error *err)
{
    *out = (window_bytes){0};
    if (!tensor)
        return true;
    bool reads_whole_rows = window.row_bytes - window.n_bytes < MIN_SKIPPED_BYTES;
    int64_t start = window.first_row * window.row_bytes;
    out->stride = reads_whole_rows ? window.row_bytes : window.n_bytes;
    out->memory = xmalloc((size_t)(window.n_rows * out->stride));
    out->first = out->memory + (reads_whole_rows ? window.first_byte : 0);
    if (reads_whole_rows)
        return stored_read(tensor, start, (size_t)(window.n_rows * window.row_bytes), out->memory, err);
    for (int64_t row = 0; row < window.n_rows; row++)
        if (!stored_read(tensor, start + row * window.row_bytes + window.first_byte, (size_t)window.n_bytes,
                         out->memory + row * out->stride, err))
            return false;
    return true;
}
