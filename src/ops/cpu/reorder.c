#include "ops/kernel.h"
#include "weights/packing.h"

static void reorder_all(const void *args, const op_context *context)
{
    (void)context;
    const reorder_args *a = args;
    repack_rows(a->rows, a->format, a->n_rows, a->n_in);
}

const kernel cpu_reorder = {OP_REORDER, "cpu/reference", 0, NULL, NULL, reorder_all};
