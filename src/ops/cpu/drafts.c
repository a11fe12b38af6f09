/* The CPU references of the operations of speculative decoding: join, feed, accept and rewind. */
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"
#include "ops/verify.h"

static void join_row(const void *args, task *t)
{
    const join_args *a = args;
    int64_t width = a->width;
    float *joined = task_floats(t, 2 * width);
    load_floats(joined, a->embeddings, t->index * width, width, t->type);
    load_floats(joined + width, a->hidden, a->hidden_rows[t->index] * width, width, t->type);
    rms_norm(joined, a->token_norm, a->width, a->norm_eps);
    rms_norm(joined + width, a->hidden_norm, a->width, a->norm_eps);
    store_floats(a->out, t->index * 2 * width, joined, 2 * width, t->type);
}

static task_list join_tasks(const join_args *a)
{
    int64_t n_values = 2 * (int64_t)a->width;
    return (task_list){join_row, a->n_tokens, .work = a->n_tokens * n_values * 16, .room_floats = n_values};
}

KERNEL_OF_TASKS(JOIN, join);

static void feed_one(const void *args, task *t)
{
    feed_sequence(args, (int32_t)t->index);
}

static task_list feed_tasks(const feed_args *a)
{
    return (task_list){feed_one, a->batch.n_seqs, .work = a->batch.n_tokens};
}

KERNEL_OF_TASKS(FEED, feed);

static void accept_one(const void *args, task *t)
{
    accept_sequence(args, (int32_t)t->index);
}

static task_list accept_tasks(const accept_args *a)
{
    return (task_list){accept_one, a->n_seqs, .work = a->n_tokens};
}

KERNEL_OF_TASKS(ACCEPT, accept);

static void rewind_one(const void *args, task *t)
{
    rewind_sequence(args, (int32_t)t->index);
}

static task_list rewind_tasks(const rewind_args *a)
{
    return (task_list){rewind_one, a->n_seqs, .work = a->n_tokens};
}

KERNEL_OF_TASKS(REWIND, rewind);
