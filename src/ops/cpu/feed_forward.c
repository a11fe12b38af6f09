/* Feed-forward blocks on the CPU: mlp, route and experts. Nothing is rounded before an operation's end. */
#include "ops/cpu/product.h"
#include "ops/cpu/ranking.h"
#include "ops/cpu/rows.h"

/* Rows go through a block this many at a time, which bounds its inner activations. */
enum { CHUNK_ROWS = 384 };

/* ---- One block ---- */

typedef struct {
    float *gate, *up; /* [CHUNK_ROWS, width] */
    int64_t width;
    float limit;
} inner_rows;

/* The products' part comes first in the scratch. */
static inner_rows carve_inner_rows(carver *c, int32_t n_rows, const matrix *gate, const op_context *context)
{
    carve(c, 1, project_scratch_bytes(MAX(gate->n_in, gate->n_out), context));
    inner_rows inner = {.width = gate->n_out};
    inner.gate = carve(c, MIN(n_rows, CHUNK_ROWS) * inner.width, sizeof(float));
    inner.up = carve(c, MIN(n_rows, CHUNK_ROWS) * inner.width, sizeof(float));
    return inner;
}

static void swiglu_row(const void *args, task *t)
{
    const inner_rows *inner = args;
    float *gate = inner->gate + t->index * inner->width;
    const float *up = inner->up + t->index * inner->width;
    swiglu_floats(gate, up, inner->limit, inner->width);
}

static projection dense_projection(matrix weight, const void *x, void *out, dtype out_type)
{
    return (projection){weight, x, out, weight.n_in, weight.n_out, .out_is_f32 = out_type == DTYPE_F32};
}

/* At most CHUNK_ROWS rows, with x and out in `type`. */
static void run_chunk(const mlp_args *a, dtype type, inner_rows inner, const op_context *context)
{
    projection gate = dense_projection(a->gate, a->x, inner.gate, DTYPE_F32);
    projection up = dense_projection(a->up, a->x, inner.up, DTYPE_F32);
    projection down = dense_projection(a->down, inner.gate, a->out, type);
    inner.limit = a->limit;
    project(&gate, a->n_rows, type, context);
    project(&up, a->n_rows, type, context);
    run_tasks((task_list){swiglu_row, a->n_rows, .work = a->n_rows * inner.width * SCALAR_WORK}, &inner,
              context);
    project(&down, a->n_rows, DTYPE_F32, context);
}

static size_t mlp_scratch_bytes(const void *args, const op_context *context)
{
    const mlp_args *a = args;
    carver c = {0};
    carve_inner_rows(&c, a->n_rows, &a->gate, context);
    return c.n_bytes;
}

static void mlp_run(const void *args, const op_context *context)
{
    const mlp_args *a = args;
    carver c = {.base = context->scratch};
    inner_rows inner = carve_inner_rows(&c, a->n_rows, &a->gate, context);
    int64_t value_bytes = dtype_bytes(context->activations);
    for (int32_t first = 0; first < a->n_rows; first += CHUNK_ROWS) {
        mlp_args chunk = *a;
        chunk.n_rows = MIN(CHUNK_ROWS, a->n_rows - first);
        chunk.x = (const uint8_t *)a->x + first * value_bytes * a->gate.n_in;
        chunk.out = (uint8_t *)a->out + first * value_bytes * a->down.n_out;
        run_chunk(&chunk, context->activations, inner, context);
    }
}

const kernel cpu_mlp = {OP_MLP, "cpu/reference", 0, NULL, mlp_scratch_bytes, mlp_run};

/* ---- Routing ---- */

static void route_row(const void *args, task *t)
{
    const route_args *a = args;
    const float *logits = a->logits + t->index * a->n_experts;
    int32_t *ids = a->ids + t->index * a->top_k;
    float *shares = a->shares + t->index * a->top_k;
    if (a->batch.rows[t->index].slot == NO_SLOT) {
        for (int32_t i = 0; i < a->top_k; i++)
            ids[i] = NO_EXPERT;
        clear_floats(shares, a->top_k);
        return;
    }

    ranking best = {task_take(t, a->top_k, sizeof(ranked)), .capacity = a->top_k};
    for (int32_t expert = 0; expert < a->n_experts; expert++)
        ranking_offer(&best, sigmoid(logits[expert]) + a->bias[expert], expert);
    ranking_sort_best_first(&best);

    float total = 0;
    for (int32_t i = 0; i < a->top_k; i++) {
        ids[i] = best.entries[i].index;
        shares[i] = sigmoid(logits[ids[i]]);
        total += shares[i];
    }
    for (int32_t i = 0; i < a->top_k; i++)
        shares[i] = (a->normalise ? shares[i] / (total + 1e-20F) : shares[i]) * a->scale;
}

static task_list route_tasks(const route_args *a)
{
    int64_t n_rows = a->batch.n_rows;
    return (task_list){route_row, n_rows, .work = n_rows * a->n_experts * SCALAR_WORK,
                       .room_floats = 2 * (int64_t)a->top_k};
}

KERNEL_OF_TASKS(ROUTE, route);

/* ---- Experts ---- */

typedef struct {
    inner_rows inner;
    float *x, *out; /* [CHUNK_ROWS, n_in] and [CHUNK_ROWS, n_out]: some of one expert's rows */
    int64_t *picks; /* [n_rows]: the places in `ids` that name that expert */
    float *sums;    /* [n_rows, n_out] */
} experts_scratch;

static experts_scratch carve_experts(carver *c, const experts_args *a, const op_context *context)
{
    int64_t n_rows = a->n_rows, chunk_rows = MIN(n_rows, CHUNK_ROWS);
    experts_scratch s = {.inner = carve_inner_rows(c, a->n_rows, &a->gate.arena, context)};
    s.x = carve(c, chunk_rows * a->gate.arena.n_in, sizeof(float));
    s.out = carve(c, chunk_rows * a->down.arena.n_out, sizeof(float));
    s.picks = carve(c, n_rows, sizeof *s.picks);
    s.sums = carve(c, n_rows * a->down.arena.n_out, sizeof(float));
    return s;
}

static matrix matrix_of(const expert_matrices *all, int32_t expert)
{
    matrix m = all->arena;
    m.data = all->table[expert].data;
    m.scales = all->table[expert].scales;
    return m;
}

static void add_expert(const experts_args *a, int32_t expert, const experts_scratch *s,
                       const op_context *context)
{
    int32_t n_picks = 0;
    for (int64_t i = 0; i < (int64_t)a->n_rows * a->top_k; i++)
        if (a->ids[i] == expert)
            s->picks[n_picks++] = i;

    int64_t n_in = a->gate.arena.n_in, n_out = a->down.arena.n_out;
    for (int32_t first = 0; first < n_picks; first += CHUNK_ROWS) {
        const int64_t *picks = s->picks + first;
        mlp_args chunk = {
            .n_rows = MIN(CHUNK_ROWS, n_picks - first),
            .x = s->x,
            .out = s->out,
            .gate = matrix_of(&a->gate, expert),
            .up = matrix_of(&a->up, expert),
            .down = matrix_of(&a->down, expert),
            .limit = a->limit,
        };
        for (int32_t i = 0; i < chunk.n_rows; i++)
            load_floats(s->x + i * n_in, a->x, picks[i] / a->top_k * n_in, n_in, context->activations);
        run_chunk(&chunk, DTYPE_F32, s->inner, context);
        for (int32_t i = 0; i < chunk.n_rows; i++)
            simd()->blend(s->sums + picks[i] / a->top_k * n_out, 1.0F, s->out + i * n_out,
                          a->shares[picks[i]], n_out);
    }
}

static size_t experts_scratch_bytes(const void *args, const op_context *context)
{
    carver c = {0};
    carve_experts(&c, args, context);
    return c.n_bytes;
}

/* A row sums its experts in the order of their ids, whichever other rows share them. */
static void experts_run(const void *args, const op_context *context)
{
    const experts_args *a = args;
    INVARIANT(context->scratch);
    carver c = {.base = context->scratch};
    experts_scratch s = carve_experts(&c, a, context);
    int64_t n_values = (int64_t)a->n_rows * a->down.arena.n_out;
    load_floats(s.sums, a->out, 0, n_values, context->activations);
    for (int32_t expert = 0; expert < a->n_experts; expert++)
        add_expert(a, expert, &s, context);
    store_floats(a->out, 0, s.sums, n_values, context->activations);
}

const kernel cpu_experts = {OP_EXPERTS, "cpu/reference", 0, NULL, experts_scratch_bytes, experts_run};
