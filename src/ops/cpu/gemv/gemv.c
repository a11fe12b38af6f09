/* The parts of gemv.h that are the same for every instruction set. */
#include "ops/cpu/gemv/internal.h"
#include "ops/cpu/vector.h"

#include <pthread.h>
#include <sys/auxv.h>

extern const int8_routines avx512_int8_routines, avx2_int8_routines, neon_int8_routines;

int32_t list_int8_routines(const int8_routines *list[MAX_INT8_ROUTINES])
{
    int32_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw"))
        list[count++] = &avx512_int8_routines;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) /* F16C is older than both */
        list[count++] = &avx2_int8_routines;
#elif defined __aarch64__
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        list[count++] = &neon_int8_routines;
#endif
    return count;
}

const int8_routines *best_int8_routines(void)
{
    const int8_routines *list[MAX_INT8_ROUTINES];
    return list_int8_routines(list) > 0 ? list[0] : NULL;
}

/* ---- Code books ---- */

static uint32_t nibble_books[N_FORMATS][IQ1_GRID_ENTRIES]; /* the pages of unused formats are never touched */

static uint32_t as_nibble_of_plane(uint32_t digit, int value)
{
    return digit << (8 * (value % 4) + 4 * (value / 4));
}

static void make_nibble_books(void)
{
    for (weight_format format = 0; format < (int)N_FORMATS; format++) {
        for (int32_t i = 0; i < code_book_entries(format); i++)
            for (int value = 0; value < 8; value++)
                nibble_books[format][i] |= as_nibble_of_plane(code_book(format)[i] >> 4 * value & 7, value);
    }
    for (int32_t i = 0; i < IQ1_GRID_ENTRIES; i++)
        for (int value = 0; value < 8; value++)
            nibble_books[FORMAT_IQ1_S][i] |=
                as_nibble_of_plane(iq1_grid()[i] >> (4 * (value % 4) + 2 * (value / 4)) & 3, value);
}

const uint32_t *gemv_nibble_book(weight_format family)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_nibble_books);
    if (family == FORMAT_IQ1_S || family == FORMAT_IQ1_M)
        return nibble_books[FORMAT_IQ1_S];
    return code_book_entries(family) > 0 ? nibble_books[family] : NULL;
}

dequantised_run gemv_dequantise_run(weight_format family, const row_layout *layout, const void *row,
                                    int32_t run)
{
    packed_run packed = load_run(family, layout, row, run);
    return dequantise_run(family, layout, &packed, code_book(family));
}

/* ---- BF16 and FP8 weights ---- */

/* A panel of weights is widened to F32 in the first-level cache, where every token then meets it. */
enum { PANEL_COLUMNS = 1024 };

static void widen_row(const vector_routines *routines, float *to, const gemv_args *a, int32_t index,
                      int64_t first, int64_t end)
{
    const matrix *weight = &a->weight;
    bool is_fp8 = weight->format == FORMAT_FP8_BLOCK;
    int64_t value_bytes = is_fp8 ? 1 : sizeof(bf16), row_bytes = weight->n_in * value_bytes;
    int64_t first_scale = (int64_t)(a->first_out + index) / FP8_BLOCK * CEIL_DIV(weight->n_in, FP8_BLOCK);
    const uint8_t *row = row_or_last(a, index, row_bytes),
                  *ahead = row_or_last(a, index + PANEL_ROWS, row_bytes);
    for (int64_t column = first; column < end; column += FP8_BLOCK, to += FP8_BLOCK) {
        int64_t count = MIN(FP8_BLOCK, end - column);
        prefetch_bytes(ahead + column * value_bytes, count * value_bytes);
        if (is_fp8)
            routines->dequantise_fp8(to, row + column, weight->scales[first_scale + column / FP8_BLOCK],
                                     count);
        else
            routines->widen_bf16(to, (const bf16 *)row + column, count);
    }
}

static void multiply_floats(const gemv_args *a)
{
    const vector_routines *routines = simd();
    _Alignas(CACHE_LINE_BYTES) float panel[PANEL_ROWS * PANEL_COLUMNS];
    for (int32_t done = 0; done < a->n_outs; done += PANEL_ROWS) {
        int32_t n_outs = MIN(PANEL_ROWS, a->n_outs - done);
        for (int32_t first = 0; first < a->weight.n_in; first += PANEL_COLUMNS) {
            int32_t width = MIN(PANEL_COLUMNS, a->weight.n_in - first);
            for (int32_t j = 0; j < n_outs; j++)
                widen_row(routines, panel + (ptrdiff_t)j * width, a, done + j, first, first + width);
            for (int32_t token = 0; token < a->n_tokens; token++) {
                float dots[PANEL_ROWS], *out = a->out + token * a->out_stride + done;
                routines->dot_products(dots, 0, (const float *)a->inputs[token] + first, 1, panel, n_outs,
                                       width);
                for (int32_t j = 0; j < n_outs; j++)
                    out[j] = first > 0 ? out[j] + dots[j] : dots[j];
            }
        }
    }
}

/* ---- Every format ---- */

const char *gemv_unsupported_reason(const int8_routines *routines, const matrix *weight)
{
    if (weight->n_in % RUN_VALUES != 0)
        return "its rows must be multiples of 32 values";
    if (format_is_quantised(weight->format))
        return routines ? NULL : "it needs AVX2, or NEON with dot products";
    return weight->format == FORMAT_BF16 || weight->format == FORMAT_FP8_BLOCK
               ? NULL
               : "it takes neither F16 nor F32 weights";
}

size_t gemv_input_bytes(const matrix *weight)
{
    /* 16 activations become 16 bytes and two floats. A row is padded to the longest step of any instruction
     * set. */
    const size_t LONGEST_STEP = 256;
    size_t n_in = (size_t)weight->n_in;
    return format_is_quantised(weight->format) ? ROUND_UP(n_in, LONGEST_STEP) / 16 * 24
                                               : n_in * sizeof(float);
}

void gemv_prepare(const int8_routines *routines, void *to, const float *x, int32_t first, int32_t count,
                  const matrix *weight)
{
    if (format_is_quantised(weight->format))
        routines->quantise(to, x, first, count, weight->n_in);
    else
        memcpy((float *)to + first, x, (size_t)count * sizeof *x);
}

void gemv(const int8_routines *routines, const gemv_args *args)
{
    if (format_is_quantised(args->weight.format))
        routines->multiply(args);
    else
        multiply_floats(args);
}
