/* The CPU references of the operations that only draft models use: block_conv, draft_logits and rescore. */
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"

static void convolve_row(const void *args, task *t)
{
    const block_conv_args *a = args;
    int64_t width = a->width, n_groups = width / a->group_width;
    float *sum = task_floats(t, width), *x = task_floats(t, width), *deltas = task_floats(t, n_groups);
    clear_floats(sum, width);
    for (int64_t k = 0; k < a->kernel_size && k * a->n_seqs <= t->index; k++) {
        int64_t tap = (int64_t)a->side * a->kernel_size + k;
        load_floats(x, a->x, (t->index - k * a->n_seqs) * width, width, t->type);
        load_floats(deltas, a->deltas, (t->index * 2 * a->kernel_size + tap) * n_groups, n_groups, t->type);
        for (int64_t c = 0; c < width; c++)
            sum[c] += x[c] * (a->base[tap * width + c] + deltas[c / a->group_width]);
    }
    store_floats(a->out, t->index * width, sum, width, t->type);
}

static task_list block_conv_tasks(const block_conv_args *a)
{
    int64_t width = a->width;
    return (task_list){convolve_row, a->n_tokens,
                       .work = a->n_tokens * width * a->kernel_size * SCALAR_WORK / 4,
                       .room_floats = 3 * width};
}

KERNEL_OF_TASKS(BLOCK_CONV, block_conv);

static void scatter_row(const void *args, task *t)
{
    const draft_logits_args *a = args;
    for (int32_t token = 0; token < a->vocab_size; token++)
        a->out[t->index * a->vocab_size + token] = draft_logit(a, t->index, token);
}

static task_list draft_logits_tasks(const draft_logits_args *a)
{
    return (task_list){scatter_row, a->n_tokens,
                       .work = (int64_t)a->n_tokens * a->vocab_size * SCALAR_WORK / 8};
}

KERNEL_OF_TASKS(DRAFT_LOGITS, draft_logits);

static void rescore_row(const void *args, task *t)
{
    const rescore_args *a = args;
    const sample_result *candidates = &a->candidates[t->index];
    int64_t rank = a->successors.n_in;
    float *out = a->out + t->index * a->successors.n_out;
    float *hidden = task_floats(t, rank), *predecessor = task_floats(t, rank),
          *successor = task_floats(t, rank);
    load_floats(hidden, a->hidden, t->index * rank, rank, t->type);
    load_floats(predecessor, a->predecessors, t->index * rank, rank, t->type);
    for (int32_t token = 0; token < a->successors.n_out; token++)
        out[token] = UNDRAFTED_LOGIT;
    for (int32_t i = 0; i < a->n_candidates && !candidates->is_broken; i++) {
        float score = 0;
        load_matrix_rows(successor, &a->successors, candidates->top_ids[i], 1);
        for (int64_t c = 0; c < rank; c++)
            score += hidden[c] * predecessor[c] * successor[c];
        out[candidates->top_ids[i]] = candidates->top_logprobs[i] + score;
    }
}

static task_list rescore_tasks(const rescore_args *a)
{
    return (task_list){rescore_row, a->n_tokens, .work = (int64_t)a->n_tokens * a->successors.n_out * 4,
                       .room_floats = 3LL * a->successors.n_in};
}

KERNEL_OF_TASKS(RESCORE, rescore);
