/* `experts` for weights that are offloaded from a GPU, where each expert gets only a few tokens and the GPU
 * is waiting.
 *
 * All threads work on every expert, in four passes: prepare the activations; gate, up and SwiGLU; down; and
 * add up each token's experts. A pair is one token's use of one expert. */
#include "ops/cpu/gemv/gemv.h"
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"

/* A task's rows of one matrix. These take about 10 microseconds, so threads finish close together. */
enum { GATED_TASK_ROWS = 32, DOWN_TASK_ROWS = 64 };
enum { COMBINED_COLUMNS = 512 };

/* Consecutive pairs of one expert, as many as gemv() takes. */
typedef struct {
    int32_t expert, first_pair, n_pairs;
} pair_group;

/* Pairs are numbered in the order of their experts. */
typedef struct {
    const experts_args *args;
    const int8_routines *routines;
    int32_t *next_pairs; /* [n_experts], while sorting */
    int32_t *pair_of_id; /* [n_tokens, top_k] */
    pair_group *groups;  /* [n_groups] */
    int32_t n_groups, n_pairs;
    uint8_t *prepared_x;       /* [n_tokens, gemv_input_bytes(gate)] */
    uint8_t *prepared_inner;   /* [n_pairs, gemv_input_bytes(down)] */
    const void **gated_inputs; /* [n_pairs], into prepared_x */
    const void **down_inputs;  /* [n_pairs], into prepared_inner */
    float *results;            /* [n_pairs, down.n_out] */
} expert_job;

static size_t lay_out(expert_job *job, void *scratch, const op_context *context)
{
    const experts_args *a = job->args;
    int64_t max_pairs = (int64_t)a->n_tokens * a->top_k;
    bump_allocator memory = {.base = scratch};
    bump_alloc(&memory, 1, tasks_scratch_bytes(a->gate.arena.n_in, context));
    job->next_pairs = bump_alloc(&memory, a->n_experts, sizeof *job->next_pairs);
    job->pair_of_id = bump_alloc(&memory, max_pairs, sizeof *job->pair_of_id);
    job->groups = bump_alloc(&memory, max_pairs, sizeof *job->groups);
    job->gated_inputs = bump_alloc(&memory, max_pairs, sizeof *job->gated_inputs);
    job->down_inputs = bump_alloc(&memory, max_pairs, sizeof *job->down_inputs);
    job->prepared_x = bump_alloc(&memory, a->n_tokens, gemv_input_bytes(&a->gate.arena));
    job->prepared_inner = bump_alloc(&memory, max_pairs, gemv_input_bytes(&a->down.arena));
    job->results = bump_alloc(&memory, max_pairs * a->down.arena.n_out, sizeof *job->results);
    return memory.n_bytes;
}

/* A counting sort. */
static void group_pairs(expert_job *job)
{
    const experts_args *a = job->args;
    int32_t n_ids = a->n_tokens * a->top_k, *next = job->next_pairs;
    memset(next, 0, (size_t)a->n_experts * sizeof *next);
    for (int32_t i = 0; i < n_ids; i++)
        if (a->ids[i] != NO_EXPERT)
            next[a->ids[i]]++;
    for (int32_t expert = 0; expert < a->n_experts; expert++) {
        int32_t count = next[expert];
        for (int32_t done = 0; done < count; done += GEMV_MAX_TOKENS)
            job->groups[job->n_groups++] = (pair_group){.expert = expert,
                                                        .first_pair = job->n_pairs + done,
                                                        .n_pairs = MIN(GEMV_MAX_TOKENS, count - done)};
        next[expert] = job->n_pairs;
        job->n_pairs += count;
    }
    size_t x_bytes = gemv_input_bytes(&a->gate.arena), inner_bytes = gemv_input_bytes(&a->down.arena);
    for (int32_t i = 0; i < n_ids; i++) {
        if (a->ids[i] == NO_EXPERT)
            continue;
        int32_t pair = next[a->ids[i]]++;
        job->pair_of_id[i] = pair;
        job->gated_inputs[pair] = job->prepared_x + (size_t)(i / a->top_k) * x_bytes;
        job->down_inputs[pair] = job->prepared_inner + (size_t)pair * inner_bytes;
    }
}

static bool has_experts(const experts_args *a, int64_t token)
{
    for (int32_t k = 0; k < a->top_k; k++)
        if (a->ids[token * a->top_k + k] != NO_EXPERT)
            return true;
    return false;
}

static void prepare_token(const void *untyped, task *t)
{
    const expert_job *job = untyped;
    const matrix *gate = &job->args->gate.arena;
    if (!has_experts(job->args, t->index))
        return;
    float *x = task_floats(t, gate->n_in);
    load_floats(x, job->args->x, t->index * gate->n_in, gate->n_in, t->type);
    gemv_prepare(job->routines, job->prepared_x + (size_t)t->index * gemv_input_bytes(gate), x, 0, gate->n_in,
                 gate);
}

/* ---- The two GEMVs. A task is some rows of one group's matrix. ---- */

static int64_t count_tasks(const expert_job *job, const expert_matrices *all, int32_t task_rows)
{
    return (int64_t)job->n_groups * CEIL_DIV(all->arena.n_out, task_rows);
}

static const pair_group *group_of_task(const expert_job *job, const expert_matrices *all, int32_t task_rows,
                                       int64_t index)
{
    return &job->groups[index / CEIL_DIV(all->arena.n_out, task_rows)];
}

/* Leaves the inputs and the output to the caller. */
static gemv_args gemv_of_task(const expert_job *job, const expert_matrices *all, int32_t task_rows,
                              int64_t index)
{
    const pair_group *group = group_of_task(job, all, task_rows, index);
    gemv_args args = {.weight = all->arena, .n_tokens = group->n_pairs};
    args.weight.data = all->table[group->expert].data;
    args.weight.scales = all->table[group->expert].scales;
    args.first_out = (int32_t)(index % CEIL_DIV(all->arena.n_out, task_rows)) * task_rows;
    args.n_outs = MIN(task_rows, all->arena.n_out - args.first_out);
    return args;
}

static const void *first_weights(gemv_args args)
{
    return (const uint8_t *)args.weight.data +
           args.first_out * format_row_bytes(args.weight.format, args.weight.n_in);
}

static void run_gated(const void *untyped, task *t)
{
    const expert_job *job = untyped;
    const experts_args *a = job->args;
    const pair_group *group = group_of_task(job, &a->gate, GATED_TASK_ROWS, t->index);
    float halves[2][GEMV_MAX_TOKENS][GATED_TASK_ROWS];
    gemv_args part;
    for (int i = 0; i < 2; i++) {
        part = gemv_of_task(job, i == 0 ? &a->gate : &a->up, GATED_TASK_ROWS, t->index);
        part.inputs = job->gated_inputs + group->first_pair;
        part.out = halves[i][0];
        part.out_stride = GATED_TASK_ROWS;
        gemv(job->routines, &part);
    }
    for (int32_t i = 0; i < group->n_pairs; i++) {
        swiglu_floats(halves[0][i], halves[1][i], a->limit, part.n_outs);
        gemv_prepare(job->routines, (void *)job->down_inputs[group->first_pair + i], halves[0][i],
                     part.first_out, part.n_outs, &a->down.arena);
    }
}

static const void *gated_weights(const void *untyped, int64_t index)
{
    const expert_job *job = untyped;
    return first_weights(gemv_of_task(job, &job->args->gate, GATED_TASK_ROWS, index));
}

static void run_down(const void *untyped, task *t)
{
    const expert_job *job = untyped;
    const pair_group *group = group_of_task(job, &job->args->down, DOWN_TASK_ROWS, t->index);
    gemv_args part = gemv_of_task(job, &job->args->down, DOWN_TASK_ROWS, t->index);
    part.inputs = job->down_inputs + group->first_pair;
    part.out_stride = part.weight.n_out;
    part.out = job->results + group->first_pair * part.out_stride + part.first_out;
    gemv(job->routines, &part);
}

static const void *down_weights(const void *untyped, int64_t index)
{
    const expert_job *job = untyped;
    return first_weights(gemv_of_task(job, &job->args->down, DOWN_TASK_ROWS, index));
}

/* ---- The whole operation ---- */

static void combine(const void *untyped, task *t)
{
    const expert_job *job = untyped;
    const experts_args *a = job->args;
    int64_t width = a->down.arena.n_out, n_blocks = CEIL_DIV(width, COMBINED_COLUMNS);
    int64_t token = t->index / n_blocks, first = t->index % n_blocks * COMBINED_COLUMNS;
    int64_t count = MIN(COMBINED_COLUMNS, width - first);
    if (!has_experts(a, token))
        return;
    float sums[COMBINED_COLUMNS];
    load_floats(sums, a->out, token * width + first, count, t->type);
    for (int64_t i = token * a->top_k; i < (token + 1) * a->top_k; i++)
        if (a->ids[i] != NO_EXPERT)
            simd()->blend(sums, 1, job->results + job->pair_of_id[i] * width + first, a->topk_weights[i],
                          count);
    store_floats(a->out, token * width + first, sums, count, t->type);
}

static void run(const void *args, const op_context *context)
{
    const experts_args *a = args;
    expert_job job = {.args = a, .routines = best_int8_routines()};
    lay_out(&job, context->scratch, context);
    group_pairs(&job);
    if (job.n_pairs == 0)
        return;
    /* The threads are awake between the passes, so far less than usual is worth sharing among them. */
    int64_t n_in = a->gate.arena.n_in, n_out = a->down.arena.n_out,
            gemv_work = job.n_pairs * n_in * a->gate.arena.n_out;
    task_list preparing = {.run = prepare_token,
                           .n_tasks = a->n_tokens,
                           .work = 4 * a->n_tokens * n_in * SCALAR_WORK,
                           .room_floats = n_in};
    task_list gated = {
        .run = run_gated, .n_tasks = count_tasks(&job, &a->gate, GATED_TASK_ROWS), .work = 4 * gemv_work};
    task_list down = {
        .run = run_down, .n_tasks = count_tasks(&job, &a->down, DOWN_TASK_ROWS), .work = 4 * gemv_work};
    task_list combining = {.run = combine,
                           .n_tasks = a->n_tokens * CEIL_DIV(n_out, COMBINED_COLUMNS),
                           .work = 4 * job.n_pairs * n_out * SCALAR_WORK};
    const numa_map *map = numa_map_of(a->gate.arena.data);
    run_tasks(preparing, &job, context);
    run_tasks_near_memory(gated, map, gated_weights, &job, context);
    run_tasks_near_memory(down, map, down_weights, &job, context);
    run_tasks(combining, &job, context);
}

static const char *unsupported_reason(const void *args, const op_context *context)
{
    const experts_args *a = args;
    if (!a->is_in_host_memory)
        return "it is only for offloaded experts";
    if (context->activations != DTYPE_BF16)
        return "float32 activations ask for exact arithmetic";
    if (format_is_quantised(a->gate.arena.format) != format_is_quantised(a->up.arena.format))
        return "gate and up must both be quantised, or neither";
    const matrix *all[] = {&a->gate.arena, &a->up.arena, &a->down.arena};
    const char *reason = NULL;
    for (size_t i = 0; i < COUNT_OF(all) && !reason; i++)
        reason = gemv_unsupported_reason(best_int8_routines(), all[i]);
    return reason;
}

static size_t scratch_bytes(const void *args, const op_context *context)
{
    expert_job job = {.args = args};
    return lay_out(&job, NULL, context);
}

const kernel cpu_offloaded_experts = {.op = OP_EXPERTS,
                                      .name = "cpu/offloaded",
                                      .priority = 10,
                                      .unsupported_reason = unsupported_reason,
                                      .scratch_bytes = scratch_bytes,
                                      .run = run};
