/* Kimi delta attention on the CPU, as the plain recurrence. A task is one head of one sequence. */
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"

static const float L2_NORM_EPS = 1e-6F;

/* ---- The causal convolution ---- */

/* One head's channels of q, k or v. */
typedef struct {
    int64_t first_channel; /* in a row of qkv */
    float *window;         /* [conv_kernel_size, head_dim]: the latest inputs, oldest first */
    float *out;            /* [head_dim] */
} convolution;

static int64_t qkv_width(const kda_args *a)
{
    return 3 * (int64_t)a->n_heads * a->head_dim;
}

static convolution resume_convolution(const kda_args *a, const batch_seq *seq, int64_t first_channel, task *t)
{
    int64_t dim = a->head_dim;
    convolution c = {first_channel, task_floats(t, a->conv_kernel_size * dim), task_floats(t, dim)};
    clear_floats(c.window, a->conv_kernel_size * dim);
    for (int64_t age = 0; seq->position > 0 && age < a->conv_kernel_size - 1; age++)
        load_floats(c.window + (age + 1) * dim, slot_state(a->conv_state, seq->slot),
                    age * qkv_width(a) + first_channel, dim, t->type);
    return c;
}

static void convolve(const kda_args *a, convolution *c, int64_t row, dtype type)
{
    int64_t dim = a->head_dim, conv_kernel_size = a->conv_kernel_size, n_older = (conv_kernel_size - 1) * dim;
    memmove(c->window, c->window + dim, n_older * sizeof *c->window);
    load_floats(c->window + n_older, a->qkv, row * qkv_width(a) + c->first_channel, dim, type);
    for (int64_t i = 0; i < dim; i++) {
        const float *conv_weight = a->conv_weight + (c->first_channel + i) * conv_kernel_size;
        float sum = 0;
        for (int64_t tap = 0; tap < conv_kernel_size; tap++)
            sum += conv_weight[tap] * c->window[tap * dim + i];
        c->out[i] = silu(sum);
    }
}

static void save_convolution(const kda_args *a, const batch_seq *seq, const convolution *c, dtype type)
{
    int64_t dim = a->head_dim;
    for (int64_t age = 0; age < a->conv_kernel_size - 1; age++)
        store_floats(slot_state(a->conv_state, seq->slot), age * qkv_width(a) + c->first_channel,
                     c->window + (age + 1) * dim, dim, type);
}

/* ---- The recurrence ---- */

typedef struct {
    int64_t index;
    float *matrix; /* [key channel, value channel]; in the slot, unless the state update is skipped */
    convolution q, k, v;
    float *decay, *probe, *error, *gate, *out; /* [head_dim] */
} kda_head;

static void normalise(float *x, int64_t count, float length)
{
    scale_floats(x, length / sqrtf(sum_of_squares(x, count) + L2_NORM_EPS), count);
}

/* The delta rule: the state decays, is corrected so that k recalls v, and is then read with q. */
static void update_and_read(kda_head *h, int32_t dim, float beta)
{
    const vector_routines *routines = simd();
    const float *q = h->q.out, *k = h->k.out, *v = h->v.out;
    for (int32_t i = 0; i < dim; i++)
        h->probe[i] = -k[i] * h->decay[i];
    memcpy(h->error, v, dim * sizeof *v);
    routines->add_weighted_rows(h->error, 1, h->probe, 0, h->matrix, dim, dim);
    for (int64_t i = 0; i < dim; i++)
        routines->blend(h->matrix + i * dim, h->decay[i], h->error, beta * k[i], dim);
    clear_floats(h->out, dim);
    routines->add_weighted_rows(h->out, 1, q, 0, h->matrix, dim, dim);
}

static void advance(const kda_args *a, kda_head *h, int64_t row, dtype type)
{
    int32_t dim = a->head_dim;
    int64_t offset = (row * a->n_heads + h->index) * dim;
    convolve(a, &h->q, row, type);
    convolve(a, &h->k, row, type);
    convolve(a, &h->v, row, type);
    normalise(h->q.out, dim, 1.0F / sqrtf((float)dim));
    normalise(h->k.out, dim, 1.0F);

    float rate = expf(a->a_log[h->index]);
    load_floats(h->decay, a->forget, offset, dim, type);
    for (int32_t i = 0; i < dim; i++)
        h->decay[i] = expf(a->gate_bound * sigmoid(rate * (h->decay[i] + a->dt_bias[h->index * dim + i])));
    update_and_read(h, dim, sigmoid(a->beta[row * a->n_heads + h->index]));
    if (!a->out)
        return;

    rms_norm(h->out, a->norm, dim, a->norm_eps);
    load_floats(h->gate, a->gate, offset, dim, type);
    for (int32_t i = 0; i < dim; i++)
        h->out[i] *= sigmoid(h->gate[i]);
    store_floats(a->out, offset, h->out, dim, type);
}

static void run_head(const void *args, task *t)
{
    const kda_args *a = args;
    const batch_seq *seq = &a->batch.seqs[t->index / a->n_heads];
    int64_t dim = a->head_dim, n_channels = a->n_heads * dim, end_row = seq->first_row + seq->n_tokens;
    kda_head h = {.index = t->index % a->n_heads, .out = task_floats(t, dim)};
    int64_t end_of_run =
        is_verify_step(&a->batch) ? seq->first_row + a->batch.n_tokens / a->batch.n_seqs : end_row;
    clear_floats(h.out, dim);
    for (int64_t row = seq->slot == NO_SLOT ? seq->first_row : end_row; a->out && row < end_of_run; row++)
        store_floats(a->out, row * n_channels + h.index * dim, h.out, dim, t->type);
    if (seq->slot == NO_SLOT)
        return;

    h.decay = task_floats(t, dim);
    h.probe = task_floats(t, dim);
    h.error = task_floats(t, dim);
    h.gate = task_floats(t, dim);
    h.q = resume_convolution(a, seq, h.index * dim, t);
    h.k = resume_convolution(a, seq, n_channels + h.index * dim, t);
    h.v = resume_convolution(a, seq, 2 * n_channels + h.index * dim, t);
    h.matrix = (float *)slot_state(a->recurrent_state, seq->slot) + h.index * dim * dim;
    if (a->skips_state_update)
        h.matrix = memcpy(task_floats(t, dim * dim), h.matrix, dim * dim * sizeof *h.matrix);
    if (seq->position == 0)
        clear_floats(h.matrix, dim * dim);

    for (int64_t row = seq->first_row; row < end_row; row++)
        advance(a, &h, row, t->type);
    if (a->skips_state_update)
        return;

    save_convolution(a, seq, &h.q, t->type);
    save_convolution(a, seq, &h.k, t->type);
    save_convolution(a, seq, &h.v, t->type);
}

static task_list kda_tasks(const kda_args *a)
{
    int64_t dim = a->head_dim;
    return (task_list){
        .run = run_head,
        .n_tasks = (int64_t)a->batch.n_seqs * a->n_heads,
        .work = dim * a->n_heads * a->batch.n_tokens * 6 * (dim + SCALAR_WORK),
        .room_floats = (5 + 3 * (a->conv_kernel_size + 1) + (a->skips_state_update ? dim : 0)) * dim,
    };
}

KERNEL_OF_TASKS(KDA, kda);
