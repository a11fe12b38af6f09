/* The CPU reference of `fill`, which makes dummy weights. */
#include "ops/cpu/tasks.h"
#include "ops/random_rows.h"

enum { FILL_BLOCK = 1 << 14 };

static void fill_block(const void *args, task *t)
{
    const fill_args *a = args;
    int64_t first = t->index * FILL_BLOCK, end = MIN(first + FILL_BLOCK, a->count);
    for (int64_t i = first; i < end; i++) {
        float value = fill_value(a->seed, i, a->low, a->high);
        if (a->format == FORMAT_F32)
            ((float *)a->out)[i] = value;
        else if (a->format == FORMAT_BF16)
            ((bf16 *)a->out)[i] = bf16_from_float(value);
        else
            ((uint8_t *)a->out)[i] = fp8_from_float(value);
    }
}

static void fill_words(const void *args, task *t)
{
    const fill_args *a = args;
    row_layout layout = row_layout_of(a->format, a->n_in);
    int64_t first = t->index * FILL_BLOCK, end = MIN(first + FILL_BLOCK, random_word_count(a));
    for (int64_t i = first; i < end; i++)
        store_random_word(a, &layout, i);
}

static task_list fill_tasks(const fill_args *a)
{
    if (a->format >= FORMAT_F16) {
        int64_t n_words = random_word_count(a);
        return (task_list){fill_words, CEIL_DIV(n_words, FILL_BLOCK), .work = n_words * SCALAR_WORK};
    }
    return (task_list){fill_block, CEIL_DIV(a->count, FILL_BLOCK), .work = a->count * SCALAR_WORK};
}

KERNEL_OF_TASKS(FILL, fill);
