/* The CPU's GEMV for offloaded experts, in every format and every instruction set that this processor has. */
#include "ops/cpu/gemv/gemv.h"
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"
#include "ops/cpu_fixture.h"

#include <stdatomic.h>

/* The allocation is exact, so AddressSanitizer sees any read past the last row. */
static matrix filled_matrix(weight_format format, int32_t n_out, int32_t n_in)
{
    float bound = format == FORMAT_FP8_BLOCK ? 400 : 0.05F;
    void *data = poisoned((size_t)(n_out * format_row_bytes(format, n_in)));
    run_op(OP_FILL,
           &(fill_args){data, (int64_t)n_out * n_in, format, fixture.n_draws++, -bound, bound, n_in});
    int64_t n_scales = format_scale_count(format, n_out, n_in);
    float greatest_scale = format == FORMAT_FP8_BLOCK ? 2e-4F : 1e-2F;
    return (matrix){format, n_out, n_in, data,
                    n_scales ? random_floats(n_scales, greatest_scale / 4, greatest_scale) : NULL};
}

static bool is_taken(const int8_routines *routines, weight_format format)
{
    return !gemv_unsupported_reason(routines, &(matrix){.format = format, .n_in = 256});
}

/* Returns [n_tokens, n_outs]. Each token is prepared in two parts, as threads would. */
static float *multiply(const int8_routines *routines, const matrix *weight, const float *x, int32_t n_tokens,
                       int32_t first_out)
{
    int32_t n_in = weight->n_in, n_outs = weight->n_out - first_out;
    size_t input_bytes = gemv_input_bytes(weight);
    uint8_t *prepared = memset(aligned_alloc(64, n_tokens * input_bytes), 0xFF, n_tokens * input_bytes);
    const void *inputs[GEMV_MAX_TOKENS];
    for (int64_t i = 0; i < n_tokens; i++) {
        uint8_t *own = prepared + i * input_bytes;
        gemv_prepare(routines, own, x + i * n_in + RUN_VALUES, RUN_VALUES, n_in - RUN_VALUES, weight);
        gemv_prepare(routines, own, x + i * n_in, 0, RUN_VALUES, weight);
        inputs[i] = own;
    }
    float *out = poisoned((size_t)n_tokens * n_outs * sizeof *out);
    gemv(routines, &(gemv_args){*weight, first_out, n_outs, n_tokens, inputs, out, n_outs});
    free(prepared);
    return out;
}

/* Rounds each block to 255 levels of its own, as llama.cpp's Q8_0 (32 values) and Q8_K (256) do. */
static float *rounded_in_blocks(const float *x, int64_t count, int64_t block_values)
{
    float *rounded = poisoned(count * sizeof *rounded);
    for (int64_t first = 0; first < count; first += block_values) {
        double step = 1e-300;
        for (int64_t i = first; i < first + block_values; i++)
            step = fmax(step, fabsf(x[i]) / 127.0);
        for (int64_t i = first; i < first + block_values; i++)
            rounded[i] = (float)(rint(x[i] / step) * step);
    }
    return rounded;
}

static double dot(const float *a, const float *b, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static void with_each_format(void (*check)(const int8_routines *routines, weight_format format))
{
    const int8_routines *list[MAX_INT8_ROUTINES];
    int32_t n_sets = list_int8_routines(list);
    if (n_sets == 0)
        skip();
    for (int32_t i = 0; i < n_sets; i++) {
        print_message("%s\n", list[i]->name);
        for (int format = 0; format < N_FORMATS; format++) {
            assert_true(is_taken(list[i], format) || format == FORMAT_F16 || format == FORMAT_F32);
            if (is_taken(list[i], format))
                check(list[i], format);
        }
    }
}

/* Every 16 activations are integers times a power of two, and one of them is 127, so INT8 holds them exactly.
 */
static float *representable_activations(int64_t count)
{
    float *x = random_floats(count, -127, 127);
    for (int64_t i = 0; i < count; i++)
        x[i] = ldexpf(i % 16 == i / 16 % 16 ? copysignf(127, x[i]) : rintf(x[i]), (int)(i / 16 % 5) - 9);
    return x;
}

static void check_against_dequantised(const int8_routines *routines, weight_format format)
{
    enum {
        N_OUT = 8,
        FIRST_OUT = 1,
        N_OUTS = N_OUT - FIRST_OUT,
        N_TOKENS = 5,
        ZEROS = 2,
        WITH_NAN = 3,
        WITH_INFINITY = 4
    };
    /* Less than a step; a panel and a partial step; several panels. */
    const int32_t widths[] = {64, 1024 + 96, 2560};
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        int64_t n_in = ROUND_UP(widths[w], format_block_values(format));
        matrix weight = filled_matrix(format, N_OUT, (int32_t)n_in);
        float *x = representable_activations(N_TOKENS * n_in), *row = poisoned(n_in * sizeof *row);
        clear_floats(x + ZEROS * n_in, n_in);
        x[WITH_NAN * n_in + 41] = NAN;
        x[WITH_INFINITY * n_in + 7] = INFINITY;
        const float *out = multiply(routines, &weight, x, N_TOKENS, FIRST_OUT);
        assert_memory_equal(out, multiply(routines, &weight, x, 1, FIRST_OUT), N_OUTS * sizeof *out);
        for (int32_t j = 0; j < N_OUTS; j++) {
            load_matrix_rows(row, &weight, FIRST_OUT + j, 1);
            for (int64_t token = 0; token < WITH_NAN; token++) {
                const float *own = x + token * n_in;
                double exact = dot(row, own, n_in),
                       typical = sqrt(dot(row, row, n_in) * dot(own, own, n_in) / n_in);
                if (!(fabs(out[token * N_OUTS + j] - exact) <= 2e-5 * typical))
                    fail_msg("%s, %d wide: %g is not %g", format_name(format), (int)n_in,
                             out[token * N_OUTS + j], exact);
            }
            assert_false(isfinite(out[WITH_NAN * N_OUTS + j]) || isfinite(out[WITH_INFINITY * N_OUTS + j]));
        }
    }
}

TEST(products_agree_with_the_dequantised_weights)
{
    with_each_format(check_against_dequantised);
}

/* At a real width, with activations whose tails are long. Q8_0 is the finer of llama.cpp's two activation
 * formats. */
static void check_rounding_error(const int8_routines *routines, weight_format format)
{
    enum { N_OUT = 32, N_TOKENS = 12, N_IN = 4096 };
    /* The error comes from the activations, so one format with each range of levels stands for all. */
    if (format != FORMAT_Q4_K && format != FORMAT_IQ2_XS && format != FORMAT_Q8_0)
        return;
    matrix weight = filled_matrix(format, N_OUT, N_IN);
    float *x = random_floats((int64_t)N_TOKENS * N_IN, -1, 1), *row = poisoned(N_IN * sizeof *row);
    for (int i = 0; i < N_TOKENS * N_IN; i++)
        x[i] = copysignf(logf(fabsf(x[i]) + 1e-6F), x[i]);
    const float *out = multiply(routines, &weight, x, N_TOKENS, 0);
    const float *theirs[2] = {rounded_in_blocks(x, (int64_t)N_TOKENS * N_IN, 32),
                              rounded_in_blocks(x, (int64_t)N_TOKENS * N_IN, 256)};
    double squares = 0, our_errors = 0, their_errors[2] = {0};
    for (int32_t j = 0; j < N_OUT; j++) {
        load_matrix_rows(row, &weight, j, 1);
        for (int64_t token = 0; token < N_TOKENS; token++) {
            double exact = dot(row, x + token * N_IN, N_IN);
            squares += exact * exact;
            our_errors += pow(out[token * N_OUT + j] - exact, 2);
            for (int i = 0; i < 2; i++)
                their_errors[i] += pow(dot(row, theirs[i] + token * N_IN, N_IN) - exact, 2);
        }
    }
    print_message("%-8s relative error %.4f; with Q8_0 activations %.4f, with Q8_K %.4f\n",
                  format_name(format), sqrt(our_errors / squares), sqrt(their_errors[0] / squares),
                  sqrt(their_errors[1] / squares));
    assert_true(our_errors <= their_errors[0]);
}

TEST(activations_lose_less_than_in_the_formats_of_llama_cpp)
{
    with_each_format(check_rounding_error);
}

/* ---- The whole operation ---- */

enum { N_EXPERTS = 5, TOP_K = 3 };

static expert_matrices filled_experts(weight_format format, int32_t n_out, int32_t n_in)
{
    expert_pointers *table = poisoned(N_EXPERTS * sizeof *table);
    matrix m = {0};
    for (int i = N_EXPERTS - 1; i >= 0; i--) {
        m = filled_matrix(format, n_out, n_in);
        table[i] = (expert_pointers){m.data, m.scales};
    }
    return (expert_matrices){m, table};
}

/* The last expert is never chosen, token 1 chooses none, and the others get more tokens than one GEMV takes.
 */
static void check_experts(weight_format gated_format, weight_format down_format, int32_t width, int32_t inner,
                          double tolerance)
{
    enum { N_TOKENS = 2 * GEMV_MAX_TOKENS };
    int64_t n_values = (int64_t)N_TOKENS * width;
    int32_t ids[N_TOKENS * TOP_K];
    for (int i = 0; i < N_TOKENS * TOP_K; i++)
        ids[i] = i / TOP_K == 1 || i % 7 == 0 ? NO_EXPERT : (i / TOP_K + i % TOP_K) % (N_EXPERTS - 1);
    experts_args args = {
        .n_tokens = N_TOKENS, .n_experts = N_EXPERTS, .top_k = TOP_K, .ids = ids, .limit = 0.7F};
    args.topk_weights = random_floats((int64_t)N_TOKENS * TOP_K, 0, 1);
    args.gate = filled_experts(gated_format, inner, width);
    args.up = filled_experts(gated_format, inner, width);
    args.down = filled_experts(down_format, width, inner);
    void *x = blank(n_values), *shared = blank(n_values);
    store_floats(x, 0, random_floats(n_values, -2, 2), n_values, DTYPE_BF16);
    store_floats(shared, 0, random_floats(n_values, -0.01F, 0.01F), n_values, DTYPE_BF16);
    args.x = x;

    void *outs[2];
    for (int is_offloaded = 0; is_offloaded < 2; is_offloaded++) {
        args.out = outs[is_offloaded] = copy_of(shared, n_values * sizeof(bf16));
        args.is_in_host_memory = is_offloaded;
        assert_string_equal(run_op(OP_EXPERTS, &args)->name,
                            is_offloaded ? "cpu/offloaded" : "cpu/reference");
    }
    for (int64_t first = 0; first < n_values; first += width) {
        double squares = 0, errors = 0;
        for (int64_t i = first; i < first + width; i++) {
            squares += pow(get(outs[0], i), 2);
            errors += pow(get(outs[1], i) - get(outs[0], i), 2);
        }
        assert_true(sqrt(errors / squares) <= tolerance);
    }
}

TEST(offloaded_experts_agree_with_the_reference_kernel)
{
    check_experts(FORMAT_FP8_BLOCK, FORMAT_BF16, 544, 160, 1e-3);
    if (!best_int8_routines())
        skip();
    check_experts(FORMAT_IQ2_XS, FORMAT_IQ3_XXS, 256, 256, 0.015);
    check_experts(FORMAT_NVFP4, FORMAT_Q8_0, 544, 96, 0.015);
}

/* ---- NUMA ---- */

enum { N_TASKS = 1000, N_PAGES = 7 };

static atomic_int n_runs[N_TASKS];

static void count_run(const void *args, task *t)
{
    (void)args;
    n_runs[t->index]++;
}

static const void *page_of_task(const void *pages, int64_t index)
{
    return (const uint8_t *)pages + index % N_PAGES * NUMA_PAGE_BYTES;
}

/* The map is made up, so the threads of this host must also take the tasks of nodes that have no thread. */
TEST(every_task_runs_once_whichever_node_holds_its_memory)
{
    uint8_t nodes[N_PAGES] = {0, 3, 1, 3, 0, 3, 1};
    void *pages = xmalloc((size_t)N_PAGES * NUMA_PAGE_BYTES);
    numa_map map = {.start = (uintptr_t)pages, .n_nodes = 4, .nodes = nodes};
    op_context context = {.device = device_describe(fixture.dev)};
    run_tasks_near_memory((task_list){count_run, N_TASKS, .work = INT64_MAX}, &map, page_of_task, pages,
                          &context);
    for (int i = 0; i < N_TASKS; i++)
        assert_int_equal(n_runs[i], 1);
    free(pages);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(products_agree_with_the_dequantised_weights),
        WITH_FIXTURE(activations_lose_less_than_in_the_formats_of_llama_cpp),
        WITH_FIXTURE(offloaded_experts_agree_with_the_reference_kernel),
        WITH_FIXTURE(every_task_runs_once_whichever_node_holds_its_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
