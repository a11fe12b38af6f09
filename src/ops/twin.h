/* The cases that compare every GPU kernel with its CPU twin, in `glim selftest` and in the tests. They live
 * in twins/OP.c, and register themselves:
 *
 *     TWIN_CASE(rotate_pairs_halves, TWIN_SMALL)
 *     {
 *         rotate_args args = {.batch = TWIN_BATCH(t, {70, 1, TWIN_GENERATING}, {0, 9, TWIN_PROMPT}), ...};
 *         args.x = twin_random(t, FORMAT_BF16, 10 * 4 * 64, -1, 1);
 *         twin_run(t, OP_ROTATE, "portable/rotate", &args, sizeof args);
 *         twin_expect_close(t, "x", args.x, 4e-3);
 *     }
 *
 * A tensor exists on both sides, between guard regions, until the case ends. A case holds the CPU's
 * pointer, and may edit the values through it until the next twin_run() copies them over. From then on
 * each side keeps its own, so that runs can be chained. Random values are seeded by the case's name.
 * "Poison" is bytes of 0xFF: a NaN in every format, and -1. Activations are BF16. */
#pragma once

#include "ops/kernel.h"

/* Cases leave out the fields that are zero. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

typedef struct twin twin;

typedef enum {
    TWIN_SMALL, /* runs in the emulator too */
    TWIN_REAL,  /* a real shape for the self-test: its CPU side takes one core a second or two */
    TWIN_LARGE, /* only in the tests on a GPU */
    /* Only under --time, and with no CPU side: expectations are not checked, and random tensors, matrices
     * and state are made on the GPU, so that the case can neither read nor edit them. */
    TWIN_TIMED,
} twin_size;

void twin_register(const char *name, twin_size size, void (*body)(twin *t));

/* Start the name with the operation's, which is what filters match. The body gets `twin *t`. */
#define TWIN_CASE(name, size)                                                                                \
    static void name(twin *t);                                                                               \
    __attribute__((constructor)) static void register_##name(void)                                           \
    {                                                                                                        \
        twin_register(#name, size, name);                                                                    \
    }                                                                                                        \
    static void name(twin *t)

/* ---- Tensors ---- */

/* Uniform in [low, high). */
void *twin_random(twin *t, weight_format format, int64_t count, float low, float high);
/* Poisoned: an output, or an input for the case to write. */
void *twin_blank(twin *t, weight_format format, int64_t count);
int32_t *twin_blank_ints(twin *t, int64_t count);
/* One number in [0, bound), or in [low, high). */
int32_t twin_below(twin *t, int32_t bound);
float twin_uniform(twin *t, float low, float high);
/* Writes `count` distinct numbers in [0, bound), in random order. */
void twin_distinct(twin *t, int32_t *out, int32_t count, int32_t bound);

/* Its products are about as large as its inputs. FP8 and NVFP4 scales spread over a factor of 64. */
matrix twin_matrix(twin *t, weight_format format, int32_t n_out, int32_t n_in);
/* The same for every expert, in shuffled places. */
expert_matrices twin_experts(twin *t, weight_format format, int32_t n_experts, int32_t n_out, int32_t n_in);
/* Frequencies of base 10,000. */
rope_view twin_rope(twin *t, int32_t width, bool interleaved);

/* ---- Batches and state ---- */

typedef enum { TWIN_PROMPT, TWIN_GENERATING, TWIN_PADDING } twin_role;

typedef struct {
    int32_t position, n_rows;
    twin_role role; /* prompts come last; the others have one row, except in a round */
    int32_t id;     /* which sequence it is, from 1; 0 means its place in the list */
} twin_seq;

/* Moves pages and slots beyond 4 GiB of their views. Call it before making any batch. */
void twin_place_state_far(twin *t);
/* Deals shuffled pages and slots, with some to spare, to sequences 1 to n_seqs. Only a case with several
 * batches needs it: otherwise the batch reserves what it uses. */
void twin_reserve(twin *t, int32_t n_seqs, int32_t max_length);
/* Every slot is below it. */
int32_t twin_n_slots(const twin *t);

/* max_length is exact; raise it to stand for a graph. */
batch_view twin_batch(twin *t, const twin_seq *seqs, int32_t n_seqs);
batch_view twin_batch_of(twin *t, int32_t n_seqs, twin_seq each);
/* Each sequence is padded to `run` rows. */
batch_view twin_round(twin *t, const twin_seq *seqs, int32_t n_seqs, int32_t run);
#define TWIN_BATCH(t, ...)                                                                                   \
    twin_batch(t, (twin_seq[]){__VA_ARGS__}, sizeof((twin_seq[]){__VA_ARGS__}) / sizeof(twin_seq))

typedef enum { TWIN_BEFORE_BATCH, TWIN_AFTER_BATCH } twin_moment;

/* A BF16 row of `width` for each `pool` tokens, with a gap after each page. Rows that are complete at
 * that moment are uniform in [-1, 1), and all else is poison. */
paged_view twin_pages(twin *t, const batch_view *batch, twin_moment moment, int32_t width, int32_t pool);
/* The same in the FP8 formats. The values under one scale are uniform within a bound, which is 1, 1/2, ...
 * or 1/128 at random: a reader that takes a neighbour's scale is far off. Rotary values are within 1. */
paged_view twin_fp8_latents(twin *t, const batch_view *batch, twin_moment moment, int32_t kv_rank,
                            int32_t rope_width);
paged_view twin_fp8_keys(twin *t, const batch_view *batch, twin_moment moment, int32_t width, int32_t pool);
/* `count` values for each slot, and a gap. Those of the batch's sequences that are past position 0 are
 * uniform in [-bound, bound), and all else is poison. */
slot_view twin_slots(twin *t, const batch_view *batch, weight_format format, int64_t count, float bound);

/* ---- Running ---- */

/* One of several kernels' names. The whole case runs for each that the GPU has, on the same values. */
const char *twin_each(twin *t, const char *const *names, int32_t n_names);
#define TWIN_EACH(t, ...)                                                                                    \
    twin_each(t, (const char *[]){__VA_ARGS__}, sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *))

/* What the next run must move and compute, for the rates that --time prints. */
void twin_set_work(twin *t, double n_bytes, double n_flops);
/* Runs the named GPU kernel on a copy of `args` whose pointers lead to the GPU's side, with poisoned
 * scratch, and then the CPU's kernel. Fails the case if the kernel is unfit, or leaves a guard region
 * or a counter changed. --time times the last run of a case that is not small. */
void twin_run(twin *t, op_id op, const char *kernel_name, const void *args, size_t args_bytes);
/* What the latest run's kernel would ask for, with other arguments. */
size_t twin_scratch_bytes(const twin *t, const void *args);
/* Gives the GPU the CPU's values of a tensor again, at the next run. */
void twin_resend(twin *t, const void *values);

/* ---- Expectations. `values` points anywhere into a tensor, or is a view's base; all is compared. ---- */

/* |gpu - cpu| <= tolerance |cpu| in the Euclidean norm, and no value is off by more than 8 tolerance
 * (its own size + the root mean square). Poison must be on both sides or on neither; all else is finite. */
void twin_expect_close(twin *t, const char *label, const void *values, double tolerance);
void twin_expect_equal(twin *t, const char *label, const void *values);
/* For an FP8 cache that the batch has just written: `width` is its kv_rank or its keys' width. Scales are
 * equal, at most one value in 500 is rounded the other way, and all else in the cache is equal. */
void twin_expect_fp8_latents(twin *t, const batch_view *batch, paged_view cache, int32_t width,
                             int32_t rope_width);
void twin_expect_fp8_keys(twin *t, const batch_view *batch, paged_view cache, int32_t width);

/* For checks of the case's own: the same place in a copy of the GPU's side, as it is now. The copy
 * lasts until the case ends. Null in a TWIN_TIMED case. */
const void *twin_fetch(twin *t, const void *values);
/* Ends the case as failed unless the condition holds. */
void twin_expect(twin *t, bool condition, const char *format, ...) PRINTF_LIKE(3, 4);
