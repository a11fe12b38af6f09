/* The CPU references of the two ends of expert parallelism's all-to-all: ep_dispatch and ep_combine. */
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"

static void dispatch_to_rank(const void *args, task *t)
{
    const ep_dispatch_args *a = args;
    size_t row_bytes = (size_t)a->width * (size_t)dtype_bytes(t->type);
    size_t top_k = (size_t)a->top_k;
    size_t first_row = (size_t)t->index * (size_t)a->n_tokens;
    int32_t count = 0;
    for (size_t token = 0; token < (size_t)a->n_tokens; token++) {
        bool is_sent = is_token_sent(a, (int64_t)token, (int32_t)t->index);
        a->places[first_row + token] = is_sent ? count : NOT_SENT;
        if (!is_sent)
            continue;
        size_t row = first_row + (size_t)count++;
        memcpy((uint8_t *)a->sent_x + row * row_bytes, (const uint8_t *)a->x + token * row_bytes, row_bytes);
        memcpy(a->sent_ids + row * top_k, a->ids + token * top_k, top_k * sizeof *a->ids);
        memcpy(a->sent_topk_weights + row * top_k, a->topk_weights + token * top_k,
               top_k * sizeof *a->topk_weights);
    }
    a->counts[t->index] = count;
}

static task_list ep_dispatch_tasks(const ep_dispatch_args *a)
{
    return (task_list){
        .run = dispatch_to_rank, .n_tasks = a->n_ranks, .work = (int64_t)a->n_tokens * a->top_k * a->width};
}

KERNEL_OF_TASKS(EP_DISPATCH, ep_dispatch);

static void combine_token(const void *args, task *t)
{
    const ep_combine_args *a = args;
    float *sum = task_floats(t, a->width);
    float *term = task_floats(t, a->width);
    load_floats(sum, a->out, t->index * a->width, a->width, t->type);
    for (int64_t rank = 0; rank < a->n_ranks; rank++) {
        int32_t place = a->places[rank * a->n_tokens + t->index];
        if (place == NOT_SENT)
            continue;
        load_floats(term, a->results, (rank * a->n_tokens + place) * a->width, a->width, t->type);
        simd()->blend(sum, 1, term, 1, a->width);
    }
    store_floats(a->out, t->index * a->width, sum, a->width, t->type);
}

static task_list ep_combine_tasks(const ep_combine_args *a)
{
    return (task_list){.run = combine_token,
                       .n_tasks = a->n_tokens,
                       .work = (int64_t)a->n_tokens * a->n_ranks * a->width,
                       .room_floats = 2 * (int64_t)a->width};
}

KERNEL_OF_TASKS(EP_COMBINE, ep_combine);
