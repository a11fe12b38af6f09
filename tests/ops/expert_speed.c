/* usage: expert_speed [FORMAT...]
 * Times offloaded experts on the CPU at Flash's shapes, with synthetic weights, for each instruction set. It
 * prints the rate at which weights are used for several numbers of tokens an expert, beside the rate at which
 * the same threads only read that memory. */
#include "ops/cpu/gemv/gemv.h"
#include "ops/dispatch.h"
#include "ops/host_speed.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOP_K = 4, WIDTH = 4096, INNER = 2048, MAX_TOKENS = 16, N_RUNS = 5, N_MATRICES = 3 };

/* The experts take about this much, which no cache holds. */
enum { TOTAL_BYTES = 640 << 20, MAX_EXPERTS = 256 };

static const int32_t token_counts[] = {1, 2, 4, MAX_TOKENS};
static const int8_routines *timed_routines;

/* The linker puts this in the place of best_int8_routines(). */
const int8_routines *chosen_routines(void) __asm__("__wrap_best_int8_routines");
const int8_routines *chosen_routines(void)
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

/* Runs every expert once, TOP_K of them at a time. */
static double time_experts(dispatcher *ops, experts_args args)
{
    int32_t ids[MAX_TOKENS * TOP_K];
    args.ids = ids;
    double start = monotonic_seconds();
    for (int32_t first = 0; first < args.n_experts; first += TOP_K) {
        for (int32_t i = 0; i < args.n_tokens * TOP_K; i++)
            ids[i] = first + i % TOP_K;
        op_experts(ops, &args);
    }
    return monotonic_seconds() - start;
}

/* Making random weights takes far longer than using them, so all experts are copies of one. */
static expert_matrices fill_experts(dispatcher *ops, matrix shape, uint8_t *memory, expert_pointers *table,
                                    int32_t n_experts)
{
    static float scales[WIDTH / FP8_BLOCK * INNER / FP8_BLOCK];
    for (size_t i = 0; i < COUNT_OF(scales); i++)
        scales[i] = 1e-3F;
    float bound = shape.format == FORMAT_FP8_BLOCK ? 30 : 0.03F;
    size_t n_bytes = (size_t)(shape.n_out * format_row_bytes(shape.format, shape.n_in));
    op_fill(ops, &(fill_args){memory, (int64_t)WIDTH * INNER, shape.format, 1, -bound, bound, shape.n_in});
#pragma omp parallel for
    for (int32_t i = 0; i < n_experts; i++)
        table[i] = (expert_pointers){i > 0 ? memcpy(memory + i * n_bytes, memory, n_bytes) : memory, scales};
    shape.data = memory;
    shape.scales = scales;
    return (expert_matrices){shape, table};
}

static void measure(dispatcher *ops, weight_format format, uint8_t *memory)
{
    static bf16 x[MAX_TOKENS * WIDTH], out[MAX_TOKENS * WIDTH];
    static expert_pointers tables[N_MATRICES][MAX_EXPERTS];
    static const float topk_weights[MAX_TOKENS * TOP_K];
    size_t gate_bytes = INNER * (size_t)format_row_bytes(format, WIDTH);
    size_t expert_bytes = 2 * gate_bytes + WIDTH * (size_t)format_row_bytes(format, INNER);
    int32_t n_experts = (int32_t)(TOTAL_BYTES / expert_bytes / TOP_K * TOP_K);
    experts_args args = {.n_tokens = MAX_TOKENS,
                         .n_experts = n_experts,
                         .top_k = TOP_K,
                         .x = x,
                         .out = out,
                         .topk_weights = topk_weights,
                         .limit = INFINITY,
                         .is_in_host_memory = true};
    expert_matrices *parts[N_MATRICES] = {&args.gate, &args.up, &args.down};
    for (size_t i = 0; i < N_MATRICES; i++) {
        matrix shape = {.format = format, .n_out = i < 2 ? INNER : WIDTH, .n_in = i < 2 ? WIDTH : INNER};
        *parts[i] = fill_experts(ops, shape, memory + i * n_experts * gate_bytes, tables[i], n_experts);
    }
    op_fill(ops, &(fill_args){x, COUNT_OF(x), FORMAT_BF16, 3, -1, 1, WIDTH});
    error err;
    dispatcher_begin_planning(ops);
    op_experts(ops, &args);
    INVARIANT(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err));

    size_t n_bytes = n_experts * expert_bytes;
    double reading[N_RUNS], multiplying[COUNT_OF(token_counts)][N_RUNS];
    for (int run = 0; run < N_RUNS; run++) {
        reading[run] = time_host_reading(memory, n_bytes);
        for (size_t i = 0; i < COUNT_OF(token_counts); i++) {
            args.n_tokens = token_counts[i];
            multiplying[i][run] = time_experts(ops, args);
        }
    }
    printf("%-12s %7.1f", format_name(format), 1e-9 * (double)n_bytes / median(reading));
    for (size_t i = 0; i < COUNT_OF(token_counts); i++)
        printf(" %6.1f %3.0f%%", 1e-9 * (double)n_bytes / median(multiplying[i]),
               100 * median(reading) / median(multiplying[i]));
    printf("\n");
    fflush(stdout);
}

static void measure_named(dispatcher *ops, const char *name, uint8_t *memory)
{
    for (weight_format format = 0; format < (int)N_FORMATS; format++) {
        if (strcmp(name, format_name(format)) == 0) {
            measure(ops, format, memory);
            return;
        }
    }
    die("there is no format '%s'", name);
}

int main(int argc, char **argv)
{
    static const char *const usual[] = {"iq1_m", "iq2_xs", "iq3_xxs", "q4_k", "nvfp4", "int4_g128", "fp8"};
    const int8_routines *sets[MAX_INT8_ROUTINES];
    int32_t n_sets = list_int8_routines(sets);
    error err;
    device *dev = device_open(DEVICE_CPU, &err);
    uint8_t *memory = dev ? device_alloc_host_huge(dev, TOTAL_BYTES, &err) : NULL;
    if (!memory)
        die("%s", err.message);
    dispatcher *ops = dispatcher_create(dev, DTYPE_BF16);
    for (int32_t set = 0; set < n_sets; set++) {
        timed_routines = sets[set];
        printf("%s on %d threads, in GB/s and as a share of reading\n%-12s %7s", timed_routines->name,
               device_describe(dev)->n_threads, "format", "reading");
        for (size_t i = 0; i < COUNT_OF(token_counts); i++)
            printf(" %2d token(s)", token_counts[i]);
        printf("\n");
        for (int i = 0; i < (argc > 1 ? argc - 1 : (int)COUNT_OF(usual)); i++)
            measure_named(ops, argc > 1 ? argv[i + 1] : usual[i], memory);
    }
    dispatcher_free(ops);
    device_free_host_huge(dev, memory, TOTAL_BYTES);
    device_close(dev);
}
