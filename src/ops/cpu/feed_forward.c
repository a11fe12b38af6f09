/* The CPU references of mlp, route, experts and moe. They compute in F32, and round only their results. */
#include "ops/cpu/gemm.h"
#include "ops/cpu/rows.h"
#include "ops/cpu/topk.h"

/* Tokens go through a block this many at a time, which bounds its inner activations. */
enum { CHUNK_ROWS = 384 };

/* ---- One block ---- */

typedef struct {
    float *gate, *up; /* [CHUNK_ROWS, width] */
    int64_t width;
    float limit;
} inner_rows;

/* The GEMM's own scratch comes first. */
static inner_rows alloc_inner_rows(bump_allocator *c, int32_t n_tokens, const matrix *gate,
                                   const op_context *context)
{
    bump_alloc(c, 1, project_scratch_bytes(MAX(gate->n_in, gate->n_out), context));
    inner_rows inner = {.width = gate->n_out};
    inner.gate = bump_alloc(c, MIN(n_tokens, CHUNK_ROWS) * inner.width, sizeof(float));
    inner.up = bump_alloc(c, MIN(n_tokens, CHUNK_ROWS) * inner.width, sizeof(float));
    return inner;
}

enum { SWIGLU_RUN = 256 };

typedef struct {
    const inner_rows *inner;
    int64_t n_values;
} swiglu_job;

static void swiglu_run(const void *args, task *t)
{
    const swiglu_job *job = args;
    int64_t first = t->index * SWIGLU_RUN;
    swiglu_floats(job->inner->gate + first, job->inner->up + first, job->inner->limit,
                  MIN(SWIGLU_RUN, job->n_values - first));
}

/* The threads are awake, between two products, so even one token of a large model is worth sharing. */
static void apply_swiglu(const inner_rows *inner, int32_t n_tokens, const op_context *context)
{
    const int64_t AWAKE = 16;
    swiglu_job job = {inner, n_tokens * inner->width};
    run_tasks((task_list){swiglu_run, CEIL_DIV(job.n_values, SWIGLU_RUN),
                          .work = AWAKE * job.n_values * SCALAR_WORK},
              &job, context);
}

static projection dense_projection(matrix weight, const void *x, void *out, dtype out_type)
{
    return (projection){weight, x, out, weight.n_in, weight.n_out, .out_is_f32 = out_type == DTYPE_F32};
}

/* Runs at most CHUNK_ROWS tokens, with x and out in `type`. */
static void run_chunk(const mlp_args *a, dtype type, inner_rows inner, const op_context *context)
{
    projection gate = dense_projection(a->gate, a->x, inner.gate, DTYPE_F32);
    projection up = dense_projection(a->up, a->x, inner.up, DTYPE_F32);
    projection down = dense_projection(a->down, inner.gate, a->out, type);
    inner.limit = a->limit;
    project(&gate, a->n_tokens, type, context);
    project(&up, a->n_tokens, type, context);
    apply_swiglu(&inner, a->n_tokens, context);
    project(&down, a->n_tokens, DTYPE_F32, context);
}

static size_t mlp_scratch_bytes(const void *args, const op_context *context)
{
    const mlp_args *a = args;
    bump_allocator c = {0};
    alloc_inner_rows(&c, a->n_tokens, &a->gate, context);
    return c.n_bytes;
}

static void mlp_run(const void *args, const op_context *context)
{
    const mlp_args *a = args;
    bump_allocator c = {.base = context->scratch};
    inner_rows inner = alloc_inner_rows(&c, a->n_tokens, &a->gate, context);
    int64_t value_bytes = dtype_bytes(context->activations);
    for (int32_t first = 0; first < a->n_tokens; first += CHUNK_ROWS) {
        mlp_args chunk = *a;
        chunk.n_tokens = MIN(CHUNK_ROWS, a->n_tokens - first);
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
    float *topk_weights = a->topk_weights + t->index * a->top_k;
    if (a->batch.token_info[t->index].slot == NO_SLOT) {
        for (int32_t i = 0; i < a->top_k; i++)
            ids[i] = NO_EXPERT;
        clear_floats(topk_weights, a->top_k);
        return;
    }

    topk_heap best = {task_take(t, a->top_k, sizeof(ranked)), .capacity = a->top_k};
    for (int32_t expert = 0; expert < a->n_experts; expert++)
        topk_offer(&best, sigmoid(logits[expert]) + a->bias[expert], expert);
    topk_sort_best_first(&best);

    float total = 0;
    for (int32_t i = 0; i < a->top_k; i++) {
        ids[i] = best.entries[i].index;
        topk_weights[i] = sigmoid(logits[ids[i]]);
        total += topk_weights[i];
    }
    for (int32_t i = 0; i < a->top_k; i++)
        topk_weights[i] = (a->normalise ? topk_weights[i] / (total + 1e-20F) : topk_weights[i]) * a->scale;
}

static task_list route_tasks(const route_args *a)
{
    int64_t n_tokens = a->batch.n_tokens;
    return (task_list){route_row, n_tokens, .work = n_tokens * a->n_experts * SCALAR_WORK,
                       .room_floats = 2 * (int64_t)a->top_k};
}

KERNEL_OF_TASKS(ROUTE, route);

/* ---- Experts ---- */

/* A wave is the tokens of several experts, which run together so that the threads synchronise less often. */
enum { WAVE_EXPERTS = NIBBLE_ROWS / 2 };

typedef struct {
    inner_rows inner;
    float *x, *out;            /* [CHUNK_ROWS, n_in] and [CHUNK_ROWS, n_out]: the wave's rows */
    float *sums;               /* [n_tokens, n_out] */
    int64_t picks[CHUNK_ROWS]; /* each row's index in `ids` */
    int32_t n_picks, n_experts;
    rows_product gated[2 * WAVE_EXPERTS], down[WAVE_EXPERTS];
} expert_wave;

static void alloc_wave(expert_wave *w, bump_allocator *c, const experts_args *a, const op_context *context)
{
    int32_t chunk_rows = (int32_t)MIN((int64_t)a->n_tokens * a->top_k, CHUNK_ROWS);
    w->inner = alloc_inner_rows(c, chunk_rows, &a->gate.arena, context);
    w->inner.limit = a->limit;
    w->x = bump_alloc(c, (int64_t)chunk_rows * a->gate.arena.n_in, sizeof(float));
    w->out = bump_alloc(c, (int64_t)chunk_rows * a->down.arena.n_out, sizeof(float));
    w->sums = bump_alloc(c, (int64_t)a->n_tokens * a->down.arena.n_out, sizeof(float));
    w->n_picks = w->n_experts = 0;
}

static matrix matrix_of(const expert_matrices *all, int32_t expert)
{
    matrix m = all->arena;
    m.data = all->table[expert].data;
    m.scales = all->table[expert].scales;
    return m;
}

static void run_wave(const experts_args *a, expert_wave *w, const op_context *context)
{
    if (w->n_picks == 0)
        return;
    int64_t n_out = a->down.arena.n_out;
    project_together(w->gated, 2 * w->n_experts, DTYPE_F32, context);
    apply_swiglu(&w->inner, w->n_picks, context);
    project_together(w->down, w->n_experts, DTYPE_F32, context);
    for (int32_t i = 0; i < w->n_picks; i++)
        simd()->blend(w->sums + w->picks[i] / a->top_k * n_out, 1.0F, w->out + i * n_out,
                      a->topk_weights[w->picks[i]], n_out);
    w->n_picks = w->n_experts = 0;
}

static void add_pick(const experts_args *a, expert_wave *w, int64_t pick, const op_context *context)
{
    int32_t expert = a->ids[pick];
    bool is_new = w->n_picks == 0 || a->ids[w->picks[w->n_picks - 1]] != expert;
    if (w->n_picks == CHUNK_ROWS || (is_new && w->n_picks >= WAVE_EXPERTS))
        run_wave(a, w, context), is_new = true;
    int64_t row = w->n_picks++, n_in = a->gate.arena.n_in, index = (w->n_experts += is_new) - 1;
    float *x = w->x + row * n_in, *gate = w->inner.gate + row * w->inner.width;
    w->picks[row] = pick;
    load_floats(x, a->x, pick / a->top_k * n_in, n_in, context->activations);
    if (is_new) {
        float *up = w->inner.up + row * w->inner.width, *out = w->out + row * a->down.arena.n_out;
        w->gated[2 * index] =
            (rows_product){dense_projection(matrix_of(&a->gate, expert), x, gate, DTYPE_F32), 0};
        w->gated[2 * index + 1] =
            (rows_product){dense_projection(matrix_of(&a->up, expert), x, up, DTYPE_F32), 0};
        w->down[index] =
            (rows_product){dense_projection(matrix_of(&a->down, expert), gate, out, DTYPE_F32), 0};
    }
    w->gated[2 * index].n_tokens = w->gated[2 * index + 1].n_tokens = ++w->down[index].n_tokens;
}

static size_t experts_scratch_bytes(const void *args, const op_context *context)
{
    bump_allocator c = {0};
    expert_wave w;
    alloc_wave(&w, &c, args, context);
    return c.n_bytes;
}

/* A token adds up its experts in the order of their ids, so its result does not depend on the rest of the
 * batch. */
static void experts_run(const void *args, const op_context *context)
{
    const experts_args *a = args;
    INVARIANT(context->scratch);
    bump_allocator c = {.base = context->scratch};
    expert_wave w;
    alloc_wave(&w, &c, a, context);
    int64_t n_values = (int64_t)a->n_tokens * a->down.arena.n_out;
    load_floats(w.sums, a->out, 0, n_values, context->activations);
    for (int32_t expert = 0; expert < a->n_experts; expert++)
        for (int64_t pick = 0; pick < (int64_t)a->n_tokens * a->top_k; pick++)
            if (a->ids[pick] == expert)
                add_pick(a, &w, pick, context);
    run_wave(a, &w, context);
    store_floats(a->out, 0, w.sums, n_values, context->activations);
}

const kernel cpu_experts = {OP_EXPERTS, "cpu/reference", 0, NULL, experts_scratch_bytes, experts_run};

/* ---- The fused MoE block ---- */

static size_t moe_scratch_bytes(const void *args, const op_context *context)
{
    const moe_args *a = args;
    size_t for_blocks =
        MAX(mlp_scratch_bytes(&a->shared, context), experts_scratch_bytes(&a->routed, context));
    return MAX(for_blocks, route_scratch_bytes(&a->route, context));
}

static void moe_run(const void *args, const op_context *context)
{
    const moe_args *a = args;
    projection router = dense_projection(a->router, a->shared.x, (float *)a->route.logits, DTYPE_F32);
    project(&router, a->shared.n_tokens, context->activations, context);
    route_run(&a->route, context);
    mlp_run(&a->shared, context);
    experts_run(&a->routed, context);
}

const kernel cpu_moe = {OP_MOE, "cpu/reference", 0, NULL, moe_scratch_bytes, moe_run};
