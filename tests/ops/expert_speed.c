/* Times one token's experts on the CPU in each 4-bit format and instruction set, at Flash's shapes, against
 * this host's rate of reading the same memory with the same threads. */
#include "ops/cpu/vector.h"
#include "ops/dispatch.h"
#include "ops/host_speed.h"
#include "ops/random_rows.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { N_EXPERTS = 64, TOP_K = 8, WIDTH = 4096, INNER = 2048, N_RUNS = 9 };

static const vector_routines *timed_routines;

/* The linker puts this in the place of simd(). */
const vector_routines *chosen_simd(void) __asm__("__wrap_simd");
const vector_routines *chosen_simd(void)
{
    return timed_routines;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values)
{
    qsort(values, N_RUNS, sizeof *values, compare);
    return values[N_RUNS / 2];
}

static double time_experts(dispatcher *ops, experts_args args)
{
    int32_t ids[TOP_K];
    args.ids = ids;
    double start = monotonic_seconds();
    for (int32_t first = 0; first < N_EXPERTS; first += TOP_K) {
        for (int32_t k = 0; k < TOP_K; k++)
            ids[k] = first + k;
        op_experts(ops, &args);
    }
    return monotonic_seconds() - start;
}

static void measure(dispatcher *ops, weight_format format)
{
    static bf16 x[WIDTH], out[WIDTH];
    static expert_pointers tables[3][N_EXPERTS];
    static const float shares[TOP_K] = {0}, SPREAD = 0.03F;
    error err;
    float scale = random_nvfp4_scale(SPREAD);
    size_t gate_bytes = INNER * (size_t)format_row_bytes(format, WIDTH);
    size_t down_bytes = WIDTH * (size_t)format_row_bytes(format, INNER),
           n_bytes = (2 * gate_bytes + down_bytes) * N_EXPERTS;
    uint8_t *memory = device_alloc_host_in_bulk(dispatcher_device(ops), n_bytes, &err);
    INVARIANT(memory);
    expert_matrices parts[3];
    for (size_t part = 0; part < 3; part++) {
        int32_t n_in = part < 2 ? WIDTH : INNER;
        uint8_t *first = memory + part * N_EXPERTS * gate_bytes;
        op_fill(ops,
                &(fill_args){first, (int64_t)N_EXPERTS * WIDTH * INNER, format, part, -SPREAD, SPREAD, n_in});
        for (size_t i = 0; i < N_EXPERTS; i++)
            tables[part][i] = (expert_pointers){first + i * (part < 2 ? gate_bytes : down_bytes), &scale};
        parts[part] = (expert_matrices){{format, WIDTH * INNER / n_in, n_in, first, &scale}, tables[part]};
    }
    op_fill(ops, &(fill_args){x, WIDTH, FORMAT_BF16, 3, -1, 1, WIDTH});
    experts_args args = {1,      N_EXPERTS, TOP_K,    x,        out,      NULL,
                         shares, parts[0],  parts[1], parts[2], INFINITY, true};
    dispatcher_begin_planning(ops);
    op_experts(ops, &args);
    INVARIANT(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err));

    double reading[N_RUNS], multiplying[N_RUNS];
    for (int run = 0; run < N_RUNS; run++) {
        reading[run] = time_host_reading(memory, n_bytes);
        multiplying[run] = time_experts(ops, args);
    }
    printf("%-12s %5.1f GB/s, of %5.1f read: %3.0f%%\n", format_name(format),
           1e-9 * (double)n_bytes / median(multiplying), 1e-9 * (double)n_bytes / median(reading),
           100 * median(reading) / median(multiplying));
    device_free_host_in_bulk(dispatcher_device(ops), memory, n_bytes);
}

int main(void)
{
    static const weight_format formats[] = {FORMAT_NVFP4,     FORMAT_Q4_0,       FORMAT_Q4_K,
                                            FORMAT_IQ4_NL,    FORMAT_IQ4_XS,     FORMAT_INT4_G32,
                                            FORMAT_INT4_G128, FORMAT_INT4_G128_Z};
    const vector_routines *sets[MAX_INSTRUCTION_SETS];
    int32_t n_sets = list_vector_routines(sets);
    timed_routines = sets[0];
    error err;
    device *dev = device_open(DEVICE_CPU, &err);
    INVARIANT(dev);
    dispatcher *ops = dispatcher_create(dev, DTYPE_BF16);
    /* The last set is only for processors that have no other. */
    for (int32_t set = 0; set < MAX(1, n_sets - 1); set++) {
        timed_routines = sets[set];
        printf("%s\n", timed_routines->name);
        for (size_t i = 0; i < COUNT_OF(formats); i++)
            measure(ops, formats[i]);
    }
    dispatcher_free(ops);
    device_close(dev);
}
