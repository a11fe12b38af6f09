/* The cases that compare every GPU kernel with its CPU reference, in `glim selftest` and in the kernel tests.
 * They live in cases/OP.c, and register themselves:
 *
 *     SELFTEST_CASE(rotate_pairs_halves, SELFTEST_SMALL)
 *     {
 *         rotate_args args = {.batch = SELFTEST_BATCH(t, {70, 1, SELFTEST_DECODE}, {0, 9, SELFTEST_PREFILL}),
 * ...}; args.x = selftest_random(t, FORMAT_BF16, 10 * 4 * 64, -1, 1); selftest_run(t, OP_ROTATE,
 * "portable/rotate", &args, sizeof args); selftest_expect_close(t, "x", args.x, 4e-3);
 *     }
 *
 * A tensor exists on both the CPU and the GPU (the two sides), between guard regions, until the case ends. A
 * case holds the CPU's pointer, and may edit the values through it until the next selftest_run() copies them
 * over. From then on each side keeps its own, so that runs can be chained. Random values are seeded by the
 * case's name. "Poison" is bytes of 0xFF: a NaN in every format, and -1. Activations are BF16. */
#pragma once

#include "ops/kernel.h"

/* Cases leave out the fields that are zero. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

typedef struct selftest_context selftest_context;

typedef enum {
    SELFTEST_SMALL, /* runs in the emulator too */
    SELFTEST_REAL,  /* a real shape for the self-test: its CPU side takes one core a second or two */
    SELFTEST_LARGE, /* only in the tests on a GPU */
    /* Only under --time, and with no CPU side: expectations are not checked, and random tensors, matrices
     * and state are made on the GPU, so that the case can neither read nor edit them. */
    SELFTEST_TIMED,
} selftest_size;

void selftest_register(const char *name, selftest_size size, void (*body)(selftest_context *t));

/* Start the name with the operation's, since filters match prefixes. The body gets `selftest_context *t`. */
#define SELFTEST_CASE(name, size)                                                                            \
    static void name(selftest_context *t);                                                                   \
    __attribute__((constructor)) static void register_##name(void)                                           \
    {                                                                                                        \
        selftest_register(#name, size, name);                                                                \
    }                                                                                                        \
    static void name(selftest_context *t)

/* ---- Tensors ---- */

/* Uniform in [low, high). */
void *selftest_random(selftest_context *t, weight_format format, int64_t count, float low, float high);
/* Poisoned: an output, or an input for the case to write. */
void *selftest_blank(selftest_context *t, weight_format format, int64_t count);
int32_t *selftest_blank_ints(selftest_context *t, int64_t count);
/* One number in [0, bound), or in [low, high). */
int32_t selftest_below(selftest_context *t, int32_t bound);
float selftest_uniform(selftest_context *t, float low, float high);
/* Writes `count` distinct numbers in [0, bound), in random order. */
void selftest_distinct(selftest_context *t, int32_t *out, int32_t count, int32_t bound);

/* A random matrix, whose products are about as large as its inputs. FP8 and NVFP4 scales spread over a factor
 * of 64. */
matrix selftest_matrix(selftest_context *t, weight_format format, int32_t n_out, int32_t n_in);
/* The same for every expert, in shuffled places. */
expert_matrices selftest_experts(selftest_context *t, weight_format format, int32_t n_experts, int32_t n_out,
                                 int32_t n_in);
/* Frequencies of base 10,000. */
rope_view selftest_rope(selftest_context *t, int32_t width, bool interleaved);

/* ---- Batches and state ---- */

typedef enum { SELFTEST_PREFILL, SELFTEST_DECODE, SELFTEST_PADDING } selftest_role;

typedef struct {
    int32_t position, n_tokens;
    selftest_role role; /* prefill comes last; the others have one token, except in a verify step */
    int32_t id;         /* which sequence it is, from 1; 0 means its place in the list */
} selftest_seq;

/* Moves pages and slots beyond 4 GiB of their views. Call it before making any batch. */
void selftest_place_state_far(selftest_context *t);
/* Assigns shuffled pages and slots, with some to spare, to sequences 1 to n_seqs. Only a case with several
 * batches needs it: otherwise the batch reserves what it uses. */
void selftest_reserve(selftest_context *t, int32_t n_seqs, int32_t max_length);
/* Every slot's number is below this. */
int32_t selftest_n_slots(const selftest_context *t);

/* max_length is exact; raise it to stand for a graph. */
batch_view selftest_batch(selftest_context *t, const selftest_seq *seqs, int32_t n_seqs);
batch_view selftest_batch_of(selftest_context *t, int32_t n_seqs, selftest_seq each);
/* A verify step, in which each sequence is padded to `run` tokens. */
batch_view selftest_verify_batch(selftest_context *t, const selftest_seq *seqs, int32_t n_seqs, int32_t run);
#define SELFTEST_BATCH(t, ...)                                                                               \
    selftest_batch(t, (selftest_seq[]){__VA_ARGS__},                                                         \
                   sizeof((selftest_seq[]){__VA_ARGS__}) / sizeof(selftest_seq))

typedef enum { SELFTEST_BEFORE_BATCH, SELFTEST_AFTER_BATCH } selftest_moment;

/* A BF16 row of `width` for each `pool` tokens, with a gap after each page. Rows that are complete at
 * that moment are uniform in [-1, 1), and all else is poison. */
paged_view selftest_pages(selftest_context *t, const batch_view *batch, selftest_moment moment, int32_t width,
                          int32_t pool);
/* The same in the FP8 formats. The values under one scale are uniform within a bound, which is 1, 1/2, ...
 * or 1/128 at random: a reader that takes a neighbour's scale is far off. Rotary values are within 1. */
paged_view selftest_fp8_latents(selftest_context *t, const batch_view *batch, selftest_moment moment,
                                int32_t kv_rank, int32_t rope_width);
paged_view selftest_fp8_keys(selftest_context *t, const batch_view *batch, selftest_moment moment,
                             int32_t width, int32_t pool);
/* `count` values for each slot, and a gap. Those of the batch's sequences that are past position 0 are
 * uniform in [-bound, bound), and all else is poison. */
slot_view selftest_slots(selftest_context *t, const batch_view *batch, weight_format format, int64_t count,
                         float bound);

/* ---- Running ---- */

/* Returns one of several kernels' names. The whole case runs for each that the GPU has, on the same values.
 */
const char *selftest_each(selftest_context *t, const char *const *names, int32_t n_names);
#define SELFTEST_EACH(t, ...)                                                                                \
    selftest_each(t, (const char *[]){__VA_ARGS__}, sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *))

/* Makes the GPU's later runs those of deterministic mode, with every token in this role. */
void selftest_set_role(selftest_context *t, token_role role);
/* What the next run must move and compute, for the rates that --time prints. */
void selftest_set_work(selftest_context *t, double n_bytes, double n_flops);
/* Runs the named GPU kernel on a copy of `args` whose pointers lead to the GPU's side, with poisoned
 * scratch, and then the CPU's kernel. Fails the case if the kernel does not support the arguments, or leaves
 * a guard region or a counter changed. --time times the last run of a case that is not small. */
void selftest_run(selftest_context *t, op_id op, const char *kernel_name, const void *args,
                  size_t args_bytes);
/* What the latest run's kernel would ask for, with other arguments. */
size_t selftest_scratch_bytes(const selftest_context *t, const void *args);
/* Gives the GPU the CPU's values of a tensor again, at the next run. */
void selftest_resend(selftest_context *t, const void *values);

/* ---- Expectations. `values` points anywhere into a tensor, or is a view's base; all is compared. ---- */

/* |gpu - cpu| <= tolerance |cpu| in the Euclidean norm, and no value is off by more than 8 tolerance
 * (its own size + the root mean square). Poison must be on both sides or on neither; all else is finite. */
void selftest_expect_close(selftest_context *t, const char *label, const void *values, double tolerance);
void selftest_expect_equal(selftest_context *t, const char *label, const void *values);
/* For an FP8 cache that the batch has just written: `width` is its kv_rank or its keys' width. Scales are
 * equal, at most one value in 500 is rounded the other way, and all else in the cache is equal. */
void selftest_expect_fp8_latents(selftest_context *t, const batch_view *batch, paged_view cache,
                                 int32_t width, int32_t rope_width);
void selftest_expect_fp8_keys(selftest_context *t, const batch_view *batch, paged_view cache, int32_t width);

/* For checks of the case's own: the same place in a copy of the GPU's side, as it is now. The copy
 * lasts until the case ends. Null in a SELFTEST_TIMED case. */
const void *selftest_fetch(selftest_context *t, const void *values);
/* Ends the case as failed unless the condition holds. */
void selftest_expect(selftest_context *t, bool condition, const char *format, ...) PRINTF_LIKE(3, 4);
