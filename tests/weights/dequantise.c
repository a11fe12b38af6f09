/* usage: dequantise GGML_TYPE N_ROWS N_IN
 * Reads rows of GGUF blocks from standard input, and writes their values as F32. */
#include "weights/packing.h"

#include <stdio.h>
#include <stdlib.h>

static bool dequantise_rows(weight_format format, long n_rows, int32_t n_in)
{
    uint8_t *row = xcalloc((size_t)format_row_bytes(format, n_in), 1);
    float *values = xcalloc((size_t)n_in, sizeof *values);
    bool ok = true;
    for (long i = 0; ok && i < n_rows; i++) {
        ok = fread(row, (size_t)format_stored_bytes(format, n_in), 1, stdin) == 1;
        repack_rows(row, format, 1, n_in);
        dequantise_matrix_row(values, &(matrix){.format = format, .n_out = 1, .n_in = n_in, .data = row}, 0);
        ok = ok && fwrite(values, sizeof *values, (size_t)n_in, stdout) == (size_t)n_in;
    }
    free(row);
    free(values);
    return ok;
}

int main(int argc, char **argv)
{
    for (weight_format format = 0; argc == 4 && (int)format < N_FORMATS; format++)
        if (traits_of(format).gguf_type == strtol(argv[1], NULL, 10))
            return !dequantise_rows(format, strtol(argv[2], NULL, 10), (int32_t)strtol(argv[3], NULL, 10));
    return EXIT_FAILURE;
}
