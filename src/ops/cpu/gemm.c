#include "ops/cpu/gemm.h"

#include "ops/cpu/rows.h"

/* A task's tile of the result has enough tokens to repay dequantising the weights, and enough outputs to
 * repay loading the inputs. */
enum { BLOCK_ROWS = 96, BLOCK_OUTS = 64 };

/* Loading and dequantising a weight takes as long as using it for this many tokens. */
enum { DEQUANT_WORK = 8 };

typedef struct {
    const projection *projection;
    dtype x_type;
    int32_t n_tokens, n_groups;
    int32_t group_outs, group_blocks; /* of one group */
} product;

void multiply_floats(float *out, const float *x, int32_t n_tokens, const matrix *weight, int32_t first_out,
                     int32_t n_outs, float *panel)
{
    for (int32_t done = 0; done < n_outs; done += PANEL_ROWS) {
        int32_t count = MIN(PANEL_ROWS, n_outs - done);
        load_matrix_rows(panel, weight, first_out + done, count);
        simd()->dot_products(out + done, n_outs, x, n_tokens, panel, count, weight->n_in);
    }
}

static int64_t project_room_floats(int32_t n_in)
{
    return (int64_t)(BLOCK_ROWS + PANEL_ROWS) * n_in + (int64_t)BLOCK_ROWS * BLOCK_OUTS +
           nibble_room_floats(n_in);
}

/* The tasks' own scratch comes first, and then a block of tokens prepared for 4-bit weights. */
size_t project_scratch_bytes(int32_t n_in, const op_context *context)
{
    return tasks_scratch_bytes(project_room_floats(n_in), context) +
           (size_t)(NIBBLE_ROWS * nibble_input_bytes(n_in));
}

static void project_block(const void *args, task *t)
{
    const product *job = args;
    const projection *p = job->projection;
    int32_t block = (int32_t)(t->index % job->group_blocks);
    int32_t group = (int32_t)(t->index / job->group_blocks % job->n_groups);
    int64_t first_row = t->index / job->group_blocks / job->n_groups * BLOCK_ROWS;
    int32_t first_out = group * job->group_outs + block * BLOCK_OUTS;
    int32_t n_tokens = (int32_t)MIN(BLOCK_ROWS, job->n_tokens - first_row);
    int32_t n_outs = MIN(BLOCK_OUTS, job->group_outs - block * BLOCK_OUTS);
    int64_t n_in = p->weight.n_in, first_in = (int64_t)group * p->x_group_stride;

    float *x = task_floats(t, n_tokens * n_in), *out = task_floats(t, (int64_t)n_tokens * n_outs);
    for (int64_t row = 0; row < n_tokens; row++)
        load_floats(x + row * n_in, p->x, (first_row + row) * p->x_stride + first_in, n_in, job->x_type);
    multiply_floats(out, x, n_tokens, &p->weight, first_out, n_outs, task_floats(t, PANEL_ROWS * n_in));
    for (int64_t row = 0; row < n_tokens; row++)
        store_floats(p->out, (first_row + row) * p->out_stride + first_out, out + row * n_outs, n_outs,
                     p->out_is_f32 ? DTYPE_F32 : t->type);
}

/* ---- Four-bit weights ---- */

/* Several products of one shape, whose tokens are prepared back to back. */
typedef struct {
    const rows_product *products;
    dtype x_type;
    int32_t first_rows[NIBBLE_ROWS + 1], n_blocks;
    uint8_t *prepared;
} nibble_products;

static void prepare_row(const void *args, task *t)
{
    const nibble_products *job = args;
    int32_t index = 0;
    while (job->first_rows[index + 1] <= t->index)
        index++;
    const projection *p = &job->products[index].projection;
    float *x = task_floats(t, p->weight.n_in);
    load_floats(x, p->x, (t->index - job->first_rows[index]) * p->x_stride, p->weight.n_in, job->x_type);
    simd()->prepare_for_nibbles(job->prepared + t->index * nibble_input_bytes(p->weight.n_in), x, &p->weight);
}

static void project_nibble_block(const void *args, task *t)
{
    const nibble_products *job = args;
    int64_t index = t->index / job->n_blocks;
    const projection *p = &job->products[index].projection;
    int32_t n_tokens = job->products[index].n_tokens,
            first_out = (int32_t)(t->index % job->n_blocks) * BLOCK_OUTS;
    int32_t n_outs = MIN(BLOCK_OUTS, p->weight.n_out - first_out);
    float *out = task_floats(t, (int64_t)n_tokens * n_outs);
    simd()->nibble_products(
        out, n_outs, job->prepared + job->first_rows[index] * nibble_input_bytes(p->weight.n_in), n_tokens,
        &p->weight, first_out, n_outs, task_floats(t, nibble_room_floats(p->weight.n_in)));
    for (int64_t row = 0; row < n_tokens; row++)
        store_floats(p->out, row * p->out_stride + first_out, out + row * n_outs, n_outs,
                     p->out_is_f32 ? DTYPE_F32 : t->type);
}

/* The 4-bit path rounds a hundred times less than BF16 does, but float32 must stay the exact reference. */
static bool takes_nibbles(const projection *p, const op_context *context)
{
    return context->activations == DTYPE_BF16 && p->n_groups <= 1 && multiplies_nibbles(&p->weight);
}

/* The products may have up to NIBBLE_ROWS tokens in all. */
static void project_nibbles(const rows_product *products, int32_t count, dtype x_type,
                            const op_context *context)
{
    const matrix *shape = &products->projection.weight;
    int64_t room_floats = project_room_floats(shape->n_in);
    nibble_products job = {products, x_type, .n_blocks = CEIL_DIV(shape->n_out, BLOCK_OUTS),
                           .prepared =
                               (uint8_t *)context->scratch + tasks_scratch_bytes(room_floats, context)};
    for (int32_t i = 0; i < count; i++)
        job.first_rows[i + 1] = job.first_rows[i] + products[i].n_tokens;
    /* If the products will wake the threads, they may as well prepare the rows. */
    int64_t work = (int64_t)job.first_rows[count] * shape->n_in * shape->n_out;
    run_tasks((task_list){prepare_row, job.first_rows[count], work, room_floats}, &job, context);
    run_tasks((task_list){project_nibble_block, (int64_t)count * job.n_blocks, work, room_floats}, &job,
              context);
}

void project_together(const rows_product *products, int32_t count, dtype x_type, const op_context *context)
{
    int64_t n_tokens = 0;
    bool are_nibbles = true;
    for (int32_t i = 0; i < count; i++)
        n_tokens += products[i].n_tokens, are_nibbles &= takes_nibbles(&products[i].projection, context);
    if (are_nibbles && n_tokens <= NIBBLE_ROWS)
        project_nibbles(products, count, x_type, context);
    else
        for (int32_t i = 0; i < count; i++)
            project(&products[i].projection, products[i].n_tokens, x_type, context);
}

void project(const projection *p, int32_t n_tokens, dtype x_type, const op_context *context)
{
    if (takes_nibbles(p, context)) {
        int64_t out_bytes = dtype_bytes(p->out_is_f32 ? DTYPE_F32 : context->activations);
        for (int64_t first = 0; first < n_tokens; first += NIBBLE_ROWS) {
            rows_product some = {*p, (int32_t)MIN(NIBBLE_ROWS, n_tokens - first)};
            some.projection.x = (const uint8_t *)p->x + first * p->x_stride * dtype_bytes(x_type);
            some.projection.out = (uint8_t *)p->out + first * p->out_stride * out_bytes;
            project_nibbles(&some, 1, x_type, context);
        }
        return;
    }
    product job = {.projection = p, .x_type = x_type, .n_tokens = n_tokens, .n_groups = MAX(p->n_groups, 1)};
    job.group_outs = p->weight.n_out / job.n_groups;
    job.group_blocks = CEIL_DIV(job.group_outs, BLOCK_OUTS);
    task_list tasks = {
        .run = project_block,
        .n_tasks = (int64_t)CEIL_DIV(n_tokens, BLOCK_ROWS) * job.n_groups * job.group_blocks,
        .work = (int64_t)p->weight.n_out * p->weight.n_in * (n_tokens + DEQUANT_WORK),
        .room_floats = project_room_floats(p->weight.n_in),
    };
    run_tasks(tasks, &job, context);
}

static size_t linear_scratch_bytes(const void *args, const op_context *context)
{
    const linear_args *a = args;
    int32_t widest = 0;
    for (int32_t i = 0; i < a->n_parts; i++)
        widest = MAX(widest, a->parts[i].weight.n_in);
    return project_scratch_bytes(widest, context);
}

static void linear_run(const void *args, const op_context *context)
{
    const linear_args *a = args;
    for (int32_t i = 0; i < a->n_parts; i++)
        project(&a->parts[i], a->n_tokens, context->activations, context);
}

const kernel cpu_linear = {OP_LINEAR, "cpu/reference", 0, NULL, linear_scratch_bytes, linear_run};
